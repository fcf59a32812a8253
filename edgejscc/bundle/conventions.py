"""The conventions that an external model declares, and the measurements that verify them.

PyTorch adapters and ONNX imports share this module, so it imports neither library.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import to_planar
from edgejscc.imaging.tiling import MAX_SINGLE_TILE
from edgejscc.rate import ceil_divide
from edgejscc.records import to_json

POWER_TOLERANCE = 0.02
# Any trained codec exceeds this on a smooth image without noise.
MIN_TRAINED_PSNR_DB = 14
_CHOICES = {"normalised_by": ("model", "adapter"), "iq": ("neighbours", "halves")}


def get_range_bounds(value: Any) -> tuple[Any, Any]:
    """Return the (low, high) of a range, or a scalar twice."""
    return (value[0], value[-1]) if isinstance(value, tuple | list) and value else (value, value)


def is_valid_range(value: Any, bound_type: Any, minimum: float, maximum: float) -> bool:
    """Return whether `value` is a scalar or ordered range of `bound_type` within the limits."""
    low, high = get_range_bounds(value)
    return _is_within(low, bound_type, minimum, maximum) and _is_within(
        high, bound_type, low, maximum
    )


def _is_within(value: Any, value_type: Any, minimum: float, maximum: float) -> bool:
    return isinstance(value, value_type) and minimum <= value <= maximum


@dataclass(frozen=True, kw_only=True)
class ModelConventions:
    """The conventions that a model was trained with. Field names and values are in the pair id.

    Attributes:
        snr_db: The trained SNR per complex symbol, or its (low, high) range.
        power: The mean power per complex symbol at the decoder's input.
        normalised_by: "model" if the encoder normalizes the power, otherwise "adapter".
        iq: "neighbours" for interleaved I and Q, or "halves" for all I values before all Q values.
        pixel_range: The model's (black, white) pixel values.
        bands: The number of image channels.
        stride: The image height and width are multiples of this.
        tile: The (height, width) in pixels, if the model accepts only one size.
    """

    snr_db: float | tuple[float, float]
    power: float = 1.0
    normalised_by: str = "model"
    iq: str = "neighbours"
    pixel_range: tuple[float, float] = (0.0, 1.0)
    bands: int = 3
    stride: int | None = None
    tile: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        number = int | float
        is_snr_valid = is_valid_range(self.snr_db, number, -100, 100)
        self._require("snr_db", is_snr_valid, "-100 to 100 dB, or (low, high)")
        self._require("power", _is_within(self.power, number, 1e-12, 1e12), "a positive number")
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, " or ".join(map(repr, choices)))
        black, white = get_range_bounds(self.pixel_range)
        is_range_valid = is_valid_range(self.pixel_range, number, -1e6, 1e6) and black < white
        self._require("pixel_range", is_range_valid, "(black, white)")
        self._require("bands", _is_within(self.bands, int, 1, 1024), "1 to 1024")
        if self.stride is None and self.tile is None:
            raise InputError(
                "Neither stride nor tile is declared. Declare the stride that the image height "
                "and width are multiples of, or the tile if the model accepts only one size."
            )
        if self.stride is not None:
            self._require("stride", _is_within(self.stride, int, 1, 256), "1 to 256")
        if self.tile is not None:
            expected = f"(height, width), multiples of the stride up to {MAX_SINGLE_TILE}"
            self._require("tile", isinstance(self.tile, tuple) and len(self.tile) == 2, expected)
            for length in self.tile:
                is_in_range = _is_within(length, int, 1, MAX_SINGLE_TILE)
                self._require("tile", is_in_range and length % (self.stride or 1) == 0, expected)

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            value = getattr(self, name)
            raise InputError(f"The declared {name} must be {expected}, not {value!r}.")

    @property
    def effective_stride(self) -> int:
        """The height and width in pixels of one code position, even if only `tile` is declared."""
        return self.stride or math.gcd(*(self.tile or ()), 8)

    @property
    def snr_db_range(self) -> tuple[float, float]:
        """The trained (low, high) SNR in dB."""
        low, high = get_range_bounds(self.snr_db)
        return float(low), float(high)

    def get_details(self, **extra_fields: Any) -> dict[str, Any]:
        """Return `Manifest.details`: these conventions, updated with `extra_fields`."""
        declared = {field.name: getattr(self, field.name) for field in fields(ModelConventions)}
        declared |= {"snr_db": self.snr_db_range, "power": float(self.power)}
        declared["pixel_range"] = tuple(map(float, self.pixel_range))
        return {"declared": to_json(declared | extra_fields), "whole_tiles": True}

    def make_probe_images(self, size: tuple[int, int] | None = None) -> NDArray[np.float32]:
        """Return a plain, a dark and a noisy test pattern, as 3 x C x H x W in 0..1.

        Args:
            size: (H, W). By default `tile`, or a small multiple of the stride.
        """
        length = self.effective_stride * max(2, 64 // self.effective_stride)
        height, width = size or self.tile or (length, length)
        pattern = to_planar(make_test_pattern(height, width, self.bands))
        noise = np.random.default_rng(0).random(pattern.shape, np.float32)
        return np.concatenate([pattern, 0.3 * pattern[..., ::-1], (pattern + noise) / 2])

    def get_code_channels(self, value_count: int) -> tuple[int, int]:
        """Return the channel count of a bundle's code, and its number of padding values.

        Args:
            value_count: Real values per tile or, without a tile, per code position.
        """
        position_count = math.prod(self.tile) // self.effective_stride**2 if self.tile else 1
        channel_count = ceil_divide(value_count + value_count % 2, position_count)
        return channel_count, channel_count * position_count - value_count


class CodeAxis(NamedTuple):
    """An axis of a model's native code. Its length is `factor` times the rows, columns or both."""

    factor: int
    by_rows: bool = False
    by_columns: bool = False

    def get_length(self, rows: int, columns: int) -> int:
        """Return the axis length for a grid of `rows` x `columns` code positions."""
        return self.factor * (rows if self.by_rows else 1) * (columns if self.by_columns else 1)


def infer_code_axes(
    conventions: ModelConventions, get_code_shape: Callable[[tuple[int, int]], Sequence[int]]
) -> tuple[CodeAxis, ...]:
    """Infer how the code's shape depends on the image size, from its shapes at two sizes.

    Args:
        get_code_shape: Encodes an image of (height, width) and returns the native code's shape.

    Raises:
        InputError: If the shapes contradict the declared stride.
    """
    if conventions.tile:
        return tuple(CodeAxis(length) for length in get_code_shape(conventions.tile))
    # From 3 x 2 to 6 x 6 positions, an axis grows 2x with rows, 3x with columns and 6x with both.
    stride = conventions.effective_stride
    small_shape = list(get_code_shape((3 * stride, 2 * stride)))
    large_shape = list(get_code_shape((6 * stride, 6 * stride)))
    axes = []
    for small, large in zip(small_shape, large_shape, strict=False):
        unit = CodeAxis(1, large in (2 * small, 6 * small), large in (3 * small, 6 * small))
        axes.append(unit._replace(factor=small // unit.get_length(3, 2)))
    if (
        [axis.get_length(3, 2) for axis in axes] != small_shape
        or [axis.get_length(6, 6) for axis in axes] != large_shape
        or math.prod(large_shape) != 6 * math.prod(small_shape)
    ):
        raise InputError(
            f"The code shape does not match stride={stride}: it is {small_shape} for a "
            f"{3 * stride}x{2 * stride} image and {large_shape} for {6 * stride}x{6 * stride}. "
            "Declare the model's total downsampling as the stride, or its fixed size as the tile."
        )
    return tuple(axes)


def compute_code_cbr(conventions: ModelConventions, value_count: int) -> Fraction:
    """Return the CBR of `value_count` real values per tile or, without one, per code position."""
    if conventions.tile:
        source_count = conventions.bands * math.prod(conventions.tile)
        return Fraction(ceil_divide(value_count, 2), source_count)
    stride = conventions.effective_stride
    if value_count % 2:
        raise InputError(
            f"Each {stride}x{stride} block gives {value_count} real values, which do not pair "
            f"into I and Q. Declare a stride of {2 * stride}."
        )
    return Fraction(value_count // 2, conventions.bands * stride**2)


def validate_power(declared: float | None, measured: Sequence[float]) -> None:
    """Raise an `InputError` unless every measured power is finite and matches the declared one.

    Args:
        declared: The power per complex symbol, or None if the encoder does not normalize it.
        measured: The encoder's power per complex symbol on each probe image.
    """
    low, high = min(measured), max(measured)
    if low <= 0 or not all(map(math.isfinite, measured)):
        raise InputError("The encoder returns only zeros, NaN or infinity. Check its weights.")
    if declared is None:
        return
    if high > low * (1 + POWER_TOLERANCE):
        raise InputError(
            f"The code is not normalized: its power per complex symbol is {low:.3g} to {high:.3g}, "
            f"depending on the image, and not the declared {declared:g}. If a constraint or the "
            "channel normalized it in training, declare it normalised_by 'adapter'. If the "
            "decoder received the code at the encoder's scale, the amplitude is side information."
        )
    if abs(high / declared - 1) > POWER_TOLERANCE:
        hint = " (1 per real value is 2 per complex symbol)" if abs(high - 2) < 0.05 else ""
        raise InputError(
            f"The code's power per complex symbol is {high:.3g}{hint}, not the declared "
            f"{declared:g}. Declare a power of {high:.3g}, and check the model's SNR: if its "
            f"noise assumed {declared:g}, the true SNR was "
            f"{10 * math.log10(high / declared):+.1f} dB from the stated one."
        )


def check_reconstruction(image: NDArray[Any], decoded: NDArray[Any]) -> list[str]:
    """Return a warning if a noiseless reconstruction is poor. Both are B x C x H x W in 0..1.

    Raises:
        InputError: If `decoded` has another shape than `image`, or is not finite.
    """
    if decoded.shape != image.shape:
        raise InputError(
            f"The decoder returns the shape {list(decoded.shape)} for an image of "
            f"{list(image.shape)}. Declare a larger stride, or the model's fixed size as the tile."
        )
    if not np.isfinite(decoded).all():
        raise InputError("The decoder returns NaN or infinity. Check the declared power.")
    psnr_db = -10 * math.log10(np.mean((decoded.clip(0, 1) - image) ** 2) + 1e-12)
    if psnr_db >= MIN_TRAINED_PSNR_DB:
        return []
    return [
        f"The noiseless PSNR of a test pattern is only {psnr_db:.1f} dB. "
        "Check the declared pixel range and power, and that the weights are trained."
    ]

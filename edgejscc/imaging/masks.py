"""Validity masks: their lossless coding, and the replacement of invalid samples."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgejscc.errors import InputError
from edgejscc.imaging.tiling import Window
from edgejscc.rate import ceil_divide

# H x W x C, or H x W x 1 for all bands. True marks a valid sample.
MaskArray = NDArray[np.bool_]
# The metadata key of the coded mask. Its value is None if the mask was sent but not received.
MASK_KEY = "validity_mask"
STRIP_ROWS = 256
# In base64, this leaves a third of a recording's 4 MiB of metadata for other keys.
MAX_MASK_BYTES = 2 * 2**20
_STRIP_LENGTH_BYTES = 4
_RAW_DEFLATE = -15


@dataclass(frozen=True)
class ValidityMask:
    """The coded mask of an H x W x C image, as `docs/link-format.md` specifies it.

    Each of `strips` codes `STRIP_ROWS` rows, so a window is read without decoding the rest.
    A mask in which every sample is valid has no strips.
    """

    shape: tuple[int, ...]
    strips: tuple[bytes, ...] = ()

    @staticmethod
    def encode(shape: tuple[int, ...], read_window: Callable[[Window], MaskArray]) -> ValidityMask:
        """Code the mask of an image of `shape`, calling `read_window` once for each strip."""
        strips, byte_count = [], 0
        for window in iterate_strips(shape):
            strips.append(_encode_strip(read_window(window)))
            byte_count += len(strips[-1])
            if byte_count > MAX_MASK_BYTES:
                raise InputError(
                    f"The image's validity mask exceeds {MAX_MASK_BYTES} bytes when compressed. "
                    "Split the image, or unset a no-data value that occurs in valid pixels."
                )
        return ValidityMask(shape, tuple(strips) if byte_count else ())

    @staticmethod
    def from_metadata(shape: tuple[int, ...], metadata: Mapping[str, Any]) -> ValidityMask | None:
        """Parse the mask in a frame's `metadata`. Return None if it has none."""
        if (texts := metadata.get(MASK_KEY)) is None:
            return None
        if not isinstance(texts, list) or len(texts) not in (0, ceil_divide(shape[0], STRIP_ROWS)):
            raise _make_corrupt_mask_error(shape)
        try:
            return ValidityMask(shape, tuple(base64.b64decode(t, validate=True) for t in texts))
        except (TypeError, ValueError) as error:
            raise _make_corrupt_mask_error(shape) from error

    def to_metadata(self) -> dict[str, Any]:
        """Return the entry of a frame's metadata that `from_metadata` parses."""
        return {MASK_KEY: [base64.b64encode(strip).decode() for strip in self.strips]}

    @property
    def byte_count(self) -> int:
        """The coded size, with a length field for each strip."""
        return sum(_STRIP_LENGTH_BYTES + len(strip) for strip in self.strips)

    def read(self, window: Window = (slice(None), slice(None))) -> MaskArray:
        """Decode the rows and columns of `window` to a bool array with all C bands."""
        (top, bottom, _), (left, right, _) = map(slice.indices, window, self.shape)
        valid = np.ones((bottom - top, right - left, self.shape[2]), bool)
        for index in range(top // STRIP_ROWS, ceil_divide(bottom, STRIP_ROWS)):
            if self.strips and self.strips[index]:
                offset = index * STRIP_ROWS
                start, stop = max(top, offset), min(bottom, offset + STRIP_ROWS)
                packed = self._decode_strip(index)[:, start - offset : stop - offset]
                bits = np.unpackbits(packed[..., left // 8 : ceil_divide(right, 8)], axis=2)
                invalid = bits[..., left % 8 : left % 8 + right - left]
                valid[start - top : stop - top] = invalid.transpose(1, 2, 0) == 0
        return valid

    def _decode_strip(self, index: int) -> NDArray[np.uint8]:
        """Return planes x rows x bytes, in which a set bit marks an invalid sample."""
        height, width, bands = self.shape
        rows, row_bytes = min(STRIP_ROWS, height - index * STRIP_ROWS), ceil_divide(width, 8)
        plane_bytes, decompressor = rows * row_bytes, zlib.decompressobj(_RAW_DEFLATE)
        try:
            content = decompressor.decompress(self.strips[index], bands * plane_bytes + 1)
        except zlib.error as error:
            raise _make_corrupt_mask_error(self.shape) from error
        if not decompressor.eof or len(content) not in (plane_bytes, bands * plane_bytes):
            raise _make_corrupt_mask_error(self.shape)
        differences = np.frombuffer(content, np.uint8).reshape(-1, rows, row_bytes)
        planes = np.bitwise_xor.accumulate(differences, axis=1)
        planes[1:] ^= planes[0]
        return planes


def iterate_strips(shape: tuple[int, ...]) -> Iterator[Window]:
    """Yield the full-width windows of `STRIP_ROWS` rows that cover an image of `shape`."""
    for top in range(0, shape[0], STRIP_ROWS):
        yield slice(top, min(top + STRIP_ROWS, shape[0])), slice(0, shape[1])


def _encode_strip(valid: MaskArray) -> bytes:
    if valid.all():
        return b""
    planes = np.packbits(~valid.transpose(2, 0, 1), axis=2)
    planes[1:] ^= planes[0]
    if not planes[1:].any():
        planes = planes[:1]
    planes[:, 1:] ^= planes[:, :-1].copy()
    compressor = zlib.compressobj(9, wbits=_RAW_DEFLATE)
    return compressor.compress(planes.tobytes()) + compressor.flush()


def _make_corrupt_mask_error(shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"The metadata's {MASK_KEY} is corrupt, or is not that of an image of shape {shape}."
    )


def get_nodata(metadata: Mapping[str, Any], dtype: np.dtype[Any]) -> float | None:
    """Return the no-data value in `metadata`, or None if no sample of `dtype` can equal it.

    That of floating-point samples may be a string, since JSON has no NaN or infinity.
    """
    raster = metadata.get("raster")
    try:
        nodata = float(raster["nodata"])  # type: ignore[index]
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return None if np.isnan(nodata) else float(dtype.type(nodata))
    is_sample = np.iinfo(dtype).min <= nodata <= np.iinfo(dtype).max and nodata % 1 == 0
    return int(nodata) if is_sample else None


def get_fill_value(nodata: float | None, dtype: np.dtype[Any]) -> float:
    """Return the value of invalid and lost samples: `nodata`, or else NaN for floats, or else 0."""
    return nodata if nodata is not None else np.nan if dtype.kind == "f" else 0


def apply_mask(
    pixels: NDArray[Any], valid: MaskArray, nodata: float | None, max_value: float
) -> None:
    """Set the invalid samples of decoded `pixels` to `get_fill_value`, in place.

    A valid sample that equals `nodata` moves up by one level, or down if that exceeds `max_value`.
    """
    if nodata is not None and (is_ambiguous := pixels == nodata).any():
        step = 1 if nodata < max_value else -1
        if pixels.dtype.kind == "f":
            pixels[is_ambiguous] = np.nextafter(pixels[is_ambiguous], step * np.inf)
        else:
            pixels[is_ambiguous] = nodata + step
    np.copyto(pixels, pixels.dtype.type(get_fill_value(nodata, pixels.dtype)), where=~valid)


def fill_invalid(pixels: NDArray[Any], valid: MaskArray) -> NDArray[Any]:
    """Return H x W x C `pixels` with each invalid sample interpolated from valid ones only.

    The fill is smooth, so the encoder spends little power on it or on the mask's edge.
    """
    if valid.all():
        return pixels
    filled = np.where(valid, pixels, pixels.dtype.type(0))
    for band in range(pixels.shape[2]):
        plane, is_valid = filled[..., band], valid[..., band % valid.shape[2]]
        values = _interpolate_push_pull(plane.astype(np.float32), is_valid.astype(np.float32))
        with np.errstate(invalid="ignore"):
            values = values if pixels.dtype.kind == "f" else np.rint(values)
            np.copyto(plane, values, "unsafe", where=~is_valid)
    return filled


def _interpolate_push_pull(
    sums: NDArray[np.float32], weights: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return `sums / weights`, taking values of weight 0 from the next level of a pyramid."""
    values = np.zeros_like(sums)
    if weights.any() and not weights.all():
        downsampled = (np.asarray(Image.fromarray(plane).reduce(2)) for plane in (sums, weights))
        coarse = Image.fromarray(_interpolate_push_pull(*downsampled))
        values = np.array(coarse.resize(sums.shape[::-1], Image.Resampling.BILINEAR))
    return np.divide(sums, weights, out=values, where=weights > 0)

"""Base classes of all models, and the rate and power constraints of their codes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.enums import TaskType
from edgejscc.errors import InputError

STRIDE = 8
CONDITIONING_INPUTS = ("snr_db", "cbr")
# The pair id scheme of newly trained weights. Version 1 also hashes descriptive sentences.
PAIR_ID_VERSION = 2
# One float32 ULP, so that a CBR that was rounded down, such as 1/7, gives the exact symbol count.
_ROUND_UP = 1 + 2**-23


def count_symbols(code: Tensor, cbr: Tensor, values_per_position: int) -> Tensor:
    """Return k = floor(CBR * C * H * W), the number of complex symbols of each image.

    Args:
        code: B x channels x rows x columns. Only its shape is used.
        cbr: Shape B.
        values_per_position: Source values per code position, bands * stride^2.

    Returns:
        A float32 tensor of shape B x 1 x 1 x 1.
    """
    source_values = code.shape[2] * code.shape[3] * values_per_position
    return (cbr * source_values * _ROUND_UP).floor().reshape(-1, 1, 1, 1)


def apply_rate_mask(code: Tensor, symbols: Tensor) -> Tensor:
    """Zero all but the first 2 * `symbols` values of each code, in channel-major order."""
    channels, height, width = code.shape[1:]
    position = torch.arange(height * width, device=code.device).reshape(height, width)
    channel_start = torch.arange(channels, device=code.device) * (height * width)
    channel_value_count = 2 * symbols - channel_start.reshape(-1, 1, 1).float()
    return code * (position.float() < channel_value_count).to(code.dtype)


def normalize_power(code: Tensor, symbols: Tensor) -> Tensor:
    """Scale each masked code to a mean power of 1 per complex symbol: sqrt(k) * y / |y|."""
    # Two short sums accumulate less rounding error than one over millions of values.
    energy = (code * code).sum(dim=(2, 3), keepdim=True).sum(dim=1, keepdim=True)
    return code * (symbols / (energy + 1e-12)).sqrt()


def scale_noise(unit_noise: Tensor, snr_db: Tensor) -> Tensor:
    """Scale standard normal noise to the AWGN of a code with unit power per complex symbol.

    Args:
        unit_noise: B x C x H x W, the shape of the code.
        snr_db: Shape B.
    """
    return (0.5 * 10 ** (-snr_db / 10)).sqrt().reshape(-1, 1, 1, 1) * unit_noise


@dataclass(frozen=True)
class CodecConfig:
    """The configuration that all architectures share. Checkpoints store the field names."""

    bands: int = 3
    snr_db_range: tuple[float, float] = (0.0, 25.0)
    cbr_range: tuple[str, str] = ("1/20", "1/4")
    # The sample value that is normalized to 1, if the training files had more than 8 bits.
    white_level: int | None = None

    @property
    def stride(self) -> int:
        """The downsampling factor from image to code, which must divide the height and width."""
        return STRIDE

    @property
    def values_per_position(self) -> int:
        """The number of source values per code position."""
        return self.bands * self.stride**2

    @property
    def code_channels(self) -> int:
        """The number of real channels that the highest CBR requires."""
        return math.ceil(2 * Fraction(self.cbr_range[1]) * self.values_per_position)


class CodecEncoder(nn.Module):
    """Maps an image to a code of unit power. A subclass implements `analyze`."""

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.stride, self.mid_gray = config.stride, 0.5
        self.values_per_position = config.values_per_position

    def analyze(self, centered: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return the unconstrained code of `centered`, the image minus `mid_gray`."""
        raise NotImplementedError

    def constrain(self, features: Tensor, cbr: Tensor) -> Tensor:
        """Apply the rate mask and the power constraint to the result of `analyze`."""
        symbols = count_symbols(features, cbr, self.values_per_position)
        return normalize_power(apply_rate_mask(features.float(), symbols), symbols)

    def forward(self, image: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Encode a batch of images.

        Args:
            image: B x C x H x W, float32 in 0..1. H and W are multiples of the stride.
            snr_db: Shape B. The assumed channel SNR.
            cbr: Shape B, in complex symbols per source value.

        Returns:
            B x code_channels x H/stride x W/stride, float32. Values beyond the rate are zero.
        """
        if image.shape[2] % self.stride or image.shape[3] % self.stride:
            raise InputError(
                f"Image size {image.shape[2]}x{image.shape[3]} is not a multiple of {self.stride}. "
                "Pad the image."
            )
        return self.constrain(self.analyze(image - self.mid_gray, snr_db, cbr), cbr)


class CodecDecoder(nn.Module):
    """Maps a received code to an image. A subclass implements `synthesize`."""

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.mid_gray = 0.5
        self.values_per_position = config.values_per_position

    def synthesize(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return the image minus `mid_gray`, from a masked code."""
        raise NotImplementedError

    def mask(self, code: Tensor, cbr: Tensor) -> Tensor:
        """Zero the values of `code` that are not transmitted at `cbr`."""
        return apply_rate_mask(code, count_symbols(code, cbr, self.values_per_position))

    def forward(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Decode a batch of codes.

        Args:
            code: B x code_channels x rows x columns, float32. Values beyond the rate are ignored.
            snr_db: Shape B. The channel SNR.
            cbr: Shape B, in complex symbols per source value.

        Returns:
            B x C x H x W, float32, nominally in 0..1 but not clipped.
        """
        return self.synthesize(self.mask(code, cbr), snr_db, cbr).float() + self.mid_gray


@dataclass
class Provenance:
    """Metadata of a model's weights.

    Attributes:
        source: The manifest's `weights` value, such as "random", "shipped" or "checkpoint".
        int8_scales: Learned or calibrated activation scales, by quantizer name.
        pair_id_version: The scheme by which export derives the pair id of these weights.
        psnr_coefficients: The fitted PSNR estimate of a variable-rate model, if it has one.
    """

    source: str = "random"
    int8_scales: dict[str, float] = field(default_factory=dict)
    pair_id_version: int = 1
    psnr_coefficients: tuple[float, ...] = ()


class Codec(nn.Module):
    """An encoder and the decoder that was trained with it. This is all that export requires.

    Each component is called as `component(tensor, snr_db, cbr)`. With `variable_rate`, the
    arguments after `tensor` are those that `get_conditioning_inputs` names.
    """

    output: TaskType = TaskType.RECONSTRUCTION
    # The names of the tensors that the decoder returns.
    output_names: tuple[str, ...] = ("image",)
    # The input's height and width, if the model supports only one size.
    tile: tuple[int, int] | None = None
    # Components that are exported only as FP32 ONNX.
    fp32_only: tuple[str, ...] = ()
    # The code's geometry, if a rate map selects the transmitted values.
    variable_rate: VariableRateInfo | None = None

    def __init__(
        self, name: str, config: CodecConfig, encoder: nn.Module, decoder: nn.Module
    ) -> None:
        super().__init__()
        self.name = name
        self.config = config
        self.encoder = encoder
        self.decoder = decoder
        self.provenance = Provenance()

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        """Return the `CONDITIONING_INPUTS` that `component` uses, which become graph inputs."""
        return CONDITIONING_INPUTS

    def get_details(self) -> dict[str, Any]:
        """Return JSON values for the manifest, such as class names. The pair id hashes them."""
        return {"white_level": self.config.white_level} if self.config.white_level else {}

    def make_validation_image(self, pattern: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return an H x W x C image, derived from `pattern`, whose code is numerically stable."""
        return pattern

    def get_cost_modules(self) -> dict[str, nn.Module]:
        """Return the submodules whose costs are reported separately, by "component.name"."""
        return {}

    def fold_for_export(self, module: nn.Module) -> None:
        """Apply this architecture's function-preserving rewrites in place. The default has none.

        Args:
            module: A copy of `encoder` or `decoder`, which is then used only for inference.
        """

    def forward(self, image: Tensor, snr_db: Tensor, cbr: Tensor, unit_noise: Tensor) -> Tensor:
        """Encode the images, add AWGN and decode them.

        Args:
            image: B x C x H x W, float32 in 0..1. H and W are multiples of the stride.
            snr_db: Shape B. It sets the noise power and conditions both components.
            cbr: Shape B, in complex symbols per source value.
            unit_noise: Standard normal noise of shape `get_code_shape(image)`.
        """
        received = self.encoder(image, snr_db, cbr) + scale_noise(unit_noise, snr_db)
        return self.decoder(received, snr_db, cbr)

    def get_code_shape(self, image: Tensor) -> tuple[int, int, int, int]:
        """Return the shape of the code for `image`, which is B x C x H x W."""
        batch, _, height, width = image.shape
        stride = self.variable_rate.code_stride if self.variable_rate else self.config.stride
        return batch, self.config.code_channels, height // stride, width // stride

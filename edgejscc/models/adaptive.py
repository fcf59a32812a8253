"""`starjscc-adaptive`: star blocks at three scales, with a code whose length varies by cell.

The networks do not choose the rate: both take the rate map from `edgejscc.variable_rate`, and
gate their channels in each cell by its level and by the state of the link.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.bundle.variable_rate import AllocationRule, VariableRateInfo
from edgejscc.enums import Component
from edgejscc.models.base import Codec, CodecConfig, scale_noise
from edgejscc.models.basis import make_whitened_basis
from edgejscc.models.edge import BlockAnalysis, BlockSynthesis, GatedStarBlock, make_diagonal_conv
from edgejscc.models.layers import disable_autocast, make_pointwise_conv
from edgejscc.variable_rate.allocation import CHANNEL_COUNTS
from edgejscc.variable_rate.side_information import LOG_THRESHOLD
from edgejscc.variable_rate.spectrum import BLOCK_SIZE, CELL_SIZE

CODE_CHANNELS, LEVEL_COUNT = CHANNEL_COUNTS[-1], len(CHANNEL_COUNTS)
EMBEDDING_SIZE = 64
LOG_GAIN_LIMIT = 2.5
DECODER_SNR_DB_RANGE = (-10.0, 30.0)
# The change of the log noise amplitude per dB, ln(10) / 20.
_NEPERS_PER_DB = 0.11513
_POSITIONS_PER_CELL_SIDE = CELL_SIZE // BLOCK_SIZE
# The width, the hidden width, and the block pairs before and after the next coarser scale.
Scale = tuple[int, int, int, int]


@dataclass(frozen=True)
class AdaptiveConfig(CodecConfig):
    """`encoder` and `decoder` have one `Scale` for each of the strides 8, 16 and 32.

    `moment_order` and `sharpness` are those of `AllocationRule`.
    """

    snr_db_range: tuple[float, float] = (-5.0, 25.0)
    cbr_range: tuple[str, str] = ("1/64", "1/4")
    encoder: tuple[Scale, ...] = ((128, 256, 1, 1), (192, 384, 1, 1), (192, 384, 1, 0))
    decoder: tuple[Scale, ...] = ((192, 384, 2, 2), (256, 512, 2, 2), (256, 512, 1, 0))
    moment_order: float = 1.0
    sharpness: float = 1.0

    def __post_init__(self) -> None:
        if self.bands != 3:
            raise ValueError(f"its {CODE_CHANNELS} code channels are for 3 bands, not {self.bands}")
        if not (1 <= len(self.encoder) <= 3 and 1 <= len(self.decoder) <= 3):
            raise ValueError("encoder and decoder must each have 1 to 3 scales")

    @property
    def stride(self) -> int:
        return CELL_SIZE

    @property
    def code_channels(self) -> int:
        return CODE_CHANNELS


def _get_channel_counts(rate_map: Tensor) -> Tensor:
    """Look up `CHANNEL_COUNTS` in closed form, which every graph format can express."""
    return ((rate_map + 1).square() / 2).ceil()


def _repeat_cells(cells: Tensor, factor: int) -> Tensor:
    return cells if factor == 1 else F.interpolate(cells, scale_factor=float(factor))


def _to_planes(values: Tensor) -> Tensor:
    """Reshape per-image values, of shape B or B x C, to B x C x 1 x 1."""
    return values.reshape(values.shape[0], -1, 1, 1)


class ConditioningEmbedding(nn.Module):
    """Computes each cell's embedding from its level, the mean rate and the state of the link."""

    def __init__(self, state_size: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(LEVEL_COUNT + 4 + state_size, 128, 1)
        self.second = nn.Conv2d(128, EMBEDDING_SIZE, 1)

    def forward(
        self, rate_map: Tensor, snr_db: Tensor, log_threshold: Tensor, *states: Tensor
    ) -> Tensor:
        with disable_autocast(rate_map):
            levels = torch.arange(LEVEL_COUNT, device=rate_map.device, dtype=rate_map.dtype)
            one_hot = F.relu(1 - (rate_map - levels.reshape(1, -1, 1, 1)).abs())
            mean_count = _get_channel_counts(rate_map).mean(dim=(2, 3), keepdim=True)
            threshold = (log_threshold.clamp(LOG_THRESHOLD.low, LOG_THRESHOLD.high) + 7) / 2
            scalars = (mean_count.log() - 3.4, (snr_db - 10) / 8, threshold, *states)
            state = torch.cat([_to_planes(scalar) for scalar in scalars], dim=1)
            features = (one_hot, (rate_map - 7) / 4, state + torch.zeros_like(rate_map))
            return F.silu(self.second(F.silu(self.first(torch.cat(features, dim=1)))))


class CellGate(nn.Module):
    """Scales each channel in each cell of `factor` x `factor` positions."""

    def __init__(self, width: int, factor: int = _POSITIONS_PER_CELL_SIDE) -> None:
        super().__init__()
        self.factor = factor
        self.to_gain = make_pointwise_conv(EMBEDDING_SIZE, width, gain=0.0)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        with disable_autocast(x):
            gain = (LOG_GAIN_LIMIT * (self.to_gain(embedding) / LOG_GAIN_LIMIT).tanh()).exp()
            return x * _repeat_cells(gain, self.factor)


class BlockPair(nn.Module):
    """A cell gate and two star blocks."""

    def __init__(self, width: int, hidden: int, factor: int) -> None:
        super().__init__()
        self.gate = CellGate(width, factor)
        self.blocks = nn.Sequential(*(GatedStarBlock(width, hidden, True) for _ in range(2)))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.blocks(self.gate(x, embedding))


class Downsample(nn.Module):
    """Halves the resolution to `factor` positions per cell side, and adds the embedding."""

    def __init__(self, fine_width: int, coarse_width: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.conv = nn.Conv2d(fine_width, coarse_width, 2, stride=2)
        nn.init.normal_(self.conv.weight, std=(4 * fine_width) ** -0.5)
        self.from_embedding = make_pointwise_conv(EMBEDDING_SIZE, coarse_width, gain=0.3)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.conv(x).float() + _repeat_cells(self.from_embedding(embedding), self.factor)


class UpsampleAdd(nn.Module):
    """Doubles the resolution of a coarse stream, and adds it to the fine one."""

    def __init__(self, coarse_width: int, fine_width: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(coarse_width, fine_width, 2, stride=2, bias=False)
        nn.init.normal_(self.conv.weight, std=0.03 * coarse_width**-0.5)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return fine + self.conv(coarse)


class MultiScaleTrunk(nn.Module):
    """A U-Net: block pairs at `scales[0]`, around a trunk of the remaining scales."""

    def __init__(self, scales: tuple[Scale, ...], factor: int = _POSITIONS_PER_CELL_SIDE) -> None:
        super().__init__()
        width, hidden, pairs_before, pairs_after = scales[0]
        self.before = nn.ModuleList(BlockPair(width, hidden, factor) for _ in range(pairs_before))
        self.after = nn.ModuleList(BlockPair(width, hidden, factor) for _ in range(pairs_after))
        self.coarse = MultiScaleTrunk(scales[1:], factor // 2) if scales[1:] else None
        if self.coarse is not None:
            self.down = Downsample(width, scales[1][0], factor // 2)
            self.up = UpsampleAdd(scales[1][0], width)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for pair in self.before:
            x = pair(x, embedding)
        if self.coarse is not None:
            x = self.up(x, self.coarse(self.down(x, embedding), embedding))
        for pair in self.after:
            x = pair(x, embedding)
        return x


class AdaptiveEncoder(nn.Module):
    """Maps an image to a dense code, which is neither masked nor normalized."""

    def __init__(self, config: AdaptiveConfig) -> None:
        super().__init__()
        analysis, _, gains = make_whitened_basis(config.bands, BLOCK_SIZE)
        width = config.encoder[0][0]
        self.embedding = ConditioningEmbedding(state_size=0)
        self.stem = BlockAnalysis(analysis, width)
        self.trunk = MultiScaleTrunk(config.encoder)
        self.output_gate = CellGate(width)
        self.head = make_diagonal_conv(width, CODE_CHANNELS, 2 * gains)
        self.code_gate = CellGate(CODE_CHANNELS)

    def forward(
        self,
        image: Tensor,
        snr_db: Tensor,
        rate_map: Tensor,
        log_threshold: Tensor,
        band_means: Tensor,
    ) -> Tensor:
        """Return the code, B x 128 x H/8 x W/8.

        Args:
            image: B x 3 x H x W, float32 in 0..1. H and W are multiples of 32.
            snr_db: Shape B. The assumed SNR of the payload.
            rate_map: B x 1 x H/32 x W/32, float32. Each cell's level, 0 to 15.
            log_threshold: Shape B. The water level of the allocation.
            band_means: B x 3.
        """
        embedding = self.embedding(rate_map, snr_db, log_threshold)
        stream = self.trunk(self.stem(image - _to_planes(band_means)), embedding)
        stream = self.output_gate(stream, embedding)
        with disable_autocast(stream):
            return self.code_gate(self.head(stream), embedding)


class AdaptiveDecoder(nn.Module):
    """Maps a received dense code to an image."""

    def __init__(self, config: AdaptiveConfig) -> None:
        super().__init__()
        _, synthesis, gains = make_whitened_basis(config.bands, BLOCK_SIZE)
        width = config.decoder[0][0]
        self.embedding = ConditioningEmbedding(state_size=2)
        self.code_gate = CellGate(CODE_CHANNELS)
        self.stem = make_diagonal_conv(CODE_CHANNELS, width, 0.5 / gains)
        self.trunk = MultiScaleTrunk(config.decoder)
        self.output_gate = CellGate(width)
        self.head = BlockSynthesis(synthesis, width)

    def forward(
        self,
        code: Tensor,
        snr_db: Tensor,
        rate_map: Tensor,
        log_threshold: Tensor,
        band_means: Tensor,
        assumed_snr_db: Tensor,
        log_gain: Tensor,
    ) -> Tensor:
        """Return the image, B x 3 x H x W, nominally in 0..1 but not clipped.

        Args:
            code: The received code divided by the transmit gain, and 0 where it was not sent.
            snr_db: Shape B. The true SNR of the payload.
            rate_map: The encoder's input.
            log_threshold: The encoder's input.
            band_means: The encoder's input.
            assumed_snr_db: The encoder's `snr_db`.
            log_gain: Shape B. The natural logarithm of the transmit gain.
        """
        snr_db = snr_db.clamp(*DECODER_SNR_DB_RANGE)
        log_noise = (-snr_db * _NEPERS_PER_DB - log_gain).clamp(-8, 3)
        states = log_noise / 1.5 + 1.5, (assumed_snr_db - 10) / 8
        embedding = self.embedding(rate_map, snr_db, log_threshold, *states)
        with disable_autocast(code):
            stream = self.stem(self.code_gate(code, embedding))
        stream = self.output_gate(self.trunk(stream, embedding), embedding)
        return self.head(stream) + _to_planes(band_means)


class AdaptiveCodec(Codec):
    """The `starjscc-adaptive` model."""

    variable_rate: VariableRateInfo

    def __init__(self, name: str, config: AdaptiveConfig) -> None:
        super().__init__(name, config, AdaptiveEncoder(config), AdaptiveDecoder(config))
        rule = AllocationRule(config.moment_order, config.sharpness)
        self.variable_rate = VariableRateInfo(BLOCK_SIZE, CELL_SIZE, CHANNEL_COUNTS, rule)

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        shared = ("snr_db", "rate_map", "log_threshold", "band_means")
        return shared if component == Component.ENCODER else (*shared, "assumed_snr_db", "log_gain")

    def get_details(self) -> dict[str, Any]:
        return super().get_details() | {"variable_rate": dataclasses.asdict(self.variable_rate)}

    @torch.no_grad()
    def fold_for_export(self, module: nn.Module) -> None:
        """Fold the fixed DCT and its learned mix into one convolution."""
        if isinstance(module, AdaptiveEncoder):
            module.set_submodule("stem", module.stem.make_folded_layers())
        elif isinstance(module, AdaptiveDecoder):
            module.set_submodule("head", module.head.make_folded_layers())

    def forward(  # type: ignore[override]
        self,
        image: Tensor,
        snr_db: Tensor,
        assumed_snr_db: Tensor,
        rate_map: Tensor,
        log_threshold: Tensor,
        band_means: Tensor,
        unit_noise: Tensor,
    ) -> Tensor:
        """Encode the images, add AWGN at `snr_db`, and decode with exact side information.

        `unit_noise` is standard normal noise of shape `get_code_shape(image)`. The other arguments
        are those of the two components.
        """
        conditioning = rate_map, log_threshold, band_means
        code = self.encoder(image, assumed_snr_db, *conditioning)
        counts = _repeat_cells(_get_channel_counts(rate_map), _POSITIONS_PER_CELL_SIDE)
        mask = torch.arange(CODE_CHANNELS, device=code.device).reshape(-1, 1, 1) < counts
        symbol_count = counts.sum(dim=(1, 2, 3)) / 2
        energy = (code * mask).square().sum(dim=(1, 2, 3))
        gain = (symbol_count / (energy + 1e-6 * symbol_count)).sqrt()
        received = (code + scale_noise(unit_noise, snr_db) / _to_planes(gain)) * mask
        return self.decoder(received, snr_db, *conditioning, assumed_snr_db, gain.log())

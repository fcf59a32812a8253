"""Random rates, contrast maps and rate maps for a variable-rate codec.

This is the allocation of `edgejscc.variable_rate` for a batch on the training device. Its
parameters vary from crop to crop, so that the weights also accept the maps of other rules.
"""

from __future__ import annotations

import math
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.imaging.dct import make_dct_basis
from edgejscc.models.base import CodecConfig
from edgejscc.variable_rate.allocation import LOG_THRESHOLD_RANGE
from edgejscc.variable_rate.spectrum import ENVELOPE_MARGIN, MIN_VARIANCE

# The fractions of the crops whose rate is below and above the model's CBR range. The tiles of a
# scene share one budget, so a tile's own rate can be outside that range.
BELOW_RANGE_FRACTION, ABOVE_RANGE_FRACTION = 0.03, 0.025
# This moves the log-uniform rates upward, because the last code channels are rarely transmitted.
RATE_EXPONENT = 0.65
# The fraction of the crops with partly reduced contrast, as from a mask or a region of interest.
CONTRAST_FRACTION = 0.06
# The fraction of the maps with one level per 2 x 2 cells, which the runtime uses for most images.
GROUPED_FRACTION = 0.85
# The moment order and the sharpness are log-uniform within this distance of the model's values.
LOG_RULE_SPREAD = 0.7
_BISECTION_STEPS = 13


def _repeat_groups(groups: Tensor, cells: Tensor) -> Tensor:
    return F.interpolate(groups, scale_factor=2.0)[:, :, : cells.shape[2], : cells.shape[3]]


class RateMapSampler:
    """Samples the conditioning of a codec with `config` and `info`, on the generator's device.

    Attributes:
        channels_per_cbr: The mean channel count of a rate map at a CBR of 1.
    """

    def __init__(
        self, config: CodecConfig, info: VariableRateInfo, generator: torch.Generator
    ) -> None:
        assert info.allocation, "a model whose encoder outputs the rate map needs no sampler"
        self._config, self._info, self._rule = config, info, info.allocation
        self._generator, device = generator, generator.device
        self.channels_per_cbr = 2 * config.bands * info.code_stride**2
        self._channel_counts = torch.tensor(info.channel_counts, dtype=torch.float32, device=device)
        basis = make_dct_basis(config.bands, info.code_stride)[0][: config.code_channels]
        self._dct_filters = torch.from_numpy(basis).flatten(1)[:, :, None, None].to(device)

    def _sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._generator.device)

    def sample_cbr(self, count: int) -> Tensor:
        """Return `count` CBRs, stratified over the model's range by the golden ratio."""
        offset, selection, position = self._sample_uniform(3, count)
        low, high = (float(Fraction(text)) for text in self._config.cbr_range)
        quantiles = (offset[0] + 0.618 * torch.arange(count, device=offset.device)) % 1
        cbr = low * (high / low) ** (quantiles**RATE_EXPONENT)
        cbr = torch.where(selection < BELOW_RANGE_FRACTION, low / 4**position, cbr)
        # Exceed the dense code slightly, so that the map of the highest level is trained too.
        limit = (self._config.code_channels + 2) / self.channels_per_cbr
        is_above_range = selection > 1 - ABOVE_RANGE_FRACTION
        return torch.where(is_above_range, high + (limit - high) * position, cbr)

    def sample_contrast(self, count: int, size: int) -> Tensor:
        """Return `count` x 1 x `size` x `size` factors: 1, or 0 to 0.5 in a random region."""
        selection, coverage, level = self._sample_uniform(3, count, 1, 1, 1)
        field = torch.randn(count, 1, 4, 4, generator=self._generator, device=level.device)
        field = F.interpolate(field, max(2, size // self._info.cell_size), mode="bilinear")
        is_reduced = (selection < CONTRAST_FRACTION) & (field < coverage - 0.3)
        cell_contrast = torch.where(is_reduced, (0.6 * level - 0.1).clamp_min(0), 1.0)
        return F.interpolate(cell_contrast, size, mode="bilinear")

    def sample_rate_map(
        self, centered: Tensor, cbr: Tensor, uniform_fraction: float
    ) -> tuple[Tensor, Tensor]:
        """Return the levels (B x 1 x rows x columns, float32) and log thresholds (shape B).

        Args:
            centered: B x C x H x W, the crops minus their band means.
            cbr: Shape B. No map exceeds it, unless it has the lowest level everywhere.
            uniform_fraction: The fraction of the maps that ignore the content, as the map of a
                small image does.
        """
        count, info = len(centered), self._info
        log_factors = LOG_RULE_SPREAD * (2 * self._sample_uniform(2, count, 1, 1, 1) - 1)
        order = self._rule.moment_order * log_factors[0].exp()
        sharpness = self._rule.sharpness * log_factors[1].exp()
        uniform_draw, grouped_draw = self._sample_uniform(2, count, 1, 1, 1)
        is_uniform = uniform_draw < uniform_fraction
        is_grouped = (grouped_draw < GROUPED_FRACTION) & ~is_uniform

        coefficients = F.conv2d(F.pixel_unshuffle(centered, info.code_stride), self._dct_filters)
        moments = F.avg_pool2d(coefficients.abs() ** order, info.cell_size // info.code_stride)
        group_moments = _repeat_groups(F.avg_pool2d(moments, 2, ceil_mode=True), moments)
        moments = torch.where(is_grouped, group_moments, moments)
        moments = torch.where(is_uniform, moments.mean(dim=(2, 3), keepdim=True), moments)
        dither = 0.2 + 0.6 * self._sample_uniform(count, 1, *moments.shape[2:])
        dither = torch.where(is_grouped, _repeat_groups(dither[:, :, ::2, ::2], dither), dither)
        return self._allocate_levels(_compute_log_envelope(moments, order), cbr, sharpness, dither)

    def _allocate_levels(
        self, log_envelope: Tensor, cbr: Tensor, sharpness: Tensor, dither: Tensor
    ) -> tuple[Tensor, Tensor]:
        def compute_levels(log_threshold: Tensor) -> Tensor:
            soft_counts = (sharpness * (log_envelope - log_threshold)).sigmoid().sum(1, True)
            numbers = ((2 * soft_counts).sqrt() + dither).floor()
            return numbers.clamp(1, len(self._channel_counts)) - 1

        budget = self.channels_per_cbr * cbr.reshape(-1, 1, 1, 1)
        low, high = (torch.full_like(budget, bound) for bound in LOG_THRESHOLD_RANGE)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            counts = self._channel_counts[compute_levels(middle).long()]
            is_within_budget = counts.mean(dim=(2, 3), keepdim=True) <= budget
            low = torch.where(is_within_budget, low, middle)
            high = torch.where(is_within_budget, middle, high)
        return compute_levels(high), high.flatten()


def _compute_log_envelope(moments: Tensor, order: Tensor) -> Tensor:
    """Return `Spectrum.log_envelope` for B x channels x rows x columns `moments` of `order`."""
    log_unit_moment = order / 2 * math.log(2) + ((order + 1) / 2).lgamma() - math.log(math.pi) / 2
    variances = ((moments.clamp_min(1e-20).log() - log_unit_moment) * 2 / order).exp()
    log_variances = (variances + MIN_VARIANCE).log()
    later_peaks = log_variances.flip(1).cummax(dim=1).values.flip(1)
    return torch.maximum(log_variances, later_peaks - ENVELOPE_MARGIN)

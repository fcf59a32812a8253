"""From a tile's pixels to its side information, for a model with an allocation rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle.variable_rate import AllocationRule
from edgejscc.imaging.pixels import to_planar
from edgejscc.variable_rate import allocation, contrast
from edgejscc.variable_rate.packing import UNIFORM, TileFormat
from edgejscc.variable_rate.quality import MIN_MSE, TileConditions, estimate_mse, measure_statistics
from edgejscc.variable_rate.rate_map import count_values, make_uniform_map, repeat_cells
from edgejscc.variable_rate.side_information import (
    BAND_MEAN,
    LOG_THRESHOLD,
    STATISTIC,
    SideInformation,
)
from edgejscc.variable_rate.spectrum import BLOCK_SIZE, measure_spectrum

# The log thresholds of a `RateCurve`, in the order of increasing rate.
CURVE_LOG_THRESHOLDS = (np.inf, *range(2, -21, -1), -np.inf)


class RateCurve(NamedTuple):
    """A tile's symbol count and estimated MSE (or NaN) at each of `CURVE_LOG_THRESHOLDS`."""

    symbol_counts: NDArray[np.float64]
    mses: NDArray[np.float64]
    valid_cell_count: int


def compute_band_means(pixels: NDArray[Any], white_level: float) -> NDArray[np.float32]:
    """Return the means of H x W x C `pixels` in 0..1, as the side information represents them."""
    column_sums = pixels.sum(axis=0, dtype=np.uint32 if pixels.dtype.kind == "u" else None)
    sums = column_sums.T.copy().sum(axis=1, dtype=np.float64)
    return BAND_MEAN.round(sums / (white_level * pixels[..., 0].size)).astype(np.float32)


def _equals_band_means(pixels: NDArray[Any], white_level: int, band_means: NDArray[Any]) -> bool:
    color = np.rint(band_means * white_level)
    return bool((pixels[0] == color).all() and (pixels == color).all())


class TileAllocator:
    """Measures one tile, and allocates its symbols at any rate.

    Args:
        tile_format: The frame's format. Its model has an allocation rule.
        pixels: H x W x C unsigned integers, padded to the tile's size.
        white_level: The sample value that maps to 1.
        valid: H x W x (1 or C) bool, False at masked samples; or None.
        roi: H x W bool, if `tile_format.has_roi`.

    Attributes:
        scaled_image: The encoder graph's 1 x C x H x W float32 input if `valid` or `roi` changes
            the contrast, and otherwise None.
    """

    def __init__(
        self,
        tile_format: TileFormat,
        pixels: NDArray[Any],
        white_level: int,
        valid: NDArray[np.bool_] | None = None,
        roi: NDArray[np.bool_] | None = None,
    ) -> None:
        self._format, self._info = tile_format, tile_format.info
        rule = cast(AllocationRule, self._info.allocation)
        self._sharpness, self._block_length = rule.sharpness, BLOCK_SIZE**2 * tile_format.bands
        if white_level < np.iinfo(pixels.dtype).max:
            pixels = pixels.clip(max=white_level)
        self._band_means = compute_band_means(pixels, white_level)
        valid_cells, self._roi_cells = (
            None if mask is None else contrast.find_marked_cells(mask, self._info.cell_size)
            for mask in (valid, roi)
        )
        factors = np.ones(tile_format.map_shape, np.float32)
        if valid_cells is not None:
            factors *= contrast.get_mask_contrast(valid_cells)
        if self._roi_cells is not None:
            factors *= contrast.get_roi_contrast(self._roi_cells)
        self._is_constant = _equals_band_means(pixels, white_level, self._band_means)
        self.scaled_image = None
        if factors.min() < 1:
            image = to_planar(pixels, white_level)
            self.scaled_image = contrast.scale_contrast(image, self._band_means, factors)
            pixels, white_level = np.dstack(list(self.scaled_image[0])), 1
        channel_count = self._info.channel_counts[-1]
        spectrum = measure_spectrum(
            pixels, white_level, self._band_means, channel_count, rule.moment_order, valid_cells
        )
        self._spectrum = spectrum.merge_cells(tile_format.group_size or max(tile_format.map_shape))

    def allocate(self, symbol_count: int) -> SideInformation:
        """Return the quantized side information whose rate map fills `symbol_count` symbols."""
        info, shape, group_size = self._info, self._format.map_shape, self._format.group_size
        value_budget = self._format.get_value_budget(symbol_count)
        levels, log_threshold = allocation.allocate_levels(
            self._spectrum, value_budget // info.positions_per_cell, self._sharpness
        )
        if group_size == UNIFORM:
            rate_map = make_uniform_map(info, shape, value_budget)
        else:
            rate_map = repeat_cells(levels, group_size, shape)
        channel_counts = np.take(info.channel_counts, levels)
        return SideInformation(
            rate_map,
            log_threshold=float(LOG_THRESHOLD.round(log_threshold)[0]),
            band_means=self._band_means,
            statistics=STATISTIC.round(
                measure_statistics(
                    self._spectrum, channel_counts, log_threshold, self._block_length
                )
            ),
            is_constant=self._is_constant,
            roi_cells=self._roi_cells,
        )

    def compute_rate_curve(self, snr_db: float, psnr_coefficients: Sequence[float]) -> RateCurve:
        """Return the curve at the channel SNR `snr_db`. Without coefficients, MSEs are NaN."""
        tile_format, spectrum, points = self._format, self._spectrum, []
        for log_threshold in CURVE_LOG_THRESHOLDS:
            counts = allocation.compute_soft_counts(spectrum, log_threshold, self._sharpness)
            counts = np.maximum(counts, self._info.channel_counts[0])
            mean_count = float((counts * spectrum.areas).sum()) / tile_format.cell_count
            value_count = round(mean_count * tile_format.cell_count * self._info.positions_per_cell)
            symbol_count = tile_format.side_symbol_count + value_count // 2
            symbol_count, mse = max(symbol_count, tile_format.min_symbol_count), np.nan
            if psnr_coefficients and self._is_constant:
                mse = MIN_MSE
            elif psnr_coefficients:
                rounded = np.rint(counts).astype(np.intp)
                statistics = measure_statistics(
                    spectrum, rounded, log_threshold, self._block_length
                )
                payload_db = tile_format.compute_payload_snr(snr_db, value_count, symbol_count)
                tile = TileConditions(statistics, log_threshold, mean_count, payload_db, payload_db)
                mse = estimate_mse(psnr_coefficients, tile)
            points.append((symbol_count, mse))
        symbol_counts, mses = np.transpose(points)
        return RateCurve(symbol_counts, mses, int(spectrum.valid_areas.sum()))


def get_conditions(
    tile_format: TileFormat,
    side_information: SideInformation,
    symbol_count: int,
    assumed_snr_db: float,
    snr_db: float,
) -> TileConditions:
    """Return the inputs of the PSNR estimate, for the arguments of `make_graph_inputs`."""
    value_count = count_values(tile_format.info, side_information.rate_map)
    return TileConditions(
        np.asarray(side_information.statistics),
        side_information.log_threshold,
        value_count / (tile_format.cell_count * tile_format.info.positions_per_cell),
        tile_format.compute_payload_snr(assumed_snr_db, value_count, symbol_count),
        tile_format.compute_payload_snr(snr_db, value_count, symbol_count),
    )

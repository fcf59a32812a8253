"""Estimates the DCT variances of each cell of an image, from a stratified sample of its blocks."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.dct import make_dct_basis
from edgejscc.variable_rate.rate_map import sum_groups

BLOCK_SIZE, CELL_SIZE = 8, 32
_BLOCKS_PER_SIDE = CELL_SIZE // BLOCK_SIZE
# A cell's 16 blocks are sorted by descending range, and each sampled rank represents a stratum.
# The first stratum is one block, so that a small object on a plain background is never missed.
_SAMPLED_RANKS = [0, 2, 6, 12]
_STRATUM_WEIGHTS: NDArray[np.float32] = np.array([1 / 16, 3 / 16, 5 / 16, 7 / 16], np.float32)
# Larger products start BLAS threads, which would then spin on the inference backend's cores.
_BLOCKS_PER_PRODUCT = 8
MIN_VARIANCE = 1e-8
# A cell sends a prefix of its channels, so a log variance is at most this below any later one's.
ENVELOPE_MARGIN = 5.0


@dataclass(frozen=True)
class Spectrum:
    """The statistics of the DCT coefficients in each cell, for sample values in 0..1.

    Attributes:
        moments: Rows x columns x channels, float32. The mean of |coefficient|^`moment_order`.
        energies: The mean square, of the same shape.
        total_energies: Rows x columns. The mean energy of a block, with its uncoded coefficients.
        areas: Rows x columns. The number of `CELL_SIZE` cells that each entry covers.
        valid_areas: The same, without the cells in which every pixel is masked.
    """

    moment_order: float
    moments: NDArray[np.float32]
    energies: NDArray[np.float32]
    total_energies: NDArray[np.float32]
    areas: NDArray[np.intp]
    valid_areas: NDArray[np.intp]

    def merge_cells(self, group_size: int) -> Spectrum:
        """Return the statistics of square groups of cells."""
        areas, valid_areas = (sum_groups(a, group_size) for a in (self.areas, self.valid_areas))
        moments, energies, total_energies = (
            sum_groups(values, group_size) / areas[..., None].astype(np.float32)
            for values in (self.moments, self.energies, self.total_energies[..., None])
        )
        return Spectrum(
            self.moment_order, moments, energies, total_energies[..., 0], areas, valid_areas
        )

    @functools.cached_property
    def variances(self) -> NDArray[np.float32]:
        """The variances of Gaussian coefficients with these `moments`."""
        order = self.moment_order
        unit_moment = 2 ** (order / 2) * math.gamma((order + 1) / 2) / math.sqrt(math.pi)
        return np.asarray((self.moments / unit_moment) ** (2 / order) + MIN_VARIANCE, np.float32)

    @functools.cached_property
    def log_envelope(self) -> NDArray[np.float32]:
        """The log `variances`, raised where a later channel has a much larger one."""
        log_variances = np.log(self.variances)
        later_peaks = np.maximum.accumulate(log_variances[..., ::-1], axis=2)[..., ::-1]
        return np.asarray(np.maximum(log_variances, later_peaks - ENVELOPE_MARGIN))


@functools.cache
def _get_filters(bands: int, channel_count: int) -> NDArray[np.float32]:
    """Return the DCT as a matrix from (row, column, band) to the first `channel_count` channels."""
    images = make_dct_basis(bands, BLOCK_SIZE)[0][:channel_count]
    return np.ascontiguousarray(images.transpose(2, 3, 1, 0).reshape(-1, channel_count))


def _measure_block_ranges(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Return each block's maximum minus its minimum, summed over the bands."""
    height, width, bands = pixels.shape
    strips = pixels.reshape(height // BLOCK_SIZE, BLOCK_SIZE, width * bands)
    # NumPy reduces a leading axis much faster than a short inner one.
    maxima, minima = (
        extreme.reduce(extreme.reduce(strips, 1).reshape(-1, BLOCK_SIZE, bands).T.copy(), 1)
        for extreme in (np.maximum, np.minimum)
    )
    ranges: NDArray[np.float32] = (maxima - minima).sum(axis=0, dtype=np.float32)
    return ranges.reshape(height // BLOCK_SIZE, width // BLOCK_SIZE)


def _sample_blocks(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return rows x columns x strata x the values of a block."""
    height, width, bands = pixels.shape
    rows, columns, side = height // CELL_SIZE, width // CELL_SIZE, _BLOCKS_PER_SIDE
    ranges = _measure_block_ranges(pixels).reshape(rows, side, columns, side).swapaxes(1, 2)
    ranking = np.argsort(-ranges.reshape(rows, columns, -1), axis=2, kind="stable")
    block_rows, block_columns = np.divmod(ranking[..., _SAMPLED_RANKS], side)
    cell_rows, cell_columns, _ = np.indices((rows, columns, 1), sparse=True)
    blocks = pixels.reshape(rows, side, BLOCK_SIZE, columns, side, BLOCK_SIZE * bands)
    sampled = blocks[cell_rows, block_rows, :, cell_columns, block_columns]
    return sampled.reshape(rows, columns, len(_SAMPLED_RANKS), -1)


def measure_spectrum(
    pixels: NDArray[Any],
    white_level: float,
    band_means: NDArray[np.float32],
    channel_count: int,
    moment_order: float,
    valid_cells: NDArray[np.bool_] | None = None,
) -> Spectrum:
    """Return the spectrum of each `CELL_SIZE` cell.

    Args:
        pixels: H x W x C, unsigned integer or float. H and W are multiples of `CELL_SIZE`.
        white_level: The sample value that maps to 1.
        band_means: Shape (C,). It is subtracted after the division by `white_level`.
        channel_count: The number of DCT coefficients per block that the code can carry.
        moment_order: The order of `Spectrum.moments`.
        valid_cells: Rows x columns. The spectrum is zero where this is False.
    """
    blocks = _sample_blocks(pixels).astype(np.float32)
    blocks *= np.float32(1 / white_level)
    blocks -= np.tile(band_means, BLOCK_SIZE**2)
    if valid_cells is not None:
        blocks[~valid_cells] = 0
    rows, columns, stratum_count, block_length = blocks.shape
    batch_size = math.gcd(rows * columns * stratum_count, _BLOCKS_PER_PRODUCT)
    filters = _get_filters(pixels.shape[2], channel_count)
    coefficients = blocks.reshape(-1, batch_size, block_length) @ filters
    magnitudes = np.abs(coefficients, out=coefficients).reshape(rows, columns, stratum_count, -1)
    # The vectorized exp and log are several times faster than a power.
    powers = np.exp(np.log(magnitudes + np.float32(1e-9)) * np.float32(moment_order))
    areas = np.ones((rows, columns), np.intp)
    return Spectrum(
        moment_order,
        _STRATUM_WEIGHTS @ powers,
        _STRATUM_WEIGHTS @ np.square(magnitudes),
        np.einsum("rcsv,rcsv->rcs", blocks, blocks) @ _STRATUM_WEIGHTS,
        areas,
        areas if valid_cells is None else areas * valid_cells,
    )

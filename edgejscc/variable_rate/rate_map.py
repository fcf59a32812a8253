"""Rate maps. Each entry is a cell's level: an index into `VariableRateInfo.channel_counts`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.rate import ceil_divide

RateMap = NDArray[np.intp]
# The steps of a two-dimensional low-discrepancy sequence, in units of 1 / _DITHER_PERIOD.
_DITHER_STEPS, _DITHER_PERIOD = (7549, 5698), 10_000


def make_dither(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return a fixed pattern of (rows, columns) values that cover 0..1 evenly in any region."""
    rows, columns = np.indices(shape)
    phase = (rows * _DITHER_STEPS[0] + columns * _DITHER_STEPS[1]) % _DITHER_PERIOD
    return np.asarray(phase / _DITHER_PERIOD)


def repeat_cells(cells: NDArray[Any], factor: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """Repeat each entry of a 2-D array `factor` times along both axes, and crop to `shape`."""
    return cells.repeat(factor, axis=0).repeat(factor, axis=1)[: shape[0], : shape[1]]


def sum_groups(cells: NDArray[Any], group_size: int) -> NDArray[Any]:
    """Sum square groups along the first two axes. Groups at the far edges may be smaller."""
    rows, columns = (ceil_divide(length, group_size) for length in cells.shape[:2])
    padded = np.zeros((rows * group_size, columns * group_size, *cells.shape[2:]), cells.dtype)
    padded[: cells.shape[0], : cells.shape[1]] = cells
    groups = padded.reshape(rows, group_size, columns, group_size, *cells.shape[2:])
    return np.asarray(groups.sum(axis=1).sum(axis=2))


def count_values(info: VariableRateInfo, rate_map: RateMap) -> int:
    """Return the number of real values that `rate_map` transmits."""
    return info.positions_per_cell * int(np.take(info.channel_counts, rate_map).sum())


def make_code_mask(info: VariableRateInfo, rate_map: RateMap) -> NDArray[np.bool_]:
    """Return channels x rows x columns, True at the transmitted values of the dense code."""
    factor = info.cell_size // info.code_stride
    counts = np.array(info.channel_counts, np.int16)[rate_map].repeat(factor, 0).repeat(factor, 1)
    return np.asarray(np.arange(info.channel_counts[-1], dtype=np.int16)[:, None, None] < counts)


def make_uniform_map(info: VariableRateInfo, shape: tuple[int, ...], value_count: int) -> RateMap:
    """Return the map of two adjacent levels that is nearest to `value_count`, without exceeding it.

    The arithmetic is exact, so the decoder derives the same map from the tile's symbol count.
    """
    counts, cell_count = info.channel_counts, shape[0] * shape[1]
    channel_total = value_count // info.positions_per_cell
    level = int(np.searchsorted(counts, channel_total // cell_count, "right")) - 1
    level = min(max(level, 0), len(counts) - 2)
    step = counts[level + 1] - counts[level]
    raised_count = (channel_total - cell_count * counts[level]) // step
    ranks = make_dither(shape).argsort(axis=None, kind="stable").argsort().reshape(shape)
    return level + (ranks < raised_count).astype(np.intp)

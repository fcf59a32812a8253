"""Reverse water-filling: a cell transmits the channels whose variance exceeds one threshold."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from edgejscc.variable_rate.rate_map import RateMap, make_dither
from edgejscc.variable_rate.spectrum import Spectrum

# 1, 2, 5, 8, 13, ..., 113, 128: each level adds about as much relative precision as a cell needs.
CHANNEL_COUNTS = tuple((number**2 + 1) // 2 for number in range(1, 17))
LOG_THRESHOLD_RANGE = (-22.0, 4.0)
_BISECTION_STEPS = 10
_COUNTS = np.array(CHANNEL_COUNTS)


def compute_soft_counts(
    spectrum: Spectrum, log_threshold: float, sharpness: float
) -> NDArray[np.float32]:
    """Return rows x columns: the sum over channels of sigmoid(`sharpness` * log excess)."""
    log_excess = spectrum.log_envelope - np.float32(log_threshold)
    signs = np.tanh(log_excess * np.float32(sharpness / 2))
    return np.asarray(np.maximum(signs.sum(axis=2) + signs.shape[2], 0) / 2)


def find_log_threshold(spectrum: Spectrum, channel_total: float, sharpness: float) -> float:
    """Return the log threshold at which the unrounded channel counts sum to `channel_total`."""
    low, high = LOG_THRESHOLD_RANGE
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        counts = np.maximum(compute_soft_counts(spectrum, middle, sharpness), CHANNEL_COUNTS[0])
        is_within_budget = (counts * spectrum.areas).sum() <= channel_total
        low, high = (low, middle) if is_within_budget else (middle, high)
    return (low + high) / 2


def allocate_levels(
    spectrum: Spectrum,
    channel_total: int,
    sharpness: float,
    dither: NDArray[np.floating] | None = None,
) -> tuple[RateMap, float]:
    """Return a level for each entry of `spectrum`, and the log threshold.

    Args:
        spectrum: The variances, of single cells or of groups.
        channel_total: The budget: the sum of the channel counts of all single cells. It must
            allow the lowest level everywhere.
        sharpness: See `AllocationRule`.
        dither: Rows x columns in 0..1, which varies the rounding. By default, a fixed pattern.
    """
    areas = spectrum.areas.ravel()
    log_threshold = find_log_threshold(spectrum, channel_total, sharpness)
    soft_counts = compute_soft_counts(spectrum, log_threshold, sharpness)
    dither = make_dither(soft_counts.shape) if dither is None else dither
    real_levels = (np.sqrt(2 * soft_counts) + 0.6 * dither).ravel()
    # Every possible increment of a level, in the order of its benefit. The budget takes a prefix.
    priorities = real_levels[:, None] - np.arange(len(CHANNEL_COUNTS) - 1)
    order = np.argsort(-priorities, axis=None, kind="stable")
    entries, from_levels = np.divmod(order, priorities.shape[1])
    costs = areas[entries] * np.diff(_COUNTS)[from_levels]
    remaining = channel_total - CHANNEL_COUNTS[0] * int(areas.sum())
    prefix_length = int(np.searchsorted(costs.cumsum(), remaining, "right"))
    levels = np.bincount(entries[:prefix_length], minlength=areas.size)
    remaining -= int(costs[:prefix_length].sum())
    # Cheaper increments fill what the first one that does not fit leaves, except in masked cells.
    is_candidate = (costs <= remaining) & (spectrum.valid_areas.ravel()[entries] > 0)
    for index in prefix_length + np.flatnonzero(is_candidate[prefix_length:]):
        if costs[index] <= remaining and levels[entries[index]] == from_levels[index]:
            levels[entries[index]] += 1
            remaining -= costs[index]
    return levels.reshape(soft_counts.shape), log_threshold

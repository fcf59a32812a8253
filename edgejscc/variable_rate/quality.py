"""Estimates the decoded error of a tile by regression on four statistics of its allocation.

The statistics are the terms of a linear code's error: the energy of the dropped coefficients; the
same for their robust variances, which is lower for sparse detail; the channel noise's share; and
the dropped energy with each coefficient limited, since the network predicts strong edges.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.variable_rate.side_information import LOG_THRESHOLD, STATISTIC
from edgejscc.variable_rate.spectrum import Spectrum

_LOG_POWER_PER_DB = math.log(10) / 10
# Outside this range, the SNR changes the error little, and the regression has no data.
_SNR_DB_RANGE = (-10, 30)
_RIDGE_PENALTY = 0.03
# The limit of a dropped coefficient's energy in the last statistic, relative to the threshold.
_ENERGY_LIMIT_FACTOR = 4
# The estimate for a tile that decodes exactly, which corresponds to a PSNR of 100 dB.
MIN_MSE = 1e-10


class TileConditions(NamedTuple):
    """What both ends know of a tile. The SNRs are the payload's, in dB."""

    statistics: NDArray[Any]
    log_threshold: float
    mean_channel_count: float
    assumed_snr_db: float
    snr_db: float


def measure_statistics(
    spectrum: Spectrum, channel_counts: NDArray[np.intp], log_threshold: float, block_length: int
) -> NDArray[np.float64]:
    """Return four logarithms of a mean square per source value, over the valid cells.

    Args:
        spectrum: The tile's spectrum.
        channel_counts: Rows x columns, the transmitted channels of each entry of `spectrum`.
        log_threshold: The water level that gave those counts.
        block_length: The number of source values in a block.
    """
    is_kept = np.arange(spectrum.energies.shape[2]) < channel_counts[..., None]
    threshold = math.exp(np.clip(log_threshold, LOG_THRESHOLD.low, LOG_THRESHOLD.high))
    per_entry = (
        spectrum.total_energies - (spectrum.energies * is_kept).sum(axis=2),
        (spectrum.variances * ~is_kept).sum(axis=2),
        (np.sqrt(spectrum.variances) * is_kept).sum(axis=2),
        (np.minimum(spectrum.energies, _ENERGY_LIMIT_FACTOR * threshold) * ~is_kept).sum(axis=2),
        channel_counts,
    )
    weights = spectrum.valid_areas / max(int(spectrum.valid_areas.sum()), 1)
    energy, variance, deviation, limited, count = ((row * weights).sum() for row in per_entry)
    mean_squares = (
        np.array([energy, variance, deviation**2 / max(count, 1), limited]) / block_length
    )
    return np.asarray(np.log(mean_squares.clip(math.exp(STATISTIC.low), math.exp(STATISTIC.high))))


def _compute_features(conditions: TileConditions) -> NDArray[np.float64]:
    energy, variance, deviation, limited_energy = conditions.statistics
    snrs_db = np.clip([conditions.assumed_snr_db, conditions.snr_db], *_SNR_DB_RANGE)
    assumed_snr, snr = snrs_db * _LOG_POWER_PER_DB
    noise = deviation - np.logaddexp(0, snr)
    error = np.logaddexp(energy, noise + 1)
    linear = [
        error + 7,
        np.logaddexp(variance, noise) + 7,
        limited_energy + 8,
        math.log(conditions.mean_channel_count) - 3,
        snr - 2,
    ]
    others = [
        np.logaddexp(energy, noise - 1) + 7,
        np.logaddexp(error, -10) + 7,
        noise + 7,
        np.clip(conditions.log_threshold, LOG_THRESHOLD.low, LOG_THRESHOLD.high) + 7,
        max(snr - assumed_snr, 0),
        max(assumed_snr - snr, 0),
    ]
    products = [first * second / 4 for first in linear for second in linear[-2:]]
    return np.array([1, *linear, *others, *products])


def estimate_mse(coefficients: Sequence[float], conditions: TileConditions) -> float:
    """Return the expected mean squared error of a tile, for sample values in 0..1."""
    return math.exp(min(float(_compute_features(conditions) @ coefficients), 0))


def fit_coefficients(
    conditions: Sequence[TileConditions], mses: Sequence[float]
) -> tuple[float, ...]:
    """Return the `coefficients` of `estimate_mse` that best predict the measured `mses`."""
    features = np.array([_compute_features(tile) for tile in conditions])
    targets = np.log(np.maximum(mses, math.exp(STATISTIC.low)))
    penalty, weights = _RIDGE_PENALTY * np.eye(features.shape[1]), np.ones(len(targets))
    # Reweighting minimizes the absolute error, on which a few unusual images have little effect.
    for _ in range(10):
        weighted = features.T * weights
        coefficients = np.linalg.solve(weighted @ features + penalty, weighted @ targets)
        weights = 0.1 / np.maximum(np.abs(features @ coefficients - targets), 0.1)
    return tuple(round(float(value), 5) for value in coefficients)

"""The test that pilots are present, for either link version."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FALSE_ALARM_PROBABILITY = 1e-6
_SEGMENT_LENGTHS = (16, 64, 256, 1024)
_FREQUENCY_OVERSAMPLING = 4
# More pilots than this add time, but no frame of usable SNR needs them.
_MAX_PILOT_COUNT = 1 << 16


def compute_detection_score(correlation_power: Any, energy: Any, count: Any) -> Any:
    """Return -ln P(noise correlates at least this well), for one hypothesis.

    For `count` values z of white Gaussian noise of any power, |sum z|^2 / (count * sum |z|^2) has
    the distribution Beta(1, count - 1), so the score is exponential with mean 1.

    Args:
        correlation_power: |sum z|^2, where z is a received pilot times the sent one's conjugate.
        energy: sum |z|^2.
        count: Number of values in the sums.
    """
    coherence = correlation_power / np.maximum(count * energy, 1e-300)
    return -np.maximum(count - 1, 0) * np.log1p(-np.minimum(coherence, 1 - 1e-9))


def compute_false_alarm_probability(products: NDArray[Any]) -> float:
    """Return an upper bound on the probability that noise matches the pilots this well.

    The test searches all frequency offsets. It sums the pilots coherently, and also in segments
    of several lengths, so that it accepts fading. Accept a frame if the result is at most
    `MAX_FALSE_ALARM_PROBABILITY`.

    Args:
        products: Shape (pilot_count,): equally spaced received pilots, each times the sent
            pilot's conjugate. Values that are 0 or not finite are erasures.
    """
    values = np.trim_zeros(np.where(np.isfinite(products), products, 0))[:_MAX_PILOT_COUNT]
    if values.size < 2:
        return 1.0
    values = values.astype(np.complex128)
    lengths = [length for length in _SEGMENT_LENGTHS if 2 * length <= values.size] + [values.size]
    log_probability = min(_compute_log_probability(values, length) for length in lengths)
    return math.exp(min(0.0, log_probability + math.log(len(lengths))))


def _compute_log_probability(values: NDArray[np.complex128], segment_length: int) -> float:
    segments = np.pad(values, (0, -values.size % segment_length)).reshape(-1, segment_length)
    counts = np.count_nonzero(segments, axis=1, keepdims=True)
    energies = np.sum(np.abs(segments) ** 2, axis=1, keepdims=True)
    frequency_count = _FREQUENCY_OVERSAMPLING * segment_length
    powers = np.abs(np.fft.fft(segments, frequency_count)) ** 2
    score = float(compute_detection_score(powers, energies, counts).sum(axis=0).max())
    # Under noise the score has a gamma distribution, whose tail is a finite sum.
    orders = np.arange(max(1, int(np.count_nonzero(counts > 1))))
    log_terms = orders * math.log(max(score, 1e-300)) - np.cumsum(np.log(np.maximum(orders, 1)))
    return float(np.logaddexp.reduce(log_terms)) - score + math.log(frequency_count)

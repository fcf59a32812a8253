"""Piecewise-constant channel gain, and noise power on held-out pilots.

`products` are received pilots times the sent ones' conjugates, in time order, with the carrier
removed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Complex = NDArray[np.complex128]
Indices = NDArray[np.intp]
Powers = NDArray[np.float64]

MAX_SNR = 1e6
# In units of the noise power: the squared error that a new segment must remove.
_SPLIT_PENALTY = 11.0
# A gain whose power is under this many variances of its estimate counts as no signal.
_MIN_GAIN_SIGNIFICANCE = 5.0
# The same for a short segment, which is a fade between others and not the signal's absence.
_MIN_FADE_SIGNIFICANCE = 1.5
_MIN_LONG_SEGMENT = 16
_FREQUENT_PENALTY_RATIO = 0.35
_MIN_TRIMMED_SEGMENT = 4
# The natural logarithm of a likelihood ratio.
_MIN_SHARED_INDEX_EVIDENCE = 8.0
_OUTLIER_PROBABILITY = 0.05
_COARSE_NOISE_FRACTION = 0.03


class GainSegments(NamedTuple):
    """Runs of pilots with one gain. `noise_powers` includes the gain's estimation error."""

    starts: Indices
    gains: Complex
    noise_powers: NDArray[np.float64]


def estimate_noise_from_differences(products: Complex) -> float:
    """Return a noise power that ignores the gain's jumps: an exponential's median is ln 2."""
    steps = np.abs(products[1:] - products[:-1]) ** 2
    median = np.partition(steps, steps.size // 2)[steps.size // 2]
    power = np.vdot(products, products).real / products.size
    return float(max(median / (2 * math.log(2)), power / MAX_SNR))


def fit_segments(products: Complex, noise_power: float) -> tuple[Indices, Indices, Complex]:
    """Find the gain's change points by binary segmentation; returns starts, counts and means."""
    sums = np.zeros(products.size + 1, np.complex128)
    products.cumsum(out=sums[1:])
    boundaries, intervals = [0, products.size], [(0, products.size)]
    while intervals:
        start, stop = intervals.pop()
        count = stop - start
        if count < 2:
            continue
        left_counts = np.arange(1, count)
        mean = (sums[stop] - sums[start]) / count
        deviations = np.abs(sums[start + 1 : stop] - sums[start] - mean * left_counts) ** 2
        reductions = deviations * count / (left_counts * (count - left_counts))
        best = int(reductions.argmax())
        if reductions[best] > _SPLIT_PENALTY * noise_power:
            boundaries.append(start + best + 1)
            intervals += [(start, boundaries[-1]), (boundaries[-1], stop)]
    edges = np.array(sorted(boundaries))
    starts, stops = edges[:-1], edges[1:]
    counts = stops - starts
    return starts, counts, (sums[stops] - sums[starts]) / counts


def get_coarse_noise_power(products: Complex) -> float:
    """Return a noise power with which `fit_segments` ignores small errors of the carrier."""
    floor = _COARSE_NOISE_FRACTION * np.vdot(products, products).real / products.size
    return max(estimate_noise_from_differences(products), float(floor))


def has_change_point(products: Complex) -> bool:
    """Return whether the gain changes by more than noise and small errors explain."""
    return fit_segments(products, get_coarse_noise_power(products))[0].size > 1


def is_better_fit(products: Complex, reference: Complex) -> bool:
    """Return whether piecewise-constant gains explain `products` better than `reference`."""
    noise_power = get_coarse_noise_power(reference)
    scores = []
    for values in (products, reference):
        _, counts, means = fit_segments(values, noise_power)
        scores.append(counts @ np.abs(means) ** 2 - counts.size * _SPLIT_PENALTY * noise_power)
    return bool(scores[0] > scores[1])


def estimate_gains(products: Complex) -> GainSegments:
    """Estimate gain and noise from at least two pilots. A gain that noise explains becomes 0."""
    rough_noise_power = estimate_noise_from_differences(products)
    starts, counts, gains = fit_segments(products, rough_noise_power)
    if counts.size * _MIN_LONG_SEGMENT > products.size >= _MIN_LONG_SEGMENT:
        # Where changes are frequent, a smaller jump is more likely a change than noise.
        starts, counts, gains = fit_segments(products, _FREQUENT_PENALTY_RATIO * rough_noise_power)
    # Half of a short segment's pilots cannot resolve it, so each is predicted from all the others.
    is_short = (counts < _MIN_LONG_SEGMENT) & (counts.size > 1)
    scales = np.repeat(counts / np.maximum(counts - 1, 1), counts)
    errors = np.abs((products - np.repeat(gains, counts)) * scales) ** 2
    # A lone pilot is predicted from the nearer of its neighbors.
    lone_indices, error_counts = starts[counts == 1], counts.copy()
    if lone_indices.size:
        steps = np.pad(np.abs(np.diff(products)) ** 2, 1, mode="edge")
        errors[lone_indices] = np.minimum(steps[lone_indices], steps[lone_indices + 1])
    if not is_short.all():
        held_out_errors = _compute_held_out_errors(products, rough_noise_power)
        # A pilot beside a change point is often predicted from its other side, which is not noise.
        is_trimmed = ~is_short & (counts >= _MIN_TRIMMED_SEGMENT)
        held_out_errors[starts[is_trimmed]] = held_out_errors[(starts + counts - 1)[is_trimmed]] = 0
        errors = np.where(np.repeat(is_short, counts), errors, held_out_errors)
        error_counts -= 2 * is_trimmed
    errors = np.add.reduceat(errors, starts)
    noise_powers, tolerance = errors / error_counts, 1 + 4 / np.sqrt(counts)
    # Segments share one noise estimate, except those with interference or a slip.
    reference = rough_noise_power
    if not is_short.all():
        reference = (noise_powers * tolerance)[~is_short].min()
    is_typical = noise_powers <= reference * tolerance
    noise_powers[is_typical] = errors[is_typical].sum() / max(1, error_counts[is_typical].sum())
    gain_powers = np.abs(gains) ** 2
    noise_powers = np.maximum(noise_powers, gain_powers.max() / MAX_SNR + 1e-60)
    min_significance = np.where(
        is_short & is_typical, _MIN_FADE_SIGNIFICANCE, _MIN_GAIN_SIGNIFICANCE
    )
    is_significant = gain_powers * counts > min_significance * noise_powers
    return GainSegments(starts, gains * is_significant, noise_powers)


def locate_changes(powers: NDArray[np.floating], before: Powers, after: Powers) -> Powers:
    """Return the probability that each symbol between two pilots has the later pilot's gain.

    The data symbols are modeled as Gaussian, so their power is the only evidence. A change is
    equally likely after any symbol, unless the changes together show that they share one index,
    as those of block fading do when its period is a multiple of the pilots'.

    Args:
        powers: |symbol|^2 of the symbols between the pilots, of shape (changes, length).
        before: The expected power before each change, of shape (changes,).
        after: The expected power after each change.

    Returns:
        An array of the shape of `powers`.
    """
    log_ratios = np.log(after / before)[:, None] + powers * (1 / after - 1 / before)[:, None]
    # Column k is the hypothesis that the first k symbols have the earlier gain.
    log_likelihoods = np.pad(log_ratios.cumsum(axis=1), ((0, 0), (1, 0)))
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    likelihoods /= likelihoods.mean(axis=1, keepdims=True)
    evidence = np.log(_OUTLIER_PROBABILITY + (1 - _OUTLIER_PROBABILITY) * likelihoods).sum(axis=0)
    prior = np.ones(evidence.size)
    if evidence.max() > _MIN_SHARED_INDEX_EVIDENCE:
        prior = np.exp(evidence - evidence.max())
        prior = _OUTLIER_PROBABILITY + (1 - _OUTLIER_PROBABILITY) * prior / prior.mean()
    posterior = likelihoods * prior
    return (posterior / posterior.sum(axis=1, keepdims=True)).cumsum(axis=1)[:, :-1]


def _compute_held_out_errors(products: Complex, noise_power: float) -> NDArray[np.float64]:
    """Predict the odd pilots from a fit to the even ones, and the reverse."""
    errors = np.empty(products.size)
    for parity in (0, 1):
        _, counts, gains = fit_segments(products[parity::2], noise_power)
        held_out = products[1 - parity :: 2]
        predictions = np.repeat(gains, counts).take(np.arange(held_out.size), mode="clip")
        errors[1 - parity :: 2] = np.abs(held_out - predictions) ** 2
    return errors

"""Pilot-aided estimation of gain, phase, frequency offset and noise power, for one tile."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.frame import Symbols
from edgejscc.link.spreading import generate_qpsk_sequence

MAX_SNR = 1e6
# The energy that one more parameter of the fit must explain, as a multiple of the noise power.
_PARAMETER_PENALTY = 8.0
_MIN_NOISE_SAMPLES = 8


class ChannelEstimate(NamedTuple):
    """The channel multiplied slot i by gains[i] * exp(j * phase_increment * i).

    Attributes:
        gains: The complex gain of each slot.
        pilot_counts: The number of pilots that each gain averages.
        phase_increment: The frequency offset, in radians per slot.
        noise_power: The noise power per complex sample, at the received scale.
    """

    gains: NDArray[np.complex128]
    pilot_counts: NDArray[np.float64]
    phase_increment: float
    noise_power: float


def generate_pilots(tile_index: int, slot_count: int) -> Symbols:
    """Return a tile's QPSK pilots, one per slot."""
    return generate_qpsk_sequence(f"edgejscc link 1 pilots {tile_index}", slot_count)


def estimate_channel(
    pilot_gains: NDArray[Any], is_received: NDArray[np.bool_], fallback_snr: float
) -> ChannelEstimate:
    """Fit a frequency offset and a piecewise constant gain to a tile's pilots.

    The segments are as long as the pilots allow. A static channel thus gets the mean of all its
    pilots, and block fading is tracked without knowing the block length.

    Args:
        pilot_gains: Each received pilot divided by the transmitted one, and 0 for an erased slot.
            Complex, of shape (slots,).
        is_received: False for an erased slot, of shape (slots,).
        fallback_snr: The linear SNR to assume if there are too few pilots to estimate it.
    """
    pilot_gains = pilot_gains.astype(np.complex128)
    power = _compute_energy(pilot_gains) / is_received.sum()
    is_pair_received = is_received[1:] & is_received[:-1]
    has_enough_pilots = is_pair_received.sum() >= _MIN_NOISE_SAMPLES
    increments = [0.0]
    if has_enough_pilots:
        coarse_increment = float(np.angle(np.vdot(pilot_gains[:-1], pilot_gains[1:])))
        differences = pilot_gains[1:] - np.exp(1j * coarse_increment) * pilot_gains[:-1]
        # The median is robust to the outliers at fading-block boundaries. The squared differences
        # are exponentially distributed, so their median is ln 2 times their mean.
        median = float(np.median(np.abs(differences[is_pair_received]) ** 2))
        noise_power: float = median / (2 * math.log(2))
        increments.append(_estimate_periodogram_increment(pilot_gains))
        increments.append(_estimate_lagged_increment(pilot_gains, coarse_increment))
    else:
        noise_power = power / (1 + fallback_snr)

    penalty = _PARAMETER_PENALTY * max(noise_power, power / MAX_SNR)
    slot_indices = np.arange(pilot_gains.size)
    fits = []
    for increment in increments:
        derotated = pilot_gains * np.exp(-1j * increment * slot_indices)
        score, gains, pilot_counts = _fit_segments(derotated, is_received, penalty)
        if increment:
            score -= penalty
        fits.append((score, increment, derotated, gains, pilot_counts))
        if increment and pilot_counts[0] == is_received.sum():
            break  # For a constant gain, the periodogram gives the maximum-likelihood estimate.
    _, increment, derotated, gains, pilot_counts = max(fits, key=lambda fit: fit[0])
    degrees_of_freedom = is_received.sum() - np.sum(1 / pilot_counts[is_received])
    if has_enough_pilots and degrees_of_freedom >= _MIN_NOISE_SAMPLES:
        noise_power = _compute_energy((derotated - gains)[is_received]) / degrees_of_freedom
    return ChannelEstimate(gains, pilot_counts, increment, max(noise_power, power / MAX_SNR))


def _compute_energy(values: NDArray[Any]) -> float:
    return float(np.vdot(values, values).real)


def _estimate_periodogram_increment(pilot_gains: NDArray[Any]) -> float:
    """Return the periodogram's peak in radians per slot, refined by two Newton iterations."""
    fft_size = 1 << (2 * pilot_gains.size).bit_length()
    increment = 2 * np.pi * int(np.abs(np.fft.fft(pilot_gains, fft_size)).argmax()) / fft_size
    centered_indices = np.arange(pilot_gains.size) - (pilot_gains.size - 1) / 2
    for _ in range(2):
        derotated = pilot_gains * np.exp(-1j * increment * centered_indices)
        conjugate_sum = derotated.sum().conjugate()
        curvature = (np.dot(centered_indices**2, derotated) * conjugate_sum).real
        if curvature > 0:
            increment += (np.dot(centered_indices, derotated) * conjugate_sum).imag / curvature
    return math.remainder(increment, 2 * math.pi)


def _estimate_lagged_increment(pilot_gains: NDArray[Any], increment: float) -> float:
    """Refine `increment` by the autocorrelation at lags that are shorter than a fading block."""
    for lag in (4, 16):
        if pilot_gains.size > 2 * lag:
            autocorrelation = np.vdot(pilot_gains[:-lag], pilot_gains[lag:])
            increment += np.angle(autocorrelation * np.exp(-1j * increment * lag)) / lag
    return float(increment)


def _fit_segments(
    derotated: NDArray[Any], is_received: NDArray[np.bool_], penalty: float
) -> tuple[float, NDArray[np.complex128], NDArray[np.float64]]:
    """Find the dyadic partition that maximizes the explained energy, less `penalty` per segment.

    Returns:
        The partition's score, and for each slot the mean and the pilot count of its segment.
    """
    slot_count = derotated.size
    padded_size = 1 << (slot_count - 1).bit_length()
    sums: NDArray[Any] = np.zeros(padded_size, np.complex128)
    counts: NDArray[Any] = np.zeros(padded_size)
    sums[:slot_count], counts[:slot_count] = derotated, is_received
    scores = np.abs(sums) ** 2 - penalty * counts
    gains, pilot_counts = sums.copy(), counts.copy()
    while sums.size > 1:
        sums, counts, split_scores = (level[::2] + level[1::2] for level in (sums, counts, scores))
        means = sums / np.maximum(counts, 1)
        merged_scores = (means * sums.conj()).real - penalty
        is_merged = merged_scores >= split_scores
        scores = np.maximum(merged_scores, split_scores)
        gains.reshape(sums.size, -1)[is_merged] = means[is_merged, None]
        pilot_counts.reshape(sums.size, -1)[is_merged] = counts[is_merged, None]
    return float(scores[0]), gains[:slot_count], pilot_counts[:slot_count]

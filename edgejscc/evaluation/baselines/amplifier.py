"""The SNR of a digital link after the transmitter's amplifier."""

from __future__ import annotations

import functools
import math

import numpy as np

from edgejscc.link.impairments import amplify_symbols, compute_linear_gain
from edgejscc.rate import compute_noise_power

_SYMBOL_COUNT = 2**15


def compute_amplified_snr(
    snr_db: float, back_off_db: float | None, bits_per_symbol: int | None
) -> float:
    """Return the signal's power over that of noise and distortion, in dB.

    Args:
        snr_db: The SNR with a linear amplifier.
        back_off_db: As for `amplify`, or None for a linear amplifier.
        bits_per_symbol: That of a square QAM constellation, or None for Gaussian symbols.
    """
    if back_off_db is None:
        return snr_db
    gain, distortion_power = _measure_distortion(back_off_db, bits_per_symbol)
    return 10 * math.log10(gain**2 / (compute_noise_power(snr_db) + distortion_power))


@functools.cache
def _measure_distortion(back_off_db: float, bits_per_symbol: int | None) -> tuple[float, float]:
    """Return the linear gain and the distortion's power, after pulse shaping and matched filter."""
    rng = np.random.default_rng(0)
    if bits_per_symbol is None:
        values = rng.standard_normal(2 * _SYMBOL_COUNT)
    else:
        level_count = 2 ** (bits_per_symbol // 2)
        values = rng.integers(level_count, size=2 * _SYMBOL_COUNT) - (level_count - 1) / 2
    symbols = (values / np.sqrt(2 * np.mean(values**2))).astype(np.float32).view(np.complex64)
    amplified = np.concatenate(list(amplify_symbols([symbols], back_off_db)))
    gain = compute_linear_gain(symbols, amplified)
    return gain, float(np.mean(np.abs(amplified - gain * symbols) ** 2))

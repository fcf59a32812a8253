"""Symbols to a waveform: peak reduction, root-raised-cosine shaping and scaling for a DAC."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from edgejscc.errors import InputError
from edgejscc.link.modem import filters
from edgejscc.link.modem.filters import PULSE_HALF_SPAN, Samples

DEFAULT_BACK_OFF_DB = 12.0
# Below 1, so that no rounding exceeds the full scale.
MAX_MAGNITUDE = 1 - 1e-6
OVERSAMPLING = 4
_PEAK_REDUCTION_ITERATIONS = 3
# The matched filter removes about half of a clipped peak's correction, so it is doubled.
_PEAK_CORRECTION_GAIN = 2.0


def modulate(
    symbols: Iterable[Samples],
    samples_per_symbol: float,
    back_off_db: float = DEFAULT_BACK_OFF_DB,
    peak_limit_db: float | None = None,
) -> Iterator[Samples]:
    """Yield the waveform of a stream of symbols, in chunks.

    Args:
        symbols: Chunks of complex64 symbols of mean power 1, of one or more frames.
        samples_per_symbol: Sample rate over symbol rate: any real number from 2 to 4096.
        back_off_db: Mean power of the output, in dB below full scale.
        peak_limit_db: Target of `reduce_peaks`, or None to leave the symbols unchanged.

    Returns:
        complex64 samples whose magnitude is at most 1, the full scale. The pulse's tails add
        `PULSE_HALF_SPAN` symbol periods at each end.
    """
    filters.validate_samples_per_symbol(samples_per_symbol)
    if not 0 <= back_off_db <= 60:
        raise InputError(f"The back-off must be 0 to 60 dB, not {back_off_db:g}.")
    ratio = filters.approximate_ratio(samples_per_symbol)
    taps = filters.design_pulse(ratio.numerator) * np.float32(10 ** (-back_off_db / 20))
    if peak_limit_db is not None:
        symbols = reduce_peaks(symbols, peak_limit_db)

    def shape_block(block: Samples) -> Samples:
        shaped = filters.resample_block(block, taps, ratio.numerator, ratio.denominator)
        return clip_magnitude(shaped, MAX_MAGNITUDE)

    tail = [np.zeros(PULSE_HALF_SPAN, np.complex64)]
    padded = itertools.chain(tail, symbols, tail)
    return filters.map_blocks(padded, shape_block, PULSE_HALF_SPAN, ratio)


def reduce_peaks(symbols: Iterable[Samples], peak_limit_db: float) -> Iterator[Samples]:
    """Change the symbols so that their waveform's peaks approach a limit (clipping and filtering).

    The correction passes through the pulse shape, so it adds no out-of-band power. The receiver
    sees it as noise.

    Args:
        symbols: Chunks of complex64 symbols of mean power 1.
        peak_limit_db: Peak power over the input's mean power, 0 to 20 dB.
    """
    validate_peak_limit(peak_limit_db)
    limit = 10 ** (peak_limit_db / 20)

    def reduce_block(block: Samples) -> Samples:
        for _ in range(_PEAK_REDUCTION_ITERATIONS):
            waveform = shape_symbols(block)
            excess = waveform - clip_magnitude(waveform, limit)
            block = block - np.float32(_PEAK_CORRECTION_GAIN) * apply_matched_filter(excess)
        return block

    context = 2 * PULSE_HALF_SPAN * _PEAK_REDUCTION_ITERATIONS
    return filters.map_blocks(symbols, reduce_block, context)


def validate_peak_limit(peak_limit_db: float) -> None:
    """Raise `InputError` unless `reduce_peaks` supports `peak_limit_db`."""
    if not 0 <= peak_limit_db <= 20:
        raise InputError(f"The peak limit must be 0 to 20 dB, not {peak_limit_db:g}.")


def shape_symbols(symbols: Samples) -> Samples:
    """Return the waveform at `OVERSAMPLING` samples per symbol, with the symbols' mean power."""
    return filters.resample_block(symbols, filters.design_pulse(OVERSAMPLING), OVERSAMPLING, 1)


def apply_matched_filter(waveform: Samples) -> Samples:
    """Invert `shape_symbols`."""
    taps = filters.design_pulse(OVERSAMPLING) / OVERSAMPLING
    return filters.resample_block(waveform, taps, 1, OVERSAMPLING)


def clip_magnitude(samples: Samples, limit: float) -> Samples:
    """Limit each sample's magnitude to `limit`, keeping its phase."""
    return samples * (np.float32(limit) / np.maximum(np.abs(samples), np.float32(limit)))

"""Radio impairments for simulated channels: amplifier, timing and clock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from edgejscc.errors import InputError
from edgejscc.link.modem import filters, modulator
from edgejscc.link.modem.filters import Samples

MAX_CLOCK_OFFSET_PPM = 10_000
MAX_DELAY_SAMPLES = 1 << 24
# Rapp's smoothness factor for a solid-state amplifier.
DEFAULT_SMOOTHNESS = 3.0
_TAP_COUNT = 24
_BLOCK_SAMPLES = 1 << 14


def amplify(
    samples: Samples,
    back_off_db: float,
    input_power: float = 1.0,
    smoothness: float = DEFAULT_SMOOTHNESS,
) -> Samples:
    """Apply Rapp's model of an amplifier, with a small-signal gain of 1 and no phase distortion.

    Args:
        samples: A complex64 waveform. For symbols, use `amplify_symbols`.
        back_off_db: Saturated power over `input_power`, -20 to 60 dB.
        input_power: Nominal mean power of `samples`.
        smoothness: The larger, the closer to an ideal limiter.
    """
    if not -20 <= back_off_db <= 60:
        raise InputError(f"The amplifier's back-off must be -20 to 60 dB, not {back_off_db:g}.")
    drive = np.abs(samples).astype(np.float64) ** 2 / (input_power * 10 ** (back_off_db / 10))
    return samples * ((1 + drive**smoothness) ** (-0.5 / smoothness)).astype(np.float32)


def amplify_symbols(
    symbols: Iterable[Samples], back_off_db: float, smoothness: float = DEFAULT_SMOOTHNESS
) -> Iterator[Samples]:
    """Yield unit-power `symbols` as they leave pulse shaping, `amplify` and a matched filter."""

    def amplify_block(block: Samples) -> Samples:
        waveform = amplify(modulator.shape_symbols(block), back_off_db, smoothness=smoothness)
        return modulator.apply_matched_filter(waveform)

    return filters.map_blocks(symbols, amplify_block, 2 * filters.PULSE_HALF_SPAN)


def compute_linear_gain(sent: Samples, amplified: Samples) -> float:
    """Return the gain g for which `amplified` - g `sent` is uncorrelated with `sent` (Bussgang)."""
    return float(np.vdot(sent, amplified).real / max(float(np.vdot(sent, sent).real), 1e-30))


def apply_timing_error(
    chunks: Iterable[Samples], delay: float = 0.0, clock_offset_ppm: float = 0.0
) -> Iterator[Samples]:
    """Yield a waveform as a receiver with another clock samples it.

    Output sample k is the input at time k / (1 + clock_offset_ppm / 1e6) - delay.

    Args:
        chunks: A complex64 waveform at 2 or more samples per symbol.
        delay: In input samples, 0 or more. It may be fractional.
        clock_offset_ppm: Excess of the receiver's sample rate over the nominal one.
    """
    if not 0 <= delay <= MAX_DELAY_SAMPLES:
        raise InputError(f"The delay must be 0 to {MAX_DELAY_SAMPLES} samples, not {delay:g}.")
    if not abs(clock_offset_ppm) <= MAX_CLOCK_OFFSET_PPM:
        raise InputError(
            f"The clock offset must be within {MAX_CLOCK_OFFSET_PPM} ppm, not {clock_offset_ppm:g}."
        )
    return _resample_stream(chunks, delay, 1 / (1 + clock_offset_ppm / 1e6))


def _resample_stream(chunks: Iterable[Samples], delay: float, step: float) -> Iterator[Samples]:
    half_length = _TAP_COUNT // 2
    # `pending[0]` is input sample `origin`.
    origin, output_index = -math.ceil(delay) - half_length, 0
    pending = np.zeros(-origin, np.complex64)
    for chunk in itertools.chain(chunks, [np.zeros(half_length, np.complex64)]):
        pending = np.concatenate([pending, chunk], dtype=np.complex64)
        stop = math.floor((origin + pending.size - half_length - 1 + delay) / step) + 1
        for start in range(output_index, stop, _BLOCK_SAMPLES):
            times = np.arange(start, min(stop, start + _BLOCK_SAMPLES)) * step - delay
            yield filters.interpolate(pending, times - origin, _TAP_COUNT)
        output_index = max(output_index, stop)
        discarded = max(0, math.floor(output_index * step - delay) - half_length - origin)
        pending, origin = pending[discarded:], origin + discarded

"""Pulse shapes, interpolation and streaming filters. Only the filters need SciPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgejscc.errors import InputError, import_optional

Samples = NDArray[np.complex64]

ROLL_OFF = 0.25
PULSE_HALF_SPAN = 12
MAX_SAMPLES_PER_SYMBOL = 4096
_MAX_RATIO_NUMERATOR = 1 << 16
_INTERPOLATION_PHASES = 1024
_BLOCK_SAMPLES = 1 << 16


def import_scipy_signal() -> Any:
    """Return `scipy.signal`, or raise an `InputError` that names the extra."""
    return import_optional("scipy.signal", "modem")


def validate_samples_per_symbol(samples_per_symbol: float) -> None:
    """Raise `InputError` unless the modem supports this ratio of sample rate to symbol rate."""
    if not 2 <= samples_per_symbol <= MAX_SAMPLES_PER_SYMBOL:
        raise InputError(
            f"The sample rate must be 2 to {MAX_SAMPLES_PER_SYMBOL} times the symbol rate, "
            f"not {samples_per_symbol:g} times."
        )


def approximate_ratio(ratio: float) -> Fraction:
    """Return `ratio` (1 or more) within 10 ppm, with terms that suit a polyphase filter."""
    return Fraction(ratio).limit_denominator(int(_MAX_RATIO_NUMERATOR / ratio))


@functools.lru_cache(maxsize=4)
def design_pulse(samples_per_symbol: int) -> NDArray[np.float32]:
    """Return the root raised cosine with which unit-power symbols give unit-power samples."""
    half_length = PULSE_HALF_SPAN * samples_per_symbol
    # The offset avoids the removable singularities at 0 and 1 / (4 ROLL_OFF).
    times = np.abs(np.arange(-half_length, half_length + 1)) / samples_per_symbol + 1e-8
    scaled = 4 * ROLL_OFF * times
    numerator = np.sin(np.pi * times * (1 - ROLL_OFF))
    numerator += scaled * np.cos(np.pi * times * (1 + ROLL_OFF))
    return (numerator / (np.pi * times * (1 - scaled**2))).astype(np.float32)


def generate_phasors(cycles: NDArray[np.float64]) -> Samples:
    """Return exp(2 pi j cycles), accurately for large arguments."""
    angles = (cycles - np.rint(cycles)).astype(np.float32) * np.float32(2 * np.pi)
    phasors = np.empty(angles.shape, np.complex64)
    phasors.real, phasors.imag = np.cos(angles), np.sin(angles)
    return phasors


@functools.cache
def _design_interpolator(tap_count: int) -> Samples:
    fractions = np.arange(_INTERPOLATION_PHASES + 1)[:, None] / _INTERPOLATION_PHASES
    offsets = np.arange(tap_count) - (tap_count // 2 - 1) - fractions
    window = np.i0(6 * np.sqrt(1 - (2 * offsets / tap_count) ** 2)) / np.i0(6)
    return (np.sinc(offsets) * window).astype(np.complex64)


def interpolate(samples: Samples, positions: NDArray[np.float64], tap_count: int = 12) -> Samples:
    """Evaluate a band-limited signal at fractional `positions` with a Kaiser-windowed sinc.

    12 taps suit frequencies up to 0.33 cycles per sample. Positions must be `tap_count / 2`
    samples inside the array.
    """
    indices = positions.astype(np.intp)
    phases = ((positions - indices) * _INTERPOLATION_PHASES + 0.5).astype(np.intp)
    windows = sliding_window_view(samples, tap_count)[indices - (tap_count // 2 - 1)]
    return np.einsum("ij,ij->i", windows, _design_interpolator(tap_count).take(phases, axis=0))


def resample_block(samples: Samples, taps: NDArray[np.floating], up: int, down: int) -> Samples:
    """Resample by `up / down` with the symmetric filter `taps`, without delay or rescaling."""
    planes = samples.view(np.float32).reshape(-1, 2).T
    if up == down:
        filtered = import_scipy_signal().oaconvolve(samples, taps, "same")
        return filtered.astype(np.complex64, copy=False)
    # Real arithmetic on I and Q takes half the multiplications.
    filtered = import_scipy_signal().resample_poly(planes, up, down, axis=1, window=taps / up)
    output = np.empty(filtered.shape[1], np.complex64)
    output.real, output.imag = filtered
    return output


def split_stream(chunks: Iterable[Samples], length: int) -> Iterator[Samples]:
    """Yield the samples of `chunks` in arrays of `length`, and then the remainder."""
    pending = np.zeros(0, np.complex64)
    for chunk in chunks:
        pending = np.concatenate([pending, chunk], dtype=np.complex64)
        while pending.size >= length:
            yield pending[:length]
            pending = pending[length:]
    if pending.size:
        yield pending


def map_blocks(
    chunks: Iterable[Samples],
    transform: Callable[[Samples], Samples],
    context: int,
    ratio: Fraction = Fraction(1),
) -> Iterator[Samples]:
    """Apply a shift-invariant `transform` to a stream, however the stream is cut into chunks.

    Args:
        chunks: The input stream.
        transform: Maps n samples to ceil(n * ratio) samples.
        context: Input samples on each side that affect an output sample.
        ratio: Output samples per input sample.
    """
    unit = ratio.denominator
    context = unit * math.ceil(context / unit)
    max_length = unit * math.ceil(max(_BLOCK_SAMPLES / max(1.0, float(ratio)), 4 * context) / unit)
    skipped = int(context * ratio)
    pending = np.zeros(context, np.complex64)
    for chunk in chunks:
        pending = np.concatenate([pending, chunk], dtype=np.complex64)
        while (length := min(pending.size - 2 * context, max_length) // unit * unit) >= context:
            yield transform(pending[: length + 2 * context])[skipped:][: int(length * ratio)]
            pending = pending[length:]
    if length := math.ceil((pending.size - context) * ratio):
        yield transform(np.pad(pending, (0, context)))[skipped:][:length]

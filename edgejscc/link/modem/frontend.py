"""The receiver's input stage: DC removal, resampling and a bounded sample history."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.modem import filters
from edgejscc.link.modem.filters import Samples

# How far back a frame is recovered from a later synchronization block.
HISTORY_SYMBOLS = 1 << 20
_MAX_CHUNK_SAMPLES = 1 << 17
_DC_WINDOW_SYMBOLS = 1 << 16
# A mean under this many variances of its estimate is the signal's own, and stays.
_DC_SIGNIFICANCE = 12.0
# Powers of samples over this magnitude could overflow float32 in a correlation.
_MAX_MAGNITUDE = 1e12
_RESAMPLER_HALF_SPAN = 5


class SampleBuffer:
    """Random access to the recent samples of a stream, which is read on demand.

    A waveform is held at 2 samples per symbol, and a stream of symbols at 1. Samples before the
    history and after the end of the stream read as 0.

    Args:
        chunks: 1-D complex arrays. Samples that are 0 or not finite are erasures.
        samples_per_symbol: Of `chunks`: 2 to 4096, or None if the samples are symbols.

    Attributes:
        is_paused: Whether the last chunk was empty, which means that the next one may be late.
    """

    def __init__(self, chunks: Iterable[NDArray[Any]], samples_per_symbol: float | None) -> None:
        self.is_waveform = samples_per_symbol is not None
        self.samples_per_symbol = 2 if self.is_waveform else 1
        source = _sanitize(chunks)
        if samples_per_symbol is not None:
            filters.validate_samples_per_symbol(samples_per_symbol)
            source = _resample(source, samples_per_symbol)
        # After the resampler, so that strong signals outside the passband cannot hide the DC.
        self._source = _remove_dc(source, self.samples_per_symbol)
        self._chunks: deque[Samples] = deque()
        self.start = self.stop = 0
        self.is_paused = False

    def has_sample(self, index: float, wait: bool = True) -> bool:
        """Read up to `index`. Return False if the stream ends, or pauses and `wait` is False."""
        while self.stop <= index:
            if self.is_paused and not wait:
                return False
            chunk = next(self._source, None)
            self.is_paused = chunk is not None and not chunk.size
            if chunk is None:
                return False
            if self.is_paused:
                continue
            self._chunks.append(chunk)
            self.stop += chunk.size
            history_start = min(index, self.stop) - HISTORY_SYMBOLS * self.samples_per_symbol
            while self.start + self._chunks[0].size < history_start:
                self.start += self._chunks.popleft().size
        return True

    def read(self, start: int, stop: int, required_stop: float | None = None) -> Samples:
        """Return a copy of samples `start` to `stop - 1`.

        If the stream pauses after `required_stop`, the remaining samples read as 0.
        """
        self.has_sample((stop if required_stop is None else required_stop) - 1)
        self.has_sample(stop - 1, wait=False)
        samples = np.zeros(stop - start, np.complex64)
        chunk_stop = self.stop
        for chunk in reversed(self._chunks):
            if chunk_stop <= start:
                break
            chunk_start = chunk_stop - chunk.size
            low, high = max(start, chunk_start), min(stop, chunk_stop)
            if low < high:
                samples[low - start : high - start] = chunk[low - chunk_start : high - chunk_start]
            chunk_stop = chunk_start
        return samples


def _sanitize(chunks: Iterable[NDArray[Any]]) -> Iterator[Samples]:
    """Yield complex64 copies of bounded length, with 0 in place of invalid samples."""
    for chunk in chunks:
        for start in range(0, max(1, chunk.size), _MAX_CHUNK_SAMPLES):
            with np.errstate(over="ignore", invalid="ignore"):
                samples = chunk[start : start + _MAX_CHUNK_SAMPLES].astype(np.complex64)
                samples[~(np.abs(samples) < _MAX_MAGNITUDE)] = 0
            yield samples


def _remove_dc(chunks: Iterable[Samples], samples_per_symbol: int) -> Iterator[Samples]:
    """Subtract a running mean in place. Erasures stay 0, and are left out of the mean."""
    window = _DC_WINDOW_SYMBOLS * samples_per_symbol
    total, energy, count = 0j, 0.0, 0.0
    for samples in chunks:
        is_present = samples != 0
        decay = math.exp(-samples.size / window)
        total = decay * total + complex(samples.sum())
        energy = decay * energy + float(np.vdot(samples, samples).real)
        count = decay * count + int(np.count_nonzero(is_present))
        if abs(total) ** 2 > _DC_SIGNIFICANCE * samples_per_symbol * energy > 0:
            np.subtract(samples, np.complex64(total / count), out=samples, where=is_present)
        yield samples


def _resample(chunks: Iterator[Samples], samples_per_symbol: float) -> Iterator[Samples]:
    """Resample to 2 samples per symbol. The passband ends at 0.78 of the symbol rate."""
    signal = filters.import_scipy_signal()
    ratio = 1 / filters.approximate_ratio(samples_per_symbol / 2)
    if ratio == 1:
        return chunks
    up, down = ratio.numerator, ratio.denominator
    taps = signal.firwin(4 * _RESAMPLER_HALF_SPAN * down + 1, 1 / down, window=("kaiser", 6.5))
    taps = (up * taps).astype(np.float32)
    context = int(_RESAMPLER_HALF_SPAN * samples_per_symbol) + 2
    return filters.map_blocks(
        chunks, lambda block: filters.resample_block(block, taps, up, down), context, ratio
    )

"""Timing and carrier estimation for one block of symbols, from its known symbols.

Within a block, the sampling instant is linear in the symbol index and the carrier phase is
quadratic. A grid search around the previous block's estimate finds the peak of the pilots'
correlation, and Gauss-Newton iterations refine it. Blocks can be taken in either direction.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.modem import filters, gains
from edgejscc.link.modem.filters import Samples
from edgejscc.link.modem.frontend import SampleBuffer
from edgejscc.link.modem.presence import compute_detection_score

MAX_SLIP_SYMBOLS = 1024
_MAX_DRIFT_SYMBOLS = 24
_MARGIN_SYMBOLS = _MAX_DRIFT_SYMBOLS + filters.PULSE_HALF_SPAN + 16
# Grid steps of the search: timing at the block's far end in symbols, phase at its ends in cycles.
_DRIFT_STEP, _CURVATURE_STEP = 0.75, 0.25
_MAX_RATE_STEPS = 400
_SEARCH_BATCH_ELEMENTS = 1 << 17
# Noise passes the lock test in one block of e^8.
_LOCK_MARGIN = 8.0
_MAX_ITERATIONS = 8
# The search ranges never shrink below these, so that the clock and the Doppler rate may change.
_MIN_CLOCK_RANGE, _MIN_RATE_RANGE = 2e-5, 5e-9
_MIN_IMPROVEMENT = 4.0
_MAX_TIMING_STEP = 0.5
_WIDE_CLOCK_RANGE, _WIDE_RATE_RANGE = 4e-4, 1e-7
_DERIVATIVE_STEP = 1 / 16
_ERASURE_POWER_RATIO = 1e-9


@dataclass(frozen=True)
class Track:
    """The timing and the carrier at symbol `index`.

    Attributes:
        index: Symbol index to which the other values refer.
        position: Index of that symbol in the `SampleBuffer`.
        step: Buffer samples per symbol.
        frequency: Carrier offset in cycles per symbol, after any inversion is undone.
        rate: Doppler rate in cycles per symbol squared.
        clock_range: Largest expected relative error of `step`.
        rate_range: Largest expected error of `rate`.
        is_inverted: Whether the spectrum is inverted, as by swapped I and Q.
    """

    index: float
    position: float
    step: float
    frequency: float
    rate: float
    clock_range: float
    rate_range: float
    is_inverted: bool

    def get_position(self, index: Any) -> Any:
        """Return the buffer position of symbol `index`, a number or an array."""
        return self.position + (index - self.index) * self.step

    def get_phase(self, index: Any) -> Any:
        """Return the carrier phase at symbol `index` in cycles, relative to `self.index`."""
        offset = index - self.index
        return offset * (self.frequency + self.rate / 2 * offset)

    def move_to(self, index: float) -> Track:
        """Return the same trajectory with another reference symbol."""
        frequency = self.frequency + self.rate * (index - self.index)
        return replace(self, index=index, position=self.get_position(index), frequency=frequency)

    def widen_ranges(self) -> Track:
        """Return the track with ranges that cover an estimate corrupted by a fade or a slip."""
        rate_range = self.rate_range + abs(self.rate) + _WIDE_RATE_RANGE
        clock_range = max(self.clock_range, _WIDE_CLOCK_RANGE)
        return replace(self, rate_range=rate_range, clock_range=clock_range)


class KnownSymbols(NamedTuple):
    """Unit-magnitude symbols at increasing indices."""

    indices: NDArray[np.intp]
    values: Samples

    def prepend(self, earlier: KnownSymbols) -> KnownSymbols:
        """Return the symbols of `earlier`, then these."""
        indices = np.concatenate([earlier.indices, self.indices])
        return KnownSymbols(indices, np.concatenate([earlier.values, self.values]))


class EqualizerInput(NamedTuple):
    """Per symbol: received = gain * sent + noise. An erased symbol is 0."""

    symbols: Samples
    gains: Samples
    noise_powers: NDArray[np.float32]


class BlockEstimator:
    """Symbols `start` to `stop - 1`, mixed down along `track` and matched-filtered.

    Args:
        buffer: The received samples.
        track: The prediction. `search` and `refine` update the attribute of this name.
        start: First symbol index.
        stop: One past the last symbol index.
        known: The known symbols in that range.
        max_slip: Largest timing error that `search` covers, in symbols.
    """

    def __init__(
        self,
        buffer: SampleBuffer,
        track: Track,
        start: int,
        stop: int,
        known: KnownSymbols,
        max_slip: float = 0.5,
    ) -> None:
        self.track = self._prediction = track
        self._start, self._stop, self._known = start, stop, known
        self._is_waveform = buffer.is_waveform
        self._max_offset = math.ceil(max_slip * buffer.samples_per_symbol)
        margin = _MARGIN_SYMBOLS + max_slip
        self._origin = math.floor(track.get_position(start - margin))
        stop_position = math.ceil(track.get_position(stop + margin))
        samples = buffer.read(self._origin, stop_position, round(track.get_position(stop)))
        if track.is_inverted:
            np.conjugate(samples, out=samples)
        if self._is_waveform:
            samples *= filters.generate_phasors(
                -self._get_mixer_phase(np.arange(self._origin, stop_position))
            )
        power = float(np.vdot(samples, samples).real) / samples.size
        self._erasure_magnitude = math.sqrt(power * _ERASURE_POWER_RATIO)
        if self._is_waveform:
            samples = filters.resample_block(samples, filters.design_pulse(2) / 2, 1, 1)
        self._samples = samples

    def search(self, bin_length: int = 64) -> bool:
        """Search timing, clock, frequency and rate, and adopt the best point if it is significant.

        Args:
            bin_length: Symbols that are summed before the frequency search, which therefore
                covers 1 / (2 bin_length) cycles per symbol to each side.

        Returns:
            Whether the known symbols were found.
        """
        track, (indices, values) = self.track, self._known
        bins = (indices - indices[0]) // bin_length
        bin_starts = np.flatnonzero(np.diff(bins, prepend=-1))
        bin_count = int(bins[-1]) + 1
        center = (indices[0] + indices[-1]) / 2
        offsets, clock_errors, rates = self._build_search_grid()
        times = indices[0] + np.mean((indices - indices[0]) % bin_length) - center
        times = times + bin_length * np.arange(bin_count)
        dechirp = filters.generate_phasors(-rates[:, None] / 2 * times**2)
        fft_size = 1 << (2 * bin_count - 1).bit_length()
        positions = track.get_position(indices) - self._origin + 0.5
        distances = (indices - track.index) * track.step
        batch_size = max(1, _SEARCH_BATCH_ELEMENTS // max(indices.size, rates.size * fft_size))
        best_score, best_point = 0.0, (0, 0, 0)
        for first in range(0, offsets.size, batch_size):
            batch = slice(first, first + batch_size)
            grid = positions + offsets[batch, None] + clock_errors[batch, None] * distances
            products = self._take_mixed_samples(grid.astype(np.intp)) * values.conj()
            sums = np.zeros((len(products), 1, bin_count), np.complex64)
            sums[:, 0, bins[bin_starts]] = np.add.reduceat(products, bin_starts, axis=1)
            spectra = np.fft.fft(sums * dechirp, fft_size, norm="ortho")
            magnitudes = np.abs(spectra).reshape(len(products), -1)
            energies = np.sum(np.abs(products) ** 2, axis=1, dtype=np.float64)
            peaks = magnitudes.max(axis=1).astype(np.float64)
            scores = fft_size * peaks**2 / np.maximum(energies, 1e-300)
            row = int(scores.argmax())
            if scores[row] > best_score:
                best_score = float(scores[row])
                best_point = (first + row, *divmod(int(magnitudes[row].argmax()), fft_size))
        score = compute_detection_score(best_score, 1.0, indices.size)
        if score < math.log(offsets.size * rates.size * fft_size) + _LOCK_MARGIN:
            return False
        timing_index, rate_index, frequency_index = best_point
        # Of the frequencies that the bins alias, take the one that the rate error predicts.
        expected_error = float(rates[rate_index]) * (center - track.index)
        deviation = frequency_index / (fft_size * bin_length) - expected_error
        frequency_error = expected_error + math.remainder(deviation, 1 / bin_length)
        track = replace(
            track,
            position=track.position + float(offsets[timing_index]),
            step=track.step * (1 + float(clock_errors[timing_index])),
        ).move_to(center)
        frequency = track.frequency + frequency_error
        self.track = replace(track, frequency=frequency, rate=track.rate + float(rates[rate_index]))
        return True

    def refine(self) -> None:
        """Maximize the likelihood near the current track, with the prediction as a prior."""
        is_present = self.get_products() != 0
        if np.count_nonzero(is_present) < 2:
            return
        known = KnownSymbols(self._known.indices[is_present], self._known.values[is_present])
        center = float(known.indices.mean())
        searched = None
        if self.track is not self._prediction:
            # The search assumed one gain. Segments would absorb its error instead of exposing it.
            self.track = self.track.move_to(center)
            self._iterate_newton_steps(known, use_segments=False)
            if not gains.has_change_point(self.get_products(known)):
                return
            self._iterate_newton_steps(known, use_segments=True)
            searched = self.track, self.get_products(known)
        # Under fading, the search also fits the fades' phases, so the prediction may be better.
        self.track = self._prediction.move_to(center)
        self._iterate_newton_steps(known, use_segments=True)
        if searched and not gains.is_better_fit(self.get_products(known), searched[1]):
            self.track = searched[0]

    def _iterate_newton_steps(self, known: KnownSymbols, use_segments: bool) -> None:
        for _ in range(_MAX_ITERATIONS):
            if self._apply_newton_step(known, use_segments) < _MIN_IMPROVEMENT:
                break

    def _apply_newton_step(self, known: KnownSymbols, use_segments: bool) -> float:
        """Update frequency, rate, timing and clock together, and return the gain in 2 ln(L)."""
        track, prior, (indices, values) = self.track, self._prediction, known
        products = self.get_products(known)
        power = np.vdot(products, products).real / products.size
        if power == 0:
            return 0.0
        threshold = gains.get_coarse_noise_power(products) if use_segments else math.inf
        starts, counts, means = gains.fit_segments(products, threshold)
        noise_power = power - counts @ np.abs(means) ** 2 / products.size
        noise_power = max(noise_power, power / gains.MAX_SNR)
        # A segment that holds only noise must not steer the estimate.
        gain = np.repeat(means * (np.abs(means) ** 2 * counts > 8 * noise_power), counts)
        # The weight cancels the neighboring symbols' self-noise at a high SNR.
        weight = np.abs(gain) ** 2 / (np.abs(gain) ** 2 + noise_power)
        slopes = np.zeros_like(products)
        if self._is_waveform:
            late, early = (self._sample(indices, sign * _DERIVATIVE_STEP) for sign in (1, -1))
            slopes += (late - early) * values.conj() / (2 * _DERIVATIVE_STEP)
        times = indices - track.index
        rotation, timing = -2j * np.pi * gain, np.sqrt(weight) * slopes
        jacobian = np.stack([rotation * times, rotation * times**2 / 2, timing, timing * times])
        # Each segment has a gain of its own, so only the variation within it is evidence.
        jacobian -= np.repeat(np.add.reduceat(jacobian, starts, axis=1) / counts, counts, axis=1)
        timing_errors = (slopes.conj() * (gain - weight * products)).real
        carrier_gradient = (jacobian[:2].conj() @ (gain - products)).real
        gradient = np.array([*carrier_gradient, timing_errors.sum(), timing_errors @ times])
        precisions = np.array([1e-2, prior.rate_range / 2, 1, prior.clock_range / 2]) ** -2
        deviations = np.array([0, track.rate - prior.rate, 0, track.step / prior.step - 1])
        gradient = 2 * gradient / noise_power - precisions * deviations
        hessian = 2 * (jacobian.conj() @ jacobian.T).real / noise_power + np.diag(precisions)
        scale = np.outer(*[np.diag(hessian) ** -0.5] * 2)
        covariance = np.linalg.inv(hessian * scale) * scale
        update = covariance @ gradient
        update /= max(1, np.abs(update[2] + update[3] * times[[0, -1]]).max() / _MAX_TIMING_STEP)
        self.track = replace(
            track,
            frequency=track.frequency + update[0],
            rate=track.rate + update[1],
            position=track.position + update[2] * track.step,
            step=track.step * (1 + update[3]),
            rate_range=_get_range(covariance[1, 1], _MIN_RATE_RANGE, prior.rate_range),
            clock_range=_get_range(covariance[3, 3], _MIN_CLOCK_RANGE, prior.clock_range),
        )
        return float(update @ gradient)

    def get_products(self, known: KnownSymbols | None = None) -> gains.Complex:
        """Return the received symbols times the conjugates of `known`, and 0 for erasures."""
        indices, values = known or self._known
        return (self._sample(indices) * values.conj()).astype(np.complex128)

    def demodulate(self) -> EqualizerInput:
        """Return the block's symbols with their gains and noise powers."""
        symbols = self._sample(np.arange(self._start, self._stop))
        indices, values = self._known
        products = (symbols[indices - self._start] * values.conj()).astype(np.complex128)
        is_present = products != 0
        if np.count_nonzero(is_present) < 2:
            return EqualizerInput(symbols, np.zeros_like(symbols), np.ones(symbols.size, "f4"))
        segments = gains.estimate_gains(products[is_present])
        offsets = indices[is_present] - self._start
        lengths = np.diff([0, *offsets[segments.starts[1:]], symbols.size])
        gain = np.repeat(segments.gains.astype(np.complex64), lengths)
        noise_powers = np.repeat(np.maximum(segments.noise_powers, 1e-36).astype("f4"), lengths)
        # A gain changes at an unknown symbol between two pilots.
        stops, starts = offsets[segments.starts[1:]], offsets[segments.starts[1:] - 1] + 1
        powers = np.abs(segments.gains) ** 2 + segments.noise_powers
        for length in np.unique((stops - starts)[stops > starts]):
            changes = np.flatnonzero(stops - starts == length)
            between = starts[changes, None] + np.arange(length)
            probabilities = gains.locate_changes(
                np.abs(symbols[between]).astype(np.float64) ** 2,
                powers[changes],
                powers[changes + 1],
            )
            jumps = np.diff(segments.gains)[changes, None]
            gain[between] += probabilities * jumps
            variances = np.maximum(probabilities * (1 - probabilities), 0)
            noise_powers[between] += variances * np.abs(jumps) ** 2
        return EqualizerInput(symbols, gain, noise_powers)

    def _sample(self, indices: NDArray[np.intp], delay: float = 0.0) -> Samples:
        """Return the symbols at `indices` along the current track, `delay` symbols late."""
        times = indices + delay
        positions, cycles = self.track.get_position(times), -self.track.get_phase(times)
        local_positions = (positions - self._origin).clip(8, self._samples.size - 9)
        if self._is_waveform:
            symbols = filters.interpolate(self._samples, local_positions)
            cycles += self._get_mixer_phase(positions)
        else:
            symbols = self._samples[np.rint(local_positions).astype(np.intp)]
        symbols *= filters.generate_phasors(cycles)
        symbols[np.abs(symbols) <= self._erasure_magnitude] = 0
        return symbols

    def _get_mixer_phase(self, positions: NDArray[Any]) -> Any:
        """Return the predicted carrier phase at buffer `positions`, in cycles."""
        mixer = self._prediction
        return mixer.get_phase(mixer.index + (positions - mixer.position) / mixer.step)

    def _take_mixed_samples(self, indices: NDArray[np.intp]) -> Samples:
        """Return the samples at `indices` of `_samples`, without the predicted carrier.

        A waveform is mixed before its matched filter. Symbols are mixed only where they are read.
        """
        samples = self._samples.take(indices, mode="clip")
        if not self._is_waveform:
            samples *= filters.generate_phasors(-self._get_mixer_phase(indices + self._origin))
        return samples

    def _build_search_grid(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return paired timing offsets (samples) and clock errors, and the rate errors."""
        track, indices = self.track, self._known.indices
        distance = max(abs(indices[0] - track.index), abs(indices[-1] - track.index))
        drift = min(track.clock_range * distance, _MAX_DRIFT_SYMBOLS) * self._is_waveform
        rate_step = 2 * _CURVATURE_STEP / ((indices[-1] - indices[0]) / 2) ** 2
        drift_steps = round(drift / _DRIFT_STEP)
        rate_steps = min(round(track.rate_range / rate_step), _MAX_RATE_STEPS)
        if self._max_offset > 2:
            # A search for a slip has too many offsets to search the other parameters too.
            drift_steps = rate_steps = 0
        # A wide grid of clock errors includes lines close to any small offset.
        max_offset = self._max_offset if drift_steps < 4 else 0
        offset_count = 2 * max_offset + 1
        drifts, offsets = np.divmod(np.arange((2 * drift_steps + 1) * offset_count), offset_count)
        rates = np.arange(-rate_steps, rate_steps + 1) * rate_step
        return offsets - max_offset, (drifts - drift_steps) * _DRIFT_STEP / distance, rates


def _get_range(variance: float, minimum: float, previous_range: float) -> float:
    """Return four standard deviations, but no more than `previous_range`."""
    return max(minimum, min(4 * math.sqrt(variance), previous_range))

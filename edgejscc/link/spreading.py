"""Interleaving, scrambling and spreading: an orthogonal map that converts erasures to white noise.

It uses only integer arithmetic, SHAKE-128 and the DFT, as `docs/link-format.md` specifies.
"""

from __future__ import annotations

import functools
import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.frame import Symbols
from edgejscc.rate import ceil_divide

LANES = 63
_SMALL_PRIME_PRODUCT = 2 * 3 * 5 * 7 * 11 * 13 * 17 * 19 * 23
_QPSK_POINTS = np.array([1, 1j, -1, -1j], np.complex64)
# Adjacent symbols come from one code channel and one image region, so their power is similar.
_POWER_WINDOW_SYMBOLS = 64
_MAX_ITERATIONS = 8
# Iteration stops unless the error variance falls below this fraction of its previous value.
_MAX_VARIANCE_RATIO = 0.93
# Slot SNRs within this fraction of their maximum are treated as equal.
_SNR_TOLERANCE = 0.02


def generate_qpsk_sequence(label: str, count: int) -> Symbols:
    """Return `count` values of 1, j, -1 or -j, from each byte of SHAKE-128(`label`) modulo 4."""
    stream = np.frombuffer(hashlib.shake_128(label.encode()).digest(count), np.uint8)
    return _QPSK_POINTS[stream & 3]


def count_slots(symbol_count: int) -> int:
    """Return the smallest sufficient slot count with no prime factor above 23, for a fast DFT."""
    slot_count = max(1, ceil_divide(symbol_count, LANES))
    while pow(_SMALL_PRIME_PRODUCT, slot_count.bit_length(), slot_count):
        slot_count += 1
    return slot_count


def make_interleaver(size: int) -> NDArray[np.intp]:
    """Return the permutation i * step mod `size`.

    The step is close to `size` over the golden ratio, so each lane samples the tile uniformly.
    """
    step = (math.isqrt(5 * size * size) - size) // 2
    while math.gcd(step, size) != 1:
        step += 1
    return (np.arange(size, dtype=np.int64) * step % size).astype(np.intp)


def make_slot_permutation(slot_count: int) -> NDArray[np.intp]:
    """Return a pseudorandom slot order, which makes burst erasures act like independent ones."""
    keys = np.frombuffer(hashlib.shake_128(b"edgejscc link 1 slots").digest(4 * slot_count), "<u4")
    return np.argsort(keys, kind="stable")


class Spreader:
    """The spreading transform for tiles of `symbol_count` symbols.

    Attributes:
        slot_count: The number of slots per tile.
        power_gain: The factor on the symbols' power that compensates for the zero padding.
    """

    def __init__(self, symbol_count: int) -> None:
        self.symbol_count, self.slot_count = symbol_count, count_slots(symbol_count)
        padded_size = LANES * self.slot_count
        self.power_gain = padded_size / max(1, symbol_count)
        self._slot_order = make_slot_permutation(self.slot_count)
        interleaver = make_interleaver(padded_size)
        # A padding position reads an arbitrary symbol, and its scrambler value is 0.
        self._interleaver = np.minimum(interleaver, max(0, symbol_count - 1))
        self._scrambler = generate_qpsk_sequence("edgejscc link 1 scrambler", padded_size)
        self._scrambler *= (interleaver < symbol_count).astype(np.complex64)
        self._scrambler *= np.float32(math.sqrt(self.power_gain))

    @functools.cached_property
    def _inverse_tables(self) -> tuple[NDArray[np.intp], Symbols]:
        """The deinterleaver's indices and the descrambler's factors."""
        payload_indices = np.flatnonzero(self._scrambler)
        deinterleaver = np.empty(self.symbol_count, np.intp)
        deinterleaver[self._interleaver[payload_indices]] = payload_indices
        return deinterleaver, 1 / self._scrambler[deinterleaver]

    def spread(self, symbols: Symbols) -> Symbols:
        """Map (symbol_count,) to (slot_count, LANES), with equal energy per symbol in each slot."""
        if self.symbol_count == 0:
            return np.zeros((self.slot_count, LANES), np.complex64)
        lanes = symbols.take(self._interleaver, mode="wrap")
        lanes *= self._scrambler
        spectra = np.fft.fft(lanes.reshape(LANES, -1), norm="ortho")
        return spectra.astype(np.complex64, copy=False).T[self._slot_order]

    def despread(self, slots: Symbols) -> Symbols:
        """Invert `spread`."""
        deinterleaver, descrambler = self._inverse_tables
        spectra = np.empty((LANES, self.slot_count), np.complex64)
        spectra.T[self._slot_order] = slots
        lanes = np.fft.ifft(spectra, norm="ortho")
        symbols = lanes.astype(np.complex64, copy=False).take(deinterleaver, mode="wrap")
        symbols *= descrambler
        return symbols

    def recover(self, slots: Symbols, slot_snrs: NDArray[np.float64]) -> tuple[Symbols, float]:
        """Despread slots of unequal SNR, by expectation propagation with a Gaussian prior.

        A faded or erased slot causes interference between all symbols. Most of it comes from the
        few high-power code channels, which are also the easiest to estimate, so each iteration
        estimates them and cancels their interference.

        Args:
            slots: Equalized samples, complex64 of shape (slot_count, LANES).
            slot_snrs: The linear SNR of each slot, and 0 for an erased one.

        Returns:
            An unbiased estimate of the symbols, and the power of its white error.
        """
        if self.symbol_count == 0 or np.ptp(slot_snrs) <= _SNR_TOLERANCE * slot_snrs.max():
            return self.despread(slots), float(np.mean(1 / slot_snrs)) / self.power_gain
        estimate, error_variance, residual = np.zeros(self.symbol_count, np.complex64), 1.0, slots
        for iteration in range(1, _MAX_ITERATIONS + 1):
            mmse_weight = slot_snrs * error_variance / (1 + slot_snrs * error_variance)
            weights = mmse_weight / mmse_weight.mean()
            symbols = estimate + self.despread(residual * weights.astype(np.float32)[:, None])
            noise_power = max(error_variance * (1 / mmse_weight.mean() - 1), 1e-12)
            noise_power /= self.power_gain
            if iteration == _MAX_ITERATIONS:
                break
            estimate = _compute_extrinsic_estimate(symbols, noise_power)
            residual = slots - self.spread(estimate)
            # The residual power beyond each slot's noise power is the error of `estimate`.
            weighted_power = mmse_weight * compute_slot_energy(residual) / LANES
            excess_power = weighted_power - error_variance * (1 - mmse_weight)
            next_variance = float(mmse_weight @ excess_power / (mmse_weight @ mmse_weight))
            if not next_variance < _MAX_VARIANCE_RATIO * error_variance:
                break
            error_variance = max(next_variance, noise_power / 4)
        return symbols, float(noise_power)


def compute_slot_energy(slots: Symbols) -> NDArray[np.float32]:
    """Return the energy of each row of a 2-D complex64 array. Overflow gives infinity."""
    values = np.ascontiguousarray(slots).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.einsum("ij,ij->i", values, values)


def _compute_extrinsic_estimate(symbols: Symbols, noise_power: float) -> Symbols:
    """Return a Wiener estimate, corrected so that its error is uncorrelated with the noise."""
    starts = np.arange(0, max(1, symbols.size - _POWER_WINDOW_SYMBOLS + 1), _POWER_WINDOW_SYMBOLS)
    lengths = np.diff(starts, append=symbols.size)
    power = np.add.reduceat(symbols.real**2 + symbols.imag**2, starts) / lengths
    wiener_gains = np.clip(1 - noise_power / np.maximum(power, 1e-20), 0, 1)
    # The second term is the derivative through each symbol's effect on its window's gain.
    derivatives = wiener_gains + np.where(wiener_gains > 0, (1 - wiener_gains) / lengths, 0)
    divergence = min(float(np.average(derivatives, weights=lengths)), 1 - 1e-4)
    extrinsic_gains = (wiener_gains - divergence) / (1 - divergence)
    return symbols * np.repeat(extrinsic_gains.astype(np.float32), lengths)

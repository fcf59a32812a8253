"""Demodulation of one block of a frame's slots."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.modem.filters import Samples
from edgejscc.link.modem.framing import FrameLayout
from edgejscc.link.modem.frontend import SampleBuffer
from edgejscc.link.modem.tracking import BlockEstimator, KnownSymbols, Track
from edgejscc.link.spreading import compute_slot_energy

_MAX_SYNC_CONTEXT_SYMBOLS = 1 << 14
_MAX_ERASED_FRACTION = 0.25
# A slot with this many times its expected power was hit by interference.
_BURST_POWER_RATIO = 3.0


class EqualizedSlots(NamedTuple):
    """A block's slots.

    Attributes:
        symbols: Shape (slots, 63), divided by the channel gain.
        snr: Linear SNR of each slot, 0 if it is lost.
        noise_powers: Noise power of each slot, at the received scale.
    """

    symbols: Samples
    snr: NDArray[np.float64]
    noise_powers: NDArray[np.float64]

    def merge(self, other: EqualizedSlots) -> EqualizedSlots:
        """Return the better of two demodulations of each slot."""
        is_better = other.snr > self.snr
        return EqualizedSlots(
            np.where(is_better[:, None], other.symbols, self.symbols),
            np.maximum(other.snr, self.snr),
            np.where(is_better, other.noise_powers, self.noise_powers),
        )


def demodulate_slots(
    buffer: SampleBuffer,
    layout: FrameLayout,
    track: Track,
    slots: range,
    max_slip: float,
    use_sync_block: bool,
) -> tuple[EqualizedSlots | None, Track | None]:
    """Estimate the channel of consecutive `slots` from their pilots, and equalize them.

    Args:
        buffer: The received samples.
        layout: The frame's layout.
        track: The predicted timing and carrier.
        slots: Slot indices with no synchronization block among them.
        max_slip: Largest timing error to search, in symbols.
        use_sync_block: Whether a synchronization block that directly precedes the slots counts
            as pilots.

    Returns:
        The slots, or None if a search for a slip failed; and the block's track if it is locked.
    """
    pilot_count, slot_length = layout.pilots_per_slot, layout.slot_length
    start = layout.get_slot_start(slots.start)
    stop = start + len(slots) * slot_length
    indices = np.arange(start, stop, slot_length)[:, None] + np.arange(pilot_count)
    known = KnownSymbols(indices.ravel(), layout.generate_pilots(slots.start, slots.stop).ravel())
    if use_sync_block and slots.start in layout.sync_slots:
        sync_block = layout.generate_sync_block(layout.sync_slots.index(slots.start))
        context = sync_block[-_MAX_SYNC_CONTEXT_SYMBOLS:]
        known = known.prepend(KnownSymbols(np.arange(start - context.size, start), context))
    estimator = BlockEstimator(buffer, track, int(known.indices[0]), stop, known, max_slip)
    is_locked = estimator.search()
    if not is_locked and max_slip > 1:
        return None, None
    estimator.refine()
    symbols, gains, noise_powers = estimator.demodulate()
    received = symbols[start - stop :].reshape(-1, slot_length)
    lane_gains, lane_noise = (
        values[start - stop :].reshape(-1, slot_length)[:, pilot_count:]
        for values in (gains, noise_powers)
    )
    gain, noise = lane_gains[:, 0], lane_noise[:, 0].astype(np.float64)
    gain_power = np.abs(gain).astype(np.float64) ** 2
    is_constant = gain == lane_gains[:, -1]
    inverse_gain = np.divide(1, gain, out=np.zeros_like(gain), where=is_constant & (gain_power > 0))
    payload, expected_power = received[:, pilot_count:] * inverse_gain[:, None], gain_power + noise
    if (rows := np.flatnonzero(~is_constant)).size:
        # A slot in which the gain changes takes the unbiased MMSE estimate.
        lane_powers = np.abs(lane_gains[rows]).astype(np.float64) ** 2 + lane_noise[rows]
        error_variance = np.mean(lane_noise[rows] / lane_powers, axis=1)
        weight = np.maximum(1 - error_variance, 1e-9)
        equalizer = lane_gains[rows].conj() / (lane_powers * weight[:, None])
        payload[rows] = received[rows, pilot_count:] * equalizer
        expected_power[rows] = lane_powers.mean(axis=1)
        gain_power[rows], noise[rows] = np.stack([weight, error_variance]) * expected_power[rows]
    power = compute_slot_energy(received) / slot_length
    erased_fraction = np.mean(received[:, : layout.nonzero_symbols_per_slot] == 0, axis=1)
    is_received = (gain_power > 0) & (erased_fraction <= _MAX_ERASED_FRACTION)
    is_received &= power < _BURST_POWER_RATIO * expected_power
    noise += erased_fraction * gain_power
    payload[~is_received] = 0
    equalized = EqualizedSlots(payload, is_received * gain_power / noise, noise)
    return equalized, estimator.track if is_locked else None

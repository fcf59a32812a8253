"""Preparation of version 1 samples: DC removal, swapped I/Q, and the test that a frame is there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.frame import FrameLostError, Symbols
from edgejscc.link.layer import SLOT_SYMBOLS
from edgejscc.link.modem.presence import (
    MAX_FALSE_ALARM_PROBABILITY,
    compute_false_alarm_probability,
)
from edgejscc.link.pilots import estimate_channel, generate_pilots
from edgejscc.link.spreading import LANES, Spreader, count_slots
from edgejscc.rate import compute_noise_power

# A mean under this many variances of its estimate is the signal's own, and stays.
_DC_SIGNIFICANCE = 12.0
# Pilots with a smaller mean squared error have passed through no channel, only quantization.
_MAX_QUANTIZATION_ERROR = 1e-3
# The fraction of the detection score of a known SNR that a frame must reach.
_MIN_SCORE_FRACTION = 0.5
_POWER_WINDOW_SYMBOLS = 64
# The variance of the windows' powers, as a multiple of white noise's, that proves a slot count.
_MIN_POWER_VARIANCE_RATIO = 4.0
_MIN_LENGTH_TEST_SLOTS = 16
_END_SEARCH_SLOTS = 4


class FrameVerifier:
    """Passes on the tiles whose pilots are present, without DC and with I and Q in order.

    Args:
        known_snr_db: The channel's SNR, if a source other than the samples states it. A tile with
            too few pilots for a proof at that SNR must then reach only a lower detection score.

    Attributes:
        notes: Sentences for the frame's report.
    """

    def __init__(self, known_snr_db: float | None = None) -> None:
        self._known_snr_db = known_snr_db
        self.notes: list[str] = []

    def verify_tiles(self, samples: Iterable[Symbols]) -> Iterator[Symbols]:
        """Yield each tile's corrected samples, or an empty array if its pilots are absent.

        Raises:
            FrameLostError: At the end of `samples`, if the pilots of every tile are absent.
        """
        # Held back, so that the error precedes the decoder's less specific one.
        absent_count, has_verified_tile = 0, False
        for index, tile_samples in enumerate(samples):
            verified = self._verify_tile(index, remove_dc(tile_samples))
            if verified is None:
                absent_count += 1
                continue
            yield from itertools.repeat(tile_samples[:0], absent_count)
            absent_count, has_verified_tile = 0, True
            yield verified
        if absent_count and not has_verified_tile:
            raise FrameLostError(
                "The frame was lost: the samples do not contain its pilots. They are noise, have a "
                "frequency offset or fading too fast for link version 1, or do not start at the "
                "frame's first symbol. If the frame is too short to detect at a low SNR, pass "
                "`snr_db`."
            )

    def _verify_tile(self, index: int, samples: Symbols) -> Symbols | None:
        products = _get_pilot_products(samples, index)
        present = products[products != 0]
        if not present.size:
            return None
        if np.mean(np.abs(present - 1) ** 2) < _MAX_QUANTIZATION_ERROR:
            return samples
        probability = compute_false_alarm_probability(products)
        if probability <= MAX_FALSE_ALARM_PROBABILITY:
            return samples
        if has_pilots(samples.conj(), index):
            self._add_note("I and Q were swapped.")
            return samples.conj()
        if probability <= self._get_max_probability(present.size):
            self._add_note(
                f"The pilots are too few to prove a frame at {self._known_snr_db:.0f} dB, so "
                "noise could have produced this result."
            )
            return samples
        return None

    def _get_max_probability(self, pilot_count: int) -> float:
        if self._known_snr_db is None:
            return 0.0
        snr = 1 / compute_noise_power(self._known_snr_db)
        mean_score = (pilot_count - 1) * math.log1p(snr)
        deviation = math.sqrt(pilot_count * (1 - (1 + snr) ** -2))
        min_score = min(_MIN_SCORE_FRACTION * mean_score, mean_score - 4 * deviation)
        # The factor bounds the number of frequencies and segment lengths that the test searches.
        return min(1.0, 16 * pilot_count * math.exp(-min_score))

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def remove_dc(samples: Symbols) -> Symbols:
    """Subtract the mean if it is significant. Erasures (0 or not finite) are unchanged."""
    is_present = np.isfinite(samples) & (samples != 0)
    present = samples[is_present].astype(np.complex128)
    if abs(present.sum()) ** 2 <= _DC_SIGNIFICANCE * np.vdot(present, present).real:
        return samples
    return np.where(is_present, samples - np.complex64(present.mean()), samples)


def has_pilots(samples: Symbols, tile_index: int, first_slot: int = 0) -> bool:
    """Return whether `samples` are the slots of a tile, from its slot `first_slot`."""
    products = _get_pilot_products(samples, tile_index, first_slot)
    return compute_false_alarm_probability(products) <= MAX_FALSE_ALARM_PROBABILITY


def is_shorter_tile(samples: Symbols, slot_count: int) -> bool:
    """Return whether `samples` start with a complete first tile of fewer than `slot_count` slots.

    Pilots do not depend on a tile's length, so they cannot tell it from a truncated tile. But the
    power of a code varies along it, and despreading with any other slot count makes it uniform.
    """
    samples = remove_dc(np.where(np.isfinite(samples), samples, 0))
    products = _get_pilot_products(samples, 0)
    if np.count_nonzero(products) < _MIN_LENGTH_TEST_SLOTS:
        return False
    increment = estimate_channel(products, products != 0, 1.0).phase_increment
    sums = np.cumsum(products * np.exp(-1j * increment * np.arange(products.size)))
    end = int(np.argmax(np.abs(sums) ** 2 / np.arange(1, sums.size + 1))) + 1
    first = max(_MIN_LENGTH_TEST_SLOTS, end - _END_SEARCH_SLOTS)
    for count in range(first, min(end + _END_SEARCH_SLOTS, products.size, slot_count - 1) + 1):
        if count_slots(LANES * count) != count:
            continue
        indices = np.arange(count * SLOT_SYMBOLS)
        derotated = samples[: indices.size] * np.exp(-1j * increment / SLOT_SYMBOLS * indices)
        slots = derotated.astype(np.complex64).reshape(count, SLOT_SYMBOLS)
        powers = np.abs(Spreader(LANES * count).despread(slots[:, 1:])).astype(np.float64) ** 2
        powers = powers[: powers.size - powers.size % _POWER_WINDOW_SYMBOLS]
        means = powers.reshape(-1, _POWER_WINDOW_SYMBOLS).mean(axis=1)
        if means.var() * _POWER_WINDOW_SYMBOLS > _MIN_POWER_VARIANCE_RATIO * means.mean() ** 2:
            return True
    return False


def _get_pilot_products(samples: Symbols, tile_index: int, first_slot: int = 0) -> NDArray[Any]:
    """Return each complete slot's pilot times the sent one's conjugate, and 0 for an erasure."""
    received = samples[: samples.size - samples.size % SLOT_SYMBOLS : SLOT_SYMBOLS]
    sent = generate_pilots(tile_index, first_slot + received.size)[first_slot:]
    return np.where(np.isfinite(received), received, 0).astype(np.complex128) * sent.conj()

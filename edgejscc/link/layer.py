"""The link layer: spreading and pilots at the transmitter, and equalization at the receiver."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from edgejscc.link.frame import Header, LinkStatistics, ReceivedFrame, ReceivedTile, Symbols
from edgejscc.link.pilots import MAX_SNR, estimate_channel, generate_pilots
from edgejscc.link.spreading import LANES, Spreader, compute_slot_energy, count_slots
from edgejscc.rate import compute_noise_power, validate_snr

LINK_VERSION = 1
SLOT_SYMBOLS = 1 + LANES
# Below this SNR, a decoded tile has a larger error than a blank one.
MIN_SNR_DB = -20.0
# A gain estimate is reliable if it averages at least this many pilots.
_MIN_RELIABLE_PILOTS = 4
# A slot with this multiple of the energy that the largest reliable gain predicts is interference.
_INTERFERENCE_ENERGY_RATIO = 3.0
_get_spreader = functools.lru_cache(maxsize=2)(Spreader)


def get_tile_lengths(header: Header, link: bool = True) -> list[int]:
    """Return the number of symbols that each tile transmits, with pilots and padding if `link`."""
    counts = header.tile_symbol_counts
    lengths = {n: SLOT_SYMBOLS * count_slots(n) if link else n for n in set(counts)}
    return [lengths[count] for count in counts]


def count_transmitted_symbols(header: Header, link: bool = True) -> int:
    """Return the number of symbols transmitted per frame, with pilots and padding if `link`."""
    return sum(get_tile_lengths(header, link))


def build_link_frame(tiles: Iterable[Symbols]) -> Iterator[Symbols]:
    """Yield each tile as slots of 1 pilot and 63 spread symbols: 1-D complex64 of mean power 1."""
    for index, symbols in enumerate(tiles):
        spreader = _get_spreader(symbols.size)
        slots = np.empty((spreader.slot_count, SLOT_SYMBOLS), np.complex64)
        slots[:, 0] = generate_pilots(index, spreader.slot_count)
        slots[:, 1:] = spreader.spread(symbols)
        yield slots.reshape(-1)


def receive_frame(
    header: Header, samples: Iterable[Symbols], link: bool = True, snr_db: float | None = None
) -> ReceivedFrame:
    """Recover a frame lazily from its samples.

    Args:
        header: The frame's parameters.
        samples: One 1-D complex64 array per tile. Missing and non-finite samples are erasures.
        link: Whether the samples come from `build_link_frame`. Otherwise they are bare symbols.
        snr_db: The channel's SNR. The default is the pilots' estimate, or without `link` the SNR
            that the encoder assumed.
    """
    snr_db = None if snr_db is None else validate_snr(snr_db)
    if link:
        receiver = Receiver(header, snr_db)
        return ReceivedFrame(header, receiver.receive_tiles(samples), receiver.get_statistics)
    snr_db = header.snr_db if snr_db is None else snr_db
    tiles = map(_receive_bare_tile, samples, header.tile_symbol_counts, itertools.repeat(snr_db))
    return ReceivedFrame(header, tiles, snr_db=snr_db)


def _receive_bare_tile(samples: Symbols, symbol_count: int, snr_db: float) -> ReceivedTile:
    if samples.size == symbol_count and np.isfinite(samples).all():
        return ReceivedTile(samples, snr_db)
    padded = np.pad(samples, (0, symbol_count - samples.size), constant_values=np.nan)
    return ReceivedTile.apply_mmse_weights(padded, np.isfinite(padded), snr_db)


class Receiver:
    """Inverts `build_link_frame` for one frame, and accumulates its `LinkStatistics`.

    Args:
        header: The frame's parameters.
        snr_db: The channel's SNR, if known. It replaces the noise estimate; gain and phase are
            always estimated.
    """

    def __init__(self, header: Header, snr_db: float | None = None) -> None:
        self._header, self._snr_db = header, snr_db
        self._slot_count = self._tile_count = 0
        self._signal_sum = self._noise_sum = self._phase_increment_sum = self._snr_db_sum = 0.0

    def receive_tiles(self, samples: Iterable[Symbols]) -> Iterator[ReceivedTile]:
        """Yield a tile for each array. Missing, all-zero and non-finite slots are erasures."""
        for index, tile_samples in enumerate(itertools.islice(samples, self._header.tile_count)):
            tile = self._receive_tile(index, tile_samples)
            if tile is None:
                yield ReceivedTile.make_lost()
            else:
                self._tile_count += 1
                self._snr_db_sum += tile.snr_db
                yield tile

    def get_statistics(self) -> LinkStatistics:
        """Return the statistics so far. Tiles that have not been consumed count as lost."""
        received_count = self._slot_count * SLOT_SYMBOLS
        lost_fraction = 1 - received_count / count_transmitted_symbols(self._header)
        lost_tile_count = self._header.tile_count - self._tile_count
        if not self._tile_count:
            return LinkStatistics(None, None, None, None, lost_fraction, lost_tile_count)
        return LinkStatistics(
            estimated_snr_db=_to_decibels(self._signal_sum / self._noise_sum),
            effective_snr_db=self._snr_db_sum / self._tile_count,
            gain_db=_to_decibels(self._signal_sum / self._slot_count),
            offset=self._phase_increment_sum / self._slot_count / (2 * math.pi * SLOT_SYMBOLS),
            lost_share=lost_fraction,
            lost_tiles=lost_tile_count,
        )

    def _receive_tile(self, index: int, samples: Symbols) -> ReceivedTile | None:
        """Detect erasures, estimate the channel, equalize and despread. None is a lost tile."""
        slots = samples[: samples.size - samples.size % SLOT_SYMBOLS].reshape(-1, SLOT_SYMBOLS)
        energy = compute_slot_energy(slots)
        is_received = np.isfinite(energy) & (energy > 0)
        if not is_received.any():
            return None
        spreader = _get_spreader(self._header.tile_symbol_counts[index])
        if not is_received.all() or len(slots) < spreader.slot_count:
            padding = (0, spreader.slot_count - len(slots))
            slots = np.pad(np.where(is_received[:, None], slots, 0), (padding, (0, 0)))
            is_received, energy = np.pad(is_received, padding), np.pad(energy, padding)

        pilot_gains = slots[:, 0] * generate_pilots(index, spreader.slot_count).conj()
        if not pilot_gains.any():
            return None
        gains, pilot_counts, phase_increment, noise_power = estimate_channel(
            pilot_gains, is_received, 1 / compute_noise_power(self._header.snr_db)
        )
        pilot_counts = np.maximum(pilot_counts, 1)
        is_reliable = is_received & (pilot_counts >= _MIN_RELIABLE_PILOTS)
        if 2 * is_reliable.sum() > is_received.sum():
            max_power = np.abs(gains[is_reliable]).max() ** 2 + noise_power
            is_received &= energy <= _INTERFERENCE_ENERGY_RATIO * SLOT_SYMBOLS * max_power
        # The mean of n pilots includes 1/n of the noise power, which biases |gain|^2.
        signal_power = np.maximum(np.abs(gains) ** 2 - noise_power / pilot_counts, 0)
        signal_power[~is_received] = 0
        if not signal_power.any():
            return None
        if self._snr_db is not None:
            noise_power = signal_power[is_received].mean() * compute_noise_power(self._snr_db)
        slot_snrs = np.minimum(signal_power / (noise_power * (1 + 1 / pilot_counts)), MAX_SNR)
        if _to_decibels(slot_snrs.mean() * spreader.power_gain) < MIN_SNR_DB:
            return None

        equalizer = np.divide(1, gains, out=np.zeros_like(gains), where=slot_snrs > 0)
        equalizer *= np.exp(-1j * phase_increment * np.arange(spreader.slot_count))
        equalized = slots[:, 1:] * equalizer.astype(np.complex64)[:, None]
        if phase_increment:
            lane_phases = phase_increment / SLOT_SYMBOLS * np.arange(1, SLOT_SYMBOLS)
            equalized *= np.exp(-1j * lane_phases, dtype=np.complex64)
        symbols, residual_noise_power = spreader.recover(equalized, slot_snrs)

        slot_count = int(is_received.sum())
        self._slot_count += slot_count
        self._signal_sum += float(signal_power.sum())
        self._noise_sum += noise_power * slot_count
        self._phase_increment_sum += phase_increment * slot_count
        snr_db = -_to_decibels(residual_noise_power)
        return ReceivedTile(symbols, snr_db) if snr_db >= MIN_SNR_DB else None


def _to_decibels(power_ratio: float) -> float:
    return 10 * math.log10(max(power_ratio, 1e-30))

"""The receiver: a stream of samples to frames of tiles, in bounded memory."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.link.frame import FrameLostError
from edgejscc.link.modem.acquisition import (
    START_TRACK,
    SyncPoint,
    SyncSearcher,
    verify_frame_at_start,
)
from edgejscc.link.modem.description import FrameDescription
from edgejscc.link.modem.filters import Samples
from edgejscc.link.modem.framing import FrameLayout, get_spreader
from edgejscc.link.modem.frontend import HISTORY_SYMBOLS, SampleBuffer
from edgejscc.link.modem.slots import EqualizedSlots, demodulate_slots
from edgejscc.link.modem.sync import FRAME_NUMBER_MODULUS, SYNC_LEVELS
from edgejscc.link.modem.tracking import MAX_SLIP_SYMBOLS, Track
from edgejscc.link.spreading import LANES

_BLOCK_SLOTS = 256
# The shortest header bounds the Doppler rate so loosely that a whole block is slow to search.
_LEAD_BLOCK_SLOTS = 64
_MAX_REACQUISITIONS = 2
_MAX_TRAILER_DELAY_SYMBOLS = 1 << 17
# A synchronization block this close to its predicted position confirms the track.
_MAX_TIMING_ERROR_SYMBOLS = 0.3
# The search resumes this far before a frame's end, to allow for the next one's timing error.
_TRAILER_MARGIN_SYMBOLS = 16
# A tile this far under the frame's minimum SNR is lost.
_LOST_TILE_MARGIN_DB = 15.0
# Slots whose estimated SNRs lie within this ratio differ mainly by estimation error.
_UNIFORM_SNR_RATIO = 2.0
# A larger step of the frame number is taken as a restart of the transmitter.
_MAX_FRAME_NUMBER_GAP = FRAME_NUMBER_MODULUS // 2


class ChannelTrackingError(FrameLostError):
    """A frame's header was decoded, but its pilots do not describe a usable channel."""


class DemodulatedTile(NamedTuple):
    """A tile's complex64 symbols at their sent scale, with white noise at `snr_db`."""

    symbols: Samples
    snr_db: float


@dataclass
class FrameStatistics:
    """What the receiver measured. Complete once the frame's tiles are exhausted.

    Attributes:
        snr_db: SNR per symbol of the received slots, from held-out pilots. None if there are none.
        effective_snr_db: Mean of the received tiles' SNRs, which include fades and losses.
        gain_db: Power gain from a transmitted symbol to a received one.
        carrier_offset: In cycles per symbol, at the last tracked block.
        doppler_rate: In cycles per symbol squared, at the last tracked block.
        clock_offset_ppm: Excess of the actual samples per symbol over the nominal value.
        is_spectrum_inverted: Whether I and Q were swapped.
        lost_fraction: Fraction of the slots that were absent, erased or not trackable.
        lost_tile_count: Tiles that were returned as None.
        resync_count: Times that the timing was acquired again within the frame.
    """

    snr_db: float | None = None
    effective_snr_db: float | None = None
    gain_db: float | None = None
    carrier_offset: float = 0.0
    doppler_rate: float = 0.0
    clock_offset_ppm: float = 0.0
    is_spectrum_inverted: bool = False
    lost_fraction: float = 1.0
    lost_tile_count: int = 0
    resync_count: int = 0


class DemodulatedFrame:
    """One frame of a `Demodulator`. Its samples are read as `tiles` is consumed.

    Attributes:
        layout: The frame's description, number and synchronization level.
        start: The index of the frame's first symbol in the stream, negative for a late start.
        gap_length: The number of symbol periods since the previous frame or the stream's start.
        statistics: See `FrameStatistics`.
        end_track: The track after the last symbol, once the frame's trailer has confirmed it.
        tiles: Yields a `DemodulatedTile` for each tile, or None for a lost one. Raises
            `ChannelTrackingError` in place of the last tile if the channel could not be tracked.
    """

    def __init__(
        self,
        buffer: SampleBuffer,
        searcher: SyncSearcher,
        point: SyncPoint,
        previous_stop: int = 0,
        snr_db: float | None = None,
    ) -> None:
        self.layout, self._snr_db = point.layout, snr_db
        self.start = round(point.start_track.get_position(0) / buffer.samples_per_symbol)
        self.gap_length = max(0, self.start - previous_stop)
        self.statistics = FrameStatistics()
        self.last_sync_index = point.sync_index
        self.end_track: Track | None = None
        self._buffer, self._searcher = buffer, searcher
        self._edges = _split_into_blocks(self.layout)
        # Blocks that a later synchronization block or slip search can still improve.
        self._pending: dict[int, EqualizedSlots] = {}
        self._next_output_index = 0
        self._blocks = self._track_blocks(point)
        self.tiles = self._assemble_tiles()

    def is_continued_by(self, point: SyncPoint) -> bool:
        """Return whether `point` is a later synchronization block of this frame."""
        return point.layout == self.layout and point.sync_index > self.last_sync_index

    def skip_tiles(self) -> None:
        """Advance the stream to the end of the frame."""
        for _ in self._blocks:
            pass

    def _assemble_tiles(self) -> Iterator[DemodulatedTile | None]:
        layout, statistics = self.layout, self.statistics
        counts, offsets = layout.description.symbol_counts, layout.tile_slot_offsets
        signal_sum = noise_sum = snr_db_sum = 0.0
        received_count = 0
        block, block_start, block_stop = None, 0, 0
        for index, count in enumerate(counts):
            start, stop = offsets[index : index + 2]
            symbols = np.zeros((stop - start, LANES), np.complex64)
            snr = np.zeros(stop - start)
            while True:
                if block is not None:
                    low, high = max(start, block_start), min(stop, block_stop)
                    source = slice(low - block_start, high - block_start)
                    symbols[low - start : high - start] = block.symbols[source]
                    snr[low - start : high - start] = block.snr[source]
                if block_stop >= stop:
                    break
                block_start, (block_stop, block) = block_stop, next(self._blocks)
                if block is not None:
                    is_received = block.snr > 0
                    received_count += int(is_received.sum())
                    signal_sum += float(block.snr @ block.noise_powers)
                    noise_sum += float(block.noise_powers[is_received].sum())
            if self._snr_db is not None and snr.any():
                snr *= 10 ** (self._snr_db / 10) / snr[snr > 0].mean()
            tile = _recover_tile(symbols, snr, count, layout.level.min_snr_db)
            statistics.lost_tile_count += tile is None
            snr_db_sum += tile.snr_db if tile else 0
            if index == len(counts) - 1:
                statistics.lost_fraction = 1 - received_count / layout.slot_count
                if received_tile_count := len(counts) - statistics.lost_tile_count:
                    statistics.snr_db = 10 * math.log10(signal_sum / noise_sum)
                    statistics.gain_db = 10 * math.log10(signal_sum / received_count)
                    statistics.effective_snr_db = snr_db_sum / received_tile_count
                else:
                    raise ChannelTrackingError(
                        f"The frame was found, but its pilots give a channel estimate for only "
                        f"{received_count} of {layout.slot_count} slots. The channel changes too "
                        "fast to track, or the signal ends after the header."
                    )
            yield tile

    def _track_blocks(self, point: SyncPoint) -> Iterator[tuple[int, EqualizedSlots | None]]:
        """Yield each block's stop slot and content, in order."""
        layout, searcher, edges = self.layout, self._searcher, self._edges
        block_count = len(edges) - 1
        max_pending_count = HISTORY_SYMBOLS // (_BLOCK_SLOTS * layout.slot_length)
        index, track = self._adopt_sync_point(point)
        failure_count = 0
        while index < block_count and self._has_samples(index, track):
            start_position = track.get_position(layout.get_slot_start(edges[index]))
            fitted = self._demodulate_block(index, track)
            if fitted is None and failure_count < _MAX_REACQUISITIONS:
                fitted = self._demodulate_block(index, track, MAX_SLIP_SYMBOLS)
                fitted = fitted or self._demodulate_block(index, track.widen_ranges())
                if fitted is not None:
                    self.statistics.resync_count += 1
                    self._track_backward(index, fitted)
            if fitted is not None:
                track, failure_count = fitted, 0
                # This frame was still being received, so no other one starts before this block.
                searcher.skip_to(start_position)
                yield from self._release_blocks(index)
            else:
                failure_count += 1
                yield from self._release_blocks(index - max_pending_count)
            index += 1
            if fitted is not None and index < block_count and self._has_samples(index, track):
                continue
            if fitted is not None and index == block_count and self._confirm_trailer(track):
                break
            stop = layout.get_slot_start(edges[index] - 1) + layout.slot_length
            # Inserted samples delay the block that ends the frame.
            is_end_missing = index == block_count and fitted is None and layout.sync_count > 1
            stop += _MAX_TRAILER_DELAY_SYMBOLS if is_end_missing else layout.level.chirp_length
            found = searcher.peek(track.get_position(stop))
            if found is None:
                continue
            if not self.is_continued_by(found):
                break
            expected = track.get_position(layout.get_sync_start(found.sync_index))
            if fitted and abs(found.position - expected) < _MAX_TIMING_ERROR_SYMBOLS * track.step:
                continue
            searcher.consume()
            self.statistics.resync_count += 1
            (index, track), failure_count = self._adopt_sync_point(found), 0
        yield from self._release_blocks(block_count)

    def _confirm_trailer(self, track: Track) -> bool:
        """Return whether the frame's last synchronization block is on `track`; if so, skip it."""
        layout = self.layout
        if layout.sync_count == 1:
            return False
        predicted = track.move_to(layout.get_sync_start(layout.sync_count - 1))
        point = self._searcher.probe(layout.level, predicted)
        if (
            point is None
            or (point.layout, point.sync_index) != (layout, layout.sync_count - 1)
            or abs(point.position - predicted.position) >= _MAX_TIMING_ERROR_SYMBOLS * track.step
        ):
            return False
        self.last_sync_index = point.sync_index
        self.end_track = track.move_to(layout.symbol_count)
        self._searcher.skip_to(track.get_position(layout.symbol_count - _TRAILER_MARGIN_SYMBOLS))
        return True

    def _adopt_sync_point(self, point: SyncPoint) -> tuple[int, Track]:
        """Recover the blocks before `point`, and return the next block's index and track."""
        self.last_sync_index = point.sync_index
        index = bisect.bisect_left(self._edges, self.layout.sync_slots[point.sync_index])
        self._record_track(point.end_track)
        self._track_backward(index, point.start_track)
        return max(index, self._next_output_index), point.end_track

    def _track_backward(self, stop_index: int, track: Track) -> None:
        for index in reversed(range(self._next_output_index, stop_index)):
            last_slot_start = self.layout.get_slot_start(self._edges[index + 1] - 1)
            if track.get_position(last_slot_start) < self._buffer.start:
                break
            track = self._demodulate_block(index, track) or track

    def _has_samples(self, index: int, track: Track) -> bool:
        start = self.layout.get_slot_start(self._edges[index])
        return self._buffer.has_sample(track.get_position(start))

    def _demodulate_block(self, index: int, track: Track, max_slip: float = 0.5) -> Track | None:
        """Merge a block's slots into the pending ones, and return its track if it is locked."""
        start, stop = self._edges[index : index + 2]
        # Too few pilots cannot hold a track, but so short a body directly follows its preamble.
        use_sync_block = stop - start < _BLOCK_SLOTS
        slots, fitted = demodulate_slots(
            self._buffer, self.layout, track, range(start, stop), max_slip, use_sync_block
        )
        if slots is not None:
            previous = self._pending.get(index)
            self._pending[index] = slots if previous is None else previous.merge(slots)
        if fitted is not None:
            self._record_track(fitted)
        return fitted

    def _release_blocks(self, stop_index: int) -> Iterator[tuple[int, EqualizedSlots | None]]:
        while (index := self._next_output_index) < stop_index:
            self._next_output_index += 1
            yield self._edges[index + 1], self._pending.pop(index, None)

    def _record_track(self, track: Track) -> None:
        statistics, sign = self.statistics, -1 if track.is_inverted else 1
        statistics.carrier_offset = float(sign * track.frequency)
        statistics.doppler_rate = float(sign * track.rate)
        statistics.clock_offset_ppm = float(track.step / self._buffer.samples_per_symbol - 1) * 1e6
        statistics.is_spectrum_inverted = track.is_inverted


class Demodulator:
    """Iterates over the version 2 frames in a stream of samples.

    Requesting the next frame discards what remains of the previous one's tiles.

    Args:
        chunks: 1-D complex arrays of any length and scale. Samples that are 0 or not finite are
            erasures. In a stream of symbols, an empty array means that the source has paused,
            and the frames that are complete are then returned without waiting for more.
        samples_per_symbol: Sample rate over symbol rate, 2 to 4096. None means that the samples
            are symbols, which needs no SciPy.
        profiles: Descriptions that frames without a header may have.
        first_layout: For a stream of symbols, the frame that a recording's metadata places at the
            first one. If its preamble or header is lost, its pilots can still prove it.
        snr_db: The channel's SNR, if known. It replaces each tile's mean estimate.

    Attributes:
        frame_count: Frames found so far.
        missed_frame_count: Frames that the gaps in the frame numbers imply.
    """

    def __init__(
        self,
        chunks: Iterable[NDArray[Any]],
        samples_per_symbol: float | None = None,
        profiles: Sequence[FrameDescription] = (),
        first_layout: FrameLayout | None = None,
        snr_db: float | None = None,
    ) -> None:
        self._snr_db = snr_db
        self._first_layout = first_layout if samples_per_symbol is None else None
        self._buffer = SampleBuffer(chunks, samples_per_symbol)
        self._searcher = SyncSearcher(self._buffer, profiles)
        self.frame_count = self.missed_frame_count = 0

    @property
    def undecoded_sync_count(self) -> int:
        """Preambles with neither a valid header nor the proof of one of the profiles."""
        return self._searcher.undecoded_count

    def __iter__(self) -> Iterator[DemodulatedFrame]:
        frame, previous_number = None, None
        for point in self._find_sync_points():
            if frame is not None and frame.is_continued_by(point):
                frame.last_sync_index = point.sync_index
                continue
            if (number := point.layout.frame_number) is not None:
                if previous_number is not None:
                    gap = (number - previous_number - 1) % FRAME_NUMBER_MODULUS
                    self.missed_frame_count += gap if gap < _MAX_FRAME_NUMBER_GAP else 0
                previous_number = number
            self.frame_count += 1
            previous_stop = frame.start + frame.layout.symbol_count if frame else 0
            frame = DemodulatedFrame(
                self._buffer, self._searcher, point, previous_stop, self._snr_db
            )
            yield frame
            frame.skip_tiles()
            if frame.end_track:
                self._searcher.try_position(frame.layout.level, frame.end_track)

    def _find_sync_points(self) -> Iterator[SyncPoint]:
        layout = self._first_layout
        if layout is not None and layout.frame_number is not None:
            self._searcher.try_position(layout.level, START_TRACK)
        if layout is not None and self._searcher.peek(layout.level.chirp_length) is None:
            point = verify_frame_at_start(self._buffer, layout)
            if point is not None:
                yield point
        while (point := self._searcher.peek()) is not None:
            self._searcher.consume()
            yield point


def _split_into_blocks(layout: FrameLayout) -> list[int]:
    """Return the slot indices at which tracking blocks start, then the slot count."""
    edges = [0]
    for start, stop in itertools.pairwise(sorted({*layout.sync_slots, layout.slot_count})):
        if layout.level == SYNC_LEVELS[0] and stop - start >= _LEAD_BLOCK_SLOTS + _BLOCK_SLOTS:
            start += _LEAD_BLOCK_SLOTS
            edges.append(start)
        count = max(1, (stop - start) // _BLOCK_SLOTS)
        edges += [start + (stop - start) * index // count for index in range(1, count + 1)]
    return edges


def _recover_tile(
    symbols: Samples, snr: NDArray[np.float64], count: int, min_snr_db: float
) -> DemodulatedTile | None:
    if not snr.any():
        return None
    if snr.max() < _UNIFORM_SNR_RATIO * snr.min():
        snr = np.full_like(snr, 1 / np.mean(1 / snr))
    recovered, noise_power = get_spreader(count).recover(symbols, snr)
    snr_db = -10 * math.log10(noise_power)
    is_lost = snr_db < min_snr_db - _LOST_TILE_MARGIN_DB
    return None if is_lost else DemodulatedTile(recovered, snr_db)

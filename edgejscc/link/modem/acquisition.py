"""The search for synchronization blocks: preamble detection, then the header or a profile."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.link.modem import sync
from edgejscc.link.modem.description import FrameDescription, parse_description
from edgejscc.link.modem.filters import Samples
from edgejscc.link.modem.framing import FrameLayout
from edgejscc.link.modem.frontend import SampleBuffer
from edgejscc.link.modem.presence import (
    MAX_FALSE_ALARM_PROBABILITY,
    compute_detection_score,
    compute_false_alarm_probability,
)
from edgejscc.link.modem.sync import SYNC_LEVELS, SyncLevel
from edgejscc.link.modem.tracking import BlockEstimator, KnownSymbols, Track

MAX_CARRIER_OFFSET = 0.15
# A frame at the start of a stream of symbols, with no carrier offset.
START_TRACK = Track(0, 0, 1, 0, 0, clock_range=1e-4, rate_range=1e-7, is_inverted=False)
# The correlator runs at 2 samples per symbol, and these lengths count such samples.
_WINDOW_LENGTH = 1 << 16
_NOISE_BLOCK_LENGTH = 1024
_MAX_CHIRP_LENGTH = 2 * SYNC_LEVELS[-1].chirp_length
_LEAD_LENGTH = 2048
_WINDOW_STEP = _WINDOW_LENGTH - 2 * _MAX_CHIRP_LENGTH - 2 * _LEAD_LENGTH
# Scores are -ln of the probability that noise reaches them, for one hypothesis.
_MIN_CHIRP_SCORE, _MIN_CHIRP_PAIR_SCORE = 14.0, 28.0
_MIN_PREAMBLE_SCORE, _MIN_PROOF_SCORE = 30.0, 9.2
_MIN_JOINT_PROOF_SCORE = 13.0
_MIN_WEAKER_CHIRP_SCORE = 7.0
_MIN_PROOF_AMPLITUDE = 0.4
_MAX_CANDIDATES_PER_WINDOW = 4096
_MIN_FIELD_BLOCK_SYMBOLS = 8192
_MAX_PROBE_SLOTS = 4096
# Fewer remaining samples cannot contain a preamble.
_MIN_SCANNED_SYMBOLS = SYNC_LEVELS[0].chirp_length


class SyncPoint(NamedTuple):
    """A verified synchronization block. Its tracks count symbols from the start of the frame."""

    layout: FrameLayout
    sync_index: int
    position: float
    start_track: Track
    end_track: Track


class _Candidate(NamedTuple):
    score: float
    start: float
    frequency: float
    is_inverted: bool
    level: SyncLevel


class _Preamble(NamedTuple):
    position: float
    level: SyncLevel
    estimator: BlockEstimator


class SyncSearcher:
    """Finds the synchronization blocks of a stream, in order.

    Args:
        buffer: The received samples.
        profiles: Descriptions that frames without a header may have.

    Attributes:
        undecoded_count: Preambles that were followed by neither a valid header nor a profile.
    """

    def __init__(self, buffer: SampleBuffer, profiles: Sequence[FrameDescription]) -> None:
        self._buffer = buffer
        self._profiles = {
            level: [FrameLayout(profile, level, None) for profile in profiles]
            for level in SYNC_LEVELS
        }
        self._oversampling = 2 // buffer.samples_per_symbol
        # A preamble that began before the stream can still be detected.
        self._window_start = -_MAX_CHIRP_LENGTH
        # The buffer position at which the last window ended early, because the stream paused.
        self._pause_position = 0
        self._min_preamble_start = -math.inf
        self._preambles: deque[_Preamble] = deque()
        self._next_point: SyncPoint | None = None
        self.undecoded_count = 0

    def peek(self, stop: float = math.inf) -> SyncPoint | None:
        """Return the next block that starts before buffer position `stop`, without consuming it."""
        while self._next_point is None:
            if self._preambles:
                if self._preambles[0].position >= stop:
                    return None
                self._next_point = self._identify_frame(self._preambles.popleft())
                continue
            position = self._window_start / self._oversampling
            required_position = max(self._pause_position, position + _MIN_SCANNED_SYMBOLS)
            wait = stop == math.inf
            if position >= stop or not self._buffer.has_sample(required_position, wait):
                return None
            self._preambles.extend(self._scan_window())
        return self._next_point if self._next_point.position < stop else None

    def probe(self, level: SyncLevel, track: Track) -> SyncPoint | None:
        """Return the block of `level` that starts at `track.position`, without a window scan.

        It does not wait for a paused stream, and does not change the state of the search.
        """
        length = level.preamble_length + level.header_length
        if not self._buffer.has_sample(track.position + (length - 1) * track.step, wait=False):
            return None
        start = track.position * self._oversampling
        candidate = _Candidate(0, start, track.frequency, track.is_inverted, level)
        preamble = self._confirm_preamble(candidate)
        return self._decode_header(preamble.estimator.track, level) if preamble else None

    def try_position(self, level: SyncLevel, track: Track) -> None:
        """If `probe` finds a block, skip to it, so that `peek` returns it."""
        if point := self.probe(level, track):
            self.skip_to(point.position + level.chirp_length * track.step)
            self._next_point = point

    def consume(self) -> None:
        """Discard the block that `peek` returned."""
        self._next_point = None

    def skip_to(self, position: float) -> None:
        """Do not search before buffer position `position`."""
        start = math.floor(position) * self._oversampling
        self._window_start = max(self._window_start, start)
        while self._preambles and self._preambles[0].position < position:
            self._preambles.popleft()
        if self._next_point and self._next_point.position < position:
            self.consume()

    def _scan_window(self) -> list[_Preamble]:
        start, origin = self._window_start, self._window_start - _LEAD_LENGTH
        buffer, oversampling = self._buffer, self._oversampling
        window = np.zeros(_WINDOW_LENGTH, np.complex64)
        stop_position = (origin + _WINDOW_LENGTH) // oversampling
        window[::oversampling] = buffer.read(origin // oversampling, stop_position, 0)
        # An incomplete window is scanned again when the stream resumes.
        is_complete = buffer.stop >= stop_position or not buffer.is_paused
        if is_complete:
            self._window_start += _WINDOW_STEP
        self._pause_position = 0 if is_complete else buffer.stop
        candidates = [
            candidate._replace(start=candidate.start + origin)
            for level, scores in zip(SYNC_LEVELS, _compute_chirp_scores(window), strict=True)
            for candidate in _find_chirp_pairs(scores, level)
        ]
        confirmed: list[_Candidate] = []
        preambles = []
        # Each real chirp also pairs with noise and with sidelobes, in weaker candidates.
        for candidate in sorted(set(candidates), reverse=True)[:_MAX_CANDIDATES_PER_WINDOW]:
            if any(_is_overlapping(candidate, other) for other in confirmed):
                continue
            length = candidate.level.preamble_length + candidate.level.proof_length
            if not is_complete and candidate.start / oversampling + length >= buffer.stop:
                continue
            if preamble := self._confirm_preamble(candidate):
                confirmed.append(candidate)
                is_new = candidate.start >= max(start, self._min_preamble_start)
                if is_new and not (is_complete and candidate.start >= start + _WINDOW_STEP):
                    preambles.append(preamble)
        preambles.sort(key=lambda preamble: preamble.position)
        if preambles:
            last = preambles[-1]
            self._min_preamble_start = (last.position + last.level.chirp_length) * oversampling
        return preambles

    def _confirm_preamble(self, candidate: _Candidate) -> _Preamble | None:
        level, buffer = candidate.level, self._buffer
        position = candidate.start / self._oversampling
        header_span = level.preamble_length + level.header_length
        track = Track(
            index=0,
            position=position if buffer.is_waveform else round(position),
            step=buffer.samples_per_symbol,
            frequency=candidate.frequency,
            rate=0.0,
            clock_range=5e-4 if level.min_snr_db >= -10 else 1e-4,
            rate_range=min(max(8 / header_span**2, 1e-7), 2e-6),
            is_inverted=candidate.is_inverted,
        ).move_to(level.chirp_length)
        preamble = _get_known_preamble(level)
        stop = level.preamble_length + level.proof_length
        estimator = BlockEstimator(buffer, track, 0, stop, preamble, max_slip=1)
        if not estimator.search(bin_length=min(64, level.chirp_length // 4)):
            return None
        estimator.refine()
        products = estimator.get_products()
        if _compute_score(products) < _MIN_PREAMBLE_SCORE:
            return None
        if min(map(_compute_score, np.split(products, 2))) < _MIN_WEAKER_CHIRP_SCORE:
            return None
        return _Preamble(position, level, estimator)

    def _identify_frame(self, preamble: _Preamble) -> SyncPoint | None:
        point = (
            self._match_profile(preamble, use_joint_fit=False)
            or self._decode_header(preamble.estimator.track, preamble.level)
            or self._match_profile(preamble, use_joint_fit=True)
        )
        self.undecoded_count += point is None
        return point

    def _match_profile(self, preamble: _Preamble, use_joint_fit: bool) -> SyncPoint | None:
        """Return the profile whose proof follows `preamble`.

        A joint fit to preamble and proof corrects the preamble's error in the Doppler rate. It
        also fits noise, so it needs a higher score.
        """
        position, level, estimator = preamble
        min_amplitude = _MIN_PROOF_AMPLITUDE * abs(estimator.get_products().mean())
        best_score = _MIN_JOINT_PROOF_SCORE if use_joint_fit else _MIN_PROOF_SCORE
        best_point = None
        for layout in self._profiles[level]:
            known = KnownSymbols(np.arange(layout.sync_length), layout.generate_sync_block(0))
            if use_joint_fit:
                track = preamble.estimator.track.widen_ranges()
                estimator = BlockEstimator(self._buffer, track, 0, layout.sync_length, known)
                estimator.search()
                estimator.refine()
            products = estimator.get_products(known)[level.preamble_length :]
            score = _compute_score(products)
            if score > best_score and abs(products.mean()) > min_amplitude:
                best_score = score
                best_point = SyncPoint(layout, 0, position, estimator.track, estimator.track)
        return best_point

    def _decode_header(self, track: Track, level: SyncLevel) -> SyncPoint | None:
        start, preamble = level.preamble_length, _get_known_preamble(level)
        weighted, track = self._demodulate_field(track, start, level.header_length, level, preamble)
        content = sync.decode_field(weighted, sync.HEADER_BYTES)
        if content is None:
            return None
        header = sync.parse_header(content)
        if header.description_bytes > level.max_description_bytes:
            return None
        content, end_track = header.inline_description, track
        if length := level.get_extension_length(header.description_bytes):
            context = KnownSymbols(
                np.arange(start, start + level.header_length),
                sync.encode_field(sync.serialize_header(header), level.header_length),
            )
            start += level.header_length
            weighted, end_track = self._demodulate_field(track, start, length, level, context)
            extension = sync.decode_field(weighted, header.description_bytes - len(content))
            if extension is None:
                return None
            content += extension
        try:
            description, sync_count = parse_description(content)
        except InputError:
            return None
        if not header.sync_index < sync_count <= sync.MAX_SYNC_COUNT:
            return None
        layout = FrameLayout(description, level, header.frame_number, sync_count)
        if sync_count > layout.slot_count + 1:
            return None
        offset = layout.get_sync_start(header.sync_index)
        tracks = (replace(item, index=item.index + offset) for item in (track, end_track))
        return SyncPoint(layout, header.sync_index, track.get_position(0), *tracks)

    def _demodulate_field(
        self, track: Track, start: int, length: int, level: SyncLevel, context: KnownSymbols
    ) -> tuple[Samples, Track]:
        """Return a coded field's symbols times conj(gain) / noise power, and its last track.

        `context` holds the known symbols that precede the field.
        """
        pilots = sync.generate_coded_pilots(length)
        indices = start + sync.CODED_PILOT_SPACING * np.arange(pilots.size)
        block_count = max(1, length // max(_MIN_FIELD_BLOCK_SYMBOLS, level.header_length))
        blocks: list[Samples] = []
        for selection in np.array_split(np.arange(pilots.size), block_count):
            known = KnownSymbols(indices[selection], pilots[selection])
            stop = int(known.indices[-1]) + sync.CODED_PILOT_SPACING
            if not blocks:
                known = known.prepend(context)
            estimator = BlockEstimator(self._buffer, track, int(known.indices[0]), stop, known)
            is_locked = estimator.search()
            estimator.refine()
            if is_locked:
                track = estimator.track
            symbols, gain, noise_powers = estimator.demodulate()
            blocks.append(symbols * (gain.conj() / noise_powers))
        return np.concatenate(blocks)[-length:], track


def verify_frame_at_start(buffer: SampleBuffer, layout: FrameLayout) -> SyncPoint | None:
    """Test whether a stream of symbols starts with `layout`'s frame, without using its preamble."""
    level, sync_length = layout.level, layout.sync_length
    block = buffer.read(0, sync_length) * layout.generate_sync_block(0).conj()
    proof = block[level.preamble_length :]
    if layout.frame_number is not None:
        # All frames share these pilots.
        proof[:: sync.CODED_PILOT_SPACING] = 0
    first_segment_slots = layout.sync_slots[1] if layout.sync_count > 1 else layout.slot_count
    count = min(first_segment_slots, _MAX_PROBE_SLOTS)
    slots = buffer.read(sync_length, sync_length + count * layout.slot_length).reshape(count, -1)
    pilots = slots[:, : layout.pilots_per_slot] * layout.generate_pilots(0, count).conj()
    probability = 2 * min(map(compute_false_alarm_probability, (proof, pilots.sum(axis=1))))
    if probability > MAX_FALSE_ALARM_PROBABILITY:
        return None
    return SyncPoint(layout, 0, 0, START_TRACK, START_TRACK)


def _get_known_preamble(level: SyncLevel) -> KnownSymbols:
    return KnownSymbols(np.arange(level.preamble_length), sync.generate_preamble(level))


def _compute_score(products: NDArray[np.complex128]) -> float:
    energy, count = np.vdot(products, products).real, np.count_nonzero(products)
    return float(compute_detection_score(abs(products.sum()) ** 2, energy, count))


def _is_overlapping(first: _Candidate, second: _Candidate) -> bool:
    earlier, later = sorted((first, second), key=lambda candidate: candidate.start)
    return later.start - earlier.start < 2 * earlier.level.preamble_length


@functools.cache
def _get_chirp_filters() -> Samples:
    """Return the frequency responses matched to each level's rising and falling chirp."""
    chirps = [sync.generate_chirp(level.chirp_length, 2) for level in SYNC_LEVELS]
    spectra = [np.fft.fft([chirp, chirp.conj()], _WINDOW_LENGTH) for chirp in chirps]
    return np.concatenate(spectra).conj().astype(np.complex64)


def _compute_chirp_scores(window: Samples) -> NDArray[np.floating]:
    """Return each correlation's power over its local mean, with shape (levels, 2, samples)."""
    # With a normalization, NumPy keeps the transform in single precision.
    spectrum = np.fft.fft(window, norm="forward")
    powers = np.abs(np.fft.ifft(spectrum * _get_chirp_filters(), norm="ortho"))
    blocks = np.square(powers, out=powers).reshape(len(SYNC_LEVELS), 2, -1, _NOISE_BLOCK_LENGTH)
    means = blocks.mean(axis=-1)
    # Where a signal starts or ends, a block's mean understates the power of its loud part.
    neighbors = np.maximum(np.roll(means, 1, axis=-1), np.roll(means, -1, axis=-1))
    floor = 1e-6 * means.max(axis=-1, keepdims=True) + 1e-37
    blocks *= 1 / (np.maximum(means, 0.8 * neighbors) + floor)[..., None]
    return blocks.reshape(len(SYNC_LEVELS), 2, -1)


def _find_chirp_pairs(scores: NDArray[np.floating], level: SyncLevel) -> Iterator[_Candidate]:
    """Yield the preambles that a window may hold, from one level's scores (2, samples)."""
    length = 2 * level.chirp_length
    scores = scores[:, : _WINDOW_LENGTH - length]
    max_shift = math.ceil(2 * MAX_CARRIER_OFFSET * length)
    for direction in (0, 1):
        peaks = np.flatnonzero(scores[direction] > _MIN_CHIRP_SCORE)
        for group in np.split(peaks, np.flatnonzero(np.diff(peaks) > length // 8) + 1):
            if not group.size:
                continue
            peak = int(group[scores[direction, group].argmax()])
            # The peak may belong to the first chirp or to the second.
            for sign in (1, -1):
                low = max(0, peak + sign * length - max_shift)
                region = scores[1 - direction, low : max(0, peak + sign * length + max_shift + 1)]
                if not region.size:
                    continue
                partner = low + int(region.argmax())
                pair_scores = float(scores[direction, peak]), float(region.max())
                if sum(pair_scores) > _MIN_CHIRP_PAIR_SCORE:
                    frequency = (abs(partner - peak) - length) / (2 * length)
                    is_inverted = (direction == 0) != (sign == 1)
                    start = (peak + partner - length) / 2
                    yield _Candidate(math.prod(pair_scores), start, frequency, is_inverted, level)

"""The layout of a version 2 frame, and its assembly from the tiles' symbols."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edgejscc.errors import InputError
from edgejscc.link.frame import Symbols
from edgejscc.link.modem import sync
from edgejscc.link.modem.description import FrameDescription, serialize_description
from edgejscc.link.modem.sync import SyncLevel
from edgejscc.link.spreading import LANES, Spreader, count_slots
from edgejscc.rate import ceil_divide

_PILOT_PAGE_SLOTS = 1024
_MIN_SPARSE_PILOT_SLOTS = 256
_MAX_PILOT_MULTIPLE = 4
_MIN_DENSE_TILE_SYMBOLS = 4 * LANES
# Body lengths, as multiples of the synchronization block's length.
_MIN_BODY_FOR_TRAILER = 16
_BODY_PER_SYNC = 32

get_spreader = functools.lru_cache(maxsize=2)(Spreader)


@dataclass(frozen=True)
class FrameLayout:
    """The index of every field of one frame. `plan_frame` creates it.

    The body is a sequence of slots. `sync_count` synchronization blocks divide it into segments:
    the first block starts the frame and, if there are several, the last one ends it.
    `frame_number` is None for a frame without a header.
    """

    description: FrameDescription
    level: SyncLevel
    frame_number: int | None
    sync_count: int = 1

    @functools.cached_property
    def serialized_description(self) -> bytes:
        return serialize_description(self.description, self.sync_count)

    @functools.cached_property
    def tile_slot_offsets(self) -> list[int]:
        """The first slot of each tile, then the slot count."""
        get_slot_count = functools.cache(count_slots)
        return [0, *itertools.accumulate(map(get_slot_count, self.description.symbol_counts))]

    @functools.cached_property
    def sync_slots(self) -> list[int]:
        """For each synchronization block, the slot that it precedes."""
        divisor = max(1, self.sync_count - 1)
        return [index * self.slot_count // divisor for index in range(self.sync_count)]

    @property
    def slot_count(self) -> int:
        return self.tile_slot_offsets[-1]

    @property
    def pilots_per_slot(self) -> int:
        """A short body has denser pilots, so that its phase is not extrapolated from the header."""
        multiple = min(ceil_divide(_MIN_SPARSE_PILOT_SLOTS, self.slot_count), _MAX_PILOT_MULTIPLE)
        return self.level.pilots_per_slot * multiple

    @property
    def slot_length(self) -> int:
        return self.pilots_per_slot + LANES

    @functools.cached_property
    def nonzero_symbols_per_slot(self) -> int:
        """The leading symbols that are never sent as 0. A tiny tile's padding fills whole lanes."""
        has_tiny_tile = min(self.description.symbol_counts) < _MIN_DENSE_TILE_SYMBOLS
        return self.pilots_per_slot if has_tiny_tile else self.slot_length

    @property
    def sync_length(self) -> int:
        if self.frame_number is None:
            return self.level.preamble_length + self.level.proof_length
        extension_length = self.level.get_extension_length(len(self.serialized_description))
        return self.level.preamble_length + self.level.header_length + extension_length

    @property
    def symbol_count(self) -> int:
        """All transmitted symbols: payload, padding, pilots and synchronization."""
        return self.sync_count * self.sync_length + self.slot_count * self.slot_length

    def get_sync_start(self, sync_index: int) -> int:
        """Return the index in the frame of a synchronization block's first symbol."""
        return sync_index * self.sync_length + self.sync_slots[sync_index] * self.slot_length

    def get_slot_start(self, slot_index: int) -> int:
        """Return the index in the frame of a slot's first symbol."""
        preceding_syncs = bisect.bisect_right(self.sync_slots, slot_index)
        return preceding_syncs * self.sync_length + slot_index * self.slot_length

    def generate_sync_block(self, sync_index: int) -> Symbols:
        """Return the `sync_length` symbols of a synchronization block."""
        preamble = sync.generate_preamble(self.level)
        if self.frame_number is None:
            proof = sync.generate_sequence(f"proof {self._key}", self.level.proof_length)
            return np.concatenate([preamble, proof])
        content = self.serialized_description
        fields = sync.HeaderFields(
            self.frame_number, sync_index, len(content), content[: sync.INLINE_DESCRIPTION_BYTES]
        )
        coded_header = sync.encode_field(sync.serialize_header(fields), self.level.header_length)
        return np.concatenate([preamble, coded_header, self._coded_extension])

    def generate_pilots(self, start_slot: int, stop_slot: int) -> Symbols:
        """Return the pilots of a range of slots, with shape (slots, pilots_per_slot)."""
        first_page, offset = divmod(start_slot, _PILOT_PAGE_SLOTS)
        page_length = _PILOT_PAGE_SLOTS * self.pilots_per_slot
        pages = [
            sync.generate_sequence(f"pilots {self._key} {page}", page_length)
            for page in range(first_page, stop_slot // _PILOT_PAGE_SLOTS + 1)
        ]
        pilots = np.concatenate(pages).reshape(-1, self.pilots_per_slot)
        return pilots[offset : offset + stop_slot - start_slot]

    @functools.cached_property
    def _key(self) -> str:
        digest = hashlib.shake_128(self.serialized_description).hexdigest(8)
        return digest if self.frame_number is None else f"{digest} {self.frame_number}"

    @functools.cached_property
    def _coded_extension(self) -> Symbols:
        content = self.serialized_description[sync.INLINE_DESCRIPTION_BYTES :]
        length = self.level.get_extension_length(len(self.serialized_description))
        return sync.encode_field(content, length) if content else np.zeros(0, np.complex64)


def plan_frame(
    description: FrameDescription, min_snr_db: float, frame_number: int | None = 1
) -> FrameLayout:
    """Lay out a frame.

    Args:
        description: The frame's content.
        min_snr_db: Lowest SNR per symbol at which the frame must be found, -20 dB or more.
        frame_number: Transmitted modulo 2^24. None omits the header: the receiver must then be
            given `description`, and the frame only proves that it matches.
    """
    level = sync.select_sync_level(min_snr_db)
    if frame_number is None:
        return FrameLayout(description, level, None)
    frame_number %= sync.FRAME_NUMBER_MODULUS
    layout = FrameLayout(description, level, frame_number)
    ratio = layout.slot_count * layout.slot_length // layout.sync_length
    if ratio >= _MIN_BODY_FOR_TRAILER:
        sync_count = min(max(2, ratio // _BODY_PER_SYNC), sync.MAX_SYNC_COUNT)
        layout = FrameLayout(description, level, frame_number, sync_count)
    if (byte_count := len(layout.serialized_description)) > level.max_description_bytes:
        raise InputError(
            f"The frame's description takes {byte_count} bytes, {len(description.metadata)} of "
            f"them metadata. The limit is {level.max_description_bytes} for a minimum SNR "
            f"of {level.min_snr_db} dB. Raise `min_snr_db`, or pass `header=False`."
        )
    return layout


def build_frame(layout: FrameLayout, tiles: Iterable[Symbols]) -> Iterator[Symbols]:
    """Yield the frame's `layout.symbol_count` symbols in chunks, holding one tile at a time.

    Args:
        layout: From `plan_frame`.
        tiles: Each tile's payload: complex64, 1-D, of the length that the description states.
    """
    counts, offsets = layout.description.symbol_counts, layout.tile_slot_offsets
    yield layout.generate_sync_block(0)
    sync_index = 1
    for index, (count, symbols) in enumerate(itertools.zip_longest(counts, tiles)):
        if symbols is None or symbols.shape != (count,):
            actual = None if symbols is None else symbols.shape
            raise InputError(f"Tile {index} must have {count} symbols, but its shape is {actual}.")
        start, stop = offsets[index : index + 2]
        spread = get_spreader(count).spread(symbols.astype(np.complex64, copy=False))
        slots = np.concatenate([layout.generate_pilots(start, stop), spread], axis=1)
        while sync_index < layout.sync_count and layout.sync_slots[sync_index] <= stop:
            preceding, slots = np.split(slots, [layout.sync_slots[sync_index] - start])
            yield preceding.reshape(-1)
            yield layout.generate_sync_block(sync_index)
            start, sync_index = layout.sync_slots[sync_index], sync_index + 1
        yield slots.reshape(-1)

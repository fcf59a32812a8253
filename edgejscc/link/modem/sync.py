"""The synchronization block: preamble, coded header and extension, sized for a minimum SNR."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.link import fec
from edgejscc.link.frame import Symbols
from edgejscc.link.spreading import generate_qpsk_sequence
from edgejscc.rate import ceil_divide

FRAME_NUMBER_MODULUS = 1 << 24
MAX_SYNC_COUNT = 1 << 16
HEADER_BYTES = 34
INLINE_DESCRIPTION_BYTES = 27
CODED_PILOT_SPACING = 8
_MAX_DESCRIPTION_BYTES = 65_535
_MAX_EXTENSION_SYMBOLS = 1 << 22


class SyncLevel(NamedTuple):
    """Field lengths in symbols for one minimum SNR. The chirp length identifies the level."""

    min_snr_db: float
    chirp_length: int
    header_length: int
    proof_length: int
    pilots_per_slot: int

    @property
    def preamble_length(self) -> int:
        return 2 * self.chirp_length

    @property
    def max_description_bytes(self) -> int:
        """The receiver holds a whole extension in memory, so its length has a limit too."""
        byte_count = _MAX_EXTENSION_SYMBOLS * (HEADER_BYTES + 4) // self.header_length
        return min(byte_count, _MAX_DESCRIPTION_BYTES)

    def get_extension_length(self, description_bytes: int) -> int:
        """Return the symbols that carry the part of a description that the header cannot."""
        byte_count = description_bytes - INLINE_DESCRIPTION_BYTES
        if byte_count <= 0:
            return 0
        # The header's energy per byte; 7 more bytes pay for the CRC and for a short code's loss.
        return 64 * ceil_divide(self.header_length * (byte_count + 7), 64 * (HEADER_BYTES + 4))


SYNC_LEVELS = (
    SyncLevel(0, 64, 640, 64, 1),
    SyncLevel(-5, 192, 1664, 128, 1),
    SyncLevel(-10, 512, 5120, 384, 4),
    SyncLevel(-15, 1536, 16384, 1152, 12),
    SyncLevel(-20, 4096, 51200, 3072, 32),
)


class HeaderFields(NamedTuple):
    frame_number: int
    sync_index: int
    description_bytes: int
    inline_description: bytes


def select_sync_level(min_snr_db: float) -> SyncLevel:
    """Return the shortest level that works at `min_snr_db`, the SNR per symbol in dB."""
    for level in SYNC_LEVELS:
        if level.min_snr_db <= min_snr_db:
            return level
    raise InputError(
        f"The minimum SNR must be at least {SYNC_LEVELS[-1].min_snr_db} dB, not {min_snr_db}."
    )


def generate_chirp(length: int, samples_per_symbol: int = 1) -> Symbols:
    """Return the rising chirp of `length` symbols, from -0.5 to 0.5 cycles per symbol."""
    times = np.arange(length * samples_per_symbol) / samples_per_symbol - length / 2
    return np.exp(1j * np.pi * times**2 / length).astype(np.complex64)


@functools.cache
def generate_preamble(level: SyncLevel) -> Symbols:
    """Return a rising and a falling chirp. A carrier offset moves their peaks in opposite ways."""
    chirp = generate_chirp(level.chirp_length)
    return np.concatenate([chirp, chirp.conj()])


def generate_sequence(name: str, count: int) -> Symbols:
    """Return `count` pseudorandom QPSK symbols that depend only on `name`."""
    return generate_qpsk_sequence(f"edgejscc link 2 {name}", count)


def generate_coded_pilots(length: int) -> Symbols:
    """Return the pilots of a header or an extension of `length` symbols."""
    return generate_sequence("coded pilots", length // CODED_PILOT_SPACING)


def encode_field(content: bytes, length: int) -> Symbols:
    """Return `content` as `length` symbols: a pilot, then seven coded symbols, repeatedly."""
    pilots = generate_coded_pilots(length)
    coded = fec.encode_bytes(content, length - pilots.size)
    return np.column_stack([pilots, coded.reshape(pilots.size, -1)]).reshape(-1)


def decode_field(weighted_symbols: NDArray[Any], byte_count: int) -> bytes | None:
    """Invert `encode_field` for symbols that were multiplied by conj(gain) / noise power."""
    coded = weighted_symbols.reshape(-1, CODED_PILOT_SPACING)[:, 1:].reshape(-1)
    return fec.decode_bytes(coded, byte_count)


def serialize_header(fields: HeaderFields) -> bytes:
    """Return the `HEADER_BYTES` bytes of one synchronization block's header."""
    return (
        fields.frame_number.to_bytes(3, "big")
        + fields.sync_index.to_bytes(2, "big")
        + fields.description_bytes.to_bytes(2, "big")
        + fields.inline_description.ljust(INLINE_DESCRIPTION_BYTES, b"\0")
    )


def parse_header(content: bytes) -> HeaderFields:
    """Invert `serialize_header`."""
    frame_number, sync_index, description_bytes = (
        int.from_bytes(field, "big") for field in (content[:3], content[3:5], content[5:7])
    )
    return HeaderFields(
        frame_number, sync_index, description_bytes, content[7:][:description_bytes]
    )

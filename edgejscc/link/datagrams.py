"""The UDP wire format. Every datagram repeats the frame's descriptor, so any subset decodes."""

from __future__ import annotations

import json
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.masks import MASK_KEY
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.channels import PACKET_SYMBOLS
from edgejscc.link.frame import Header
from edgejscc.link.iq import SampleFormat
from edgejscc.link.recording import StreamDescriptor
from edgejscc.rate import ceil_divide

MAGIC = b"EJSC\x01"
# Version 2 has the same layout, and marks a frame whose metadata holds a validity mask or a
# band mapping, without which it must not be decoded.
MASKED_MAGIC = b"EJSC\x02"
# Version 3 marks a frame whose metadata holds its tiles' symbol counts, and has `_EXTENSION`.
VARIABLE_MAGIC = b"EJSC\x03"
_MAGICS = (MAGIC, MASKED_MAGIC, VARIABLE_MAGIC)
SAMPLES, METADATA = 0, 1
METADATA_CHUNK_BYTES = 1024
MAX_METADATA_BYTES = 256 * METADATA_CHUNK_BYTES
METADATA_COPIES = 4
# No tile decodes without the symbol counts, so they get up to one datagram in this many.
_PACKETS_PER_COUNTS_CHUNK = 32
_MAX_METADATA_COPIES = 64
SAMPLE_FORMATS = ("cf32", "ci16", "ci8")
# Magic, stream id, frame number, pair id, H, W, C, tile H, W, overlap, CBR as two integers, assumed
# SNR, bits, white level, sample format and metadata length.
_DESCRIPTOR = struct.Struct(">5s8sI8sIIHHHHIIdBHBI")
# The number of transmitted symbols, and whether the metadata holds a validity mask.
_EXTENSION = struct.Struct(">Q?")
# Kind and chunk index. The body and a CRC-32 follow.
_CHUNK_HEADER = struct.Struct(">BI")
_CHECKSUM = struct.Struct(">I")
MAX_DESCRIPTOR_BYTES = _DESCRIPTOR.size + _EXTENSION.size
MAX_DATAGRAM_BYTES = MAX_DESCRIPTOR_BYTES + _CHUNK_HEADER.size + 8 * PACKET_SYMBOLS + _CHECKSUM.size


def get_descriptor_length(content: bytes) -> int:
    """Return the length in bytes of the descriptor at the start of `content`."""
    return MAX_DESCRIPTOR_BYTES if content.startswith(VARIABLE_MAGIC) else _DESCRIPTOR.size


class Datagram(NamedTuple):
    """Chunk `chunk_index` of a frame's samples or metadata, according to `kind`."""

    descriptor: bytes
    kind: int
    chunk_index: int
    body: bytes

    def pack(self) -> bytes:
        """Return the UDP payload, which ends with a CRC-32."""
        content = self.descriptor + _CHUNK_HEADER.pack(self.kind, self.chunk_index) + self.body
        return content + _CHECKSUM.pack(zlib.crc32(content))

    @staticmethod
    def unpack(content: bytes) -> Datagram | None:
        """Parse a UDP payload. Return None if it is corrupt or has an unknown version."""
        length = get_descriptor_length(content)
        start = length + _CHUNK_HEADER.size
        end = len(content) - _CHECKSUM.size
        if end < start or not content.startswith(_MAGICS):
            return None
        if _CHECKSUM.unpack_from(content, end)[0] != zlib.crc32(content[:end]):
            return None
        kind, chunk_index = _CHUNK_HEADER.unpack_from(content, length)
        return Datagram(content[:length], kind, chunk_index, content[start:end])


class FrameDescriptor(NamedTuple):
    """A parsed descriptor. `frame_id` has only hexadecimal digits and a dash: a safe file name."""

    frame_id: str
    profile: StreamDescriptor
    metadata_bytes: int
    transmitted_symbol_count: int

    @staticmethod
    def unpack(descriptor: bytes) -> FrameDescriptor:
        """Parse `descriptor`. Raises ValueError if a field is invalid."""
        if len(descriptor) != get_descriptor_length(descriptor) or not descriptor.startswith(
            _MAGICS
        ):
            raise ValueError("The descriptor has an invalid length or magic number.")
        _, stream_id, frame_number, pair_id, height, width, bands, *fields = (
            _DESCRIPTOR.unpack_from(descriptor)
        )
        *tiling, numerator, denominator, snr_db, bits, white_level, format_index, length = fields
        if not (numerator and denominator):
            raise ValueError(f"Invalid CBR {numerator}/{denominator}.")
        if format_index >= len(SAMPLE_FORMATS) or length > MAX_METADATA_BYTES:
            raise ValueError(f"Invalid sample format {format_index} or metadata length {length}.")
        shape, cbr = (height, width, bands), Fraction(numerator, denominator)
        symbol_count, has_mask = 0, descriptor.startswith(MASKED_MAGIC)
        if descriptor.startswith(VARIABLE_MAGIC):
            symbol_count, has_mask = _EXTENSION.unpack_from(descriptor, _DESCRIPTOR.size)
        metadata = {MASK_KEY: None} if has_mask else {}
        header = Header(
            pair_id.hex(), shape, Tiling(*tiling), cbr, snr_db, metadata, bits, white_level
        )
        profile = StreamDescriptor(header, SampleFormat.from_name(SAMPLE_FORMATS[format_index]))
        # Only the padding to whole slots depends on how the tiles share the budget.
        if symbol_count > 2 * profile.transmitted_symbol_count:
            raise ValueError(f"Invalid symbol count {symbol_count} for CBR {cbr}.")
        symbol_count = symbol_count or profile.transmitted_symbol_count
        return FrameDescriptor(
            format_frame_id(stream_id, frame_number), profile, length, symbol_count
        )


def format_frame_id(stream_id: bytes, frame_number: int) -> str:
    """Return `STREAM-NUMBER`, the stem of the frame's spool file and output file."""
    return f"{stream_id.hex()}-{frame_number:06d}"


def create_stream_id() -> bytes:
    """Return 4 bytes of Unix time and 4 random bytes, so that ids are unique and sort by age."""
    return (int(time.time()) % 2**32).to_bytes(4, "big") + os.urandom(4)


def packetize_frame(
    stream_id: bytes,
    frame_number: int,
    name: str,
    profile: StreamDescriptor,
    samples: Iterable[NDArray[Any]],
) -> Iterator[Datagram]:
    """Yield a frame's datagrams, with at least `METADATA_COPIES` spaced copies of its metadata.

    Args:
        stream_id: The sender's 8 bytes from `create_stream_id`.
        frame_number: The frame's sequence number in that stream.
        name: The source's file name, which is sent with the header's metadata.
        profile: The frame's header and sample format.
        samples: The link layer's samples in that format, in arrays of any length.
    """
    header, tiling = profile.header, profile.header.tiling
    record: dict[str, Any] = {"name": name, "metadata": header.metadata}
    if header.symbol_counts:
        record["symbol_counts"] = header.symbol_counts
    metadata_json = json.dumps(record).encode()
    if len(metadata_json) > MAX_METADATA_BYTES:
        raise InputError(
            f"{name} has {len(metadata_json)} bytes of georeferencing and mask, and datagrams "
            f"carry at most {MAX_METADATA_BYTES}. Use 'edgejscc encode'."
        )
    if max(header.cbr.as_integer_ratio()) >= 2**32:
        raise InputError(
            f"The CBR {header.cbr} has too many digits. Write it as a ratio, like 1/6."
        )
    needs_metadata = bool(header.mask_symbol_count or header.mapping)
    magic = MASKED_MAGIC if needs_metadata else MAGIC
    magic = VARIABLE_MAGIC if header.symbol_counts else magic
    descriptor = _DESCRIPTOR.pack(
        *(magic, stream_id, frame_number, bytes.fromhex(header.pair_id), *header.shape),
        *(tiling.height, tiling.width, tiling.overlap, *header.cbr.as_integer_ratio()),
        *(header.snr_db, header.bits, header.white_level),
        *(SAMPLE_FORMATS.index(profile.samples.name), len(metadata_json)),
    )
    packet_count = ceil_divide(profile.transmitted_symbol_count, PACKET_SYMBOLS)
    copy_count = METADATA_COPIES
    if header.symbol_counts:
        descriptor += _EXTENSION.pack(profile.transmitted_symbol_count, needs_metadata)
        chunk_count = ceil_divide(len(metadata_json), METADATA_CHUNK_BYTES)
        affordable_count = packet_count // (_PACKETS_PER_COUNTS_CHUNK * chunk_count)
        copy_count = min(max(copy_count, affordable_count), _MAX_METADATA_COPIES)
    metadata_indices = [copy * packet_count // copy_count for copy in range(copy_count)]
    chunk_bytes = PACKET_SYMBOLS * profile.samples.sample_bytes
    packets = _split_chunks((tile.tobytes() for tile in samples), chunk_bytes)
    metadata_chunks = list(_split_chunks([metadata_json], METADATA_CHUNK_BYTES))
    for packet_index, body in enumerate(packets):
        for _ in range(metadata_indices.count(packet_index)):
            for chunk_index, chunk in enumerate(metadata_chunks):
                yield Datagram(descriptor, METADATA, chunk_index, chunk)
        yield Datagram(descriptor, SAMPLES, packet_index, body)


def _split_chunks(parts: Iterable[bytes], chunk_bytes: int) -> Iterator[bytes]:
    buffer = b""
    for part in parts:
        buffer += part
        end = len(buffer) - len(buffer) % chunk_bytes
        yield from (buffer[start : start + chunk_bytes] for start in range(0, end, chunk_bytes))
        buffer = buffer[end:]
    if buffer:
        yield buffer

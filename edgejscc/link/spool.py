"""A frame that is being received, stored in a sparse file so that it survives a crash.

The file holds the descriptor, a received flag for each chunk, the metadata, the samples and, after
a decode, a `DecodeRecord` as JSON. Missing samples read as zeros, which the link layer treats as
erasures.
"""

from __future__ import annotations

import dataclasses
import json
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from edgejscc.link.channels import PACKET_SYMBOLS
from edgejscc.link.datagrams import (
    MAX_DESCRIPTOR_BYTES,
    METADATA,
    METADATA_CHUNK_BYTES,
    SAMPLES,
    Datagram,
    FrameDescriptor,
    get_descriptor_length,
)
from edgejscc.link.frame import Symbols
from edgejscc.link.recording import StreamDescriptor
from edgejscc.rate import ceil_divide

MAX_NAME_LENGTH = 255
_MAX_RECORD_BYTES = 2**16


class DecodeRecord(NamedTuple):
    """The result of the receiver's last decode of a frame.

    `chunk_count` is the number of chunks that it used. `outputs` holds the
    file name and SHA-256 of each result that the receiver wrote, and may therefore replace.
    """

    chunk_count: int = 0
    outputs: tuple[tuple[str, str], ...] = ()


class SpooledFrame:
    """An open spool file. Its counts are read once, and then follow only this object's `add`."""

    def __init__(self, file: IO[bytes], descriptor: bytes) -> None:
        self._file, self.descriptor = file, descriptor
        self.frame_id, self.profile, self._metadata_bytes, self._symbol_count = (
            FrameDescriptor.unpack(descriptor)
        )
        self.packet_count = ceil_divide(self._symbol_count, PACKET_SYMBOLS)
        metadata_chunk_count = ceil_divide(self._metadata_bytes, METADATA_CHUNK_BYTES)
        total_chunk_count = self.packet_count + metadata_chunk_count
        self._metadata_start = len(descriptor) + total_chunk_count
        self._samples_start = self._metadata_start + self._metadata_bytes
        sample_bytes = self.profile.samples.sample_bytes
        self._end = self._samples_start + self._symbol_count * sample_bytes
        # For each kind of datagram: its first flag, and its region's start, end and chunk size.
        metadata_range = self._metadata_start, self._samples_start
        self._regions = {
            SAMPLES: (0, self._samples_start, self._end, PACKET_SYMBOLS * sample_bytes),
            METADATA: (self.packet_count, *metadata_range, METADATA_CHUNK_BYTES),
        }
        flags = os.pread(file.fileno(), total_chunk_count, len(descriptor))
        self._received_flags = bytearray(flags.ljust(total_chunk_count, b"\0"))
        self.missing_chunk_count = self._received_flags.count(0)

    @staticmethod
    def create(path: Path, descriptor: bytes) -> SpooledFrame:
        """Create the file of a frame with no chunks. Raises FileExistsError if `path` exists."""
        file = path.open("xb+", buffering=0)
        try:
            frame = SpooledFrame(file, descriptor)
            frame._write(descriptor, 0)
            file.truncate(frame._end)
        except OSError:
            file.close()
            path.unlink()
            raise
        return frame

    @staticmethod
    def reopen(path: Path) -> SpooledFrame:
        """Open an existing spool file. Raises ValueError if its descriptor is invalid."""
        file = path.open("rb+", buffering=0)
        try:
            start = file.read(MAX_DESCRIPTOR_BYTES)
            return SpooledFrame(file, start[: get_descriptor_length(start)])
        except ValueError:
            file.close()
            raise

    @property
    def received_packet_count(self) -> int:
        return self.packet_count - self._received_flags.count(0, 0, self.packet_count)

    @property
    def chunk_count(self) -> int:
        """The number of distinct sample packets and metadata chunks that have arrived."""
        return len(self._received_flags) - self.missing_chunk_count

    @property
    def has_last_packet(self) -> bool:
        return bool(self._received_flags[self.packet_count - 1])

    def add(self, datagram: Datagram) -> bool:
        """Store a chunk, or return False for a duplicate. Raises ValueError if out of range."""
        first_flag_index, start, end, chunk_bytes = self._regions.get(datagram.kind, (0, 0, 0, 0))
        offset = start + datagram.chunk_index * chunk_bytes
        flag_index = first_flag_index + datagram.chunk_index
        if offset >= end or len(datagram.body) != min(chunk_bytes, end - offset):
            raise ValueError(f"Invalid kind, index or length of chunk {datagram.chunk_index}.")
        if self._received_flags[flag_index]:
            return False
        self._write(datagram.body, offset)
        self._write(b"\1", len(self.descriptor) + flag_index)
        self._received_flags[flag_index] = 1
        self.missing_chunk_count -= 1
        return True

    def read_metadata(self) -> tuple[str | None, StreamDescriptor]:
        """Return the source's name and the profile with its metadata, or None and one without."""
        try:
            content = os.pread(self._file.fileno(), self._metadata_bytes, self._metadata_start)
            record = json.loads(content)
            name = str(record["name"])[:MAX_NAME_LENGTH]
            header = dataclasses.replace(
                self.profile.header,
                metadata=dict(record["metadata"]),
                symbol_counts=tuple(map(operator.index, record.get("symbol_counts", ()))),
            )
            return name, dataclasses.replace(self.profile, header=header)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None, self.profile

    def tiles(self) -> Iterator[Symbols]:
        """Yield the stored complex64 symbols, in the blocks of `StreamDescriptor.read_tiles`."""
        _, profile = self.read_metadata()
        self._file.seek(self._samples_start)
        return profile.read_tiles(self._file)

    def read_record(self) -> DecodeRecord:
        """Return the stored record, or an empty one if it is absent or truncated."""
        try:
            count, outputs = json.loads(os.pread(self._file.fileno(), _MAX_RECORD_BYTES, self._end))
            return DecodeRecord(
                int(count), tuple((Path(name).name, str(digest)) for name, digest in outputs)
            )
        except (ValueError, TypeError):
            return DecodeRecord()

    def write_record(self, record: DecodeRecord) -> None:
        """Replace the stored record."""
        content = json.dumps(record).encode()
        # Padding overwrites a longer record in the same write, so a kill leaves one or the other.
        previous_bytes = os.fstat(self._file.fileno()).st_size - self._end
        self._write(content.ljust(previous_bytes), self._end)

    def sync(self) -> None:
        """Flush the file to the disk."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file, which stays on the disk."""
        self._file.close()

    def _write(self, content: bytes, offset: int) -> None:
        # On a full disk, one write is short and the next one raises ENOSPC.
        while content:
            written = os.pwrite(self._file.fileno(), content, offset)
            content, offset = content[written:], offset + written

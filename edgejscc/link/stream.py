"""Raw sample streams: files and pipes without metadata, and frame synchronization in them."""

from __future__ import annotations

import io
import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO

import numpy as np

from edgejscc.errors import InputError
from edgejscc.files import atomic_path
from edgejscc.link.frame import FrameLostError, Symbols
from edgejscc.link.iq import DEFAULT_CHUNK_SAMPLES, SampleFormat, SampleReader
from edgejscc.link.layer import SLOT_SYMBOLS, get_tile_lengths
from edgejscc.link.pilots import generate_pilots
from edgejscc.link.recording import StreamDescriptor
from edgejscc.link.verification import has_pilots, is_shorter_tile

STANDARD_STREAM = Path("-")
MAX_CORRELATION_SLOTS = 2048
# A shorter frame can be undetectable at an SNR where it still decodes, so it is never skipped.
MIN_SKIPPABLE_SLOTS = 512
# The false alarm probability is e^-28 per offset.
_DETECTION_THRESHOLD = 28.0
# A pipe that delivers nothing for this long has paused.
PAUSE_SECONDS = 0.25
# The slots after a tile that are tested for a continuation of its pilots.
_CONTINUATION_SLOTS = 64


def get_file_path(path: Path) -> Path | None:
    """Return `path`, or None if it is `STANDARD_STREAM`."""
    return None if path == STANDARD_STREAM else path


def open_raw_input(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file or a named pipe, or standard input for `STANDARD_STREAM`."""
    if path == STANDARD_STREAM:
        return nullcontext(sys.stdin.buffer)
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read the samples in {path}: {error.strerror}.") from error


class PipeReader(SampleReader):
    """Reads a pipe, and can return the samples that have arrived when it pauses."""

    def __init__(self, file: IO[bytes], sample_format: SampleFormat) -> None:
        super().__init__(file, sample_format)
        self._pending, self._has_ended = bytearray(), False

    def read(self, count: int, timeout: float | None = None) -> Symbols:
        """Return `count` samples, or fewer at the end or after `timeout` seconds without data."""
        pending, sample_bytes = self._pending, self.format.sample_bytes
        while len(pending) < count * sample_bytes and not self._has_ended:
            if not select.select([self._file], [], [], timeout)[0]:
                break
            content = os.read(self._file.fileno(), 2**20)
            pending += content
            self._has_ended = not content
        byte_count = min(count, len(pending) // sample_bytes) * sample_bytes
        samples = self.format.read(io.BytesIO(pending[:byte_count]), count)
        del pending[:byte_count]
        return samples

    def read_chunks(self, count: int = DEFAULT_CHUNK_SAMPLES) -> Iterator[Symbols]:
        """Yield the remaining samples, and an empty array at each pause."""
        while True:
            samples = self.read(count, PAUSE_SECONDS)
            if samples.size:
                yield samples
            if samples.size < count:
                if self._has_ended:
                    return
                yield samples[:0]


def create_reader(file: IO[bytes], sample_format: SampleFormat) -> SampleReader:
    """Return a `PipeReader` if `file` is a pipe that supports `select`, else a `SampleReader`."""
    try:
        is_pipe = os.name == "posix" and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
    except io.UnsupportedOperation:
        is_pipe = False
    return (PipeReader if is_pipe else SampleReader)(file, sample_format)


@contextmanager
def open_raw_output(path: Path) -> Iterator[IO[bytes]]:
    """Open standard output, a named pipe, a device, or a file that is written atomically."""
    if path == STANDARD_STREAM:
        if sys.stdout.isatty():
            raise InputError(
                "Samples are binary. Pipe them to a program, or set `output` to a file."
            )
        yield sys.stdout.buffer
    elif path.is_fifo() or path.is_char_device():
        with path.open("wb") as file:
            yield file
    else:
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            yield file


@contextmanager
def truncate_on_error(stream: IO[bytes], path: Path) -> Iterator[None]:
    """On `InputError`, remove the block's writes to `stream`, if `path` is a regular file."""
    is_file = path != STANDARD_STREAM and not path.is_char_device() and stream.seekable()
    offset = stream.tell() if is_file else None
    try:
        yield
    except InputError:
        if offset is not None:
            stream.seek(offset)
            stream.truncate()
        raise


def find_frame_start(samples: Symbols, slot_count: int) -> int | None:
    """Return the offset in `samples` of a frame's first `slot_count` pilots, or None.

    The detector is a normalized differential correlation, so it is invariant to gain, phase and
    frequency offset.
    """
    offset_count = samples.size - slot_count * SLOT_SYMBOLS + 1
    if offset_count < 1 or slot_count < _DETECTION_THRESHOLD:
        return None
    finite = np.where(np.isfinite(samples), samples, 0).astype(np.complex128)
    products = finite[SLOT_SYMBOLS:] * finite[:-SLOT_SYMBOLS].conj()
    products = np.pad(products, (0, -products.size % SLOT_SYMBOLS)).reshape(-1, SLOT_SYMBOLS)
    pilots = generate_pilots(0, slot_count).astype(np.complex128)
    template = pilots[1:] * pilots[:-1].conj()
    if offset_count == 1:
        products = products[:, :1]
    fft_size = 1 << len(products).bit_length()
    spectrum = np.fft.fft(products, fft_size, axis=0)
    spectrum *= np.fft.fft(template, fft_size).conj()[:, None]
    correlation = np.fft.ifft(spectrum, axis=0).reshape(-1)[:offset_count]
    cumulative = np.pad(np.abs(products) ** 2, ((1, 0), (0, 0))).cumsum(axis=0)
    energy = (cumulative[template.size :] - cumulative[: -template.size]).reshape(-1)[:offset_count]
    scores = np.abs(correlation) ** 2 / np.maximum(energy, 1e-9 * energy.max() + 1e-300)
    return int(scores.argmax()) if scores.max() > _DETECTION_THRESHOLD else None


class FrameStream:
    """Iterates over version 1 frames, each an iterator of its tiles' samples.

    Exhaust one before the next. It raises `FrameLostError` if its tiles have another length than
    the profile's.

    Args:
        reader: The samples.
        profile: The parameters of every frame.
        search: Whether to find each frame by its pilots. Otherwise frames must be contiguous.

    Attributes:
        skipped_count: The number of samples skipped between frames so far.
        has_other_length: Whether the last frame was rejected for the length of its tiles.
    """

    def __init__(
        self, reader: SampleReader, profile: StreamDescriptor, search: bool = True
    ) -> None:
        self._reader, self._profile, self.has_other_length = reader, profile, False
        self._tile_lengths = get_tile_lengths(profile.header, bool(profile.link))
        self._window_length = min(self._tile_lengths[0], MAX_CORRELATION_SLOTS * SLOT_SYMBOLS)
        self._search = search and bool(profile.link)
        self._buffer = self._history = np.zeros(0, np.complex64)
        self.skipped_count = 0

    def __iter__(self) -> Iterator[Iterator[Symbols]]:
        while self._seek_frame():
            yield self._read_tiles()

    def _read_tiles(self) -> Iterator[Symbols]:
        self.has_other_length = bool(self._profile.link) and self._has_other_tile_length()
        if self.has_other_length:
            self.skipped_count += self._read(self._tile_lengths[0]).size
            raise FrameLostError(
                "A frame has another rate or shape. Use the `profile` that it was encoded with."
            )
        for length in self._tile_lengths:
            if self._peek(length).size:
                yield self._read(length)

    def _has_other_tile_length(self) -> bool:
        """Return whether the first tile's pilots continue past the profile's, or end before."""
        length, slot_count = self._tile_lengths[0], self._tile_lengths[0] // SLOT_SYMBOLS
        tile = self._peek(length)
        following = self._peek(length + _CONTINUATION_SLOTS * SLOT_SYMBOLS, wait=False)[length:]
        if not has_pilots(tile, 0):
            tile, following = tile.conj(), following.conj()
        return has_pilots(following, 0, slot_count) or is_shorter_tile(tile, slot_count)

    def _seek_frame(self) -> bool:
        """Advance to the start of the next frame. Return False at the end of the stream."""
        length = self._window_length
        # A remainder shorter than a slot is a filter's tail, not a frame.
        while self._peek(length).size >= max(1, min(length, SLOT_SYMBOLS)):
            if not self._search or self._find_start(self._peek(length)) == 0:
                return True
            # If the radio dropped samples, the frame starts before the current position.
            start = self._find_start(np.concatenate([self._history, self._peek(2 * length)]))
            if start is not None:
                self._buffer = np.concatenate([self._history, self._buffer])[start:]
                self.skipped_count += max(0, start - self._history.size)
                return True
            if length < MIN_SKIPPABLE_SLOTS * SLOT_SYMBOLS:
                return True
            self.skipped_count += self._read(length).size
        return False

    def _find_start(self, samples: Symbols) -> int | None:
        length = self._window_length
        if self._buffer.size < 2 * length and samples.size != length:
            # The stream has ended, possibly within this frame's correlation window.
            samples = np.pad(samples, (0, length))
        start = find_frame_start(samples, length // SLOT_SYMBOLS)
        # Swapping I and Q conjugates the samples.
        return find_frame_start(samples.conj(), length // SLOT_SYMBOLS) if start is None else start

    def _peek(self, count: int, wait: bool = True) -> Symbols:
        if (missing_count := count - self._buffer.size) > 0:
            if wait or not isinstance(self._reader, PipeReader):
                chunk = self._reader.read(missing_count)
            else:
                chunk = self._reader.read(missing_count, PAUSE_SECONDS)
            self._buffer = np.concatenate([self._buffer, chunk]) if self._buffer.size else chunk
        return self._buffer[:count]

    def _read(self, count: int) -> Symbols:
        samples, self._buffer = self._peek(count), self._buffer[count:]
        self._history = samples[-(self._window_length // 4 + 1) :]
        return samples

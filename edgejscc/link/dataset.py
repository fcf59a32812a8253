"""SigMF's core metadata, and reading the samples of the dataset that it describes."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import IO, Annotated, Any, NamedTuple

import msgspec
import numpy as np

from edgejscc.errors import InputError
from edgejscc.link.frame import Symbols
from edgejscc.link.iq import NAMES_BY_DATATYPE, SampleFormat, SampleReader
from edgejscc.link.storage import Storage, StorageError

MAX_CHANNELS = 256
# Gaps are filled with at most this many zeros in all, or as many as there are recorded samples.
MIN_GAP_BUDGET = 2**24
_CHUNK_BYTES = 2**20
# These extensions only add descriptions, so the samples can be read even if they are required.
_DESCRIPTIVE_EXTENSIONS = (
    *("edgejscc", "adsb", "antenna", "capture_details"),
    *("signal", "spatial", "traceability", "wifi"),
)

_Index = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Capture(msgspec.Struct, frozen=True, rename="core:{}".format):
    """An item of `captures`."""

    sample_start: _Index = 0
    header_bytes: _Index = 0
    global_index: _Index | None = None


class Extension(msgspec.Struct, frozen=True):
    """An item of `core:extensions`."""

    name: str
    optional: bool = True


class GlobalFields(msgspec.Struct, frozen=True, rename="core:{}".format):
    """The core fields of `global` that determine how the samples are read."""

    datatype: str
    sample_rate: float | None = None
    num_channels: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHANNELS)] = 1
    offset: _Index = 0
    trailing_bytes: _Index = 0
    dataset: str | None = None
    sha512: str | None = None
    # Before SigMF 1.0, this was an object that mapped names to versions.
    extensions: list[Extension] | dict[str, Any] | None = None


class Metadata(msgspec.Struct, frozen=True, rename={"fields": "global"}):
    """The content of a metadata file, less annotations and extension fields."""

    fields: GlobalFields
    captures: tuple[Capture, ...] = ()

    @property
    def sample_rate(self) -> float | None:
        """`core:sample_rate`, or None if it is missing or outside SigMF's range, such as 0."""
        sample_rate = self.fields.sample_rate
        return sample_rate if sample_rate and 0 < sample_rate <= 1e12 else None

    @property
    def format_name(self) -> str:
        """The `SampleFormat` name of `core:datatype`."""
        datatype = self.fields.datatype
        if datatype in ("ci8_le", "ci8_be", "cu8_le", "cu8_be"):
            datatype = datatype[:3]  # SigMF's schema allows a byte order on single bytes.
        if datatype not in NAMES_BY_DATATYPE:
            raise ValueError(
                f"core:datatype is {datatype!r:.40}; expected I/Q samples, in one of "
                + ", ".join(NAMES_BY_DATATYPE)
            )
        return NAMES_BY_DATATYPE[datatype]


class Segment(NamedTuple):
    """`gap_length` missing samples, then `length` samples that are stored from `byte_offset`."""

    gap_length: int
    byte_offset: int
    length: int


@dataclass(frozen=True)
class Dataset:
    """The layout of a recording's data file.

    Attributes:
        storage: Contains the file.
        name: The file's name in `storage`.
        segments: One for each capture, in order.
        channel_count: The number of interleaved channels, of which the first is read.
        sha512: The expected hash of the whole file, in hexadecimal.
        notes: Sentences for the report.
    """

    storage: Storage
    name: str
    segments: tuple[Segment, ...]
    channel_count: int
    sha512: str | None
    notes: tuple[str, ...]

    def verify_checksum(self, file: IO[bytes]) -> None:
        """Raise `InputError` if `sha512` is set, and is not the hash of the rest of `file`."""
        if not self.sha512:
            return
        digest = hashlib.sha512()
        with self.storage.convert_errors(self.name):
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
        if digest.hexdigest() != self.sha512.lower():
            raise InputError(
                f"The samples in {self.storage.get_file(self.name)} do not match the checksum "
                "core:sha512. Copy the recording again, or delete that field from its metadata "
                "to use the samples as they are."
            )


class DatasetReader(SampleReader):
    """Reads the segments of `dataset` from `file` as one sequence, with zeros in its gaps."""

    def __init__(self, file: IO[bytes], sample_format: SampleFormat, dataset: Dataset) -> None:
        super().__init__(file, sample_format)
        self._dataset, self._segments = dataset, iter(dataset.segments)
        self._remaining_gap_length = self._remaining_length = 0

    def read(self, count: int) -> Symbols:
        parts = []
        with self._dataset.storage.convert_errors(self._dataset.name):
            while count and (part := self._read_part(count)).size:
                parts.append(part)
                count -= part.size
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.complex64), *parts])

    def _read_part(self, count: int) -> Symbols:
        """Return up to `count` samples of one gap or one segment, or none at the end."""
        while not (self._remaining_gap_length or self._remaining_length):
            if (segment := next(self._segments, None)) is None:
                return np.zeros(0, np.complex64)
            self._remaining_gap_length, byte_offset, self._remaining_length = segment
            self._file.seek(byte_offset)
        if self._remaining_gap_length:
            count = min(count, self._remaining_gap_length)
            self._remaining_gap_length -= count
            return np.zeros(count, np.complex64)
        count = min(count, self._remaining_length)
        channel_count = self._dataset.channel_count
        if channel_count > 1:
            count = min(count, _CHUNK_BYTES // channel_count)
        self._remaining_length -= count
        return np.ascontiguousarray(super().read(count * channel_count)[::channel_count])


def parse_metadata(document: Any) -> Metadata:
    """Validate the parsed JSON of a metadata file. Raises `ValueError`, which names the field."""
    try:
        # Without `strict`, 3.0 is an integer, as MATLAB writes it.
        return msgspec.convert(document, Metadata, strict=False)
    except msgspec.ValidationError as error:
        # In this package's messages, backticks denote parameters.
        raise ValueError(str(error).replace("`", "").replace("$.", "")) from error


def plan_dataset(metadata: Metadata, storage: Storage, default_name: str) -> Dataset:
    """Locate the data file in `storage`, and the samples of each capture in that file.

    Args:
        metadata: The recording's metadata.
        storage: Contains the recording.
        default_name: The name of the .sigmf-data file beside the metadata file.

    Raises:
        ValueError: If the metadata is inconsistent, or requires an unknown extension.
        StorageError: If the data file does not exist.
    """
    fields = metadata.fields
    _validate_extensions(fields)
    name, byte_count = _find_data_file(fields, storage, default_name)
    captures = metadata.captures or (Capture(),)
    if any(first.sample_start > second.sample_start for first, second in pairwise(captures)):
        raise ValueError("its captures are not sorted by core:sample_start")
    # The indices should include core:offset, but some recorders count from the file's start.
    first_index = fields.offset if captures[0].sample_start >= fields.offset else 0
    stride = SampleFormat.from_name(metadata.format_name).sample_bytes * fields.num_channels
    end_offset, header_bytes, extents = max(0, byte_count - fields.trailing_bytes), 0, []
    for capture, next_capture in zip(captures, [*captures[1:], None], strict=True):
        header_bytes += capture.header_bytes
        byte_offset = header_bytes + (capture.sample_start - first_index) * stride
        if byte_offset >= end_offset:
            break
        length = (end_offset - byte_offset) // stride
        if next_capture:
            length = min(length, next_capture.sample_start - capture.sample_start)
        extents.append((byte_offset, length))
    gap_lengths = _compute_gap_lengths(captures[: len(extents)])
    max_gap_length = _compute_max_gap_length(gap_lengths, sum(length for _, length in extents))
    segments = tuple(
        Segment(min(gap_length, max_gap_length), *extent)
        for gap_length, extent in zip(gap_lengths, extents, strict=True)
    )
    notes = []
    if gap_count := np.count_nonzero(gap_lengths):
        notes.append(f"The recorder dropped {sum(gap_lengths)} samples, in {gap_count} gap(s).")
    if max(gap_lengths, default=0) > max_gap_length:
        notes.append(f"Gaps were shortened to at most {max_gap_length} samples.")
    if fields.num_channels > 1:
        notes.append(f"Only the first of the recording's {fields.num_channels} channels was read.")
    return Dataset(storage, name, segments, fields.num_channels, fields.sha512, tuple(notes))


def _validate_extensions(fields: GlobalFields) -> None:
    for extension in fields.extensions if isinstance(fields.extensions, list) else ():
        name = extension.name
        if not (extension.optional or name in _DESCRIPTIVE_EXTENSIONS or name.startswith("ntia-")):
            raise ValueError(
                f"it requires the unsupported SigMF extension {name!r:.40}. If that does not "
                "change how samples are stored, set optional to true in core:extensions"
            )


def _find_data_file(fields: GlobalFields, storage: Storage, default_name: str) -> tuple[str, int]:
    """Return the data file's name in `storage`, and its size in bytes."""
    names = [default_name]
    if dataset := fields.dataset:
        if set(dataset) & set("/\\\0"):
            raise ValueError(
                f"core:dataset is {dataset!r:.80}; expected the name of a file beside the metadata"
            )
        # An archiver renames the data file to the default name, and may leave core:dataset.
        names.insert(0, str(PurePosixPath(default_name).parent / dataset))
    for name in names:
        if (byte_count := storage.get_size(name)) is not None:
            return name, byte_count
    file = storage.get_file(names[0])
    cause = "it does not exist" if file.name == names[0] else f"it has no member {names[0]!r:.200}"
    raise StorageError(f"Cannot read the samples in {file}: {cause}. Copy the recording again.")


def _compute_gap_lengths(captures: Sequence[Capture]) -> list[int]:
    """Return the number of samples that `core:global_index` marks as dropped before each capture.

    A capture without that field, or whose index moves backward, continues the previous capture.
    """
    shifts = [0]
    for capture in captures:
        index = capture.global_index
        shifts.append(shifts[-1] if index is None else index - capture.sample_start)
    gap_lengths = [max(0, second - first) for first, second in pairwise(shifts[1:])]
    return [0, *gap_lengths] if captures else []


def _compute_max_gap_length(gap_lengths: Sequence[int], sample_count: int) -> int:
    """Return the largest limit on each gap's length with which all gaps fit the budget of zeros.

    The budget bounds the decoding time of a recording whose captures are hours apart.
    """
    budget = total_budget = max(MIN_GAP_BUDGET, sample_count)
    for index, gap_length in enumerate(sorted(gap_lengths)):
        if gap_length > (limit := budget // (len(gap_lengths) - index)):
            return limit
        budget -= gap_length
    return total_budget

"""SigMF recordings. A recording's metadata also serves as the profile of a raw stream."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from edgejscc.errors import InputError, summarize_error
from edgejscc.files import atomic_paths
from edgejscc.imaging.io import list_files
from edgejscc.imaging.listing import ErrorHandler
from edgejscc.link import transceiver
from edgejscc.link.dataset import Dataset, DatasetReader, Metadata, parse_metadata, plan_dataset
from edgejscc.link.frame import Header, Symbols
from edgejscc.link.iq import SAMPLE_TYPES, SampleFormat, SampleReader
from edgejscc.link.layer import LINK_VERSION, count_transmitted_symbols, get_tile_lengths
from edgejscc.link.modem.framing import FrameLayout
from edgejscc.link.storage import Archive, Directory, Storage, StorageError, find_archive
from edgejscc.output_guard import (
    ARCHIVE_SUFFIXES,
    DATA_SUFFIX,
    META_SUFFIX,
    RECORDER_NAME,
    find_dataset_metadata,
    get_archive_suffix,
)
from edgejscc.records import from_json, is_newer, to_json

RECORDING_VERSION = 1
MAX_LINK_VERSION = transceiver.LINK_VERSION
MAX_META_BYTES = 4 * 2**20
EXTENSION_VERSION = "1.1.0"
_PROFILE_KEY = "edgejscc:profile"
# Omitted from the metadata if they are None.
_OPTIONAL_PROFILE_KEYS = ("sample_rate", "min_snr_db", "frame_number")


@dataclass(frozen=True)
class ChannelRecord:
    """A simulated channel that was applied to the samples. The decoder never reads it."""

    channel: str
    snr_db: float
    gain_db: float
    seed: int | None


@dataclass(frozen=True)
class StreamDescriptor:
    """A profile: the parameters that a receiver needs besides the samples.

    Attributes:
        header: The frame's parameters.
        samples: The sample format.
        link: The link layer's version, or 0 for bare symbols.
        symbol_rate: Symbols per second, if known.
        passages: The simulated channels that were applied, in order.
        version: The recording format's version.
        sample_rate: Samples per second of a pulse-shaped waveform. None means that the samples
            are the symbols.
        min_snr_db: The SNR that the frame's synchronization is sized for, in link version 2.
        frame_number: The number in the frame's transmitted header, or None if it has no header.
    """

    header: Header
    samples: SampleFormat
    link: int = LINK_VERSION
    symbol_rate: float | None = None
    passages: tuple[ChannelRecord, ...] = ()
    version: int = RECORDING_VERSION
    sample_rate: float | None = None
    min_snr_db: float | None = None
    frame_number: int | None = None

    def __post_init__(self) -> None:
        if self.sample_rate is not None and not min(self.sample_rate, self.symbol_rate or 0) > 0:
            raise InputError(
                "A waveform needs a positive `sample_rate` and `symbol_rate`, "
                f"not {self.sample_rate} and {self.symbol_rate}."
            )
        if self.link == transceiver.LINK_VERSION and self.min_snr_db is None:
            raise InputError(f"Link version {self.link} needs a value for min_snr_db.")

    @property
    def samples_per_symbol(self) -> float | None:
        """The oversampling factor of a waveform, or None if the samples are the symbols."""
        return transceiver.compute_samples_per_symbol(self.symbol_rate, self.sample_rate)

    @functools.cached_property
    def layout(self) -> FrameLayout | None:
        """The frame's layout in link version 2, or None for another version."""
        if self.link != transceiver.LINK_VERSION or self.min_snr_db is None:
            return None
        return transceiver.plan_layout(self.header, self.min_snr_db, self.frame_number)

    @property
    def sample_count(self) -> int:
        """The number of samples per frame, without the tails of a waveform's pulses."""
        return round(self.transmitted_symbol_count * (self.samples_per_symbol or 1))

    @property
    def transmitted_symbol_count(self) -> int:
        """The number of symbols per frame, including synchronization, pilots and padding."""
        if self.layout:
            return self.layout.symbol_count
        return count_transmitted_symbols(self.header, bool(self.link))

    def read_tiles(self, file: IO[bytes]) -> Iterator[Symbols]:
        """Yield each tile's samples for one frame, or until the end of `file`."""
        return self.split_tiles(SampleReader(file, self.samples))

    def split_tiles(self, reader: SampleReader) -> Iterator[Symbols]:
        """Yield each tile's samples for one frame, or until the end of `reader`."""
        for length in get_tile_lengths(self.header, bool(self.link)):
            samples = reader.read(length)
            if length and not samples.size:
                return
            yield samples


class RecordingFiles(NamedTuple):
    """The two files of a SigMF recording."""

    meta: Path
    data: Path

    @staticmethod
    def from_path(path: Path) -> RecordingFiles:
        """Derive both paths from either one, or from their common name without a suffix."""
        suffix = path.suffix if path.suffix.lower() in (META_SUFFIX, DATA_SUFFIX) else ""
        stem = str(path).removesuffix(suffix)
        if suffix.isupper():
            return RecordingFiles(
                Path(stem + META_SUFFIX.upper()), Path(stem + DATA_SUFFIX.upper())
            )
        return RecordingFiles(Path(stem + META_SUFFIX), Path(stem + DATA_SUFFIX))


@dataclass(frozen=True)
class Recording:
    """A SigMF recording of any recorder. Create it with `read_recording`.

    Attributes:
        path: The metadata file, or the path that selects the recording in an archive.
        profile: The content of the edgejscc extension, if the metadata has it.
        sample_format: That of `core:datatype`, with the back-off of `profile`.
        sample_rate: `core:sample_rate`, in samples per second.
        dataset: Where the samples are in the data file.
    """

    path: Path
    profile: StreamDescriptor | None
    sample_format: SampleFormat
    sample_rate: float | None
    dataset: Dataset

    @property
    def name(self) -> str:
        """The base name of `path`, without its SigMF suffix."""
        return strip_recording_suffix(self.path).name

    @property
    def data_path(self) -> Path:
        """The file that contains the samples, which may be an archive."""
        return self.dataset.storage.get_file(self.dataset.name)

    @property
    def files(self) -> list[Path]:
        """The files that the recording is read from."""
        return list(dict.fromkeys([find_archive(self.path) or self.path, self.data_path]))

    @property
    def sample_count(self) -> int:
        """The number of samples that `open` provides, including the zeros of marked gaps."""
        return sum(segment.gap_length + segment.length for segment in self.dataset.segments)

    @property
    def notes(self) -> list[str]:
        """Sentences for the report, about gaps and about samples that are not read."""
        return list(self.dataset.notes)

    @contextmanager
    def open(self) -> Iterator[SampleReader]:
        """Verify `core:sha512`, if there is one, and yield a reader of the samples."""
        with self.dataset.storage.open(self.dataset.name) as file:
            self.dataset.verify_checksum(file)
            yield DatasetReader(file, self.sample_format, self.dataset)


def strip_recording_suffix(path: Path) -> Path:
    """Return `path` without the suffix of a SigMF file or archive, if it has one."""
    if suffix := get_archive_suffix(path):
        return path.parent / path.name[: -len(suffix)]
    return path.with_suffix("") if path.suffix.lower() in (META_SUFFIX, DATA_SUFFIX) else path


def is_recording(path: Path) -> bool:
    """Return whether `path` denotes a SigMF recording, and not raw samples in a file or a pipe."""
    if find_archive(path) or path.suffix.lower() == META_SUFFIX:
        return True
    if str(path) == "-" or (os.path.exists(path) and not os.path.isfile(path)):  # noqa: PTH110, PTH113
        return False
    if os.path.isfile(path) and path.suffix.lower() != DATA_SUFFIX:  # noqa: PTH113
        return find_dataset_metadata(path) is not None
    return os.path.isfile(RecordingFiles.from_path(path).meta)  # noqa: PTH113


def find_recordings(directory: Path, on_error: ErrorHandler | None = None) -> list[Path]:
    """Return one path for each recording under `directory`, including invalid recordings.

    `on_error` receives the error of each unreadable subdirectory. If it is None, that is raised.
    An archive is accepted in place of a directory.
    """
    if find_archive(directory):
        return list_archive_recordings(directory)
    archive_suffixes = {"." + suffix.rpartition(".")[2] for suffix in ARCHIVE_SUFFIXES}
    recordings = set()
    for path in list_files(directory, {META_SUFFIX, DATA_SUFFIX, *archive_suffixes}, on_error):
        if get_archive_suffix(path):
            recordings.update(list_archive_recordings(path))
        elif path.suffix.lower() == DATA_SUFFIX:
            recordings.add(RecordingFiles.from_path(path).meta)
        elif path.suffix.lower() == META_SUFFIX:
            recordings.add(path)
    if not recordings:
        list_files(directory, ())  # Raises for an unreadable directory, the more likely cause.
        raise InputError(
            f"{directory} contains no {META_SUFFIX} files. Run 'edgejscc encode' first."
        )
    return sorted(recordings)


def list_archive_recordings(path: Path) -> list[Path]:
    """Return `path / member` for each recording of an archive that has several, else `[path]`."""
    try:
        names = _list_metadata_members(Archive(path)) if find_archive(path) == path else []
    except InputError:
        return [path]  # `read_recording` reports the error.
    return [path / name for name in names] if len(names) > 1 else [path]


def list_input_files(path: Path) -> list[Path]:
    """Return the files of the recording at `path`, or their default names if it is invalid."""
    if archive := find_archive(path):
        return [archive]
    try:
        return read_recording(path).files
    except InputError:
        return list(RecordingFiles.from_path(path))


def read_recording(path: Path) -> Recording:
    """Read the metadata of a recording, and locate its samples.

    Args:
        path: Either file of the recording, their common name without a suffix, an archive of
            one recording, or `archive / member` for a metadata file in an archive.

    Raises:
        InputError: If a file is missing, or the metadata is invalid or of a newer version.
    """
    path, storage, meta_name = _locate_metadata(path)
    with _convert_metadata_errors(path):
        metadata, profile = _read_metadata(storage, meta_name)
        sample_format = profile.samples if profile else SampleFormat.from_name(metadata.format_name)
        default_name = RecordingFiles.from_path(Path(meta_name)).data.as_posix()
        dataset = plan_dataset(metadata, storage, default_name)
    return Recording(path, profile, sample_format, metadata.sample_rate, dataset)


def read_profile(path: Path) -> StreamDescriptor:
    """Read the profile of a recording, whose data file need not exist. See `read_recording`.

    Raises:
        InputError: If the metadata is missing, invalid, external, or of a newer version.
    """
    path, storage, meta_name = _locate_metadata(path)
    with _convert_metadata_errors(path):
        _, profile = _read_metadata(storage, meta_name)
        if profile is None:
            raise ValueError("'edgejscc encode' did not write it. For raw samples, pass `profile`")
    return profile


def _list_metadata_members(archive: Archive) -> list[str]:
    # The tar of macOS stores a file's extended attributes in a member named ._NAME.
    return sorted(
        name
        for name in archive.sizes
        if name.lower().endswith(META_SUFFIX) and not Path(name).name.startswith("._")
    )


def _locate_metadata(path: Path) -> tuple[Path, Storage, str]:
    """Return the recording's path, the storage of its files, and its metadata's name there."""
    if not (archive_path := find_archive(path)):
        meta = RecordingFiles.from_path(path).meta
        if path.suffix.lower() != META_SUFFIX:
            meta = find_dataset_metadata(path) or meta
        if not os.path.isfile(meta):  # noqa: PTH113 (Path.is_file raises EACCES before Python 3.14)
            missing = path if get_archive_suffix(path) else meta
            raise InputError(
                f"{missing} does not exist. Pass a recording, or `profile` for raw samples."
            )
        return meta, Directory(meta.parent), meta.name
    archive = Archive(archive_path)
    names = _list_metadata_members(archive)
    if path == archive_path and len(names) == 1:
        return path, archive, names[0]
    if (name := path.relative_to(archive_path).as_posix()) in names:
        return path, archive, name
    if not names:
        raise InputError(f"{archive_path} contains no {META_SUFFIX} file. Pass a SigMF archive.")
    raise InputError(
        f"{archive_path} contains {len(names)} recording(s). "
        f"Select one by its path in the archive, such as {archive_path / names[0]}."
    )


def _read_metadata(storage: Storage, name: str) -> tuple[Metadata, StreamDescriptor | None]:
    with storage.open(name) as file, storage.convert_errors(name):
        text = file.read(MAX_META_BYTES)
    document = json.loads(text)
    if _PROFILE_KEY not in document["global"]:
        return parse_metadata(document), None
    content = document["global"][_PROFILE_KEY]
    supported_versions = {"version": RECORDING_VERSION, "link": MAX_LINK_VERSION}
    if any(is_newer(content, key, version) for key, version in supported_versions.items()):
        raise ValueError("a newer edgejscc wrote it. Upgrade to read it")
    metadata = parse_metadata(document)
    # The core fields take precedence, because other tools may have converted the samples.
    content["samples"]["name"] = metadata.format_name
    profile = from_json(StreamDescriptor, content)
    if profile.sample_rate and metadata.sample_rate:
        profile = replace(profile, sample_rate=metadata.sample_rate)
    return metadata, profile


@contextmanager
def _convert_metadata_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(
            f"Cannot use {path}: it is not valid JSON of up to {MAX_META_BYTES >> 20} MiB "
            f"({error.msg}, line {error.lineno}). Fix it, or copy it again."
        ) from error
    except (KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"Cannot use {path}: its fields are not valid SigMF. Copy it again."
        ) from error
    except ValueError as error:
        raise InputError(f"Cannot use {path}: {summarize_error(error).rstrip('.')}.") from error


def write_recording(path: Path, profile: StreamDescriptor, samples: Iterable[NDArray[Any]]) -> None:
    """Write a SigMF recording. Neither file appears until both are complete.

    Args:
        path: Either file of the recording, or their common name without a suffix.
        profile: Stored in the metadata.
        samples: Chunks in the format `profile.samples`, as a `Quantizer` returns them.
    """
    files = RecordingFiles.from_path(path)
    with atomic_paths(files.data, files.meta) as (data, meta):
        with data.open("wb") as file:
            byte_count = sum(file.write(chunk.data) for chunk in samples)
        metadata = _build_metadata(profile, byte_count // profile.samples.sample_bytes)
        meta.write_text(json.dumps(metadata, indent=1) + "\n")


def _build_metadata(profile: StreamDescriptor, count: int) -> dict[str, Any]:
    content = {
        key: value
        for key, value in to_json(profile).items()
        if value is not None or key not in _OPTIONAL_PROFILE_KEYS
    }
    signal = "as a pulse-shaped waveform" if profile.sample_rate else "at one sample per symbol"
    fields: dict[str, Any] = {
        "core:datatype": SAMPLE_TYPES[profile.samples.name].sigmf_datatype,
        "core:version": "1.2.0",
        "core:recorder": RECORDER_NAME,
        "core:description": f"One frame of joint source-channel code, {signal}.",
        "core:extensions": [{"name": "edgejscc", "version": EXTENSION_VERSION, "optional": True}],
        _PROFILE_KEY: content,
    }
    if sample_rate := profile.sample_rate or profile.symbol_rate:
        fields["core:sample_rate"] = sample_rate
    return {
        "global": fields,
        "captures": [{"core:sample_start": 0}],
        "annotations": [
            {"core:sample_start": 0, "core:sample_count": count, "core:label": "frame"}
        ],
    }

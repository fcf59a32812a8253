"""The UDP sender, for a list of files or for watched directories."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.imaging.io import find_images, list_images
from edgejscc.imaging.raw_video import RawVideoFormat, VideoFrame, read_video_frames
from edgejscc.link.datagrams import (
    SAMPLE_FORMATS,
    create_stream_id,
    format_frame_id,
    packetize_frame,
)
from edgejscc.link.layer import LINK_VERSION as DATAGRAM_LINK_VERSION
from edgejscc.link.udp import LinkDownError, Pacer, open_link, resolve_address
from edgejscc.runtime.encoder import Encoder
from edgejscc.workflows.encode_job import EncodeSettings, open_encode_job
from edgejscc.workflows.moves import FileVersion, get_file_version, move_if_unchanged

Telemetry = Callable[[str, dict[str, Any]], None]
DEFAULT_SYMBOL_RATE = 1e6
# Linux sends a peer one ICMP error per second, so an earlier retry could appear to succeed.
RETRY_SECONDS = 1.1
# Without `watch`: how long a rejected frame is retried. A systemd restart takes 5 s.
LINK_TIMEOUT_SECONDS = 15.0
# Without `watch`: how many versions of a file that keeps changing are sent.
MAX_VERSIONS = 3


class FileChangedError(InputError):
    """A file changed while it was being sent, so its current version is unsent."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while it was being sent.")


class UdpSender:
    """Encodes image files, and sends each as one frame.

    Args:
        encoder: The onboard component.
        address: The receiver's HOST:PORT.
        settings: The encoder's inputs, the sample format and the symbol rate.
        telemetry: Receives each event's name and fields.
        stop: Setting it ends the work between two datagrams.
        move_to: A directory into which each file is moved after it is sent.
    """

    def __init__(
        self,
        encoder: Encoder,
        address: str,
        settings: EncodeSettings,
        telemetry: Telemetry,
        stop: threading.Event,
        move_to: Path | None = None,
    ) -> None:
        if (name := settings.samples.name) not in SAMPLE_FORMATS:
            raise InputError(
                f"Datagrams cannot carry {name} samples. Set `format` to one of: "
                f"{', '.join(SAMPLE_FORMATS)}."
            )
        self._family, self._address = resolve_address(address)
        if self._address[1] == 0:
            raise InputError(f"'{address}' has port 0. Use the port that the receiver listens on.")
        self._encoder, self._move_to = encoder, move_to
        # Datagrams carry the header, so their samples need no synchronization blocks.
        self._settings = replace(settings, link=DATAGRAM_LINK_VERSION)
        self._telemetry, self._stop = telemetry, stop
        self._pacer = Pacer(settings.symbol_rate or DEFAULT_SYMBOL_RATE)
        self._stream_id, self._last_frame_number = create_stream_id(), 0
        self.counters = Counter(sent=0, skipped=0, datagrams=0)

    def send_all(self, locations: Sequence[Path]) -> None:
        """Send every image once. One that cannot be read is skipped, and the first is raised."""
        self._prepare(locations)
        failures: list[InputError] = []
        paths = []
        for location in locations:
            failure_count = len(failures)
            paths += find_images(location, failures.append)
            for failure in failures[failure_count:]:
                self._report_skipped(location, failure)
        for path in paths:
            if self._stop.is_set():
                break
            try:
                self._send_current_version(path)
            except InputError as error:
                self._report_skipped(path, error)
                failures.append(error)
        if failures:
            raise InputError(f"Files skipped: {len(failures)}. The first: {failures[0]}")

    def send_video(self, video_format: RawVideoFormat) -> None:
        """Send the frames on standard input until it ends.

        A frame that the link rejects is skipped, since a retry would delay every later one.

        Raises:
            LinkDownError: At the end of the input, if the link rejected a frame.
        """
        self._prepare([])
        link_error = None
        for frame in read_video_frames(video_format, self._stop):
            try:
                report = self._send_frame(frame, None, frame.number)
            except LinkDownError as error:
                self._report_skipped(Path(frame.name), error)
                link_error = error
                continue
            if report is None:
                self._telemetry("interrupted", {"input": frame.name})
            else:
                self.counters.update(sent=1, datagrams=report["datagrams"])
                self._telemetry("sent", report | {"moved_to": None})
        if link_error and not self._stop.is_set():
            raise link_error

    def watch(self, directories: Sequence[Path], poll_seconds: float) -> None:
        """Send each image once it has stopped changing, oldest first, and again if it changes."""
        for directory in directories:
            if not directory.is_dir():
                raise InputError(f"{directory} is not a directory, so it cannot be watched.")
        self._prepare(directories)
        previous: set[tuple[FileVersion, Path]] = set()
        handled: set[tuple[FileVersion, Path]] = set()
        reported_errors: set[str] = set()
        while not self._stop.is_set():
            current, errors = _scan_directories(directories)
            for message in sorted(errors.keys() - reported_errors):
                self._report_skipped(errors[message], message)
            reported_errors = set(errors)
            handled &= current
            stable = (current & previous) - handled
            for version, path in sorted(stable, key=lambda item: (item[0].mtime_ns, item[1])):
                if self._stop.is_set():
                    break
                try:
                    self._send_file(path, version, float("inf"))
                except FileChangedError:
                    self._telemetry("changed", {"input": str(path)})
                except (EdgeJsccError, OSError) as error:
                    self._report_skipped(path, error)
                    # A failed move renames the file back, which must not count as a new version.
                    restored = get_file_version(path)
                    if restored and version.matches_after_rename(restored):
                        handled.add((restored, path))
                handled.add((version, path))
            previous = current
            self._stop.wait(poll_seconds)

    def _prepare(self, locations: Sequence[Path]) -> None:
        if self._move_to:
            if any(self._move_to.resolve().is_relative_to(path.resolve()) for path in locations):
                raise InputError(f"Files in {self._move_to} would be sent again. Change `move_to`.")
            self._move_to.mkdir(parents=True, exist_ok=True)
        self._telemetry(
            "started", {"stream": self._stream_id.hex(), "encoder": str(self._encoder.route)}
        )

    def _send_current_version(self, path: Path) -> None:
        for _ in range(MAX_VERSIONS):
            version = get_file_version(path)
            if version is None:
                raise InputError(f"{path} no longer exists, or cannot be accessed.")
            try:
                return self._send_file(path, version, LINK_TIMEOUT_SECONDS)
            except FileChangedError:
                self._telemetry("changed", {"input": str(path)})
                self._stop.wait(RETRY_SECONDS)
        raise FileChangedError(path)

    def _send_file(self, path: Path, version: FileVersion, link_timeout_seconds: float) -> None:
        """Send `version` of `path` and move it. Raises FileChangedError if it has changed."""
        # A retry keeps the frame number, so that it completes what the receiver has spooled.
        frame_number, deadline = self._last_frame_number + 1, None
        while True:
            try:
                report = self._send_frame(path, version, frame_number)
                break
            except LinkDownError as error:
                self._telemetry("link_down", {"input": str(path), "reason": str(error)})
                deadline = deadline or time.monotonic() + link_timeout_seconds
                if time.monotonic() >= deadline:
                    raise
                if self._stop.wait(RETRY_SECONDS):
                    report = None
                    break
        if report is None:
            self._telemetry("interrupted", {"input": str(path)})
            return
        self.counters.update(sent=1, datagrams=report["datagrams"])
        target = None
        try:
            if self._move_to:
                target = move_if_unchanged(path, version, self._move_to)
        finally:
            self._telemetry("sent", report | {"moved_to": str(target) if target else None})
        if not target and get_file_version(path) not in (version, None):
            raise FileChangedError(path)

    def _send_frame(
        self, path: Path | VideoFrame, version: FileVersion | None, frame_number: int
    ) -> dict[str, Any] | None:
        """Return the `sent` event's fields, or None if `stop` was set first."""
        _check_unchanged(path, version)
        sample_bytes, datagram_count = self._settings.samples.sample_bytes, 0
        with (
            open_encode_job(self._encoder, path, self._settings) as job,
            open_link(self._family, self._address) as send_datagram,
        ):
            _check_unchanged(path, version)
            self._last_frame_number, tiles = frame_number, job.samples
            if isinstance(path, Path) and version and job.reads_incrementally:
                tiles = _abort_if_rewritten(tiles, path, version)
            for datagram in packetize_frame(
                self._stream_id, frame_number, path.name, job.profile, tiles
            ):
                if self._stop.wait(self._pacer.reserve_symbols(len(datagram.body) // sample_bytes)):
                    return None
                send_datagram(datagram.pack())
                datagram_count += 1
            report = job.report()
        report["send_ms"] = report.pop("encode_ms")
        frame_id = format_frame_id(self._stream_id, frame_number)
        return {"frame": frame_id, "datagrams": datagram_count} | report

    def _report_skipped(self, path: Path, error: Exception | str) -> None:
        self.counters["skipped"] += 1
        self._telemetry("skipped", {"input": str(path), "reason": str(error)})


def _check_unchanged(path: Path | VideoFrame, version: FileVersion | None) -> None:
    if isinstance(path, Path) and get_file_version(path) != version:
        raise FileChangedError(path)


def _scan_directories(
    directories: Sequence[Path],
) -> tuple[set[tuple[FileVersion, Path]], dict[str, Path]]:
    """Return the version of each image, and the path of each listing error by its message."""
    versions, errors = set(), {}
    for directory in directories:
        listing_errors: list[InputError] = []
        for path in list_images(directory, listing_errors.append):
            if version := get_file_version(path):
                versions.add((version, path))
                continue
            # The file was deleted since the listing, is a dangling link, or cannot be accessed.
            errors[f"{path} no longer exists, or cannot be accessed."] = path
        errors |= dict.fromkeys(map(str, listing_errors), directory)
    return versions, errors


def _abort_if_rewritten(
    tiles: Iterator[NDArray[Any]], path: Path, version: FileVersion
) -> Iterator[NDArray[Any]]:
    """Yield `tiles` until `path` is modified in place, which would mix two images in one frame.

    A file that was renamed, deleted or replaced by a rename is still read through its descriptor.
    """
    for tile in tiles:
        current = get_file_version(path)
        if current and current.inode == version.inode and current != version:
            raise FileChangedError(path)
        yield tile

"""The file handling that `encode`, `channel` and `decode` have in common."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

from edgejscc.concurrency import map_ordered
from edgejscc.errors import InputError
from edgejscc.link.recording import (
    RecordingFiles,
    StreamDescriptor,
    list_archive_recordings,
    list_input_files,
    read_profile,
)
from edgejscc.link.stream import STANDARD_STREAM, get_file_path
from edgejscc.output_guard import OutputGuard
from edgejscc.tables import write_json
from edgejscc.workflows.outputs import Report, check_outputs

# One file each for reading, inference and writing.
_WORKER_COUNT = 3
# Jobs run concurrently if the largest input's size is in this range. Below it, the threads only
# contend. Above it, sequential jobs bound the memory use and the delay after Ctrl-C.
_CONCURRENT_FILE_BYTES = range(2**15, 2**22)


class Batch:
    """Maps a command's inputs to output paths, runs a job for each, and collects the reports.

    Override `add_report` and `skip_input` to display them as they occur.

    Args:
        source: A file, a directory of files, or `STANDARD_STREAM`.
        output: A file, a directory, or `STANDARD_STREAM`. A trailing separator, which a `Path`
            would drop, denotes a directory that need not exist.
        profile_path: The recording that describes raw samples, or None to use recordings.
        force: Whether a derived output path may replace different content.
        report_path: Where `finish` writes the reports as JSON.

    Attributes:
        is_source_directory: Whether `source` is a directory, or an archive of several recordings.
        has_many_reports: Whether the reports are a list, and an invalid input is skipped.
        report_count: The number of processed frames.
        skipped_count: The number of skipped inputs.
    """

    def __init__(
        self,
        source: Path,
        output: str,
        profile_path: Path | None = None,
        force: bool = False,
        report_path: Path | None = None,
    ) -> None:
        self.source, self.output, self.profile_path = source, Path(output), profile_path
        self.force, self.report_path = force, report_path
        self.is_output_directory = output.endswith(("/", os.sep)) or self.output.is_dir()
        self.is_source_directory = source.is_dir() or len(list_archive_recordings(source)) > 1
        self.has_many_reports = self.is_source_directory
        self.report_count = self.skipped_count = 0
        self._reports: list[Report] = []

    @functools.cached_property
    def profile(self) -> StreamDescriptor | None:
        """The content of `profile_path`."""
        return read_profile(self.profile_path) if self.profile_path else None

    def map_outputs(self, files: Sequence[Path], default_name: str) -> dict[Path, Path]:
        """Return the output path of each input, to which the job adds a suffix.

        Args:
            files: The inputs under a directory `source`, which is mirrored under `output`. A name
                keeps its suffix only if its stem is ambiguous.
            default_name: The name for a single input, if `output` is a directory.
        """
        _reject_standard_stream(self.source)
        if not self.is_source_directory:
            target = self.output / default_name if self.is_output_directory else self.output
            return {self.source: target}
        if self.output.is_file():
            raise InputError(
                f"{self.output} is a file. For a directory of inputs, `output` must be a directory."
            )
        stem_counts = Counter(str(path.with_suffix("")).lower() for path in files)
        names = {str(path).lower() for path in files}
        targets = {}
        for path in files:
            stem = path.with_suffix("")
            is_unique = stem_counts[str(stem).lower()] == 1 and str(stem).lower() not in names
            targets[path] = self.output / (stem if is_unique else path).relative_to(self.source)
        return targets

    def create_recording_guard(self, inputs: list[Path], targets: Iterable[Path]) -> OutputGuard:
        """Return the guard for jobs that read `inputs` and write the recordings `targets`."""
        _reject_standard_stream(self.output)
        outputs = list_recording_files(targets)
        check_outputs([self.report_path], outputs)
        is_derived = self.is_source_directory or self.is_output_directory
        return OutputGuard(inputs, [] if is_derived else outputs, self.force, [self.report_path])

    def check_stream_output(self, inputs: Iterable[Path | None]) -> None:
        """Raise `InputError` if raw samples or the report would replace `inputs` or the profile."""
        protected = [*inputs, *list_recording_inputs([self.profile_path])]
        check_outputs([get_file_path(self.output), self.report_path], protected)

    def run_jobs(
        self, jobs: Iterable[Callable[[], Report | list[Report]]], inputs: Sequence[Path] = ()
    ) -> None:
        """Run `jobs`, and add their reports in order.

        Args:
            jobs: One for each input. It returns the report of each frame.
            inputs: The files that independent jobs read. Without them, jobs run sequentially.
        """
        # Path.is_file raises for an unreadable directory before Python 3.14.
        max_size = max((path.stat().st_size for path in filter(os.path.isfile, inputs)), default=0)
        is_concurrent = self.has_many_reports and max_size in _CONCURRENT_FILE_BYTES
        pool = map_ordered(jobs, _WORKER_COUNT, lookahead=2 * _WORKER_COUNT)
        with pool if is_concurrent else nullcontext(jobs) as results:
            for get_report in results:
                try:
                    result = get_report()
                    reports = result if isinstance(result, list) else [result]
                    self.has_many_reports |= len(reports) > 1
                    for report in reports:
                        self.add_report(report)
                except InputError as error:
                    if not self.has_many_reports:
                        raise
                    self.skip_input(error)

    def add_report(self, report: Report) -> None:
        """Record a processed frame."""
        self.report_count += 1
        if self.report_path:
            self._reports.append(report)

    def skip_input(self, error: InputError) -> None:
        """Record an input that cannot be processed because of `error`."""
        self.skipped_count += 1

    def finish(self) -> None:
        """Write the reports, then raise `InputError` if any input was skipped."""
        if self.report_path and self._reports:
            content = self._reports if self.has_many_reports else self._reports[0]
            write_json(self.report_path, content)
        if self.skipped_count:
            total_count = self.report_count + self.skipped_count
            raise InputError(
                f"{self.skipped_count} of {total_count} files were skipped, for the reasons above."
            )


def list_recording_files(recordings: Iterable[Path | None]) -> list[Path]:
    """Return the metadata file and the data file of each recording that is not None."""
    return [file for path in recordings if path for file in RecordingFiles.from_path(path)]


def list_recording_inputs(recordings: Iterable[Path | None]) -> list[Path]:
    """Return the files from which each recording that is not None is read."""
    return [file for path in recordings if path for file in list_input_files(path)]


def _reject_standard_stream(path: Path) -> None:
    if path == STANDARD_STREAM:
        raise InputError(
            "A pipe carries samples without metadata. Set `profile` to the .sigmf-meta file of a "
            "recording with the same parameters."
        )

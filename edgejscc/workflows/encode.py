"""The `encode` command: encode image files to recordings or to a raw stream."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO

from edgejscc.errors import InputError
from edgejscc.imaging.io import find_images
from edgejscc.imaging.masks import MASK_KEY
from edgejscc.imaging.raw_video import RawVideoFormat, VideoFrame, read_video_frames
from edgejscc.link.frame import Header
from edgejscc.link.iq import get_suffix_format
from edgejscc.link.recording import RecordingFiles, StreamDescriptor, write_recording
from edgejscc.link.stream import STANDARD_STREAM, open_raw_output, truncate_on_error
from edgejscc.link.transceiver import LINK_VERSION
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionOptions
from edgejscc.workflows.batch import Batch
from edgejscc.workflows.encode_job import EncodeSettings, open_encode_job
from edgejscc.workflows.outputs import Report, check_outputs


def is_raw_output(batch: Batch) -> bool:
    """Return whether `batch` writes one raw stream, and not a recording for each image."""
    output = batch.output
    if batch.profile_path or output == STANDARD_STREAM or output.is_fifo():
        return True
    return bool(get_suffix_format(output)) and not batch.is_output_directory


def encode_batch(
    bundle: Path,
    execution: ExecutionOptions,
    batch: Batch,
    settings: EncodeSettings,
    video_format: RawVideoFormat | None = None,
) -> None:
    """Encode the images of `batch` to recordings, or to one raw stream (`is_raw_output`).

    Args:
        bundle: The bundle or pack.
        execution: Selects the backend.
        batch: The inputs and outputs. It receives the reports.
        settings: The parameters of every frame. A profile overrides them (`apply_profile`).
        video_format: If given, the images are the frames on standard input.
    """
    files = [] if video_format else find_images(batch.source, batch.skip_input)
    images: Iterable[Path | VideoFrame] = files
    if video_format:
        batch.has_many_reports, images = True, _read_complete_frames(video_format, batch)
    inputs = [*files, bundle, *filter(None, [settings.roi])]
    if is_raw := is_raw_output(batch):
        if not batch.profile and (settings.link != LINK_VERSION or settings.header is False):
            raise InputError(
                "Raw samples without a header need `profile`: the .sigmf-meta file of a recording "
                "with the same parameters."
            )
        batch.check_stream_output(inputs)
    elif video_format:
        if batch.output.is_file():
            raise InputError(
                f"{batch.output} is a file. For video frames, `output` must be a directory, "
                "or have a sample format's suffix."
            )
        guard = batch.create_recording_guard(inputs, [])
    else:
        targets = batch.map_outputs(files, batch.source.stem)
        guard = batch.create_recording_guard(inputs, targets.values())
    encoder = Encoder(bundle, **asdict(execution), warn=False)
    settings.validate(encoder.manifest)
    if batch.profile:
        _encode_files_to_stream(encoder, images, batch, settings.apply_profile(batch.profile))
    elif is_raw:
        _encode_files_to_stream(encoder, images, batch, replace(settings, header=True))
    elif video_format:
        encode = guard.wrap(encode_to_recording)
        batch.run_jobs(
            partial(encode, encoder, frame, batch.output / frame.name, settings) for frame in images
        )
    else:
        encode = guard.wrap(encode_to_recording)
        jobs = (partial(encode, encoder, path, targets[path], settings) for path in targets)
        batch.run_jobs(jobs, files)
    batch.finish()


def _read_complete_frames(video_format: RawVideoFormat, batch: Batch) -> Iterator[VideoFrame]:
    """Yield the frames on standard input. A truncated last one counts as a skipped input."""
    try:
        for frame in read_video_frames(video_format):
            yield frame
            if not batch.report_count:
                return  # the settings that rejected the first frame would reject every later one
    except InputError as error:
        if not batch.report_count:
            raise
        batch.skip_input(error)


def encode_to_recording(
    encoder: Encoder, path: Path | VideoFrame, output: Path, settings: EncodeSettings
) -> Report:
    """Encode the image file `path` to the SigMF recording `output`, and return the report."""
    files = RecordingFiles.from_path(output)
    check_outputs(files, [path] if isinstance(path, Path) else [])
    with open_encode_job(encoder, path, settings) as job:
        write_recording(output, job.profile, job.samples)
        return job.report() | {"output": str(files.meta)}


def encode_to_stream(
    encoder: Encoder,
    path: Path | VideoFrame,
    stream: IO[bytes],
    settings: EncodeSettings,
    frame_number: int = 1,
    profile: StreamDescriptor | None = None,
) -> Report:
    """Encode the image file `path` to raw samples on `stream`, and return the report.

    Raises:
        InputError: If the frame does not match `profile`, which the receiver will assume.
    """
    with open_encode_job(encoder, path, settings, frame_number, profile) as job:
        header, has_header = job.profile.header, job.profile.frame_number is not None
        if profile:
            _check_profile(path, header, profile.header, has_header)
        for chunk in job.samples:
            stream.write(chunk.data)
        stream.flush()
        report = job.report()
        if "geo" in header.metadata and not has_header:
            report["notes"].append("Raw samples without a header carry no georeferencing.")
        return report


def _check_profile(
    path: Path | VideoFrame, header: Header, expected_header: Header, has_header: bool
) -> None:
    for name in ("pair_id", "shape", "tiling", "bits", "white_level"):
        actual, expected = getattr(header, name), getattr(expected_header, name)
        if actual != expected:
            raise InputError(
                f"{path} would have {name} {actual}, but the profile has {expected}. "
                "Encode a new profile, and use it at both ends of the link."
            )
    if header.mapping != expected_header.mapping and not has_header:
        raise InputError(
            f"{path} and the profile differ in their sample type or range. Use the same "
            "`white_level` for both."
        )
    masks = [item.metadata.get(MASK_KEY) or [] for item in (header, expected_header)]
    if masks[0] != masks[1] and not has_header:
        raise InputError(
            f"The validity mask of {path} differs from the profile's, and raw samples without a "
            "header carry no mask. Encode it without `profile`, or use send."
        )


def _encode_files_to_stream(
    encoder: Encoder, files: Iterable[Path | VideoFrame], batch: Batch, settings: EncodeSettings
) -> None:
    output, interrupt = batch.output, None
    with open_raw_output(output) as stream:

        def encode_file(path: Path | VideoFrame) -> Report:
            with truncate_on_error(stream, output):
                number = batch.report_count + 1
                return encode_to_stream(encoder, path, stream, settings, number, batch.profile)

        try:
            batch.run_jobs(partial(encode_file, path) for path in files)
        except KeyboardInterrupt as error:
            # A live stream ends by a signal and cannot be read again, so its output is kept.
            if batch.source != STANDARD_STREAM or not batch.report_count:
                raise
            interrupt = error
        if not batch.report_count:
            raise InputError(f"No image was encoded, so {output} was not written.")
        replaces_file = output != STANDARD_STREAM and output.is_file()
        if batch.skipped_count and replaces_file and not batch.force:
            raise InputError(
                f"Inputs skipped: {batch.skipped_count}, so {output} is unchanged. "
                "Pass `force` to replace it with the frames of the others."
            )
    if interrupt:
        raise interrupt

"""The `decode` command: decode recordings or raw samples to images or task results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from edgejscc.errors import InputError
from edgejscc.imaging.io import read_image
from edgejscc.link.iq import DEFAULT_SAMPLE_FORMAT, get_suffix_format
from edgejscc.link.recording import (
    Recording,
    StreamDescriptor,
    find_recordings,
    is_recording,
    read_recording,
    strip_recording_suffix,
)
from edgejscc.link.stream import STANDARD_STREAM, create_reader, open_raw_input
from edgejscc.link.transceiver import LINK_VERSION
from edgejscc.output_guard import DATA_SUFFIX, OutputGuard
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.execution import ExecutionOptions
from edgejscc.tasks.detection.task import set_score_threshold
from edgejscc.workflows.batch import Batch, list_recording_inputs
from edgejscc.workflows.outputs import Report, check_outputs
from edgejscc.workflows.reception import (
    DecodeSettings,
    StreamDecoder,
    decode_frame,
    select_decoder,
)

# A frame is rejected early if its header claims more than this multiple of the samples present.
MAX_CLAIMED_PER_SAMPLE = 1000
_DEFAULT_SETTINGS = DecodeSettings()


def decode_batch(
    bundles: Sequence[Path],
    execution: ExecutionOptions,
    batch: Batch,
    settings: DecodeSettings,
    source: Path | None = None,
) -> None:
    """Decode the recordings or the raw samples of `batch`.

    Args:
        bundles: Bundles or packs. Each frame's pair id selects one.
        execution: Selects the backend.
        batch: The inputs and outputs. It receives the reports.
        settings: The receiver's options.
        source: The image on which to draw the prediction of a single recording.
    """
    output, is_directory = batch.output, batch.is_source_directory
    is_raw = not is_directory and _is_raw_input(batch, settings)
    if settings.sample_format and not is_raw:
        raise InputError("`format` applies to raw samples: a recording specifies its own format.")
    if source and (is_raw or is_directory or batch.profile_path):
        raise InputError("`source` applies to a single recording. Decode that one separately.")
    paths = find_recordings(batch.source, batch.skip_input) if is_directory else [batch.source]
    recording_files = list_recording_inputs([*([] if is_raw else paths), batch.profile_path])
    inputs = [*bundles, batch.source, source, *recording_files]
    # A name without a suffix is derived too, because the command adds one.
    is_named = bool(output.suffix) and not (is_directory or batch.is_output_directory)
    guard = OutputGuard(inputs, [output] if is_named else [], batch.force, [batch.report_path])
    decoders = _load_decoders(bundles, execution)
    set_score_threshold([decoder.task for decoder in decoders], settings.score_threshold)
    if settings.suffix:
        for decoder in decoders:
            decoder.task.validate_suffix(settings.suffix, has_source=source is not None)
    settings = replace(settings, canvas=read_image(source) if source else None)
    recording = None if is_raw or is_directory else read_recording(batch.source)
    if is_directory or (recording and recording.profile and not batch.profile):
        stems = batch.map_outputs(paths, strip_recording_suffix(batch.source).name)
        if is_named:
            stems = {batch.source: output.with_suffix("")}
            settings = replace(settings, suffix=output.suffix)
        decode = guard.wrap(decode_recording)
        jobs = (partial(decode, decoders, p, stems[p], settings, batch.profile) for p in stems)
        batch.run_jobs(jobs, recording_files)
    else:
        batch.has_many_reports = True
        with guard.activate():
            for report in _decode_capture(decoders, batch, recording, settings):
                batch.add_report(report)
    batch.finish()


def decode_recording(
    decoders: Sequence[Decoder],
    path: Path,
    stem: Path,
    settings: DecodeSettings = _DEFAULT_SETTINGS,
    profile: StreamDescriptor | None = None,
) -> list[Report]:
    """Decode the SigMF recording `path`, and return a report for each frame.

    Args:
        decoders: One for each pair that may have encoded a frame.
        path: As for `read_recording`.
        stem: The first output's path without a suffix. Later ones add -2, -3 and so on.
        settings: The receiver's options.
        profile: Parameters that every frame must have, in place of the recording's own.
    """
    recording, numbers = read_recording(path), itertools.count(1)

    def get_output(suffix: str) -> Path:
        number = next(numbers)
        output = Path(f"{stem}{'' if number == 1 else f'-{number}'}{suffix}")
        check_outputs([output], recording.files)
        return output

    if recording.profile and not profile:
        reports = _decode_described_recording(
            decoders, recording, recording.profile, get_output, settings
        )
    else:
        reports = list(_search_recording(decoders, recording, profile, get_output, settings))
    return [{"input": str(recording.path)} | report for report in reports]


def _decode_described_recording(
    decoders: Sequence[Decoder],
    recording: Recording,
    profile: StreamDescriptor,
    get_output: Callable[[str], Path],
    settings: DecodeSettings,
) -> list[Report]:
    """Decode a recording whose metadata describes its first frame."""
    # The sample count below is meaningful only for a valid header.
    decoder = select_decoder(decoders, profile.header)
    count, expected_count = recording.sample_count, profile.sample_count
    mismatch = f"{recording.data_path} contains {count} samples, and its frame has {expected_count}"
    if count * MAX_CLAIMED_PER_SAMPLE < expected_count:
        raise InputError(f"{mismatch}: too few to decode. Copy both files again.")
    with recording.open() as reader:
        if profile.link == LINK_VERSION:
            stream_decoder = StreamDecoder(decoders, get_output, settings, profile, is_own=True)
            reports = list(stream_decoder.decode_samples(reader))
        else:
            output = get_output(settings.suffix or decoder.task.get_default_suffix(profile.header))
            reports = [
                decode_frame(decoder, profile, profile.split_tiles(reader), output, settings)
            ]
    notes = reports[0]["notes"]
    notes[:0] = recording.notes
    if count < expected_count:
        notes.insert(0, f"{mismatch}: it is truncated.")
    elif count > expected_count and profile.link != LINK_VERSION:
        notes.insert(0, f"{mismatch}: for more frames, pass `profile`.")
    return reports


def _search_recording(
    decoders: Sequence[Decoder],
    recording: Recording,
    profile: StreamDescriptor | None,
    get_output: Callable[[str], Path],
    settings: DecodeSettings,
) -> Iterator[Report]:
    symbol_rate = settings.symbol_rate or (profile.symbol_rate if profile else None)
    if symbol_rate and not settings.sample_rate:
        settings = replace(settings, symbol_rate=symbol_rate, sample_rate=recording.sample_rate)
    notes = recording.notes
    with recording.open() as reader:
        for report in StreamDecoder(decoders, get_output, settings, profile).decode_samples(reader):
            report["notes"][:0], notes = notes, []
            yield report


def _decode_capture(
    decoders: Sequence[Decoder], batch: Batch, recording: Recording | None, settings: DecodeSettings
) -> Iterator[Report]:
    """Decode any number of frames, from `recording` or else from the raw samples of `batch`."""
    output, profile = batch.output, batch.profile
    is_file = bool(output.suffix) and not batch.is_output_directory
    numbers = itertools.count(1)

    def get_output(suffix: str) -> Path:
        """Existing numbered files are skipped, never replaced."""
        while True:
            number = next(numbers)
            if is_file and number == 1:
                return output
            path = output / f"frame-{number:06d}{suffix}"
            if is_file:
                path = output.with_stem(f"{output.stem}-{number}")
            if not path.exists():
                return path

    if recording:
        yield from _search_recording(decoders, recording, profile, get_output, settings)
        return
    default_format = profile.samples if profile else DEFAULT_SAMPLE_FORMAT
    sample_format = default_format.override(
        settings.sample_format or get_suffix_format(batch.source)
    )
    stream_decoder = StreamDecoder(decoders, get_output, settings, profile)
    with open_raw_input(batch.source) as file:
        yield from stream_decoder.decode_samples(create_reader(file, sample_format))


def _is_raw_input(batch: Batch, settings: DecodeSettings) -> bool:
    path = batch.source
    if is_recording(path):
        is_data_file = path.suffix.lower() == DATA_SUFFIX
        return is_data_file and bool(batch.profile_path and settings.sample_format)
    is_pipe = path == STANDARD_STREAM or path.is_fifo()
    if is_pipe or batch.profile_path or settings.sample_format or get_suffix_format(path):
        return True
    if path.is_file() and path.suffix.lower() != DATA_SUFFIX:
        raise InputError(
            f"{path} is not a SigMF recording, and its suffix names no sample format. "
            "For raw samples, pass `format`."
        )
    return False


def _load_decoders(bundles: Sequence[Path], execution: ExecutionOptions) -> list[Decoder]:
    decoders = [Decoder(bundle, **asdict(execution), warn=False) for bundle in bundles]
    if len({decoder.manifest.pair_id for decoder in decoders}) < len(decoders):
        raise InputError("Two of the bundles have the same pair id. Pass only one of them.")
    return decoders

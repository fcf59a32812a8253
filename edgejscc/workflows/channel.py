"""The `channel` command: apply a simulated channel to recordings or to a raw stream."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.link.channels import ChannelSimulator, parse_channel
from edgejscc.link.frame import Symbols
from edgejscc.link.iq import (
    DEFAULT_SAMPLE_FORMAT,
    Quantizer,
    SampleFormat,
    SampleReader,
    get_suffix_format,
)
from edgejscc.link.recording import (
    ChannelRecord,
    RecordingFiles,
    StreamDescriptor,
    find_recordings,
    read_profile,
    read_recording,
    strip_recording_suffix,
    write_recording,
)
from edgejscc.link.stream import get_file_path, open_raw_input, open_raw_output
from edgejscc.rate import compute_noise_power, validate_snr
from edgejscc.workflows.batch import Batch, list_recording_inputs
from edgejscc.workflows.outputs import Report, check_outputs, make_rate_report

_CHUNK_SYMBOLS = 2**18


@dataclasses.dataclass(frozen=True)
class ChannelSettings:
    """The options of `channel`.

    Attributes:
        spec: The impairments, as `parse_channel` takes them.
        snr_db: The SNR, relative to the signal level of the input.
        seed: The seed of the first file, incremented for each other. None is nondeterministic.
        symbol_rate: Symbols per second. The default is the recording's.
        sample_format: The name of the output's sample format. The default is the profile's for a
            raw stream, and for a recording "cf32", in which the noise does not clip.
        back_off_db: The output's back-off. The default is that of its format, and for a waveform
            in an integer format it is relative to the power of signal and noise.
    """

    spec: str
    snr_db: float
    seed: int | None = None
    symbol_rate: float | None = None
    sample_format: str | None = None
    back_off_db: float | None = None

    def __post_init__(self) -> None:
        # Validated here so that an error occurs once, not per file. A file may set the symbol rate.
        validate_snr(self.snr_db)
        parse_channel(self.spec, 1 if self.symbol_rate is None else self.symbol_rate)
        DEFAULT_SAMPLE_FORMAT.override(self.sample_format, self.back_off_db)


def apply_channel(batch: Batch, settings: ChannelSettings) -> None:
    """Apply the channel to the recordings of `batch`, or to raw samples if it has a profile."""
    source = batch.source
    if profile := batch.profile:
        batch.check_stream_output([get_file_path(source)])
        input_format = profile.samples.override(get_suffix_format(source))
        output_format = profile.samples.override(get_suffix_format(batch.output))
        job = _ChannelJob(profile, settings, settings.seed, output_format)
        with open_raw_input(source) as file, open_raw_output(batch.output) as output:
            batch.add_report(job.process_stream(SampleReader(file, input_format), output))
    else:
        is_directory = batch.is_source_directory
        recordings = find_recordings(source, batch.skip_input) if is_directory else [source]
        targets = batch.map_outputs(recordings, strip_recording_suffix(source).name)
        inputs = list_recording_inputs(targets)
        guard = batch.create_recording_guard(inputs, targets.values())

        @guard.wrap
        def process_recording(path: Path, index: int) -> Report:
            seed = None if settings.seed is None else settings.seed + index
            job = _ChannelJob(read_profile(path), settings, seed, DEFAULT_SAMPLE_FORMAT)
            return job.process_recording(path, targets[path])

        jobs = (partial(process_recording, path, index) for index, path in enumerate(targets))
        batch.run_jobs(jobs, inputs)
    batch.finish()


class _ChannelJob:
    """One realization of the channel, applied to samples that `profile` describes."""

    def __init__(
        self,
        profile: StreamDescriptor,
        settings: ChannelSettings,
        seed: int | None,
        default_format: SampleFormat,
    ) -> None:
        symbol_rate = profile.symbol_rate if settings.symbol_rate is None else settings.symbol_rate
        channel = parse_channel(settings.spec, symbol_rate)
        if not profile.link and not channel.is_awgn:
            raise InputError(
                f"The samples have no pilots, so no receiver could equalize '{channel}'. "
                "Encode them without `link=False`."
            )
        self._profile, self._frame_length = profile, profile.transmitted_symbol_count
        self._record = ChannelRecord(channel.spec, settings.snr_db, channel.gain_db, seed)
        if profile.sample_rate and symbol_rate != profile.symbol_rate:
            raise InputError(
                f"The waveform has {profile.symbol_rate:g} symbols per second. Omit `symbol_rate`."
            )
        self._simulator = ChannelSimulator(
            channel, settings.snr_db, self._frame_length, seed, profile.samples_per_symbol
        )
        output_format = default_format.override(settings.sample_format, settings.back_off_db)
        if profile.sample_rate and settings.back_off_db is None and output_format.dtype.kind != "f":
            # As a receiver's gain control does, because oversampled noise can exceed the signal.
            power = 1 + compute_noise_power(self._simulator.sample_snr_db)
            back_off_db = SampleFormat.from_name(output_format.name).back_off_db
            back_off_db = min(back_off_db + 10 * math.log10(power), 60)
            output_format = output_format.override(None, back_off_db)
        self._quantizer = Quantizer(output_format)
        # The SNR is relative to the signal level after the gains of earlier channels.
        gain_db = np.clip(sum(record.gain_db for record in profile.passages), -240, 240)
        self._signal_amplitude = np.float32(10 ** (gain_db / 20))

    def process_recording(self, path: Path, output: Path) -> Report:
        recording, profile = read_recording(path), self._profile
        output_profile = dataclasses.replace(
            profile,
            samples=self._quantizer.format,
            symbol_rate=self._simulator.channel.symbol_rate,
            passages=(*profile.passages, self._record),
        )
        output_files = RecordingFiles.from_path(output)
        check_outputs(output_files, recording.files)
        sample_count = recording.sample_count
        with recording.open() as reader:
            if self._frame_length and not sample_count:
                raise InputError(f"{recording.data_path} contains no samples. Copy it again.")
            write_recording(output, output_profile, self._process_chunks(reader))
        report = self._make_report()
        report.update(input=str(recording.path), output=str(output_files.meta))
        if sample_count < profile.sample_count:
            report["notes"].append(
                f"The input is truncated, at {sample_count} of {profile.sample_count} samples."
            )
        return report

    def process_stream(self, reader: SampleReader, output: IO[bytes]) -> Report:
        for chunk in self._process_chunks(reader):
            output.write(chunk.data)
            output.flush()
        if not self._quantizer.symbol_count:
            raise InputError("The input contains no samples, so no output was written.")
        return self._make_report()

    def _process_chunks(self, reader: SampleReader) -> Iterator[NDArray[Any]]:
        received = self._simulator.apply_to_stream(self._read_chunks(reader))
        while True:
            with np.errstate(invalid="ignore", over="ignore"):
                if (samples := next(received, None)) is None:
                    return
                quantized = self._quantizer(samples * self._signal_amplitude)
            yield quantized

    def _read_chunks(self, reader: SampleReader) -> Iterator[Symbols]:
        frame_length, position = max(1, self._profile.sample_count), 0
        while True:
            # A chunk ends at a frame boundary, so that a pipe forwards each frame immediately.
            samples = reader.read(min(_CHUNK_SYMBOLS, frame_length - position % frame_length))
            if not samples.size:
                return
            position += samples.size
            yield samples / self._signal_amplitude

    def _make_report(self) -> Report:
        header, channel, notes = self._profile.header, self._simulator.channel, []
        if channel.orbit:
            notes.append(f"The frame starts {self._simulator.start_seconds:.0f} s into the pass.")
        return {
            "channel": str(channel),
            "snr_db": self._record.snr_db,
            **make_rate_report(
                header, self._frame_length, channel.symbol_rate, channel.orbit, self._profile.layout
            ),
            **self._quantizer.make_report(),
            "notes": notes,
        }

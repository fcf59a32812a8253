"""From samples to output files and reports, for one frame or for every frame of a stream."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgejscc.concurrency import prefetch
from edgejscc.enums import Component
from edgejscc.errors import InputError, emit_warnings
from edgejscc.imaging.masks import MASK_KEY, get_nodata
from edgejscc.imaging.regions import regions_to_json
from edgejscc.link.channels import validate_symbol_rate
from edgejscc.link.frame import FrameLostError, Header, ReceivedFrame, Symbols
from edgejscc.link.iq import SampleReader
from edgejscc.link.layer import receive_frame
from edgejscc.link.modem.demodulator import Demodulator
from edgejscc.link.modem.framing import FrameLayout
from edgejscc.link.recording import StreamDescriptor
from edgejscc.link.stream import FrameStream
from edgejscc.link.transceiver import (
    LINK_VERSION,
    compute_samples_per_symbol,
    describe_header,
    parse_header,
    to_received_frame,
)
from edgejscc.link.verification import FrameVerifier
from edgejscc.rate import compute_noise_power, validate_snr
from edgejscc.runtime.conditioning import get_clamp_notes, limit_decoder_snr
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.psnr_estimate import PsnrEstimator
from edgejscc.workflows.outputs import Report, log_tile_progress, make_rate_report

# How far a simulated fade or pass may lower a frame's SNR below the channel's nominal one.
_FADE_MARGIN_DB = 15.0
_FADING_SETTINGS = ("rayleigh", "rician", "leo")


@dataclass(frozen=True)
class DecodeSettings:
    """The options of `decode`.

    Attributes:
        suffix: Of derived output names, with the dot. The default is the task's, for each frame.
        snr_db: The channel's SNR. The default is the pilots' estimate.
        sample_format: The name of the format of raw samples. The default is that of the file's
            suffix, or else the profile's, or else "cf32".
        symbol_rate: Symbols per second. The default is the profile's.
        sample_rate: Samples per second of a waveform. The default is the recording's or the
            profile's. Without one, the samples are symbols.
        search: Whether to search for version 1 frames. Otherwise they must be contiguous.
        canvas: The H x W x C uint8 image on which to draw a prediction.
        score_threshold: As for `Detections.with_score_threshold`.
    """

    suffix: str | None = None
    snr_db: float | None = None
    sample_format: str | None = None
    symbol_rate: float | None = None
    sample_rate: float | None = None
    search: bool = True
    canvas: NDArray[Any] | None = None
    score_threshold: float | None = None

    def __post_init__(self) -> None:
        validate_symbol_rate(self.symbol_rate)
        if self.snr_db is not None:
            validate_snr(self.snr_db)


_DEFAULT_SETTINGS = DecodeSettings()


def select_decoder(decoders: Sequence[Decoder], header: Header) -> Decoder:
    """Return the decoder of the frame's pair. Raises `InputError` if none supports `header`."""
    matches = [decoder for decoder in decoders if decoder.manifest.pair_id == header.pair_id]
    if not matches and len(decoders) > 1:
        raise InputError(
            f"The frame is from pair {header.pair_id}, which none of the {len(decoders)} bundles "
            "has. Decode it with the bundle that encoded it."
        )
    decoder = (matches or decoders)[0]
    decoder.validate_header(header)
    return decoder


def decode_frame(
    decoder: Decoder,
    profile: StreamDescriptor,
    samples: Iterable[Symbols],
    output: Path,
    settings: DecodeSettings = _DEFAULT_SETTINGS,
    may_block: bool = False,
) -> Report:
    """Decode one frame of link version 1, or of bare symbols, and return its report.

    Args:
        decoder: The decoder of the frame's pair.
        profile: The frame's parameters.
        samples: One complex64 array per tile, which may have erasures or be truncated.
        output: Its suffix selects the file format.
        settings: The receiver's options.
        may_block: Whether reading `samples` can block, as on a pipe. They are then read in the
            calling thread, where Ctrl-C interrupts the wait.

    Raises:
        FrameLostError: If no tile is received. Nothing is written.
    """
    header, verifier = profile.header, FrameVerifier(_get_known_snr_db(profile, settings))
    if profile.link:
        samples = verifier.verify_tiles(samples)
    frame = receive_frame(header, samples, bool(profile.link), settings.snr_db)
    report = _write_frame(decoder, frame, output, settings, may_block)
    report["notes"] += verifier.notes
    symbol_rate = settings.symbol_rate or profile.symbol_rate
    return report | make_rate_report(header, profile.transmitted_symbol_count, symbol_rate)


class StreamDecoder:
    """Decodes every frame in a stream of samples.

    Args:
        decoders: One for each pair that may have encoded a frame.
        get_output: Given a default suffix, returns a new output path.
        settings: The receiver's options.
        profile: The parameters of every frame. Without it, frames must have a version 2 header.
        is_own: Whether `profile` is the metadata of these very samples. It then describes only
            the first frame, with its georeferencing.
    """

    def __init__(
        self,
        decoders: Sequence[Decoder],
        get_output: Callable[[str], Path],
        settings: DecodeSettings,
        profile: StreamDescriptor | None = None,
        is_own: bool = False,
    ) -> None:
        self._decoders, self._get_output, self._settings = decoders, get_output, settings
        self._profile, self._is_own = profile, is_own
        self._symbol_rate, sample_rate = settings.symbol_rate, settings.sample_rate
        if profile:
            select_decoder(decoders, profile.header)
            self._symbol_rate = self._symbol_rate or profile.symbol_rate
            sample_rate = profile.sample_rate if sample_rate is None else sample_rate
        self._samples_per_symbol = compute_samples_per_symbol(self._symbol_rate, sample_rate)
        # The paths that lost frames did not use, by default suffix.
        self._unused_outputs: dict[str, Path] = {}

    def decode_samples(self, reader: SampleReader) -> Iterator[Report]:
        """Write each frame's output, and yield its report.

        Raises:
            InputError: If the samples end before any frame is decoded.
        """
        profile = self._profile
        if not profile or profile.link == LINK_VERSION:
            return self._decode_version_2(reader)
        if self._samples_per_symbol:
            raise InputError(
                f"The profile has link version {profile.link}, which needs one sample per symbol, "
                f"not {self._samples_per_symbol:g}. Encode a new profile with `sample_rate`."
            )
        return self._decode_version_1(reader, profile)

    def _decode_version_1(
        self, reader: SampleReader, profile: StreamDescriptor
    ) -> Iterator[Report]:
        profile = replace(profile, header=_strip_image_metadata(profile.header), passages=())
        decoder = select_decoder(self._decoders, profile.header)
        frames = FrameStream(reader, profile, self._settings.search)
        decoded_count = lost_count = reported_skipped_count = 0
        reason = (
            "Check `format`, and that there is one sample per symbol. Below about -5 dB, pass "
            "`search=False`."
        )
        for samples in frames:
            output = self._reserve_output(decoder, profile.header)
            try:
                report = decode_frame(
                    decoder, profile, samples, output, self._settings, may_block=True
                )
            except FrameLostError as error:
                lost_count += 1
                reason = str(error) if frames.has_other_length else reason
                continue
            self._release_output(output)
            if lost_count:
                note = f"{lost_count} frame period(s) before this one had no frame of the profile."
                report["notes"].append(note)
            yield report | {"skipped_symbols": frames.skipped_count - reported_skipped_count}
            decoded_count += 1
            lost_count, reported_skipped_count = 0, frames.skipped_count
        if not decoded_count:
            raise InputError(f"The samples contain no frame of this profile. {reason}")

    def _decode_version_2(self, reader: SampleReader) -> Iterator[Report]:
        profile, settings = self._profile, self._settings
        demodulator = Demodulator(
            reader.read_chunks(),
            self._samples_per_symbol,
            [describe_header(profile.header, is_transmitted=False)] if profile else [],
            profile.layout if profile else None,
            settings.snr_db,
        )
        report: Report | None = None
        first_error: InputError | None = None
        lost_count = skipped_count = 0

        def count_failures() -> Report:
            return {
                "lost_frames": lost_count + demodulator.missed_frame_count,
                "skipped_frames": skipped_count,
            }

        for frame in demodulator:
            layout = frame.layout
            try:
                header = self._get_header(layout)
                decoder = select_decoder(self._decoders, header)
            except InputError as error:
                skipped_count, first_error = skipped_count + 1, first_error or error
                continue
            output, received = (
                self._reserve_output(decoder, header),
                to_received_frame(frame, header),
            )
            try:
                report = _write_frame(decoder, received, output, settings, not self._is_own)
            except FrameLostError as error:
                lost_count, first_error = lost_count + 1, first_error or error
                continue
            self._release_output(output)
            report |= make_rate_report(header, layout.symbol_count, self._symbol_rate, None, layout)
            report |= {"frame_number": layout.frame_number, "skipped_symbols": frame.gap_length}
            report |= count_failures()
            yield report
        if report is None:
            raise first_error or InputError(self._explain_no_frame(demodulator))
        # The last report has the totals.
        report |= count_failures()
        if report["lost_frames"] or skipped_count:
            counts = f"{report['lost_frames']} frame(s) were lost, and {skipped_count} skipped."
            emit_warnings([f"{counts} {first_error or 'The frame numbers have gaps.'}"])

    def _get_header(self, layout: FrameLayout) -> Header:
        """Return the header of a received frame. Raises `InputError` if the profile excludes it."""
        profile = self._profile
        if profile and layout.frame_number is None:
            return profile.header if self._is_own else _strip_image_metadata(profile.header)
        header = parse_header(layout.description)
        if profile and not self._is_own:
            for name in ("pair_id", "shape", "cbr"):
                actual, expected = getattr(header, name), getattr(profile.header, name)
                if actual != expected:
                    raise InputError(
                        f"Frame {layout.frame_number} has {name} {actual}, but the profile has "
                        f"{expected}. Omit `profile` to decode it."
                    )
        return header

    def _reserve_output(self, decoder: Decoder, header: Header) -> Path:
        suffix = self._settings.suffix or decoder.task.get_default_suffix(header)
        if suffix not in self._unused_outputs:
            self._unused_outputs[suffix] = self._get_output(suffix)
        return self._unused_outputs[suffix]

    def _release_output(self, output: Path) -> None:
        self._unused_outputs = {s: p for s, p in self._unused_outputs.items() if p != output}

    def _explain_no_frame(self, demodulator: Demodulator) -> str:
        if count := demodulator.undecoded_sync_count:
            return (
                f"The samples contain no frame that can be decoded: {count} preamble(s) had no "
                "valid header. Frames without a header need their own `profile`. Otherwise the SNR "
                "is below the encoder's `min_snr_db`, or the channel fades too fast."
            )
        causes = "the SNR is below the encoder's `min_snr_db`, or the channel fades too fast"
        if self._is_own:
            return f"The frame was lost: the samples are noise or erasures, {causes}."
        version_hint = "" if self._profile else " Link version 1 needs `profile`."
        return (
            "The samples contain no frame. Check `format`, `symbol_rate` and `sample_rate`."
            f"{version_hint} Otherwise {causes}."
        )


def _write_frame(
    decoder: Decoder, frame: ReceivedFrame, output: Path, settings: DecodeSettings, may_block: bool
) -> Report:
    """Decode `frame` to the file `output`, and return its report without the rate fields."""
    start_time = time.perf_counter()
    header, manifest = frame.header, decoder.manifest
    estimator = PsnrEstimator(header)
    use_prefetch = header.tile_count > 1 and not may_block
    logged_tiles = log_tile_progress(frame.tiles, output.name, header.tile_count)
    with prefetch(logged_tiles, use_prefetch) as tiles:
        outputs = estimator.track(decoder.run_tiles(header, tiles))
        written = decoder.task.write_tiles(output, header, outputs, settings.canvas, use_prefetch)
    statistics = frame.get_statistics()
    notes = decoder.get_frame_notes(header) + written.notes
    if statistics is None and settings.snr_db is None:
        notes.append(
            f"With no pilots and no `snr_db`, the assumed SNR of {header.snr_db:g} dB was used."
        )
    conditioning_snr_db = limit_decoder_snr(manifest, header.snr_db, frame.get_snr_db())
    notes += get_clamp_notes(manifest, Component.DECODER, conditioning_snr_db)
    return {
        **({} if written.summary is None else {"summary": written.summary}),
        "lost_regions": regions_to_json(written.lost_regions),
        "notes": notes,
        "output": str(output),
        "model": manifest.label,
        "pair_id": header.pair_id,
        "decoder": str(decoder.route),
        "decode_ms": 1000 * (time.perf_counter() - start_time),
        "shape": list(header.shape),
        "assumed_snr_db": header.snr_db,
        "given_snr_db": settings.snr_db,
        "estimated_psnr_db": estimator.compute_psnr(),
        "link": asdict(statistics) if statistics else None,
    }


def _get_known_snr_db(profile: StreamDescriptor, settings: DecodeSettings) -> float | None:
    """Return the channel's SNR according to the user or to the metadata, for `FrameVerifier`."""
    if settings.snr_db is not None:
        return settings.snr_db
    if not profile.passages:
        return None if settings.search else profile.header.snr_db
    snr_db = -10 * math.log10(sum(compute_noise_power(p.snr_db) for p in profile.passages))
    has_fading = any(name in p.channel for p in profile.passages for name in _FADING_SETTINGS)
    return snr_db - _FADE_MARGIN_DB * has_fading


def _strip_image_metadata(header: Header) -> Header:
    """Keep the band mapping, mask and no-data value, which all frames of a profile share."""
    metadata = header.mapping.to_metadata() if header.mapping else {}
    if MASK_KEY in header.metadata:
        metadata[MASK_KEY] = header.metadata[MASK_KEY]
        if (nodata := get_nodata(header.metadata, header.dtype)) is not None:
            metadata["raster"] = {"nodata": nodata}
    return replace(header, metadata=metadata)

"""The settings and the job that encode one image to samples, for `encode` and `send`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import Manifest
from edgejscc.concurrency import prefetch
from edgejscc.enums import Component
from edgejscc.errors import InputError
from edgejscc.imaging.adaptation import apply_profile_mapping
from edgejscc.imaging.raw_video import VideoFrame
from edgejscc.imaging.roi import open_roi, validate_roi
from edgejscc.link.channels import validate_symbol_rate
from edgejscc.link.frame import Header, Symbols
from edgejscc.link.iq import Quantizer, SampleFormat
from edgejscc.link.layer import build_link_frame
from edgejscc.link.modem import modulator
from edgejscc.link.modem.framing import build_frame
from edgejscc.link.modem.sync import select_sync_level
from edgejscc.link.recording import StreamDescriptor
from edgejscc.link.transceiver import (
    LINK_VERSION,
    clamp_min_snr,
    compute_samples_per_symbol,
    is_header_practical,
)
from edgejscc.rate import Ratio, validate_cbr, validate_snr
from edgejscc.runtime.component import DEFAULT_SNR_DB
from edgejscc.runtime.conditioning import get_clamp_notes
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.sources import open_source
from edgejscc.runtime.variable_rate import validate_rate_options
from edgejscc.workflows.outputs import Report, log_tile_progress, make_rate_report

# The default distance of the full scale above a peak limit, which the peaks only approach.
_PEAK_HEADROOM_DB = 0.5


@dataclass(frozen=True)
class EncodeSettings:
    """The options of `encode` and `send`.

    Attributes:
        samples: The sample format of the output.
        snr_db: The SNR that the encoder assumes.
        cbr: The channel bandwidth ratio. The default is the bundle's.
        link: The link layer's version, or 0 for bare symbols.
        symbol_rate: Symbols per second.
        white_level: As for `open_source`.
        bands: As for `open_source`.
        roi: An image file of the source's size, which is nonzero in the region of interest.
        target_psnr: As for `Encoder.encode`.
        symbol_counts: As for `Encoder.stream`.
        sample_rate: Samples per second of a pulse-shaped waveform. None writes the symbols.
        min_snr_db: The SNR that synchronization is sized for. The default is the lowest one that
            the model was trained on.
        header: Whether frames describe themselves. None omits the header only from symbols that
            it is impractical for (`is_header_practical`).
        peak_limit_db: As for `reduce_peaks`. None leaves the peaks unchanged.
    """

    samples: SampleFormat
    snr_db: float = DEFAULT_SNR_DB
    cbr: Ratio | None = None
    link: int = LINK_VERSION
    symbol_rate: float | None = None
    white_level: int | None = None
    bands: Sequence[int] | None = None
    roi: Path | None = None
    target_psnr: float | None = None
    symbol_counts: tuple[int, ...] | None = None
    sample_rate: float | None = None
    min_snr_db: float | None = None
    header: bool | None = None
    peak_limit_db: float | None = None

    def __post_init__(self) -> None:
        validate_symbol_rate(self.symbol_rate)
        if self.min_snr_db is not None:
            select_sync_level(validate_snr(self.min_snr_db))
        if self.peak_limit_db is not None:
            modulator.validate_peak_limit(self.peak_limit_db)
        is_waveform = self.samples_per_symbol is not None
        if self.link != LINK_VERSION and (
            is_waveform or self.header or self.min_snr_db is not None
        ):
            raise InputError(
                f"`sample_rate`, `min_snr_db` and `header` require link version {LINK_VERSION}, "
                f"not {self.link or '`link=False`'}."
            )

    @property
    def samples_per_symbol(self) -> float | None:
        """The oversampling factor of a waveform, or None if the samples are the symbols."""
        return compute_samples_per_symbol(self.symbol_rate, self.sample_rate)

    def with_waveform_back_off(self) -> EncodeSettings:
        """Return these settings with the default back-off of a waveform, whose full scale is 1."""
        if not self.samples_per_symbol:
            return self
        back_off_db = self.samples.back_off_db or modulator.DEFAULT_BACK_OFF_DB
        if self.peak_limit_db is not None:
            back_off_db = self.peak_limit_db + _PEAK_HEADROOM_DB
        return replace(self, samples=self.samples.override(None, back_off_db))

    def describe_frame(
        self, header: Header, manifest: Manifest, frame_number: int
    ) -> StreamDescriptor:
        """Return the profile of the frame with `header`, which has `frame_number` in its stream."""
        profile = StreamDescriptor(header, self.samples, min(self.link, 1), self.symbol_rate)
        if self.link != LINK_VERSION:
            return profile
        min_snr_db, has_header = self.min_snr_db, self.header
        if min_snr_db is None:
            min_snr_db = clamp_min_snr(manifest.snr_db_range[0])
        if has_header is None:
            has_header = bool(self.samples_per_symbol) or is_header_practical(header, min_snr_db)
        return replace(
            profile,
            link=LINK_VERSION,
            sample_rate=self.sample_rate if self.samples_per_symbol else None,
            min_snr_db=min_snr_db,
            frame_number=frame_number if has_header else None,
        )

    def validate(self, manifest: Manifest) -> None:
        """Raise `InputError` for settings with which the model would reject every file."""
        validate_snr(self.snr_db)
        validate_rate_options(manifest, self.cbr is not None, bool(self.roi), self.target_psnr)
        with open_roi(self.roi) as roi:
            if roi is not None:
                validate_roi(roi, roi.shape)
        # If the model requires its full code, the maximum CBR depends on the image's size.
        if self.cbr is not None and not manifest.model_info.requires_full_code:
            validate_cbr(self.cbr, manifest.cbr_range)

    def apply_profile(self, profile: StreamDescriptor) -> EncodeSettings:
        """Return these settings with the SNR, CBR and link of `profile`, and its defaults."""
        header = profile.header
        profile_white_level = None if header.white_level == 255 else header.white_level
        if header.mapping:
            profile_white_level = header.mapping.white_level
        return replace(
            self,
            snr_db=header.snr_db,
            cbr=header.cbr,
            # A transmitted header states each frame's own counts.
            symbol_counts=header.symbol_counts if profile.frame_number is None else None,
            link=profile.link,
            min_snr_db=profile.min_snr_db,
            header=profile.frame_number is not None,
            symbol_rate=self.symbol_rate or profile.symbol_rate,
            white_level=self.white_level or profile_white_level,
        )


class EncodeJob:
    """The encoding of one file. Create it with `open_encode_job`.

    Attributes:
        profile: The frame's parameters.
        samples: Chunks of interleaved I/Q values. Iterating runs the encoder.
    """

    def __init__(
        self,
        encoder: Encoder,
        path: Path | VideoFrame,
        settings: EncodeSettings,
        stack: ExitStack,
        frame_number: int = 1,
        shared_profile: StreamDescriptor | None = None,
    ) -> None:
        self._start_time = time.perf_counter()
        self._encoder, self._path, self._settings = encoder, path, settings
        source = open_source(path, encoder.manifest, settings.white_level, settings.bands)
        self._scene = stack.enter_context(source)
        if shared_profile and shared_profile.header.mapping and shared_profile.frame_number is None:
            apply_profile_mapping(self._scene, shared_profile.header.mapping, str(path))
        self._quantizer = Quantizer(settings.samples)
        header, tiles = encoder.stream(
            self._scene,
            settings.snr_db,
            settings.cbr,
            roi=stack.enter_context(open_roi(settings.roi)),
            target_psnr=settings.target_psnr,
            symbol_counts=settings.symbol_counts,
        )
        self.profile = settings.describe_frame(header, encoder.manifest, frame_number)
        self._layout, self._limited_count = self.profile.layout, 0
        if shared_profile and self._layout and self._layout.frame_number is None:
            # The receiver tests the frame against the profile's metadata, not this image's.
            self._layout = shared_profile.layout
        tiles = stack.enter_context(prefetch(tiles, header.tile_count > 1))
        tiles = log_tile_progress(tiles, path.name, header.tile_count)
        self.samples: Iterator[NDArray[Any]] = map(self._quantizer, self._build_samples(tiles))

    def _build_samples(self, tiles: Iterator[Symbols]) -> Iterator[Symbols]:
        """Yield the frame's symbols or their waveform, with a nominal power of 1."""
        settings, symbols = self._settings, tiles
        if self._layout:
            symbols = build_frame(self._layout, tiles)
        elif settings.link:
            symbols = build_link_frame(tiles)
        if settings.peak_limit_db is not None:
            symbols = modulator.reduce_peaks(symbols, settings.peak_limit_db)
        if not settings.samples_per_symbol:
            yield from symbols
            return
        back_off_db = settings.samples.back_off_db
        for chunk in modulator.modulate(symbols, settings.samples_per_symbol, back_off_db):
            self._limited_count += int(np.count_nonzero(np.abs(chunk) > modulator.MAX_MAGNITUDE**2))
            yield chunk * np.float32(10 ** (back_off_db / 20))

    @property
    def reads_incrementally(self) -> bool:
        """Whether `samples` still reads from the file, so rewriting it would corrupt the frame."""
        is_in_memory = isinstance(self._scene.raster, np.ndarray)
        return self._encoder.task.preserves_shape and not is_in_memory

    def report(self) -> Report:
        """Return the frame's report, after `samples` is exhausted."""
        encoder, profile, header = self._encoder, self.profile, self.profile.header
        notes = [*encoder.get_frame_notes(header), *self._scene.notes]
        notes += get_clamp_notes(encoder.manifest, Component.ENCODER, self._settings.snr_db)
        sample_report = self._quantizer.make_report()
        sample_report["clipped_share"] += self._limited_count / max(1, self._quantizer.symbol_count)
        if self._layout and self._layout.frame_number is None:
            notes.append("The frame has no header, so raw samples of it need `profile` to decode.")
        symbol_count = profile.transmitted_symbol_count
        return {
            "input": str(self._path),
            "model": encoder.manifest.label,
            "pair_id": header.pair_id,
            "encoder": str(encoder.route),
            "encode_ms": 1000 * (time.perf_counter() - self._start_time),
            "shape": list(header.shape),
            "tiles": header.tile_count,
            "white_level": header.white_level,
            "assumed_snr_db": header.snr_db,
            **make_rate_report(header, symbol_count, profile.symbol_rate, None, self._layout),
            "link_version": profile.link,
            "min_snr_db": profile.min_snr_db,
            "frame_number": profile.frame_number,
            "sample_rate": profile.sample_rate,
            **sample_report,
            "notes": notes,
        }


@contextmanager
def open_encode_job(
    encoder: Encoder,
    path: Path | VideoFrame,
    settings: EncodeSettings,
    frame_number: int = 1,
    shared_profile: StreamDescriptor | None = None,
) -> Iterator[EncodeJob]:
    """Open the image file `path` and yield its job, without running the encoder.

    `frame_number` is the frame's number in its stream, and `shared_profile` is the stream's
    profile, if the receiver has one.
    """
    with ExitStack() as stack:
        yield EncodeJob(encoder, path, settings, stack, frame_number, shared_profile)

"""The `transmit` command: encode an image, simulate a channel and decode, in memory."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.concurrency import run_in_background
from edgejscc.enums import Component
from edgejscc.imaging.rasters import SourceImage
from edgejscc.imaging.regions import regions_to_json
from edgejscc.link.channels import Channel, parse_channel
from edgejscc.link.frame import Header
from edgejscc.link.simulate import simulate_reception
from edgejscc.rate import Ratio
from edgejscc.runtime.conditioning import get_clamp_notes, limit_decoder_snr
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.workflows.outputs import Report, make_rate_report


@dataclass(frozen=True)
class Transmission:
    """The result of `transmit`. `decoded` is what `Decoder.decode` returns."""

    decoded: Any
    report: Report
    header: Header


def transmit(
    encoder: Encoder,
    decoder: Decoder,
    image: NDArray[Any],
    snr_db: float,
    cbr: Ratio | None = None,
    *,
    seed: int | None = None,
    channel: Channel | str = "awgn",
    link: bool | None = None,
    white_level: int | None = None,
    metadata: dict[str, Any] | None = None,
    output: Path | None = None,
    assumed_snr_db: float | None = None,
    roi: NDArray[Any] | None = None,
    target_psnr: float | None = None,
) -> Transmission:
    """Encode `image`, pass it through a simulated channel, and decode and score it.

    Args:
        encoder: The pair's encoder.
        decoder: The pair's decoder.
        image: As for `Encoder.encode`.
        snr_db: The channel's SNR.
        cbr: As for `Encoder.encode`.
        seed: As for `simulate_reception`.
        channel: A channel, or its spec.
        link: As for `simulate_reception`.
        white_level: As for `Encoder.encode`.
        metadata: As for `Encoder.encode`.
        output: A file for the result. Its suffix, valid for `Task.validate_suffix`, is the format.
        assumed_snr_db: The encoder's SNR input. The default is `snr_db`.
        roi: As for `Encoder.encode`.
        target_psnr: As for `Encoder.encode`.

    Raises:
        FrameLostError: If no tile is received.
    """
    task, manifest = decoder.task, decoder.manifest
    encoder_snr_db = snr_db if assumed_snr_db is None else assumed_snr_db
    channel = parse_channel(channel) if isinstance(channel, str) else channel

    def prepare_decoder() -> None:
        if task.preserves_shape and image.shape[2] == manifest.bands:
            bits, level = 8 if image.dtype == np.uint8 else 16, white_level or 255
            decoder.prepare(encoder.make_header(image.shape, bits=bits, white_level=level))

    start_time = time.perf_counter()
    # An exception in the background is discarded: encoding or decoding raises it again.
    with run_in_background(prepare_decoder):
        frame = encoder.encode(
            image,
            encoder_snr_db,
            cbr,
            white_level,
            metadata,
            roi=roi,
            target_psnr=target_psnr,
            warn=False,
        )
        encode_seconds = time.perf_counter() - start_time
        received, symbol_count = simulate_reception(frame, channel, snr_db, seed, link)
    start_time = time.perf_counter()
    result = decoder.decode_received(received)
    decode_seconds = time.perf_counter() - start_time

    header, statistics = frame.header, received.get_statistics()
    notes = list(dict.fromkeys(encoder.get_frame_notes(header) + decoder.get_frame_notes(header)))
    notes += result.warnings
    notes += get_clamp_notes(manifest, Component.ENCODER, encoder_snr_db)
    decoder_snr_db = limit_decoder_snr(manifest, header.snr_db, received.get_snr_db())
    notes += get_clamp_notes(manifest, Component.DECODER, decoder_snr_db)
    if not channel.is_awgn and statistics is None:
        notes.append("With no link layer, the receiver had perfect channel state information.")
    report = {
        "model": manifest.label,
        "encoder": str(encoder.route),
        "decoder": str(decoder.route),
        "channel": str(channel),
        "snr_db": snr_db,
        "assumed_snr_db": header.snr_db,
        **make_rate_report(
            header, symbol_count, channel.symbol_rate, channel.orbit, received.layout
        ),
        "link": asdict(statistics) if statistics else None,
        "lost_regions": regions_to_json(result.lost_regions),
        "estimated_psnr_db": result.estimated_psnr_db,
        "encode_ms": 1000 * encode_seconds,
        "decode_ms": 1000 * decode_seconds,
        "notes": notes,
    }
    source = SourceImage(np.asarray(image), white_level or header.white_level, header.metadata, [])
    with run_in_background(lambda: task.describe_result(result.value, source)) as get_scores:
        if output:
            # A prediction is drawn on the source. A reconstructed image needs no canvas.
            canvas = None
            if not task.preserves_shape:
                canvas = encoder.make_scene(image, white_level, metadata).read_8_bits()
            notes += task.write_result(output, result, canvas)
            report["output"] = str(output)
        report |= get_scores()
    return Transmission(result.value, report, header)

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import link_options, options, video_options
from edgejscc.errors import InputError


def command(
    bundle: options.BundlePath,
    images: Annotated[
        list[Path],
        typer.Argument(metavar="IMAGE...", help="Files, directories, or - for raw video frames."),
    ],
    to: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the receiver listens.")],
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep sending what appears in the directories.")
    ] = False,
    poll_seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, help="A watched file must be unchanged this long.")
    ] = 1,
    move_to: Annotated[
        Path | None, typer.Option(help="A directory for the files once sent.")
    ] = None,
    symbol_rate: Annotated[float, typer.Option(help="The send rate, in symbols per second.")] = 1e6,
    snr: Annotated[float, typer.Option(help="The SNR to assume, in dB.")] = 10,
    cbr: options.CbrOption = None,
    target_psnr: options.TargetPsnrOption = None,
    roi: options.RoiOption = None,
    sample_format: Annotated[str, typer.Option("--format", help="ci16, ci8 or cf32.")] = "ci16",
    white_level: link_options.WhiteLevelOption = None,
    bands: link_options.BandsOption = None,
    width: video_options.WidthOption = None,
    height: video_options.HeightOption = None,
    pixel_format: video_options.PixelFormatOption = None,
    stride: video_options.StrideOption = None,
    color_space: video_options.ColorSpaceOption = None,
    backend: options.BackendOption = "auto",
    precision: options.PrecisionOption = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Encode images and send them over UDP, with JSON telemetry."""
    from edgejscc.cli.service import emit_telemetry, stop_on_signal

    video_format = video_options.parse_video_format(
        images, width, height, pixel_format, stride, color_space
    )
    if video_format and (watch or move_to):
        raise InputError("`watch` and `move_to` apply to files, not to standard input.")
    with stop_on_signal() as stop:
        from edgejscc.link.iq import SampleFormat
        from edgejscc.runtime.encoder import Encoder
        from edgejscc.workflows.encode_job import EncodeSettings
        from edgejscc.workflows.send import UdpSender

        samples = SampleFormat.from_name(sample_format)
        band_numbers = link_options.parse_bands(bands)
        settings = EncodeSettings(
            samples, snr, cbr, 1, symbol_rate, white_level, band_numbers, roi, target_psnr
        )
        encoder = Encoder(bundle, backend, precision, threads, device)
        settings.validate(encoder.manifest)
        sender = UdpSender(encoder, to, settings, emit_telemetry, stop, move_to)
        if video_format:
            sender.send_video(video_format)
        elif watch:
            sender.watch(images, poll_seconds)
        else:
            sender.send_all(images)
        emit_telemetry("stopped", sender.counters)

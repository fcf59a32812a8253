from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import link_options, options, video_options
from edgejscc.errors import InputError


def command(
    bundle: options.BundlePath,
    image: Annotated[
        Path,
        typer.Argument(
            metavar="IMAGE", help="A file, a directory of them, or - for raw video frames."
        ),
    ],
    destination: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="NAME for NAME.sigmf-meta and NAME.sigmf-data, or a directory. For raw samples: a "
            "file such as NAME.cf32 (any name with --profile), a named pipe, or -.",
        ),
    ],
    snr: Annotated[
        float | None, typer.Option(help="The SNR to assume, in dB. [default: 10]")
    ] = None,
    cbr: options.CbrOption = None,
    target_psnr: options.TargetPsnrOption = None,
    roi: options.RoiOption = None,
    sample_format: link_options.SampleFormatOption = None,
    back_off: link_options.BackOffOption = None,
    link: Annotated[bool, typer.Option(help="Send pilots and spread the symbols.")] = True,
    link_version: Annotated[
        int | None, typer.Option(min=1, max=2, help="1 for a receiver of 0.4.0. [default: 2]")
    ] = None,
    profile: link_options.ProfilePath = None,
    symbol_rate: link_options.SymbolRateOption = None,
    sample_rate: link_options.SampleRateOption = None,
    min_snr: Annotated[
        float | None,
        typer.Option(
            help="The lowest SNR at which frames must be found, from -20 dB. "
            "[default: the lowest trained SNR]"
        ),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(
            "--header/--no-header",
            help="Send the frame's parameters. [default: on, except in recordings of very short "
            "frames without --sample-rate]",
            show_default=False,
        ),
    ] = None,
    peak_limit: Annotated[
        float | None,
        typer.Option(help="Reduce peaks to this many dB above the mean power, such as 5."),
    ] = None,
    white_level: link_options.WhiteLevelOption = None,
    bands: link_options.BandsOption = None,
    width: video_options.WidthOption = None,
    height: video_options.HeightOption = None,
    pixel_format: video_options.PixelFormatOption = None,
    stride: video_options.StrideOption = None,
    color_space: video_options.ColorSpaceOption = None,
    json: options.JsonPath = None,
    force: options.Force = False,
    backend: options.BackendOption = "auto",
    precision: options.PrecisionOption = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Encode images to I/Q samples: SigMF recordings, or a raw stream."""
    from edgejscc.cli import console
    from edgejscc.cli.link_reports import ConsoleBatch
    from edgejscc.link.iq import DEFAULT_SAMPLE_FORMAT, get_suffix_format
    from edgejscc.link.transceiver import LINK_VERSION
    from edgejscc.runtime.component import DEFAULT_SNR_DB
    from edgejscc.runtime.execution import ExecutionOptions
    from edgejscc.workflows.encode import encode_batch, is_raw_output
    from edgejscc.workflows.encode_job import EncodeSettings

    has_link_option = not link or link_version or min_snr is not None or header is not None
    if profile and (snr is not None or cbr or target_psnr is not None or has_link_option):
        raise InputError("The profile sets the SNR, the CBR and the link. Omit those options.")
    video_format = video_options.parse_video_format(
        [image], width, height, pixel_format, stride, color_space
    )
    batch = ConsoleBatch(image, destination, profile, force, json)
    default_format = DEFAULT_SAMPLE_FORMAT
    if batch.profile:
        default_format, symbol_rate = (
            batch.profile.samples,
            symbol_rate or batch.profile.symbol_rate,
        )
        sample_rate = batch.profile.sample_rate if sample_rate is None else sample_rate
    if is_raw_output(batch):
        sample_format = sample_format or get_suffix_format(batch.output)
    settings = EncodeSettings(
        samples=default_format.override(sample_format, back_off),
        snr_db=DEFAULT_SNR_DB if snr is None else snr,
        cbr=cbr,
        link=(link_version or LINK_VERSION) if link else 0,
        symbol_rate=symbol_rate,
        white_level=white_level,
        bands=link_options.parse_bands(bands),
        roi=roi,
        target_psnr=target_psnr,
        sample_rate=sample_rate,
        min_snr_db=min_snr,
        header=header,
        peak_limit_db=peak_limit,
    )
    has_profile_back_off = batch.profile and batch.profile.sample_rate and peak_limit is None
    if back_off is None and not (has_profile_back_off and settings.samples == default_format):
        settings = settings.with_waveform_back_off()
    execution = ExecutionOptions.parse(backend, precision, threads, device)
    with console.show_progress():
        encode_batch(bundle, execution, batch, settings, video_format)

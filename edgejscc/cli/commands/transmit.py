from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import link_options, options


def command(
    bundle: options.BundlePath,
    image: Annotated[Path, typer.Argument(metavar="IMAGE")],
    snr: Annotated[float, typer.Option(help="The channel's SNR in dB.")] = 10,
    assumed_snr: Annotated[
        float | None,
        typer.Option(help="The SNR in dB that the encoder assumes. [default: --snr]"),
    ] = None,
    cbr: options.CbrOption = None,
    target_psnr: options.TargetPsnrOption = None,
    roi: options.RoiOption = None,
    seed: options.SeedOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The result's file.")
    ] = None,
    channel: link_options.ChannelOption = "awgn",
    link: link_options.LinkOption = None,
    symbol_rate: link_options.SymbolRateOption = None,
    white_level: link_options.WhiteLevelOption = None,
    bands: link_options.BandsOption = None,
    score_threshold: options.ScoreThresholdOption = None,
    json: options.JsonPath = None,
    backend: options.BackendOption = "auto",
    precision: options.PrecisionOption = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Send an image through the encoder, a channel and the decoder."""
    from edgejscc.bundle import Bundle
    from edgejscc.cli import link_reports
    from edgejscc.imaging.roi import open_roi
    from edgejscc.link.channels import parse_channel
    from edgejscc.runtime.pair import open_pair
    from edgejscc.runtime.sources import read_source
    from edgejscc.tables import write_json
    from edgejscc.tasks.detection.task import set_score_threshold
    from edgejscc.tasks.registry import create_task
    from edgejscc.workflows.outputs import check_outputs
    from edgejscc.workflows.transmit import transmit

    parsed_channel, opened_bundle = parse_channel(channel, symbol_rate), Bundle(bundle)
    manifest = opened_bundle.manifest
    check_outputs([output, json], [image, bundle, *filter(None, [roi])])
    if output:
        create_task(manifest).validate_suffix(output.suffix, has_source=True)
    source = read_source(image, manifest, white_level, link_options.parse_bands(bands))
    with open_roi(roi) as raster:
        roi_pixels = None if raster is None else raster[:, :]
    encoder, decoder = open_pair(opened_bundle, backend, precision, threads, device)
    set_score_threshold([decoder.task], score_threshold)
    report = transmit(
        encoder,
        decoder,
        source.pixels,
        snr_db=snr,
        cbr=cbr,
        seed=seed,
        channel=parsed_channel,
        link=link,
        white_level=source.white_level,
        metadata=source.metadata,
        output=output,
        assumed_snr_db=assumed_snr,
        roi=roi_pixels,
        target_psnr=target_psnr,
    ).report
    report["notes"] += source.notes
    if json:
        write_json(json, report)
    link_reports.print_report(report)

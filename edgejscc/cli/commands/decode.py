from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import link_options, options


def command(
    bundles: Annotated[
        list[Path],
        typer.Argument(metavar="BUNDLE...", help="Bundles or packs, selected by pair id."),
    ],
    recording: Annotated[
        Path,
        typer.Argument(
            metavar="RECORDING",
            help="A SigMF recording, a directory of them, raw samples such as capture.cu8, or - "
            "for a pipe.",
        ),
    ],
    destination: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .png or .tif, a .json or .geojson for task models, or a directory.",
        ),
    ],
    snr: Annotated[
        float | None, typer.Option(help="The channel's SNR in dB. [default: from the pilots]")
    ] = None,
    suffix: link_options.SuffixOption = None,
    source: Annotated[
        Path | None, typer.Option(help="The image to draw a task model's result on.")
    ] = None,
    profile: link_options.ProfilePath = None,
    sample_format: link_options.SampleFormatOption = None,
    symbol_rate: link_options.SymbolRateOption = None,
    sample_rate: link_options.SampleRateOption = None,
    search: Annotated[
        bool, typer.Option(help="With a version 1 profile: find each frame's start by its pilots.")
    ] = True,
    score_threshold: options.ScoreThresholdOption = None,
    json: options.JsonPath = None,
    force: options.Force = False,
    backend: options.BackendOption = "auto",
    precision: options.PrecisionOption = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Decode I/Q samples to images, or to a task model's results."""
    from edgejscc.cli import console
    from edgejscc.cli.link_reports import ConsoleBatch
    from edgejscc.runtime.execution import ExecutionOptions
    from edgejscc.workflows.decode import decode_batch
    from edgejscc.workflows.reception import DecodeSettings

    batch = ConsoleBatch(recording, destination, profile, force, json)
    settings = DecodeSettings(
        suffix=link_options.normalize_suffix(suffix),
        snr_db=snr,
        sample_format=sample_format,
        symbol_rate=symbol_rate,
        sample_rate=sample_rate,
        search=search,
        score_threshold=score_threshold,
    )
    execution = ExecutionOptions.parse(backend, precision, threads, device)
    with console.show_progress():
        decode_batch(bundles, execution, batch, settings, source)

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import link_options, options


def _make_list_option(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="LIST", help=help, show_default=False)


def _parse_list(text: str | None) -> list[str]:
    return [] if text is None else [word.strip().lower() for word in text.split(",")]


def command(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="BUNDLE...", help="One bundle, or several to compare.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="An image, or a data set.")],
    snr: Annotated[
        str | None, _make_list_option("The channel's SNRs in dB. [default for images: 1,4,7,10,13]")
    ] = None,
    cbr: Annotated[
        str | None,
        _make_list_option(
            "Rates. A bundle runs at those it supports. [default: 1/12,1/6, or the bundle's]"
        ),
    ] = None,
    assumed_snr: Annotated[
        str | None,
        _make_list_option("For each, add a sweep in which the transmitter assumes this SNR."),
    ] = None,
    blind_decoder: Annotated[
        bool, typer.Option("--blind-decoder", help="In those sweeps, the decoder assumes it too.")
    ] = False,
    draws: Annotated[
        int, typer.Option(min=1, help="Noise realizations for each image and point.")
    ] = 3,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the noise.")] = 0,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Use this many images, spread over the data.")
    ] = None,
    baseline: Annotated[
        str | None, _make_list_option("Digital links to compare with: hevc, jpeg.")
    ] = None,
    via: Annotated[
        Path | None,
        typer.Option(metavar="CODEC", help="Also run the task model on this codec's images."),
    ] = None,
    via_cbr: Annotated[
        str | None, _make_list_option("That codec's rates. [default: the nearest]")
    ] = None,
    channel: link_options.ChannelOption = "awgn",
    link: link_options.LinkOption = None,
    symbol_rate: link_options.SymbolRateOption = None,
    white_level: link_options.WhiteLevelOption = None,
    bands: link_options.BandsOption = None,
    json: options.JsonPath = None,
    csv: options.CsvPath = None,
    latex: options.LatexPath = None,
    plot: Annotated[Path | None, typer.Option(help="Plot the curves as PNG, SVG or PDF.")] = None,
    plot_metric: Annotated[
        str | None, typer.Option(help="Such as ssim or ms_ssim_db. [default: the table's first]")
    ] = None,
    plot_axis: Annotated[str, typer.Option(help="Plot against snr or cbr.")] = "snr",
    comparison: Annotated[
        Path | None, typer.Option(help="Write one table of quality and costs, as .csv or .tex.")
    ] = None,
    per_image: Annotated[
        Path | None, typer.Option(help="Write each image's scores as CSV.")
    ] = None,
    image_directory: Annotated[
        Path | None,
        typer.Option("--save-images", help="Save the reconstructions in this new directory."),
    ] = None,
    lpips: Annotated[bool, typer.Option("--lpips", help="Also compute LPIPS.")] = False,
    free_side_information: Annotated[
        bool,
        typer.Option("--free-side-information", help="Exclude side information from the rate."),
    ] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write one report with curves, costs and images.")
    ] = None,
    backend: Annotated[
        str,
        _make_list_option(
            "Any of auto, onnxruntime, openvino, litert and tensorrt. [default: auto]"
        ),
    ] = "auto",
    precision: Annotated[
        str, _make_list_option("Any of auto, fp32, fp16, bf16 and int8. [default: auto]")
    ] = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Measure quality over a grid of SNRs and rates, and compare bundles and digital links."""
    from edgejscc.cli import console
    from edgejscc.evaluation.outputs import Outputs
    from edgejscc.link.channels import parse_channel
    from edgejscc.runtime.execution import ExecutionOptions
    from edgejscc.tables import Table
    from edgejscc.workflows.evaluate import Options, evaluate

    engines = [
        ExecutionOptions.parse(backend_name, precision_name, threads, device)
        for backend_name in _parse_list(backend)
        for precision_name in _parse_list(precision)
    ]
    evaluation_options = Options(
        snrs_db=[] if snr is None else options.parse_numbers(snr),
        cbrs=_parse_list(cbr),
        assumed_snrs_db=[] if assumed_snr is None else options.parse_numbers(assumed_snr),
        blind_decoder=blind_decoder,
        draws=draws,
        seed=seed,
        channel=parse_channel(channel, symbol_rate),
        link=link,
        engines=engines,
        baselines=_parse_list(baseline),
        via=via,
        via_cbrs=_parse_list(via_cbr),
        limit=limit,
        white_level=white_level,
        bands=link_options.parse_bands(bands),
        outputs=Outputs(
            json,
            csv,
            latex,
            plot,
            html,
            plot_metric,
            plot_axis,
            comparison,
            per_image,
            image_directory,
        ),
        lpips=lpips,
        free_side_information=free_side_information,
    )
    with console.show_progress():
        evaluation = evaluate(bundles, data, evaluation_options)
    executions = (
        (row["system"], f"encoder {row['encoder']}, decoder {row['decoder']}")
        for row in evaluation.systems.rows
    )
    console.print_fields([*evaluation.description, *executions])
    comparisons = [evaluation.comparison] if len(evaluation.systems.rows) > 1 else []
    for table in (evaluation.make_brief_table(), *comparisons, *evaluation.extras):
        if isinstance(table, Table):
            print()
            console.print_table(table)

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import parse_numbers, parse_size
from edgejscc.errors import InputError


def _parse_constant_input(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    if not name or "," in value:
        raise InputError(f"Invalid --hold '{text}'. Expected NAME=VALUE.")
    return name, parse_numbers(value)[0]


def command(
    encoder: Annotated[Path, typer.Argument(help="The encoder's ONNX file.")],
    decoder: Annotated[Path, typer.Argument(help="The decoder's ONNX file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle to write.")],
    snr: Annotated[str, typer.Option(help="The trained SNR in dB, or its range as 0,20.")],
    stride: Annotated[int | None, typer.Option(help="The model's downsampling factor.")] = None,
    tile: Annotated[
        str | None, typer.Option(metavar="HxW", help="A fixed size. [default: the graph's, if any]")
    ] = None,
    power: Annotated[float, typer.Option(help="The model's power per complex symbol.")] = 1.0,
    normalised_by: Annotated[
        str, typer.Option(help="model if the encoder normalizes the power, else adapter.")
    ] = "model",
    iq: Annotated[
        str, typer.Option(help="neighbours (interleaved I and Q) or halves (all I, then all Q).")
    ] = "neighbours",
    pixel_range: Annotated[str, typer.Option(help="The model's black,white values.")] = "0,1",
    bands: Annotated[int, typer.Option(help="The number of image channels.")] = 3,
    hold: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A constant for an input.")
    ] = None,
    calib: Annotated[Path | None, typer.Option(help="Images for the accuracy gate.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a different bundle.")] = False,
) -> None:
    """Build a bundle from an ONNX encoder and decoder, without PyTorch."""
    from edgejscc.cli import console
    from edgejscc.workflows.import_onnx import import_pair
    from edgejscc.workflows.inspect import make_variant_table

    snrs = parse_numbers(snr)
    with console.show_progress():
        imported = import_pair(
            encoder,
            decoder,
            output,
            held=dict(map(_parse_constant_input, hold or ())),
            calib=calib,
            replace=force,
            snr_db=(min(snrs), max(snrs)),
            stride=stride,
            tile=parse_size(tile) if tile else None,
            power=power,
            normalised_by=normalised_by,
            iq=iq,
            pixel_range=tuple(parse_numbers(pixel_range)),
            bands=bands,
        )
    manifest = imported.bundle.manifest
    console.print_lines([f"Wrote {output}: {manifest.label}, pair {manifest.pair_id}"])
    console.print_table(make_variant_table(manifest))
    console.print_lines(imported.notes)

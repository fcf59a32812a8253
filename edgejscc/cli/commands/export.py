"""The `export` command."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import parse_size
from edgejscc.errors import InputError

logger = logging.getLogger(__name__)


def command(
    model: Annotated[str, typer.Option(help="A model's name, or an adapter as FILE.py:FUNCTION.")],
    cbr: Annotated[str | None, typer.Option(help="The default CBR. [default: 1/6]")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A weights file, or FILE:KEY for one of its state dicts.")
    ] = None,
    format: Annotated[str, typer.Option(help="onnx, tflite or tensorrt.")] = "onnx",
    precision: Annotated[str, typer.Option(help="fp32, fp16 or int8.")] = "fp32",
    calib: Annotated[
        Path | None, typer.Option(help="Images for calibration and the accuracy gate.")
    ] = None,
    max_drop: Annotated[
        float | None,
        typer.Option(help="Mean drop allowed. [default: 0.1 dB; classifiers 0.3, detectors 1]"),
    ] = None,
    tile: Annotated[
        str | None, typer.Option(metavar="HxW", help="The fixed size for tflite.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="[default: bundles/NAME]")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Export an untrained model, labeled as such.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an existing bundle instead of extending it.")
    ] = False,
) -> None:
    """Write a model's encoder and decoder as a validated bundle."""
    from edgejscc.cli import console

    tile_size = parse_size(tile) if tile else None
    if random_weights and checkpoint:
        raise InputError("Pass --random-weights or --checkpoint, not both.")
    with console.show_progress():
        logger.info("Loading the model")
        from edgejscc import models
        from edgejscc.models.adapters import is_adapter, load_adapter
        from edgejscc.models.base import Codec
        from edgejscc.workflows.export import ExportOptions, export
        from edgejscc.workflows.inspect import make_variant_table

        options = ExportOptions(format, precision, cbr, calib, max_drop, tile_size, force)
        codec: Codec
        if is_adapter(model):
            codec = load_adapter(model, checkpoint, random_weights)
            console.print_lines(codec.notes)
        else:
            codec = models.build(model).eval() if random_weights else models.load(model, checkpoint)
        result = export(codec, output, options)
    manifest = result.bundle.manifest
    console.print_lines([f"Wrote {result.bundle.path}: {manifest.label}, pair {manifest.pair_id}"])
    console.print_table(make_variant_table(manifest))
    console.print_lines(result.notes)
    print()
    console.print_fields(result.summarize())

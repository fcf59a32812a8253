from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import BundlePath


def command(
    bundle: BundlePath,
    side: Annotated[str, typer.Option(help="onboard (the encoder) or ground (the decoder).")],
    format: Annotated[str, typer.Option(help="onnx, tflite or tensorrt.")] = "onnx",
    precision: Annotated[str, typer.Option(help="fp32, fp16 or int8.")] = "fp32",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="[default: MODEL-PAIR.SIDE.pack]")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite an unrelated file.")] = False,
) -> None:
    """Write a bundle's encoder or decoder as one file, which commands accept as a bundle."""
    from edgejscc.bundle.pack import COMPONENT_BY_SIDE, pack_component
    from edgejscc.cli import console

    packed = pack_component(bundle, side, output, format, precision, force)
    manifest, size = packed.manifest, packed.path.stat().st_size
    contents = f"{manifest.variants[0].name} {COMPONENT_BY_SIDE[side]} of {manifest.label}"
    console.print_lines(
        [f"Wrote {packed.path} ({size / 1e6:.2f} MB): the {contents}, pair {manifest.pair_id}"]
    )

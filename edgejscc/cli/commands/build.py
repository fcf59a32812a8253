from __future__ import annotations

from typing import Annotated

import typer

from edgejscc.cli.options import BundlePath, parse_size


def command(
    bundle: BundlePath,
    precision: Annotated[str, typer.Option(help="fp32, fp16, int8, or auto for all.")] = "auto",
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="The size to tune for. [default: 512x768]")
    ] = None,
    largest: Annotated[
        str | None,
        typer.Option(metavar="HxW", help="The largest tile; sets GPU memory. [default: 2048x2048]"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace cached engines.")] = False,
) -> None:
    """Build, self-test and time a bundle's TensorRT engines on this machine's GPU."""
    from edgejscc.cli import console
    from edgejscc.runtime.engines import build_engines

    opt_size, max_size = (parse_size(text) if text else None for text in (size, largest))
    with console.show_progress():
        results = build_engines(bundle, precision, size=opt_size, largest=max_size, force=force)
    console.print_lines(map(str, results))

"""The `verify` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import BundlePath, parse_size


def command(
    bundle: BundlePath,
    images: Annotated[
        Path | None, typer.Option(help="Images to score on. [default: sample photographs]")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="[default: verification.json]")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="The size to time. [default: 512x768]")
    ] = None,
    seconds: Annotated[float, typer.Option(help="The duration of each timing.")] = 1,
    model: Annotated[
        str | None, typer.Option(help="The bundle's adapter, for the PyTorch baselines.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="The bundle's weights, for the PyTorch baselines.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace verification.json.")] = False,
) -> None:
    """Build, test, score and time every GPU path beside baselines, and write one result file.

    The exit code is 1 if one of the bundle's paths fails, or if none can run.
    """
    from edgejscc.cli import console
    from edgejscc.imaging.io import find_images
    from edgejscc.output_guard import OutputGuard
    from edgejscc.workflows.verify import verify_gpu

    image_size = parse_size(size) if size else None
    image_paths = find_images(images) if images else []
    path = output or Path("verification.json")
    OutputGuard([bundle, checkpoint, *image_paths], [output], force).check_target(path)
    with console.show_progress():
        report = verify_gpu(bundle, path, image_paths, image_size, seconds, model, checkpoint)
    console.print_table(report.build_table())
    console.print_lines([f"Verification {'passed' if report.passed else 'FAILED'}. Wrote {path}."])
    if not report.passed:
        raise typer.Exit(1)

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import BackendOption, DeviceOption, JsonPath, PrecisionOption, parse_size


def command(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle directory.")],
    images: Annotated[Path, typer.Argument(metavar="IMAGES", help="An image or a directory.")],
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
    device: DeviceOption = "auto",
    crop: Annotated[
        str, typer.Option(metavar="HxW", help="The size of each image's crop.")
    ] = "256x256",
    max_drop: Annotated[
        float | None, typer.Option(help="Mean loss allowed. [default: the gate's]")
    ] = None,
    json: JsonPath = None,
) -> None:
    """Run the accuracy gate on this machine's backends, with your images.

    The bundle is not modified. The exit code is 1 if a backend fails.
    """
    from edgejscc.cli import console
    from edgejscc.imaging.io import find_images
    from edgejscc.output_guard import OutputGuard
    from edgejscc.runtime.execution import ExecutionOptions
    from edgejscc.tables import write_json
    from edgejscc.workflows.validate import validate_bundle

    options = ExecutionOptions.parse(backend, precision, device=device)
    crop_size = parse_size(crop)
    image_paths = find_images(images)
    OutputGuard([bundle, *image_paths], [json])
    with console.show_progress():
        report = validate_bundle(bundle, image_paths, options, crop_size, max_drop)
    table = report.build_table()
    console.print_table(table)
    if json:
        write_json(json, {**table.to_json(), "unit": report.unit, "passed": report.passed})
    if not report.passed:
        raise typer.Exit(1)

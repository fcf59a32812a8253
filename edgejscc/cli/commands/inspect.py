from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import JsonPath, parse_size


def command(
    bundle: Annotated[
        Path, typer.Argument(metavar="BUNDLE", help="A bundle directory, a pack, or a recording.")
    ],
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="Image size for the costs. [default: 512x768]")
    ] = None,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Also show each region's drop in INT8.")
    ] = False,
    json: JsonPath = None,
) -> None:
    """Verify a bundle's files, and show its ranges, costs and variants.

    For NAME.sigmf-meta, show the frame and the pair id that decodes it.
    """
    from edgejscc.bundle import Bundle
    from edgejscc.bundle.coverage import compute_mac_fractions
    from edgejscc.cli import console
    from edgejscc.output_guard import get_archive_suffix
    from edgejscc.records import to_json
    from edgejscc.tables import write_json
    from edgejscc.workflows import inspect
    from edgejscc.workflows.outputs import check_outputs

    if bundle.suffix.lower().startswith(".sigmf-") or get_archive_suffix(bundle):
        from edgejscc.link.recording import list_input_files, read_profile  # this imports NumPy

        check_outputs([json], list_input_files(bundle))
        profile = read_profile(bundle)
        console.print_fields(inspect.summarize_recording(profile))
        if json:
            write_json(json, to_json(profile))
        return
    check_outputs([json], [bundle])
    opened = Bundle(bundle)
    opened.verify()
    manifest = opened.manifest
    costs = inspect.make_cost_table(manifest, parse_size(size) if size else None)
    console.print_fields(inspect.summarize_manifest(manifest))
    tables = [costs, inspect.make_variant_table(manifest)]
    if sensitivity:
        tables.append(inspect.make_sensitivity_table(manifest))
    for table in tables:
        print()
        console.print_table(table)
    if json:
        fractions = {v.name: compute_mac_fractions(manifest, v) for v in manifest.variants}
        extras = {"cost_table": costs.to_json(), "mac_fractions": to_json(fractions)}
        write_json(json, {**to_json(manifest), **extras})

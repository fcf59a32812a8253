from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import options
from edgejscc.errors import InputError


def command(
    bundles: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[BUNDLE]...", help="[default: those in bundles/, or starjscc-edge]"
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, jetson or rpi; or several, with commas.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="USER@BOARD", help="Measure on this host, through ssh.")
    ] = None,
    remote_program: Annotated[str, typer.Option(help="edgejscc's path on the host.")] = "edgejscc",
    ssh_config: Annotated[Path | None, typer.Option(help="A file for ssh's -F.")] = None,
    merge: Annotated[
        list[Path] | None, typer.Option(help="Add the rows of an earlier --json. Repeatable.")
    ] = None,
    size: Annotated[str, typer.Option(metavar="HxW", help="The image size.")] = "512x768",
    seconds: Annotated[float, typer.Option(help="How long to time each configuration.")] = 2,
    runs: Annotated[int | None, typer.Option(help="Time this many runs instead.")] = None,
    backend: options.BackendOption = "auto",
    precision: options.PrecisionOption = "auto",
    threads: options.ThreadsOption = None,
    json: options.JsonPath = None,
    csv: options.CsvPath = None,
    latex: options.LatexPath = None,
) -> None:
    """Measure each component's cost, latency and memory, or estimate them for a board."""
    from edgejscc.bench.remote import RemoteHost
    from edgejscc.bench.report import BenchReport
    from edgejscc.cli import console
    from edgejscc.files import write_atomically
    from edgejscc.tables import write_json
    from edgejscc.workflows.bench import DEFAULT_DIRECTORY, BenchOptions, bench
    from edgejscc.workflows.outputs import check_outputs

    if ssh_config and not ssh_config.is_file():
        raise InputError(f"--ssh-config: {ssh_config} is not a file.")
    inputs = [*(bundles or DEFAULT_DIRECTORY.glob("*.pack")), *(merge or ()), ssh_config]
    check_outputs([json, csv, latex], inputs)
    reports = [BenchReport.read(path) for path in merge or ()]
    is_merge_only = merge and not (bundles or device or host)
    devices = [] if is_merge_only else (device or "cpu").split(",")
    device_options = [
        BenchOptions(
            name.strip(), backend, precision, threads, options.parse_size(size), runs, seconds
        )
        for name in devices
    ]
    remote_host = None if host is None else RemoteHost(host, remote_program, ssh_config)
    with console.show_progress():
        reports += [bench(bundles or (), settings, remote_host) for settings in device_options]
    report = BenchReport.merge(reports)
    costs, speed = report.make_tables()
    console.print_table(costs)
    print()
    console.print_table(speed)
    if json:
        write_json(json, report.to_json())
    if csv:
        write_atomically(csv, report.to_csv())
    if latex:
        write_atomically(latex, report.to_latex())

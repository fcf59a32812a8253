from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli.options import JsonPath
from edgejscc.errors import EdgeJsccError


def command(
    bundle: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="Self-test it on every backend.")
    ] = None,
    json: JsonPath = None,
) -> None:
    """Check the installed packages and backends. Include the output in bug reports."""
    from edgejscc.cli import console
    from edgejscc.records import to_json
    from edgejscc.tables import write_json
    from edgejscc.workflows.doctor import diagnose_installation
    from edgejscc.workflows.outputs import check_outputs

    check_outputs([json], [bundle] if bundle else [])
    with console.show_progress():
        report = diagnose_installation(bundle)
    packages = ", ".join(f"{name} {version}" for name, version in report.packages.items())
    system = [(key.replace("_", " "), text) for key, text in report.system.items()]
    console.print_fields([*system, ("packages", packages)])
    print()
    for finding in report.findings:
        console.print_lines([f"{finding.status:<7}  {finding.subject}: {finding.text}"])
        if finding.remedy:
            console.print_lines([f"{'':<7}  {finding.remedy}"])
    if json:
        write_json(json, to_json(report))
    if report.problem_count:
        raise EdgeJsccError(f"Problems found: {report.problem_count}. See the hints above.")

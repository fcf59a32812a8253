"""The format of the files in `bench/results`, from which `render_tables.py` updates the docs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from edgejscc.tables import Column, Table, write_json

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def write_result(path: Path, table: Table, **details: Any) -> None:
    """Write `table` with its columns. `details` are further JSON keys, such as whole curves.

    Put the conditions of the measurement, such as the CPU, in `table.notes`.
    """
    columns = [column._asdict() for column in table.columns]
    write_json(path, table.to_json() | {"columns": columns} | details)


def read_result(path: Path) -> Table:
    """Return the table in a file that `write_result` wrote."""
    record = json.loads(path.read_text("utf-8"))
    columns = [Column(**column) for column in record["columns"]]
    return Table(record["title"], columns, record["rows"], record["notes"])


def format_markdown(table: Table) -> str:
    """Return `table` in Markdown, without its title and with its notes as one paragraph."""
    titles = [column.title for column in table.columns]
    header, *rows = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        for cells in (titles, *table.format_rows())
    )
    text = "\n".join([header, "|---" * len(titles) + "|", *rows])
    return f"{text}\n\n{' '.join(table.notes)}" if table.notes else text

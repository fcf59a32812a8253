"""Update the tables in README.md and docs/ from the files in `bench/results`.

    python bench/render_tables.py [--check]

The text between these two lines is replaced with the table in `bench/results/NAME.json`:

    <!-- table: NAME -->
    <!-- end table -->

A JSON object after NAME selects a part. "columns" lists column keys, and "where" maps a key to the
values that a row may have: {"columns": ["model", "psnr_db"], "where": {"data": ["Kodak"]}}.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from result_files import RESULTS_DIRECTORY, format_markdown, read_result

from edgejscc.files import write_atomically
from edgejscc.tables import Table

ROOT = Path(__file__).parents[1]
NO_RESULT = "Not measured yet."
_BLOCK = re.compile(
    r"(?P<start><!-- table: (?P<name>[\w-]+)(?P<selection> \{[^\n]*\})? -->)\n"
    r"(?:(?!<!-- table:).)*?(?P<end><!-- end table -->)",
    re.DOTALL,
)


def select_cells(
    table: Table, columns: Sequence[str] = (), where: Mapping[str, Sequence[Any]] | None = None
) -> Table:
    """Return the `columns` (by default all) of the rows whose values are listed in `where`."""
    conditions = (where or {}).items()
    rows = [row for row in table.rows if all(row[key] in values for key, values in conditions)]
    if not rows:
        raise ValueError(f"No row of '{table.title}' matches {where}.")
    columns_by_key = {column.key: column for column in table.columns}
    selected_columns = [columns_by_key[key] for key in columns or columns_by_key]
    return dataclasses.replace(table, columns=selected_columns, rows=rows)


def render_tables(page: str, results_directory: Path = RESULTS_DIRECTORY) -> str:
    """Return the Markdown text `page` with the content of each table block replaced."""

    def render_block(block: re.Match[str]) -> str:
        path, text = results_directory / f"{block['name']}.json", NO_RESULT
        if path.exists():
            selection = json.loads(block["selection"] or "{}")
            text = format_markdown(select_cells(read_result(path), **selection))
        return f"{block['start']}\n\n{text}\n\n{block['end']}"

    rendered, block_count = _BLOCK.subn(render_block, page)
    if block_count != page.count("<!-- table:"):
        raise ValueError("A '<!-- table: NAME -->' line is malformed, or has no end comment.")
    return rendered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 if outdated")
    arguments = parser.parse_args()
    outdated_count = 0
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        page = path.read_text("utf-8")
        if (rendered := render_tables(page)) == page:
            continue
        outdated_count += 1
        if not arguments.check:
            write_atomically(path, rendered)
        print("Outdated:" if arguments.check else "Updated:", path.relative_to(ROOT))
    sys.exit(1 if arguments.check and outdated_count else 0)


if __name__ == "__main__":
    main()

"""A table of results, and its JSON, CSV and LaTeX forms. Text is escaped in each."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from edgejscc.files import write_atomically

Cell = str | int | float | None
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


class Column(NamedTuple):
    """`key` names the value in rows, JSON and CSV. `format` is its format spec for display."""

    key: str
    title: str
    format: str = ""

    def format_cell(self, value: Cell) -> str:
        """Return `value` for display: a number in `format`, and "-" for None."""
        if value is None:
            return "-"
        return value if isinstance(value, str) else format(value, self.format)


@dataclass(frozen=True)
class Table:
    """Rows of values by column key. A row may omit keys, and have keys without a column."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[dict[str, Any]]
    notes: Sequence[str] = field(default_factory=tuple)

    def format_rows(self) -> list[list[str]]:
        """Return each row's cells for display, in column order."""
        return [
            [column.format_cell(row.get(column.key)) for column in self.columns]
            for row in self.rows
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the title, the unrounded rows and the notes."""
        return {"title": self.title, "rows": list(self.rows), "notes": list(self.notes)}

    def to_csv(self) -> str:
        """Return the column keys and the unrounded rows as CSV."""
        file = io.StringIO()
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(column.key for column in self.columns)
        writer.writerows(
            [_escape_formula(row.get(column.key)) for column in self.columns] for row in self.rows
        )
        return file.getvalue()

    def to_latex(self) -> str:
        """Return a `table` environment, which requires the booktabs package."""
        titles, *rows = (
            " & ".join(map(_escape_latex, cells)) + r" \\"
            for cells in ([column.title for column in self.columns], *self.format_rows())
        )
        alignment = "".join("r" if column.format else "l" for column in self.columns)
        caption = _escape_latex(" ".join([f"{self.title}.", *self.notes]))
        lines = [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", titles, r"\midrule", *rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _escape_formula(value: Cell) -> Cell:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    starts_formula = isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@")
    return f"'{value}" if starts_formula else value


def _escape_latex(text: str) -> str:
    text = " ".join(text.split())
    return re.sub(r"[\\~^<>|\[\]*&%$#_{}]", lambda m: _LATEX_ESCAPES.get(m[0], "\\" + m[0]), text)


def write_json(path: str | Path, content: object) -> None:
    """Write `content` atomically. Raises ValueError if it contains NaN or infinity."""
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False) + "\n")

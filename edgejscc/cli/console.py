"""Tables and progress: styled on a terminal, and plain when redirected."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from edgejscc.cli.messages import translate_parameters
from edgejscc.tables import Table

MIN_PROGRESS_INTERVAL_S = 2


def _escape_control_characters(text: str) -> str:
    """Neutralize terminal escape sequences, since names come from files and received frames."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_lines(lines: Iterable[str]) -> None:
    """Print each line, with parameter names displayed as options."""
    for line in lines:
        print(_escape_control_characters(translate_parameters(line)))


def print_fields(fields: Iterable[tuple[str, str]], notes: Iterable[str] = ()) -> None:
    """Print (name, value) pairs in two aligned columns, followed by `notes`."""
    pairs = [*fields, *(("note", note) for note in notes)]
    width = max(len(name) for name, _ in pairs)
    print_lines(f"{name:<{width}}  {value}" for name, value in pairs)


def print_table(table: Table) -> None:
    """Print the title, rows and notes of `table`. Redirected output is not wrapped."""
    import rich.box
    import rich.console
    import rich.table

    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        rich_table.add_column(
            column.title, justify="right" if column.format else "left", overflow="fold"
        )
    for row in table.format_rows():
        rich_table.add_row(*map(_escape_control_characters, row))
    width = None if sys.stdout.isatty() else 10_000
    print_lines([table.title])
    rich.console.Console(width=width, markup=False, emoji=False, highlight=False).print(rich_table)
    print_lines(table.notes)


class _ProgressHandler(logging.Handler):
    def __init__(self, display: Callable[[str], None]) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        self._display(record.getMessage())


@contextmanager
def show_progress(display: Callable[[str], None] | None = None) -> Iterator[None]:
    """Display the package's log records within the block.

    Args:
        display: Receives each message. The default is a status line on standard error.
    """
    logger = logging.getLogger("edgejscc")
    with nullcontext(display) if display else _open_status_line() as show:
        handler, previous_level = _ProgressHandler(show), logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(previous_level)


@contextmanager
def _open_status_line() -> Iterator[Callable[[str], None]]:
    if sys.stderr.isatty():
        import rich.console
        import rich.text

        with rich.console.Console(stderr=True).status("") as status:
            yield lambda text: status.update(rich.text.Text(_escape_control_characters(text)))
        return
    last_print_time = -float(MIN_PROGRESS_INTERVAL_S)

    def print_line(text: str) -> None:
        nonlocal last_print_time
        if time.monotonic() - last_print_time >= MIN_PROGRESS_INTERVAL_S:
            last_print_time = time.monotonic()
            print(_escape_control_characters(text), file=sys.stderr, flush=True)

    yield print_line

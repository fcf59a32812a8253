"""Exceptions and warnings.

A message gives the cause, the offending values and the remedy. It names parameters in backticks,
as `max_drop` or `format=onnx`; the command line displays those as its options (`cli/messages.py`).

A note is a sentence in a result's `notes`, which is also a JSON key. Public functions pass the
notes that report a degraded result to `emit_warnings`. Progress is logged at level INFO, to
`logging.getLogger(__name__)`.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class EdgeJsccError(Exception):
    """The base exception, raised for a failed operation such as a parity check."""

    exit_code = 1


class InputError(EdgeJsccError, ValueError):
    """An invalid argument or input file."""

    exit_code = 2


class OutputExistsError(InputError):
    """A derived output path holds different content, which `--force` would replace."""


class EdgeJsccWarning(UserWarning):
    """A usable but degraded result, such as lost tiles, a clamped SNR or a backend fallback."""


def emit_warnings(notes: Iterable[str], stacklevel: int = 2) -> None:
    """Issue each note as an `EdgeJsccWarning`.

    Args:
        notes: Complete sentences, which the caller also stores in its result.
        stacklevel: As for `warnings.warn`, counted from the function that calls this one.
    """
    for note in notes:
        warnings.warn(note, EdgeJsccWarning, stacklevel=stacklevel + 1)


def format_install_hint(module: str, extra: str) -> str:
    """Return the message for a missing `module`, which the package's `extra` installs."""
    if module == "tensorrt":
        return (
            "TensorRT is not installed. It comes with JetPack, where the environment needs "
            "--system-site-packages, or from NVIDIA: see docs/boards.md."
        )
    return f"'{module}' is not installed. In the edgejscc checkout, run: pip install \".[{extra}]\""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(format_install_hint(error.name or module, extra)) from error


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__

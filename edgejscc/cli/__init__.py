"""The `edgejscc` command. Each module in `commands` is one subcommand."""

from __future__ import annotations

import gc
import importlib
import io
import sys
import threading
import warnings
from collections.abc import Iterable
from typing import Annotated, NoReturn

import typer

import edgejscc
from edgejscc.cli.messages import translate_parameters
from edgejscc.cli.signals import interrupt_on_termination
from edgejscc.errors import EdgeJsccError, EdgeJsccWarning

_START_UP_SECONDS = 2.0
# The module in `commands` of each subcommand.
COMMANDS = {
    "bench": "bench",
    "build": "build",
    "channel": "channel",
    "decode": "decode",
    "doctor": "doctor",
    "encode": "encode",
    "eval": "eval",
    "export": "export",
    "import": "import_onnx",
    "inspect": "inspect",
    "pack": "pack",
    "receive": "receive",
    "send": "send",
    "train": "train",
    "transmit": "transmit",
    "validate": "validate",
    "verify": "verify",
}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"edgejscc {edgejscc.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Deep joint source-channel coding, from PyTorch to a deployed encoder and decoder."""


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Return the application with the subcommands `names`."""
    # Plain help, since importing rich would double the time to show it.
    app = typer.Typer(
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = importlib.import_module(f"edgejscc.cli.commands.{COMMANDS[name]}").command
        # Without `short_help`, the list of commands truncates each summary.
        summary = (command.__doc__ or "").partition("\n")[0]
        app.command(name, short_help=summary)(command)
    return app


def _defer_garbage_collection() -> None:
    """Skip the collections during start-up, which traverse mostly modules and classes."""
    gc.disable()
    timer = threading.Timer(_START_UP_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()


def main(arguments: list[str] | None = None) -> None:
    """Run the command line with `arguments`, by default `sys.argv[1:]`, and exit the process."""
    if arguments is None:
        arguments = sys.argv[1:]
        _defer_garbage_collection()
    # The commands print each warning among the notes of their reports.
    warnings.simplefilter("ignore", EdgeJsccWarning)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a board's locale may have no ± or accents
        sys.stdout.reconfigure(errors="backslashreplace")
    # Typer inspects every registered subcommand, which is a large part of the start-up time.
    invoked_names = COMMANDS.keys() & arguments[:1]
    try:
        with interrupt_on_termination():
            build_app(invoked_names or COMMANDS)(arguments, prog_name="edgejscc")
    except EdgeJsccError as error:
        _exit_with_error(str(error), error.exit_code)
    except MemoryError:
        _exit_with_error("Out of memory. Use a smaller image, tile or batch.", 1)
    except OSError as error:
        _exit_with_error(
            f"{error.filename}: {error.strerror}." if error.filename else f"{error}.", 1
        )


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    print(f"Error: {translate_parameters(message)}", file=sys.stderr)
    sys.exit(exit_code)

"""Display the parameter names in the library's messages as command-line options."""

from __future__ import annotations

import functools
import re

# Parameters whose option is not their own name with dashes.
_RENAMED_PARAMETERS = {
    "assumed_snr_db": "--assumed-snr",
    "baselines": "--baseline",
    "config": "--set",
    "crop_size": "--crop",
    "held": "--hold",
    "learning_rate": "--lr",
    "min_snr_db": "--min-snr",
    "output": "-o",
    "replace": "--force",
    "snr_db": "--snr",
    "via_cbrs": "--via-cbr",
}
_PARAMETER = re.compile(r"`(?P<name>[a-z_]+)(?:=(?P<value>[^`]+))?`")


def translate_parameters(message: str) -> str:
    """Replace each backticked parameter in `message` with its option.

    For example, `max_drop` becomes --max-drop, `format=onnx` becomes --format onnx, and
    `link=False` becomes --no-link. Backticked text that names no option is unchanged.
    """
    return _PARAMETER.sub(_format_option, message)


def _format_option(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"]
    prefix = "--no-" if value == "False" else "--"
    option = _RENAMED_PARAMETERS.get(name, prefix + name.replace("_", "-"))
    if option not in _list_options():
        return match[0]
    return option if value in (None, "True", "False") else f"{option} {value}"


@functools.cache
def _list_options() -> frozenset[str]:
    from typer.main import get_group

    from edgejscc.cli import build_app

    commands = get_group(build_app()).commands.values()
    parameters = [parameter for command in commands for parameter in command.params]
    return frozenset(name for p in parameters for name in (*p.opts, *p.secondary_opts))

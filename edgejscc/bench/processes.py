"""Runs one of this package's modules in a subprocess."""

from __future__ import annotations

import os
import sys

# `python -m` would put the current directory first, where a file could shadow a library.
_BOOTSTRAP_CODE = (
    "import os, sys; sys.path[:] = sys.argv.pop(1).split(os.pathsep); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def build_module_command(module: str, *arguments: str) -> list[str]:
    """Return the command line that runs `module` with this process's `sys.path`."""
    return [sys.executable, "-c", _BOOTSTRAP_CODE, os.pathsep.join(sys.path), module, *arguments]

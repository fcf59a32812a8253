"""Import model code that was written for TorchScript or for CUDA extensions."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from edgejscc.models.adapters.scan import make_scan_extensions


class _EagerScriptModule(nn.Module):
    """Replaces `torch.jit.ScriptModule` as a base class."""


def _skip_compilation(target: Any, *_: Any, **__: Any) -> Any:
    return target


@contextmanager
def _override_entries(namespace: dict[str, Any], entries: Mapping[str, Any]) -> Iterator[None]:
    originals = {name: namespace[name] for name in entries if name in namespace}
    namespace.update(entries)
    try:
        yield
    finally:
        for name in entries:
            namespace.pop(name, None)
        namespace.update(originals)


@contextmanager
def use_eager_replacements() -> Iterator[None]:
    """Within this context, TorchScript compiles nothing and the selective scan needs no CUDA.

    `load_adapter` uses it. For `adapt`, import and construct the model within it.
    """
    torchscript: dict[str, Any] = {"ScriptModule": _EagerScriptModule}
    torchscript |= dict.fromkeys(("script", "script_method", "trace"), _skip_compilation)
    with (
        _override_entries(vars(torch.jit), torchscript),
        _override_entries(sys.modules, make_scan_extensions()),
    ):
        yield

"""Deep joint source-channel coding, from a PyTorch model to a deployed encoder and decoder."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from edgejscc.errors import EdgeJsccError, EdgeJsccWarning, InputError

if TYPE_CHECKING:
    from edgejscc.link.frame import Frame, FrameLostError, Header
    from edgejscc.runtime.decoder import Decoder
    from edgejscc.runtime.encoder import Encoder
    from edgejscc.tasks.result import DecodeResult

__version__ = "0.5.0"
__all__ = [
    "DecodeResult",
    "Decoder",
    "EdgeJsccError",
    "EdgeJsccWarning",
    "Encoder",
    "Frame",
    "FrameLostError",
    "Header",
    "InputError",
]

# Imported on first use, so that `edgejscc --help` does not wait for NumPy.
_LAZY_EXPORT_MODULES = {
    "DecodeResult": "tasks.result",
    "Decoder": "runtime.decoder",
    "Encoder": "runtime.encoder",
    "Frame": "link.frame",
    "FrameLostError": "link.frame",
    "Header": "link.frame",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return importlib.import_module("edgejscc.models")
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'edgejscc' has no attribute '{name}'")
    return getattr(importlib.import_module(f"edgejscc.{_LAZY_EXPORT_MODULES[name]}"), name)

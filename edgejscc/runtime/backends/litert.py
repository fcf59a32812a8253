"""LiteRT on the CPU, through XNNPACK. `tflite-runtime` is used if it alone is installed."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import GraphFormat
from edgejscc.errors import InputError, import_optional
from edgejscc.imaging.pixels import from_planar
from edgejscc.runtime.backends.base import Arrays, InferenceSession, count_usable_cores

_STDERR = 2
_stderr_lock = threading.Lock()


def import_backend_module() -> ModuleType:
    """Import the `interpreter` module of LiteRT, or else of `tflite-runtime`."""
    has_only_tflite = find_spec("tflite_runtime") and not find_spec("ai_edge_litert")
    package = "tflite_runtime" if has_only_tflite else "ai_edge_litert"
    return import_optional(f"{package}.interpreter", LiteRtSession.extra)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard XNNPACK's start-up message, which no setting disables. Errors still raise."""
    with _stderr_lock, Path(os.devnull).open("wb") as sink:
        original = os.dup(_STDERR)
        os.dup2(sink.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)


class LiteRtSession(InferenceSession):
    """Runs a fixed-shape TFLite graph, whose NHWC float32 `image` it converts for the caller."""

    graph_format = GraphFormat.TFLITE
    extra = "tflite"
    packages = ("ai_edge_litert", "tflite_runtime")
    supports_packed_pixels = True
    import_backend_module = staticmethod(import_backend_module)

    def _load(self, graph: bytes) -> None:
        self._interpreter = interpreter = import_backend_module().Interpreter(
            model_content=graph, num_threads=self.threads or count_usable_cores()
        )
        with _suppress_stderr():
            interpreter.allocate_tensors()
        self._inputs = {tensor["name"]: tensor for tensor in interpreter.get_input_details()}
        self._outputs = {tensor["name"]: tensor for tensor in interpreter.get_output_details()}
        self.packed_pixels &= "image" in (*self._inputs, *self._outputs)

    def run(self, inputs: Arrays) -> Arrays:
        for name in self._inputs:
            self._write_input(name, inputs[name])
        self._interpreter.invoke()
        return {name: self._read_output(name) for name in self._outputs}

    def _write_input(self, name: str, array: NDArray[Any]) -> None:
        index, shape = self._inputs[name]["index"], tuple(self._inputs[name]["shape"].tolist())
        if name == "image" and not self.packed_pixels:
            array = array.transpose(0, 2, 3, 1)
        if array.shape != shape:
            raise InputError(
                f"This TFLite graph takes '{name}' only in the shape {shape}, not {array.shape}. "
                "Export it with another `tile`."
            )
        if name == "image" and self.packed_pixels:
            np.multiply(array, np.float32(1 / 255), out=self._interpreter.tensor(index)())
        else:
            self._interpreter.set_tensor(index, array)

    def _read_output(self, name: str) -> NDArray[Any]:
        # A copy, since the interpreter cannot run while a view of its memory exists.
        array: NDArray[Any] = self._interpreter.get_tensor(self._outputs[name]["index"])
        if name != "image":
            return array
        if self.packed_pixels:
            return from_planar(array.reshape(1, 1, 1, -1)).reshape(array.shape)
        return array.transpose(0, 3, 1, 2)

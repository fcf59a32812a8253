"""ONNX Runtime, on the CPU or, through `onnxruntime-gpu`, on CUDA."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from edgejscc.enums import Device, GraphFormat, Precision
from edgejscc.errors import EdgeJsccError, import_optional
from edgejscc.runtime.backends.base import (
    SEVEN_BIT_WEIGHTS,
    Arrays,
    InferenceSession,
    count_usable_cores,
)
from edgejscc.runtime.backends.cpu import get_cpu_features
from edgejscc.runtime.backends.shape_cache import RunFunction, Shapes, ShapeSpecializationCache

_PROVIDERS = {Device.CPU: "CPUExecutionProvider", Device.CUDA: "CUDAExecutionProvider"}


def import_backend_module() -> ModuleType:
    """Import `onnxruntime` with its telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_optional("onnxruntime", OnnxRuntimeSession.extra)


def _has_cuda_provider() -> bool:
    """Look for the provider's file, so that automatic selection need not import the library."""
    spec = find_spec("onnxruntime")
    directory = Path(spec.origin).parent / "capi" if spec and spec.origin else None
    return directory is not None and any(directory.glob("*providers_cuda*"))


class OnnxRuntimeSession(InferenceSession):
    """Runs an ONNX graph. On the CPU, it specializes the graph for recurring shapes."""

    graph_format = GraphFormat.ONNX
    extra = "onnxruntime"
    packages = ("onnxruntime",)
    import_backend_module = staticmethod(import_backend_module)

    @classmethod
    def get_unavailable_reason(cls, precision: Precision, device: Device) -> str | None:
        if device == Device.CUDA and not _has_cuda_provider():
            return "this ONNX Runtime has no CUDA provider; replace it with the 'gpu' extra"
        return None

    def _load(self, graph: bytes) -> None:
        self._graph = graph
        self._can_saturate = "avx512_vnni" not in get_cpu_features()
        is_cpu = self.execution.device == Device.CPU
        # On the CPU, this session only supplies the metadata.
        session = self._create_session({}, optimize=not is_cpu)
        if SEVEN_BIT_WEIGHTS in session.get_modelmeta().custom_metadata_map:
            self._can_saturate = False
        self._input_dimensions = {tensor.name: tensor.shape for tensor in session.get_inputs()}
        self._shape_cache = ShapeSpecializationCache(list(self._input_dimensions), self._compile)
        self._run_on_gpu = None if is_cpu else _make_run_function(session)

    def run(self, inputs: Arrays) -> Arrays:
        return (self._run_on_gpu or self._shape_cache.run)(inputs)

    def prepare(self, inputs: Arrays) -> None:
        if self._run_on_gpu is None:
            self._shape_cache.prepare(inputs)

    def _compile(self, shapes: Shapes | None) -> RunFunction:
        # With static shapes, elementwise operators stay in the convolutions' blocked layout.
        sizes = {
            dimension: size
            for dimensions, shape in zip(
                self._input_dimensions.values(), shapes or (), strict=False
            )
            for dimension, size in zip(dimensions, shape, strict=True)
            if isinstance(dimension, str)
        }
        return _make_run_function(self._create_session(sizes))

    def _create_session(self, sizes: dict[str, int], optimize: bool = True) -> Any:
        """Create the library's session, with each symbolic dimension in `sizes` fixed."""
        ort, device = import_backend_module(), self.execution.device
        settings = ort.SessionOptions()
        settings.log_severity_level = 4
        settings.intra_op_num_threads = self.threads or count_usable_cores()
        if not optimize:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # A session keeps the memory pattern of every input shape that it has run.
        settings.enable_mem_pattern = bool(sizes)
        for name, size in sizes.items():
            settings.add_free_dimension_override_by_name(name, size)
        # Otherwise the encoder's idle threads spin on the cores that the decoder needs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        # Without VNNI, x86 saturates products of 8-bit weights. Select a slower, exact kernel.
        if self._can_saturate:
            settings.add_session_config_entry("session.x64quantprecision", "1")
        # CUDA defaults to TF32, which is less precise than the FP32 that reports name.
        provider_options = {"use_tf32": "0"} if device == Device.CUDA else {}
        # CUDA libraries from pip are found only after this call, which exists from version 1.21.
        if device == Device.CUDA and hasattr(ort, "preload_dlls"):
            ort.preload_dlls()
        session = ort.InferenceSession(
            self._graph, settings, [_PROVIDERS[device]], [provider_options], enable_fallback=0
        )
        if session.get_providers()[0] != _PROVIDERS[device]:
            raise EdgeJsccError("CUDA did not start; check the driver, CUDA and cuDNN")
        return session


def _make_run_function(session: Any) -> RunFunction:
    input_names = [tensor.name for tensor in session.get_inputs()]
    output_names = [tensor.name for tensor in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        outputs = session.run(output_names, {name: inputs[name] for name in input_names})
        return dict(zip(output_names, outputs, strict=True))

    return run

"""TensorRT on an NVIDIA GPU, or else TensorRT-RTX. It runs the engines of `edgejscc build`."""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from edgejscc.enums import Backend, Device, GraphFormat, Precision
from edgejscc.errors import EdgeJsccError, InputError, import_optional, summarize_error
from edgejscc.runtime.backends.base import Arrays, InferenceSession
from edgejscc.runtime.backends.cuda_buffers import Cuda, CudaPass, TensorSpec
from edgejscc.runtime.backends.disk_cache import CacheEntry

MIN_VERSION = (8, 6)
# NVIDIA's archives install the first name, and its wheels on PyPI the second.
RTX_PACKAGES = ("tensorrt_rtx", "tensorrt_rtx_bindings")
# CUDA names every Jetson Orin "Orin". This file names the module.
_BOARD_MODEL_PATH = Path("/proc/device-tree/model")
Shapes = Mapping[str, tuple[int, ...]]


def import_backend_module() -> ModuleType:
    """Import `tensorrt`, or TensorRT-RTX if only that is installed."""
    package = next(filter(find_spec, TensorRtSession.packages), "tensorrt")
    return import_optional(package, TensorRtSession.extra)


def is_rtx() -> bool:
    """Return whether `import_backend_module` returns TensorRT-RTX."""
    return import_backend_module().__name__ in RTX_PACKAGES


def describe_library() -> str:
    """Return the product and its version, such as "TensorRT 10.3.0"."""
    return f"{'TensorRT-RTX' if is_rtx() else 'TensorRT'} {import_backend_module().__version__}"


@functools.cache
def get_tensorrt_logger() -> Any:
    """Return the process's one `ILogger`, which is TensorRT's only report of a failure's cause."""
    trt: Any = import_backend_module()

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR) and len(self.errors) < 100:
                self.errors.append(message.strip())

        def take_first_error(self) -> str:
            """Return the first line of the first error, and clear the log."""
            message = self.errors[0].partition("\n")[0] if self.errors else "no reason given"
            self.errors.clear()
            return message

    logger = Logger()
    # TensorRT 8.6 implements InstanceNormalization, and so GroupNorm, as a plugin. The parser
    # registers it, so without this call only the process that built such an engine could load it.
    trt.init_libnvinfer_plugins(logger, "")
    return logger


def get_cache_entry(graph_sha256: str, suffix: str = ".engine") -> CacheEntry:
    """Return a graph's cache entry for this TensorRT version and GPU, in any power mode."""
    board = _BOARD_MODEL_PATH.read_bytes().hex() if _BOARD_MODEL_PATH.is_file() else ""
    return CacheEntry(suffix, graph_sha256, describe_library(), Cuda().describe_gpu_model(), board)


def get_engine_entry(graph: bytes) -> CacheEntry:
    """Return the cache entry for the engine of the serialized ONNX `graph`."""
    return get_cache_entry(hashlib.sha256(graph).hexdigest())


class _RtxKernelCache:
    """The kernels that TensorRT-RTX compiles for an engine at run time, for each input shape."""

    def __init__(self, engine: Any, serialized: bytes) -> None:
        self.runtime_config = engine.create_runtime_config()
        # The default compiles in the background, so a capture would record slow generic kernels.
        strategy = import_backend_module().DynamicShapesKernelSpecializationStrategy.EAGER
        self.runtime_config.dynamic_shapes_kernel_specialization_strategy = strategy
        self._entry = get_cache_entry(hashlib.sha256(serialized).hexdigest(), ".kernels")
        self._cache, self._content = self.runtime_config.create_runtime_cache(), self._entry.read()
        if self._content:
            self._cache.deserialize(self._content)  # it ignores kernels for another driver
        self.runtime_config.set_runtime_cache(self._cache)

    def save(self) -> None:
        """Write the cache if it has changed, unless its directory is read-only."""
        content = self._cache.serialize()
        if content is not None and bytes(content) != self._content:
            self._content = bytes(content)
            with suppress(InputError):
                self._entry.write(self._content)


class EngineRunner:
    """A serialized engine's execution context, and the buffers of the shapes that it last ran."""

    def __init__(self, serialized: bytes) -> None:
        self._trt, self._cuda, self._log = import_backend_module(), Cuda(), get_tensorrt_logger()
        self._log.errors.clear()
        # Each of these must outlive the next.
        self._runtime = self._trt.Runtime(self._log)
        self._engine = self._runtime.deserialize_cuda_engine(serialized)
        if self._engine is None:
            cause = self._log.take_first_error()
            raise EdgeJsccError(f"{cause}; rebuild the engine with 'edgejscc build'")
        self._kernels = _RtxKernelCache(self._engine, serialized) if is_rtx() else None
        arguments = [self._kernels.runtime_config] if self._kernels else []
        self._context = self._engine.create_execution_context(*arguments)
        if self._context is None:
            cause = self._log.take_first_error()
            raise EdgeJsccError(f"{cause}; try 'edgejscc build --largest 1024x1024'")
        names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        input_mode = self._trt.TensorIOMode.INPUT
        self._inputs = [name for name in names if self._engine.get_tensor_mode(name) == input_mode]
        self._outputs = [name for name in names if name not in self._inputs]
        self._shapes: Shapes | None = None
        self._buffers = ExitStack()

    @property
    def uses_cuda_graph(self) -> bool:
        """Whether the last run replayed a CUDA graph."""
        return self._shapes is not None and self._pass.uses_cuda_graph

    def run(self, inputs: Arrays) -> Arrays:
        """Run the engine, as `InferenceSession.run` does."""
        shapes = {name: inputs[name].shape for name in self._inputs}
        if shapes == self._shapes:
            return self._pass.run(inputs)
        self._resize(shapes)
        outputs = self._pass.run(inputs)
        if self._kernels:
            self._kernels.save()
        return outputs

    def close(self) -> None:
        """Free the buffers and the engine."""
        try:
            self._buffers.close()
        finally:
            self._context = self._kernels = self._engine = self._runtime = self._shapes = None

    def _resize(self, shapes: Shapes) -> None:
        # A captured CUDA graph is invalid once its context's input shapes change.
        self._shapes = None
        self._buffers.close()
        for name, shape in shapes.items():
            if not self._context.set_input_shape(name, shape):
                self._log.errors.clear()
                raise InputError(
                    f"The TensorRT engine was not built for {name} of shape {shape}. "
                    "Run 'edgejscc build' with a larger `largest`."
                )
        inputs, outputs = self._get_specs(self._inputs), self._get_specs(self._outputs)
        self._pass = CudaPass(self._cuda, inputs, outputs, self._enqueue)
        self._buffers.callback(self._pass.close)
        self._shapes = shapes

    def _get_specs(self, names: list[str]) -> dict[str, TensorSpec]:
        """Return the engine's shapes and dtypes, which may differ from the graph's dtypes."""
        specs = {}
        for name in names:
            shape = tuple(self._context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise EdgeJsccError(f"The size of {name} depends on the data. Use onnxruntime.")
            dtype = self._trt.nptype(self._engine.get_tensor_dtype(name))
            specs[name] = TensorSpec(shape, np.dtype(dtype))
        return specs

    def _enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        self._log.errors.clear()
        is_bound = all(self._context.set_tensor_address(*pair) for pair in addresses.items())
        if not (is_bound and self._context.execute_async_v3(stream)):
            raise EdgeJsccError(
                f"TensorRT failed to run the engine: {self._log.take_first_error()}"
            )


class TensorRtSession(InferenceSession):
    """Runs a cached engine. Its buffers are freed by `close` or by garbage collection."""

    graph_format = GraphFormat.TENSORRT
    extra = "tensorrt"
    packages = ("tensorrt", *RTX_PACKAGES)
    proxy_backend = Backend.ONNXRUNTIME
    import_backend_module = staticmethod(import_backend_module)

    @classmethod
    def get_unavailable_reason(cls, precision: Precision, device: Device) -> str | None:
        try:
            version = import_backend_module().__version__
            if not is_rtx() and tuple(map(int, version.split(".")[:2])) < MIN_VERSION:
                return f"TensorRT {version} is too old; 8.6 (JetPack 6) or later is needed"
            cls.describe_device(device)  # raises without a usable GPU
        except (ImportError, RuntimeError, EdgeJsccError) as error:
            return summarize_error(error)
        return None

    @classmethod
    def describe_device(cls, device: Device) -> str:
        return Cuda().describe_gpu()

    def _load(self, graph: bytes) -> None:
        # A build takes minutes on a board, so loading never starts one.
        serialized = get_engine_entry(graph).read()
        if serialized is None:
            raise EdgeJsccError(
                "there is no intact engine for this graph, TensorRT version and GPU; "
                "create one with 'edgejscc build'"
            )
        self._runner = EngineRunner(serialized)
        self._finalizer = weakref.finalize(self, self._runner.close)

    @property
    def uses_cuda_graph(self) -> bool:
        """Whether the last run replayed a CUDA graph."""
        return self._runner.uses_cuda_graph

    def run(self, inputs: Arrays) -> Arrays:
        return self._runner.run(inputs)

    def close(self) -> None:
        self._finalizer()

"""Pinned and device buffers on one stream, with the whole pass replayed as a CUDA graph."""

from __future__ import annotations

import ctypes
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import EdgeJsccError, import_optional
from edgejscc.runtime.backends.base import Arrays

logger = logging.getLogger(__name__)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Cuda:
    """Calls a CUDA runtime function by name, and raises `EdgeJsccError` on a nonzero status."""

    def __init__(self) -> None:
        self.api = import_optional("cuda.bindings.runtime", "tensorrt")

    def __call__(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if int(status) != 0:
            raise EdgeJsccError(f"CUDA failed in {function} with {status.name}.")
        return results[0] if results else None

    def describe_gpu_model(self) -> str:
        """Return the GPU's name and architecture, which a Jetson's power mode does not change."""
        properties = self._get_properties()
        name = bytes(properties.name).partition(b"\0")[0].decode()
        return f"{name}, sm_{properties.major}{properties.minor}"

    def describe_gpu(self) -> str:
        """Return `describe_gpu_model` and the SM count, which depends on a Jetson's power mode."""
        processor_count = self._get_properties().multiProcessorCount
        return f"{self.describe_gpu_model()}, {processor_count} processors"

    def _get_properties(self) -> Any:
        return self("cudaGetDeviceProperties", self("cudaGetDevice"))


class CudaPass:
    """Copies inputs to the device, calls `enqueue(addresses, stream)`, and copies outputs back.

    The copies are part of the CUDA graph, so each replay reads the current SNR and CBR. If
    CUDA or TensorRT refuses the capture, every run enqueues its work instead.
    """

    def __init__(
        self,
        cuda: Cuda,
        inputs: Mapping[str, TensorSpec],
        outputs: Mapping[str, TensorSpec],
        enqueue: Callable[[Mapping[str, int], int], None],
    ) -> None:
        self._cuda, self._enqueue = cuda, enqueue
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._host: dict[str, NDArray[Any]] = {}
        self._device: dict[str, int] = {}
        self._graph: Any = None
        self._run_count = 0
        with ExitStack() as self._resources:
            self._stream = self._create_resource(
                "cudaStreamDestroy", "cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking
            )
            for name, spec in {**inputs, **outputs}.items():
                size = math.prod(spec.shape) * spec.dtype.itemsize
                pinned = self._create_resource("cudaFreeHost", "cudaMallocHost", size)
                memory = memoryview((ctypes.c_byte * size).from_address(int(pinned)))
                self._host[name] = np.frombuffer(memory, spec.dtype).reshape(spec.shape)
                self._device[name] = int(self._create_resource("cudaFree", "cudaMalloc", size))
            self._resources = self._resources.pop_all()

    def run(self, inputs: Arrays) -> Arrays:
        """Run the pass. The outputs are views of pinned memory, valid until `run` or `close`."""
        if not self._host:
            raise EdgeJsccError("This engine has been closed.")
        for name in self._inputs:
            np.copyto(self._host[name], inputs[name], casting="same_kind")
        # The first run is the warm-up that a capture needs, and often the only run.
        if self._run_count == 1:
            try:
                self._graph = self._capture_graph()
            except EdgeJsccError as error:
                logger.debug("Running without a CUDA graph: %s", error)
                self._cuda.api.cudaGetLastError()  # resets the thread's error status
        self._run_count += 1
        if self._graph is None:
            self._submit()
        else:
            self._cuda("cudaGraphLaunch", self._graph, self._stream)
        self._cuda("cudaStreamSynchronize", self._stream)
        return {name: self._host[name] for name in self._outputs}

    @property
    def uses_cuda_graph(self) -> bool:
        """Whether a capture succeeded, which the second run attempts."""
        return self._graph is not None

    def close(self) -> None:
        """Free the buffers, the CUDA graph and the stream."""
        self._host.clear()
        self._resources.close()

    def _create_resource(self, destroy: str, create: str, *arguments: Any) -> Any:
        """Call the CUDA function `create`, and register `destroy` for `close`."""
        handle = self._cuda(create, *arguments)
        self._resources.callback(self._cuda, destroy, handle)
        return handle

    def _submit(self) -> None:
        to_device = self._cuda.api.cudaMemcpyKind.cudaMemcpyHostToDevice
        to_host = self._cuda.api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        for name in self._inputs:
            host, device = self._host[name], self._device[name]
            self._copy(device, host.ctypes.data, host.nbytes, to_device)
        self._enqueue(self._device, int(self._stream))
        for name in self._outputs:
            host, device = self._host[name], self._device[name]
            self._copy(host.ctypes.data, device, host.nbytes, to_host)

    def _copy(self, destination: int, source: int, byte_count: int, direction: Any) -> None:
        self._cuda("cudaMemcpyAsync", destination, source, byte_count, direction, self._stream)

    def _capture_graph(self) -> Any:
        mode = self._cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._cuda("cudaStreamBeginCapture", self._stream, mode)
        try:
            self._submit()
        finally:
            graph = self._create_resource("cudaGraphDestroy", "cudaStreamEndCapture", self._stream)
        return self._create_resource("cudaGraphExecDestroy", "cudaGraphInstantiate", graph, 0)

"""A CUDA runtime that is stricter than the real one about order, sizes and ownership.

Work on a stream happens only when the stream is synchronized, so a missing wait fails a test.
"""

import ctypes
import enum
import itertools
from types import SimpleNamespace


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2


OK = Status.cudaSuccess


class CudaDouble:
    cudaStreamNonBlocking = 1
    cudaMemcpyKind = SimpleNamespace(
        cudaMemcpyHostToDevice=("pinned", "device"), cudaMemcpyDeviceToHost=("device", "pinned")
    )
    cudaStreamCaptureMode = SimpleNamespace(cudaStreamCaptureModeThreadLocal=1)

    def __init__(self):
        self.live, self.calls = {}, []
        self.gpu_name, self.processor_count, self.fail_at = b"Orin", 8, None
        self._handles = itertools.count(1)

    def __getattribute__(self, name):
        attribute = super().__getattribute__(name)
        if not (name.startswith("cuda") and callable(attribute)):
            return attribute

        def call(*arguments):
            self.calls.append(name)
            if len(self.calls) == self.fail_at:
                if name == "cudaStreamEndCapture":  # it ends an invalidated capture too
                    self.get_resource(*arguments, "stream").captured = None
                return (Status.cudaErrorMemoryAllocation, None)
            return OK, attribute(*arguments)

        return call

    def get_resource(self, handle, resource_type):
        assert self.live[handle][0] == resource_type
        return self.live[handle][1]

    def enqueue(self, stream, work):
        state = self.get_resource(stream, "stream")
        (state.pending if state.captured is None else state.captured).append(work)

    def _register(self, resource_type, value, handle=None):
        handle = handle or next(self._handles)
        self.live[handle] = (resource_type, value)
        return handle

    def _allocate(self, resource_type, size):
        memory = ctypes.create_string_buffer(b"\xff" * size, size)
        return self._register(resource_type, memory, ctypes.addressof(memory))

    def _free(self, handle, resource_type):
        self.get_resource(handle, resource_type)
        del self.live[handle]

    def cudaGetDevice(self):
        return 0

    def cudaGetDeviceProperties(self, device):
        count = self.processor_count
        return SimpleNamespace(name=self.gpu_name, major=8, minor=7, multiProcessorCount=count)

    def cudaGetLastError(self):
        return None

    def cudaMalloc(self, size):
        return self._allocate("device", size)

    def cudaMallocHost(self, size):
        return self._allocate("pinned", size)

    def cudaFree(self, devPtr):
        self._free(devPtr, "device")

    def cudaFreeHost(self, ptr):
        self._free(ptr, "pinned")

    def cudaStreamCreateWithFlags(self, flags):
        assert flags == self.cudaStreamNonBlocking
        return self._register("stream", SimpleNamespace(pending=[], captured=None))

    def cudaStreamDestroy(self, stream):
        self._free(stream, "stream")

    def cudaStreamSynchronize(self, stream):
        state = self.get_resource(stream, "stream")
        assert state.captured is None
        while state.pending:
            state.pending.pop(0)()

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        def copy():
            assert (
                len(self.get_resource(src, kind[0]))
                == len(self.get_resource(dst, kind[1]))
                == count
            )
            ctypes.memmove(dst, src, count)

        self.enqueue(stream, copy)

    def cudaStreamBeginCapture(self, stream, mode):
        self.get_resource(stream, "stream").captured = []

    def cudaStreamEndCapture(self, stream):
        state = self.get_resource(stream, "stream")
        graph, state.captured = state.captured, None
        return self._register("graph", graph)

    def cudaGraphInstantiate(self, graph, flags):
        return self._register("executable", self.get_resource(graph, "graph"))

    def cudaGraphLaunch(self, graphExec, stream):
        for work in self.get_resource(graphExec, "executable"):
            self.enqueue(stream, work)

    def cudaGraphDestroy(self, graph):
        self._free(graph, "graph")

    def cudaGraphExecDestroy(self, graphExec):
        self._free(graphExec, "executable")

"""A TensorRT that computes with ONNX Runtime, on the memory of a `CudaDouble`.

Classes, members and parameters have the real names, and test_bindings.py verifies that. So
code that runs on this double calls only what exists.
"""

import enum
import importlib.machinery
import json
import types

import numpy as np
import onnx

from edgejscc.runtime.execution import ExecutionConfig, open_session

VERSIONS = ("8.6.1", "10.3.0", "10.13.3.9", "11.4.0.106")
RTX_VERSION = "1.7.1.116"


def _get_dtype(value):
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).type


def _get_shape(value):
    return tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)


def make_tensorrt_double(version, cuda):
    """`module._state` records the builds, and its `fault` makes one step fail."""
    is_weakly_typed, is_rtx = version.startswith("8."), version == RTX_VERSION
    state = types.SimpleNamespace(fault=None, builds=[], enqueues=0, has_plugins=False, kernels=[])
    weak_typing_flags = ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS"] if is_weakly_typed else []
    rtx_flags = ["REQUIRE_USER_ALLOCATION"] if is_rtx else []
    BuilderFlag = enum.IntEnum("BuilderFlag", ["TF32", *weak_typing_flags, *rtx_flags])
    NetworkDefinitionCreationFlag = enum.IntEnum(
        "NetworkDefinitionCreationFlag",
        {"EXPLICIT_BATCH": 0} if is_weakly_typed else {"STRONGLY_TYPED": 1},
    )
    TensorIOMode = enum.IntEnum("TensorIOMode", ["INPUT", "OUTPUT"])
    LayerType = enum.IntEnum("LayerType", ["SHAPE", "ELEMENTWISE"])

    if is_rtx:
        ComputeCapability = enum.IntEnum("ComputeCapability", ["CURRENT"])
        DynamicShapesKernelSpecializationStrategy = enum.IntEnum("Strategy", ["LAZY", "EAGER"])

        class IRuntimeCache:
            def deserialize(self, blob):
                state.kernels.append(blob)

            def serialize(self):
                return memoryview(b"kernels")

        class IRuntimeConfig:
            dynamic_shapes_kernel_specialization_strategy = None

            def create_runtime_cache(self):
                return IRuntimeCache()

            def set_runtime_cache(self, cache):
                self._cache = cache

    def init_libnvinfer_plugins(logger, namespace):
        state.has_plugins = True

    class ILogger:
        Severity = enum.IntEnum("Severity", ["ERROR", "WARNING"])

    class ITensor:
        name = shape = dtype = None

        def __init__(self, value):
            self.name, self.shape, self.dtype = value.name, _get_shape(value), _get_dtype(value)

    class ILayer:
        type = num_inputs = None
        if is_weakly_typed:
            precision = None

            def set_output_type(self, index, dtype):
                self._output_type = dtype

        def __init__(self, node, tensors):
            self._node, self._tensors, self._output_type = node, tensors, None
            self.type = LayerType.SHAPE if node.op_type == "Shape" else LayerType.ELEMENTWISE
            self.num_inputs = len(node.input)

        def get_input(self, index):
            return self._tensors.get(self._node.input[index])

        def get_output(self, index):
            return self._tensors[self._node.output[index]]

    class INetworkDefinition:
        num_inputs = num_layers = None

        def get_input(self, index):
            return self._inputs[index]

        def get_layer(self, index):
            return self._layers[index]

    class ParserError:
        def desc(self):
            return "unknown operator"

    class OnnxParser:
        num_errors = 1

        def __init__(self, network, logger):
            self._network = network

        def parse(self, model):
            network = self._network
            graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model)).graph
            tensors = {v.name: ITensor(v) for v in (*graph.input, *graph.value_info, *graph.output)}
            network._graph, network._inputs = model, [tensors[v.name] for v in graph.input]
            network._layers = [ILayer(node, tensors) for node in graph.node]
            network.num_inputs, network.num_layers = len(graph.input), len(graph.node)
            state.has_plugins = True
            has_shape_range = any(n.op_type == "Shape" and n.attribute for n in graph.node)
            return state.fault != "parse" and not (is_weakly_typed and has_shape_range)

        def get_error(self, index):
            return ParserError()

    class IOptimizationProfile:
        def __init__(self):
            self._ranges = {}

        def set_shape(self, input, min, opt, max):
            assert all(0 < a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
            self._ranges[input] = [min, opt, max]

    class ITimingCache:
        def __init__(self, content):
            self._content = content

        def serialize(self):
            return memoryview(self._content + b"timed")

    class IBuilderConfig:
        if is_rtx:
            num_compute_capabilities = 0

            def set_compute_capability(self, compute_capability, index):
                return index < self.num_compute_capabilities

        def __init__(self):
            self._flags, self._ranges = {BuilderFlag.TF32}, {}

        def set_flag(self, flag):
            self._flags.add(flag)

        def clear_flag(self, flag):
            self._flags.discard(flag)

        def add_optimization_profile(self, profile):
            assert not self._ranges
            self._ranges = profile._ranges

        def create_timing_cache(self, serialized_timing_cache):
            return ITimingCache(serialized_timing_cache)

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timings = cache._content
            return not (state.fault == "timings" and cache._content)

    class Builder:
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, flags):
            assert flags == (1 if is_weakly_typed else 2)
            return INetworkDefinition()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            assert {t.name for t in network._inputs if -1 in t.shape} == set(config._ranges)
            if state.fault == "build":
                self._logger.log(ILogger.Severity.WARNING, "a tactic was skipped")
                self._logger.log(ILogger.Severity.ERROR, "no tactic fits")
                return None
            state.builds.append((network, config))
            header = [version, cuda.gpu_name.decode(), config._ranges, state.fault]
            return memoryview(json.dumps(header).encode() + b"\n" + network._graph)

    class IExecutionContext:
        def __init__(self, engine):
            self._engine, self._shapes, self._addresses, self._warm = engine, {}, {}, False

        def set_input_shape(self, name, shape):
            low, _, high = self._engine._ranges.get(
                name, [_get_shape(self._engine._ports[name])] * 3
            )
            if not all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True)):
                return False
            input_shapes = {n: s for n, s in self._shapes.items() if n in self._engine._inputs}
            self._shapes, self._warm = {**input_shapes, name: shape}, False
            return True

        def get_tensor_shape(self, name):
            if name not in self._shapes:
                ones = {n: np.ones(self._shapes[n], np.float32) for n in self._engine._inputs}
                self._shapes |= {n: a.shape for n, a in self._engine._session.run(ones).items()}
            return self._shapes[name]

        def set_tensor_address(self, name, memory):
            self._addresses[name] = memory
            return name in self._engine._ports

        def execute_async_v3(self, stream_handle):
            engine, shapes, addresses = self._engine, self._shapes, dict(self._addresses)
            assert set(addresses) == set(engine._ports)
            assert self._warm or cuda.get_resource(stream_handle, "stream").captured is None
            self._warm, state.enqueues = True, state.enqueues + 1
            is_capturing = cuda.get_resource(stream_handle, "stream").captured is not None
            if is_capturing and state.fault in ("capture", "replay"):
                return state.fault == "replay"  # which leaves the network out of the CUDA graph

            def get_view(name):
                memory = cuda.get_resource(addresses[name], "device")
                return np.frombuffer(memory, _get_dtype(engine._ports[name])).reshape(shapes[name])

            def compute():
                assert shapes is self._shapes, "replayed after the context changed shape"
                results = engine._session.run({name: get_view(name) for name in engine._inputs})
                for name, result in results.items():
                    overflows = engine._fault == "overflow" and result.size > 65504
                    get_view(name)[...] = result * (
                        -1 if engine._fault == "answer" else not overflows
                    )

            cuda.enqueue(stream_handle, compute)
            return state.fault != "execute"

    class ICudaEngine:
        num_io_tensors = None

        def __init__(self, serialized):
            header, _, model = serialized.partition(b"\n")
            *target, self._ranges, self._fault = json.loads(header)
            assert target == [version, cuda.gpu_name.decode()], (
                "the engine is for another version or GPU"
            )
            graph = onnx.load_from_string(model).graph
            # In a different order from the graph's, so that binding by position fails.
            self._ports = {port.name: port for port in (*graph.output, *graph.input[::-1])}
            self._inputs = [port.name for port in graph.input]
            self._session = open_session(model, ExecutionConfig("onnxruntime", "fp32"), threads=1)
            self.num_io_tensors = len(self._ports)

        def get_tensor_name(self, index):
            return list(self._ports)[index]

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

        def get_tensor_dtype(self, name):
            return _get_dtype(self._ports[name])

        if is_rtx:

            def create_runtime_config(self):
                return IRuntimeConfig()

            def create_execution_context(self, runtime_config):
                assert runtime_config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
                return IExecutionContext(self)
        else:

            def create_execution_context(self):
                return None if state.fault == "context" else IExecutionContext(self)

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, serialized_engine):
            if is_weakly_typed and not state.has_plugins:  # as if every engine had a plugin
                return None
            return None if state.fault == "deserialize" else ICudaEngine(serialized_engine)

    module = types.ModuleType("tensorrt_rtx_bindings" if is_rtx else "tensorrt")
    vars(module).update({name: member for name, member in locals().items() if name[0].isupper()})
    module.float32, module.float16, module.nptype = np.float32, np.float16, lambda dtype: dtype
    module.init_libnvinfer_plugins = init_libnvinfer_plugins
    module.__version__, module._state = version, state
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    return module

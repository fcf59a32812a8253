"""Builds a serialized engine from an ONNX graph, with any TensorRT from 8.6 to 11, or RTX."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from edgejscc.enums import Precision
from edgejscc.errors import EdgeJsccError
from edgejscc.runtime.backends.tensorrt import (
    describe_library,
    get_tensorrt_logger,
    import_backend_module,
    is_rtx,
)


class OptimizationProfile(NamedTuple):
    """The minimum, optimal and maximum shape of one input tensor."""

    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]


Profiles = Mapping[str, OptimizationProfile]


class BuildResult(NamedTuple):
    """A serialized engine and the updated timing cache."""

    engine: bytes
    timings: bytes


def _set_precision_constraints(trt: Any, network: Any, config: Any, precision: Precision) -> None:
    """Constrain a weakly typed network (TensorRT 8.6) to the graph's dtypes.

    With the FP16 flag alone, any layer may run in FP16, which would overflow the rate mask's
    indices and the power sum.
    """
    if precision == Precision.INT8:
        config.set_flag(trt.BuilderFlag.INT8)
    if precision != Precision.FP16:
        return
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.SHAPE:
            continue
        inputs = [layer.get_input(index) for index in range(layer.num_inputs)]
        output_dtype = layer.get_output(0).dtype
        # A constant has no input, and would be rounded too.
        input_dtypes = [tensor.dtype for tensor in inputs if tensor is not None] or [output_dtype]
        if output_dtype != trt.float16 and trt.float32 in input_dtypes:
            layer.precision = trt.float32
        if output_dtype == trt.float32:
            layer.set_output_type(0, trt.float32)


def _add_profile(builder: Any, network: Any, config: Any, profiles: Profiles) -> None:
    """Add one profile with the ranges of all dynamic inputs, since a context selects only one."""
    tensors = map(network.get_input, range(network.num_inputs))
    if names := [tensor.name for tensor in tensors if -1 in tuple(tensor.shape)]:
        profile = builder.create_optimization_profile()
        for name in names:
            profile.set_shape(name, *profiles[name])
        config.add_optimization_profile(profile)


def _parse_graph(trt: Any, builder: Any, graph: bytes, is_weakly_typed: bool) -> tuple[Any, Any]:
    """Return the network and its parser, which owns the weights and must outlive the build."""
    flags = trt.NetworkDefinitionCreationFlag
    flag = getattr(flags, "EXPLICIT_BATCH", None) if is_weakly_typed else flags.STRONGLY_TYPED
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, get_tensorrt_logger())
    if not parser.parse(graph):
        causes = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise EdgeJsccError(f"{describe_library()} cannot read the graph: {causes}")
    return network, parser


def _build_network(trt: Any, builder: Any, network: Any, config: Any) -> bytes:
    engine = None
    if is_rtx():
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # for the CUDA graph capture
        # The default engine is portable, but not to every architecture, such as Turing.
        config.num_compute_capabilities = 1
        if config.set_compute_capability(trt.ComputeCapability.CURRENT, 0):
            engine = builder.build_serialized_network(network, config)
        config.num_compute_capabilities = 0
    if engine is None:
        get_tensorrt_logger().errors.clear()
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        cause = get_tensorrt_logger().take_first_error()
        raise EdgeJsccError(
            f"{describe_library()} could not build the engine: {cause}. "
            "If it ran out of memory, pass a smaller `largest` to 'edgejscc build'."
        )
    return bytes(engine)


def has_fp16_flag() -> bool:
    """Return whether the builder can lower an FP32 graph to FP16, as before TensorRT 11."""
    return hasattr(import_backend_module().BuilderFlag, "FP16")


def build_engine(
    graph: bytes, precision: Precision, profiles: Profiles, timings: bytes = b""
) -> BuildResult:
    """Build an engine for the current GPU, in exactly the precisions of the graph.

    Args:
        graph: The serialized ONNX graph.
        precision: The precision of the graph's variant.
        profiles: The range of shapes of each dynamic input, by name.
        timings: The timing cache of an earlier build on this GPU, which shortens the build.

    Raises:
        EdgeJsccError: If TensorRT cannot parse the graph or build the engine.
    """
    trt = import_backend_module()
    builder = trt.Builder(get_tensorrt_logger())
    is_weakly_typed = not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
    network, _parser = _parse_graph(trt, builder, graph, is_weakly_typed)
    config = builder.create_builder_config()
    # TF32 is on by default, and is not the FP32 that the accuracy gate measured.
    config.clear_flag(trt.BuilderFlag.TF32)
    if is_weakly_typed:
        _set_precision_constraints(trt, network, config, precision)
    _add_profile(builder, network, config, profiles)
    cache = config.create_timing_cache(timings)
    if cache is None or not config.set_timing_cache(cache, False):  # as after a driver update
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    return BuildResult(_build_network(trt, builder, network, config), bytes(cache.serialize()))


def build_baseline_engine(graph: bytes, precision: Precision, profiles: Profiles) -> bytes:
    """Build the FP32 `graph` as `trtexec` does: with TF32, and for FP16 with only `--fp16`.

    FP16 requires `has_fp16_flag`. The other arguments and the errors are those of `build_engine`.
    """
    trt = import_backend_module()
    builder = trt.Builder(get_tensorrt_logger())
    network, _parser = _parse_graph(trt, builder, graph, is_weakly_typed=has_fp16_flag())
    config = builder.create_builder_config()
    if precision == Precision.FP16:
        config.set_flag(trt.BuilderFlag.FP16)
    _add_profile(builder, network, config, profiles)
    return _build_network(trt, builder, network, config)

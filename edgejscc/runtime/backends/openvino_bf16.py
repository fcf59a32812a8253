"""Converts the expensive operators of an OpenVINO model to bf16, with an FP32 residual path.

In an all-bf16 graph, each residual sum rounds the signal to 8 significant bits, which costs tenths
of a dB at high SNR. A residual branch adds only a small correction, so its rounding is negligible.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np

from edgejscc.runtime.backends.openvino_rewrites import get_constant_values

_CONVOLUTIONS = {
    "Convolution",
    "GroupConvolution",
    "ConvolutionBackpropData",
    "GroupConvolutionBackpropData",
}
_FUSED_AFTER = {"Add", "Relu", "PRelu", "Clamp"}
_QUANTIZATION_OPS = {"FakeQuantize", "Convert"}
# Operators that read one spatial position and have fast bf16 kernels.
_ELEMENTWISE = {
    *_FUSED_AFTER,
    *("Multiply", "Subtract", "Divide", "Sqrt", "Power", "Maximum", "Minimum"),
    *("Sigmoid", "Tanh", "Swish", "HSwish", "Gelu"),
}


class _Graph:
    """Operators by name in topological order, excluding constant subgraphs."""

    def __init__(self, model: Any) -> None:
        self.ops: dict[str, Any] = {}
        self.producers: dict[str, list[str]] = {}
        self.consumers: dict[str, list[str]] = {}
        for op in model.get_ordered_ops():
            producers = [port.get_node().get_name() for port in op.input_values()]
            variable_inputs = [name for name in producers if name in self.ops]
            if variable_inputs or op.get_type_name() == "Parameter":
                name = op.get_name()
                self.ops[name], self.producers[name], self.consumers[name] = op, variable_inputs, []
                for source in variable_inputs:
                    self.consumers[source].append(name)
        self.order = {name: index for index, name in enumerate(self.ops)}

    def get_op_type(self, name: str) -> str:
        return str(self.ops[name].get_type_name())

    def find_residual_branch(self, addition: str) -> set[str]:
        """Return the operators of f if `addition` is x + f(x) and f has a convolution."""
        start, end = sorted(self.producers[addition], key=self.order.__getitem__)
        visited, pending = set(), [end]
        while pending:
            name = pending.pop()
            if name != start and name not in visited:
                if self.order[name] < self.order[start]:
                    return set()
                visited.add(name)
                pending += self.producers[name]
        return (
            visited if any(self.get_op_type(name) in _CONVOLUTIONS for name in visited) else set()
        )

    def find_fused_chain(self, name: str) -> set[str]:
        """Return the convolution `name` with its bias and activation operators."""
        chain = {name}
        while len(self.consumers[name]) == 1:
            (name,) = self.consumers[name]
            if self.get_op_type(name) not in _FUSED_AFTER or len(self.producers[name]) > 1:
                break
            chain.add(name)
        return chain


def _has_squared_input(graph: _Graph, layer: str) -> bool:
    source = graph.producers[layer][0]
    return (
        graph.get_op_type(source) in ("Multiply", "Power")
        and len(set(graph.producers[source])) == 1
    )


def _is_channel_mixer(graph: _Graph, convolution: str) -> bool:
    """Return whether `convolution` is 1x1, and not a normalization layer's sum of squares."""
    is_pointwise = math.prod(list(graph.ops[convolution].get_input_shape(1))[-2:]) == 1
    return is_pointwise and not _has_squared_input(graph, convolution)


def _select_bf16_operators(graph: _Graph) -> set[str]:
    convolutions = {
        name
        for name, op in graph.ops.items()
        if graph.get_op_type(name) in _CONVOLUTIONS
        and get_constant_values(op.input_value(1)) is not None
    }
    sums = [
        n for n in graph.ops if graph.get_op_type(n) == "Add" and len(set(graph.producers[n])) == 2
    ]
    branches = [graph.find_residual_branch(name) for name in sums]
    in_branches = set().union(*branches)
    bf16_ops: set[str] = set()
    for branch in branches:
        # Between INT8 layers, OpenVINO fuses the elementwise work only if it is unchanged.
        if not any(graph.get_op_type(name) in _QUANTIZATION_OPS for name in branch):
            bf16_ops |= {n for n in branch if graph.get_op_type(n) in _ELEMENTWISE | _CONVOLUTIONS}
    for name in convolutions:
        # Outside a branch, a channel mixer is inexpensive and lies on the residual path.
        if not _is_channel_mixer(graph, name) or name in in_branches:
            bf16_ops |= graph.find_fused_chain(name)
    return bf16_ops


def _cast_to_bf16(ov: ModuleType, source: Any) -> Any:
    """Cast to bf16, rounding constants to nearest even: OpenVINO's cast is biased toward zero."""
    if (values := get_constant_values(source)) is not None:
        bits = values.astype(np.float32).view(np.uint32)
        nearest = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16 << 16
        source = ov.opset13.constant(np.asarray(nearest, np.uint32).view(np.float32))
    return ov.opset13.convert(source, ov.Type.bf16)


def convert_to_bf16(ov: ModuleType, model: Any) -> None:
    """Insert casts in `model` around its residual branches and its expensive convolutions."""
    graph = _Graph(model)
    bf16_ops = _select_bf16_operators(graph)
    converted: dict[tuple[str, int], Any] = {}
    for name, op in graph.ops.items():
        for port in op.inputs():
            source = port.get_source_output()
            key = (source.get_node().get_name(), source.get_index())
            if (name in bf16_ops) != (
                key[0] in bf16_ops
            ) and source.get_element_type() == ov.Type.f32:
                if key not in converted:
                    converted[key] = (
                        _cast_to_bf16(ov, source)
                        if name in bf16_ops
                        else ov.opset13.convert(source, ov.Type.f32)
                    )
                port.replace_source_output(converted[key].output(0))
    model.validate_nodes_and_infer_types()

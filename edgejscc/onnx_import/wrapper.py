"""Wrap an external graph in nodes that give it a bundle's inputs, power and symbol order."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from edgejscc.onnx_import.codec import ExternalCodec
from edgejscc.onnx_import.graph import ExternalGraph, get_dimensions

# Separates the external graph's names from the wrapper's.
_INNER_PREFIX = "own."


class _GraphWrapper:
    """Builds the outer graph, from operators whose signature is the same since opset 11."""

    def __init__(self, codec: ExternalCodec, graph: ExternalGraph) -> None:
        self.codec, self.graph = codec, graph
        self.inner = compose.add_prefix(graph.model, _INNER_PREFIX)
        self.nodes: list[onnx.NodeProto] = []

    def add_node(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Return the new node's output name. An input is a name, a float or a list of ints."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        name = name or f"edgejscc.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list) else np.float32)
        return self.add_node("Constant", value=numpy_helper.from_array(array))

    def add_inner_graph(self, tensor_name: str) -> str:
        """Connect all inputs of the external graph, and return its output name."""
        self.add_node("Identity", tensor_name, name=_INNER_PREFIX + self.graph.tensor_input.name)
        for port, value in [*self.graph.constant_inputs, (self.graph.snr_input, "snr_db")]:
            if port is not None:
                shape, dtype = get_dimensions(port), port.type.tensor_type.elem_type
                scalar = self.add_node("Reshape", value, [1] * len(shape))
                expanded = self.add_node("Expand", scalar, [length or 1 for length in shape])
                self.add_node("Cast", expanded, name=_INNER_PREFIX + port.name, to=dtype)
        self.nodes += self.inner.graph.node
        return str(self.inner.graph.output[0].name)

    def _make_port(self, name: str) -> onnx.ValueInfoProto:
        conventions = self.codec.conventions
        tile, stride = conventions.tile, conventions.effective_stride
        grid = [length // stride for length in tile] if tile else ["rows", "columns"]
        shapes = {
            "image": [1, conventions.bands, *(tile or ("H", "W"))],
            "code": [1, self.codec.code_channels, *grid],
            "snr_db": [1],
        }
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name])

    def build_model(self, input_name: str, output_name: str) -> onnx.ModelProto:
        model, inputs = self.inner, [self._make_port(input_name)]
        if self.graph.snr_input:
            inputs.append(self._make_port("snr_db"))
        outputs, weights = [self._make_port(output_name)], model.graph.initializer
        model.graph.CopyFrom(helper.make_graph(self.nodes, "main", inputs, outputs, weights))
        model.ir_version = max(4, model.ir_version)  # earlier versions list weights as inputs
        return model


def wrap_encoder(codec: ExternalCodec) -> onnx.ModelProto:
    """Return an encoder from `image` in 0..1 to a unit-power `code` with interleaved I and Q."""
    wrapper, conventions = _GraphWrapper(codec, codec.encoder), codec.conventions
    add, stride = wrapper.add_node, conventions.effective_stride
    black, white = conventions.pixel_range
    x = "image"
    if (black, white) != (0, 1):
        x = add("Add", add("Mul", x, white - black), black)
    if codec.channels_last:
        x = add("Transpose", x, perm=[0, 2, 3, 1])
    x = wrapper.add_inner_graph(x)
    if conventions.iq == "halves":
        x = add("Transpose", add("Reshape", x, [2, -1]), perm=[1, 0])
    if codec.padding:
        x = add("Pad", add("Reshape", x, [-1]), [0, codec.padding])
    grid = add("Div", add("Shape", "image"), [1, conventions.bands, stride, stride])
    x = add("Reshape", x, add("Mul", grid, [1, codec.code_channels, 1, 1]))
    # Two short reductions have less rounding error than one over millions of values.
    mean_square = add("ReduceMean", add("GlobalAveragePool", add("Mul", x, x)))
    target = math.ceil(codec.value_count / 2) / (codec.value_count + codec.padding)
    add("Mul", x, add("Sqrt", add("Div", target, add("Add", mean_square, 1e-18))), name="code")
    return wrapper.build_model("image", "code")


def wrap_decoder(codec: ExternalCodec) -> onnx.ModelProto:
    """Return a decoder from the `code` of `wrap_encoder` to `image` in 0..1."""
    wrapper, conventions = _GraphWrapper(codec, codec.decoder), codec.conventions
    add, value_count = wrapper.add_node, codec.value_count
    black, white = conventions.pixel_range
    gain = math.sqrt(conventions.power * value_count / (value_count + value_count % 2))
    x = add("Mul", "code", gain)
    if codec.padding:
        x = add("Slice", add("Reshape", x, [-1]), [0], [value_count])
    if conventions.iq == "halves":
        x = add("Transpose", add("Reshape", x, [-1, 2]), perm=[1, 0])
    # Axis 0 of `code` has length 1, so index 0 is the neutral factor.
    grid = add("Shape", "code")
    rows = add("Gather", grid, [2 if axis.by_rows else 0 for axis in codec.axes])
    columns = add("Gather", grid, [3 if axis.by_columns else 0 for axis in codec.axes])
    shape = add("Mul", add("Mul", rows, columns), [axis.factor for axis in codec.axes])
    x = wrapper.add_inner_graph(add("Reshape", x, shape))
    if codec.channels_last:
        x = add("Transpose", x, perm=[0, 3, 1, 2])
    add("Mul", add("Sub", x, black), 1 / (white - black), name="image")
    return wrapper.build_model("code", "image")

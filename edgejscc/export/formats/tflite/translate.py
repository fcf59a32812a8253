"""Translate an ONNX graph node by node, with static shapes and constant folding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from edgejscc.export.formats.tflite import arithmetic, indexing, integers, layers, movement
from edgejscc.export.formats.tflite.flatbuffer import serialize_model
from edgejscc.export.formats.tflite.tensors import Shape, Tensor, UntranslatableError, make_constant
from edgejscc.export.formats.tflite.values import CHANNELS_LAST, Node, Order, Value
from edgejscc.graphs import OPSET, get_attributes

RULES = {**arithmetic.RULES, **integers.RULES, **layers.RULES, **movement.RULES, **indexing.RULES}
# Shape inference reads constants such as axes and sizes, and never the weights.
_MAX_INFERENCE_INPUT_SIZE = 64


def _get_port_order(name: str, rank: int) -> Order:
    """Images are channels last, as cameras provide them. The code keeps its symbol order."""
    return CHANNELS_LAST if name == "image" else tuple(range(rank))


class _GraphTranslator:
    def __init__(self, graph: onnx.GraphProto, shapes: Mapping[str, Shape]) -> None:
        self.values: dict[str, Value] = {}
        self.types: dict[str, onnx.TypeProto] = {}
        for tensor in graph.initializer:
            self._set_constant(tensor.name, numpy_helper.to_array(tensor))
        for port in graph.input:
            shape = shapes[port.name]
            order = _get_port_order(port.name, len(shape))
            self.values[port.name] = Value(Tensor(tuple(shape[axis] for axis in order)), order)
            self.types[port.name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
        for node in graph.node:
            self._translate_node(node)

    def _set_constant(self, name: str, array: NDArray[Any]) -> None:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.types[name] = helper.make_tensor_type_proto(dtype, array.shape)
        self.values[name] = Value(make_constant(array))

    def _translate_node(self, node: onnx.NodeProto) -> None:
        operands = {name: self.values[name] for name in node.input if name}
        constants = {
            name: data
            for name, value in operands.items()
            if (data := value.tensor.data) is not None
        }
        if node.op_type in ("Shape", "Size"):
            constants = {name: np.broadcast_to(0, value.shape) for name, value in operands.items()}
        if len(constants) == len(operands) and node.op_type not in integers.RULES:
            results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, constants)
            for name, array in zip(node.output, results, strict=True):
                self._set_constant(name, np.asarray(array))
            if node.op_type == "Cast" and constants[node.input[0]].dtype == np.float16:
                self.values[node.output[0]] = operands[node.input[0]]  # keep FP16 in the file
            return
        if node.op_type not in RULES:
            raise UntranslatableError(node.op_type)
        inputs = {index: operands[name] for index, name in enumerate(node.input) if name}
        shapes = self._infer_output_shapes(node, constants)
        result = RULES[node.op_type](Node(node.op_type, inputs, get_attributes(node), shapes))
        results = result if isinstance(result, list) else [result]
        self.values.update(zip(node.output, results, strict=False))

    def _infer_output_shapes(
        self, node: onnx.NodeProto, constants: Mapping[str, NDArray[Any]]
    ) -> list[Shape]:
        types = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, OPSET),
            node,
            {name: self.types[name] for name in node.input if name},
            {
                n: numpy_helper.from_array(a)
                for n, a in constants.items()
                if a.size <= _MAX_INFERENCE_INPUT_SIZE
            },
        )
        self.types.update(types)
        shapes = [types[name].tensor_type.shape.dim for name in node.output if name]
        if not all(length.dim_value for shape in shapes for length in shape):
            raise UntranslatableError(f"{node.op_type} with a size that depends on the data")
        return [tuple(length.dim_value for length in shape) for shape in shapes]


def translate_model(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> bytes:
    """Return the TFLite file for these input shapes, by name and in the ONNX axis order.

    Raises:
        UntranslatableError: If an operator has no TFLite equivalent.
    """
    values = _GraphTranslator(model.graph, shapes).values

    def get_port_tensor(name: str) -> Tensor:
        return values[name].to_tensor(_get_port_order(name, values[name].rank))

    inputs = {port.name: get_port_tensor(port.name) for port in model.graph.input}
    outputs = {port.name: get_port_tensor(port.name) for port in model.graph.output}
    return serialize_model(inputs, outputs)

"""ONNX graph utilities on `onnx-ir`: the pass pipeline, editing helpers and MAC counting.

A traced graph is *annotated*: it contains an identity-like node in `ANNOTATION_DOMAIN` on each
tensor that may be quantized. `run_passes` converts a copy of it to a standard ONNX model.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgejscc.errors import EdgeJsccError, summarize_error

ANNOTATION_DOMAIN = "edgejscc"
# TensorRT 8.6 supports no later opset, and silently misinterprets the reductions of opset 18.
OPSET, IR_VERSION = 17, 8
CONVOLUTION_OPS = ("Conv", "ConvTranspose")
MATRIX_OPS = ("Gemm", "MatMul")
MAC_OPS = (*CONVOLUTION_OPS, *MATRIX_OPS)
_SHAPE_SUFFIX = ":shape"

# The shape of each tensor, by name.
Shapes = Mapping[str, list[int]]


class GraphPass(ir.passes.InPlacePass):
    """An in-place graph transformation. `run_passes` removes the nodes that it leaves unused."""

    @abstractmethod
    def rewrite(self, model: ir.Model) -> None:
        """Transform `model` in place, keeping its nodes in topological order."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        """Adapt `rewrite` to the pass interface of `onnx-ir`."""
        self.rewrite(model)
        return ir.passes.PassResult(model, modified=True)


def run_passes(model: ir.Model, passes: Iterable[GraphPass], check: bool = True) -> onnx.ModelProto:
    """Apply `passes` in order to a copy of `model`, and return the result.

    Raises:
        EdgeJsccError: If `check` is set and the result fails the ONNX checker.
    """
    model = model.clone()
    for graph_pass in passes:
        graph_pass(model)
        RemoveUnusedNodesPass()(model)
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    if not check:
        return proto
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise EdgeJsccError(
            f"The graph is not valid at opset {OPSET}: {summarize_error(error)}"
        ) from error
    return proto


def get_attributes(node: onnx.NodeProto) -> dict[str, object]:
    """Return the attribute values of a protobuf node by name, with strings decoded."""
    values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    return {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def get_name(value: ir.Value | None) -> str:
    """Return the tensor name of `value`, or "" for an omitted optional input."""
    return (value.name or "") if value is not None else ""


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    """Return the required input of `node` at `index`."""
    value = node.inputs[index]
    assert value is not None
    return value


def get_constant(node: ir.Node, index: int) -> NDArray[Any] | None:
    """Return the input of `node` at `index` if it is an initializer, and otherwise None."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the node that computes `value` if it has one of `op_types`, and otherwise None."""
    producer = value.producer()
    return producer if producer is not None and producer.op_type in op_types else None


def is_annotation(node: ir.Node) -> bool:
    """Return whether `node` annotates a quantization point."""
    return node.domain == ANNOTATION_DOMAIN


def is_dense_convolution(node: ir.Node) -> bool:
    """Return whether `node` is a Conv with one group, stride 1 and dilation 1."""
    if node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
        return False
    strides, dilations = (node.attributes.get_ints(name, ()) for name in ("strides", "dilations"))
    return all(value == 1 for value in (*strides, *dilations))


def add_constant(graph: ir.Graph, name: str, array: NDArray[Any] | np.generic) -> ir.Value:
    """Register `array` as the initializer `name` of `graph`, and return it."""
    value = ir.val(name, const_value=ir.tensor(np.asarray(array), name=name))
    graph.register_initializer(value)
    return value


def insert_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    output_name: str,
    **attributes: Any,
) -> ir.Value:
    """Insert a node with one output immediately before the node `before`. Return that output."""
    node = ir.node(op_type, inputs, attributes, outputs=[ir.val(output_name)])
    before.prepend(node)
    return node.outputs[0]


def replace_value(original: ir.Value, replacement: ir.Value) -> None:
    """Redirect all uses of `original`, including as a graph output, to `replacement`."""
    replacement.type, replacement.shape = original.type, original.shape
    original.replace_all_uses_with(replacement, replace_graph_outputs=True)


class RemoveAnnotations(GraphPass):
    """Bypass every annotation. One that computes a graph output remains as an Identity node."""

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        for node in filter(is_annotation, model.graph):
            for consumer, index in node.outputs[0].uses():
                consumer.replace_input_with(index, node.inputs[0])
            node.domain, node.op_type = "", "Identity"
            node.attributes.clear()


@dataclass
class ExtractSubgraph(GraphPass):
    """Keep the nodes that compute the named float32 tensors.

    The outputs have no declared rank, which ONNX Runtime accepts but the ONNX checker does not.

    Attributes:
        output_names: The tensors that become the graph's outputs.
        input_shapes: The tensors that become its inputs. If empty, the inputs are unchanged.
    """

    output_names: Sequence[str]
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        inputs = list(self.input_shapes) or [get_name(value) for value in model.graph.inputs]
        model.graph = ir.convenience.extract(model.graph, inputs, self.output_names)
        for value in model.graph.outputs:
            value.dtype, value.shape = ir.DataType.FLOAT, None
        for value in model.graph.inputs:
            if (shape := self.input_shapes.get(get_name(value))) is not None:
                value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(shape)


@dataclass
class AddShapeOutputs(GraphPass):
    """Add the shapes of operands and results as graph outputs, for `parse_shape_outputs`.

    Executing the graph gives the shapes that static inference cannot.

    Attributes:
        op_types: The operators whose tensors are probed. If None, all are.
    """

    op_types: Sequence[str] | None = None

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        nodes = [n for n in model.graph if self.op_types is None or n.op_type in self.op_types]
        values = (value for node in nodes for value in (*node.inputs, *node.outputs))
        for value in dict.fromkeys(filter(get_name, values)):
            shape = ir.val(get_name(value) + _SHAPE_SUFFIX, ir.DataType.INT64, [None])
            model.graph.append(ir.node("Shape", [value], outputs=[shape]))
            model.graph.outputs.append(shape)


def parse_shape_outputs(outputs: Mapping[str, NDArray[Any]]) -> Shapes:
    """Return the tensor shapes among the `outputs` of a graph that `AddShapeOutputs` extended."""
    return {
        name.removesuffix(_SHAPE_SUFFIX): shape.tolist()
        for name, shape in outputs.items()
        if name.endswith(_SHAPE_SUFFIX)
    }


def count_node_macs(node: ir.Node, shapes: Shapes) -> int:
    """Return the multiply-accumulates of a convolution or matrix product, and 0 for other nodes."""
    if node.op_type not in MAC_OPS:
        return 0
    input_shape, weight_shape = (shapes[get_name(value)] for value in node.inputs[:2])
    output_shape = shapes[get_name(node.outputs[0])]
    if node.op_type in CONVOLUTION_OPS:
        element_count = math.prod(output_shape if node.op_type == "Conv" else input_shape)
        return element_count * math.prod(weight_shape[1:])
    return math.prod(output_shape) * input_shape[0 if node.attributes.get_int("transA") else -1]


def count_graph_macs(
    model: onnx.ModelProto, run: Callable[[onnx.ModelProto], Mapping[str, NDArray[Any]]]
) -> int:
    """Return the multiply-accumulates of the convolutions and matrix products in `model`.

    Args:
        model: Any ONNX model. It is not modified.
        run: Executes a copy of `model` that has additional outputs, on the input to count for,
            and returns all outputs by name.
    """
    probe = AddShapeOutputs(MAC_OPS)(ir.from_proto(model)).model
    shapes = parse_shape_outputs(run(ir.to_proto(probe)))
    return sum(count_node_macs(node, shapes) for node in probe.graph)

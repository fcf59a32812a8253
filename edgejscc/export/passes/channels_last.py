"""Keeps the floating-point operators of an INT8 graph in the layout of its integer layers.

ONNX Runtime runs integer convolutions channels-last (NHWC) and floating-point ones channels-first
(NCHW). This pass writes 1x1 convolutions and pixel shuffles in NHWC between two transposes, which
ONNX Runtime cancels against those of the adjacent layers. OpenVINO reverts it at load time, in
`runtime/backends/openvino_rewrites.py`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from edgejscc.graphs import (
    GraphPass,
    add_constant,
    get_constant,
    get_input,
    get_name,
    insert_node,
    is_dense_convolution,
    replace_value,
)
from edgejscc.quantization.regions import map_nodes_to_regions
from edgejscc.runtime.backends.base import SHUFFLES_KEY


class _Operation(NamedTuple):
    """One node of a chain. Its first input is the previous result; `operands` are the others."""

    op_type: str
    operands: Sequence[Any] = ()
    attributes: Mapping[str, Any] = {}


_TO_NHWC = _Operation("Transpose", attributes={"perm": [0, 2, 3, 1]})
_TO_NCHW = _Operation("Transpose", attributes={"perm": [0, 3, 1, 2]})
# ONNX Runtime cannot move a transpose across this, or merge two into one that is six times slower.
_FLATTEN_ROWS = _Operation("Flatten", attributes={"axis": 2})


def _make_shuffle_chain(block_size: int, channel_count: int) -> list[_Operation]:
    """Return a DepthToSpace in NHWC. With `block_size` 1, it only pins the layout change."""
    chain = [_TO_NHWC, _FLATTEN_ROWS]
    if block_size > 1:
        block_shape = np.array([0, -1, block_size, block_size * channel_count], np.int64)
        swap_rows = _Operation("Transpose", attributes={"perm": [0, 2, 1, 3]})
        chain += [_Operation("Reshape", [block_shape]), swap_rows, _FLATTEN_ROWS]
    return [
        *chain,
        _Operation("Reshape", [np.array([0, -1, channel_count], np.int64)]),
        _Operation("Unsqueeze", [np.array([0], np.int64)]),
        _TO_NCHW,
    ]


def _make_pointwise_chain(node: ir.Node) -> list[_Operation]:
    """Return a 1x1 convolution as a matrix product in NHWC, or [] for any other convolution."""
    kernel, is_padded = get_constant(node, 1), any(node.attributes.get_ints("pads", ()))
    if kernel is None or kernel.shape[2:] != (1, 1) or is_padded or not is_dense_convolution(node):
        return []
    product = _Operation("MatMul", [kernel[:, :, 0, 0].T.copy()])
    return [_TO_NHWC, product, *(_Operation("Add", [bias]) for bias in node.inputs[2:]), _TO_NCHW]


def _get_channel_count(value: ir.Value) -> int | None:
    """Return C for an intermediate tensor of shape 1 x C x H x W with a static C, else None."""
    shape = value.shape
    if value.is_graph_output() or not shape or shape[0] != 1:
        return None
    channel_count = shape[1]
    return channel_count if isinstance(channel_count, int) else None


def _replace_with_chain(
    graph: ir.Graph, node: ir.Node, value: ir.Value, chain: Sequence[_Operation]
) -> None:
    """Replace the output of `node` with the result of applying `chain` to `value`."""
    output_name = get_name(node.outputs[0])
    for step, (op_type, operands, attributes) in enumerate(chain, start=1):
        name = output_name if step == len(chain) else f"{output_name}.step{step}"
        inputs = [
            item if isinstance(item, ir.Value) else add_constant(graph, f"{name}.operand", item)
            for item in operands
        ]
        value = insert_node(node, op_type, [value, *inputs], name, **attributes)
    replace_value(node.outputs[0], value)


class ConvertToChannelsLast(GraphPass):
    """Rewrite the floating-point operators of an INT8 graph for ONNX Runtime's NHWC layout.

    Args:
        annotated: The graph before quantization. Convolutions inside its regions are not
            rewritten, even if they stay in floating point.
    """

    def __init__(self, annotated: ir.Model) -> None:
        region_nodes = map_nodes_to_regions(annotated)
        self._convolutions_outside_regions = {
            node.outputs[0].name
            for node in annotated.graph
            if node.op_type == "Conv" and node not in region_nodes
        }

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place, and list its shuffles in the metadata."""
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        shuffles = []
        for node in list(model.graph):
            output, attributes = node.outputs[0], node.attributes
            if chain := self._make_chain(node):
                _replace_with_chain(model.graph, node, get_input(node), chain)
                continue
            if node.op_type == "DepthToSpace" and attributes.get_string("mode", "DCR") == "DCR":
                block_size = attributes["blocksize"].as_int()
            elif self._starts_residual_path(node):
                block_size = 1
            else:
                continue
            if channel_count := _get_channel_count(output):
                value = get_input(node)
                if node.op_type == "Conv":
                    name = f"{output.name}.planar"
                    value = insert_node(node, "Conv", node.inputs, name, **attributes)
                chain = _make_shuffle_chain(block_size, channel_count)
                _replace_with_chain(model.graph, node, value, chain)
                shuffles.append((value.name, output.name, block_size))
        model.metadata_props[SHUFFLES_KEY] = json.dumps(shuffles)

    def _make_chain(self, node: ir.Node) -> list[_Operation]:
        """Return a faster equivalent of `node` that contains no shuffle, or []."""
        if self._is_convolution_outside_regions(node):
            return _make_pointwise_chain(node)
        if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
            # ONNX Runtime dequantizes a tensor once per use.
            return [_Operation("Pow", [np.float32(2)])]
        if node.op_type == "ReduceMean" and list(node.attributes.get_ints("axes", ())) == [2, 3]:
            # In NHWC, ONNX Runtime parallelizes only the reduction over the width.
            return [
                _Operation("ReduceMean", attributes={"axes": [3]}),
                _Operation("ReduceMean", attributes=node.attributes),
            ]
        return []

    def _is_convolution_outside_regions(self, node: ir.Node) -> bool:
        return node.op_type == "Conv" and node.outputs[0].name in self._convolutions_outside_regions

    def _starts_residual_path(self, node: ir.Node) -> bool:
        """Return whether `node` is a float Conv that feeds both a residual path and NHWC layers."""
        consumers = node.outputs[0].consumers()
        if node.op_type != "Conv" or get_constant(node, 1) is None or len(consumers) < 2:
            return False
        return any(
            consumer.op_type == "QuantizeLinear"
            or any(map(self._is_convolution_outside_regions, consumer.outputs[0].consumers()))
            for consumer in consumers
        )

"""Quantization points and regions of an annotated graph.

A *quantization point* is a tensor that may be quantized. A *region* is the subgraph between its
first and last point, and is the unit that runs in reduced precision.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from edgejscc.graphs import (
    ANNOTATION_DOMAIN,
    CONVOLUTION_OPS,
    MATRIX_OPS,
    get_constant,
    get_input,
    get_name,
    get_producer,
    is_annotation,
    replace_value,
)

ANNOTATION_OP = "Site"
FUSED_ACTIVATIONS = ("Relu", "Clip")
# The operators between attention's two products and its Softmax: scaling, biases and masks.
_ATTENTION_OPS = ("Add", "Cast", "Div", "Identity", "Mul", "Reshape", "Sub", "Where")


class QuantizationPoint(NamedTuple):
    """The contents of one annotation node.

    Attributes:
        name: The key of its scale in `QuantizationConfig.scales`.
        region: The name of its region.
        signed: Whether the tensor may be negative.
        input_name: The tensor before quantization.
        output_name: The tensor after dequantization.
    """

    name: str
    region: str
    signed: bool
    input_name: str
    output_name: str

    @property
    def max_quantized_value(self) -> int:
        """The largest 8-bit integer that represents the tensor."""
        return 127 if self.signed else 255


def make_annotation_attributes(name: str, region: str, signed: bool) -> dict[str, Any]:
    """Return the attributes of the annotation node for a `QuantizationPoint` with these fields."""
    return {"site": name, "region": region, "signed": int(signed)}


def parse_annotation(node: ir.Node) -> QuantizationPoint:
    """Return the quantization point of the annotation `node`."""
    return QuantizationPoint(
        name=node.attributes["site"].as_string(),
        region=node.attributes["region"].as_string(),
        signed=bool(node.attributes["signed"].as_int()),
        input_name=get_name(node.inputs[0]),
        output_name=get_name(node.outputs[0]),
    )


def group_points_by_region(annotated: ir.Model) -> dict[str, list[QuantizationPoint]]:
    """Return each region's points in execution order, from its input to its output."""
    regions = defaultdict(list)
    for point in map(parse_annotation, filter(is_annotation, annotated.graph)):
        regions[point.region].append(point)
    return dict(regions)


def map_nodes_to_regions(annotated: ir.Model) -> dict[ir.Node, str]:
    """Return the region name of each node on a path from a region's first point to its last."""
    nodes = list(annotated.graph)
    indices = {get_name(node.outputs[0]): index for index, node in enumerate(nodes)}
    node_regions = {}
    for region, points in group_points_by_region(annotated).items():
        first, last = indices[points[0].output_name], indices[points[-1].output_name]
        candidates = nodes[first + 1 : last]
        descendants = {nodes[first]}
        for node in candidates:
            if descendants.intersection(node.predecessors()):
                descendants.add(node)
        ancestors = {nodes[last]}
        for node in reversed(candidates):
            if node in descendants and ancestors.intersection(node.successors()):
                ancestors.add(node)
                node_regions[node] = region
    return node_regions


def find_entry_points(annotated: ir.Model) -> dict[str, list[QuantizationPoint]]:
    """Return the points through which tensors enter each region. Attention has two."""
    inner_names = {get_name(node.outputs[0]) for node in map_nodes_to_regions(annotated)}
    return {
        region: [point for point in points[:-1] if point.output_name not in inner_names]
        for region, points in group_points_by_region(annotated).items()
    }


def find_matrix_regions(annotated: ir.Model) -> set[str]:
    """Return the names of the regions that contain a dense layer or an attention product."""
    node_regions = map_nodes_to_regions(annotated)
    return {region for node, region in node_regions.items() if node.op_type in MATRIX_OPS}


def _make_annotation(name: str, region: str, value: ir.Value | None, output_name: str) -> ir.Node:
    signed = value is None or not get_producer(value, "Softmax")
    attributes = make_annotation_attributes(name, region, signed)
    return ir.node(
        ANNOTATION_OP, [value], attributes, domain=ANNOTATION_DOMAIN, outputs=[ir.val(output_name)]
    )


def _find_region_end(layer: ir.Node) -> ir.Node:
    """Return the fusable activation or bias that alone consumes `layer`, or else `layer`."""
    output = layer.outputs[0]
    if len(output.uses()) == 1 and not output.is_graph_output():
        ((consumer, index),) = output.uses()
        if layer.op_type in CONVOLUTION_OPS:
            is_fused = index == 0 and consumer.op_type in FUSED_ACTIVATIONS
        else:
            bias = get_constant(consumer, 1 - index) if consumer.op_type == "Add" else None
            is_fused = bias is not None and bias.ndim == 1
        if is_fused:
            return consumer
    return layer


def _is_convolution(node: ir.Node) -> bool:
    weight = get_constant(node, 1) if node.op_type in CONVOLUTION_OPS else None
    return weight is not None and weight.ndim == 4


def _is_dense_layer(node: ir.Node) -> bool:
    """Return whether `node` is `nn.Linear`: a product with a constant matrix, and a bias vector."""
    weight = get_constant(node, 1) if node.op_type in MATRIX_OPS else None
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return False
    attributes, bias = node.attributes, get_constant(node, 2)
    output_count = weight.shape[0 if attributes.get_int("transB") else 1]
    has_bias_vector = bias is not None and bias.shape == (output_count,)
    return (
        (len(node.inputs) == 2 or has_bias_vector)
        and not attributes.get_int("transA")
        and attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
    )


def _find_attention_products(graph: ir.Graph) -> list[ir.Node]:
    """Return the products of two activations that feed a Softmax or consume one."""

    def is_near_softmax(
        node: ir.Node, get_neighbors: Callable[[ir.Node], Iterable[ir.Node]], max_depth: int = 6
    ) -> bool:
        return max_depth > 0 and any(
            neighbor.op_type == "Softmax"
            or (
                neighbor.op_type in _ATTENTION_OPS
                and is_near_softmax(neighbor, get_neighbors, max_depth - 1)
            )
            for neighbor in get_neighbors(node)
        )

    return [
        node
        for node in graph
        if node.op_type == "MatMul"
        and get_constant(node, 0) is None
        and get_constant(node, 1) is None
        and any(is_near_softmax(node, step) for step in (ir.Node.successors, ir.Node.predecessors))
    ]


def _annotate_layer(layer: ir.Node, region: str, input_points: tuple[str, ...]) -> None:
    """Make `layer` a region, with one point in `input_points` for each of its leading inputs."""
    for index, point in enumerate(input_points):
        name = f"{region}.{point}"
        annotation = _make_annotation(name, region, get_input(layer, index), name)
        layer.prepend(annotation)
        layer.replace_input_with(index, annotation.outputs[0])

    # The annotation takes over the tensor's name, which may be that of a graph output.
    end, output_name = _find_region_end(layer), f"{region}.output"
    output = end.outputs[0]
    last = _make_annotation(output_name, region, None, get_name(output))
    end.append(last)
    replace_value(output, last.outputs[0])
    output.name = output_name
    last.replace_input_with(0, output)


def add_default_annotations(model: ir.Model, component: str) -> None:
    """Make each layer a region, unless `model` has annotations.

    Args:
        model: A traced graph, which is modified in place.
        component: The prefix of the region names. A 2-D convolution with its activation is
            `{component}.conv{index}`, a dense layer `{component}.dense{index}`, and each product
            of an attention layer `{component}.attention{index}`.
    """
    if any(map(is_annotation, model.graph)):
        return
    for layer_type, layers, input_points in (
        ("conv", list(filter(_is_convolution, model.graph)), ("input",)),
        ("dense", list(filter(_is_dense_layer, model.graph)), ("input",)),
        ("attention", _find_attention_products(model.graph), ("left", "right")),
    ):
        for index, layer in enumerate(layers):
            _annotate_layer(layer, f"{component}.{layer_type}{index}", input_points)

"""Graph passes for TensorRT's parser and kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.graphs import (
    CONVOLUTION_OPS,
    GraphPass,
    add_constant,
    get_input,
    get_name,
    get_producer,
    insert_node,
    is_annotation,
    replace_value,
)
from edgejscc.quantization.qdq import add_qdq_parameters, insert_qdq_pair
from edgejscc.quantization.regions import (
    FUSED_ACTIVATIONS,
    group_points_by_region,
    parse_annotation,
)

# TensorRT 8.6 converts int64 constants to int32.
_MAX_SLICE_END = 2**31 - 1


class ExpandShapeRanges(GraphPass):
    """Replace Shape's `start` and `end`, which TensorRT before 10.0 ignores, with a Slice."""

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        for node in [node for node in model.graph if node.op_type == "Shape" and node.attributes]:
            name = get_name(node.outputs[0])
            bounds = [
                add_constant(model.graph, f"{name}.{key}", np.array([index], np.int64))
                for key, index in (
                    ("start", node.attributes.get_int("start", 0)),
                    ("end", node.attributes.get_int("end", _MAX_SLICE_END)),
                )
            ]
            shape = insert_node(node, "Shape", node.inputs, f"{name}.full")
            replace_value(node.outputs[0], insert_node(node, "Slice", [shape, *bounds], name))


def _is_convolution_output(value: ir.Value) -> bool:
    while activation := get_producer(value, *FUSED_ACTIVATIONS):
        value = get_input(activation)
    return get_producer(value, *CONVOLUTION_OPS) is not None


@dataclass
class QuantizeConvolutionOutputs(GraphPass):
    """Add a Q/DQ pair to each convolution output inside an INT8 region that has none.

    TensorRT's INT8 convolution writes FP32 unless a QuantizeLinear follows it. A region's last
    point stays FP32, since it joins the FP32 graph. The pass runs after `InsertQdq`.
    """

    config: QuantizationConfig

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to the annotated `model` in place."""
        interior_points = {
            point
            for region, points in group_points_by_region(model).items()
            if region in self.config.regions
            for point in points[:-1]
        }
        for node in list(filter(is_annotation, model.graph)):
            point, value = parse_annotation(node), get_input(node)
            if point not in interior_points or not _is_convolution_output(value):
                continue
            # TensorRT has only signed INT8, so an unsigned tensor keeps every second level.
            scale = np.float32(self.config.scales[point.name] * (1 if point.signed else 2))
            name = point.output_name
            parameters = add_qdq_parameters(model.graph, name, scale, np.int8(0))
            replace_value(node.outputs[0], insert_qdq_pair(node, value, name, parameters))

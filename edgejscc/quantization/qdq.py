"""INT8 conversion: QuantizeLinear and DequantizeLinear (Q/DQ) pairs in the selected regions."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.graphs import (
    MAC_OPS,
    MATRIX_OPS,
    GraphPass,
    RemoveAnnotations,
    add_constant,
    get_constant,
    get_input,
    get_name,
    get_producer,
    insert_node,
    is_annotation,
    replace_value,
    run_passes,
)
from edgejscc.quantization.regions import FUSED_ACTIVATIONS, map_nodes_to_regions, parse_annotation
from edgejscc.runtime.backends.base import (
    MAX_UNSATURATED_WEIGHT,
    OPTIONAL_BF16_QDQ_KEY,
    OPTIONAL_QDQ_KEY,
    SEVEN_BIT_WEIGHTS,
)

MAX_7_BIT_WEIGHT = 63
# In 7-bit scales. FP16 storage moves a weight and its channel's peak by up to 0.031 each.
_GRID_TOLERANCE = 0.07
_FP16_SUBNORMAL_SPACING = 2**-24
# Half of the int32 range, which leaves the other half to the accumulated products.
_MAX_QUANTIZED_BIAS = 2**30


def get_output_axis(layer: ir.Node) -> int:
    """Return the axis of the weight of `layer` that indexes its output channels."""
    return 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1


def get_weight_name(layer: ir.Node) -> str:
    """Return the tensor name of the dequantized weight of `layer`."""
    return f"{get_name(layer.outputs[0])}.weight"


def select_weight_scales(weight: NDArray[Any], peaks: NDArray[Any]) -> NDArray[Any]:
    """Return the 7-bit scales, `peaks` / 63, if `weight` lies on that grid, else `peaks` / 127.

    Args:
        weight: A float32 convolution kernel or matrix.
        peaks: The largest magnitude of each output channel. It broadcasts against `weight`.
    """
    peaks = np.maximum(peaks, 1e-8)
    scales = peaks / np.float32(MAX_7_BIT_WEIGHT)
    errors = np.abs(weight - np.rint(weight / scales) * scales)
    is_on_grid = np.all(errors <= _GRID_TOLERANCE * scales + _FP16_SUBNORMAL_SPACING)
    return scales if is_on_grid else peaks / np.float32(127)


def _find_quantized_factors(graph: ir.Graph, quantized: Collection[ir.Value]) -> set[ir.Value]:
    """Return the tensors in `quantized` that a Mul node multiplies by another one."""
    products = ({get_input(n, 0), get_input(n, 1)} for n in graph if n.op_type == "Mul")
    return {
        factor
        for factors in products
        if len(factors.intersection(quantized)) == 2
        for factor in factors
    }


def _skip_redundant_clip(value: ir.Value, scale: float) -> ir.Value:
    """Return the input of the Clip that computes `value`, if signed INT8 saturates before it."""
    if clip := get_producer(value, "Clip"):
        low, high = get_constant(clip, 1), get_constant(clip, 2)
        if low is not None and high is not None and np.minimum(-low, high) >= 128 * scale:
            return get_input(clip)
    return value


def add_qdq_parameters(graph: ir.Graph, name: str, scale: Any, zero_point: Any) -> list[ir.Value]:
    """Register the scale and the zero point of the tensor `name` as initializers of `graph`."""
    return [
        add_constant(graph, f"{name}.scale", scale),
        add_constant(graph, f"{name}.zero", zero_point),
    ]


def insert_qdq_pair(
    before: ir.Node, value: ir.Value, name: str, parameters: list[ir.Value], **axis: int
) -> ir.Value:
    """Insert a Q/DQ pair on `value` before the node `before`. Return its output, named `name`."""
    value = insert_node(before, "QuantizeLinear", [value, *parameters], f"{name}.levels", **axis)
    return insert_node(before, "DequantizeLinear", [value, *parameters], name, **axis)


class _QdqBuilder:
    """Inserts the Q/DQ nodes of one graph. Nodes must be visited in execution order."""

    def __init__(self, graph: ir.Graph, for_tensorrt: bool) -> None:
        self.graph, self.for_tensorrt = graph, for_tensorrt
        self.activation_scales: dict[str, float] = {}

    def quantize_activation(self, annotation: ir.Node, scale: float, is_factor: bool) -> None:
        """Replace `annotation` with a Q/DQ pair. `is_factor` marks an operand of an integer Mul."""
        point, value = parse_annotation(annotation), get_input(annotation)
        is_right_operand = any(
            node.op_type == "MatMul" and index == 1 for node, index in annotation.outputs[0].uses()
        )
        if self.for_tensorrt and not point.signed:
            scale *= 2  # TensorRT has only signed values.
        elif is_right_operand and not self.for_tensorrt:
            scale *= point.max_quantized_value / MAX_7_BIT_WEIGHT  # It has the role of a weight.
        self.activation_scales[point.output_name] = scale
        if self.activation_scales.get(point.input_name) == scale:
            return  # The preceding region has already quantized this tensor.
        # x86 convolutions multiply uint8 by int8, but a zero point only slows a Mul down.
        # After a ReLU, a zero point of 0 lets the backend fuse the ReLU into the quantization.
        may_be_negative = point.signed and not get_producer(value, "Relu")
        zero_point: np.generic = np.uint8(128 if may_be_negative else 0)
        if self.for_tensorrt or is_right_operand or (is_factor and may_be_negative):
            zero_point = np.int8(0)
        if point.signed:
            value = _skip_redundant_clip(value, scale)
        parameters = add_qdq_parameters(
            self.graph, point.output_name, np.float32(scale), zero_point
        )
        result = insert_qdq_pair(annotation, value, point.output_name, parameters)
        replace_value(annotation.outputs[0], result)

    def quantize_weights(self, node: ir.Node) -> None:
        """Quantize the weight of the layer `node` per output channel, and its bias."""
        weight, name = get_constant(node, 1), get_weight_name(node)
        if weight is None:
            return  # An attention product has none.
        is_transposed = node.op_type == "ConvTranspose"
        output_axis = get_output_axis(node)
        input_axes = tuple(axis for axis in range(weight.ndim) if axis != output_axis)
        peaks = np.abs(weight).max(axis=input_axes, keepdims=True)
        if is_transposed and self.for_tensorrt:
            # TensorRT versions disagree on the channel axis, so use one scale for the tensor.
            peaks = peaks.max(keepdims=True)
        scales = select_weight_scales(weight, peaks)
        if self.for_tensorrt:
            scales = scales.squeeze()
            parameters = add_qdq_parameters(
                self.graph, name, scales, np.zeros(scales.shape, np.int8)
            )
            axis = 0 if is_transposed else output_axis
            result = insert_qdq_pair(node, get_input(node, 1), name, parameters, axis=axis)
        else:
            if node.op_type in MATRIX_OPS:
                # OpenVINO's load-time reduction to 7 bits covers only convolutions.
                scales = np.maximum(peaks, 1e-8) / np.float32(MAX_7_BIT_WEIGHT)
            if not is_transposed and (bias := get_constant(node, 2)) is not None:
                scales = self._quantize_bias(node, bias, scales)
            quantized = np.rint(weight / scales).astype(np.int8)
            result = self._insert_dequantize(node, name, quantized, scales.ravel(), output_axis)
        node.replace_input_with(1, result)

    def _quantize_bias(
        self, node: ir.Node, bias: NDArray[Any], weight_scales: NDArray[Any]
    ) -> NDArray[Any]:
        """Store `bias` as int32. Return `weight_scales`, increased where it would overflow."""
        input_scale = np.float32(self.activation_scales[get_name(node.inputs[0])])
        min_scales = np.abs(bias) / input_scale / _MAX_QUANTIZED_BIAS
        weight_scales = np.maximum(weight_scales, min_scales.reshape(weight_scales.shape))
        scales = weight_scales.ravel() * input_scale
        quantized = np.rint(bias / scales).astype(np.int32)
        name = f"{get_name(node.outputs[0])}.bias"
        node.replace_input_with(2, self._insert_dequantize(node, name, quantized, scales, 0))
        return weight_scales

    def _insert_dequantize(
        self, before: ir.Node, name: str, quantized: NDArray[Any], scales: NDArray[Any], axis: int
    ) -> ir.Value:
        value = add_constant(self.graph, f"{name}.levels", quantized)
        parameters = add_qdq_parameters(
            self.graph, name, scales, np.zeros(len(scales), quantized.dtype)
        )
        return insert_node(before, "DequantizeLinear", [value, *parameters], name, axis=axis)


@dataclass
class InsertQdq(GraphPass):
    """Quantize the activations and weights of an annotated graph.

    Attributes:
        config: The regions to quantize, and the scale of each of their points.
        for_tensorrt: If False, write unsigned activations and integer weights, as CPU backends
            require. If True, quantize only the inputs of layers, as signed values, and keep
            float weights behind Q/DQ pairs, as TensorRT requires.
    """

    config: QuantizationConfig
    for_tensorrt: bool = False

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        layers = {
            node: region
            for node, region in map_nodes_to_regions(model).items()
            if region in self.config.regions and node.op_type in MAC_OPS
        }
        layer_inputs = {value for node in layers for value in node.inputs[:2]}
        # Every backend has integer matrix products with a floating-point result.
        matrix_regions = {layers[node] for node in layers if node.op_type in MATRIX_OPS}
        points = {n.outputs[0]: parse_annotation(n) for n in filter(is_annotation, model.graph)}
        scales = {
            value: self.config.scales[point.name]
            for value, point in points.items()
            if point.region in self.config.regions
            and (value in layer_inputs or not (self.for_tensorrt or point.region in matrix_regions))
        }
        factors = _find_quantized_factors(model.graph, scales) - layer_inputs
        builder = _QdqBuilder(model.graph, self.for_tensorrt)
        for node in list(model.graph):
            if (output := node.outputs[0]) in scales:
                builder.quantize_activation(node, scales[output], is_factor=output in factors)
            elif node in layers:
                builder.quantize_weights(node)


def _find_unfused_source(value: ir.Value) -> ir.Value:
    """Follow `value` back through Q/DQ nodes and fusable activations."""
    while producer := get_producer(value, "QuantizeLinear", "DequantizeLinear", *FUSED_ACTIVATIONS):
        value = get_input(producer)
    return value


def _find_integer_kernels(graph: ir.Graph) -> dict[ir.Node, NDArray[np.int8]]:
    """Return the INT8 kernel of each layer that has one."""
    return {
        node: kernel
        for node in graph
        if node.op_type in MAC_OPS
        and (dequantize := get_producer(get_input(node, 1), "DequantizeLinear"))
        and (kernel := get_constant(dequantize, 0)) is not None
    }


def _may_saturate(node: ir.Node, kernel: NDArray[np.int8]) -> bool:
    """Return whether the layer can overflow an int16 sum of two products."""
    group_count = node.attributes.get_int("group", 1)
    accumulates_in_int32 = group_count != 1 and kernel.shape[:2] == (group_count, 1)
    return not accumulates_in_int32 and bool(np.abs(kernel).max() > MAX_UNSATURATED_WEIGHT)


class WriteInt8Metadata(GraphPass):
    """Record which Q/DQ pairs a backend may skip, and whether all weights fit in 7 bits.

    `runtime/backends/base.py` defines the keys. The graph must have no annotations.
    """

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        # The output of each Q/DQ pair on an activation, mapped to its input.
        pairs = {
            node.outputs[0]: get_input(quantize)
            for node in model.graph
            if node.op_type == "DequantizeLinear"
            and (quantize := get_producer(get_input(node), "QuantizeLinear"))
        }
        kernels = _find_integer_kernels(model.graph)
        dense_inputs = {
            get_input(node)
            for node, kernel in kernels.items()
            if get_input(node) in pairs
            and (node.attributes.get_int("group", 1) == 1 or kernel.shape[1] != 1)
        }
        # A bf16 depthwise layer cannot quantize its output in the same kernel. One that feeds a
        # dense integer layer is therefore faster in INT8.
        dense_sources = set(map(_find_unfused_source, dense_inputs))
        fused_inputs = {get_input(node) for node in kernels if node.outputs[0] in dense_sources}
        factors = _find_quantized_factors(model.graph, pairs)
        operands = {v for node in model.graph if node.op_type == "MatMul" for v in node.inputs}
        for key, required in (
            (OPTIONAL_QDQ_KEY, set(map(get_input, kernels)) | factors | operands),
            (OPTIONAL_BF16_QDQ_KEY, dense_inputs | fused_inputs | operands),
        ):
            optional = [(pairs[value].name, value.name) for value in pairs if value not in required]
            model.metadata_props[key] = json.dumps(optional)
        if not any(_may_saturate(node, kernel) for node, kernel in kernels.items()):
            model.metadata_props[SEVEN_BIT_WEIGHTS] = "true"


def get_int8_passes(config: QuantizationConfig) -> list[GraphPass]:
    """Return the passes that convert an annotated graph to INT8 for the CPU backends."""
    return [InsertQdq(config), RemoveAnnotations(), WriteInt8Metadata()]


def convert_to_int8(annotated: ir.Model, config: QuantizationConfig) -> onnx.ModelProto:
    """Return `annotated` with the regions of `config` in INT8, and no layout optimization."""
    return run_passes(annotated, get_int8_passes(config))

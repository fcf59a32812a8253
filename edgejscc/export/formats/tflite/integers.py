"""Translation rules for Q/DQ nodes. An operator between a DQ and a Q becomes an INT8 one."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from edgejscc.export.formats.tflite.tensors import (
    FLOAT,
    INT8,
    INT32,
    QuantizationParameters,
    Tensor,
    make_constant,
)
from edgejscc.export.formats.tflite.values import Node, Rule, Value

# The index of the activation input. The weight is at index 1, and the bias is last.
_CONVOLUTIONS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "TRANSPOSE_CONV": 2}
_FUSED_ACTIVATIONS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
_MOVEMENT_OPERATORS = ("PAD", "RESHAPE", "SLICE", "TRANSPOSE")


def _find_int8_source(x: Tensor) -> Tensor | None:
    """Return the INT8 equivalent of `x`, if only data movement follows its dequantization."""
    if x.operator == "DEQUANTIZE" and x.inputs[0].dtype == INT8:
        return x.inputs[0]
    if x.operator in _MOVEMENT_OPERATORS and (source := _find_int8_source(x.inputs[0])):
        return replace(
            x, dtype=INT8, quantization=source.quantization, inputs=(source, *x.inputs[1:])
        )
    return None


def _add_dequantize(quantized: Tensor) -> Tensor:
    return Tensor(quantized.shape, FLOAT, "DEQUANTIZE", (quantized,))


def _add_quantize(x: Tensor, quantization: QuantizationParameters) -> Tensor:
    source = _find_int8_source(x) or x
    if source.operator == "QUANTIZE" and source.quantization != quantization:
        source = source.inputs[0]  # quantize once instead of twice
    if source.quantization == quantization:
        return source
    return Tensor(x.shape, INT8, "QUANTIZE", (source,), quantization=quantization)


def _quantize_constant(
    x: Tensor, scales: NDArray[np.float32], axis: int, dtype: np.dtype[np.integer]
) -> Tensor:
    scale_shape = [-1 if index == axis else 1 for index in range(len(x.shape))]
    quantized = np.rint(np.asarray(x.data, np.float64) / scales.reshape(scale_shape))
    quantized = quantized.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return make_constant(
        quantized.astype(dtype), QuantizationParameters(tuple(scales.tolist()), 0, axis)
    )


def compress_depthwise_weight(weight: Tensor) -> Tensor:
    """Store a float operator's weight as INT8 if it has quantization parameters."""
    if weight.quantization is None:
        return weight
    scales = np.array(weight.quantization.scales, FLOAT)
    return _add_dequantize(_quantize_constant(weight, scales, 3, INT8))


def _convert_convolution(x: Tensor, quantization: QuantizationParameters) -> Tensor | None:
    input_index, inputs = _CONVOLUTIONS[str(x.operator)], list(x.inputs)
    source, weight = _find_int8_source(inputs[input_index]), inputs[1]
    if source is None or weight.quantization is None:
        return None
    scales = np.array(weight.quantization.scales, FLOAT)
    inputs[input_index] = source
    inputs[1] = _quantize_constant(
        weight, scales, 3 if x.operator == "DEPTHWISE_CONV_2D" else 0, INT8
    )
    input_scale = cast(QuantizationParameters, source.quantization).scales[0]
    inputs[-1] = _quantize_constant(inputs[-1], scales * input_scale, 0, INT32)
    return replace(x, dtype=INT8, quantization=quantization, inputs=tuple(inputs))


def _convert_to_int8_operator(x: Tensor, quantization: QuantizationParameters) -> Tensor | None:
    """Return `x` as the output of an INT8 operator, or None if that is not possible."""
    if x.operator in _CONVOLUTIONS:
        return _convert_convolution(x, quantization)
    if x.operator in ("MUL", "LEAKY_RELU"):
        sources = tuple(filter(None, map(_find_int8_source, x.inputs)))
        are_all_int8 = len(sources) == len(x.inputs)
        return (
            replace(x, dtype=INT8, quantization=quantization, inputs=sources)
            if are_all_int8
            else None
        )
    # Clamps and slices commute with quantization.
    if x.operator not in (*_FUSED_ACTIVATIONS, "MAXIMUM", "MINIMUM", "SLICE"):
        return None
    if not (inner := _convert_to_int8_operator(x.inputs[0], quantization)):
        return None
    if x.operator in _FUSED_ACTIVATIONS and inner.operator in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        activation = {"fusedActivationFunction": _FUSED_ACTIVATIONS[x.operator]}
        return replace(inner, options={**inner.options, **activation})
    return _add_quantize(replace(x, inputs=(_add_dequantize(inner), *x.inputs[1:])), quantization)


def _translate_quantize(node: Node) -> Value:
    zero_point = node.get_constant(2, np.uint8(0))
    # TFLite's values are signed, so an unsigned zero point shifts down by 128.
    offset = 128 if zero_point.dtype == np.uint8 else 0
    quantization = QuantizationParameters(
        (node.get_constant(1).item(),), zero_point.item() - offset
    )
    x = node.x.tensor
    return Value(
        _convert_to_int8_operator(x, quantization) or _add_quantize(x, quantization), node.x.order
    )


def _translate_dequantize(node: Node) -> Value:
    if node.x.tensor.data is None:
        return Value(_add_dequantize(node.x.tensor), node.x.order)
    scales, axis = node.get_constant(1), node.attributes.get("axis", 1)
    scale_shape = [-1 if index == axis else 1 for index in range(node.x.rank)]
    weights = (node.get_constant(0) * scales.reshape(scale_shape)).astype(FLOAT)
    return Value(make_constant(weights, QuantizationParameters(tuple(scales.ravel().tolist()))))


RULES: dict[str, Rule] = {
    "QuantizeLinear": _translate_quantize,
    "DequantizeLinear": _translate_dequantize,
}

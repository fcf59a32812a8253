"""Translation rules for convolutions, pooling, resizing and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgejscc.export.formats.tflite.arithmetic import add, multiply
from edgejscc.export.formats.tflite.integers import compress_depthwise_weight
from edgejscc.export.formats.tflite.tensors import (
    FLOAT,
    Tensor,
    apply_operator,
    make_constant,
    make_indices,
    pad_tensor,
    reshape_tensor,
)
from edgejscc.export.formats.tflite.values import CHANNELS_LAST, Node, Rule, Value, make_float

_SAME, _VALID = 0, 1
# XNNPACK has no depthwise kernel for more taps, and its fallback is over ten times slower.
_MAX_DEPTHWISE_TAPS = 25
_RESIZE_OPERATORS: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {
    ("nearest", "asymmetric"): ("RESIZE_NEAREST_NEIGHBOR", {}),
    ("linear", "align_corners"): ("RESIZE_BILINEAR", {"alignCorners": True}),
    ("linear", "half_pixel"): ("RESIZE_BILINEAR", {"halfPixelCenters": True}),
    ("linear", "pytorch_half_pixel"): ("RESIZE_BILINEAR", {"halfPixelCenters": True}),
}


def _get_output_shape(node: Node) -> list[int]:
    if node.x.rank != 4:
        raise node.make_error(f"{node.x.rank - 2} spatial axes")
    return [node.shapes[0][axis] for axis in CHANNELS_LAST]


def _get_hw_attribute(node: Node, name: str, default: int) -> Sequence[int]:
    """Return an attribute's (height, width) values. For `pads`, these are (top, left)."""
    return list(node.attributes.get(name, (default, default)))[:2]


def _prepare_window(
    node: Node, size: Sequence[int], fill: float = 0
) -> tuple[Tensor, dict[str, Any]]:
    """Return a sliding window's input and options. Pads explicitly unless SAME is equivalent."""
    x, strides = node.x.to_tensor(CHANNELS_LAST), _get_hw_attribute(node, "strides", 1)
    padding, is_same = [], True
    for length, count, taps, stride, dilation, before in zip(
        node.x.shape[2:],
        node.shapes[0][2:],
        size,
        strides,
        _get_hw_attribute(node, "dilations", 1),
        _get_hw_attribute(node, "pads", 0),
        strict=True,
    ):
        total_padding = (count - 1) * stride + (taps - 1) * dilation + 1 - length
        padding.append((before, max(total_padding - before, 0)))
        is_same &= count == math.ceil(length / stride) and before == max(total_padding, 0) // 2
    options = {
        "padding": _SAME if is_same else _VALID,
        "strideH": strides[0],
        "strideW": strides[1],
    }
    return x if is_same else pad_tensor(x, [(0, 0), *padding, (0, 0)], fill), options


def _get_bias(node: Node, channels: int) -> Tensor:
    return node.inputs[2].tensor if 2 in node.inputs else make_constant(np.zeros(channels, FLOAT))


def _convert_to_2d(node: Node) -> Node:
    """Return a 1-D convolution as a 2-D one of height 1."""
    inputs, attributes = dict(node.inputs), dict(node.attributes)
    for index in (0, 1):
        first, second, length = inputs[index].shape
        inputs[index] = inputs[index].reshape((first, second, 1, length))
    for name, neutral in ("strides", 1), ("dilations", 1), ("pads", 0):
        attributes[name] = [neutral, attributes.get(name, [neutral])[0]]
    batch, channels, length = node.shapes[0]
    return replace(
        node, inputs=inputs, attributes=attributes, shapes=[(batch, channels, 1, length)]
    )


def _split_depthwise(convolution: Tensor) -> Value:
    """Split a depthwise convolution into a sum of dilated ones with two kernel rows each.

    The sum stays in floating point even in INT8, where quantizing its terms would add noise.
    """
    x, weight, bias = convolution.inputs
    stored_weight = weight.inputs[0] if weight.operator else weight
    center, parts = weight.shape[1] // 2, []
    for offset in range(1, center + 1):
        step = 1 if offset == 1 else 2 * offset  # the first term includes the center row
        rows = np.asarray(stored_weight.data)[:, center - offset : center + offset + 1 : step]
        inputs = [
            x,
            compress_depthwise_weight(make_constant(rows, stored_weight.quantization)),
            bias,
        ]
        options = {**convolution.options, "dilationHFactor": step}
        term = apply_operator("DEPTHWISE_CONV_2D", inputs, convolution.shape, **options)
        parts.append(Value(term, CHANNELS_LAST))
        bias = make_constant(np.zeros(bias.shape, FLOAT))
    return functools.reduce(add, parts)


def _is_too_large_depthwise(node: Node, convolution: Tensor) -> bool:
    rows, columns = node.inputs[1].shape[2:]
    is_plain = (
        _get_hw_attribute(node, "strides", 1) == _get_hw_attribute(node, "dilations", 1) == [1, 1]
    )
    return (
        convolution.operator == "DEPTHWISE_CONV_2D"
        and 2 * columns <= _MAX_DEPTHWISE_TAPS < rows * columns
        and is_plain
        and rows % 2 == 1
        and convolution.options["padding"] == _SAME
        and node.inputs[1].tensor.data is not None
    )


def _translate_conv(node: Node) -> Value:
    if node.x.rank == 3:
        return _translate_conv(_convert_to_2d(node)).reshape(node.shapes[0])
    shape, kernel = _get_output_shape(node), node.inputs[1]
    x, options = _prepare_window(node, kernel.shape[2:])
    options["dilationHFactor"], options["dilationWFactor"] = _get_hw_attribute(node, "dilations", 1)
    if 1 < node.attributes.get("group", 1) == x.shape[3]:
        operator, weight = "DEPTHWISE_CONV_2D", kernel.to_tensor((1, 2, 3, 0))
        options["depthMultiplier"] = shape[3] // x.shape[3]
    else:
        operator, weight = "CONV_2D", kernel.to_tensor(CHANNELS_LAST)
    convolution = apply_operator(operator, [x, weight, _get_bias(node, shape[3])], shape, **options)
    if _is_too_large_depthwise(node, convolution):
        return _split_depthwise(convolution)
    return Value(convolution, CHANNELS_LAST)


def _translate_conv_transpose(node: Node) -> Value:
    """Compute the full output and crop it, since TFLite's padding modes rarely match ONNX's."""
    shape, x = _get_output_shape(node), node.x.to_tensor(CHANNELS_LAST)
    if node.attributes.get("group", 1) != 1 or _get_hw_attribute(node, "dilations", 1) != [1, 1]:
        raise node.make_error("groups or dilation")
    weight = node.inputs[1].to_tensor((1, 2, 3, 0))
    strides, start = _get_hw_attribute(node, "strides", 1), _get_hw_attribute(node, "pads", 0)
    extent = (np.array(x.shape[1:3]) - 1) * strides + weight.shape[1:3]
    # Output padding may exceed the last input's extent, so the input is padded with zeros.
    extra_inputs = np.maximum(-((extent - start - shape[1:3]) // strides), 0)
    x = pad_tensor(x, [(0, 0), *((0, count) for count in extra_inputs.tolist()), (0, 0)])
    full_shape = [shape[0], *(extent + extra_inputs * strides).tolist(), shape[3]]
    inputs = [make_indices(full_shape), weight, x, _get_bias(node, shape[3])]
    options: dict[str, Any] = {"padding": _VALID, "strideH": strides[0], "strideW": strides[1]}
    result = apply_operator("TRANSPOSE_CONV", inputs, full_shape, FLOAT, **options)
    if full_shape != shape:
        result = apply_operator(
            "SLICE", [result, make_indices([0, *start, 0]), make_indices(shape)], shape
        )
    return Value(result, CHANNELS_LAST)


def _translate_pool(node: Node) -> Value:
    shape, size = _get_output_shape(node), node.attributes["kernel_shape"]
    if _get_hw_attribute(node, "dilations", 1) != [1, 1]:
        raise node.make_error("dilation")
    operator, (x, options) = "MAX_POOL_2D", _prepare_window(node, size, -math.inf)
    if node.op_type == "AveragePool":
        padding = [(0, 0), *((pad, pad) for pad in _get_hw_attribute(node, "pads", 0)), (0, 0)]
        skips_padding = np.any(padding) and not node.attributes.get("count_include_pad")
        if skips_padding or node.attributes.get("ceil_mode"):
            raise node.make_error("ceil_mode, or count_include_pad=0")
        operator, x = "AVERAGE_POOL_2D", pad_tensor(node.x.to_tensor(CHANNELS_LAST), padding)
        options["padding"] = _VALID
    options["filterHeight"], options["filterWidth"] = size
    return Value(apply_operator(operator, [x], shape, **options), CHANNELS_LAST)


def _translate_resize(node: Node) -> Value:
    shape, mode = _get_output_shape(node), node.attributes.get("mode", "nearest")
    coordinates = node.attributes.get("coordinate_transformation_mode", "half_pixel")
    if (mode, coordinates) not in _RESIZE_OPERATORS:
        raise node.make_error(f"{mode} interpolation and {coordinates} coordinates")
    operator, options = _RESIZE_OPERATORS[mode, coordinates]
    inputs = [node.x.to_tensor(CHANNELS_LAST), make_indices(shape[1:3])]
    return Value(apply_operator(operator, inputs, shape, **options), CHANNELS_LAST)


def _apply_matmul(left: Value, right: Value, shape: Sequence[int]) -> Value:
    if right.rank != 2:
        return Value(apply_operator("BATCH_MATMUL", [left.to_tensor(), right.to_tensor()], shape))
    rows = math.prod(left.shape[:-1])
    inputs = [
        reshape_tensor(left.to_tensor(), (rows, left.shape[-1])),
        right.to_tensor((1, 0)),
        make_constant(np.zeros(shape[-1], FLOAT)),
    ]
    return Value(apply_operator("FULLY_CONNECTED", inputs, (rows, shape[-1]))).reshape(shape)


def _translate_gemm(node: Node) -> Value:
    left, right = (
        node.inputs[index].transpose((1, 0) if node.attributes.get(flag) else (0, 1))
        for index, flag in enumerate(("transA", "transB"))
    )

    def apply_gain(x: Value, name: str) -> Value:
        return x if (gain := node.attributes.get(name, 1)) == 1 else multiply(x, make_float(gain))

    result = apply_gain(_apply_matmul(left, right, node.shapes[0]), "alpha")
    return add(result, apply_gain(node.inputs[2], "beta")) if 2 in node.inputs else result


RULES: dict[str, Rule] = {
    "AveragePool": _translate_pool,
    "Conv": _translate_conv,
    "ConvTranspose": _translate_conv_transpose,
    "Gemm": _translate_gemm,
    "MatMul": lambda node: _apply_matmul(node.x, node.inputs[1], node.shapes[0]),
    "MaxPool": _translate_pool,
    "Resize": _translate_resize,
}

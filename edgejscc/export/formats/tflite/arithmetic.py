"""Translation rules for elementwise operators, reductions and normalizations."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np
from onnx import helper

from edgejscc.export.formats.tflite.tensors import (
    FLOAT,
    INT32,
    Tensor,
    apply_operator,
    make_indices,
    reshape_tensor,
)
from edgejscc.export.formats.tflite.values import Node, Rule, Value, apply_elementwise, make_float

_ELEMENTWISE_OPERATORS = {
    "Abs": "ABS",
    "Add": "ADD",
    "And": "LOGICAL_AND",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Div": "DIV",
    "Erf": "Erf",  # not in TFLite: rejected at serialization, unless fused into a GELU
    "Exp": "EXP",
    "Floor": "FLOOR",
    "HardSwish": "HARD_SWISH",
    "Log": "LOG",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Relu": "RELU",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sign": "SIGN",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Sub": "SUB",
    "Tanh": "TANH",
}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
}
_REDUCTIONS = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceSum": "SUM",
}
_CLAMP_OPERATORS = {(0.0, math.inf): "RELU", (0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1"}

add = functools.partial(apply_elementwise, "ADD")
multiply = functools.partial(apply_elementwise, "MUL")


def _clamp(x: Value, low: float, high: float) -> Value:
    if name := _CLAMP_OPERATORS.get((low, high)):
        return apply_elementwise(name, x)
    if low == 0:
        x = apply_elementwise("RELU", x)
    elif low > -math.inf:
        x = apply_elementwise("MAXIMUM", x, make_float(low))
    return apply_elementwise("MINIMUM", x, make_float(high)) if high < math.inf else x


def _match_scalar_operation(result: Tensor | None, operator: str, scalar: float) -> Tensor | None:
    """Return x if `result` is `operator` applied to x and `scalar`, and otherwise None."""
    if result is None or result.operator != operator:
        return None
    for x, other in (result.inputs, result.inputs[::-1]):
        if other.data is not None and np.allclose(other.data, scalar):
            return x
    return None


def _translate_mul(node: Node) -> Value:
    """Opset 17 represents GELU as x * (0.5 * (erf(x / sqrt(2)) + 1))."""
    erf = _match_scalar_operation(
        _match_scalar_operation(node.inputs[1].tensor, "MUL", 0.5), "ADD", 1
    )
    if (
        erf
        and erf.operator == "Erf"
        and _match_scalar_operation(erf.inputs[0], "DIV", 2**0.5) is node.x.tensor
    ):
        return apply_elementwise("GELU", node.x)
    return multiply(node.x, node.inputs[1])


def _translate_pow(node: Node) -> Value:
    exponent = node.inputs[1]
    if exponent.tensor.data is None:
        return apply_elementwise("POW", node.x, exponent)
    if exponent.rank == 0 and node.get_constant(1) == 2:
        return multiply(node.x, node.x)
    return apply_elementwise("POW", node.x, make_float(node.get_constant(1)))


def _translate_cast(node: Node) -> Value:
    x, requested = node.x, np.dtype(helper.tensor_dtype_to_np_dtype(node.attributes["to"]))
    dtype = {"f": FLOAT, "i": INT32}.get(requested.kind, requested)
    if dtype == x.tensor.dtype:
        return x
    if x.tensor.operator == "LESS" and dtype == x.tensor.inputs[0].dtype == FLOAT:
        # A steep ramp gives the same mask as LESS and CAST, which XNNPACK does not run.
        smaller, larger = (Value(tensor, x.order) for tensor in x.tensor.inputs)
        ramp = multiply(apply_elementwise("SUB", larger, smaller), make_float(2.0**100))
        return _clamp(ramp, 0, 1)
    return apply_elementwise("CAST", x, dtype=dtype)


def _translate_hard_sigmoid(node: Node) -> Value:
    slope, offset = node.attributes.get("alpha", 0.2), node.attributes.get("beta", 0.5)
    return _clamp(add(multiply(node.x, make_float(slope)), make_float(offset)), 0, 1)


def _translate_softplus(node: Node) -> Value:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    decay = apply_elementwise("EXP", apply_elementwise("NEG", apply_elementwise("ABS", node.x)))
    return add(
        apply_elementwise("RELU", node.x), apply_elementwise("LOG", add(decay, make_float(1)))
    )


def _translate_elu(node: Node) -> Value:
    if node.attributes.get("alpha", 1) != 1:
        raise node.make_error("an alpha other than 1")
    return apply_elementwise("ELU", node.x)


def _translate_prelu(node: Node) -> Value:
    slopes = node.inputs[1].expand_rank(node.x.rank).to_tensor(node.x.order)
    if math.prod(slopes.shape) == slopes.shape[-1]:
        slopes = reshape_tensor(slopes, slopes.shape[-1:])
    return Value(
        apply_operator("PRELU", [node.x.tensor, slopes], node.x.tensor.shape), node.x.order
    )


def _apply_reduction(operator: str, x: Value, axes: Iterable[int]) -> Value:
    """Reduce the ONNX `axes`, and keep them with length 1."""
    stored_axes = sorted(x.get_stored_axis(axis) for axis in axes)
    shape = [1 if index in stored_axes else length for index, length in enumerate(x.tensor.shape)]
    return Value(
        apply_operator(operator, [x.tensor, make_indices(stored_axes)], shape, keepDims=True),
        x.order,
    )


def _translate_reduction(node: Node) -> Value:
    axes = node.attributes.get("axes") or node.get_constant(1).tolist() or range(node.x.rank)
    if node.op_type == "ReduceL2":
        result = apply_elementwise("SQRT", _apply_reduction("SUM", multiply(node.x, node.x), axes))
    else:
        result = _apply_reduction(_REDUCTIONS[node.op_type], node.x, axes)
    return result if result.shape == node.shapes[0] else result.reshape(node.shapes[0])


def _normalize_and_scale(x: Value, variance: Value, node: Node, trailing_rank: int) -> Value:
    """Return x / sqrt(variance + epsilon) * scale + bias, broadcast over `trailing_rank` axes."""
    scale, *bias = (
        node.inputs[i].reshape(node.inputs[i].shape + (1,) * trailing_rank)
        for i in (1, 2)
        if i in node.inputs
    )
    deviation = apply_elementwise(
        "SQRT", add(variance, make_float(node.attributes.get("epsilon", 1e-5)))
    )
    result = multiply(apply_elementwise("DIV", x, deviation), scale)
    return add(result, *bias) if bias else result


def _translate_normalization(node: Node) -> Value:
    x, is_layer_norm = node.x, node.op_type == "LayerNormalization"
    axes = range(node.attributes.get("axis", -1) % x.rank if is_layer_norm else 2, x.rank)
    centered = apply_elementwise("SUB", x, _apply_reduction("MEAN", x, axes))
    variance = _apply_reduction("MEAN", multiply(centered, centered), axes)
    return _normalize_and_scale(centered, variance, node, 0 if is_layer_norm else len(axes))


def _translate_batch_normalization(node: Node) -> Value:
    shape = (-1,) + (1,) * (node.x.rank - 2)
    scale, bias, mean, variance = (node.get_constant(i).reshape(shape) for i in range(1, 5))
    gain = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return add(multiply(node.x, make_float(gain)), make_float(bias - mean * gain))


def _translate_softmax(node: Node) -> Value:
    last = node.attributes.get("axis", -1) % node.x.rank
    order = (*(axis for axis in node.x.order if axis != last), last)
    x = node.x.to_tensor(order)
    return Value(apply_operator("SOFTMAX", [x], x.shape, beta=1.0), order)


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        _ELEMENTWISE_OPERATORS,
        lambda node: apply_elementwise(_ELEMENTWISE_OPERATORS[node.op_type], *node.inputs.values()),
    ),
    **dict.fromkeys(
        _COMPARISONS,
        lambda node: apply_elementwise(
            _COMPARISONS[node.op_type], *node.inputs.values(), dtype=np.dtype(bool)
        ),
    ),
    **dict.fromkeys((*_REDUCTIONS, "ReduceL2"), _translate_reduction),
    "BatchNormalization": _translate_batch_normalization,
    "Cast": _translate_cast,
    "Clip": lambda node: _clamp(
        node.x, node.get_constant(1, -math.inf).item(), node.get_constant(2, math.inf).item()
    ),
    "Elu": _translate_elu,
    "GlobalAveragePool": lambda node: _apply_reduction("MEAN", node.x, range(2, node.x.rank)),
    "HardSigmoid": _translate_hard_sigmoid,
    "InstanceNormalization": _translate_normalization,
    "LayerNormalization": _translate_normalization,
    "LeakyRelu": lambda node: apply_elementwise(
        "LEAKY_RELU", node.x, alpha=node.attributes.get("alpha", 0.01)
    ),
    "Mul": _translate_mul,
    "Pow": _translate_pow,
    "PRelu": _translate_prelu,
    "Reciprocal": lambda node: apply_elementwise("DIV", make_float(1), node.x),
    "Softmax": _translate_softmax,
    "Softplus": _translate_softplus,
    "Where": lambda node: apply_elementwise(
        "SELECT_V2", *node.inputs.values(), dtype=node.inputs[1].tensor.dtype
    ),
}

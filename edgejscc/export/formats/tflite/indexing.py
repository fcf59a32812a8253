"""Translation rules for TopK, Einsum, and gathers and scatters with any indices."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from edgejscc.export.formats.tflite import movement
from edgejscc.export.formats.tflite.arithmetic import add, multiply
from edgejscc.export.formats.tflite.tensors import (
    INT32,
    Tensor,
    apply_operator,
    make_constant,
    make_indices,
)
from edgejscc.export.formats.tflite.values import Node, Rule, Value, apply_elementwise


def _make_integers(values: ArrayLike) -> Value:
    return Value(make_indices(values))


def _wrap_indices(indices: Value, lengths: ArrayLike) -> Value:
    """Map negative indices, which TFLite rejects, to the range from 0 to `lengths`."""
    return apply_elementwise("FLOOR_MOD", indices, _make_integers(lengths))


def _gather(x: Value, indices: Value, axis: int = 0) -> Value:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Value(apply_operator("GATHER", [x.to_tensor(), indices.to_tensor()], shape, axis=axis))


def _flatten_element_indices(x: Value, indices: Value, axis: int) -> Value:
    """Convert the `indices` of GatherElements or ScatterElements to indices of the flattened x."""
    coordinates, axis = np.indices(indices.shape), axis % x.rank
    if (data := indices.to_tensor().data) is not None:
        coordinates[axis] = data % x.shape[axis]
        return _make_integers(np.ravel_multi_index(tuple(coordinates), x.shape).ravel())
    coordinates[axis] = 0
    offsets = _make_integers(np.ravel_multi_index(tuple(coordinates), x.shape))
    stride = _make_integers(math.prod(x.shape[axis + 1 :]))
    result = add(multiply(_wrap_indices(indices, x.shape[axis]), stride), offsets)
    return result.reshape((math.prod(indices.shape),))


def _flatten_tuple_indices(node: Node) -> tuple[Value, Value]:
    """Return the data of GatherND or ScatterND as a matrix, and the row of each index tuple."""
    x, indices = node.x, node.inputs[1]
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    lengths, indices = x.shape[:depth], indices.reshape((count, depth))
    rows = x.reshape((math.prod(lengths), math.prod(x.shape[depth:])))
    strides = [math.prod(lengths[axis + 1 :]) for axis in range(depth)]
    if (data := indices.tensor.data) is not None:
        return rows, _make_integers(data % lengths @ strides)
    terms = multiply(_wrap_indices(indices, lengths), _make_integers(strides)).to_tensor()
    return rows, Value(apply_operator("SUM", [terms, make_indices([1])], (count,), keepDims=False))


def _scatter_rows(node: Node, rows: Value, indices: Value) -> Value:
    """Write the updates of `node` to the rows of a matrix, at the 1-D `indices`."""
    (row_count, width), (update_count,) = rows.shape, indices.shape
    updates = node.inputs[2].reshape((update_count, width))
    reduction = node.attributes.get("reduction", "none")
    if reduction == "none" and indices.tensor.data is not None:
        sources = np.arange(row_count)
        sources[indices.tensor.data] = row_count + np.arange(update_count)
        parts, shape = [rows.to_tensor(), updates.to_tensor()], (row_count + update_count, width)
        joined = Value(apply_operator("CONCATENATION", parts, shape, axis=0))
        return _gather(joined, _make_integers(sources)).reshape(node.shapes[0])
    if reduction not in ("none", "add") or updates.tensor.dtype.kind == "b":
        raise node.make_error(f"reduction {reduction} of {updates.tensor.dtype} values")

    def sum_at_indices(values: Value) -> Value:
        shape = (row_count, values.shape[1])
        inputs = [indices.reshape((update_count, 1)).tensor, values.to_tensor()]
        result = apply_operator("SCATTER_ND", [*inputs, make_indices(shape)], shape)
        return Value(replace(result, dtype=result.inputs[1].dtype))

    if reduction == "add":
        return add(rows, sum_at_indices(updates)).reshape(node.shapes[0])
    # SCATTER_ND sums the updates of a repeated index. Their mean is exact if they are equal.
    sums = sum_at_indices(updates)
    zero, one = (Value(make_constant(np.array(n, sums.tensor.dtype))) for n in (0, 1))
    counts = sum_at_indices(Value(make_constant(np.ones((update_count, 1), sums.tensor.dtype))))
    means = apply_elementwise("DIV", sums, apply_elementwise("MAXIMUM", counts, one))
    is_written = apply_elementwise("GREATER", counts, zero, dtype=np.dtype(bool))
    result = apply_elementwise("SELECT_V2", is_written, means, rows, dtype=sums.tensor.dtype)
    return result.reshape(node.shapes[0])


def _translate_gather(node: Node) -> Value | list[Value]:
    if node.inputs[1].tensor.data is not None:
        return movement.RULES["Gather"](node)
    axis = node.attributes.get("axis", 0) % node.x.rank
    return _gather(node.x, _wrap_indices(node.inputs[1], node.x.shape[axis]), axis)


def _gather_elements(x: Value, indices: Value, axis: int) -> Value:
    flat_indices = _flatten_element_indices(x, indices, axis)
    return _gather(x.reshape((math.prod(x.shape),)), flat_indices).reshape(indices.shape)


def _translate_gather_nd(node: Node) -> Value:
    if node.attributes.get("batch_dims"):
        raise node.make_error("batch_dims")
    return _gather(*_flatten_tuple_indices(node)).reshape(node.shapes[0])


def _translate_scatter_elements(node: Node) -> Value:
    indices = _flatten_element_indices(node.x, node.inputs[1], node.attributes.get("axis", 0))
    return _scatter_rows(node, node.x.reshape((math.prod(node.x.shape), 1)), indices)


def _translate_top_k(node: Node) -> list[Value]:
    """TOPK_V2 selects the largest values of the last axis. As in ONNX, ties keep their order."""
    x, axis = node.x, node.attributes.get("axis", -1) % node.x.rank
    scores = x if node.attributes.get("largest", 1) else apply_elementwise("NEG", x)
    order = (*(other for other in x.order if other != axis), axis)
    shape = tuple(node.shapes[0][index] for index in order)
    result = apply_operator(
        "TOPK_V2", [scores.to_tensor(order), make_indices(shape[-1])], shape, INT32
    )
    indices = Value(replace(result, unused_outputs=(Tensor(shape, x.tensor.dtype),)), order)
    return [_gather_elements(x, indices, axis), indices]


def _translate_einsum(node: Node) -> Value:
    """Translate a product of two operands as one batched matrix multiplication."""
    equation = node.attributes["equation"].replace(" ", "")
    operands, _, output = equation.partition("->")
    left, _, right = operands.partition(",")
    batch = [label for label in output if label in left and label in right]
    rows, columns = ([n for n in output if n not in other] for other in (right, left))
    summed = [label for label in left if label in right and label not in output]
    groups = {0: (left, [batch, rows, summed]), 1: (right, [batch, summed, columns])}
    if (
        len(node.inputs) != 2
        or "." in equation
        or not output
        or any(
            sorted(labels) != sorted({label for axis in axes for label in axis})
            for labels, axes in groups.values()
        )
    ):
        raise node.make_error(f"the equation {equation}")
    lengths = dict(zip(left + right, node.x.shape + node.inputs[1].shape, strict=True))

    def get_shape(axes: list[list[str]]) -> list[int]:
        return [math.prod(lengths[label] for label in axis) for axis in axes]

    matrices = [
        node.inputs[index]
        .transpose([labels.index(label) for axis in axes for label in axis])
        .reshape(get_shape(axes))
        .tensor
        for index, (labels, axes) in groups.items()
    ]
    product = Value(apply_operator("BATCH_MATMUL", matrices, get_shape([batch, rows, columns])))
    product_labels = batch + rows + columns
    product = product.reshape([lengths[label] for label in product_labels])
    return product.transpose([product_labels.index(label) for label in output])


RULES: dict[str, Rule] = {
    "Einsum": _translate_einsum,
    "Gather": _translate_gather,
    "GatherElements": lambda node: _gather_elements(
        node.x, node.inputs[1], node.attributes.get("axis", 0)
    ),
    "GatherND": _translate_gather_nd,
    "ScatterElements": _translate_scatter_elements,
    "ScatterND": lambda node: _scatter_rows(node, *_flatten_tuple_indices(node)),
    "TopK": _translate_top_k,
}

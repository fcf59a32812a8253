"""Translation rules for data movement operators."""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike

from edgejscc.export.formats.tflite.tensors import apply_operator, make_indices, pad_tensor
from edgejscc.export.formats.tflite.values import Node, Rule, Value, select_common_order


def _take(x: Value, axis: int, indices: ArrayLike) -> Value:
    """Select `indices` along an ONNX axis, with a slice if they are consecutive."""
    stored_axis, indices = x.get_stored_axis(axis), np.ravel(indices)
    start, shape = [0] * x.rank, list(x.tensor.shape)
    start[stored_axis], shape[stored_axis] = indices[0], len(indices)
    if (np.diff(indices) != 1).any():
        return Value(
            apply_operator("GATHER", [x.tensor, make_indices(indices)], shape, axis=stored_axis),
            x.order,
        )
    if tuple(shape) == x.tensor.shape:
        return x
    return Value(
        apply_operator("SLICE", [x.tensor, make_indices(start), make_indices(shape)], shape),
        x.order,
    )


def _translate_slice(node: Node) -> Value:
    x, starts, ends = node.x, node.get_constant(1), node.get_constant(2)
    axes = node.get_constant(3, np.arange(len(starts)))
    steps = node.get_constant(4, np.ones_like(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        x = _take(x, axis, np.arange(x.shape[axis])[start:end:step])
    return x


def _translate_gather(node: Node) -> Value:
    axis = node.attributes.get("axis", 0)
    result = _take(node.x, axis, node.get_constant(1) % node.x.shape[axis])
    return result if result.shape == node.shapes[0] else result.reshape(node.shapes[0])


def _translate_split(node: Node) -> list[Value]:
    axis = node.attributes.get("axis", 0)
    offsets = accumulate((shape[axis] for shape in node.shapes), initial=0)
    return [_take(node.x, axis, np.arange(*ends)) for ends in pairwise(offsets)]


def _translate_concat(node: Node) -> Value:
    parts = list(node.inputs.values())
    order = select_common_order(parts)
    axis = order.index(node.attributes["axis"] % node.x.rank)
    shape = [node.shapes[0][index] for index in order]
    return Value(
        apply_operator("CONCATENATION", [p.to_tensor(order) for p in parts], shape, axis=axis),
        order,
    )


def _translate_pad(node: Node) -> Value:
    x, padding = node.x, node.get_constant(1).reshape(2, -1).T.tolist()
    mode = node.attributes.get("mode", "constant")
    for axis, (before, after) in enumerate(padding):
        indices = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
        padding[axis] = (max(before, 0), max(after, 0))
        x = _take(x, axis, indices if mode == "constant" else np.pad(indices, padding[axis], mode))
    if mode != "constant":
        return x
    fill = node.get_constant(2, 0).item()
    return Value(pad_tensor(x.tensor, [padding[axis] for axis in x.order], fill), x.order)


def _translate_tile(node: Node) -> Value:
    x = node.x.expand_rank(len(node.shapes[0]))
    shape = [node.shapes[0][axis] for axis in x.order]
    repeats = np.floor_divide(shape, x.tensor.shape)
    return Value(apply_operator("TILE", [x.tensor, make_indices(repeats)], shape), x.order)


def _translate_depth_to_space(node: Node) -> Value:
    size, (batch, bands, height, width) = node.attributes["blocksize"], node.shapes[0]
    x, rows = node.x.transpose((0, 2, 3, 1)), (batch * height // size, width // size)
    if node.attributes.get("mode") == "CRD":
        x = x.reshape((*rows, bands, size, size)).transpose((0, 3, 1, 4, 2))
    else:
        x = x.reshape((*rows, size, size * bands)).transpose((0, 2, 1, 3))
    return x.reshape((batch, height, width, bands)).transpose((0, 3, 1, 2))


def _translate_space_to_depth(node: Node) -> Value:
    size, (batch, channels, rows, columns) = node.attributes["blocksize"], node.shapes[0]
    x = node.x.transpose((0, 2, 3, 1)).reshape((batch * rows, size, columns, channels // size))
    x = x.transpose((0, 2, 1, 3)).reshape((batch, rows, columns, channels))
    return x.transpose((0, 3, 1, 2))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("Flatten", "Reshape", "Squeeze", "Unsqueeze"), lambda node: node.x.reshape(node.shapes[0])
    ),
    "Concat": _translate_concat,
    "DepthToSpace": _translate_depth_to_space,
    "Expand": _translate_tile,
    "Gather": _translate_gather,
    "Identity": lambda node: node.x,
    "Pad": _translate_pad,
    "Slice": _translate_slice,
    "SpaceToDepth": _translate_space_to_depth,
    "Split": _translate_split,
    "Tile": _translate_tile,
    "Transpose": lambda node: node.x.transpose(
        node.attributes.get("perm", range(node.x.rank)[::-1])
    ),
}

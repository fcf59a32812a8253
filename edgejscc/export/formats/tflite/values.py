"""ONNX tensors and nodes, with lazily transposed axes.

ONNX convolves channels first and TFLite channels last. A transposition is inserted only
when an operator needs an order that its input does not have yet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgejscc.export.formats.tflite.tensors import (
    FLOAT,
    Shape,
    Tensor,
    UntranslatableError,
    apply_operator,
    make_constant,
    reshape_tensor,
    transpose_tensor,
)

Order = tuple[int, ...]
CHANNELS_LAST: Order = (0, 2, 3, 1)


class Value:
    """An ONNX value of `shape`. Axis i of the TFLite `tensor` is ONNX axis `order[i]`."""

    def __init__(self, tensor: Tensor, order: Sequence[int] | None = None) -> None:
        self.tensor, self.rank = tensor, len(tensor.shape)
        self.order = tuple(range(self.rank) if order is None else order)
        self.shape = tuple(tensor.shape[self.get_stored_axis(axis)] for axis in range(self.rank))
        self.tensors_by_order = {self.order: tensor}

    def get_stored_axis(self, axis: int) -> int:
        """Return the axis of `tensor` that holds the ONNX axis `axis`."""
        return self.order.index(axis % self.rank)

    def to_tensor(self, order: Order | None = None) -> Tensor:
        """Return the tensor with its axes in `order`, which defaults to the ONNX order."""
        order = tuple(range(self.rank)) if order is None else order
        if order not in self.tensors_by_order:
            self.tensors_by_order[order] = transpose_tensor(
                self.tensor, [self.get_stored_axis(axis) for axis in order]
            )
        return self.tensors_by_order[order]

    def transpose(self, axes: Sequence[int]) -> Value:
        """Permute the ONNX axes, without adding an operator."""
        return Value(self.tensor, [axes.index(axis) for axis in self.order])

    def reshape(self, shape: Sequence[int]) -> Value:
        """Reshape in the ONNX element order."""
        return Value(reshape_tensor(self.to_tensor(), shape))

    def expand_rank(self, rank: int) -> Value:
        """Prepend axes of length 1 up to `rank`, as broadcasting does."""
        if not (extra := rank - self.rank):
            return self
        order = (*range(extra), *(axis + extra for axis in self.order))
        return Value(reshape_tensor(self.tensor, (1,) * extra + self.tensor.shape), order)


def make_float(value: ArrayLike) -> Value:
    """Return a float32 constant."""
    return Value(make_constant(np.asarray(value, FLOAT)))


def select_common_order(values: Sequence[Value]) -> Order:
    """Return the axis order that transposes the fewest elements. `values` have equal ranks."""
    non_constants = [value for value in values if value.tensor.data is None] or values

    def count_transposed_elements(order: Order) -> int:
        return sum(
            math.prod(value.shape) for value in non_constants if order not in value.tensors_by_order
        )

    return min((value.order for value in reversed(non_constants)), key=count_transposed_elements)


def apply_elementwise(
    operator: str, *operands: Value, dtype: np.dtype[Any] | None = None, **options: Any
) -> Value:
    """Apply a broadcasting operator, in the axis order that is cheapest for `operands`."""
    aligned = [value.expand_rank(max(v.rank for v in operands)) for value in operands]
    order = select_common_order(aligned)
    tensors = [value.to_tensor(order) for value in aligned]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return Value(apply_operator(operator, tensors, shape, dtype, **options), order)


@dataclass(frozen=True)
class Node:
    """An ONNX node. `inputs` has the non-empty inputs by index, and `shapes` the output shapes."""

    op_type: str
    inputs: Mapping[int, Value]
    attributes: Mapping[str, Any]
    shapes: Sequence[Shape]

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def get_constant(self, index: int, default: ArrayLike = ()) -> NDArray[Any]:
        """Return an input that TFLite requires to be constant, or `default` if it is absent."""
        if index not in self.inputs:
            return np.asarray(default)
        if (data := self.inputs[index].to_tensor().data) is None:
            raise self.make_error(f"input {index} computed at run time")
        return data

    def make_error(self, setting: str) -> UntranslatableError:
        """Return the error for an unsupported `setting` of this operator."""
        return UntranslatableError(f"{self.op_type} with {setting}")


Rule = Callable[[Node], Value | list[Value]]

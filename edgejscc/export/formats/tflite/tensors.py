"""A TFLite graph in memory: each tensor references the operator and inputs that produce it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, ...]
FLOAT, INT8, INT32 = np.dtype(np.float32), np.dtype(np.int8), np.dtype(np.int32)


class UntranslatableError(Exception):
    """An operator or attribute has no TFLite equivalent. The message names it."""


class QuantizationParameters(NamedTuple):
    """real = scale * (quantized - zero_point), with one scale or one per index along `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A graph input, a constant (`data`), or the result of `operator`.

    Operators and options have the schema's names. On a float constant, `quantization` gives the
    parameters to use if an integer operator consumes it.
    """

    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    operator: str | None = None
    inputs: tuple[Tensor, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    data: NDArray[Any] | None = None
    quantization: QuantizationParameters | None = None
    # The outputs of `operator` that precede this one.
    unused_outputs: tuple[Tensor, ...] = ()

    @property
    def sources(self) -> list[Tensor]:
        """The operator's effective inputs, without any redundant quantize-dequantize pair."""
        return [_skip_qdq_pair(x) for x in self.inputs]


def _skip_qdq_pair(x: Tensor) -> Tensor:
    if x.operator == "DEQUANTIZE" and x.inputs[0].operator == "QUANTIZE":
        (original,) = x.inputs[0].inputs
        if original.dtype == FLOAT:
            return original
    return x


def make_constant(data: ArrayLike, quantization: QuantizationParameters | None = None) -> Tensor:
    """Return a constant tensor with the shape and dtype of `data`."""
    array = np.asarray(data)
    return Tensor(array.shape, array.dtype, data=array, quantization=quantization)


def make_indices(values: ArrayLike) -> Tensor:
    """Return an int32 constant, for shapes, axes and indices."""
    return make_constant(np.asarray(values, INT32))


def _convert_operand(tensor: Tensor) -> Tensor:
    """Dequantize an FP16 constant, and narrow an int64 constant to int32."""
    if tensor.dtype == np.float16:
        return Tensor(tensor.shape, FLOAT, "DEQUANTIZE", (tensor,))
    if tensor.dtype == np.int64 and tensor.data is not None:
        return make_indices(tensor.data)
    return tensor


def apply_operator(
    operator: str,
    inputs: Sequence[Tensor],
    shape: Sequence[int],
    dtype: np.dtype[Any] | None = None,
    **options: Any,
) -> Tensor:
    """Return the output of a built-in operator. `dtype` defaults to that of the first input."""
    operands = tuple(map(_convert_operand, inputs))
    return Tensor(tuple(shape), dtype or operands[0].dtype, operator, operands, options)


def reshape_tensor(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape `x`. Constants are folded, and consecutive reshapes are merged."""
    if x.operator == "RESHAPE":
        x = x.inputs[0]
    if x.shape == tuple(shape):
        return x
    if x.data is not None:
        return replace(x, shape=tuple(shape), data=x.data.reshape(shape))
    return apply_operator("RESHAPE", [x, make_indices(shape)], shape)


def transpose_tensor(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Permute the axes of `x`, with a reshape if only axes of length 1 move."""
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape_tensor(x, shape)
    if x.data is not None:
        return replace(x, shape=shape, data=x.data.transpose(axes))
    return apply_operator("TRANSPOSE", [x, make_indices(axes)], shape)


def pad_tensor(x: Tensor, padding: Sequence[Sequence[int]], fill: float = 0) -> Tensor:
    """Pad `x` with `fill`. `padding` has a (before, after) pair for each axis."""
    if not np.any(padding):
        return x
    shape = [length + sum(ends) for length, ends in zip(x.shape, padding, strict=True)]
    if fill:
        fill_value = make_constant(np.array(fill, x.dtype))
        return apply_operator("PADV2", [x, make_indices(padding), fill_value], shape)
    return apply_operator("PAD", [x, make_indices(padding)], shape)

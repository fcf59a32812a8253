"""In-place rewrites that adapt a portable ONNX graph to OpenVINO at load time.

`ov` is the `openvino` module, and `model` an `openvino.Model`.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.runtime.backends.base import MAX_UNSATURATED_WEIGHT, SHUFFLES_KEY


def _replace_subgraphs(model: Any, key: str, build: Callable[..., Any]) -> None:
    """Replace each (source, result, *arguments) under `key` by `build(source, *arguments)`."""
    if not model.has_rt_info(["framework", key]):
        return
    ports = {n: port for op in model.get_ops() for port in op.outputs() for n in port.names}
    for source, result, *arguments in json.loads(model.get_rt_info(["framework", key]).astype(str)):
        if source in ports and result in ports:
            replacement = build(ports[source], *arguments)
            for consumer in ports[result].get_target_inputs():
                if consumer.get_node().get_type_name() != "Result":
                    consumer.replace_source_output(replacement)
            ports[result] = replacement  # it may be the source of the next


def remove_qdq_pairs(model: Any, key: str) -> None:
    """Bypass the Q/DQ pairs that the graph's metadata lists under `key`."""
    _replace_subgraphs(model, key, lambda source: source)


def restore_shuffles(ov: ModuleType, model: Any) -> None:
    """Replace each chain of nodes under `SHUFFLES_KEY` with one DepthToSpace."""

    def build_shuffle(source: Any, block_size: int) -> Any:
        if block_size == 1:
            return source
        return ov.opset13.depth_to_space(source, "blocks_first", block_size).output(0)

    _replace_subgraphs(model, SHUFFLES_KEY, build_shuffle)


def _get_producer(op: Any, index: int = 0) -> Any:
    return op.input_value(index).get_node()


def get_constant_values(port: Any) -> NDArray[Any] | None:
    """Return the value of `port` if it is a constant, possibly cast or reshaped, or else None."""
    op = port.get_node()
    while op.get_type_name() in ("Reshape", "Convert"):
        op = _get_producer(op)
    if op.get_type_name() != "Constant" or port.get_partial_shape().is_dynamic:
        return None
    return np.reshape(op.data, tuple(port.get_shape()))


def _get_constant_operand(op: Any, op_type: str, rank: int) -> Any:
    """Return the second input of `op`, if `op` has `op_type` and that is a constant of `rank`."""
    values = get_constant_values(op.input_value(1)) if op.get_type_name() == op_type else None
    return values if values is not None and values.ndim == rank else None


def _is_transpose(op: Any, order: list[int]) -> bool:
    return np.array_equal(_get_constant_operand(op, "Transpose", 1), order)


def restore_pointwise_layers(ov: ModuleType, model: Any) -> None:
    """Replace each channels-last MatMul with a 1x1 convolution, which keeps the blocked layout."""
    ops = ov.opset13
    for transpose in [op for op in model.get_ordered_ops() if _is_transpose(op, [0, 3, 1, 2])]:
        bias = _get_constant_operand(_get_producer(transpose), "Add", 1)
        product = (
            _get_producer(transpose) if bias is None else _get_producer(_get_producer(transpose))
        )
        matrix = _get_constant_operand(product, "MatMul", 2)
        if matrix is None or not _is_transpose(_get_producer(product), [0, 2, 3, 1]):
            continue
        kernel = np.ascontiguousarray(matrix.T[:, :, None, None], np.float32)
        source = _get_producer(product).input_value(0)
        layer = ops.convolution(source, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        if bias is not None:
            layer = ops.add(layer, bias.astype(np.float32).reshape(1, -1, 1, 1))
        transpose.output(0).replace(layer.output(0))


def replace_squares_with_power(ov: ModuleType, model: Any) -> None:
    """Replace x * x, which OpenVINO 2026.5 miscomputes after a dynamic-shape INT8 layer."""
    for op in model.get_ordered_ops():
        if op.get_type_name() == "Multiply" and op.input_value(0) == op.input_value(1):
            two = ov.opset13.constant(2, op.get_output_element_type(0))
            op.output(0).replace(ov.opset13.power(op.input_value(0), two).output(0))


def halve_weights(weights: NDArray[np.int8], axis: int) -> NDArray[np.int8]:
    """Return `weights` / 2 as integers in -64..64. `axis` indexes the output channels.

    Odd values round up and down alternately, so each filter keeps its response to a constant input.
    """
    by_channel = np.moveaxis(weights, axis, 0)
    sums = by_channel.reshape(len(by_channel), -1).cumsum(axis=1, dtype=np.int32)
    # The offset alternates, so that the remainders have no common sign.
    offsets = np.arange(len(sums), dtype=np.int32)[:, None] % 2
    halved = np.diff((sums + offsets) >> 1, axis=1, prepend=0).astype(np.int8)
    return np.ascontiguousarray(np.moveaxis(halved.reshape(by_channel.shape), 0, axis))


def reduce_weight_range(ov: ModuleType, model: Any) -> None:
    """Requantize 8-bit convolution weights to 7 bits, which cannot saturate 16-bit sums.

    Depthwise kernels accumulate in 32 bits, so their weights are unchanged.
    """
    for layer in model.get_ordered_ops():
        op_type = layer.get_type_name()
        if "Convolution" not in op_type:
            continue
        if op_type == "GroupConvolution" and list(layer.get_input_shape(1))[1:3] == [1, 1]:
            continue
        scaling = _get_producer(layer, 1)
        while scaling.get_type_name() == "Reshape":
            scaling = _get_producer(scaling)
        if scaling.get_type_name() != "Multiply":
            continue
        cast = _get_producer(scaling)
        if cast.get_type_name() == "Subtract":  # the zero point, which is 0
            cast = _get_producer(cast)
        weights = get_constant_values(cast.output(0))
        if weights is None or weights.dtype != np.int8:
            continue
        if np.abs(weights.astype(np.int16)).max() > MAX_UNSATURATED_WEIGHT:
            halved = halve_weights(weights, axis=int("Backprop" in op_type))
            scales = 2 * np.asarray(get_constant_values(scaling.input_value(1)))
            cast.input(0).replace_source_output(ov.opset13.constant(halved).output(0))
            scaling.input(1).replace_source_output(ov.opset13.constant(scales).output(0))


def skip_rate_mask(model: Any) -> None:
    """Bypass the decoder's rate mask, whose indices bf16 cannot represent.

    The caller must set the unsent symbols to zero.
    """

    def is_mask(op: Any) -> bool:
        return bool(op.get_type_name() == "Convert" and _get_producer(op).get_type_name() == "Less")

    for code in (port for port in model.inputs if "code" in port.names):
        for product in [consumer.get_node() for consumer in code.get_target_inputs()]:
            if any(is_mask(port.get_node()) for port in product.input_values()):
                for consumer in product.output(0).get_target_inputs():
                    consumer.replace_source_output(code)

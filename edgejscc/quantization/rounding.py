"""Post-training rounding of weights, which minimizes each layer's output error.

The method is GPTQ (Frantar et al., arXiv:2210.17323): weights are rounded one input at a time, and
those not yet rounded absorb the error, in proportion to the correlation of their inputs. It needs
only the FP32 graph's own activations, so it works for any traced model.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgejscc.bundle import Manifest
from edgejscc.enums import Component
from edgejscc.graphs import (
    add_constant,
    get_constant,
    get_input,
    get_name,
    get_producer,
    is_annotation,
)
from edgejscc.quantization.calibration import observe_activations
from edgejscc.quantization.qdq import MAX_7_BIT_WEIGHT, get_output_axis, get_weight_name
from edgejscc.quantization.regions import map_nodes_to_regions, parse_annotation
from edgejscc.rate import ceil_divide

# Rounded weights, by `get_weight_name` of their layer.
Weights = Mapping[str, NDArray[np.float32]]

# Inputs are rounded in independent groups of this size, since the cost is cubic in it.
_GROUP_SIZE = 1024
# The input vectors to sample for each layer, over all images.
_SAMPLE_COUNT = 8192
# Added to the diagonal of the input correlation, as a fraction of its mean.
_DAMPING = 0.002
_BLOCK_SIZE = 64
# The metadata key of a graph's rounded weights, as a JSON list of names.
_ROUNDED_KEY = "rounded_weights"


def _find_layers(annotated: ir.Model, regions: Collection[str]) -> list[ir.Node]:
    """Return the ungrouped convolutions and the dense layers inside `regions`."""
    return [
        node
        for node, region in map_nodes_to_regions(annotated).items()
        if region in regions
        and node.op_type in ("Conv", "Gemm", "MatMul")
        and node.attributes.get_int("group", 1) == 1
        and get_constant(node, 1) is not None
    ]


def _get_initializer(node: ir.Node, index: int) -> NDArray[Any]:
    array = get_constant(node, index)
    assert array is not None
    return array


def _sample_input_vectors(
    layer: ir.Node, values: NDArray[np.float32], count: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return up to `count` rows, each the inputs that one output position of `layer` reads."""
    if layer.op_type != "Conv":
        rows = values.reshape(-1, values.shape[-1])
        return rows[rng.permutation(len(rows))[:count]]
    top, left, bottom, right = layer.attributes.get_ints("pads", [0] * 4)
    row_step, column_step = layer.attributes.get_ints("dilations", [1, 1])
    height, width = _get_initializer(layer, 1).shape[2:]
    extent = (height - 1) * row_step + 1, (width - 1) * column_step + 1
    padded = np.pad(values, [(0, 0), (0, 0), (top, bottom), (left, right)])
    if padded.shape[2] < extent[0] or padded.shape[3] < extent[1]:  # possible with `auto_pad`
        return np.zeros((1, values.shape[1] * height * width), np.float32)
    windows = sliding_window_view(padded, extent, (2, 3))[..., ::row_step, ::column_step]
    row_stride, column_stride = layer.attributes.get_ints("strides", [1, 1])
    windows = np.moveaxis(windows[:, :, ::row_stride, ::column_stride], 1, 3)
    indices = rng.permutation(np.prod(windows.shape[:3]))[:count]
    return windows[np.unravel_index(indices, windows.shape[:3])].reshape(len(indices), -1)


def _round_group(
    levels: NDArray[np.float64], is_peak: NDArray[np.bool_], correlation: NDArray[Any]
) -> NDArray[np.float64]:
    """Round the inputs x outputs matrix `levels` to integers, keeping the entries of `is_peak`."""
    order = np.argsort(-correlation.diagonal(), kind="stable")
    correlation = correlation[np.ix_(order, order)].astype(np.float64)
    damping = _DAMPING * correlation.diagonal().mean() + 1e-20
    factor = np.linalg.cholesky(np.linalg.inv(correlation + damping * np.eye(len(order))))
    factor /= factor.diagonal().copy()
    pending, rounded = levels[order], np.rint(levels)
    for start in range(0, len(order), _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, len(order))
        for step, index in enumerate(order[start:stop], start):
            nearest = np.rint(pending[step]).clip(-MAX_7_BIT_WEIGHT, MAX_7_BIT_WEIGHT)
            np.copyto(rounded[index], nearest, where=~is_peak[index])
            pending[step] -= rounded[index]
            pending[step + 1 : stop] -= np.outer(factor[step + 1 : stop, step], pending[step])
        pending[stop:] -= factor[stop:, start:stop] @ pending[start:stop]
    return rounded


def round_weight(
    weight: NDArray[np.float32], correlations: Sequence[NDArray[Any]]
) -> NDArray[np.float32]:
    """Return `weight` on a 7-bit grid with one scale per output, and the same peak per output.

    Args:
        weight: Has the outputs on axis 0. The other axes, flattened, are the inputs.
        correlations: The sum of x x^T over input vectors x, for each consecutive group of inputs.
    """
    matrix = weight.reshape(len(weight), -1).T.astype(np.float64)
    scales = np.maximum(np.abs(matrix).max(axis=0), 1e-8) / MAX_7_BIT_WEIGHT
    # `select_weight_scales` recovers the grid from each output's peak, so that must not move.
    is_peak = np.arange(len(matrix))[:, None] == np.abs(matrix).argmax(axis=0)
    boundaries = np.cumsum([len(correlation) for correlation in correlations])[:-1]
    levels, peak_masks = np.split(matrix / scales, boundaries), np.split(is_peak, boundaries)
    rounded = np.concatenate(list(map(_round_group, levels, peak_masks, correlations)))
    return (rounded * scales).T.reshape(weight.shape).astype(np.float32)


def round_weights(
    manifest: Manifest,
    annotated: Mapping[Component, ir.Model],
    images: Sequence[NDArray[Any]],
    regions: Collection[str],
) -> dict[Component, Weights]:
    """Return the rounded weights in `regions`. The other arguments are `observe_activations`'s."""
    # The layers that read each quantization point, by the point's name.
    consumers: dict[str, list[ir.Node]] = defaultdict(list)
    layers = {component: _find_layers(graph, regions) for component, graph in annotated.items()}
    for layer in chain.from_iterable(layers.values()):
        if (source := get_input(layer).producer()) and is_annotation(source):
            consumers[parse_annotation(source).name].append(layer)
    rng, count = np.random.default_rng(0), ceil_divide(_SAMPLE_COUNT, len(images))
    correlations: dict[ir.Node, list[NDArray[np.float64]]] = {}
    for point, values in observe_activations(manifest, annotated, images, consumers):
        for layer in consumers[point.name]:
            rows = _sample_input_vectors(layer, values, count, rng)
            groups = np.array_split(rows, ceil_divide(rows.shape[1], _GROUP_SIZE), axis=1)
            if layer not in correlations:
                correlations[layer] = [np.zeros((group.shape[1],) * 2) for group in groups]
            for total, group in zip(correlations[layer], groups, strict=True):
                total += group.T @ group

    def round_layer(layer: ir.Node) -> NDArray[np.float32]:
        axis = get_output_axis(layer)
        rounded = round_weight(_get_initializer(layer, 1).swapaxes(0, axis), correlations[layer])
        return np.ascontiguousarray(rounded.swapaxes(0, axis))

    return {
        component: {get_weight_name(n): round_layer(n) for n in nodes if n in correlations}
        for component, nodes in layers.items()
    }


def read_rounded_weights(graph: bytes) -> Weights:
    """Return the weights that `round_weights` gave the layers of the INT8 ONNX file `graph`."""
    model = ir.from_proto(onnx.load_from_string(graph))
    names, weights = json.loads(model.metadata_props.get(_ROUNDED_KEY, "[]")), {}
    for node in model.graph:
        if (name := get_name(node.outputs[0])) not in names:
            continue
        if quantize := get_producer(get_input(node), "QuantizeLinear"):  # TensorRT's form
            weights[name] = _get_initializer(quantize, 0)
        else:
            levels, scales = _get_initializer(node, 0), _get_initializer(node, 1)
            axis = node.attributes["axis"].as_int()
            weights[name] = (levels.swapaxes(axis, -1) * scales).swapaxes(axis, -1).copy()
    return weights


def apply_rounded_weights(
    annotated: ir.Model, weights: Weights, regions: Collection[str]
) -> ir.Model:
    """Return a copy of `annotated` in which the layers inside `regions` have their `weights`."""
    model, names = annotated.clone(), []
    for layer in _find_layers(model, regions):
        if (name := get_weight_name(layer)) in weights:
            layer.replace_input_with(1, add_constant(model.graph, f"{name}.rounded", weights[name]))
            names.append(name)
    if names:
        model.metadata_props[_ROUNDED_KEY] = json.dumps(names)
    return model

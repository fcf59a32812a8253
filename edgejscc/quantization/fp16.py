"""FP16 conversion. Normalization, pooling, the rate mask and the power constraint stay in FP32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgejscc.bundle.manifest import Manifest, QuantizationConfig
from edgejscc.enums import Component
from edgejscc.evaluation.gate import make_operating_points
from edgejscc.graphs import GraphPass, add_constant, get_name, insert_node, replace_value
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.quantization.calibration import observe_activations
from edgejscc.quantization.config import get_region_points
from edgejscc.quantization.regions import find_entry_points, map_nodes_to_regions

# An eighth of the largest FP16 value, since the stress images are not the worst case.
MAX_FP16_ACTIVATION = 8192
# `StoreWeightsInFp16` converts tensors of at least this size whose peak is within this range.
_MIN_WEIGHT_COUNT = 1024
_MIN_WEIGHT_PEAK, _MAX_WEIGHT_PEAK = 1e-3, 6e4


def _get_fp32_weights(graph: ir.Graph) -> dict[ir.Value, NDArray[np.float32]]:
    return {
        value: tensor.numpy()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None and tensor.dtype == ir.DataType.FLOAT
    }


def _add_fp16_copy(graph: ir.Graph, value: ir.Value, weights: NDArray[np.float32]) -> ir.Value:
    name = f"{value.name}.fp16"
    return graph.initializers.get(name) or add_constant(graph, name, weights.astype(np.float16))


def _replace_with_cast(annotation: ir.Node, dtype: ir.DataType) -> None:
    output = annotation.outputs[0]
    cast = insert_node(annotation, "Cast", annotation.inputs, get_name(output), to=int(dtype))
    replace_value(output, cast)


@dataclass
class ConvertToFp16(GraphPass):
    """Run the regions of `config` in FP16, with casts at their boundaries."""

    config: QuantizationConfig

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to the annotated `model` in place."""
        node_regions, weights = map_nodes_to_regions(model), _get_fp32_weights(model.graph)
        regions = get_region_points(model, self.config)
        entry_points = find_entry_points(model)
        input_names = {p.output_name for points in regions for p in entry_points[points[0].region]}
        output_names = {points[-1].output_name for points in regions}
        # The result of each region before its cast to FP32, by the name of that cast's output.
        fp16_results: dict[str, ir.Value | None] = {}
        for node in list(model.graph):
            name = get_name(node.outputs[0])
            if name in output_names:
                fp16_results[name] = node.inputs[0]
                _replace_with_cast(node, ir.DataType.FLOAT)
            elif name in input_names and get_name(node.inputs[0]) in fp16_results:
                node.replace_input_with(0, fp16_results[get_name(node.inputs[0])])
            elif name in input_names:
                _replace_with_cast(node, ir.DataType.FLOAT16)
            elif node_regions.get(node) in self.config.regions:
                for index, value in enumerate(node.inputs):
                    if value in weights:
                        copy = _add_fp16_copy(model.graph, value, weights[value])
                        node.replace_input_with(index, copy)


class StoreWeightsInFp16(GraphPass):
    """Store large FP32 weights as FP16, behind a Cast that backends fold at load time."""

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        for value, weights in _get_fp32_weights(model.graph).items():
            is_large = weights.size >= _MIN_WEIGHT_COUNT
            # A backend fuses a DequantizeLinear only if its scales are an initializer.
            is_scale = any(node.op_type == "DequantizeLinear" for node in value.consumers())
            if (
                is_large
                and not is_scale
                and _MIN_WEIGHT_PEAK < np.abs(weights).max() < _MAX_WEIGHT_PEAK
            ):
                inputs = [_add_fp16_copy(model.graph, value, weights)]
                to_fp32 = int(ir.DataType.FLOAT)
                cast = insert_node(model.graph[0], "Cast", inputs, get_name(value), to=to_fp32)
                replace_value(value, cast)


def make_stress_images(height: int, width: int, bands: int) -> list[NDArray[Any]]:
    """Return uint8 images: white, black, noise, a checkerboard, an impulse and a test pattern."""
    shape = (height, width, bands)
    impulse = np.zeros(shape, np.uint8)
    impulse[height // 2 : height // 2 + 3, width // 2 : width // 2 + 3] = 255
    return [
        np.full(shape, 255, np.uint8),
        np.zeros(shape, np.uint8),
        np.random.default_rng(0).integers(0, 2, shape, np.uint8) * np.uint8(255),
        (np.indices(shape)[:2].sum(axis=0) % 2 * 255).astype(np.uint8),
        impulse,
        make_test_pattern(*shape),
    ]


def select_fp16_regions(
    manifest: Manifest, annotated: Mapping[Component, ir.Model], tile: tuple[int, int] | None
) -> QuantizationConfig:
    """Select the regions that stay below `MAX_FP16_ACTIVATION` on every stress image.

    Args:
        manifest: Gives the operating points, at each of which every image is tested.
        annotated: The traced graph of each component.
        tile: The (height, width) of the graphs, or None if they accept any size.
    """
    height, width = tile or (8 * manifest.stride, 8 * manifest.stride)
    stress_images = make_stress_images(height, width, manifest.bands)
    images = [image for image in stress_images for _ in make_operating_points(manifest)]
    is_safe: dict[str, bool] = {}
    for point, values in observe_activations(manifest, annotated, images):
        is_in_range = bool(np.abs(values).max() < MAX_FP16_ACTIVATION)
        is_safe[point.region] = is_safe.get(point.region, True) and is_in_range
    return QuantizationConfig(manifest.pair_id, tuple(filter(is_safe.get, is_safe)))

"""Counts multiply-accumulates (MACs) and memory traffic, per module and per graph node."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import onnx_ir as ir
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from edgejscc.bundle.manifest import LayerCost, ModuleCost
from edgejscc.enums import Component
from edgejscc.evaluation.gate import REFERENCE_EXECUTION
from edgejscc.export.trace import get_input_names, make_example_inputs
from edgejscc.graphs import (
    AddShapeOutputs,
    RemoveAnnotations,
    Shapes,
    count_node_macs,
    get_name,
    is_annotation,
    parse_shape_outputs,
    run_passes,
)
from edgejscc.models.base import Codec
from edgejscc.quantization.regions import map_nodes_to_regions
from edgejscc.runtime.execution import open_session

# The probe's height and width in code positions. A model may downsample its code three more times.
_PROBE_POSITIONS = 8
# Views, and activations that backends fuse into the preceding operator.
_ZERO_COST_OPS = {
    *("Cast", "Flatten", "Identity", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Unsqueeze"),
    *("Abs", "Clip", "Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Reciprocal"),
    *("Relu", "Sigmoid", "Sqrt", "Tanh"),
}


def _get_probe_size(model: Codec) -> tuple[int, int]:
    size = _PROBE_POSITIONS * model.config.stride
    return model.tile or (size, size)


def _get_cost_modules(model: Codec) -> dict[str, nn.Module]:
    components = {str(component): model.get_submodule(component) for component in Component}
    return {**components, **model.get_cost_modules()}


@torch.no_grad()
def count_macs(model: Codec, height: int, width: int) -> Counter[str]:
    """Return the MACs of each component and cost module, for one `height` x `width` image."""
    macs: Counter[str] = Counter()
    with FlopCounterMode(display=False) as counter, ExitStack() as hooks:

        def add_total(name: str, sign: int, *_: object) -> None:
            macs[name] += sign * (counter.get_total_flops() // 2)

        for name, module in _get_cost_modules(model).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(add_total, name, -1)))
            hooks.enter_context(module.register_forward_hook(partial(add_total, name, 1)))
        for component in Component:
            model.get_submodule(component)(*make_example_inputs(model, component, height, width))
    return macs


def count_module_costs(model: Codec) -> dict[str, ModuleCost]:
    """Return the cost of each component and cost module, fitted as affine in the pixel count."""
    height, width = _get_probe_size(model)
    single = count_macs(model, height, width)
    double = single + single if model.tile else count_macs(model, height, 2 * width)
    return {
        name: ModuleCost(
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            macs_per_pixel=(double[name] - single[name]) / (height * width),
            macs_fixed=2 * single[name] - double[name],
        )
        for name, module in _get_cost_modules(model).items()
    }


def _probe_shapes(
    model: Codec, component: Component, annotated: ir.Model, sizes: list[tuple[int, int]]
) -> Iterator[Shapes]:
    """Yield the shapes of all tensors of `annotated`, for each image size in `sizes`."""
    probe = run_passes(annotated, [AddShapeOutputs(), RemoveAnnotations()])
    with open_session(probe.SerializeToString(), REFERENCE_EXECUTION) as session:
        for size in sizes:
            arrays = (tensor.numpy() for tensor in make_example_inputs(model, component, *size))
            inputs = dict(zip(get_input_names(component, model), arrays, strict=True))
            yield parse_shape_outputs(session.run(inputs))


def _get_layer_type(node: ir.Node, shapes: Shapes) -> str:
    if not count_node_macs(node, shapes):
        return "other"
    is_grouped = node.attributes.get_int("group", 1) != 1
    return "depthwise" if is_grouped and shapes[get_name(node.inputs[1])][1] == 1 else "dense"


def _count_elements(values: list[ir.Value], shapes: Shapes) -> int:
    return sum(math.prod(shapes[get_name(value)]) for value in values)


def _count_component_layers(
    model: Codec, component: Component, annotated: ir.Model
) -> Iterator[LayerCost]:
    height, width = _get_probe_size(model)
    sizes = [(height, width)] if model.tile else [(height, 2 * width), (height, width)]
    shapes = list(_probe_shapes(model, component, annotated, sizes))
    node_regions = map_nodes_to_regions(annotated)

    def convert_to_per_pixel(counts: list[int]) -> float:
        """Return the increase from the smaller size to the larger, or the total for one size."""
        return round((counts[0] - sum(counts[1:])) / (height * width), 4)

    for node in annotated.graph:
        if is_annotation(node) or node.op_type in _ZERO_COST_OPS:
            continue
        tensors = [value for value in (*node.inputs, *node.outputs) if value and value.name]
        weights = [value for value in tensors if value.is_initializer()]
        activations = list(set(tensors).difference(weights))
        traffic = convert_to_per_pixel([_count_elements(activations, item) for item in shapes])
        layer_type = _get_layer_type(node, shapes[0])
        if traffic or layer_type != "other":
            macs = convert_to_per_pixel([count_node_macs(node, item) for item in shapes])
            region = node_regions.get(node, "")
            yield LayerCost(layer_type, region, macs, traffic, _count_elements(weights, shapes[0]))


def count_layer_costs(
    model: Codec, annotated: Mapping[Component, ir.Model]
) -> dict[str, tuple[LayerCost, ...]]:
    """Return the cost of each node of the `annotated` graphs of `model`, by component."""
    return {
        component: tuple(_count_component_layers(model, component, graph))
        for component, graph in annotated.items()
    }

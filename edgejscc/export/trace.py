"""Traces a model's components to annotated ONNX graphs."""

from __future__ import annotations

import copy
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import onnx
import onnx_ir as ir
import onnxsim
import torch
from torch import Tensor, nn

from edgejscc.enums import Component
from edgejscc.errors import EdgeJsccError, summarize_error
from edgejscc.export.passes.modules import rewrite_for_inference
from edgejscc.export.source_lines import SOURCE_LINES_KEY, find_error_location, find_source_lines
from edgejscc.graphs import ANNOTATION_DOMAIN, IR_VERSION, OPSET, get_constant
from edgejscc.models.base import CONDITIONING_INPUTS, Codec
from edgejscc.models.quantization import find_quantizers, find_regions
from edgejscc.quantization.regions import (
    ANNOTATION_OP,
    add_default_annotations,
    make_annotation_attributes,
)

# The attributes of Resize that opset 18 added, with their defaults.
_RESIZE_DEFAULTS = {"keep_aspect_ratio_policy": "stretch", "antialias": 0}


def get_input_name(component: Component) -> str:
    """Return the name of the data input of `component`."""
    return "image" if component == Component.ENCODER else "code"


def get_input_names(component: Component, model: Codec | None = None) -> tuple[str, ...]:
    """Return the names of all arguments of the PyTorch module of `component`, in order."""
    if model is not None and model.variable_rate:
        return get_input_name(component), *model.get_conditioning_inputs(component)
    return get_input_name(component), *CONDITIONING_INPUTS


def get_output_names(model: Codec, component: Component) -> tuple[str, ...]:
    """Return the names of the outputs of `component`, in order."""
    return ("code",) if component == Component.ENCODER else model.output_names


def make_example_inputs(
    model: Codec, component: Component, height: int, width: int
) -> tuple[Tensor, ...]:
    """Return float32 tensors for `get_input_names`, for one image of `height` x `width` pixels."""
    image = torch.full((1, model.config.bands, height, width), 0.5)
    tensor = image if component == Component.ENCODER else torch.ones(model.get_code_shape(image))
    snr_db, cbr = sum(model.config.snr_db_range) / 2, Fraction(model.config.cbr_range[1])
    values = {"snr_db": torch.tensor([snr_db]), "cbr": torch.tensor([float(cbr)])}
    if info := model.variable_rate:
        values["rate_map"] = torch.ones(1, 1, height // info.cell_size, width // info.cell_size)
        values["band_means"] = torch.full((1, model.config.bands), 0.5)
    names = get_input_names(component, model)[1:]
    return tensor, *(values.get(name, torch.zeros(1)) for name in names)


@contextmanager
def silence_exporter() -> Iterator[None]:
    """Suppress `torch.onnx`'s warnings, which concern packages and operators that are not used."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


class _Annotation(nn.Module):
    """Replaces a fake quantizer, and is traced as an annotation node."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        super().__init__()
        self.attributes = attributes

    def forward(self, x: Tensor) -> Tensor:
        op_name = f"{ANNOTATION_DOMAIN}::{ANNOTATION_OP}"
        return torch.onnx.ops.symbolic(
            op_name, [x], self.attributes, dtype=x.dtype, shape=x.shape, version=1
        )


@torch.no_grad()
def _prepare_model(model: Codec) -> Codec:
    """Return a copy of `model` with annotations for its quantizers, and its constants folded."""
    model = copy.deepcopy(model)
    for region_name, region in find_regions(model).items():
        for name, quantizer in find_quantizers(region).items():
            attributes = make_annotation_attributes(
                f"{region_name}.{name}", region_name, signed=quantizer.low < 0
            )
            region.set_submodule(name, _Annotation(attributes))
    for component in Component:
        model.fold_for_export(model.get_submodule(component))
    return model


def _export_component(model: Codec, component: Component) -> onnx.ModelProto:
    stride = model.config.stride
    names = get_input_names(component, model)
    multiples = {"image": stride, "code": 1}
    if info := model.variable_rate:
        multiples |= {"code": stride // info.code_stride, "rate_map": stride // info.cell_size}
    rows, columns = torch.export.Dim("rows"), torch.export.Dim("columns")
    sizes = tuple(
        {2: multiples[name] * rows, 3: multiples[name] * columns} if name in multiples else None
        for name in names
    )
    try:
        with silence_exporter():
            program = torch.onnx.export(
                rewrite_for_inference(model.get_submodule(component)),
                make_example_inputs(model, component, *(model.tile or (11 * stride, 13 * stride))),
                input_names=names,
                output_names=get_output_names(model, component),
                dynamic_shapes=None if model.tile else sizes,
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = summarize_error(error.__cause__ or error)
        if match := re.search(r"translating node .*target=torch\.ops\.\w+\.(\w+)", cause):
            location = find_error_location(error.__cause__ or error)
            cause = f"the operator {match[1]}{location} has no ONNX translation. Replace it."
        raise EdgeJsccError(f"PyTorch could not export the {component}: {cause}") from error
    return program.model_proto  # type: ignore[union-attr]


def _downgrade_to_opset_17(node: ir.Node) -> None:
    """Drop opset 18's attributes where they have no effect. The ONNX checker rejects the others."""
    if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
        node.attributes.pop("noop_with_empty_axes", None)
        node.attributes.setdefault("keepdims", ir.AttrInt64("keepdims", 1))
        if (axes := get_constant(node, 1)) is not None:
            node.attributes.add(ir.AttrInt64s("axes", axes.tolist()))
            node.resize_inputs(1)
    elif node.op_type == "Resize":
        for name, default in _RESIZE_DEFAULTS.items():
            if name in node.attributes and node.attributes[name].value == default:
                del node.attributes[name]
    elif node.op_type == "Split":
        node.attributes.pop("num_outputs", None)


def simplify_graph(exported: onnx.ModelProto) -> ir.Model:
    """Fold the constants of an opset 18 graph, and convert it to `OPSET`."""
    source_lines = find_source_lines(exported)
    proto, _ = onnxsim.simplify(exported)
    graph = proto.graph
    # The exporter's metadata contains local file paths.
    for message in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        message.ClearField("metadata_props")
        message.ClearField("doc_string")
    del graph.value_info[:]
    model = ir.Model(ir.from_proto(graph), ir_version=IR_VERSION, producer_name="edgejscc")
    model.opset_imports[""], model.meta[SOURCE_LINES_KEY] = OPSET, source_lines
    for node in model.graph:
        _downgrade_to_opset_17(node)
    return model


def trace_model(model: Codec) -> dict[Component, ir.Model]:
    """Return the annotated graph of each component of `model`, which is not modified.

    Raises:
        EdgeJsccError: If PyTorch cannot export a component.
    """
    model, graphs = _prepare_model(model), {}
    for component in Component:
        traced = graphs[component] = simplify_graph(_export_component(model, component))
        declared_names = (get_input_name(component), *model.get_conditioning_inputs(component))
        for value in [v for v in traced.graph.inputs if v.name not in declared_names]:
            if value.uses():
                raise EdgeJsccError(
                    f"The {component} reads '{value.name}', which get_conditioning_inputs omits."
                )
            traced.graph.inputs.remove(value)
        if component not in model.fp32_only:
            add_default_annotations(traced, component)
    return graphs

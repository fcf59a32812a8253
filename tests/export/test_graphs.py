"""Tracing, graph passes and output validation."""

import copy
import dataclasses
import json
from fractions import Fraction

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from edgejscc import models
from edgejscc.enums import Backend, Precision
from edgejscc.export.manifest import build_manifest
from edgejscc.export.passes.channels_last import ConvertToChannelsLast
from edgejscc.export.passes.modules import rewrite_for_inference
from edgejscc.export.passes.polyphase import SplitPolyphaseConvolutions
from edgejscc.export.trace import trace_model
from edgejscc.export.validation import OutputMismatchError, validate_outputs
from edgejscc.graphs import RemoveAnnotations, count_graph_macs, run_passes
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import to_planar
from edgejscc.quantization.calibration import calibrate_scales
from edgejscc.quantization.config import make_config_from_scales
from edgejscc.quantization.fp16 import ConvertToFp16, StoreWeightsInFp16, select_fp16_regions
from edgejscc.quantization.qdq import convert_to_int8, get_int8_passes
from edgejscc.quantization.regions import add_default_annotations, group_points_by_region
from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.backends.base import (
    OPTIONAL_BF16_QDQ_KEY,
    OPTIONAL_QDQ_KEY,
    make_conditioning_inputs,
)
from edgejscc.runtime.backends.openvino_rewrites import restore_pointwise_layers
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.workflows import export as workflow

ONNX_BACKENDS = [Backend.ONNXRUNTIME, Backend.OPENVINO]


@pytest.fixture(scope="module")
def manifest(tiny_star):
    return build_manifest(tiny_star, Fraction(1, 6))


@pytest.fixture(scope="module")
def int8_config(manifest, tiny_star_traced):
    scales = calibrate_scales(manifest, tiny_star_traced, [make_test_pattern(72, 136, 3)] * 12)
    return make_config_from_scales(manifest.pair_id, scales, tiny_star_traced.values())


def open_graph(graph, backend=Backend.ONNXRUNTIME, precision=Precision.FP32):
    return open_session(graph.SerializeToString(), ExecutionConfig(backend, precision), threads=1)


def open_sessions(traced, passes=None, backend=Backend.ONNXRUNTIME):
    return {
        component: open_graph(run_passes(annotated, passes or [RemoveAnnotations()]), backend)
        for component, annotated in traced.items()
    }


def parse_graph(text, **weight_shapes):
    """Parse a graph in ONNX's text syntax, and add initializers of ones with the given shapes."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    for name, shape in weight_shapes.items():
        tensor = onnx.numpy_helper.from_array(np.ones(shape, np.float32), name)
        model.graph.initializer.append(tensor)
    return model


def list_op_types(graph):
    return [node.op_type for node in graph.graph.node]


@torch.no_grad()
def make_decoder_inputs(model, height, width):
    image = torch.from_numpy(to_planar(make_test_pattern(height, width, 3)))
    conditioning = make_conditioning_inputs(10, 0.25)
    code = model.encoder(image, *map(torch.from_numpy, conditioning.values()))
    return {"code": code.numpy(), **conditioning}


@pytest.mark.parametrize("name", ["starjscc", "starjscc-edge"])
@torch.no_grad()
def test_module_rewrites_preserve_outputs(name):
    model, conditioning = models.load(name), (torch.tensor([7.0]), torch.tensor([0.2]))
    tensor = torch.rand(1, 3, 24, 40)
    for module in (model.encoder, model.decoder):
        folded = copy.deepcopy(module)
        model.fold_for_export(folded)
        actual = rewrite_for_inference(folded)(tensor, *conditioning)
        tensor = module(tensor, *conditioning)
        torch.testing.assert_close(actual, tensor, atol=2e-4, rtol=1e-3)


def test_int8_removes_clip_only_if_quantization_saturates_first():
    model = models.build("starjscc-edge", encoder=[96, 32, 1], decoder=[96, 32, 1]).eval()
    annotated = trace_model(model)["encoder"]
    (points,) = group_points_by_region(annotated).values()
    assert [node.op_type for node in annotated.graph].count("Clip") == 2
    for max_value, expected_count in (4.9, 1), (5.1, 2):
        scales = {point.name: max_value / 128 for point in points}
        graph = convert_to_int8(annotated, make_config_from_scales("pair", scales, [annotated]))
        assert list_op_types(graph).count("Clip") == expected_count


def test_graphs_use_standard_opset_17_without_local_paths(tiny_star_traced):
    for annotated in tiny_star_traced.values():
        graph = run_passes(annotated, [RemoveAnnotations()])
        onnx.checker.check_model(graph, full_check=True)
        assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 17)]
        assert not set(list_op_types(graph)) & {"PRelu", "ConvTranspose", "Site"}
        assert b"site-packages" not in graph.SerializeToString()


def test_run_passes_does_not_modify_its_input(tiny_star_traced, int8_config):
    annotated = tiny_star_traced["decoder"]
    before = ir.to_proto(annotated)
    passes = [*get_int8_passes(int8_config), ConvertToChannelsLast(annotated), StoreWeightsInFp16()]
    run_passes(annotated, passes)
    assert ir.to_proto(annotated) == before


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_fp32_graphs_match_pytorch(tiny_star, tiny_star_traced, backend):
    assert validate_outputs(tiny_star, open_sessions(tiny_star_traced, backend=backend)) < 1e-4


def test_polyphase_split_removes_zero_taps_and_matches_pytorch(tiny_star, tiny_star_traced):
    def count_weights(passes):
        tensors = run_passes(tiny_star_traced["decoder"], passes).graph.initializer
        return sum(np.prod(tensor.dims) for tensor in tensors if len(tensor.dims) == 4)

    passes = [RemoveAnnotations(), SplitPolyphaseConvolutions()]
    assert count_weights(passes[:1]) - count_weights(passes) == (36 - 25) * (96 * 32 + 32 * 16)
    assert validate_outputs(tiny_star, open_sessions(tiny_star_traced, passes)) < 1e-4


def test_validation_detects_different_weights(tiny_star, tiny_star_traced):
    other = copy.deepcopy(tiny_star)
    other.decoder.head.weight.data *= 1.02
    with pytest.raises(OutputMismatchError, match=r"Decoder output mismatch.*tolerance=1.0e-03"):
        validate_outputs(other, open_sessions(tiny_star_traced))


@pytest.mark.parametrize(
    ("name", "distort", "message"),
    [
        ("snr_db", lambda _: np.float32([10]), "'snr_db' has no effect"),
        ("cbr", lambda _: np.float32([0.125]), "'cbr' has no effect"),
        ("cbr", lambda cbr: 1.5 * cbr, "rate mask mismatch"),
    ],
)
def test_validation_detects_wrong_conditioning(tiny_star, tiny_star_traced, name, distort, message):
    session = open_sessions(tiny_star_traced)["encoder"]

    class DistortedInputSession:
        def run(self, inputs):
            return session.run({**inputs, name: distort(inputs[name])})

    with pytest.raises(OutputMismatchError, match=message):
        validate_outputs(tiny_star, {"encoder": DistortedInputSession()}, tolerance=np.inf)


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_int8_error_is_nonzero_and_bounded(tiny_star, tiny_star_traced, int8_config, backend):
    sessions = open_sessions(tiny_star_traced, get_int8_passes(int8_config), backend)
    assert 1e-3 < validate_outputs(tiny_star, sessions, tolerance=0.5) < 0.5


@pytest.mark.parametrize("backend", ONNX_BACKENDS)
def test_channels_last_preserves_outputs(tiny_star, tiny_star_traced, int8_config, backend):
    annotated, passes = tiny_star_traced["decoder"], get_int8_passes(int8_config)
    original = run_passes(annotated, passes)
    converted = run_passes(annotated, [*passes, ConvertToChannelsLast(annotated)])
    assert "DepthToSpace" not in list_op_types(converted)
    inputs = make_decoder_inputs(tiny_star, 40, 56)
    expected = open_graph(original, backend).run(inputs)["image"].copy()
    actual = open_graph(converted, backend).run(inputs)["image"]
    assert np.abs(actual - expected).mean() < 0.01 * expected.std()


def test_openvino_dynamic_int8_graph_matches_static_graph(tiny_star, tiny_star_traced, int8_config):
    graph = convert_to_int8(tiny_star_traced["decoder"], int8_config)
    static, dynamic = (open_graph(graph, Backend.OPENVINO, Precision.INT8) for _ in range(2))
    dynamic.run(make_decoder_inputs(tiny_star, 16, 16))
    inputs = make_decoder_inputs(tiny_star, 40, 56)
    expected = static.run(inputs)["image"]
    assert np.abs(dynamic.run(inputs)["image"] - expected).mean() < 0.03 * expected.std()


def test_int8_quantizes_only_selected_regions(tiny_star_traced, int8_config):
    annotated = tiny_star_traced["encoder"]
    name, points = next(iter(group_points_by_region(annotated).items()))
    graph = convert_to_int8(annotated, dataclasses.replace(int8_config, regions=(name,)))
    quantized = [node.input[0] for node in graph.graph.node if node.op_type == "QuantizeLinear"]
    assert quantized == [point.input_name for point in points]


def test_bf16_metadata_keeps_only_qdq_pairs_of_dense_layers(tiny_star_traced, int8_config):
    annotated = tiny_star_traced["encoder"]
    metadata = {e.key: e.value for e in convert_to_int8(annotated, int8_config).metadata_props}
    regions = group_points_by_region(annotated)
    points = [point for name in regions if ".stages.2." in name for point in regions[name]]

    def get_required(key):
        optional = {output_name for _, output_name in json.loads(metadata[key])}
        return {p.name.split(".", 5)[5] for p in points if p.output_name not in optional}

    dense_inputs = {"star.input", "star.product"}
    other_inputs = {"spatial.input", "star.gate_out", "star.value_out", "star.projected"}
    assert get_required(OPTIONAL_BF16_QDQ_KEY) == dense_inputs
    assert get_required(OPTIONAL_QDQ_KEY) == dense_inputs | other_inputs


def test_qdq_pair_shared_by_two_layers_is_required():
    text = "g (float[1,4,8,8] x) => (float[1,4,6,6] y) { t = Conv(x, first) y = Conv(t, second) }"
    annotated = ir.from_proto(parse_graph(text, first=(4, 4, 1, 1), second=(4, 4, 3, 3)))
    add_default_annotations(annotated, "encoder")
    regions = group_points_by_region(annotated).values()
    scales = {point.name: 0.01 for points in regions for point in points}
    graph = convert_to_int8(annotated, make_config_from_scales("", scales, [annotated]))
    assert list_op_types(graph).count("QuantizeLinear") == 3
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    for key in OPTIONAL_QDQ_KEY, OPTIONAL_BF16_QDQ_KEY:
        assert json.loads(metadata[key]) == [["encoder.conv1.output", "y"]]


def test_openvino_restores_pointwise_convolutions(tiny_star_traced, int8_config):
    annotated = tiny_star_traced["decoder"]
    passes = [*get_int8_passes(int8_config), ConvertToChannelsLast(annotated), StoreWeightsInFp16()]
    openvino = BACKENDS[Backend.OPENVINO].import_backend_module()
    model = openvino.Core().read_model(run_passes(annotated, passes).SerializeToString())

    def count_spatial_matmuls():
        matmuls = (op for op in model.get_ordered_ops() if op.get_type_name() == "MatMul")
        return sum(len(op.get_output_partial_shape(0)) == 4 for op in matmuls)

    assert count_spatial_matmuls() == 5
    restore_pointwise_layers(openvino, model)
    assert count_spatial_matmuls() == 0


def test_export_skips_regions_excluded_from_quantization(
    tiny_star, tiny_star_traced, int8_config, tmp_path, monkeypatch
):
    model = copy.deepcopy(tiny_star)
    model.provenance.int8_scales = int8_config.scales
    monkeypatch.setattr(workflow, "trace_model", lambda _: tiny_star_traced)
    options = workflow.ExportOptions(precision="int8", max_drop=9)
    regions = workflow.export(model, tmp_path, options).variant.info.quantization.regions
    assert set(regions) == {name for name in int8_config.regions if ".blocks." in name}
    assert len(regions) == len(int8_config.regions) - 4


def test_fp16_error_is_nonzero_and_bounded(tiny_star, tiny_star_traced, manifest):
    config = select_fp16_regions(manifest, tiny_star_traced, None)
    assert len(config.regions) == 12
    passes = [ConvertToFp16(config), RemoveAnnotations()]
    for annotated in tiny_star_traced.values():
        onnx.checker.check_model(run_passes(annotated, passes), full_check=True)
    assert validate_outputs(tiny_star, open_sessions(tiny_star_traced, passes), None, 0.01) > 1e-5


def test_fp16_excludes_region_that_may_overflow(tiny_star_traced, manifest):
    traced = {component: graph.clone() for component, graph in tiny_star_traced.items()}
    weight = traced["decoder"].graph.initializers["stages.2.blocks.0.star.value.weight"]
    weight.const_value = ir.tensor(weight.const_value.numpy() * 1e5)
    regions = select_fp16_regions(manifest, traced, None).regions
    assert "decoder.stages.2.blocks.0.star" not in regions
    assert "encoder.stages.2.blocks.0.star" in regions


def test_count_graph_macs_covers_convolutions_and_matrix_products():
    text = """g (float[1,3,h,w] x) => (float[1,7] y) {
        a = Conv(x, conv)  b = ConvTranspose(a, transposed)  c = MatMul(b, matmul)
        d = Flatten(c)  y = Gemm <transB = 1> (d, gemm) }"""
    weights = {"conv": (4, 3, 3, 3), "transposed": (4, 2, 2, 2), "matmul": (5, 6), "gemm": (7, 60)}
    inputs = {"x": np.ones((1, 3, 6, 6), np.float32)}
    macs = count_graph_macs(parse_graph(text, **weights), lambda g: open_graph(g).run(inputs))
    assert macs == 64 * 27 + 64 * 8 + 60 * 5 + 7 * 60

"""Complete models in TFLite: operator placement, and parity with PyTorch and ONNX."""

import functools
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from edgejscc import models
from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Backend, Component, GraphFormat, Precision
from edgejscc.export.formats import FORMATS, TracedModel
from edgejscc.export.manifest import build_manifest
from edgejscc.export.trace import trace_model
from edgejscc.export.validation import FP32_TOLERANCE, validate_outputs
from edgejscc.graphs import CONVOLUTION_OPS, run_passes
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import to_planar
from edgejscc.models.base import Codec, CodecConfig, CodecDecoder, CodecEncoder
from edgejscc.quantization.calibration import calibrate_scales
from edgejscc.quantization.config import make_config_from_scales
from edgejscc.quantization.fp16 import (
    StoreWeightsInFp16,
    make_stress_images,
    select_fp16_regions,
)
from edgejscc.quantization.qdq import get_int8_passes
from edgejscc.quantization.regions import group_points_by_region, map_nodes_to_regions
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.runtime.selftest import TOLERANCES
from edgejscc.tasks.base import compute_relative_error

TILE = (48, 80)
CONDITIONING = {"snr_db": np.float32([7]), "cbr": np.float32([0.15])}
PRECISIONS = ("fp32", "fp16", "int8")


def make_conv_bn_relu(conv):
    norm = nn.BatchNorm2d(conv.out_channels)
    norm.running_mean.normal_(std=0.05)
    norm.running_var.uniform_(0.2, 0.5)
    return nn.Sequential(conv, norm, nn.ReLU())


class PlainEncoder(CodecEncoder):
    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.Sequential(
            make_conv_bn_relu(nn.Conv2d(3, 16, 5, 2, 2)),
            make_conv_bn_relu(nn.Conv2d(16, 16, 3, 2, 1, groups=16)),
            nn.GroupNorm(4, 16),
            nn.GELU(),
            nn.Conv2d(16, config.code_channels, 3, 2, 1),
        )

    def analyze(self, centered, snr_db, cbr):
        return self.layers(centered)


class PlainDecoder(CodecDecoder):
    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.Sequential(
            make_conv_bn_relu(nn.ConvTranspose2d(config.code_channels, 16, 4, 2, 1)),
            nn.Conv2d(16, 48, 3, padding=1, padding_mode="reflect"),
            nn.PixelShuffle(4),
        )

    def synthesize(self, code, snr_db, cbr):
        return self.layers(code)


class PlainCodec(Codec):
    """A user-defined codec with no quantization points and no SNR conditioning."""

    def __init__(self):
        config = CodecConfig()
        super().__init__("plain", config, PlainEncoder(config), PlainDecoder(config))

    def get_conditioning_inputs(self, component):
        return ("cbr",)


BUILDERS = {
    "edge": lambda: models.build("starjscc-edge", encoder=(32, 48, 1), decoder=(32, 48, 1)),
    "star": lambda: models.build("starjscc", widths=(16, 16, 16), depths=(0, 0, 1)),
    "plain": PlainCodec,
}


@dataclass(eq=False)
class ConvertedModel:
    source: TracedModel
    configs: dict

    @functools.cache  # noqa: B019
    def convert_graph(self, component, precision):
        return FORMATS[GraphFormat.TFLITE].convert(
            self.source, component, precision, self.configs[precision]
        )

    def open_session(self, component, precision):
        execution = ExecutionConfig(Backend.LITERT, Precision(precision))
        return open_session(self.convert_graph(component, precision), execution, threads=1)

    def open_interpreter(self, component, precision):
        interpreter = Interpreter(
            model_content=self.convert_graph(component, precision), num_threads=1
        )
        interpreter.allocate_tensors()
        return interpreter


@pytest.fixture(scope="module", params=BUILDERS)
def converted(request):
    torch.manual_seed(0)
    model = BUILDERS[request.param]().eval()
    annotated, manifest = trace_model(model), build_manifest(model, Fraction(1, 6))
    scales = calibrate_scales(manifest, annotated, [make_test_pattern(*TILE, 3)] * 12)
    configs = {
        "fp32": QuantizationConfig(manifest.pair_id),
        "fp16": select_fp16_regions(manifest, annotated, None),
        "int8": make_config_from_scales(manifest.pair_id, scales, annotated.values()),
    }
    return ConvertedModel(TracedModel(model, annotated, TILE), configs)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_outputs_match_pytorch(converted, precision):
    sessions = {component: converted.open_session(component, precision) for component in Component}
    tolerance = FP32_TOLERANCE if precision == "fp32" else TOLERANCES[precision]
    assert validate_outputs(converted.source.model, sessions, TILE, tolerance) <= tolerance


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("component", Component)
def test_graph_has_no_flex_operators_and_delegates_all_convolutions(
    converted, component, precision
):
    operators = converted.open_interpreter(component, precision)._get_ops_details()
    assert not [op for op in operators if op["op_name"].startswith(("Flex", "CUSTOM"))]
    delegated = {index for op in operators if op["op_name"] == "DELEGATE" for index in op["inputs"]}
    delegated |= {
        op["outputs"][0]
        for op in operators
        if op["op_name"] == "DEQUANTIZE" and op["inputs"][0] in delegated
    }
    weights = {op["inputs"][1] for op in operators if "CONV" in op["op_name"]}
    assert weights
    assert weights <= delegated


@pytest.mark.parametrize("component", Component)
def test_int8_regions_use_integer_operators_with_configured_scales(converted, component):
    interpreter, config = converted.open_interpreter(component, "int8"), converted.configs["int8"]
    regions = group_points_by_region(converted.source.annotated[component]).values()
    expected_scales = {
        np.float32(config.scales[point.name]) for points in regions for point in points
    }
    tensors = interpreter.get_tensor_details()
    operators = [op for op in interpreter._get_ops_details() if op["op_name"] != "DELEGATE"]
    int8_ops = [op for op in operators if op["result_types"] == [np.int8]]
    assert {
        np.float32(tensors[op["outputs"][0]]["quantization"][0]) for op in int8_ops
    } <= expected_scales
    computed = {op["outputs"][0] for op in operators}
    constants = {op["outputs"][0] for op in operators if op["inputs"][0] not in computed}
    constants -= {op["outputs"][0] for op in operators if op["operand_types"][0] == np.float16}
    convolutions = [op for op in operators if "CONV" in op["op_name"] and op not in int8_ops]
    # Only the three parts of a 7x7 depthwise layer dequantize their weights.
    dequantized = [op for op in convolutions if op["inputs"][1] in constants]
    assert all(tensors[op["inputs"][1]]["shape"][2] == 7 for op in dequantized)
    region_nodes = map_nodes_to_regions(converted.source.annotated[component])
    expected_count = sum(node.op_type in CONVOLUTION_OPS for node in region_nodes)
    assert sum("CONV" in op["op_name"] for op in int8_ops) + len(dequantized) / 3 == expected_count
    counts = Counter(op["op_name"] for op in operators if op["inputs"][0] in computed)
    # A transposed convolution has no fused activation, so its ReLU needs a second Q/DQ pair.
    assert counts["DEQUANTIZE"] <= len(regions) + counts["TRANSPOSE_CONV"]
    assert all(port["dtype"] == np.float32 for port in interpreter.get_input_details())


def test_int8_output_is_closer_to_onnx_int8_than_to_fp32(converted):
    inputs = {"image": to_planar(make_test_pattern(*TILE, 3)), **CONDITIONING}
    passes = [*get_int8_passes(converted.configs["int8"]), StoreWeightsInFp16()]
    graph = run_passes(converted.source.annotated["encoder"], passes).SerializeToString()
    execution = ExecutionConfig(Backend.ONNXRUNTIME, Precision.INT8)
    expected = open_session(graph, execution, threads=1).run(inputs)["code"]
    actual, fp32 = (
        converted.open_session("encoder", p).run(inputs)["code"] for p in ("int8", "fp32")
    )
    assert compute_relative_error(actual, expected) < 0.7 * compute_relative_error(actual, fp32)


def test_reduced_precision_shrinks_files(converted):
    sizes = [
        sum(len(converted.convert_graph(component, p)) for component in Component)
        for p in PRECISIONS
    ]
    assert max(sizes[1:]) < sizes[0]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_stress_images_give_finite_outputs(converted, precision):
    encoder, decoder = (converted.open_session(component, precision) for component in Component)
    for image in make_stress_images(*TILE, 3):
        code = encoder.run({"image": to_planar(image), **CONDITIONING})["code"]
        assert np.isfinite(decoder.run({"code": code, **CONDITIONING})["image"]).all()


def test_signature_matches_manifest_names(converted):
    (ports,) = converted.open_interpreter("encoder", "fp32").get_signature_list().values()
    assert set(ports["inputs"]) == {
        "image",
        *converted.source.model.get_conditioning_inputs("encoder"),
    }
    assert ports["outputs"] == ["code"]

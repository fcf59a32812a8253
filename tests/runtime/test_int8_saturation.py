"""INT8 layers give the exact sum at full scale, which x86 without VNNI saturates by default."""

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import arrays

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.models.quantization import Int8Layer, get_quantized_state, prepare_qat
from edgejscc.quantization.qdq import convert_to_int8, select_weight_scales
from edgejscc.quantization.regions import add_default_annotations
from edgejscc.runtime.backends import cpu
from edgejscc.runtime.backends.base import SEVEN_BIT_WEIGHTS
from edgejscc.runtime.backends.openvino_rewrites import halve_weights
from edgejscc.runtime.execution import ExecutionConfig, open_session

# The operator, the weight shape and the group count, for 16 input channels.
LAYERS = {
    "dense": ("Conv", (8, 16, 3, 3), 1),
    "pointwise": ("Conv", (8, 16, 1, 1), 1),
    "grouped": ("Conv", (8, 8, 3, 3), 2),
    "depthwise": ("Conv", (16, 1, 3, 3), 16),
    "depthwise_multiplier": ("Conv", (32, 1, 3, 3), 16),
    "transposed": ("ConvTranspose", (16, 8, 3, 3), 1),
}


def build_graphs(layer, max_weight):
    """Return the FP32 and INT8 graphs of a layer with weights near `max_weight` / 64."""
    op_type, shape, group_count = LAYERS[layer]
    weights = max_weight - np.random.default_rng(0).integers(0, 4, shape)
    weights[:, :, 0, 0] = max_weight
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "layer (float[1, 16, 6, 6] x) => (float[1, c, h, w] y)"
        f"{{ y = {op_type} <group = {group_count}> (x, weights) }}"
    )
    tensor = onnx.numpy_helper.from_array((weights / 64).astype(np.float32), "weights")
    model.graph.initializer.append(tensor)
    fp32 = model.SerializeToString()
    peak = np.prod(shape[2:]) * 16 / group_count * max_weight / 64
    scales = {"encoder.conv0.input": 1 / 127, "encoder.conv0.output": float(peak / 127)}
    config = QuantizationConfig("pair", ("encoder.conv0",), scales)
    annotated = onnx_ir.from_proto(model)
    add_default_annotations(annotated, "encoder")
    return fp32, convert_to_int8(annotated, config)


@pytest.mark.parametrize("backend_name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("max_weight", [63, 127])
@pytest.mark.parametrize("layer", LAYERS)
def test_full_scale_input_does_not_saturate(layer, max_weight, backend_name):
    fp32, int8 = build_graphs(layer, max_weight)
    inputs = {"x": np.ones((1, 16, 6, 6), np.float32)}
    expected = open_session(fp32, ExecutionConfig("onnxruntime", "fp32")).run(inputs)["y"]
    session = open_session(int8.SerializeToString(), ExecutionConfig(backend_name, "int8"))
    np.testing.assert_allclose(session.run(inputs)["y"], expected, atol=0.015 * expected.max())


@pytest.mark.parametrize(
    ("layer", "max_weight", "expected"),
    [
        ("dense", 63, True),
        ("dense", 127, False),
        ("depthwise", 127, True),
        ("depthwise_multiplier", 127, False),
    ],
)
def test_metadata_marks_graphs_that_cannot_saturate(layer, max_weight, expected):
    _, int8 = build_graphs(layer, max_weight)
    assert (SEVEN_BIT_WEIGHTS in {entry.key for entry in int8.metadata_props}) == expected


@given(arrays(np.int8, (3, 4, 2, 2)))
def test_halving_bounds_the_error_of_each_weight_and_of_each_sum(weights):
    for axis in 0, 1:
        halved = halve_weights(weights, axis).astype(int)
        errors = 2 * halved - weights
        assert np.abs(halved).max() <= 64 and np.abs(errors).max() <= 1
        assert np.abs(errors.sum(axis=(1 - axis, 2, 3))).max() <= 1


@pytest.mark.parametrize("storage_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("group_count", "expected_max"), [(1, 63), (32, 127)])
def test_export_recovers_qat_weight_scales(group_count, expected_max, storage_dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Int8Layer(torch.nn.Conv2d(32, 32, 3, groups=group_count)))
    prepare_qat(model, {"0.input": 1.0, "0.output": 1.0})
    weights = get_quantized_state(model)[0]["0.conv.weight"].to(storage_dtype).float().numpy()
    peaks = np.abs(weights).max(axis=(1, 2, 3), keepdims=True)
    quantized = weights / select_weight_scales(weights, peaks)
    assert np.rint(np.abs(quantized).max()) == expected_max
    np.testing.assert_allclose(quantized, np.rint(quantized), atol=0.13)


@pytest.mark.parametrize(
    ("machine", "features", "isa_limit", "expected"),
    [
        ("x86_64", ("avx2",), None, True),
        ("x86_64", ("avx2", "avx512bw"), None, True),
        ("AMD64", (), None, True),
        ("x86_64", ("avx2", "avx_vnni"), None, False),
        ("x86_64", ("avx512_vnni",), "AVX2", True),
        ("aarch64", (), None, False),
    ],
)
def test_saturation_is_assumed_unless_vnni_is_usable(
    monkeypatch, machine, features, isa_limit, expected
):
    monkeypatch.setattr(cpu.platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu, "get_cpu_features", lambda: features)
    monkeypatch.setattr(cpu, "get_isa_limit", lambda: isa_limit)
    assert cpu.can_saturate_int8() == expected

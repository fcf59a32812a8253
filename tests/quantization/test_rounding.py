"""Post-training rounding of weights."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from edgejscc.quantization.qdq import select_weight_scales
from edgejscc.quantization.rounding import _sample_input_vectors, round_weight


@pytest.mark.parametrize("group_count", [1, 2])
def test_rounding_stays_on_the_7_bit_grid_and_beats_nearest_8_bit_rounding(group_count):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(8, 16, 3, 3)).astype(np.float32)
    mixing = rng.normal(size=(6, 144))
    fit_inputs, test_inputs = (
        rng.normal(size=(2, 2000, 6)) @ mixing + rng.normal(size=(2, 2000, 144)) / 10
    )
    correlations = [group.T @ group for group in np.split(fit_inputs, group_count, axis=1)]
    rounded = round_weight(weight, correlations)

    peaks = np.abs(rounded).max(axis=(1, 2, 3), keepdims=True)
    np.testing.assert_allclose(select_weight_scales(rounded, peaks), peaks / 63)
    nearest = np.rint(weight / peaks * 127) * peaks / 127
    rounded_error, nearest_error = (
        np.square(test_inputs @ (item - weight).reshape(8, -1).T).mean()
        for item in (rounded, nearest)
    )
    assert rounded_error < nearest_error


def test_rounding_accepts_zero_inputs_and_zero_weights():
    weight = np.float32([[0, 0, 0], [63, 1.2, -2.7]])
    rounded = round_weight(weight, [np.zeros((3, 3))])
    np.testing.assert_allclose(rounded, [[0, 0, 0], [63, 1, -3]], atol=1e-6)


def test_sampled_vectors_are_the_inputs_of_the_convolution():
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(1, 2, 3, 2)).astype(np.float32)
    values = rng.normal(size=(1, 2, 9, 8)).astype(np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1,2,9,8] x) => (float[1,1,h,w] y) '
        "{ y = Conv <strides = [2, 1], dilations = [1, 2], pads = [1, 2, 1, 2]> (x, weight) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    rows = _sample_input_vectors(ir.from_proto(model).graph[0], values, 1000, rng)
    tensors = map(torch.from_numpy, (values, weight))
    expected = torch.conv2d(*tensors, stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    actual = rows @ weight.ravel()
    np.testing.assert_allclose(np.sort(actual), np.sort(expected.ravel()), atol=1e-5)

"""Each operator's translation, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper

from edgejscc.export.formats.tflite.tensors import UntranslatableError
from edgejscc.export.formats.tflite.translate import translate_model
from edgejscc.runtime.execution import ExecutionConfig, open_session

SHAPE = (1, 4, 6, 10)
RNG = np.random.default_rng(0)
WEIGHTS = {
    "k3": (8, 4, 3, 3),
    "k5": (8, 4, 5, 4),
    "grouped": (8, 2, 3, 3),
    "depthwise": (8, 1, 3, 3),
    "wide": (4, 1, 7, 7),
    "up": (4, 8, 3, 3),
    "up2": (4, 8, 2, 2),
    "line": (8, 4, 3),
    "matrix": (10, 8),
    "square": (10, 10),
    "b8": (8,),
    "b4": (4,),
    "b10": (10,),
    "slopes": (4, 1, 1),
}
INTEGERS = {
    "at1": [1],
    "at2": [2],
    "at3": [3],
    "last": [-1],
    "far": [-99],
    "spatial": [2, 3],
    "parts": [1, 3],
    "indices": [3, -4, 1],
    "margins": [0, 0, 1, 2, 0, 0, 3, 0],
    "crops": [0, 0, -1, 2, 0, 0, 1, -3],
    "rows": [-1, 10],
    "lines": [1, 4, 60],
    "repeats": [1, 2, 1, 3],
    "larger": [1, 4, 12, 30],
}
NUMBERS = {"half": 0.5, "zero": 0, "one": 1, "two": 2, "six": 6, "root2": 2**0.5}
CONSTANTS = {
    **{name: RNG.standard_normal(shape, np.float32) for name, shape in WEIGHTS.items()},
    **{name: np.array(values, np.int64) for name, values in INTEGERS.items()},
    **{name: np.array(value, np.float32) for name, value in NUMBERS.items()},
    "tuples": np.array([[0, 3], [0, -4]], np.int64),
    "elements": RNG.permuted(np.broadcast_to(np.arange(10), SHAPE), axis=3)[..., :3] - 10,
    "first": np.array(0, np.int64),
    "scale": np.array(0.05, np.float32),
    "zero_point": np.array(128, np.uint8),
    "quantized": RNG.integers(-127, 128, (4, 4, 3, 3), np.int8),
    "scales": np.float32([0.001, 0.002, 0.003, 0.004]),
    "zeros": np.zeros(4, np.int8),
}
UNARY = "Abs Ceil Cos Elu Exp Floor HardSigmoid HardSwish Identity Neg Reciprocal Relu Round "
UNARY += "Sigmoid Sign Sin Softplus Tanh GlobalAveragePool Flatten Transpose"
BODIES = [
    *(f"y = {name}(x)" for name in UNARY.split()),
    *(f"y = {name}(x, slopes)" for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")),
    *(
        f"m = {name}(x, slopes); y = Cast<to=1>(m)"
        for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    ),
    *(f"y = Reduce{name}<axes=[1,3], keepdims=0>(x)" for name in ("Mean", "Max", "Min", "L2")),
    "y = ReduceSum(x, spatial)",
    "r = Round(x); m = Less(r, one); y = Cast<to=1>(m)",
    "r = Round(x); m = Equal(r, one); n = Not(m); y = Where(n, x, half)",
    "a = Less(x, one); b = Greater(x, zero); c = And(a, b); d = Not(a); m = Or(c, d); "
    "y = Where(m, x, b10)",
    "a = Abs(x); b = Sqrt(a); c = Log(b); d = Pow(c, two); y = Pow(d, half)",
    "y = LeakyRelu<alpha=0.3>(x)",
    "y = Clip(x, zero, six)",
    "y = Clip(x, half, one)",
    "y = Clip(x, half)",
    "a = Div(x, root2); b = Erf(a); c = Add(b, one); d = Mul(half, c); y = Mul(x, d)",
    "y = Softmax<axis=2>(x)",
    "y = LayerNormalization(x, b10, b10)",
    "y = InstanceNormalization(x, b4, b4)",
    "v = Abs(b4); y = BatchNormalization(x, b4, b4, b4, v)",
    "y = Conv<pads=[1,1,1,1]>(x, k3, b8)",
    "y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, k3)",
    "y = Conv<pads=[0,0,1,1], strides=[2,2]>(x, k3)",
    "y = Conv<pads=[2,0,1,3], strides=[1,3]>(x, k5, b8)",
    "y = Conv<pads=[2,1,2,1], dilations=[2,1]>(x, k3)",
    "y = Conv<group=2>(x, grouped, b8)",
    "y = Conv<group=4, pads=[1,1,1,1]>(x, depthwise, b8)",
    "y = Conv<group=4, pads=[3,3,3,3]>(x, wide, b4)",
    "y = Conv<group=4, pads=[3,3,3,3], strides=[2,2]>(x, wide, b4)",
    "r = Reshape(x, lines); y = Conv<pads=[1,1], strides=[2]>(r, line, b8)",
    "y = ConvTranspose<strides=[2,2]>(x, up2, b8)",
    "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, up, b8)",
    "y = ConvTranspose<strides=[2,3], output_padding=[1,2]>(x, up, b8)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    'y = Resize<mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric">'
    "(x, , , larger)",
    'y = Resize<mode="linear">(x, , , larger)',
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , larger)',
    "y = MatMul(x, matrix)",
    "t = Transpose<perm=[0,1,3,2]>(x); y = MatMul(x, t)",
    "r = Reshape(x, rows); y = Gemm<alpha=2.0, beta=0.5>(r, matrix, b8)",
    "r = Reshape(x, rows); y = Gemm<transB=1>(r, r)",
    "y = Slice(x, at1, last, at3, at2)",
    "y = Slice(x, last, far, at2, last)",
    "y = Gather<axis=1>(x, indices)",
    "y = Gather<axis=2>(x, first)",
    "y, i = TopK(x, at3)",
    "v, i = TopK<axis=1, largest=0>(x, at2); y = Cast<to=1>(i)",
    "r = Round(x); v, i = TopK<axis=2>(r, at3); y = Cast<to=1>(i)",
    "c = Clip(x, , one); t = Tanh(c); f = Floor(t); i = Cast<to=7>(f); y = Gather(matrix, i)",
    "v, i = TopK<axis=2>(x, at3); n = Neg(x); y = GatherElements<axis=2>(n, i)",
    "y = GatherElements<axis=3>(x, elements)",
    "y = GatherND(x, tuples)",
    "v, i = TopK(x, at2); y = GatherND<batch_dims=0>(square, i)",
    "u = GatherND(x, tuples); n = Neg(u); y = ScatterND(x, tuples, n)",
    "v, i = TopK(x, at2); u = GatherND(square, i); n = Neg(u); y = ScatterND(square, i, n)",
    "v, i = TopK(x, at3); y = ScatterElements<axis=3>(x, elements, v)",
    "v, i = TopK<axis=1>(x, at2); n = Neg(v); y = ScatterElements<axis=1>(x, i, n)",
    'v, i = TopK(x, at2); y = ScatterElements<axis=-1, reduction="add">(x, i, v)',
    'y = Einsum<equation="b c h w, w k -> b k c h">(x, matrix)',
    'y = Einsum<equation="bchw,bcgw->bghc">(x, x)',
    "a, b = Split<axis=1>(x, parts); y = Concat<axis=1>(b, a)",
    "y = Pad(x, crops, half)",
    'y = Pad<mode="reflect">(x, margins)',
    'y = Pad<mode="edge">(x, margins)',
    "y = Tile(x, repeats)",
    "m = ReduceSum(x, spatial); s = Shape(x); y = Expand(m, s)",
    "u = Unsqueeze(x, at2); y = Squeeze(u, at2)",
    "y = SpaceToDepth<blocksize=2>(x)",
    "c = Conv(x, k3); y = DepthToSpace<blocksize=2>(c)",
    'c = Conv(x, k3); y = DepthToSpace<blocksize=2, mode="CRD">(c)',
]


def build_graph(body, port="x"):
    """`x` arrives channels first, and `image` channels last."""
    statements = body.replace("; ", "\n")
    start = "" if port == "x" else f"x = Identity({port})"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[1,4,6,10] {port}) => (float[] y)'
        f"{{ {start}\n{statements} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in CONSTANTS.items())
    return model


def run_both_backends(body, port):
    model, inputs = build_graph(body, port), {port: np.random.default_rng(1).normal(0, 2, SHAPE)}
    inputs[port] = inputs[port].astype(np.float32)
    content = translate_model(model, {port: SHAPE})
    actual, expected = (
        open_session(graph, ExecutionConfig(backend, "fp32"), threads=1).run(inputs)["y"]
        for backend, graph in (("litert", content), ("onnxruntime", model.SerializeToString()))
    )
    return actual, expected, content


@pytest.mark.parametrize("port", ["x", "image"])
@pytest.mark.parametrize("body", BODIES)
def test_operator_matches_onnx_runtime(body, port):
    actual, expected, _ = run_both_backends(body, port)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    "layer",
    [
        "w = DequantizeLinear<axis=0>(quantized, scales, zeros); "
        f"c = Conv<pads=[1,1,1,1], strides=[2,2]>(d, w, b4); e = {activation}"
        for activation in ("Identity(c)", "Relu(c)", "Clip(c, zero, six)", "Clip(c, half, one)")
    ]
    + [
        "w = DequantizeLinear<axis=1>(quantized, scales, zeros); "
        "e = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(d, w, b4)"
    ],
)
def test_convolution_between_qdq_pairs_runs_in_int8(layer):
    actual, expected, content = run_both_backends(
        "q = QuantizeLinear(x, scale, zero_point); "
        f"d = DequantizeLinear(q, scale, zero_point); {layer}; "
        "r = QuantizeLinear(e, scale, zero_point); y = DequantizeLinear(r, scale, zero_point)",
        "x",
    )
    assert np.abs(actual - expected).max() < 0.051
    assert np.mean(np.abs(actual - expected) > 0.01) < 0.02
    operators = Interpreter(model_content=content)._get_ops_details()
    (convolution,) = (operator for operator in operators if "CONV" in operator["op_name"])
    assert convolution["result_types"] == [np.int8]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Atan(x)", "Atan"),
        ("y = Erf(x)", "Erf"),
        ('y = Resize<mode="cubic">(x, , , larger)', "Resize with cubic"),
        ("y = ConvTranspose<group=2>(x, up)", "ConvTranspose with groups"),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "AveragePool with"),
    ],
)
def test_unsupported_operator_is_named(body, message):
    with pytest.raises(UntranslatableError, match=message):
        translate_model(build_graph(body), {"x": SHAPE})

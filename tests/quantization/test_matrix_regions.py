"""FP16 and INT8 for dense layers and attention."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Backend, GraphFormat, Precision
from edgejscc.export.formats import FORMATS
from edgejscc.graphs import ExtractSubgraph, RemoveAnnotations, run_passes
from edgejscc.quantization.regions import add_default_annotations, group_points_by_region
from edgejscc.quantization.rounding import apply_rounded_weights, read_rounded_weights, round_weight
from edgejscc.runtime.execution import ExecutionConfig, open_session

TEXT = """<ir_version: 8, opset_import: ["": 17]>
g (float[1,24,32] x) => (float[1,10] y) {
    product = MatMul(x, matrix)  tokens = Add(bias, product)
    keys = Transpose <perm = [0, 2, 1]> (tokens)
    scores = MatMul(tokens, keys)  scaled = Mul(scores, gain)  weights = Softmax(scaled)
    mixed = MatMul(weights, tokens)  flat = Flatten(mixed)
    y = Gemm <transB = 1> (flat, head, offset) }"""
SHAPES = {"matrix": (32, 16), "bias": (16,), "gain": (1,), "head": (10, 384), "offset": (10,)}
INPUTS = {"x": np.random.default_rng(1).normal(size=(1, 24, 32)).astype(np.float32)}


def run_graph(graph, backend=Backend.ONNXRUNTIME, precision=Precision.FP32):
    session = open_session(
        graph.SerializeToString(), ExecutionConfig(backend, precision), threads=1
    )
    return session.run(INPUTS)


@pytest.fixture(scope="module")
def annotated():
    model, rng = onnx.parser.parse_model(TEXT), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        array = rng.uniform(-0.3, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    result = ir.from_proto(model)
    add_default_annotations(result, "encoder")
    return result


@pytest.fixture(scope="module")
def config(annotated):
    regions = group_points_by_region(annotated)
    points = [point for items in regions.values() for point in items]
    passes = [ExtractSubgraph([point.output_name for point in points]), RemoveAnnotations()]
    outputs = run_graph(run_passes(annotated, passes, check=False))
    peaks = {point: float(np.abs(outputs[point.output_name]).max()) for point in points}
    scales = {point.name: peak / point.max_quantized_value for point, peak in peaks.items()}
    return QuantizationConfig("pair", tuple(regions), scales)


def convert_graph(annotated, config, graph_format, precision):
    return run_passes(annotated, FORMATS[graph_format].get_passes(annotated, precision, config))


def test_each_matrix_product_is_a_region(config):
    names = "dense0", "attention0", "attention1", "dense1"
    assert config.regions == tuple(f"encoder.{name}" for name in names)


@pytest.mark.parametrize(
    ("graph_format", "precision", "backend"),
    [
        (GraphFormat.ONNX, Precision.INT8, Backend.ONNXRUNTIME),
        (GraphFormat.ONNX, Precision.INT8, Backend.OPENVINO),
        (GraphFormat.TENSORRT, Precision.INT8, Backend.ONNXRUNTIME),
        (GraphFormat.ONNX, Precision.FP16, Backend.ONNXRUNTIME),
    ],
)
def test_both_operands_of_each_product_are_lowered(
    annotated, config, graph_format, precision, backend
):
    graph = convert_graph(annotated, config, graph_format, precision)
    onnx.checker.check_model(graph, full_check=True)
    nodes = ir.from_proto(onnx.shape_inference.infer_shapes(graph)).graph
    operands = [v for node in nodes if node.op_type in ("MatMul", "Gemm") for v in node.inputs[:2]]
    assert len(operands) == 8
    if precision == Precision.INT8:
        assert {value.producer().op_type for value in operands} == {"DequantizeLinear"}
    else:
        assert {value.dtype for value in operands} == {ir.DataType.FLOAT16}
    expected = run_graph(run_passes(annotated, [RemoveAnnotations()]))["y"]
    actual = run_graph(graph, backend, precision)["y"]
    assert 0 < np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("graph_format", [GraphFormat.ONNX, GraphFormat.TENSORRT])
def test_rounded_weights_can_be_read_from_the_int8_file(annotated, config, graph_format):
    matrix = annotated.graph.initializers["matrix"].const_value.numpy()
    weights = {"product.weight": round_weight(matrix.T, [np.eye(32)]).T.copy()}
    rounded = apply_rounded_weights(annotated, weights, config.regions)
    graph = convert_graph(rounded, config, graph_format, Precision.INT8)
    actual = read_rounded_weights(graph.SerializeToString())
    assert actual.keys() == weights.keys()
    np.testing.assert_allclose(actual["product.weight"], weights["product.weight"], atol=1e-6)
    assert not annotated.metadata_props
    assert not apply_rounded_weights(annotated, weights, ()).metadata_props

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgejscc.export.formats import FORMATS, TracedModel
from edgejscc.export.passes.tensorrt import ExpandShapeRanges
from edgejscc.graphs import run_passes
from edgejscc.quantization.config import make_config_from_scales
from edgejscc.runtime.execution import ExecutionConfig, open_session


@pytest.mark.parametrize("bounds", ["start=2, end=3", "start=-2", "end=-1", "start=1, end=9"])
def test_shape_range_becomes_an_equivalent_slice(bounds):
    original = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        f"g (float[a, b, c, d] x) => (int64[n] y) {{ y = Shape<{bounds}>(x) }}"
    )
    rewritten = run_passes(ir.from_proto(original), [ExpandShapeRanges()])
    assert not any(node.attribute for node in rewritten.graph.node)
    inputs, execution = (
        {"x": np.ones((2, 3, 5, 7), np.float32)},
        ExecutionConfig("onnxruntime", "fp32"),
    )
    expected, actual = (
        open_session(model.SerializeToString(), execution).run(inputs)["y"].tolist()
        for model in (original, rewritten)
    )
    assert actual == expected


def test_int8_block_writes_fp32_only_to_the_residual_stream(traced):
    model, annotated = traced("starjscc-edge")
    config = make_config_from_scales("", model.provenance.int8_scales, annotated.values())
    content = FORMATS["tensorrt"].convert(
        TracedModel(model, annotated, None), "encoder", "int8", config
    )
    graph = ir.from_proto(onnx.load_from_string(content)).graph
    consumers = []
    for node in graph:
        weight = node.inputs[1].producer() if node.op_type == "Conv" else None
        if weight and weight.op_type == "DequantizeLinear":
            (consumer,) = node.successors()
            if consumer.op_type == "Clip":
                (consumer,) = consumer.successors()
            consumers.append(consumer.op_type)
    assert consumers == ["QuantizeLinear", "QuantizeLinear", "QuantizeLinear", "Add"] * 6
    assert not any(node.attributes for node in graph if node.op_type == "Shape")

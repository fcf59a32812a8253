"""ONNX for the TensorRT builder, with explicit precision in the graph."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Component, Precision
from edgejscc.errors import EdgeJsccError
from edgejscc.export.formats.base import FormatWriter, TracedModel
from edgejscc.export.passes.polyphase import SplitPolyphaseConvolutions
from edgejscc.export.passes.tensorrt import ExpandShapeRanges, QuantizeConvolutionOutputs
from edgejscc.graphs import GraphPass, RemoveAnnotations
from edgejscc.quantization.qdq import InsertQdq

# The operators up to opset 17 that the ONNX parsers of TensorRT 8.6 and 10 both lack.
_UNSUPPORTED_OPS = {
    *("Bernoulli", "BitShift", "Compress", "Det", "MaxRoiPool", "MaxUnpool", "Multinomial"),
    *("BlackmanWindow", "DFT", "HammingWindow", "HannWindow", "MelWeightMatrix", "STFT", "Unique"),
    *("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceInsert", "SplitToSequence"),
}


def require_tensorrt_operators(graph: onnx.ModelProto, component: Component) -> None:
    """Raise `EdgeJsccError` if `graph` has an operator that TensorRT does not support."""
    op_types = {node.op_type for node in graph.graph.node}
    if unsupported := sorted(op_types & _UNSUPPORTED_OPS):
        raise EdgeJsccError(
            f"The {component} uses the operator {unsupported[0]}, which TensorRT 8.6 and 10 do not "
            "support, so nothing was written. Replace it in the model, or use `format=onnx`."
        )


class TensorRtWriter(FormatWriter):
    """Writes the ONNX graphs from which `runtime/engines.py` builds TensorRT engines."""

    suffix = ".trt.onnx"
    has_int8_matrix_products = True

    def get_passes(
        self, annotated: ir.Model, precision: Precision, config: QuantizationConfig
    ) -> list[GraphPass]:
        """Return the precision conversion, with TensorRT's Q/DQ placement for INT8."""
        if precision == Precision.INT8:
            passes = [InsertQdq(config, for_tensorrt=True), QuantizeConvolutionOutputs(config)]
            return [*passes, RemoveAnnotations(), ExpandShapeRanges()]
        passes = super().get_passes(annotated, precision, config)
        return [*passes, SplitPolyphaseConvolutions(), ExpandShapeRanges()]

    def serialize(self, graph: onnx.ModelProto, source: TracedModel, component: Component) -> bytes:
        """Check the operators of `graph`, and return it as ONNX."""
        require_tensorrt_operators(graph, component)
        return super().serialize(graph, source, component)

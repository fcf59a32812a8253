"""TFLite for LiteRT, at one fixed tile size."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Component, Precision
from edgejscc.errors import EdgeJsccError
from edgejscc.export.formats.base import FormatWriter, TracedModel
from edgejscc.export.trace import get_input_names, make_example_inputs
from edgejscc.graphs import GraphPass
from edgejscc.quantization.fp16 import StoreWeightsInFp16

DEFAULT_TILE = (256, 256)


class TfliteWriter(FormatWriter):
    """Writes TFLite flatbuffers, by translating the ONNX graph operator by operator."""

    suffix = ".tflite"
    default_tile = DEFAULT_TILE

    def get_passes(
        self, annotated: ir.Model, precision: Precision, config: QuantizationConfig
    ) -> list[GraphPass]:
        """Return the precision conversion. An INT8 graph stores its float weights as FP16."""
        passes = super().get_passes(annotated, precision, config)
        return [*passes, StoreWeightsInFp16()] if precision == Precision.INT8 else passes

    def serialize(self, graph: onnx.ModelProto, source: TracedModel, component: Component) -> bytes:
        """Translate `graph` to TFLite for inputs of size `source.tile`."""
        # The translator imports LiteRT, which the other formats do not require.
        from edgejscc.export.formats.tflite.tensors import UntranslatableError
        from edgejscc.export.formats.tflite.translate import translate_model

        examples = make_example_inputs(source.model, component, *(source.tile or DEFAULT_TILE))
        shapes = (tuple(tensor.shape) for tensor in examples)
        try:
            return translate_model(
                graph, dict(zip(get_input_names(component, source.model), shapes, strict=True))
            )
        except UntranslatableError as error:
            raise EdgeJsccError(
                f"The {component} uses the operator {error}, which the TFLite export does not "
                "support, so nothing was written. Replace it in the model, or use `format=onnx`."
            ) from error

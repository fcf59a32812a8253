"""ONNX for ONNX Runtime and OpenVINO."""

from __future__ import annotations

import onnx_ir as ir

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Precision
from edgejscc.export.formats.base import FormatWriter
from edgejscc.export.passes.channels_last import ConvertToChannelsLast
from edgejscc.export.passes.polyphase import SplitPolyphaseConvolutions
from edgejscc.graphs import GraphPass
from edgejscc.quantization.fp16 import StoreWeightsInFp16


class OnnxWriter(FormatWriter):
    """Writes ONNX graphs with dynamic shapes."""

    suffix = ".onnx"
    has_int8_matrix_products = True

    def get_passes(
        self, annotated: ir.Model, precision: Precision, config: QuantizationConfig
    ) -> list[GraphPass]:
        """Return the precision conversion, followed by the optimizations for CPU backends."""
        passes = [*super().get_passes(annotated, precision, config), SplitPolyphaseConvolutions()]
        if precision == Precision.INT8:
            passes += [ConvertToChannelsLast(annotated), StoreWeightsInFp16()]
        return passes

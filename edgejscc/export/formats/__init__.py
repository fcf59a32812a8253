"""The format registry. Each format is one subclass of `base.FormatWriter`."""

from __future__ import annotations

from edgejscc.enums import GraphFormat
from edgejscc.export.formats.base import FormatWriter, TracedModel
from edgejscc.export.formats.onnx import OnnxWriter
from edgejscc.export.formats.tensorrt import TensorRtWriter
from edgejscc.export.formats.tflite import TfliteWriter

__all__ = ["FORMATS", "FormatWriter", "TracedModel"]

FORMATS: dict[GraphFormat, FormatWriter] = {
    GraphFormat.ONNX: OnnxWriter(),
    GraphFormat.TFLITE: TfliteWriter(),
    GraphFormat.TENSORRT: TensorRtWriter(),
}

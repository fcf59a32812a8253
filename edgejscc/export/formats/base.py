"""`FormatWriter`, the base class of every export format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import onnx
import onnx_ir as ir

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Component, Precision
from edgejscc.graphs import GraphPass, RemoveAnnotations, run_passes
from edgejscc.models.base import Codec
from edgejscc.quantization.fp16 import ConvertToFp16
from edgejscc.quantization.qdq import get_int8_passes


@dataclass(frozen=True)
class TracedModel:
    """The input of a `FormatWriter`.

    Attributes:
        model: The PyTorch model.
        annotated: The traced graph of each component.
        tile: The fixed (height, width) to export in pixels, or None for dynamic shapes.
    """

    model: Codec
    annotated: dict[Component, ir.Model]
    tile: tuple[int, int] | None


class FormatWriter:
    """Converts traced graphs to one file format, by an ordered list of passes.

    Attributes:
        suffix: The suffix of the graph files.
        default_tile: The default fixed (height, width), or None if the format has dynamic shapes.
        has_int8_matrix_products: Whether dense layers and attention can run in INT8.
    """

    suffix: ClassVar[str]
    default_tile: ClassVar[tuple[int, int] | None] = None
    has_int8_matrix_products: ClassVar[bool] = False

    def get_passes(
        self, annotated: ir.Model, precision: Precision, config: QuantizationConfig
    ) -> list[GraphPass]:
        """Return the passes for `annotated`. The default only converts its precision."""
        if precision == Precision.INT8:
            return get_int8_passes(config)
        if precision == Precision.FP16:
            return [ConvertToFp16(config), RemoveAnnotations()]
        return [RemoveAnnotations()]

    def serialize(self, graph: onnx.ModelProto, source: TracedModel, component: Component) -> bytes:
        """Return the file content for `graph`, the result of the passes. The default is ONNX."""
        return bytes(graph.SerializeToString())

    def convert(
        self,
        source: TracedModel,
        component: Component,
        precision: Precision,
        config: QuantizationConfig,
    ) -> bytes:
        """Return the graph file of `component`, with the regions of `config` in `precision`.

        Raises:
            EdgeJsccError: If the graph has an operator that the format does not support.
        """
        annotated = source.annotated[component]
        graph = run_passes(annotated, self.get_passes(annotated, precision, config))
        return self.serialize(graph, source, component)

"""Report an operator that a format lacks before calibration, with the user's source lines."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import onnx_ir as ir

from edgejscc.bundle.manifest import QuantizationConfig
from edgejscc.enums import Component, GraphFormat, Precision
from edgejscc.errors import EdgeJsccError
from edgejscc.export.formats import FORMATS, TracedModel
from edgejscc.export.source_lines import SOURCE_LINES_KEY

if TYPE_CHECKING:
    from edgejscc.models.base import Codec

_MAX_LISTED_LINES = 3


def check_operators(
    model: Codec,
    annotated: Mapping[Component, ir.Model],
    graph_format: GraphFormat,
    tile: tuple[int, int] | None,
) -> None:
    """Convert the graphs from `trace_model` to `graph_format` in FP32, and discard the result.

    Raises:
        EdgeJsccError: If the format does not support an operator.
    """
    if graph_format == GraphFormat.ONNX:
        return
    source = TracedModel(model, dict(annotated), tile)
    for component, graph in annotated.items():
        if component in model.fp32_only:
            continue
        try:
            FORMATS[graph_format].convert(source, component, Precision.FP32, QuantizationConfig(""))
        except EdgeJsccError as error:
            match = re.search(r"uses the operator (\w+)", str(error))
            lines = graph.meta.get(SOURCE_LINES_KEY, {}).get(match and match[1])
            if not (match and lines):
                raise
            raise EdgeJsccError(
                f"{error} {match[1]} is used{','.join(lines[:_MAX_LISTED_LINES])}."
            ) from error

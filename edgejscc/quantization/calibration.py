"""Observes activations through an AWGN channel, and calibrates their quantization scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgejscc.bundle import Manifest
from edgejscc.enums import Component
from edgejscc.evaluation.gate import REFERENCE_EXECUTION
from edgejscc.graphs import ExtractSubgraph, RemoveAnnotations, run_passes
from edgejscc.quantization.graph_inputs import record_graph_inputs
from edgejscc.quantization.regions import QuantizationPoint, group_points_by_region
from edgejscc.runtime.execution import open_session

# Without the sign, the top 16 bits of a float32 index a logarithmic histogram: 128 bins per octave.
_BIN_COUNT = 2**15
_BIN_VALUES = (np.arange(_BIN_COUNT, dtype=np.uint32) << 16).view(np.float32)
# The most tensors that one run keeps in memory.
_MAX_PROBE_OUTPUTS = 128


def observe_activations(
    manifest: Manifest,
    annotated: Mapping[Component, ir.Model],
    images: Sequence[NDArray[Any]],
    point_names: Collection[str] | None = None,
) -> Iterator[tuple[QuantizationPoint, NDArray[np.float32]]]:
    """Yield each quantization point with its FP32 tensor, for each run of its graph.

    Args:
        manifest: Gives the operating points, through which the images cycle.
        annotated: The traced graph of each component.
        images: H x W x C uint8 arrays, which are sent through an AWGN channel.
        point_names: The points to observe, or None for all.
    """
    graph_inputs = record_graph_inputs(manifest, annotated, images)
    for component, graph in annotated.items():
        all_points = chain.from_iterable(group_points_by_region(graph).values())
        points = [p for p in all_points if point_names is None or p.name in point_names]
        for start in range(0, len(points), _MAX_PROBE_OUTPUTS):
            batch = points[start : start + _MAX_PROBE_OUTPUTS]
            extract = ExtractSubgraph([point.output_name for point in batch])
            probe = run_passes(graph, [extract, RemoveAnnotations()], check=False)
            with open_session(probe.SerializeToString(), REFERENCE_EXECUTION) as session:
                for inputs in graph_inputs[component]:
                    outputs = session.run(inputs)
                    yield from ((point, outputs[point.output_name]) for point in batch)


def _select_scale(histogram: NDArray[np.int64], max_quantized_value: int) -> float:
    """Return the scale that minimizes the squared error of rounding plus clipping."""
    bins = np.flatnonzero(histogram)
    magnitudes, counts = _BIN_VALUES[bins].astype(np.float64), histogram[bins]
    thresholds = max(magnitudes[-1], 1e-6) * 1.01 * np.geomspace(1 / 16, 1, 49)[:, None]
    scales = thresholds / max_quantized_value
    errors = np.where(magnitudes > thresholds, (magnitudes - thresholds) ** 2, scales**2 / 12)
    return float(scales[np.argmin(errors @ counts), 0])


def calibrate_scales(
    manifest: Manifest, annotated: Mapping[Component, ir.Model], images: Sequence[NDArray[Any]]
) -> dict[str, float]:
    """Return the INT8 scale of each point by name. The arguments are `observe_activations`'s."""
    histograms: dict[QuantizationPoint, NDArray[np.int64]] = defaultdict(
        lambda: np.zeros(_BIN_COUNT, np.int64)
    )
    for point, values in observe_activations(manifest, annotated, images):
        bins = values.reshape(-1).view(np.uint16)[1::2] & (_BIN_COUNT - 1)
        histograms[point] += np.bincount(bins, minlength=_BIN_COUNT)
    return {
        point.name: _select_scale(histogram, point.max_quantized_value)
        for point, histogram in histograms.items()
    }

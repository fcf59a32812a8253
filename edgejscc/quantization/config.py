"""Relates a `QuantizationConfig` to annotated graphs. One configuration serves every format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from edgejscc.bundle.coverage import compute_region_fractions
from edgejscc.bundle.manifest import Manifest, QuantizationConfig
from edgejscc.enums import Component
from edgejscc.imaging.tiling import DEFAULT_IMAGE_SIZE
from edgejscc.quantization.regions import QuantizationPoint, group_points_by_region

# A region below this fraction of its component's MACs has no effect on the latency.
_NEGLIGIBLE_MAC_FRACTION = 0.01


def get_region_points(
    annotated: ir.Model, config: QuantizationConfig
) -> list[list[QuantizationPoint]]:
    """Return the points of each region of `annotated` that `config` selects."""
    regions = group_points_by_region(annotated)
    return [points for name, points in regions.items() if name in config.regions]


def make_config_from_scales(
    pair_id: str, scales: Mapping[str, float], graphs: Iterable[ir.Model]
) -> QuantizationConfig:
    """Return a configuration that selects each region whose points all have a scale.

    Args:
        pair_id: The weights that the scales were calibrated for.
        scales: The quantization scale of each point, by name.
        graphs: The annotated graphs of the components.
    """
    regions = tuple(
        name
        for annotated in graphs
        for name, points in group_points_by_region(annotated).items()
        if all(point.name in scales for point in points)
    )
    return QuantizationConfig(pair_id, regions, dict(scales))


def find_gate_regions(manifest: Manifest) -> set[str]:
    """Return the small regions that use each weight once per tile, as SNR and channel gates do.

    Reduced precision saves no time there, and its error would scale whole channels.
    """
    pixel_count, regions = math.prod(manifest.fixed_size or DEFAULT_IMAGE_SIZE), set()
    for component in Component:
        fractions = compute_region_fractions(manifest, component)
        layers = [layer for layer in manifest.layers.get(component, ()) if layer.kind != "other"]
        reusing = {x.region for x in layers if x.macs_per_pixel * pixel_count >= 2 * x.weights}
        regions |= {
            layer.region
            for layer in layers
            if layer.region not in reusing and fractions[layer.region] < _NEGLIGIBLE_MAC_FRACTION
        }
    return regions - {""}

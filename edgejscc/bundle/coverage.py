"""The fraction of a component's multiply-accumulates (MACs) that runs in reduced precision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from edgejscc.bundle.manifest import Manifest, Variant
from edgejscc.enums import Component


def compute_region_fractions(manifest: Manifest, component: Component) -> dict[str, float]:
    """Return each region's fraction of the MACs of `component`. "" has those outside regions."""
    layers = manifest.layers.get(component, ())
    total = sum(layer.macs_per_pixel for layer in layers)
    fractions: dict[str, float] = defaultdict(float)
    for layer in layers:
        fractions[layer.region] += layer.macs_per_pixel / total if total else 0.0
    return dict(fractions)


def compute_mac_fraction(
    manifest: Manifest, component: Component, regions: Collection[str]
) -> float:
    """Return the fraction of all MACs of `component` that is inside `regions`."""
    fractions = compute_region_fractions(manifest, component)
    return sum((fractions[name] for name in fractions if name in regions), 0.0)


def compute_mac_fractions(manifest: Manifest, variant: Variant) -> dict[Component, float]:
    """Return the fraction of MACs in the reduced precision of `variant`, for each of its graphs.

    The result is empty for FP32, and for a bundle that predates `Manifest.layers`.
    """
    config = variant.info.quantization
    return {
        component: compute_mac_fraction(manifest, component, config.regions)
        for component in Component
        if config and component in variant.graphs and component in manifest.layers
    }


def format_mac_fractions(fractions: Mapping[Component, float]) -> str | None:
    """Return text such as "encoder 93 %, decoder 94 %", or None if `fractions` is empty."""
    return ", ".join(f"{name} {100 * value:.0f} %" for name, value in fractions.items()) or None


def describe_mac_fractions(manifest: Manifest, variant: Variant) -> str | None:
    """Return `compute_mac_fractions` as the text of `format_mac_fractions`."""
    return format_mac_fractions(compute_mac_fractions(manifest, variant))

"""Write a pack: a single file with a subset of a bundle's graphs, which `Bundle` can open."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from edgejscc.bundle.archive import write_archive
from edgejscc.bundle.manifest import Manifest, Variant
from edgejscc.bundle.reader import Bundle, open_bundle
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.enums import Component, GraphFormat, Precision
from edgejscc.errors import InputError
from edgejscc.files import atomic_path
from edgejscc.output_guard import OutputGuard

COMPONENT_BY_SIDE = {"onboard": Component.ENCODER, "ground": Component.DECODER}


def write_pack(bundle: Bundle, variants: Sequence[Variant], target: Path) -> Bundle:
    """Write the graphs of `variants` and their known answers to `target`, and open the pack."""
    components = {component for variant in variants for component in variant.graphs}
    layers = {name: costs for name, costs in bundle.manifest.layers.items() if name in components}
    staged_bundle = InMemoryBundle.from_bundle(bundle)
    staged_bundle.manifest = dataclasses.replace(
        bundle.manifest, variants=tuple(variants), layers=layers
    )
    with atomic_path(target) as temporary_path:
        write_archive(temporary_path, staged_bundle.build_files())
    return Bundle(target)


def _select_variant(manifest: Manifest, component: Component, name: str) -> Variant:
    variants = {
        variant.name: variant for variant in manifest.variants if component in variant.graphs
    }
    if not variants:
        raise InputError(f"This pack holds no {component}. Pack it from the complete bundle.")
    if name not in variants:
        raise InputError(
            f"The bundle has no {name} {component}, only {', '.join(variants)}. "
            "Choose one with `format` and `precision`, or add it with 'edgejscc export'."
        )
    return dataclasses.replace(variants[name], graphs={component: variants[name].graphs[component]})


def _check_target(target: Path, source: Bundle, component: Component) -> None:
    """Reject an unrelated file at `target`: an old pack may be the only copy of a decoder."""
    if not os.path.lexists(target):
        return
    try:
        existing = Bundle(target).manifest
        components = {name for variant in existing.variants for name in variant.graphs}
        is_same = (existing.pair_id, components) == (source.manifest.pair_id, {component})
    except InputError:
        is_same = False
    if not is_same:
        raise InputError(
            f"{target} exists and is not a pack of this {component}. Choose another name, or pass "
            "`replace`."
        )


def pack_component(
    bundle: Bundle | str | Path,
    side: str,
    output: str | Path | None = None,
    format: str = GraphFormat.ONNX,
    precision: str = Precision.FP32,
    replace: bool = False,
) -> Bundle:
    """Write one component of one variant as a pack, and open it.

    Args:
        side: "onboard" for the encoder, or "ground" for the decoder.
        output: The pack's path. The default is MODEL-PAIR.SIDE.pack in the working directory.
        format: The variant's graph format.
        precision: The variant's precision.
        replace: Overwrite a file that is not a pack of the same component and pair id.
    """
    if side not in COMPONENT_BY_SIDE:
        raise InputError(f"Invalid `side` '{side}'. Use {' or '.join(COMPONENT_BY_SIDE)}.")
    bundle, component = open_bundle(bundle), COMPONENT_BY_SIDE[side]
    variant = _select_variant(bundle.manifest, component, f"{format}-{precision}")
    # The manifest is untrusted, so its text must not introduce path separators.
    name = f"{bundle.manifest.model[:80]}-{bundle.manifest.pair_id[:8]}"
    name = "".join(char if char.isalnum() or char in "-_" else "_" for char in name)
    target = Path(output or f"{name}.{side}.pack")
    guard = OutputGuard([bundle.path], [target] if output else [], replace)
    guard.check_not_input(target)
    if not replace:
        _check_target(target, bundle, component)
    with guard.activate():
        return write_pack(bundle, [variant], target)

"""The `inspect` command: summaries and tables of a manifest or a recording."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from edgejscc.bundle import Manifest
from edgejscc.bundle.coverage import compute_region_fractions, describe_mac_fractions
from edgejscc.enums import Component, GraphFormat, Precision
from edgejscc.errors import InputError
from edgejscc.imaging.tiling import DEFAULT_IMAGE_SIZE
from edgejscc.records import to_json
from edgejscc.tables import Column, Table

if TYPE_CHECKING:
    from edgejscc.link.recording import StreamDescriptor


def summarize_manifest(manifest: Manifest) -> list[tuple[str, str]]:
    """Return (label, value) pairs for the model's identity and trained ranges."""
    low_snr, high_snr = manifest.snr_db_range
    cbr_range = " to ".join(dict.fromkeys(manifest.cbr_range))
    return [
        ("model", manifest.label),
        ("weights", manifest.weights),
        ("pair id", manifest.pair_id),
        ("output", manifest.output),
        ("bands", str(manifest.bands)),
        ("CBR", f"{cbr_range}, default {manifest.default_cbr}"),
        ("SNR", f"{low_snr:g} to {high_snr:g} dB"),
    ]


def summarize_recording(profile: StreamDescriptor) -> list[tuple[str, str]]:
    """Return (label, value) pairs for a recording's frame and simulated channels."""
    header = profile.header
    height, width, bands = header.shape
    link = f"link version {profile.link}" if profile.link else "no link layer"
    samples = f"{header.bits} bits, white at {header.white_level}"
    if header.mapping:
        samples = "{} from {:g} to {:g}".format(header.dtype, *header.mapping.value_range)
    return [
        ("pair id", header.pair_id),
        ("image", f"{height}x{width}x{bands}, {samples}"),
        ("tiles", f"{header.tile_count} of {header.tiling.height}x{header.tiling.width}"),
        ("CBR", str(header.cbr)),
        ("assumed SNR", f"{header.snr_db:g} dB"),
        ("samples", f"{profile.transmitted_symbol_count} in {profile.samples.name}, {link}"),
        *(("simulated", f"{item.channel} at {item.snr_db:g} dB") for item in profile.passages),
    ]


def get_default_size(manifest: Manifest) -> tuple[int, int]:
    """Return the model's fixed (height, width), or else that of a Kodak image."""
    return manifest.fixed_size or DEFAULT_IMAGE_SIZE


def make_cost_table(manifest: Manifest, size: tuple[int, int] | None = None) -> Table:
    """Tabulate each module's parameters and MACs for an image of `size`, (height, width)."""
    height, width = size or get_default_size(manifest)
    columns = [
        Column("part", "Part"),
        Column("parameters", "Parameters", ","),
        Column("gmac", "GMAC", ".4g"),
        Column("gflop", "GFLOP", ".4g"),
    ]
    rows = []
    for name, cost in manifest.costs.items():
        gmac = cost.count_macs(height, width) / 1e9
        rows.append({"part": name, "parameters": cost.parameters, "gmac": gmac, "gflop": 2 * gmac})
    note = "MACs count convolutions and dense layers; a MAC is 2 FLOPs."
    return Table(f"Costs of {manifest.label} at {height}x{width}", columns, rows, [note])


def make_variant_table(manifest: Manifest) -> Table:
    """Tabulate each variant's image size, file sizes and measured accuracy drops."""
    columns = [
        Column("variant", "Variant"),
        Column("size", "Image size"),
        *(Column(f"{component}_mb", f"{component.title()} MB", ".2f") for component in Component),
        Column("macs", "MACs in that precision"),
        Column("loss", "Measured loss against FP32 (mean / worst)"),
    ]
    rows, notes = [], []
    for variant in manifest.variants:
        records = manifest.get_scores(variant)
        notes += [
            f"{variant.name} in {record.backend} was measured in {record.compute_precision} "
            f"on {record.device}."
            for record in records
            if record.device
        ]
        losses = (
            f"{record.backend} {record.precision} {record.mean_drop:.3f} / {record.worst_drop:.3f} "
            f"{record.unit}{'' if record.passed else ' (failed)'}"
            for record in records
        )
        default = None if variant.precision == Precision.FP32 else "not measured"
        row: dict[str, Any] = {"variant": variant.name, "loss": "; ".join(losses) or default}
        row["size"] = f"{variant.tile[0]}x{variant.tile[1]}" if variant.tile else "any"
        row["macs"] = describe_mac_fractions(manifest, variant)
        for component, name in variant.graphs.items():
            row[f"{component}_mb"] = manifest.files[name].bytes / 1e6
        rows.append(row)
    if any(variant.format == GraphFormat.TENSORRT for variant in manifest.variants):
        notes.append("tensorrt graphs are measured with ONNX Runtime as a proxy.")
    return Table("Variants", columns, rows, notes)


def make_sensitivity_table(manifest: Manifest) -> Table:
    """Tabulate each region's INT8 sensitivity. Raises `InputError` if it was not measured."""
    variants = (variant for variant in manifest.variants if variant.precision == Precision.INT8)
    configs = (variant.info.quantization for variant in variants)
    config = next((config for config in configs if config and config.sensitivity), None)
    if config is None:
        raise InputError("The bundle has no sensitivity table. Export it in int8 with `calib`.")
    columns = [
        Column("region", "Region"),
        Column("precision", "Runs in"),
        Column("mac_percent", "% of MACs", ".1f"),
        Column("drop", "Drop in INT8", ".4f"),
        Column("vivid_drop", "Max drop on a stress image", ".2f"),
        Column("saved_ms", "Saves ms", ".3f"),
    ]
    fractions: dict[str, float] = {}
    for component in Component:
        fractions |= compute_region_fractions(manifest, component)
    rows = []
    for name, sensitivity in config.sensitivity.items():
        precision = Precision.INT8 if name in config.regions else "float"
        row = {"region": name, "precision": precision, **to_json(sensitivity)}
        rows.append({**row, "mac_percent": 100 * fractions[name] if name in fractions else None})
    note = "Times are for one calibration crop, in ONNX Runtime on one thread."
    return Table("INT8 sensitivity", columns, rows, [note])

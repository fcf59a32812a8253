"""The manifest's types. Dataclass fields are the JSON keys, which `docs/bundle.md` describes.

`details` and `interface` are stored verbatim, because they go into the pair id and must survive
a round trip. Other modules read them through `Manifest.model_info`, `Manifest.get_input_names`
and `Variant.info`.
"""

from __future__ import annotations

import builtins
import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.enums import Backend, Component, GraphFormat, Precision, TaskType
from edgejscc.rate import parse_cbr
from edgejscc.records import from_json, to_json

# Version 2 adds variable-rate models. The bundles of all other models have version 1.
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
FILE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
# The suffix of a task score's unit if the FP32 model's predictions replaced the labels.
NO_LABELS = "(no labels)"

# These sentences go into the pair id: a change makes earlier frames undecodable.
CONVENTIONS = {
    "cbr": "complex symbols over C*H*W source values; k = floor(CBR*C*H*W)",
    "power": "1 per complex symbol, over the symbols sent, per tile",
    "snr": "signal over noise power per complex symbol, half of the noise in each of I and Q",
    "symbol_order": "the first 2k values of the flattened C x H x W code, as I, Q, I, Q",
}

# The key in `Variant.details` for each field of `VariantInfo`.
_VARIANT_INFO_KEYS = {
    "parity_error": "parity_error",
    "quantization": "plan",
    "fp32_residual_path": "exact_main_path",
    "bf16_covers_all_components": "bf16_everywhere",
    "latencies_ms": "latencies_ms",
}


def format_known_answer_key(tile: tuple[int, int] | None) -> str:
    """Return the key in `Manifest.known_answers` for a fixed (height, width), or for any size."""
    return f"{tile[0]}x{tile[1]}" if tile else "any"


@dataclass(frozen=True)
class FileRecord:
    """The hash and size of one file of a bundle."""

    sha256: str
    bytes: int

    @staticmethod
    def from_content(content: builtins.bytes) -> FileRecord:
        """Hash and measure a file's content."""
        return FileRecord(hashlib.sha256(content).hexdigest(), len(content))


@dataclass(frozen=True)
class ModuleCost:
    """The cost of a module before any rewrite. MACs count convolutions and dense layers."""

    parameters: int
    macs_per_pixel: float
    macs_fixed: int

    def count_macs(self, height: int, width: int) -> int:
        """Return the multiply-accumulate count for an image of this size in pixels."""
        return round(self.macs_per_pixel * height * width) + self.macs_fixed


@dataclass(frozen=True)
class LayerCost:
    """The cost of one operator and its fused activation. Pixels are image pixels.

    Attributes:
        kind: "dense" (convolutions and matrix products), "depthwise" or "other".
        region: The quantization region that contains the operator, or "".
        values_per_pixel: The activation values that it reads and writes.
    """

    kind: str
    region: str
    macs_per_pixel: float
    values_per_pixel: float
    weights: int


@dataclass(frozen=True)
class AccuracyRecord:
    """The accuracy drop of one execution configuration against FP32, over an SNR by CBR grid.

    `device` (such as "cpu x86_64 avx2"), `compute_precision` and `engine_version` identify the
    measured arithmetic. They are None in bundles of release 0.4.0 and earlier.
    `known_answer_errors` holds the relative errors of that arithmetic by component and case name.
    """

    backend: Backend
    precision: Precision
    mean_drop: float
    worst_drop: float
    unit: str
    passed: bool
    device: str | None = None
    compute_precision: str | None = None
    engine_version: str | None = None
    known_answer_errors: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class RegionSensitivity:
    """The effect of quantizing only one region to INT8, on the calibration crops.

    `vivid_drop` is the largest drop on a saturated stress image, which reveals clipping.
    """

    drop: float
    saved_ms: float
    vivid_drop: float = 0.0


@dataclass(frozen=True)
class QuantizationConfig:
    """The regions of a model that run in reduced precision, for every graph format.

    Attributes:
        pair_id: The weights that the configuration was calibrated for.
        scales: The scale of each quantization point, by "region.point".
        sensitivity: The measurements of the mixed-precision search, by region.
    """

    pair_id: str
    regions: tuple[str, ...] = ()
    scales: dict[str, float] = field(default_factory=dict)
    sensitivity: dict[str, RegionSensitivity] = field(default_factory=dict)

    def exclude_regions(self, names: Collection[str]) -> QuantizationConfig:
        """Return a copy without the regions in `names` and without their scales."""
        regions = tuple(name for name in self.regions if name not in names)
        scales = {
            point: scale
            for point, scale in self.scales.items()
            if point.rpartition(".")[0] in regions
        }
        return replace(self, regions=regions, scales=scales)


@dataclass(frozen=True)
class VariantInfo:
    """The typed view of `Variant.details`.

    Attributes:
        parity_error: The relative error against PyTorch at export.
        quantization: None for an FP32 variant.
        fp32_residual_path: OpenVINO was measured, and must run, with the residual path in FP32.
        bf16_covers_all_components: The bf16 accuracy record of onnx-fp32 includes the components
            that have no reduced-precision graph.
        latencies_ms: The CPU time at export, by component and then by execution configuration.
    """

    parity_error: float | None = None
    quantization: QuantizationConfig | None = None
    fp32_residual_path: bool = False
    bf16_covers_all_components: bool = False
    latencies_ms: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """The graphs of one format and precision.

    Attributes:
        graphs: The file name by component.
        tile: The fixed (height, width) in pixels, or None for dynamic shapes.
        quality: One record for each measured execution configuration.
    """

    format: GraphFormat
    precision: Precision
    graphs: dict[str, str]
    tile: tuple[int, int] | None = None
    quality: tuple[AccuracyRecord, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _ = self.info  # validates `details`

    @property
    def name(self) -> str:
        """The variant's identifier within a bundle, such as "onnx-int8"."""
        return f"{self.format}-{self.precision}"

    @cached_property
    def info(self) -> VariantInfo:
        """The typed view of `details`."""
        keys = _VARIANT_INFO_KEYS.items()
        values = {name: self.details[key] for name, key in keys if key in self.details}
        return from_json(VariantInfo, values)

    def with_info(self, **changes: Any) -> Variant:
        """Return a copy with these `VariantInfo` fields set. Other keys of `details` are kept."""
        stored = {_VARIANT_INFO_KEYS[name]: to_json(value) for name, value in changes.items()}
        return replace(self, details=self.details | stored)


@dataclass(frozen=True)
class ModelInfo:
    """The typed view of `Manifest.details`.

    Attributes:
        white_level: The white level of the 16-bit training data, or None for 8-bit data.
        class_names: The classes of a classifier or detector, in output order.
        has_oriented_boxes: A detector's boxes are rotated.
        requires_full_code: The decoder was trained only on unpunctured codes.
        side_symbol_count: The complex symbols of side information that lead each tile.
        variable_rate: The code's geometry, if a rate map selects the transmitted values.
    """

    white_level: int | None = None
    class_names: tuple[str, ...] = ()
    has_oriented_boxes: bool = False
    requires_full_code: bool = False
    side_symbol_count: int = 0
    variable_rate: VariableRateInfo | None = None

    @property
    def selects_own_rate(self) -> bool:
        """Whether the encoder graph outputs the rate map. `cbr_range` is then an upper limit."""
        return self.variable_rate is not None and self.variable_rate.allocation is None


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json. Use `create_manifest` for a new bundle."""

    format_version: int
    model: str
    pair_id: str
    weights: str
    output: TaskType
    bands: int
    stride: int
    code_channels: int
    default_cbr: str
    cbr_range: tuple[str, str]
    snr_db_range: tuple[float, float]
    conventions: dict[str, str]
    interface: dict[str, Any]
    costs: dict[str, ModuleCost]
    variants: tuple[Variant, ...]
    known_answers: dict[str, str]
    files: dict[str, FileRecord]
    fp32_only: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)
    layers: dict[str, tuple[LayerCost, ...]] = field(default_factory=dict)
    # (assumed SNR, margin) pairs in dB. See `runtime/conditioning.py`.
    snr_margins_db: tuple[tuple[float, float], ...] = ()
    # The regression of `variable_rate/quality.py`, or empty if it has not been fitted.
    psnr_coefficients: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for text in (self.default_cbr, *self.cbr_range):
            parse_cbr(text)
        for name in ("bands", "stride", "code_channels"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)}")
        for component in Component:
            if component not in self.costs:
                raise ValueError(f"costs has no entry for the {component}")
            ports = self.interface.get(component)
            if not isinstance(ports, dict) or not isinstance(ports.get("inputs"), dict):
                raise ValueError(f"interface has no inputs for the {component}")
        for name in self.files:
            if not FILE_NAME_PATTERN.fullmatch(name):
                raise ValueError(f"'{name}' is not a plain file name")
        _ = self.model_info  # validates `details`

    @property
    def label(self) -> str:
        """The model's name for reports, with a warning if its weights are random."""
        return f"{self.model} (RANDOM WEIGHTS)" if self.weights == "random" else self.model

    @cached_property
    def model_info(self) -> ModelInfo:
        """The typed view of `details`."""
        conventions = self.details.get("declared", {})
        if not isinstance(conventions, dict):
            raise ValueError("details.declared must be an object")
        values = {
            "white_level": self.details.get("white_level"),
            "class_names": self.details.get("classes", ()),
            "has_oriented_boxes": self.details.get("task") == "obb",
            "requires_full_code": self.details.get("whole_tiles", False),
            "side_symbol_count": conventions.get("side_symbols", 0),
            "variable_rate": self.details.get("variable_rate"),
        }
        return from_json(ModelInfo, values)

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The (height, width) in pixels if the model accepts only one size."""
        height, width = self.interface[Component.ENCODER]["inputs"]["image"]["shape"][2:]
        return (height, width) if isinstance(height, int) else None

    @property
    def code_stride(self) -> int:
        """The pixels per code position, along each axis. It divides `stride`."""
        info = self.model_info.variable_rate
        return info.code_stride if info else self.stride

    def get_input_names(self, component: Component) -> tuple[str, ...]:
        """Return the names of a component's graph inputs, such as ("image", "snr_db", "cbr")."""
        return tuple(self.interface[component]["inputs"])

    def get_variant(self, name: str) -> Variant | None:
        """Return the variant with this name, such as "onnx-fp32", or None."""
        return next((variant for variant in self.variants if variant.name == name), None)

    def get_scores(self, variant: Variant) -> tuple[AccuracyRecord, ...]:
        """Return the records of `variant` that were measured on images of the model's domain.

        In release 0.4.0 and earlier, a task model exported without `calib` has records from
        unrelated photographs. They have no labels, and the bundle has no sensitivity table.
        """
        configs = (other.info.quantization for other in self.variants)
        is_calibrated = any(config and config.sensitivity for config in configs)
        return tuple(
            record
            for record in variant.quality
            if record.device or is_calibrated or not record.unit.endswith(NO_LABELS)
        )

    def clamp_snr(self, snr_db: float) -> float:
        """Clamp `snr_db` to the range that the model was trained on."""
        return min(max(snr_db, self.snr_db_range[0]), self.snr_db_range[1])


# Takes the model's fields of `Manifest` as keywords, and returns a manifest without graphs.
create_manifest = partial(
    Manifest,
    format_version=1,
    conventions=CONVENTIONS,
    variants=(),
    known_answers={},
    files={},
)

"""The export workflow: trace a model, validate and score a variant, and only then write it."""

from __future__ import annotations

import dataclasses
import logging
import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from edgejscc import models
from edgejscc.bundle import Bundle, Variant
from edgejscc.bundle.coverage import describe_mac_fractions
from edgejscc.bundle.writer import (
    InMemoryBundle,
    lock_bundle,
    open_existing_bundle,
    require_same_pair,
    write_bundle,
)
from edgejscc.enums import Backend, Device, GraphFormat, Precision, TaskType
from edgejscc.errors import EdgeJsccError, InputError, emit_warnings
from edgejscc.export.exporter import Exporter, QualityFigure
from edgejscc.export.formats import FORMATS
from edgejscc.export.manifest import build_manifest
from edgejscc.export.operators import check_operators
from edgejscc.export.trace import trace_model
from edgejscc.imaging.tiling import MAX_SINGLE_TILE
from edgejscc.models.base import Codec
from edgejscc.rate import Ratio, clamp_cbr, validate_cbr
from edgejscc.runtime.engines import build_engines
from edgejscc.runtime.execution import EXECUTION_PRIORITY, ExecutionConfig

logger = logging.getLogger(__name__)

DEFAULT_CBR = "1/6"
PRECISIONS = (Precision.FP32, Precision.FP16, Precision.INT8)


@dataclass(frozen=True)
class ExportOptions:
    """The options of `export`.

    Attributes:
        format: "onnx", "tflite" or "tensorrt".
        precision: "fp32", "fp16" or "int8".
        cbr: The bundle's default CBR. If None, a new bundle gets 1/6, clamped to the model's range.
        calib: A directory of images for INT8 calibration and for the accuracy gate.
        max_drop: The largest mean accuracy drop against FP32, in dB for an image codec and in
            percentage points for a task model. If None, the task's default applies.
        tile: The fixed (height, width) in pixels, for a format without dynamic shapes.
        replace: Replace an existing bundle instead of adding a variant to it.
    """

    format: str = GraphFormat.ONNX
    precision: str = Precision.FP32
    cbr: Ratio | None = None
    calib: Path | None = None
    max_drop: float | None = None
    tile: tuple[int, int] | None = None
    replace: bool = False

    def __post_init__(self) -> None:
        GraphFormat.parse(self.format, "format")
        if self.precision not in PRECISIONS:
            raise InputError(
                f"Invalid `precision` '{self.precision}'. Use one of: {', '.join(PRECISIONS)}."
            )
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(f"`max_drop` must be finite and at least 0, not {self.max_drop}.")


@dataclass(frozen=True)
class ExportResult:
    """The written bundle, the exported variant, notes for the user, and the variant's quality.

    `quality` is None for a task model that had no labeled images.
    """

    bundle: Bundle
    variant: Variant
    notes: list[str]
    quality: QualityFigure | None = None

    def summarize(self) -> list[tuple[str, str]]:
        """Return (label, value) pairs: the variant's measurements, and the command to run next."""
        manifest, variant = self.bundle.manifest, self.variant
        fields = []
        if (parity_error := variant.info.parity_error) is not None:
            fields.append(("parity", f"relative error {parity_error:.2g} against PyTorch"))
        fields.append(("quality", self._describe_quality()))
        if fractions := describe_mac_fractions(manifest, variant):
            fields.append((f"{variant.precision} MACs", fractions))
        if speedups := _describe_speedups(variant):
            fields.append(("speedup", f"{speedups} (one thread, over the fastest floating point)"))
        return [*fields, ("next", self._format_next_command())]

    def _describe_quality(self) -> str:
        if self.quality is None:
            return "not measured: pass `calib` with labeled images"
        score, unit, cbr, snr_db, image_count = self.quality
        is_image = self.bundle.manifest.output == TaskType.RECONSTRUCTION
        return (
            f"{'PSNR' if is_image else 'score'} {score:.2f} {unit} at CBR {cbr} and SNR "
            f"{snr_db:g} dB, on crops of {image_count} images"
        )

    def _format_next_command(self) -> str:
        path, variant = shlex.quote(str(self.bundle.path)), self.variant
        if variant.format == GraphFormat.TENSORRT:
            return f"edgejscc verify {path}"
        options = f" --backend {Backend.LITERT}" if variant.format == GraphFormat.TFLITE else ""
        if variant.precision != Precision.FP32:
            options += f" --precision {variant.precision}"
        return f"edgejscc transmit {path} IMAGE{options}"


def _compare_latencies(variant: Variant) -> dict[str, float]:
    """Return, by component, the best floating-point latency over the best one of `variant`."""
    speedups = {}
    for component, latencies_ms in variant.info.latencies_ms.items():
        own_names = {str(e) for e in EXECUTION_PRIORITY if e.variant_name == variant.name}
        own_ms = min(ms for name, ms in latencies_ms.items() if name in own_names)
        other_ms = min(ms for name, ms in latencies_ms.items() if name not in own_names)
        speedups[component] = other_ms / max(own_ms, 1e-3)
    return speedups


def _describe_speedups(variant: Variant) -> str:
    return ", ".join(f"{name} {ratio:.2f}x" for name, ratio in _compare_latencies(variant).items())


def export(
    model: str | Codec, output: str | Path | None = None, options: ExportOptions | None = None
) -> ExportResult:
    """Write a bundle, or add a variant to an existing bundle of the same weights.

    Args:
        model: A model, or a name that `models.load` accepts.
        output: The bundle's directory. The default is bundles/NAME.
        options: The default is FP32 ONNX.

    Raises:
        InputError: If an option is invalid, or `output` holds anything but these weights.
        OutputMismatchError: If a graph's outputs differ from PyTorch's. Nothing is written.
        AccuracyGateError: If a reduced precision exceeds `max_drop`. Nothing is written.
    """
    options = options or ExportOptions()
    graph_format, precision = GraphFormat(options.format), Precision(options.precision)
    codec = models.load(model) if isinstance(model, str) else model
    tile = _resolve_tile(codec, graph_format, options.tile)
    calib = Path(options.calib) if options.calib else None
    output_directory, notes = Path(output or Path("bundles", codec.name)), []
    with lock_bundle(output_directory):
        staged = _stage_bundle(codec, output_directory, options)
        exporter = Exporter(codec, staged, graph_format, precision, tile, calib, options.max_drop)
        logger.info("Tracing the model")
        annotated = trace_model(codec)
        check_operators(codec, annotated, graph_format, tile)
        variant = exporter.run(annotated)
        quality = exporter.measure_quality(variant)
        bundle = write_bundle(staged)
        if graph_format == GraphFormat.TENSORRT:
            notes += build_tensorrt_engines(bundle, precision)
    if precision != Precision.FP32 and not variant.quality:
        notes.append(
            f"The accuracy of {variant.name} was not measured, so 'auto' does not select it. "
            "Export with `calib` and images of the model's classes, or run with "
            f"`precision={precision}`."
        )
        emit_warnings(notes[-1:])
    notes += [
        f"The {component} is no faster in {precision} on this CPU, so 'auto' does not select it."
        for component, speedup in _compare_latencies(variant).items()
        if speedup < 1
    ]
    return ExportResult(bundle, variant, notes, quality)


def build_tensorrt_engines(bundle: Bundle, precision: Precision) -> list[str]:
    """Build the engines of a written variant if TensorRT can run here. Return notes on that."""
    notes = ["The tensorrt graphs were validated and scored with ONNX Runtime as a proxy."]
    if ExecutionConfig(Backend.TENSORRT, precision, Device.CUDA).get_unavailable_reason():
        return [*notes, "TensorRT cannot run here. On the board, run 'edgejscc build'."]
    try:
        return [*notes, *map(str, build_engines(bundle, precision))]
    except EdgeJsccError as error:
        raise EdgeJsccError(f"{bundle.path} is written, but has no engines. {error}") from error


def _resolve_tile(
    model: Codec, graph_format: GraphFormat, tile: tuple[int, int] | None
) -> tuple[int, int] | None:
    """Validate the requested `tile`, and return the fixed size to export, if there is one."""
    default_tile, stride = FORMATS[graph_format].default_tile, model.config.stride
    if tile is None:
        return model.tile or default_tile
    if model.tile not in (None, tile):
        raise InputError(f"{model.name} accepts only the size {model.tile}. Omit `tile`.")
    if default_tile is None and model.tile is None:
        raise InputError(f"{graph_format} graphs accept any size. Omit `tile`.")
    if any(size % stride or not 0 < size <= MAX_SINGLE_TILE for size in tile):
        raise InputError(
            f"The height and width of `tile` must be multiples of {stride}, up to "
            f"{MAX_SINGLE_TILE}, not {tile[0]}x{tile[1]}."
        )
    return tile


def _stage_bundle(model: Codec, directory: Path, options: ExportOptions) -> InMemoryBundle:
    """Return an in-memory copy of the bundle in `directory`, or a new bundle without variants."""
    cbr_range = model.config.cbr_range
    cbr = clamp_cbr(DEFAULT_CBR, cbr_range)
    if options.cbr is not None:
        cbr = validate_cbr(options.cbr, cbr_range)
    existing, manifest = open_existing_bundle(directory), build_manifest(model, cbr)
    if existing is None or options.replace:
        return InMemoryBundle(directory, manifest)
    require_same_pair(existing, manifest)
    staged = InMemoryBundle.from_bundle(existing)
    if options.cbr is not None:
        staged.manifest = dataclasses.replace(staged.manifest, default_cbr=str(cbr))
    return staged

"""Validation: the accuracy gate, on this machine's backends and the user's images."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgejscc.bundle import AccuracyRecord, Bundle, Manifest
from edgejscc.bundle.coverage import compute_mac_fractions, format_mac_fractions
from edgejscc.bundle.manifest import NO_LABELS
from edgejscc.bundle.reader import open_bundle
from edgejscc.enums import Component
from edgejscc.errors import EdgeJsccError, InputError, summarize_error
from edgejscc.evaluation.gate import WORST_POINT_FACTOR, AccuracyGate
from edgejscc.imaging.tiling import MAX_SINGLE_TILE
from edgejscc.records import to_json
from edgejscc.runtime.execution import (
    EXECUTION_PRIORITY,
    ExecutionConfig,
    ExecutionOptions,
    select_executions,
)
from edgejscc.runtime.pair import get_reference_execution, has_reference_graphs
from edgejscc.tables import Column, Table
from edgejscc.tasks.registry import create_task

logger = logging.getLogger(__name__)
DEFAULT_CROP_SIZE = (256, 256)
MIN_CROP_LENGTH = 16


@dataclass(frozen=True)
class ExecutionResult:
    """`accuracy` is None if `execution` failed to run, and `error` then gives the cause.

    `mac_fractions` has each component's fraction of MACs in FP16 or INT8, and is otherwise empty.
    """

    execution: ExecutionConfig
    accuracy: AccuracyRecord | None
    error: str | None = None
    mac_fractions: dict[Component, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.accuracy is not None and self.accuracy.passed


@dataclass(frozen=True)
class ValidationReport:
    """`max_drop` is the mean loss allowed against `reference`, in `unit`."""

    model: str
    image_count: int
    reference: ExecutionConfig
    max_drop: float
    unit: str
    results: tuple[ExecutionResult, ...]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    def build_table(self) -> Table:
        """Return one row for each execution configuration."""
        columns = [
            Column("backend", "Backend"),
            Column("precision", "Precision"),
            Column("compute_precision", "Computed in"),
            Column("macs", "MACs in that precision"),
            Column("device", "Device"),
            Column("mean_drop", "Mean loss", ".3f"),
            Column("worst_drop", "Worst loss", ".3f"),
            Column("result", "Result"),
        ]
        rows, notes = [], []
        for result in self.results:
            values: dict[str, Any] = result.execution._asdict() | (to_json(result.accuracy) or {})
            values["result"] = "passed" if result.passed else "FAILED"
            values["macs"] = format_mac_fractions(result.mac_fractions)
            rows.append({column.key: values.get(column.key) for column in columns})
            if result.error:
                notes.append(result.error)
        notes.append(
            f"Losses are in {self.unit} against {self.reference}. The limits are "
            f"{self.max_drop:g} (mean) and {WORST_POINT_FACTOR * self.max_drop:g} (worst)."
        )
        if self.unit.endswith(NO_LABELS):
            notes.append(
                "Accuracy was not measured, since the images have no labels of this model's "
                "classes. The losses show only the agreement with FP32 on these images."
            )
        return Table(
            f"Validation of {self.model} on {self.image_count} images", columns, rows, notes
        )


def _select_executions(
    manifest: Manifest, options: ExecutionOptions, reference: ExecutionConfig
) -> list[ExecutionConfig]:
    """Return the available configurations that match `options`, whatever their scores."""
    executions = [
        execution
        for execution in EXECUTION_PRIORITY
        if execution != reference and options.is_match(execution)
        if execution.get_variant(manifest) and execution.get_unavailable_reason() is None
    ]
    if not executions:
        # This raises a more specific error if `options` matches no configuration at all.
        next(select_executions(manifest, Component.ENCODER, options))
        raise InputError(
            f"There is nothing to compare with the reference, {reference}. Add a variant with "
            "'edgejscc export --precision int8', or select another `backend` or `precision`."
        )
    return executions


def validate_bundle(
    bundle: Bundle | str | Path,
    image_paths: Sequence[Path],
    options: ExecutionOptions | None = None,
    crop_size: tuple[int, int] = DEFAULT_CROP_SIZE,
    max_drop: float | None = None,
) -> ValidationReport:
    """Score each execution configuration against FP32, at the gate's operating points.

    Args:
        bundle: A bundle with both FP32 graphs. It is not modified.
        image_paths: The images, of which one crop each is scored.
        options: Restricts the configurations. The default is all that are available.
        crop_size: (H, W) in pixels. A graph with a fixed size uses that instead.
        max_drop: The mean loss allowed, in dB or points. The default is the task's.
    """
    bundle = open_bundle(bundle)
    manifest, task = bundle.manifest, create_task(bundle.manifest)
    max_drop = task.default_max_drop if max_drop is None else max_drop
    if not 0 <= max_drop < math.inf:
        raise InputError(f"`max_drop` must be 0 or more, not {max_drop}.")
    if not MIN_CROP_LENGTH <= min(crop_size) <= max(crop_size) <= MAX_SINGLE_TILE:
        raise InputError(
            f"Each dimension of `crop_size` must be {MIN_CROP_LENGTH} to {MAX_SINGLE_TILE}, "
            f"not {crop_size[0]}x{crop_size[1]}."
        )
    if not image_paths:
        raise InputError("`image_paths` is empty. Validation needs at least one image.")
    if not has_reference_graphs(manifest):
        raise InputError(
            f"{bundle.path} lacks the FP32 encoder or decoder that validation compares with, or "
            "no backend for them is installed. Pass the whole bundle, not a pack, and install the "
            "'onnxruntime' or 'openvino' extra."
        )
    bundle.verify()
    reference, results, unit = get_reference_execution(), [], task.unit
    gates: dict[tuple[int, int] | None, AccuracyGate] = {}
    for execution in _select_executions(manifest, options or ExecutionOptions(), reference):
        logger.info("Scoring %s", execution)
        variant = next(v for v in manifest.variants if v.name == execution.variant_name)
        tile, fractions = variant.tile, compute_mac_fractions(manifest, variant)
        if tile not in gates:
            gates[tile] = AccuracyGate.from_files(bundle, image_paths, tile, crop_size, max_drop)
            unit = gates[tile].unit
        try:
            record = gates[tile].measure(bundle, execution)
            results.append(ExecutionResult(execution, record, None, fractions))
        except EdgeJsccError as error:
            results.append(ExecutionResult(execution, None, summarize_error(error), fractions))
    return ValidationReport(
        manifest.label, len(image_paths), reference, max_drop, unit, tuple(results)
    )

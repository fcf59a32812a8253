"""Adds variants to a bundle in memory: conversion, output validation and the accuracy gate."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from edgejscc.bundle.coverage import compute_mac_fractions
from edgejscc.bundle.manifest import AccuracyRecord, Manifest, QuantizationConfig, Variant
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.enums import Backend, Component, GraphFormat, Precision, TaskType
from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.evaluation.gate import (
    GATE_CROP,
    REFERENCE_EXECUTION,
    WORST_POINT_FACTOR,
    AccuracyGate,
    is_within_limit,
    open_exact_pair,
    split_calibration_images,
)
from edgejscc.evaluation.psnr_fit import fit_psnr_coefficients
from edgejscc.evaluation.snr_margins import record_snr_margins
from edgejscc.export.costs import count_layer_costs
from edgejscc.export.formats import FORMATS, TracedModel
from edgejscc.export.latency import measure_latencies_ms
from edgejscc.export.manifest import build_known_answer
from edgejscc.export.validation import FP32_TOLERANCE, OutputMismatchError, validate_outputs
from edgejscc.models import CODEC_NAMES
from edgejscc.models.base import Codec
from edgejscc.models.quantization import find_regions
from edgejscc.quantization.config import find_gate_regions, make_config_from_scales
from edgejscc.quantization.fp16 import select_fp16_regions
from edgejscc.quantization.regions import find_matrix_regions
from edgejscc.quantization.rounding import Weights, read_rounded_weights
from edgejscc.quantization.search import Candidate, MixedPrecisionSearch, make_candidate
from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.component import DEFAULT_SNR_DB
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.runtime.known_answers import load_known_answers, serialize_known_answers
from edgejscc.runtime.qualification import record_errors
from edgejscc.runtime.selftest import get_tolerance
from edgejscc.runtime.variable_rate import has_allocation_rule
from edgejscc.tasks.base import OperatingPoint
from edgejscc.tasks.registry import create_task

logger = logging.getLogger(__name__)

# Smooth images lose more in bf16 than the gate's images, so bf16 gets this fraction of `max_drop`.
BF16_DROP_FRACTION = 0.5
_BF16_EXECUTION = ExecutionConfig(Backend.OPENVINO, Precision.BF16)


class AccuracyGateError(EdgeJsccError):
    """A reduced precision loses more accuracy than `max_drop` allows."""


class QualityFigure(NamedTuple):
    """A variant's mean score in `unit` on `image_count` crops, over AWGN at one operating point."""

    score: float
    unit: str
    cbr: Fraction
    snr_db: float
    image_count: int


def _list_executions(graph_format: GraphFormat, precision: Precision) -> list[ExecutionConfig]:
    """Return the configurations that can score a variant here. The first one is mandatory."""
    primary, *others = (
        ExecutionConfig(session_class.proxy_backend or backend, precision)
        for backend, session_class in BACKENDS.items()
        if session_class.graph_format == graph_format
    )
    if reason := primary.get_unavailable_reason():
        raise InputError(f"Cannot validate the {graph_format} graphs: {reason}")
    return [primary, *(other for other in others if not other.get_unavailable_reason())]


class Exporter:
    """Adds one variant to a bundle, and the FP32 ONNX reference if that is missing.

    The constructor validates its arguments and reads the gate's images, so that bad input fails
    before the slow trace. Nothing is written to disk.

    Args:
        model: The model to export.
        bundle: A bundle with the pair id of `model`, which is modified in place.
        graph_format: The format of the variant.
        precision: Its precision.
        tile: Its fixed (height, width) in pixels, or None for dynamic shapes.
        calibration_directory: Images for INT8 calibration and for the accuracy gate, or None.
        max_drop: The limit on the mean accuracy drop, or None for the task's default.
    """

    def __init__(
        self,
        model: Codec,
        bundle: InMemoryBundle,
        graph_format: GraphFormat,
        precision: Precision,
        tile: tuple[int, int] | None,
        calibration_directory: Path | None,
        max_drop: float | None,
    ) -> None:
        self.model, self.bundle, self.tile = model, bundle, tile
        self.graph_format, self.precision = graph_format, precision
        _list_executions(graph_format, precision)
        self.task = create_task(bundle.manifest)
        self.max_drop = self.task.default_max_drop if max_drop is None else max_drop
        self.search_images: list[Path] | None = None
        self.gate_images: list[Path] | None = None
        if calibration_directory:
            split = split_calibration_images(calibration_directory, self.task.max_gate_samples)
            self.search_images, self.gate_images = split.search_images, split.gate_images
        has_int8 = any(v.precision == Precision.INT8 for v in self.manifest.variants)
        has_scales = has_int8 or model.provenance.int8_scales
        if precision == Precision.INT8 and not (has_scales or self.search_images):
            raise InputError(
                f"The weights of {model.name} have no INT8 scales. Pass `calib`, a directory of "
                "calibration images."
            )
        self.gates = {
            size: AccuracyGate.from_files(bundle, self.gate_images, size, GATE_CROP, self.max_drop)
            for size in {model.tile, tile}
        }

    @property
    def manifest(self) -> Manifest:
        """The bundle's current manifest."""
        return self.bundle.manifest

    def run(self, annotated: dict[Component, ir.Model]) -> Variant:
        """Add the variant, and return it. `annotated` is the result of `trace_model`.

        Raises:
            OutputMismatchError: If a graph's outputs differ from PyTorch's.
            AccuracyGateError: If a reduced precision exceeds `max_drop`.
        """
        layers = count_layer_costs(self.model, annotated)
        self.bundle.manifest = replace(self.manifest, layers=layers)
        source = TracedModel(self.model, annotated, self.model.tile)
        reference = REFERENCE_EXECUTION.get_variant(self.manifest)
        reference = reference or self._add_variant(source, GraphFormat.ONNX, Precision.FP32)
        record_snr_margins(self.bundle, self.gate_images)
        self._record_psnr_coefficients()
        reference = self._record_bf16_accuracy(reference)
        if (self.graph_format, self.precision) == (reference.format, reference.precision):
            return reference
        return self._add_variant(replace(source, tile=self.tile), self.graph_format, self.precision)

    def _record_psnr_coefficients(self) -> None:
        """Fit the PSNR estimate on the calibration images, unless the weights have one."""
        manifest = self.manifest
        if self.search_images and has_allocation_rule(manifest) and not manifest.psnr_coefficients:
            logger.info("Fitting the PSNR estimate")
            coefficients = fit_psnr_coefficients(self.bundle, self.search_images)
            self.bundle.manifest = replace(manifest, psnr_coefficients=coefficients)

    def _add_variant(
        self, source: TracedModel, graph_format: GraphFormat, precision: Precision
    ) -> Variant:
        """Add the variant with the first candidate configuration that passes every check."""
        error: EdgeJsccError | None = None
        for config, annotated in self._iterate_candidates(source.annotated, precision):
            try:
                candidate = replace(source, annotated=annotated)
                variant, contents = self._build_variant(candidate, graph_format, precision, config)
                break
            except (AccuracyGateError, OutputMismatchError) as candidate_error:
                error = candidate_error
        else:
            raise error or self._make_gate_error("No region can run in INT8 within the limit")
        variant = self._store_variant(variant, contents)
        # Store the stress cases too, since a pack has no FP32 graphs to compute them with.
        cases = load_known_answers(self.bundle, source.tile)
        self.bundle.put_known_answer(source.tile, serialize_known_answers(cases))
        if precision == Precision.INT8 and graph_format != GraphFormat.TENSORRT:
            variant = self._record_latencies(variant)
        return variant

    def _build_variant(
        self,
        source: TracedModel,
        graph_format: GraphFormat,
        precision: Precision,
        config: QuantizationConfig,
    ) -> tuple[Variant, dict[str, bytes]]:
        """Convert, validate and score a variant. Return it with its files' contents by name."""
        is_reference = (graph_format, precision) == (GraphFormat.ONNX, Precision.FP32)
        writer = FORMATS[graph_format]
        logger.info("Converting to %s %s", graph_format, precision)
        graphs = {
            component: writer.convert(source, component, precision, config)
            for component in Component
            if is_reference or component not in self.model.fp32_only
        }
        suffix = writer.suffix if is_reference else f".{precision}{writer.suffix}"
        file_names = {str(component): component + suffix for component in graphs}
        contents = {file_names[component]: graph for component, graph in graphs.items()}
        executions = _list_executions(graph_format, precision)
        variant = Variant(graph_format, precision, file_names, source.tile).with_info(
            parity_error=self._measure_parity_error(graphs, executions[0], source.tile)
        )
        self.bundle.put_known_answer(source.tile, build_known_answer(self.model, source.tile))
        if precision != Precision.FP32:
            variant = variant.with_info(quantization=config)
            if not any(compute_mac_fractions(self.manifest, variant).values()):
                raise EdgeJsccError(
                    f"No layer of {self.model.name} can run in {precision} as {graph_format}, so "
                    "nothing was written. Use another `precision` or `format`."
                )
            variant = self._score_variant(variant, contents, executions, self.max_drop)
            # The first backend runs the graph as written. Another's failure only disables that one.
            if not (record := variant.quality[0]).passed:
                raise self._make_gate_error(
                    f"On {record.backend}, {precision} loses {record.mean_drop:.2f} {record.unit} "
                    f"on average and {record.worst_drop:.2f} at worst"
                )
        return variant, contents

    def _record_latencies(self, variant: Variant) -> Variant:
        logger.info("Timing %s against FP32", variant.name)
        executions = _list_executions(variant.format, variant.precision)
        image = self.gates[variant.tile].samples[0].source.pixels
        latencies_ms = measure_latencies_ms(self.bundle, executions, image)
        return self._store_variant(variant.with_info(latencies_ms=latencies_ms), {})

    def measure_quality(self, variant: Variant) -> QualityFigure | None:
        """Score `variant` on the gate's images, at the default CBR and SNR.

        Returns None for a task model without labeled images.
        """
        gate = self.gates[variant.tile]
        if gate.unit != self.task.unit:
            return None
        cbr, snr_db = Fraction(self.manifest.default_cbr), self.manifest.clamp_snr(DEFAULT_SNR_DB)
        execution = _list_executions(variant.format, variant.precision)[0]
        pair = open_exact_pair(self._stage_variant(variant, {}, execution), execution)
        scorer = AccuracyGate(self.bundle, gate.samples, 0, [OperatingPoint(cbr, snr_db)])
        score = float(scorer.compute_scores(*pair)[0])
        return QualityFigure(score, gate.unit, cbr, snr_db, len(gate.samples))

    def _store_variant(self, variant: Variant, contents: Mapping[str, bytes]) -> Variant:
        # The sample photographs reveal a broken task graph, but do not measure its accuracy.
        if not self.gate_images and self.manifest.output != TaskType.RECONSTRUCTION:
            variant = replace(variant, quality=())
        self.bundle.put_variant(variant, contents)
        return variant

    def _iterate_candidates(
        self, annotated: dict[Component, ir.Model], precision: Precision
    ) -> Iterable[Candidate]:
        """Return the configurations to try for `precision`, best first."""
        pair_id, learned_scales = self.manifest.pair_id, self.model.provenance.int8_scales
        if precision == Precision.FP32:
            return [Candidate(QuantizationConfig(pair_id), annotated)]
        learned = make_config_from_scales(pair_id, learned_scales, annotated.values())
        excluded_regions = find_gate_regions(self.manifest).difference(learned.regions)
        if precision == Precision.FP16:
            logger.info("Checking for FP16 overflow")
            config = select_fp16_regions(self.manifest, annotated, self.model.tile)
            return [Candidate(config.exclude_regions(excluded_regions), annotated)]
        if not FORMATS[self.graph_format].has_int8_matrix_products:
            excluded_regions.update(*map(find_matrix_regions, annotated.values()))
        if not self.search_images and (stored := self._load_stored_int8()):
            config, weights = stored
            return [make_candidate(config.exclude_regions(excluded_regions), annotated, weights)]
        regions = find_regions(self.model)
        excluded_regions.update(name for name in regions if regions[name].exclude_from_quantization)
        if not self.search_images:
            return [Candidate(learned.exclude_regions(excluded_regions), annotated)]
        search = MixedPrecisionSearch(
            self.bundle, annotated, self.search_images, learned_scales, self.max_drop
        )
        return search.iterate_candidates(excluded_regions)

    def _load_stored_int8(self) -> tuple[QuantizationConfig, dict[Component, Weights]] | None:
        """Return the configuration and the rounded weights of an INT8 variant of the bundle."""
        variants = [v for v in self.manifest.variants if v.precision == Precision.INT8]
        # Only an ONNX file gives its rounded weights back.
        variant = min(variants, key=lambda v: v.format == GraphFormat.TFLITE, default=None)
        if variant is None or variant.info.quantization is None:
            return None
        weights = {
            Component(component): read_rounded_weights(self.bundle.read(name))
            for component, name in variant.graphs.items()
            if variant.format != GraphFormat.TFLITE
        }
        return variant.info.quantization, weights

    def _measure_parity_error(
        self,
        graphs: Mapping[Component, bytes],
        execution: ExecutionConfig,
        tile: tuple[int, int] | None,
    ) -> float:
        logger.info("Validating the outputs against PyTorch")
        tolerance = FP32_TOLERANCE
        if execution.precision != Precision.FP32:
            tolerance = get_tolerance(self.manifest, execution.precision)
        sessions = {component: open_session(graphs[component], execution) for component in graphs}
        return float(f"{validate_outputs(self.model, sessions, tile, tolerance):.2g}")

    def _record_bf16_accuracy(self, reference: Variant) -> Variant:
        """Score the FP32 graphs in bf16, if this CPU supports it and the bundle has no record."""
        is_recorded = _BF16_EXECUTION.get_accuracy_record(self.manifest) is not None
        if is_recorded or _BF16_EXECUTION.get_unavailable_reason():
            return reference
        if self.model.fp32_only:
            reference = reference.with_info(bf16_covers_all_components=True)
        max_drop = BF16_DROP_FRACTION * self.max_drop
        reference = self._score_variant(reference, {}, [_BF16_EXECUTION], max_drop)
        return self._store_variant(reference, {})

    def _score_variant(
        self,
        variant: Variant,
        contents: Mapping[str, bytes],
        executions: Sequence[ExecutionConfig],
        max_openvino_drop: float,
    ) -> Variant:
        """Return `variant` with an accuracy record for each of `executions`.

        If OpenVINO exceeds `max_openvino_drop`, it is scored again with an FP32 residual path.
        """
        records = []
        for execution in executions:
            record = self._measure_accuracy(variant, contents, execution)
            can_retry = (
                execution.backend == Backend.OPENVINO and not variant.info.fp32_residual_path
            )
            if can_retry and not is_within_limit(record, max_openvino_drop):
                variant = variant.with_info(fp32_residual_path=True)
                record = self._measure_accuracy(variant, contents, execution)
            records.append(record)
        return replace(variant, quality=tuple(records))

    def _stage_variant(
        self, variant: Variant, contents: Mapping[str, bytes], execution: ExecutionConfig
    ) -> InMemoryBundle:
        """Return a copy of the bundle in which `execution` runs `variant`."""
        candidate = InMemoryBundle.from_bundle(self.bundle)
        # A proxy backend loads only variants that are labeled with its own format.
        graph_format = BACKENDS[execution.backend].graph_format
        candidate.put_variant(replace(variant, format=graph_format), contents)
        return candidate

    def _measure_accuracy(
        self, variant: Variant, contents: Mapping[str, bytes], execution: ExecutionConfig
    ) -> AccuracyRecord:
        logger.info("Scoring %s", execution)
        candidate = self._stage_variant(variant, contents, execution)
        record = self.gates[variant.tile].measure(candidate, execution)
        return record_errors(candidate, execution, record)

    def _make_gate_error(self, cause: str) -> AccuracyGateError:
        qat_hint = "'edgejscc train --qat', " if self.model.name in CODEC_NAMES else ""
        return AccuracyGateError(
            f"{cause} (allowed: {self.max_drop:g} and {WORST_POINT_FACTOR * self.max_drop:g} "
            f"{self.task.unit}), so nothing was written. Try `calib` with more representative "
            f"images, {qat_hint}a higher `precision`, or a larger `max_drop`."
        )

"""Mixed-precision search: finds the INT8 configuration that covers the most MACs within a limit."""

from __future__ import annotations

import functools
import logging
import math
import time
import timeit
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgejscc.bundle.coverage import compute_region_fractions
from edgejscc.bundle.manifest import QuantizationConfig, RegionSensitivity
from edgejscc.bundle.reader import Bundle
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.enums import Backend, Component, Precision
from edgejscc.evaluation.gate import (
    GATE_CROP,
    REFERENCE_EXECUTION,
    AccuracyGate,
    make_operating_points,
    open_exact_pair,
)
from edgejscc.graphs import ExtractSubgraph, GraphPass, RemoveAnnotations, run_passes
from edgejscc.quantization.calibration import calibrate_scales, observe_activations
from edgejscc.quantization.config import make_config_from_scales
from edgejscc.quantization.qdq import convert_to_int8, get_int8_passes
from edgejscc.quantization.regions import find_entry_points, group_points_by_region
from edgejscc.quantization.rounding import Weights, apply_rounded_weights, round_weights
from edgejscc.rate import ceil_divide
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.tasks.base import Sample
from edgejscc.tasks.registry import create_task

logger = logging.getLogger(__name__)

# The (height, width) of the crops for calibrating scales, and for measuring one region's drop.
CALIBRATION_CROP, SENSITIVITY_CROP = (192, 192), (96, 96)
# What is fitted to the search's images gets this fraction of `max_drop`, since the accuracy gate
# scores other images.
MAX_DROP_FRACTION = 0.8
# The encoder's regions precede all of the decoder's, up to this fraction of `max_drop`.
ENCODER_DROP_FRACTION = 0.5
# A configuration is clipping if one stress image loses this multiple of `max_drop`.
CLIPPING_FACTOR = 10
# The most regions to try singly after the bisection, and the most configurations to yield.
_MAX_EXTRA_REGIONS, _MAX_CANDIDATES = 3, 4
# Each further candidate has at most this fraction of the previous one's estimated drop.
_BACKOFF_FACTOR = 0.85
_INT8_EXECUTION = ExecutionConfig(Backend.ONNXRUNTIME, Precision.INT8)


class Candidate(NamedTuple):
    """A configuration, and the annotated graphs with the weights that were rounded for it."""

    config: QuantizationConfig
    annotated: dict[Component, ir.Model]


def make_candidate(
    config: QuantizationConfig,
    annotated: Mapping[Component, ir.Model],
    weights: Mapping[Component, Weights],
) -> Candidate:
    """Apply `weights` to the regions of `config`. The other regions keep their FP32 weights."""
    graphs = {
        component: apply_rounded_weights(graph, weights.get(component, {}), config.regions)
        for component, graph in annotated.items()
    }
    return Candidate(config, graphs)


def rank_regions(
    drops: Mapping[str, float],
    mac_fractions: Mapping[str, float],
    encoder_regions: Collection[str],
    max_encoder_drop: float,
) -> list[str]:
    """Order the regions in `drops` by drop per MAC, with the encoder's best ones first.

    Args:
        drops: The drop of each region alone.
        mac_fractions: Each region's fraction of its component's MACs.
        encoder_regions: These come first, while their drops sum to at most `max_encoder_drop`.
        max_encoder_drop: In the unit of `drops`.
    """
    ranked = sorted(drops, key=lambda name: drops[name] / max(mac_fractions[name], 1e-6))
    leading = [name for name in ranked if name in encoder_regions]
    totals = accumulate(max(drops[name], 0) for name in leading)
    leading = leading[: sum(total <= max_encoder_drop for total in totals)]
    return leading + [name for name in ranked if name not in leading]


def _measure_latency_ms(graph: ir.Model, passes: Sequence[GraphPass], inputs: Arrays) -> float:
    content = run_passes(graph, passes, check=False).SerializeToString()
    with open_session(content, REFERENCE_EXECUTION, threads=1) as session:
        times = timeit.repeat(lambda: session.run(inputs), timer=time.process_time, number=1)
    return 1000 * min(times)


class MixedPrecisionSearch:
    """Calibrates a model's scales, rounds its weights and selects its INT8 regions.

    Args:
        reference: A bundle with the FP32 ONNX graphs and their layer costs.
        annotated: The traced graph of each component.
        files: The calibration images, excluding those of the accuracy gate.
        learned_scales: Scales from quantization-aware training, by point name. They override the
            calibrated ones, and their regions keep their weights, which were fitted to them.
        max_drop: The accuracy gate's limit on the mean drop, in the task's unit.
    """

    def __init__(
        self,
        reference: Bundle,
        annotated: Mapping[Component, ir.Model],
        files: Sequence[Path],
        learned_scales: Mapping[str, float],
        max_drop: float,
    ) -> None:
        self.reference, self.annotated, self.files = reference, annotated, files
        self.learned_scales, self.max_drop = learned_scales, max_drop
        self.manifest = reference.manifest
        self.task = create_task(self.manifest)
        self.components = [c for c in annotated if c not in self.manifest.fp32_only]
        self.learned_regions = make_config_from_scales(
            self.manifest.pair_id, learned_scales, annotated.values()
        ).regions
        self._weights: Mapping[Component, Weights] = {}

    def iterate_candidates(self, excluded_regions: Collection[str]) -> Iterator[Candidate]:
        """Yield the largest configuration that passes on the search's images, then smaller ones.

        The caller takes the first that also passes the accuracy gate. None is empty.

        Args:
            excluded_regions: Regions that are never quantized.
        """
        config = self._calibrate()
        config = replace(config, sensitivity=self._measure_sensitivity(config))
        config = config.exclude_regions(excluded_regions)
        drops = {
            name: max(item.drop, item.vivid_drop / CLIPPING_FACTOR, 0)
            for name, item in config.sensitivity.items()
            if name in config.regions
        }
        regions = self._select_regions(config, drops)
        for _ in range(_MAX_CANDIDATES):
            if not regions:
                return
            selected = config.exclude_regions(set(config.regions).difference(regions))
            yield make_candidate(selected, self.annotated, self._weights)
            totals = list(accumulate(drops[name] for name in regions))
            regions = regions[: sum(total < _BACKOFF_FACTOR * totals[-1] for total in totals)]

    def _load_samples(self, size: tuple[int, int], max_count: int, start: int = 0) -> list[Sample]:
        files = [*self.files[start:], *self.files[:start]][:max_count]
        return self.task.load_calibration_samples(files, self.manifest.variants[0].tile or size)

    def _limit_count(self, count: int, size: tuple[int, int]) -> int:
        """Reduce `count` so that an image codec's fixed tiles have the area of crops of `size`."""
        tile = self.manifest.fixed_size if self.task.preserves_shape else None
        return min(count, ceil_divide(count * math.prod(size), math.prod(tile or size)))

    def _calibrate(self) -> QuantizationConfig:
        """Round the weights, and return a configuration of all regions."""
        logger.info("Calibrating activation scales")
        count = self._limit_count(min(max(self.task.max_gate_samples, 48), 256), CALIBRATION_CROP)
        samples = self._load_samples(CALIBRATION_CROP, max(count, 12))
        samples += self.task.make_stress_samples(samples[::4])
        images = [sample.source.pixels for sample in samples]
        # Visit each operating point at least twice.
        images *= ceil_divide(2 * len(make_operating_points(self.manifest)), len(images))
        scales = {**calibrate_scales(self.manifest, self.annotated, images), **self.learned_scales}
        config = make_config_from_scales(self.manifest.pair_id, scales, self.annotated.values())
        if regions := set(config.regions).difference(self.learned_regions):
            logger.info("Rounding weights")
            self._weights = round_weights(self.manifest, self.annotated, images, regions)
        return config

    def _build_int8_bundle(
        self, config: QuantizationConfig, components: Sequence[Component]
    ) -> InMemoryBundle:
        annotated = {component: self.annotated[component] for component in components}
        graphs = {
            str(component): convert_to_int8(graph, config).SerializeToString()
            for component, graph in make_candidate(config, annotated, self._weights)[1].items()
        }
        file_names = {name: name for name in graphs}
        variant = replace(self.manifest.variants[0], precision=Precision.INT8, graphs=file_names)
        bundle = InMemoryBundle.from_bundle(self.reference)
        bundle.put_variant(variant, graphs)
        return bundle

    @functools.cached_property
    def _stress_samples(self) -> list[Sample]:
        return self.task.make_stress_samples(self._load_samples(SENSITIVITY_CROP, 4))

    def _create_stress_gate(self, samples: Sequence[Sample]) -> AccuracyGate:
        points = make_operating_points(self.manifest)
        return AccuracyGate(self.reference, samples, 0, [points[len(points) // 2]])

    def _create_sensitivity_gates(self) -> list[AccuracyGate]:
        """Return gates on different images at three operating points."""
        points = make_operating_points(self.manifest)
        count = self._limit_count(
            min(64, ceil_divide(self.task.max_gate_samples, 2)), SENSITIVITY_CROP
        )
        gates = []
        # Rounding error dominates at the highest SNR and CBR, and clipping at the lowest.
        for index, point in enumerate((points[0], points[len(points) // 2], points[-1])):
            samples = self._load_samples(SENSITIVITY_CROP, count, index * len(self.files) // 3)
            gates.append(AccuracyGate(self.reference, samples, 0, [point]))
        return gates

    def _measure_sensitivity(self, config: QuantizationConfig) -> dict[str, RegionSensitivity]:
        """Quantize one region at a time, and measure its accuracy drop and latency gain."""
        encoder, decoder = open_exact_pair(self.reference, REFERENCE_EXECUTION)
        gates, saved_ms = self._create_sensitivity_gates(), self._measure_saved_ms(config)
        stress_count = max(2, self._limit_count(len(self._stress_samples), SENSITIVITY_CROP))
        stress_gate = self._create_stress_gate(self._stress_samples[-stress_count:])
        results: dict[str, RegionSensitivity] = {}
        for component in self.components:
            for name in group_points_by_region(self.annotated[component]):
                logger.info("Measuring INT8 region %d of %d", len(results) + 1, len(config.regions))
                bundle = self._build_int8_bundle(replace(config, regions=(name,)), [component])
                if component == Component.ENCODER:
                    pair = Encoder(bundle, **_INT8_EXECUTION._asdict(), warn=False), decoder
                else:
                    pair = encoder, Decoder(bundle, **_INT8_EXECUTION._asdict(), warn=False)
                for gate in (*gates, stress_gate):
                    gate.counts_deviation = name not in self.learned_regions
                results[name] = RegionSensitivity(
                    drop=round(float(np.mean([gate.compute_drops(*pair) for gate in gates])), 4),
                    saved_ms=round(saved_ms[name], 3),
                    vivid_drop=round(stress_gate.compute_max_drop(*pair), 4),
                )
        return results

    def _measure_saved_ms(self, config: QuantizationConfig) -> dict[str, float]:
        """Return each region's FP32 latency minus its INT8 latency, on one crop."""
        image = self._load_samples(CALIBRATION_CROP, 1)[0].source.pixels
        graphs = make_candidate(config, self.annotated, self._weights).annotated
        entry_points = {component: find_entry_points(graph) for component, graph in graphs.items()}
        names = {
            p.name for item in entry_points.values() for points in item.values() for p in points
        }
        activations = dict(observe_activations(self.manifest, self.annotated, [image], names))
        saved_ms = {}
        for component, graph in graphs.items():
            for name, points in group_points_by_region(graph).items():
                inputs = {p.input_name: activations[p] for p in entry_points[component][name]}
                shapes = {key: array.shape for key, array in inputs.items()}
                extract = ExtractSubgraph([points[-1].output_name], shapes)
                fp32_ms, int8_ms = (
                    _measure_latency_ms(graph, [extract, *passes], inputs)
                    for passes in ([RemoveAnnotations()], get_int8_passes(config))
                )
                saved_ms[name] = fp32_ms - int8_ms
        return saved_ms

    def _rank_regions(self, drops: Mapping[str, float]) -> list[str]:
        """Return the regions of `drops` in the order in which they enter a configuration."""
        encoder_fractions, decoder_fractions = (
            compute_region_fractions(self.manifest, component) for component in Component
        )
        fractions = dict.fromkeys(drops, 0.0) | encoder_fractions | decoder_fractions
        max_encoder_drop = ENCODER_DROP_FRACTION * self.max_drop
        ranked = rank_regions(drops, fractions, encoder_fractions, max_encoder_drop)
        return sorted(ranked, key=lambda name: name not in self.learned_regions)

    def _select_regions(self, config: QuantizationConfig, drops: Mapping[str, float]) -> list[str]:
        """Return the regions of the largest configuration that passes, in ranked order.

        Only whole configurations are judged, since the errors of regions do not simply add up:
        quantization-aware training teaches them to compensate for each other.
        """
        samples = self._load_samples(GATE_CROP, self.task.max_gate_samples)
        gate = AccuracyGate(self.reference, samples, self.max_drop)
        stress_gate = self._create_stress_gate(self._stress_samples)
        ranked = self._rank_regions(drops)

        def is_passing(regions: Sequence[str]) -> bool:
            logger.info("Scoring %d of %d regions in INT8", len(regions), len(ranked))
            is_fitted = not set(regions).issubset(self.learned_regions)
            # Selection would exploit errors that cancel by chance. After quantization-aware
            # training, however, INT8 may differ from FP32 and be as good.
            gate.counts_deviation = stress_gate.counts_deviation = is_fitted
            gate.max_drop = self.max_drop * (MAX_DROP_FRACTION if is_fitted else 1)
            bundle = self._build_int8_bundle(
                replace(config, regions=tuple(regions)), self.components
            )
            stress_drop = stress_gate.compute_max_drop(*open_exact_pair(bundle, _INT8_EXECUTION))
            is_clipping = stress_drop > CLIPPING_FACTOR * self.max_drop
            return not is_clipping and gate.measure(bundle, _INT8_EXECUTION).passed

        # Bisect for the longest passing prefix. The model's own configuration is the first pivot.
        passing_count, failing_count = 0, len(ranked) + 1
        pivots = [sum(name in self.learned_regions for name in ranked), len(ranked)]
        while failing_count - passing_count > 1:
            middle = (passing_count + failing_count) // 2
            count = next(c for c in (*pivots, middle) if passing_count < c < failing_count)
            if is_passing(ranked[:count]):
                passing_count = count
            else:
                failing_count = count
        # A later region with fewer MACs than the one that failed may still fit.
        regions, remaining = ranked[:passing_count], ranked[passing_count:]
        smaller = [name for name in remaining[1:] if drops[name] < drops[remaining[0]]]
        for name in smaller[:_MAX_EXTRA_REGIONS]:
            if is_passing([*regions, name]):
                regions.append(name)
        return regions

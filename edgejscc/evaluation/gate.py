"""The accuracy gate: the score that a precision loses against FP32 over the trained range."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import AccuracyRecord, Bundle, Manifest
from edgejscc.bundle.manifest import NO_LABELS
from edgejscc.enums import Backend, Precision, TaskType
from edgejscc.errors import InputError
from edgejscc.evaluation.distortion import compute_image_drop
from edgejscc.evaluation.evaluator import Evaluator, PointResult
from edgejscc.imaging.io import find_images
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.environment import get_environment
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.pair import open_pair, open_reference_pair
from edgejscc.tasks.base import OperatingPoint, Sample
from edgejscc.tasks.registry import create_task

MIN_CALIBRATION_IMAGES = 16
GATE_CROP = (192, 256)
# The limit of the drop at any one operating point, as a multiple of the mean drop's limit.
WORST_POINT_FACTOR = 3
REFERENCE_EXECUTION = ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP32)
_HASHED_PREFIX_BYTES = 2**16
# FP32 reconstructions beyond this total are computed again for each candidate.
_MAX_CACHED_BYTES = 2**28


class CalibrationSplit(NamedTuple):
    """Disjoint files for the mixed-precision search and for the gate."""

    search_images: list[Path]
    gate_images: list[Path]


def split_calibration_images(directory: Path, max_gate_count: int) -> CalibrationSplit:
    """Assign a quarter of the images, but at most `max_gate_count`, to the gate.

    Files are ordered by a hash of their content, and duplicates count once.

    Raises:
        InputError: If `directory` has fewer than `MIN_CALIBRATION_IMAGES` distinct images.
    """
    paths_by_content = {}
    for path in find_images(directory):
        with path.open("rb") as file:
            digest = hashlib.sha256(file.read(_HASHED_PREFIX_BYTES)).digest()
        paths_by_content[digest, path.stat().st_size] = path
    files = [paths_by_content[key] for key in sorted(paths_by_content)]
    if len(files) < MIN_CALIBRATION_IMAGES:
        raise InputError(
            f"{directory} contains {len(files)} different images, and calibration needs at least "
            f"{MIN_CALIBRATION_IMAGES}. Add images like those that will be sent."
        )
    gate_count = min(max_gate_count, len(files) // 4)
    return CalibrationSplit(files[gate_count:], files[:gate_count])


def make_operating_points(manifest: Manifest) -> list[OperatingPoint]:
    """Return four SNRs by three CBRs that span the trained range, sorted by SNR and then CBR."""
    min_cbr, max_cbr = map(Fraction, manifest.cbr_range)
    geometric_mean = Fraction(1, round(1 / math.sqrt(min_cbr * max_cbr)) or 1)
    cbrs = sorted({min_cbr, min(max(geometric_mean, min_cbr), max_cbr), max_cbr})
    snrs_db = np.unique(np.linspace(*manifest.snr_db_range, 4))
    return [OperatingPoint(cbr, float(snr_db)) for snr_db in snrs_db for cbr in cbrs]


def open_exact_pair(bundle: Bundle, execution: ExecutionConfig) -> tuple[Encoder, Decoder]:
    """Open the encoder and the decoder with `execution`, and with no automatic selection."""
    return open_pair(bundle, execution.backend, execution.precision, device=execution.device)


def is_within_limit(record: AccuracyRecord, max_drop: float) -> bool:
    """Return whether the mean drop and the worst point's drop are within their limits."""
    return record.mean_drop <= max_drop and record.worst_drop <= WORST_POINT_FACTOR * max_drop


def predict_noiseless(
    pair: tuple[Encoder, Decoder],
    pixels: NDArray[Any],
    white_level: int,
    metadata: dict[str, Any] | None = None,
) -> Any:
    """Return the result for H x W x C `pixels` at the highest SNR and CBR, with no channel."""
    encoder, decoder = pair
    max_snr_db, max_cbr = encoder.manifest.snr_db_range[1], encoder.manifest.cbr_range[1]
    frame = encoder.encode(pixels, max_snr_db, max_cbr, white_level, metadata, warn=False)
    return decoder.decode_result(frame).value


class AccuracyGate:
    """Compares an encoder and a decoder with FP32, on the same samples and the same noise.

    Args:
        reference: A bundle with the FP32 graphs.
        samples: The images. Those without labels are scored against the FP32 predictions.
        max_drop: The limit of the mean drop over the points, in `unit`.
        points: The default is `make_operating_points`.

    Attributes:
        counts_deviation: The argument of `compute_image_drop`. It is initially False.
    """

    def __init__(
        self,
        reference: Bundle,
        samples: Sequence[Sample],
        max_drop: float,
        points: Sequence[OperatingPoint] | None = None,
    ) -> None:
        self.reference, self.samples, self.max_drop = reference, samples, max_drop
        self.points = points or make_operating_points(reference.manifest)
        self._task = task = create_task(reference.manifest)
        self.unit = task.unit if task.has_labels(samples) else f"{task.unit} {NO_LABELS}"
        self.counts_deviation = False
        self._reference_images: list[NDArray[Any]] = []

    @classmethod
    def from_files(
        cls,
        reference: Bundle,
        files: Sequence[Path] | None,
        tile: tuple[int, int] | None,
        crop_size: tuple[int, int],
        max_drop: float,
    ) -> AccuracyGate:
        """Return a gate on crops of `files`, or of the sample photographs if it is None.

        The crops are (H, W) `crop_size`, unless the graphs to score have a fixed size, `tile`.
        """
        samples = create_task(reference.manifest).load_calibration_samples(files, tile or crop_size)
        if tile and not reference.manifest.fixed_size:
            # Padding here gives the fixed graph and the reference the same pixels.
            samples = [sample.pad_to(tile) for sample in samples]
        return cls(reference, samples, max_drop)

    def compute_drops(self, encoder: Encoder, decoder: Decoder) -> NDArray[np.float64]:
        """Return this pair's loss against FP32 in `unit`, with shape (len(points),).

        That is the mean of `compute_image_drop` for an image codec, and otherwise the difference
        of the task's scores.
        """
        if self.reference.manifest.output == TaskType.RECONSTRUCTION:
            return np.array(list(self._iterate_image_drops(encoder, decoder))).mean(axis=0)
        return self._reference_scores - self.compute_scores(encoder, decoder)

    def compute_max_drop(self, encoder: Encoder, decoder: Decoder) -> float:
        """Return an image codec's largest drop on one sample at one point, or 0 without samples."""
        return max(map(max, self._iterate_image_drops(encoder, decoder)), default=0.0)

    def compute_scores(self, encoder: Encoder, decoder: Decoder) -> NDArray[np.float64]:
        """Return the score at each point. Seeds depend on indices only, so calls are paired."""
        samples = self._labeled_samples
        trial_count = self._task.get_gate_trial_count(samples)
        evaluator = self._create_evaluator(encoder, decoder, trial_count)
        for index, sample in enumerate(samples):
            evaluator.update(sample, range(index * trial_count, (index + 1) * trial_count))
        scores = [[list(trial.values()) for trial in trials] for trials in evaluator.compute()]
        return np.array(scores, np.float64)[..., 0].mean(axis=1)

    def measure(self, bundle: Bundle, execution: ExecutionConfig) -> AccuracyRecord:
        """Run `bundle` with `execution`, and return its drops and whether they pass."""
        drops = self.compute_drops(*open_exact_pair(bundle, execution))
        mean_drop, worst_drop = round(float(drops.mean()), 4), round(float(drops.max()), 4)
        record = AccuracyRecord(
            execution.backend,
            execution.precision,
            mean_drop,
            worst_drop,
            self.unit,
            False,
            *get_environment(execution),
        )
        return dataclasses.replace(record, passed=is_within_limit(record, self.max_drop))

    @functools.cached_property
    def _reference_pair(self) -> tuple[Encoder, Decoder]:
        return open_reference_pair(self.reference)

    @functools.cached_property
    def _labeled_samples(self) -> list[Sample]:
        def predict(sample: Sample) -> Any:
            source = sample.source
            return predict_noiseless(self._reference_pair, source.pixels, source.white_level)

        return self._task.add_pseudo_labels(self.samples, predict)

    @functools.cached_property
    def _reference_scores(self) -> NDArray[np.float64]:
        return self.compute_scores(*self._reference_pair)

    def _create_evaluator(self, encoder: Encoder, decoder: Decoder, trial_count: int) -> Evaluator:
        return Evaluator(
            encoder,
            decoder,
            self.points,
            lambda: self._task.create_gate_metric(self._labeled_samples),
            trial_count=trial_count,
            use_prefix_code=self._task.has_prefix_code,
        )

    def _reconstruct(self, encoder: Encoder, decoder: Decoder, index: int) -> NDArray[Any]:
        """Return the decoded images of `samples[index]`, as len(points) x H x W x C."""
        pixels = self.samples[index].source.pixels
        images = np.zeros((len(self.points), *pixels.shape), pixels.dtype)

        def store_image(result: PointResult) -> None:
            if result.prediction is not None:  # a lost frame scores as a black image
                images[result.point_index] = result.prediction

        evaluator = self._create_evaluator(encoder, decoder, trial_count=1)
        evaluator.update(self.samples[index], [index], store_image)
        return images

    def _get_reference_images(self, index: int) -> NDArray[Any]:
        cache = self._reference_images
        if index < len(cache):
            return cache[index]
        images = self._reconstruct(*self._reference_pair, index)
        if index == len(cache) and (index + 1) * images.nbytes <= _MAX_CACHED_BYTES:
            cache.append(images)
        return images

    def _iterate_image_drops(self, encoder: Encoder, decoder: Decoder) -> Iterator[list[float]]:
        """Yield each sample's drop at every point."""
        for index, sample in enumerate(self.samples):
            source = sample.source
            references = self._get_reference_images(index)
            candidates = self._reconstruct(encoder, decoder, index)
            yield [
                compute_image_drop(
                    source.pixels, reference, candidate, source.white_level, self.counts_deviation
                )
                for reference, candidate in zip(references, candidates, strict=True)
            ]

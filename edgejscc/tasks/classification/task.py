"""The classification task: the entire image is resized to one tile, and decodes to a label."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import TaskType
from edgejscc.imaging.patterns import SAMPLE_PHOTOS, load_sample_photo
from edgejscc.imaging.pixels import resize_image
from edgejscc.imaging.rasters import SourceImage
from edgejscc.imaging.regions import Region
from edgejscc.imaging.tiling import Tile
from edgejscc.link.frame import Header
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import (
    Arrays,
    DatasetItem,
    Heatmap,
    MetricsByPoint,
    OperatingPoint,
    Sample,
    Thumbnail,
    convert_to_rgb,
)
from edgejscc.tasks.classification import dataset
from edgejscc.tasks.classification.metric import AccuracyMetric, ExpectedAccuracyMetric
from edgejscc.tasks.classification.result import Classification
from edgejscc.tasks.prediction import PredictionTask

if TYPE_CHECKING:
    from edgejscc.training.objective import Objective

THUMBNAIL_SIZE = 128
CROPS_PER_PHOTO = 32
# With fewer noise realizations, one changed prediction would exceed the gate's limit.
PHOTO_CROP_TRIAL_COUNT = 3
_PHOTO_CROP_NAME = "sample photograph"


class ClassificationTask(PredictionTask[Classification]):
    """Decodes to class probabilities. A ground truth is a class index."""

    task_type = TaskType.CLASSIFICATION
    metric_columns = (
        Column("accuracy", "Accuracy %", ".2f"),
        Column("balanced_accuracy", "Class mean %", ".2f"),
    )
    default_max_drop = 0.3
    # One image then changes the accuracy by 0.1 points.
    max_gate_samples = 1000
    has_prefix_code = True

    def _resize_input(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return resize_image(image, *(self.manifest.variants[0].tile or image.shape[:2]))

    def _build_prediction(
        self, header: Header, tiles: Sequence[tuple[Tile, Arrays]], lost_regions: tuple[Region, ...]
    ) -> Classification:
        scores = np.mean([outputs["scores"].reshape(-1) for _, outputs in tiles], axis=0)
        return Classification(self.class_names, scores.astype(np.float32), lost_regions)

    @staticmethod
    def compute_output_error(actual: Arrays, expected: Arrays) -> float:
        """Return the total variation distance between the class probabilities."""
        if actual["scores"].shape != expected["scores"].shape:
            return np.inf
        return float(np.abs(actual["scores"] - expected["scores"]).sum() / 2)

    def list_dataset(self, data: Path) -> tuple[list[DatasetItem], list[str]]:
        images = dataset.list_labeled_images(data, self.class_names)
        notes = dataset.find_skipped_files(data, (image.path for image in images))
        return [DatasetItem(image.path, image.label) for image in images], notes

    def create_metric(self) -> AccuracyMetric:
        return AccuracyMetric(len(self.class_names))

    def render_thumbnail(self, source: SourceImage, value: Classification | None) -> Thumbnail:
        pixels = convert_to_rgb(source.pixels, source.white_level)
        caption = "" if value is None else value.summary()
        return Thumbnail(resize_image(pixels, THUMBNAIL_SIZE, THUMBNAIL_SIZE), caption)

    def build_extras(self, metrics: MetricsByPoint[Classification]) -> list[Table | Heatmap]:
        """Return each system's confusion matrices at its highest CBR: best SNR, then worst."""
        points_by_system: dict[str, list[OperatingPoint]] = {}
        for system, point in metrics:
            if point.assumed_snr_db is None:
                points_by_system.setdefault(system, []).append(point)
        heatmaps: list[Table | Heatmap] = []
        for system, points in points_by_system.items():
            max_cbr = max(point.cbr for point in points)
            snrs_db = [point.snr_db for point in points if point.cbr == max_cbr]
            for snr_db in dict.fromkeys([max(snrs_db), min(snrs_db)]):
                trials = metrics[system, OperatingPoint(max_cbr, snr_db)]
                title = f"Confusion of {system} at {snr_db:g} dB, CBR {max_cbr}"
                heatmaps.append(self._make_heatmap(title, cast(Sequence[AccuracyMetric], trials)))
        return heatmaps

    def _make_heatmap(self, title: str, trials: Sequence[AccuracyMetric]) -> Heatmap:
        counts = np.sum([trial.build_confusion_matrix() for trial in trials], axis=0)
        totals = np.sum([trial.sample_counts for trial in trials], axis=0)
        fractions = (counts / np.maximum(totals, 1)[:, None]).round(4).tolist()
        return Heatmap(title, "Decoded class", "True class", self.class_names, fractions)

    def load_calibration_samples(
        self, files: Sequence[Path] | None, size: tuple[int, int]
    ) -> list[Sample]:
        """Label each image by the nearest parent directory that is named after a class."""
        if files is None:
            return _crop_sample_photos(self.manifest.bands, size)
        class_index, samples = dataset.build_class_index(self.class_names), []
        for path in files:
            with self._open_scene(path) as scene:
                image = resize_image(scene.read_8_bits(), *size)
            label = dataset.find_label(path.absolute(), class_index)
            samples.append(Sample.from_pixels(image, label))
        return samples

    def has_labels(self, samples: Sequence[Sample]) -> bool:
        return all(isinstance(sample.ground_truth, int) for sample in samples)

    def add_pseudo_labels(
        self, samples: Sequence[Sample], predict: Callable[[Sample], Classification]
    ) -> list[Sample]:
        """Give each unlabeled sample the predicted class probabilities as its ground truth."""
        labeled = [
            sample._replace(ground_truth=predict(sample).scores)
            if sample.ground_truth is None
            else sample
            for sample in samples
        ]
        if _are_photo_crops(samples):
            # They show none of the classes, so keep only the 50 % with the highest confidence.
            labeled.sort(key=lambda sample: sample.ground_truth.max())
            return labeled[len(labeled) // 2 :]
        return labeled

    def get_gate_trial_count(self, samples: Sequence[Sample]) -> int:
        return PHOTO_CROP_TRIAL_COUNT if _are_photo_crops(samples) else 1

    def create_gate_metric(self, samples: Sequence[Sample]) -> ExpectedAccuracyMetric:
        return ExpectedAccuracyMetric()

    @staticmethod
    def get_objective_class() -> type[Objective]:
        from edgejscc.tasks.classification.training import ClassificationObjective

        return ClassificationObjective


def _crop_sample_photos(bands: int, size: tuple[int, int]) -> list[Sample]:
    """Return seeded square crops of the installed photographs, resized to (H, W) `size`."""
    rng, samples = np.random.default_rng(0), []
    for photo in map(load_sample_photo, SAMPLE_PHOTOS):
        for crop_size in rng.integers(48, 192, CROPS_PER_PHOTO):
            top, left = (rng.integers(length - crop_size) for length in photo.shape[:2])
            crop = photo[top : top + crop_size, left : left + crop_size, np.arange(bands) % 3]
            sample = Sample.from_pixels(resize_image(crop, *size))
            samples.append(sample._replace(name=_PHOTO_CROP_NAME))
    return samples


def _are_photo_crops(samples: Sequence[Sample]) -> bool:
    return all(sample.name == _PHOTO_CROP_NAME for sample in samples)

"""The detection task: an image of any size decodes to horizontal or oriented boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import TaskType
from edgejscc.errors import InputError
from edgejscc.imaging.masks import ValidityMask
from edgejscc.imaging.patterns import SAMPLE_PHOTOS, load_sample_photo
from edgejscc.imaging.rasters import SourceImage
from edgejscc.imaging.regions import Region
from edgejscc.imaging.tiling import Tile
from edgejscc.link.frame import Header
from edgejscc.tables import Cell, Column, Table
from edgejscc.tasks.base import (
    Arrays,
    DatasetItem,
    Heatmap,
    Metric,
    MetricsByPoint,
    Sample,
    Task,
    Thumbnail,
    convert_to_rgb,
)
from edgejscc.tasks.detection import dataset, geometry
from edgejscc.tasks.detection.boxes import Boxes, merge_tile_boxes
from edgejscc.tasks.detection.metric import (
    AgreementMetric,
    AveragePrecisionMetric,
    CropPrecisionMetric,
)
from edgejscc.tasks.detection.result import Detections, validate_score_threshold
from edgejscc.tasks.detection.synthetic import make_speckled_scene
from edgejscc.tasks.prediction import PredictionTask

if TYPE_CHECKING:
    from edgejscc.training.objective import Objective

SYNTHETIC_SCENE_COUNT = 4


class DetectionTask(PredictionTask[Detections]):
    """Decodes to scored boxes. A ground truth is a `GroundTruthBoxes`.

    Attributes:
        score_threshold: If set, results have `Detections.with_score_threshold` applied.
    """

    task_type = TaskType.DETECTION
    sends_mask = True
    # INT8 changes a detector's code twice as much as an image codec's, at little cost in AP.
    int8_tolerance_factor = 2
    metric_columns = (
        Column("ap50", "AP50 all-point", ".2f"),
        Column("ap50_11_point", "AP50 11-point", ".2f"),
    )
    # The gate's crops have about a hundred objects, so each changes the AP by about one point.
    default_max_drop = 1.0
    max_gate_samples = 64
    score_threshold: float | None = None

    @property
    def is_oriented(self) -> bool:
        return self.manifest.model_info.has_oriented_boxes

    def _build_prediction(
        self, header: Header, tiles: Sequence[tuple[Tile, Arrays]], lost_regions: tuple[Region, ...]
    ) -> Detections:
        tile_boxes = [(tile, self._extract_boxes(tile, outputs)) for tile, outputs in tiles]
        if len(tile_boxes) == 1:
            _, boxes = tile_boxes[0]
        else:
            boxes = merge_tile_boxes(tile_boxes, self.is_oriented)
            boxes = boxes.filter_and_suppress(*header.shape[:2], self.is_oriented)
        if header.mask and header.mask.strips:
            boxes = _remove_masked_boxes(boxes, header.mask)
        detections = Detections(self.class_names, self.is_oriented, boxes, lost_regions)
        threshold = self.score_threshold
        return detections if threshold is None else detections.with_score_threshold(threshold)

    def _extract_boxes(self, tile: Tile, outputs: Arrays) -> Boxes:
        """Return the boxes of `tile` after NMS, in the image's pixel coordinates."""
        rows, columns = tile.rows.source, tile.columns.source
        height, width = rows.stop - rows.start, columns.stop - columns.start
        boxes = Boxes.from_outputs(outputs["boxes"][0], outputs["scores"][0])
        boxes = boxes.filter_and_suppress(height, width, self.is_oriented)
        return boxes._replace(corners=boxes.corners + np.array([columns.start, rows.start]))

    @staticmethod
    def compute_output_error(actual: Arrays, expected: Arrays) -> float:
        """Return the 75th percentile of each expected box's distance to the nearest actual box.

        This tolerates rounding errors that reorder proposals or break a tie differently.
        """
        if any(actual[name].shape != expected[name].shape for name in expected):
            return np.inf
        actual_rows = np.hstack([actual["boxes"][0], actual["scores"][0]])
        distances = []
        for row in np.hstack([expected["boxes"][0], expected["scores"][0]]):
            # The center and the size are relative to the box's longer edge.
            scales = np.ones(len(row))
            scales[:4] = max(*row[2:4], 1)
            distances.append((np.abs(actual_rows - row) / scales).max(axis=1).min())
        return float(np.quantile(distances, 0.75, method="lower"))

    def list_dataset(self, data: Path) -> tuple[list[DatasetItem], list[str]]:
        notes: list[str] = []
        images = dataset.read_detection_dataset(data, self.is_oriented, notes.append)
        items = [
            DatasetItem(path, dataset.make_ground_truth(labels, self.class_names))
            for path, labels in images.items()
        ]
        return items, notes

    def list_dataset_files(self, data: Path) -> list[Path]:
        return dataset.list_dataset_files(data)

    def create_metric(self) -> AveragePrecisionMetric:
        return AveragePrecisionMetric(len(self.class_names))

    def render_thumbnail(self, source: SourceImage, value: Detections | None) -> Thumbnail:
        pixels = convert_to_rgb(source.pixels, source.white_level)
        if value is None:
            return Thumbnail(pixels, "")
        return Thumbnail(value.draw(pixels), value.summary())

    def build_extras(self, metrics: MetricsByPoint[Detections]) -> list[Table | Heatmap]:
        """Return a table of each class's AP, if the model has several classes."""
        if len(self.class_names) == 1:
            return []
        rows = []
        for (system, point), trials in metrics.items():
            matchers = [cast(AveragePrecisionMetric, trial).matcher for trial in trials]
            precisions = [matcher.compute_class_precisions() for matcher in matchers]
            row: dict[str, Cell] = {"system": system, "cbr": str(point.cbr), "snr_db": point.snr_db}
            for label, name in enumerate(self.class_names):
                values = [by_class[label] for by_class in precisions if label in by_class]
                row[f"class {name}"] = float(np.mean(values)) if values else None
            rows.append(row)
        columns = [
            Column("system", "System"),
            Column("cbr", "CBR"),
            Column("snr_db", "SNR dB", "g"),
            *(Column(f"class {name}", name, ".1f") for name in self.class_names),
        ]
        return [Table("All-point AP50 of each class", columns, rows)]

    def load_calibration_samples(
        self, files: Sequence[Path] | None, size: tuple[int, int]
    ) -> list[Sample]:
        """Crop each image around its first object, or around its center if it has none."""
        if files is None:
            return _make_unlabeled_samples(self.manifest.bands, size)
        crop_height, crop_width = size
        labels, samples = dataset.read_adjacent_labels(files, self.is_oriented), []
        for path in files:
            with self._open_scene(path) as scene:
                image = scene.read_8_bits()
            height, width, _ = image.shape
            objects = dataset.make_ground_truth(labels.get(path, []), self.class_names)
            objects = objects.clip_to_image(height, width, self.is_oriented)
            has_objects = len(objects.labels) > 0
            x, y = objects.corners[0].mean(axis=0) if has_objects else (width / 2, height / 2)
            left = int(max(0, min(x - crop_width / 2, width - crop_width)))
            top = int(max(0, min(y - crop_height / 2, height - crop_height)))
            ground_truth = objects.crop(left, top, *size) if labels else None
            samples.append(Sample.from_pixels(_crop_and_pad(image, left, top, size), ground_truth))
        return samples

    def has_labels(self, samples: Sequence[Sample]) -> bool:
        """Return whether every sample is labeled, and at least one object is not ignored."""
        if not all(isinstance(s.ground_truth, dataset.GroundTruthBoxes) for s in samples):
            return False
        return any(not sample.ground_truth.ignored.all() for sample in samples)

    def add_pseudo_labels(
        self, samples: Sequence[Sample], predict: Callable[[Sample], Detections]
    ) -> list[Sample]:
        """Unless `has_labels`, give every sample the predicted `Boxes` as its ground truth."""
        if self.has_labels(samples):
            return list(samples)
        return [sample._replace(ground_truth=predict(sample).candidates) for sample in samples]

    def create_gate_metric(self, samples: Sequence[Sample]) -> Metric[Detections]:
        if self.has_labels(samples):
            return CropPrecisionMetric(len(self.class_names))
        return AgreementMetric()

    @staticmethod
    def get_objective_class() -> type[Objective]:
        from edgejscc.tasks.detection.training import DetectionObjective

        return DetectionObjective


def set_score_threshold(tasks: Sequence[Task[Any]], score_threshold: float | None) -> None:
    """Set `score_threshold`, unless it is None, on the detectors among `tasks`.

    Raises:
        InputError: If it is out of range, or none of `tasks` is a detector's.
    """
    if score_threshold is None:
        return
    validate_score_threshold(score_threshold)
    if not (detectors := [task for task in tasks if isinstance(task, DetectionTask)]):
        raise InputError(f"`score_threshold` needs a detector, not {tasks[0].manifest.model}.")
    for task in detectors:
        task.score_threshold = score_threshold


def _crop_and_pad(image: NDArray[Any], left: int, top: int, size: tuple[int, int]) -> NDArray[Any]:
    crop = image[top : top + size[0], left : left + size[1]]
    return np.pad(crop, [(0, size[0] - crop.shape[0]), (0, size[1] - crop.shape[1]), (0, 0)])


def _make_unlabeled_samples(bands: int, size: tuple[int, int]) -> list[Sample]:
    """Return crops of the installed photographs, and synthetic radar scenes."""
    photos = (load_sample_photo(name)[..., np.arange(bands) % 3] for name in SAMPLE_PHOTOS)
    images = [_crop_and_pad(photo, 64, 32, size) for photo in photos]
    for seed in range(SYNTHETIC_SCENE_COUNT):
        pixels, _ = make_speckled_scene(*size, seed)
        images.append(pixels.repeat(bands, axis=2))
    return [Sample.from_pixels(image) for image in images]


def _remove_masked_boxes(boxes: Boxes, mask: ValidityMask) -> Boxes:
    """Remove boxes that contain no valid sample, since they respond only to the fill values."""
    valid = mask.read()
    extents = geometry.corners_to_xyxy(boxes.corners).clip(min=0).astype(int)
    keep = [valid[top : bottom + 1, left : right + 1].any() for left, top, right, bottom in extents]
    return boxes.select(np.array(keep, bool))

"""Average precision at an IoU of 0.5 (AP50), and agreement with reference boxes, out of 100."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.tasks.base import Metric, Sample, Scores
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.dataset import GroundTruthBoxes
from edgejscc.tasks.detection.geometry import Floats, Indices
from edgejscc.tasks.detection.result import Detections

MATCHING_IOU = 0.5
_NO_BOXES = Boxes(np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, np.intp))


def compute_average_precision(
    is_true_positive: NDArray[np.bool_], object_count: int, point_count: int | None = None
) -> float:
    """Return the AP of one class, out of 100.

    Args:
        is_true_positive: One flag for each predicted box, in order of descending score.
        object_count: The number of ground-truth objects, at least 1.
        point_count: The number of recall points: 11 for VOC 2007, 101 for COCO, None for all.
    """
    true_positive_counts = np.cumsum(is_true_positive)
    precisions = true_positive_counts / np.arange(1, len(is_true_positive) + 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    if point_count is None:
        return float(100 * envelope[is_true_positive].sum() / object_count)
    # Compare integers, since a recall of 3/10 is less than the float 3 * 0.1.
    indices = np.searchsorted(
        true_positive_counts * (point_count - 1), np.arange(point_count) * object_count
    )
    return float(100 * np.append(envelope, 0)[indices].mean())


class DetectionMatcher:
    """Matches predicted boxes to ground-truth objects, as COCO does.

    In order of descending score, each box takes the unmatched object of its class with the highest
    IoU. An unmatched box on an ignored object or within a crowd is not counted.

    Attributes:
        object_counts: The number of objects of each class that are not ignored.
    """

    def __init__(self, class_count: int) -> None:
        self.object_counts = np.zeros(class_count, np.intp)
        self._matches: list[tuple[Floats, Indices, NDArray[np.bool_]]] = []

    def add(self, boxes: Boxes, ground_truth: GroundTruthBoxes) -> None:
        """Match the predicted `boxes` of one image."""
        boxes = boxes.select(np.argsort(-boxes.scores, kind="stable"))
        is_true_positive, is_ignored = np.zeros((2, len(boxes.scores)), bool)
        is_object_taken = ground_truth.ignored.copy()
        for box_index, object_index in _find_candidate_pairs(boxes, ground_truth):
            is_ignored[box_index] |= ground_truth.ignored[object_index]
            if not is_true_positive[box_index] and not is_object_taken[object_index]:
                is_true_positive[box_index] = is_object_taken[object_index] = True
        counted = is_true_positive | ~is_ignored
        self._matches.append(
            (boxes.scores[counted], boxes.labels[counted], is_true_positive[counted])
        )
        labels = ground_truth.labels[~ground_truth.ignored]
        self.object_counts += np.bincount(labels, minlength=len(self.object_counts))

    def compute_class_precisions(self, point_count: int | None = None) -> dict[int, float]:
        """Return the AP of each class index with objects. See `compute_average_precision`."""
        scores, labels, is_true_positive = map(np.concatenate, zip(*self._matches, strict=True))
        order = np.argsort(-scores, kind="stable")
        labels, is_true_positive = labels[order], is_true_positive[order]
        return {
            label: compute_average_precision(is_true_positive[labels == label], count, point_count)
            for label, count in enumerate(self.object_counts.tolist())
            if count
        }

    def compute_mean_precision(self, point_count: int | None = None) -> float:
        """Return the mean of `compute_class_precisions`, or 0 if there are no objects."""
        precisions = list(self.compute_class_precisions(point_count).values())
        return float(np.mean(precisions)) if precisions else 0.0


def _find_candidate_pairs(boxes: Boxes, ground_truth: GroundTruthBoxes) -> Indices:
    """Return the N x (box index, object index) that may match, by box and then descending IoU."""
    rows, columns = geometry.find_overlapping_pairs(boxes.corners, ground_truth.corners)
    predicted, expected = boxes.corners[rows], ground_truth.corners[columns]
    overlaps = geometry.compute_paired_iou(predicted, expected)
    # The overlap with a crowd is the fraction of the box that lies within it.
    is_crowd = ground_truth.crowds[columns]
    intersections = geometry.compute_intersections(predicted[is_crowd], expected[is_crowd])
    areas = geometry.compute_areas(predicted[is_crowd])
    overlaps[is_crowd] = intersections / np.maximum(areas, 1e-12)
    has_same_class = boxes.labels[rows] == ground_truth.labels[columns]
    is_candidate = has_same_class & (overlaps >= MATCHING_IOU - 1e-9)
    order = np.lexsort((-overlaps[is_candidate], rows[is_candidate]))
    return np.column_stack([rows, columns])[is_candidate][order]


class AveragePrecisionMetric(Metric[Detections]):
    """All-point and 11-point AP50 on entire images, whose ground truth is `GroundTruthBoxes`."""

    def __init__(self, class_count: int) -> None:
        self.matcher = DetectionMatcher(class_count)

    def update(self, sample: Sample, prediction: Detections | None) -> None:
        """Clip the objects to the image and match them. A lost frame misses every object."""
        prediction = prediction or Detections((), True, _NO_BOXES)
        height, width, _ = sample.source.pixels.shape
        objects = sample.ground_truth.clip_to_image(height, width, prediction.oriented)
        self.matcher.add(prediction.candidates, objects)

    def compute(self) -> Scores:
        if not self.matcher.object_counts.any():
            raise InputError("AP is undefined: the images have no object to find. Add some.")
        return {
            "ap50": self.matcher.compute_mean_precision(),
            "ap50_11_point": self.matcher.compute_mean_precision(11),
        }


class CropPrecisionMetric(AveragePrecisionMetric):
    """All-point AP50 on crops, whose ground truth is the result of `GroundTruthBoxes.crop`."""

    def update(self, sample: Sample, prediction: Detections | None) -> None:
        self.matcher.add(prediction.candidates if prediction else _NO_BOXES, sample.ground_truth)

    def compute(self) -> Scores:
        return {"ap50": self.matcher.compute_mean_precision()}


class AgreementMetric(Metric[Detections]):
    """The Dice coefficient between the scores of predicted boxes and of ground-truth `Boxes`.

    Unlike AP, it has no IoU or score threshold that a small quantization error could cross.
    """

    def __init__(self) -> None:
        # With these offsets, two empty sets of boxes agree completely.
        self._intersection, self._total = 1e-9, 2e-9

    def update(self, sample: Sample, prediction: Detections | None) -> None:
        actual: Boxes = prediction.candidates if prediction else _NO_BOXES
        expected: Boxes = sample.ground_truth
        ious = geometry.compute_iou_matrix(expected.corners, actual.corners)
        # The weight rises from 0 at an IoU of 0.25 to 1 at 0.75.
        weights = np.clip(2 * ious - 0.5, 0, 1) * (expected.labels[:, None] == actual.labels)
        matched_scores = (weights * actual.scores).max(axis=1, initial=0)
        self._intersection += float(expected.scores @ matched_scores)
        self._total += float(actual.scores @ actual.scores + expected.scores @ expected.scores)

    def compute(self) -> Scores:
        return {"agreement": 200 * self._intersection / self._total}

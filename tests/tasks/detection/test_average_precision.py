import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.dataset import GroundTruthBoxes
from edgejscc.tasks.detection.geometry import xyxy_to_corners
from edgejscc.tasks.detection.metric import DetectionMatcher, compute_average_precision

IMAGE_COUNT, CLASS_COUNT = 25, 3


def xywh_to_corners(boxes):
    return xyxy_to_corners(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))


@pytest.fixture(scope="module")
def matcher_and_coco():
    """A matcher, and the same objects and detections in pycocotools. Some are crowds."""
    rng, matcher = np.random.default_rng(0), DetectionMatcher(CLASS_COUNT)
    annotations, detections = [], []
    for image in range(IMAGE_COUNT):
        count = rng.integers(8)
        object_boxes = rng.uniform((0, 0, 10, 10), (60, 60, 40, 40), (count, 4))
        labels, crowds = rng.integers(CLASS_COUNT, size=count), rng.random(count) < 0.15
        jittered = np.tile(object_boxes, (2, 1)) * rng.uniform(0.85, 1.15, (2 * count, 4))
        boxes = np.vstack([jittered, rng.uniform(5, 50, (4, 4))])
        predicted_labels, scores = np.r_[labels, labels, 0, 1, 2, 0], rng.random(len(boxes))
        matcher.add(
            Boxes(xywh_to_corners(boxes), scores, predicted_labels),
            GroundTruthBoxes(xywh_to_corners(object_boxes), labels, crowds, crowds),
        )
        for box, label, crowd in zip(object_boxes.tolist(), labels.tolist(), crowds, strict=True):
            fields = {"id": len(annotations) + 1, "area": box[2] * box[3], "iscrowd": int(crowd)}
            annotations.append({"image_id": image, "category_id": label, "bbox": box, **fields})
        for box, label, score in zip(
            boxes.tolist(), predicted_labels.tolist(), scores, strict=True
        ):
            detections.append(
                {"image_id": image, "category_id": label, "bbox": box, "score": score}
            )
    coco = COCO()
    id_ranges = {"images": range(IMAGE_COUNT), "categories": range(CLASS_COUNT)}
    coco.dataset = {key: [{"id": i} for i in ids] for key, ids in id_ranges.items()}
    coco.dataset |= {"info": {}, "annotations": annotations}
    coco.createIndex()
    return matcher, coco, coco.loadRes(detections)


@pytest.mark.parametrize(("point_count", "tolerance"), [(11, 1e-6), (101, 1e-6), (None, 0.02)])
def test_ap_matches_pycocotools(matcher_and_coco, point_count, tolerance):
    matcher, annotations, detections = matcher_and_coco
    coco_eval = COCOeval(annotations, detections, "bbox")
    coco_eval.params.iouThrs, coco_eval.params.maxDets = np.array([0.5]), [100]
    coco_eval.params.areaRng = coco_eval.params.areaRng[:1]
    # All-point AP is the limit of a fine grid.
    coco_eval.params.recThrs = np.arange(point_count or 10_001) / ((point_count or 10_001) - 1)
    coco_eval.evaluate()
    coco_eval.accumulate()
    expected = 100 * coco_eval.eval["precision"][0, :, :, 0, 0].mean(axis=0)
    assert expected.min() > 20 and expected.max() < 90
    assert list(matcher.compute_class_precisions(point_count).values()) == pytest.approx(
        expected, abs=tolerance
    )
    assert matcher.compute_mean_precision(point_count) == pytest.approx(
        expected.mean(), abs=tolerance
    )


def test_ap_of_worked_example_and_of_no_boxes():
    is_true_positive = np.array([True, False, False, True])
    assert compute_average_precision(is_true_positive, 4) == pytest.approx(100 * (1 + 0.5) / 4)
    assert compute_average_precision(is_true_positive, 4, 11) == pytest.approx(
        100 * (3 + 3 * 0.5) / 11
    )
    assert (
        compute_average_precision(is_true_positive[:0], 4)
        == compute_average_precision(is_true_positive[:0], 4, 11)
        == 0
    )


def test_difficult_object_is_neither_false_negative_nor_false_positive():
    corners = xyxy_to_corners([[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]])
    matcher, labels = DetectionMatcher(2), np.zeros(3, int)
    ground_truth = GroundTruthBoxes(corners, labels, np.array([True, False, True]), labels > 0)
    matcher.add(Boxes(corners[:2], np.array([0.9, 0.8]), labels[:2]), ground_truth)
    assert matcher.compute_class_precisions() == {0: 100}

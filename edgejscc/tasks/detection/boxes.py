"""Scored boxes: filtering, non-maximum suppression (NMS) and merging across tile borders."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.tiling import Tile
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.geometry import Floats, Indices

MIN_SCORE = 0.05
# The published thresholds of Faster R-CNN and Oriented R-CNN.
HORIZONTAL_NMS_IOU, ORIENTED_NMS_IOU = 0.5, 0.1
# The pixels by which the box of an object's fragment may stop short of its tile's edge.
MAX_EDGE_DISTANCE = 6
MIN_FRAGMENT_IOU = 0.3
# Prevents a low-scoring fragment from extending a high-scoring box.
MIN_SCORE_RATIO = 0.4


class Boxes(NamedTuple):
    """N x 4 x (x, y) `corners` in pixels, with N `scores` and N class indices, `labels`."""

    corners: Floats
    scores: Floats
    labels: Indices

    @staticmethod
    def from_outputs(boxes: NDArray[Any], scores: NDArray[Any]) -> Boxes:
        """Return one box for each row and class that scores at least `MIN_SCORE`.

        Args:
            boxes: N x (center x, center y, width, height, cosine, sine).
            scores: N x classes.
        """
        rows, labels = np.nonzero((scores >= MIN_SCORE) & np.isfinite(boxes).all(axis=1)[:, None])
        angles = np.arctan2(boxes[rows, 5], boxes[rows, 4])
        corners = geometry.rectangles_to_corners(np.column_stack([boxes[rows, :4], angles]))
        return Boxes(corners, scores[rows, labels].astype(np.float64), labels)

    @staticmethod
    def concatenate(parts: Iterable[Boxes]) -> Boxes:
        """Join at least one set of boxes, in order."""
        return Boxes(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, indices: NDArray[Any]) -> Boxes:
        """Return the boxes at `indices`, an integer array or a boolean mask."""
        return Boxes(self.corners[indices], self.scores[indices], self.labels[indices])

    def filter_and_suppress(self, height: int, width: int, oriented: bool) -> Boxes:
        """Return the boxes centered in a `height` x `width` image, after NMS, by descending score.

        Unless they are `oriented`, they are clipped to the image.
        """
        centers = self.corners.mean(axis=1)
        boxes = self.select(((centers > 0) & (centers < (width, height))).all(axis=1))
        if oriented:
            return boxes.select(geometry.apply_nms(*boxes, ORIENTED_NMS_IOU))
        boxes = boxes._replace(corners=boxes.corners.clip(0, (width, height)))
        return boxes.select(
            geometry.apply_nms(*boxes, HORIZONTAL_NMS_IOU, geometry.compute_axis_aligned_iou)
        )


def _find_fragment_pairs(
    boxes: Boxes, tile_indices: Indices, tile_extents: Floats
) -> tuple[Indices, Indices]:
    """Return the pairs of boxes that may be fragments of one object, by descending overlap.

    The overlap is the IoU of the two dilated boxes within the strip that their tiles share.
    """
    dilation = np.array([0, 0, 2 * MAX_EDGE_DISTANCE, 2 * MAX_EDGE_DISTANCE, 0])
    rectangles = geometry.corners_to_rectangles(boxes.corners)
    dilated = geometry.rectangles_to_corners(rectangles + dilation)
    first, second = geometry.find_overlapping_pairs(dilated, dilated)
    ratios = boxes.scores[first] / boxes.scores[second]
    is_candidate = np.minimum(ratios, 1 / ratios) >= MIN_SCORE_RATIO
    is_candidate &= tile_indices[first] < tile_indices[second]
    is_candidate &= boxes.labels[first] == boxes.labels[second]
    first, second = first[is_candidate], second[is_candidate]

    first_tile, second_tile = tile_extents[tile_indices[first]], tile_extents[tile_indices[second]]
    start = np.maximum(first_tile[:, :2], second_tile[:, :2]) - MAX_EDGE_DISTANCE
    stop = np.minimum(first_tile[:, 2:], second_tile[:, 2:]) + MAX_EDGE_DISTANCE
    strips = geometry.xyxy_to_corners(np.hstack([start, np.maximum(stop, start)]))
    intersections = geometry.compute_intersections(dilated[first], dilated[second])
    first_areas = geometry.compute_intersections(dilated[first], strips)
    second_areas = geometry.compute_intersections(dilated[second], strips)
    ious = intersections / np.maximum(first_areas + second_areas - intersections, 1)
    order = np.argsort(-ious, kind="stable")[: np.count_nonzero(ious >= MIN_FRAGMENT_IOU)]
    return first[order], second[order]


def merge_tile_boxes(tile_boxes: Sequence[tuple[Tile, Boxes]], oriented: bool) -> Boxes:
    """Merge the fragments of objects that cross tile borders, at most one from each tile.

    Args:
        tile_boxes: Each tile with its boxes, in the image's pixel coordinates.
        oriented: Whether a merged box is the minimum-area rectangle, or is axis-aligned.
    """
    boxes = Boxes.concatenate(part for _, part in tile_boxes)
    box_counts = [len(part.scores) for _, part in tile_boxes]
    tile_indices = np.repeat(np.arange(len(tile_boxes)), box_counts)
    spans = [(tile.columns.source, tile.rows.source) for tile, _ in tile_boxes]
    tile_extents = np.array([(x.start, y.start, x.stop, y.stop) for x, y in spans], np.float64)
    groups: dict[int, tuple[int, ...]] = {}
    for first, second in zip(*_find_fragment_pairs(boxes, tile_indices, tile_extents), strict=True):
        group = groups.get(first, (first,)) + groups.get(second, (second,))
        if len(set(tile_indices[list(group)])) == len(group):
            groups.update(dict.fromkeys(group, group))
    keep = np.ones(len(tile_indices), bool)
    for members in map(list, set(groups.values())):
        points = boxes.corners[members].reshape(1, -1, 2)
        if oriented:
            merged = geometry.rectangles_to_corners(geometry.corners_to_rectangles(points))
        else:
            merged = geometry.xyxy_to_corners(geometry.corners_to_xyxy(points))
        best_index = members[boxes.scores[members].argmax()]
        boxes.corners[best_index] = merged[0]
        keep[members] = False
        keep[best_index] = True
    return boxes.select(keep)

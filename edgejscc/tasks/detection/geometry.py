"""Box geometry, in pixels from the image's top left corner. A set of N boxes has three forms:

- corners: N x 4 x (x, y), in order around each box.
- xyxy: N x (left, top, right, bottom).
- rectangles: N x (center x, center y, long edge, short edge, angle). The angle is the long edge's
  direction in [-pi/2, pi/2) radians, clockwise on screen (`le90`).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
_UNIT_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
_IOU_BATCH_SIZE = 4096
_MAX_BRUTE_FORCE_PAIRS = 2**17


def rectangles_to_corners(rectangles: ArrayLike) -> Floats:
    """Convert N x 5 rectangles to N x 4 x 2 corners."""
    x, y, w, h, angle = np.asarray(rectangles, np.float64).reshape(-1, 5, 1).transpose(1, 0, 2)
    along, across = _UNIT_SQUARE[:, 0] * w, _UNIT_SQUARE[:, 1] * h
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + along * cos - across * sin, y + along * sin + across * cos], axis=2)


def corners_to_rectangles(corners: Floats) -> Floats:
    """Return the N x 5 minimum-area rectangles around N x K x 2 points, in any order."""
    first, second = np.triu_indices(corners.shape[1], 1)
    angles = np.angle((corners[:, second] - corners[:, first]) @ np.array([1, 1j]))
    rotated = (corners @ np.array([1, 1j]))[:, None] * np.exp(-1j * angles)[..., None]
    w, h = np.ptp(rotated.real, axis=2), np.ptp(rotated.imag, axis=2)
    centers = rotated.real.min(axis=2) + w / 2 + 1j * (rotated.imag.min(axis=2) + h / 2)
    best = np.arange(len(corners)), (w * h).argmin(axis=1)
    center, w, h = (centers * np.exp(1j * angles))[best], w[best], h[best]
    angle = (angles[best] + np.pi / 2 * (w < h) + np.pi / 2) % np.pi - np.pi / 2
    return np.column_stack([center.real, center.imag, np.maximum(w, h), np.minimum(w, h), angle])


def corners_to_xyxy(corners: Floats) -> Floats:
    """Return the N x 4 axis-aligned extents of N x K x 2 points."""
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def xyxy_to_corners(extents: ArrayLike) -> Floats:
    """Convert N x 4 axis-aligned extents to N x 4 x 2 corners."""
    edges = np.asarray(extents, np.float64).reshape(-1, 4)
    return edges[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def _compute_signed_areas(corners: Floats) -> Floats:
    first, second = corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]
    return (first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]) / 2


def compute_areas(corners: Floats) -> Floats:
    """Return the N areas in square pixels."""
    return np.abs(_compute_signed_areas(corners))


def _roll_rows(values: NDArray[Any]) -> NDArray[Any]:
    """Return `np.roll(values, -1, axis=1)`, about ten times faster."""
    return np.concatenate([values[:, 1:], values[:, :1]], axis=1)


def compute_intersections(first: Floats, second: Floats) -> Floats:
    """Return the intersection area of each convex box of `first` with the same row of `second`."""
    # Sutherland-Hodgman clipping, on points as complex numbers.
    points, window = ((boxes - second[:, :1]) @ np.array([1, 1j]) for boxes in (first, second))
    inward = np.sign(_compute_signed_areas(second))[:, None]
    normals = 1j * inward * np.exp(1j * np.angle(_roll_rows(window) - window))
    for start, normal in zip(window.T[..., None], normals.T[..., None], strict=True):
        depth = ((points - start) * normal.conj()).real
        next_depth = _roll_rows(depth)
        # Projecting outside points onto the edge adds no area, and keeps the rows equally long.
        projected = points - np.minimum(depth, 0) * normal
        crosses = depth * next_depth < 0
        fraction = depth / np.where(crosses, depth - next_depth, 1)
        crossing = np.where(crosses, points + fraction * (_roll_rows(points) - points), projected)
        points = np.stack([projected, crossing], axis=2).reshape(len(first), 2 * points.shape[1])
    return np.abs((points.conj() * _roll_rows(points)).imag.sum(axis=1) * inward[:, 0]) / 2


def find_overlapping_pairs(first: Floats, second: Floats) -> tuple[Indices, Indices]:
    """Return indices into the corners `first` and `second` of the pairs whose extents overlap.

    Large sets use a spatial index, so the cost is not quadratic in the number of boxes.
    """
    a, b = corners_to_xyxy(first), corners_to_xyxy(second)
    if len(a) * len(b) <= _MAX_BRUTE_FORCE_PAIRS:
        (left, top, right, bottom), others = a.T[..., None], b.T
        rows, columns = np.nonzero(
            (left < others[2]) & (others[0] < right) & (top < others[3]) & (others[1] < bottom)
        )
        return rows, columns
    extents = np.vstack([a, b])
    max_width, max_height = (extents[:, 2:] - extents[:, :2]).max(axis=0, initial=1)
    # Sort by x within horizontal bands. A box can overlap only those of three adjacent bands.
    pitch = 2 * (np.abs(extents).max(initial=0) + max_width)
    keys = b[:, 1] // max_height * pitch + b[:, 0]
    order, bands = np.argsort(keys), (a[:, 1:2] // max_height + np.arange(-1, 2)) * pitch
    starts = np.searchsorted(keys[order], bands + a[:, :1] - max_width).ravel()
    counts = np.searchsorted(keys[order], bands + a[:, 2:3]).ravel() - starts
    pairs = []
    for batch in np.array_split(np.arange(len(counts)), 1 + counts.sum() // 2**20):
        runs = np.repeat(batch, counts[batch])
        rows = runs // 3
        columns = order[starts[runs] + np.arange(len(runs)) - np.searchsorted(runs, runs)]
        overlap = (a[rows, :2] < b[columns, 2:]) & (b[columns, :2] < a[rows, 2:])
        pairs.append(np.stack([rows, columns])[:, overlap.all(axis=1)])
    rows, columns = np.concatenate(pairs, axis=1)
    return rows, columns


def compute_paired_iou(first: Floats, second: Floats) -> Floats:
    """Return the intersection over union of each row of the corners `first` and `second`."""
    starts = range(0, len(first) + 1, _IOU_BATCH_SIZE)
    batches = (slice(start, start + _IOU_BATCH_SIZE) for start in starts)
    intersections = [compute_intersections(first[batch], second[batch]) for batch in batches]
    return _divide_by_unions(np.concatenate(intersections), first, second)


def _divide_by_unions(intersections: Floats, first: Floats, second: Floats) -> Floats:
    unions = compute_areas(first) + compute_areas(second) - intersections
    return intersections / np.maximum(unions, 1e-12)


def compute_axis_aligned_iou(first: Floats, second: Floats) -> Floats:
    """Return `compute_paired_iou` faster, for corners that come from `xyxy_to_corners`."""
    sizes = np.minimum(first[:, 2], second[:, 2]) - np.maximum(first[:, 0], second[:, 0])
    return _divide_by_unions(np.maximum(sizes, 0).prod(axis=1), first, second)


def compute_iou_matrix(first: Floats, second: Floats) -> Floats:
    """Return the N x M intersection over union of the corners `first` and `second`."""
    result = np.zeros((len(first), len(second)))
    rows, columns = find_overlapping_pairs(first, second)
    result[rows, columns] = compute_paired_iou(first[rows], second[columns])
    return result


def apply_nms(
    corners: Floats,
    scores: Floats,
    labels: Indices,
    max_iou: float,
    compute_iou: Callable[[Floats, Floats], Floats] = compute_paired_iou,
) -> Indices:
    """Apply greedy non-maximum suppression within each class.

    Args:
        corners: N x 4 x 2.
        scores: N scores.
        labels: N class indices.
        max_iou: A box is removed if its IoU with a higher-scoring kept box exceeds this.
        compute_iou: `compute_paired_iou`, or `compute_axis_aligned_iou`.

    Returns:
        The indices of the kept boxes, by descending score.
    """
    order = np.argsort(-scores, kind="stable")
    corners, labels = corners[order], labels[order]
    higher, lower = find_overlapping_pairs(corners, corners)
    is_candidate = (higher < lower) & (labels[higher] == labels[lower])
    higher, lower = higher[is_candidate], lower[is_candidate]
    keep = np.ones(len(order), bool)
    # Compute the IoU only for boxes that no higher-scoring box can still remove.
    while len(higher):
        is_final = np.bincount(lower, minlength=len(order))[higher] == 0
        suppressors, candidates = higher[is_final], lower[is_final]
        keep[candidates[compute_iou(corners[suppressors], corners[candidates]) > max_iou]] = False
        is_pending = ~is_final & keep[higher] & keep[lower]
        higher, lower = higher[is_pending], lower[is_pending]
    return order[keep]

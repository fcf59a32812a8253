import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.imaging.tiling import Tiling
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.boxes import Boxes, merge_tile_boxes

# A coarse grid gives many boxes that share an edge or a corner, or are identical.
GRID_BOX = st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(1, 4)] * 2, st.integers(-4, 4))


def make_random_boxes(count, seed):
    rng = np.random.default_rng(seed)
    return geometry.rectangles_to_corners(
        rng.uniform((0, 0, 1, 1, -4), (90, 90, 60, 25, 4), (count, 5))
    )


def compute_shapely_iou(first, second):
    a, b = shapely.polygons(first)[:, None], shapely.polygons(second)
    intersections = shapely.area(shapely.intersection(a, b, grid_size=1e-9))
    return intersections / (shapely.area(a) + shapely.area(b) - intersections)


def test_rotated_iou_matches_shapely_for_reversed_and_offset_boxes():
    first, second = make_random_boxes(40, 0), make_random_boxes(30, 1)
    expected = compute_shapely_iou(first, second)
    assert np.mean(expected > 0) > 0.15
    np.testing.assert_allclose(
        geometry.compute_iou_matrix(first, second[:, ::-1]), expected, atol=1e-7
    )
    np.testing.assert_allclose(
        geometry.compute_iou_matrix(first + 1e6, second + 1e6), expected, atol=1e-7
    )


@given(GRID_BOX, GRID_BOX)
def test_iou_of_touching_boxes_matches_shapely(a, b):
    first, second = (
        geometry.rectangles_to_corners([*box[:4], box[4] * np.pi / 4]) for box in (a, b)
    )
    assert geometry.compute_iou_matrix(first, second) == pytest.approx(
        compute_shapely_iou(first, second), abs=1e-6
    )


@pytest.mark.parametrize("count", [150, 400])
def test_find_overlapping_pairs_returns_each_pair_once(count):
    rng = np.random.default_rng(0)
    first, second = (
        make_random_boxes(count, s) + rng.uniform(-200, 200, (count, 1, 2)) for s in (3, 4)
    )
    a, b = geometry.corners_to_xyxy(first)[:, None], geometry.corners_to_xyxy(second)
    expected = np.argwhere(((a[..., :2] < b[:, 2:]) & (b[:, :2] < a[..., 2:])).all(axis=2))
    assert (
        sorted(np.transpose(geometry.find_overlapping_pairs(first, second)).tolist())
        == expected.tolist()
    )


def test_axis_aligned_iou_matches_shapely():
    first, second = (
        geometry.xyxy_to_corners(geometry.corners_to_xyxy(make_random_boxes(60, s))) for s in (0, 1)
    )
    expected = compute_shapely_iou(first, second).diagonal()
    np.testing.assert_allclose(
        geometry.compute_axis_aligned_iou(first, second), expected, atol=1e-7
    )
    assert (expected > 0).any() and (expected == 0).any()


def test_iou_handles_zero_area_and_empty_sets():
    line, box = geometry.xyxy_to_corners([[1, 2, 5, 2], [0, 0, 9, 9]])[:, None]
    assert (
        geometry.compute_iou_matrix(line, box)
        == geometry.compute_iou_matrix(box, line)
        == geometry.compute_iou_matrix(line, line)
        == 0
    )
    assert (
        geometry.compute_iou_matrix(box[:0], box).shape
        == geometry.compute_iou_matrix(box, box[:0]).T.shape
        == (0, 1)
    )


def test_corners_to_rectangles_has_minimum_area_and_le90_angle():
    points = np.random.default_rng(0).uniform(0, 50, (100, 4, 2))
    rectangles = geometry.corners_to_rectangles(points)
    _, _, w, h, angle = rectangles.T
    smallest = shapely.oriented_envelope(shapely.multipoints(points))
    np.testing.assert_allclose(w * h, shapely.area(smallest))
    envelope = shapely.buffer(shapely.polygons(geometry.rectangles_to_corners(rectangles)), 1e-6)
    assert shapely.covers(envelope, shapely.multipoints(points)).all()
    assert (w >= h).all() and (angle >= -np.pi / 2).all() and (angle < np.pi / 2).all()


def test_nms_matches_greedy_reference():
    rng, corners = np.random.default_rng(0), make_random_boxes(120, 2)
    scores, labels = rng.random(120), rng.integers(2, size=120)
    overlaps = geometry.compute_iou_matrix(corners, corners)
    kept = []
    for index in np.argsort(-scores):
        if all(overlaps[index, other] <= 0.1 or labels[index] != labels[other] for other in kept):
            kept.append(index)
    assert geometry.apply_nms(corners, scores, labels, 0.1).tolist() == kept and len(kept) < 90


def clip_objects_to_tiles(tiling, objects, oriented):
    for tile in tiling.tiles(200, 200):
        x, y = tile.columns.source, tile.rows.source
        window = shapely.box(x.start, y.start, x.stop, y.stop)
        fragments = [
            p for p in shapely.intersection(shapely.polygons(objects), window) if p.area > 9
        ]
        envelope = shapely.oriented_envelope if oriented else shapely.envelope
        corners = np.array([envelope(p).exterior.coords[:4] for p in fragments]).reshape(-1, 4, 2)
        yield tile, Boxes(corners, np.full(len(fragments), 0.9), np.zeros(len(fragments), int))


@pytest.mark.parametrize("oriented", [False, True])
@pytest.mark.parametrize("tiling", [Tiling(100, 100), Tiling(104, 104, 8), Tiling(128, 128)])
def test_merge_joins_fragments_but_not_adjacent_objects(tiling, oriented):
    adjacent, at_tile_corner = [(100, 20, 60, 10, 0), (98, 33, 60, 10, 0)], (100, 100, 50, 30, 0)
    objects = geometry.rectangles_to_corners(
        [*adjacent, at_tile_corner, (40, 104, 60, 12, 1), (170, 170, 20, 9, 0)]
    )
    merged = merge_tile_boxes(list(clip_objects_to_tiles(tiling, objects, oriented)), oriented)
    expected = objects if oriented else geometry.xyxy_to_corners(geometry.corners_to_xyxy(objects))
    assert len(merged.scores) == 5
    assert geometry.compute_iou_matrix(expected, merged.corners).max(axis=1).min() > 0.9

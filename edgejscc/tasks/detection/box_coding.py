"""Conversion between boxes and their regression offsets from anchors and proposals.

An anchor is (center x, center y, w, h) in pixels. A box appends the cosine and sine of the
direction of w, so that the graph requires no arctangent. They are 1 and 0 for a horizontal box.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

# The standard deviations of the published configurations.
MIDPOINT_SCALE, SHIFT_SCALE, SIZE_SCALE, ANGLE_SCALE = 0.5, 0.1, 0.2, 0.1
MAX_LOG_SCALE = math.log(1000 / 16)


def _rotate_vectors(vectors: Tensor, direction: Tensor) -> Tensor:
    x, y, cos, sin = vectors[..., 0], vectors[..., 1], direction[..., 0], direction[..., 1]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def _compute_norm(vectors: Tensor) -> Tensor:
    return ((vectors * vectors).sum(dim=-1, keepdim=True) + 1e-6).sqrt()


def _scale_sizes(sizes: Tensor, log_scale: Tensor) -> Tensor:
    return sizes * log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()


def boxes_to_corners(boxes: Tensor) -> Tensor:
    """Convert ... x 6 boxes to their ... x 4 x 2 corners."""
    square = boxes.new_tensor([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
    return boxes[..., None, :2] + _rotate_vectors(
        square * boxes[..., None, 2:4], boxes[..., None, 4:]
    )


def encode_proposals(anchors: Tensor, boxes: Tensor) -> Tensor:
    """Return the N x 6 midpoint offsets of `boxes` (N x 6) from `anchors` (N x 4).

    Four values encode the horizontal bounding box. Two encode the distances from its top and right
    midpoints to the oriented box's corners.
    """
    points = boxes_to_corners(boxes) - boxes[:, None, :2]
    extent = 2 * points.amax(dim=1)
    rows, (x, y) = torch.arange(len(boxes)), points.unbind(dim=2)
    # If an edge is axis-aligned, select its last corner in clockwise order.
    top, right = x[rows, (y - 1e-4 * x).argmin(dim=1)], y[rows, (x + 1e-4 * y).argmax(dim=1)]
    midpoints = torch.stack([top, right], dim=1) / extent / MIDPOINT_SCALE
    shift = (boxes[:, :2] - anchors[:, :2]) / anchors[:, 2:]
    return torch.cat([shift, (extent / anchors[:, 2:]).log(), midpoints], dim=1)


def decode_proposals(anchors: Tensor, offsets: Tensor) -> Tensor:
    """Invert `encode_proposals`. With four offsets instead of six, the boxes are horizontal."""
    center = anchors[..., :2] + offsets[..., :2] * anchors[..., 2:]
    extent = _scale_sizes(anchors[..., 2:], offsets[..., 2:4])
    if offsets.shape[-1] == 4:
        return torch.cat([center, extent, 0 * extent + extent.new_tensor([1, 0])], dim=-1)
    midpoint_offsets = (offsets[..., 4:] * MIDPOINT_SCALE).clamp(-0.5, 0.5) * extent
    top = torch.stack([midpoint_offsets[..., 0], -extent[..., 1] / 2], dim=-1)
    right = torch.stack([extent[..., 0] / 2, midpoint_offsets[..., 1]], dim=-1)
    # Extend the parallelogram's shorter diagonal to the longer one, which makes it a rectangle.
    radius = torch.maximum(_compute_norm(top), _compute_norm(right))
    top, right = top * (radius / _compute_norm(top)), right * (radius / _compute_norm(right))
    first, second = right - top, right + top
    is_longer = _compute_norm(first) > _compute_norm(second)
    long_edge, short_edge = (
        torch.where(is_longer, first, second),
        torch.where(is_longer, second, first),
    )
    sizes = torch.cat([_compute_norm(long_edge), _compute_norm(short_edge)], dim=-1).clamp_min(1)
    return torch.cat([center, sizes, long_edge / _compute_norm(long_edge)], dim=-1)


def encode_boxes(proposals: Tensor, boxes: Tensor) -> Tensor:
    """Return the N x 5 offsets of `boxes` from `proposals` (both N x 6), in the proposals' axes.

    A box's w and h are swapped if that reduces the rotation angle.
    """
    inverse_direction = proposals[:, 4:] * proposals.new_tensor([1, -1])
    cos, sin = _rotate_vectors(boxes[:, 4:], inverse_direction).unbind(dim=1)
    sizes = torch.where((sin.abs() > cos.abs())[:, None], boxes[:, [3, 2]], boxes[:, 2:4])
    angle = (torch.atan2(sin, cos) + math.pi / 4) % (math.pi / 2) - math.pi / 4
    shift = _rotate_vectors(boxes[:, :2] - proposals[:, :2], inverse_direction) / proposals[:, 2:4]
    log_scale = (sizes / proposals[:, 2:4]).log()
    return torch.cat(
        [shift / SHIFT_SCALE, log_scale / SIZE_SCALE, angle[:, None] / ANGLE_SCALE], dim=1
    )


def decode_boxes(proposals: Tensor, offsets: Tensor) -> Tensor:
    """Invert `encode_boxes`. With four offsets instead of five, the direction is unchanged."""
    sizes, direction = proposals[..., 2:4], proposals[..., 4:]
    center = proposals[..., :2] + _rotate_vectors(offsets[..., :2] * SHIFT_SCALE * sizes, direction)
    if offsets.shape[-1] == 5:
        angle = offsets[..., 4:] * ANGLE_SCALE
        direction = _rotate_vectors(torch.cat([angle.cos(), angle.sin()], dim=-1), direction)
    return torch.cat(
        [center, _scale_sizes(sizes, offsets[..., 2:4] * SIZE_SCALE), direction], dim=-1
    )

"""The losses of a detector's two stages, on a batch of crops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_convert, box_iou, sigmoid_focal_loss

from edgejscc.rate import ceil_divide
from edgejscc.tasks.detection import box_coding, geometry
from edgejscc.tasks.detection.dataset import GroundTruthBoxes
from edgejscc.tasks.detection.heads import Candidates
from edgejscc.tasks.detection.model import DetectionHead

ANCHOR_MATCHER = Matcher(0.5, 0.35, allow_low_quality_matches=True)
MATCHING_IOU = 0.5
# Each crop's proposals get one jittered copy of a ground-truth box per this many proposals.
PROPOSALS_PER_COPY = 4
JITTER_DEVIATION = 1.2
_IGNORED = -1


class DetectionTargets(NamedTuple):
    """The N objects of a batch.

    Attributes:
        boxes: N x 6, as defined in `box_coding`.
        labels: The class index plus 1, or `_IGNORED`.
        crops: The index of each object's crop in the batch.
    """

    boxes: Tensor
    labels: Tensor
    crops: Tensor

    @staticmethod
    def from_batch(
        batch: Sequence[GroundTruthBoxes], oriented: bool, device: torch.device
    ) -> DetectionTargets:
        """Concatenate the objects of each crop in `batch`, as tensors on `device`."""
        corners, labels, ignored, _ = map(np.concatenate, zip(*batch, strict=True))
        if oriented:
            rectangles, angle = np.split(geometry.corners_to_rectangles(corners), [4], axis=1)
        else:
            rectangles = np.hstack([corners.mean(axis=1), np.ptp(corners, axis=1)])
            angle = np.zeros((len(corners), 1))
        return DetectionTargets(
            torch.tensor(np.hstack([rectangles, np.cos(angle), np.sin(angle)])).float().to(device),
            torch.tensor(np.where(ignored, _IGNORED, labels + 1), device=device),
            torch.tensor(np.repeat(range(len(batch)), [len(o.labels) for o in batch])).to(device),
        )


def _compute_proposal_loss(candidates: Candidates, targets: DetectionTargets) -> Tensor:
    """Use a focal loss over all anchors, which converges faster than one over a sample."""
    logits = candidates.logits.flatten(1).float()
    anchors, points = (
        box_convert(candidates.anchors, "cxcywh", "xyxy"),
        box_coding.boxes_to_corners(targets.boxes),
    )
    extents = torch.cat([points.amin(dim=1), points.amax(dim=1)], dim=1)
    matches = torch.zeros_like(logits, dtype=torch.long)
    labels = torch.zeros_like(matches)
    for crop in targets.crops.unique().tolist():
        indices = (targets.crops == crop).nonzero()[:, 0]
        overlaps = box_iou(extents[indices], anchors)
        # An object that overlaps no anchor would match all of them, with a best IoU of 0.
        has_overlap = overlaps.amax(dim=1) > 0
        indices, overlaps = indices[has_overlap], overlaps[has_overlap]
        if len(indices):
            nearby = (overlaps.amax(dim=0) > 0).nonzero()[:, 0]
            assigned = ANCHOR_MATCHER(overlaps[:, nearby])
            matches[crop, nearby] = indices[assigned.clamp_min(0)]
            unmatched = torch.where(assigned == Matcher.BETWEEN_THRESHOLDS, _IGNORED, 0)
            labels[crop, nearby] = targets.labels[matches[crop, nearby]].where(
                assigned >= 0, unmatched
            )
    crops, positions = (labels > 0).nonzero().unbind(dim=1)
    objectness = sigmoid_focal_loss(logits, (labels > 0).float()) * (labels != _IGNORED)
    offsets = candidates.offsets[crops, positions].float()
    expected = box_coding.encode_proposals(
        candidates.anchors[positions], targets.boxes[matches[crops, positions]]
    )
    error = F.l1_loss(offsets, expected[:, : offsets.shape[1]], reduction="sum")
    return (2 * objectness.sum() + error) / max(len(crops), len(logits))


def _append_jittered_targets(
    proposals: Tensor, targets: DetectionTargets, offset_count: int
) -> Tensor:
    copies = proposals[:, : ceil_divide(proposals.shape[1], PROPOSALS_PER_COPY)].clone()
    for crop in targets.crops.unique().tolist():
        boxes = targets.boxes[targets.crops == crop]
        copies[crop] = boxes[torch.randint(len(boxes), copies.shape[1:2])]
    noise = JITTER_DEVIATION * torch.randn(*copies.shape[:2], offset_count, device=copies.device)
    return torch.cat([proposals, box_coding.decode_boxes(copies, noise)], dim=1)


def _match_proposals(proposals: Tensor, targets: DetectionTargets) -> tuple[Tensor, Tensor]:
    """Return each proposal's label, and the index of the object with the highest IoU."""
    crops = torch.arange(len(proposals)).repeat_interleave(proposals.shape[1]).numpy()
    predicted, expected = (
        box_coding.boxes_to_corners(boxes).double().cpu().numpy()
        for boxes in (proposals.flatten(0, 1), targets.boxes)
    )
    rows, columns = geometry.find_overlapping_pairs(predicted, expected)
    is_same_crop = crops[rows] == targets.crops.cpu().numpy()[columns]
    rows, columns = rows[is_same_crop], columns[is_same_crop]
    # The last column represents the background.
    overlaps = np.zeros((len(predicted), len(expected) + 1))
    overlaps[:, -1] = MATCHING_IOU
    overlaps[rows, columns] = geometry.compute_paired_iou(predicted[rows], expected[columns])
    matches = torch.tensor(overlaps.argmax(axis=1), device=proposals.device)
    return F.pad(targets.labels, (0, 1))[matches], matches


def compute_detection_loss(
    head: DetectionHead, restored: Tensor, targets: DetectionTargets
) -> Tensor:
    """Return the sum of both stages' losses for the B x C x H x W features `restored`."""
    maps = head.pyramid(restored)
    candidates = head.proposer(maps)
    with torch.no_grad():
        proposals, _ = candidates.select_top(head.count_proposals(restored))
        proposals = _append_jittered_targets(proposals, targets, head.refiner.offsets.out_features)
        labels, matches = _match_proposals(proposals, targets)
    logits, offsets = (x.flatten(0, 1) for x in head.refiner(maps, proposals))
    is_object = labels > 0
    expected = box_coding.encode_boxes(
        proposals.flatten(0, 1)[is_object], targets.boxes[matches[is_object]]
    )
    box_loss = F.smooth_l1_loss(
        offsets[is_object], expected[:, : offsets.shape[1]], reduction="sum"
    )
    class_loss = F.cross_entropy(logits, labels, ignore_index=_IGNORED, reduction="sum")
    return _compute_proposal_loss(candidates, targets) + (2 * class_loss + box_loss) / len(labels)

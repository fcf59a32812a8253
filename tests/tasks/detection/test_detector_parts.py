import copy

import numpy as np
import pytest
import timm
import torch
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from edgejscc import InputError, models
from edgejscc.tasks.detection import box_coding, geometry
from edgejscc.tasks.detection.dataset import GroundTruthBoxes
from edgejscc.tasks.detection.folding import fold_detector
from edgejscc.tasks.detection.heads import FeaturePyramid, roi_align
from edgejscc.tasks.detection.loss import DetectionTargets, compute_detection_loss
from edgejscc.tasks.detection.training import VIEWS, transform_boxes, transform_image


def make_boxes(seed, max_angle=4.0, count=50):
    rng = np.random.default_rng(seed)
    *rectangles, angle = rng.uniform(
        (45, 45, 8, 8, -max_angle), (75, 75, 40, 40, max_angle), (count, 5)
    ).T
    return torch.tensor(np.column_stack([*rectangles, np.cos(angle), np.sin(angle)])).float()


def compute_ious(first, second):
    return geometry.compute_paired_iou(
        *(box_coding.boxes_to_corners(boxes).double().numpy() for boxes in (first, second))
    )


def boxes_to_xyxy(horizontal):
    return ops.box_convert(horizontal[:, :4], "cxcywh", "xyxy")


@pytest.mark.parametrize("max_angle", [0, 4])
def test_box_coding_round_trip_preserves_boxes(max_angle):
    targets, other = make_boxes(0, max_angle), make_boxes(1, max_angle)
    proposed = box_coding.decode_proposals(
        other[:, :4], box_coding.encode_proposals(other[:, :4], targets)
    )
    offsets = box_coding.encode_boxes(other, targets)
    assert (
        compute_ious(proposed, targets).min() > 0.999 and (proposed[:, 2] >= proposed[:, 3]).all()
    )
    assert compute_ious(box_coding.decode_boxes(other, offsets), targets).min() > 0.999
    assert offsets[:, 4].abs().max() <= np.pi / 4 / box_coding.ANGLE_SCALE


def test_horizontal_offsets_match_torchvision():
    targets, other = make_boxes(0, 0), make_boxes(1, 0)
    for weights, predicted in [
        ((1, 1, 1, 1), box_coding.encode_proposals(other[:, :4], targets)),
        ((10, 10, 5, 5), box_coding.encode_boxes(other, targets)),
    ]:
        expected = BoxCoder(weights).encode_single(boxes_to_xyxy(targets), boxes_to_xyxy(other))
        torch.testing.assert_close(predicted[:, :4], expected, atol=1e-4, rtol=1e-4)


def test_roi_align_matches_torchvision_and_follows_rotation():
    features, horizontal, rotated = torch.randn(1, 3, 15, 17), make_boxes(0, 0), make_boxes(1)
    expected = ops.roi_align(features, [boxes_to_xyxy(horizontal)], 5, 1 / 8, 1, aligned=True)
    predicted = roi_align(features, horizontal[None], 8, 5)[0].permute(2, 0, 1)
    torch.testing.assert_close(predicted, expected.flatten(2), atol=1e-4, rtol=0)
    # On a map of its own coordinates, 2 x 2 bins read the corners of a box of half the size.
    ramps = torch.stack(torch.meshgrid(torch.arange(17), torch.arange(15), indexing="xy")) * 8 + 4
    sampled = roi_align(ramps[None], rotated[None], 8, 2)[0].permute(2, 1, 0)[:, [0, 1, 3, 2]]
    torch.testing.assert_close(
        sampled, (box_coding.boxes_to_corners(rotated) + rotated[:, None, :2]) / 2
    )


@torch.no_grad()
def test_pyramid_matches_torchvision_fpn_on_zero_filled_levels():
    expected = ops.FeaturePyramidNetwork([2, 3, 5], 4, LastLevelMaxPool())
    for parameter in expected.parameters():
        parameter.normal_()
    predicted = FeaturePyramid(5, 4, 16, (4, 8, 16, 32), context=0)
    *zero_filled, predicted.lateral = (block[0] for block in expected.inner_blocks)
    predicted.outputs = expected.layer_blocks[::-1]
    for bias, lateral in zip(predicted.biases, zero_filled[::-1], strict=True):
        bias.copy_(lateral.bias[:, None, None])
    features = torch.randn(1, 5, 3, 5)
    levels = {"4": torch.zeros(1, 2, 12, 20), "8": torch.zeros(1, 3, 6, 10), "16": features}
    torch.testing.assert_close(predicted(features), list(expected(levels).values()))


def test_box_transform_matches_image_transform():
    pixels, flags = torch.zeros(20, 30, 1), np.zeros(1, bool)
    pixels[2:5, 7:16] = 1
    objects = GroundTruthBoxes(
        geometry.xyxy_to_corners([7, 2, 16, 5]), np.zeros(1, int), flags, flags
    )
    extents = set()
    for view in range(len(VIEWS)):
        rows, columns, _ = transform_image(pixels, view).nonzero().T.numpy()
        extent = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert (
            tuple(geometry.corners_to_xyxy(transform_boxes(objects, 20, 30, view).corners)[0])
            == extent
        )
        extents.add(extent)
    assert len(extents) == 8


def test_loss_has_gradient_without_objects(small):
    head = models.build("cam", **small, classes=("a",), restorer=False).decoder.head
    no_objects = GroundTruthBoxes(np.zeros((0, 4, 2)), np.zeros(0, int), *np.zeros((2, 0), bool))
    loss = compute_detection_loss(
        head, torch.randn(2, 13, 8, 8), DetectionTargets.from_batch([no_objects] * 2, True, "cpu")
    )
    loss.backward()
    assert 0 < loss < 10 and head.pyramid.lateral.weight.grad.abs().max() > 0


@pytest.mark.parametrize("change", [{"levels": (4, 16)}, {"crop": 60}, {"compressor": "other"}])
def test_build_rejects_invalid_settings(small, change):
    with pytest.raises(InputError, match=f"Cannot build .*: .*{next(iter(change))}"):
        models.build("cam", **small | change, classes=("a",))


def test_pyramid_levels_default_to_feature_stride(small):
    assert models.build("cam", **small, classes=("a",), feature_stride=16).config.levels == (16,)


def test_build_rejects_fixed_size_backbone(small, tmp_path):
    torch.save(timm.create_model("vit_tiny_patch16_224").state_dict(), tmp_path / "vit.pth")
    fixed = {"backbone": "vit_tiny_patch16_224", "backbone_weights": str(tmp_path / "vit.pth")}
    with pytest.raises(InputError, match=r"224 cannot take .* any size"):
        models.build("cam", **small | fixed, classes=("a",), feature_stride=16)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"task": "hbb", "context": 0, "levels": (4, 8, 16)},
        {"width": 8},
        {"groups": 13, "restorer": False},
    ],
)
@torch.no_grad()
def test_folding_preserves_outputs(small, change):
    torch.manual_seed(0)
    original = models.build("cam", **small | change, classes=("a", "b")).decoder.eval()
    for parameter in original.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    fold_detector(folded := copy.deepcopy(original))
    inputs = torch.randn(1, 13, 9, 14) + 0.5, torch.zeros(1), torch.tensor([1 / 40])
    torch.testing.assert_close(folded(*inputs), original(*inputs), atol=1e-3, rtol=1e-4)
    assert (
        isinstance(folded.head.pyramid.lateral, torch.nn.Identity) == original.head.config.restorer
    )

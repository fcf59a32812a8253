"""The two stages of an R-CNN. All tensor shapes depend only on the image's size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.tasks.detection import box_coding


def make_conv_block(width: int, stride: int = 1) -> nn.Sequential:
    """Return a 3x3 convolution of `width` channels with BatchNorm and ReLU."""
    conv = nn.Conv2d(width, width, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


def compress_magnitude(x: Tensor, power: Tensor) -> Tensor:
    """Compress the dynamic range of `x`, given its mean `power` at each position.

    Under the power constraint, an object's amplitude depends on how many others the image has.
    """
    return x * (2 * (1 + power).rsqrt())


class ContextBlock(nn.Module):
    """Widens the receptive field, replacing the deeper stages of a truncated backbone."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(make_conv_block(width, 1 if i else 2) for i in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = compress_magnitude(x, (x * x).mean(dim=1, keepdim=True))
        return x + F.interpolate(self.blocks(x), x.shape[2:])


class FeaturePyramid(nn.Module):
    """Maps the features at `stride` to one map per stride in `levels`, finest first.

    Finer levels are not transmitted, so their lateral convolutions reduce to a bias. Each coarser
    level subsamples the previous one by 2.
    """

    def __init__(
        self, channels: int, width: int, stride: int, levels: Sequence[int], context: int
    ) -> None:
        super().__init__()
        finer_count = sum(level < stride for level in levels)
        self.coarser_count = len(levels) - finer_count - 1
        self.lateral = nn.Conv2d(channels, width, 1)
        self.context = ContextBlock(width, context) if context else nn.Identity()
        self.biases = nn.ParameterList(torch.zeros(width, 1, 1) for _ in range(finer_count))
        self.outputs = nn.ModuleList(
            nn.Conv2d(width, width, 3, 1, 1) for _ in range(finer_count + 1)
        )

    def forward(self, restored: Tensor) -> list[Tensor]:
        """Map B x channels x H x W features to one map of `width` channels per level."""
        merged = [self.context(self.lateral(restored))]
        for bias in self.biases:
            merged.append(F.interpolate(merged[-1] + bias, scale_factor=2.0))
        maps = [output(x) for output, x in zip(self.outputs, merged, strict=True)][::-1]
        for _ in range(self.coarser_count):
            maps.append(F.max_pool2d(maps[-1], 1, 2))
        return maps


ASPECT_RATIOS = (0.5, 1.0, 2.0)
# A box is pooled from the coarsest level at which its size is at least this many positions.
MIN_POOLED_POSITIONS = 14


class Candidates(NamedTuple):
    """The outputs of the proposal network, for P positions over all levels with A anchors each.

    Attributes:
        logits: B x P x A.
        offsets: B x PA x 4, or B x PA x 6 for oriented boxes.
        anchors: PA x 4.
    """

    logits: Tensor
    offsets: Tensor
    anchors: Tensor

    def select_top(self, count: int) -> tuple[Tensor, Tensor]:
        """Return B x `count` x 6 proposals and their objectness, with at most one per position."""
        logits, anchor = self.logits.max(dim=2)
        logits, position = logits.topk(count, dim=1)
        indices = (position * self.logits.shape[2] + anchor.gather(1, position))[..., None]
        offsets = self.offsets.gather(1, indices.expand(-1, -1, self.offsets.shape[2]))
        anchors = F.embedding(indices[..., 0], self.anchors)
        return box_coding.decode_proposals(anchors, offsets.float()), logits.float().sigmoid()


def flatten_positions(maps: Iterable[Tensor]) -> Tensor:
    """Concatenate B x C x H x W maps into B x P x C, where P counts all positions."""
    return torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], dim=1)


class RegionProposalNetwork(nn.Module):
    """The first stage. `sizes` are the anchors' sizes, in positions of their level."""

    shapes: Tensor

    def __init__(
        self, width: int, levels: Sequence[int], sizes: Sequence[float], oriented: bool
    ) -> None:
        super().__init__()
        self.levels, self.offset_count = levels, 6 if oriented else 4
        shapes = [(0, 0, size / a**0.5, size * a**0.5) for size in sizes for a in ASPECT_RATIOS]
        self.register_buffer("shapes", torch.tensor(shapes), persistent=False)
        self.hidden = make_conv_block(width)
        self.logits = nn.Conv2d(width, len(shapes), 1)
        self.offsets = nn.Conv2d(width, len(shapes) * self.offset_count, 1)
        for layer, bias in (self.logits, -math.log(99)), (self.offsets, 0):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.get_parameter("bias"), bias)

    def _make_level_anchors(self, rows: int, columns: int, stride: int) -> Tensor:
        axes = torch.eye(4, device=self.shapes.device)
        x, y = (torch.arange(n, device=axes.device).float() + 0.5 for n in (columns, rows))
        centers = x[:, None, None] * axes[0] + y[:, None, None, None] * axes[1]
        return (stride * (centers + self.shapes)).reshape(-1, 4)

    def make_anchors(self, maps: Sequence[Tensor]) -> Tensor:
        """Return the PA x 4 anchors of the pyramid's `maps`, in pixels."""
        sizes = zip(maps, self.levels, strict=True)
        return torch.cat(
            [self._make_level_anchors(x.shape[2], x.shape[3], level) for x, level in sizes]
        )

    def forward(self, maps: Sequence[Tensor]) -> Candidates:
        """Return the logits and offsets of all anchors of the pyramid's `maps`."""
        hidden = [self.hidden(x) for x in maps]
        logits, offsets = (
            flatten_positions(map(layer, hidden)) for layer in (self.logits, self.offsets)
        )
        offsets = offsets.reshape(len(offsets), -1, self.offset_count)
        return Candidates(logits, offsets, self.make_anchors(maps))


def roi_align(features: Tensor, boxes: Tensor, stride: int, size: int) -> Tensor:
    """Rotated RoIAlign with one sample in each bin: B x N x 6 boxes to B x C x size^2 x N."""
    steps = (torch.arange(size, device=boxes.device) + 0.5) / size - 0.5
    along, across = steps.repeat(size)[:, None], steps.repeat_interleave(size)[:, None]
    x, y, w, h, cos, sin = (boxes[:, None, :, index] for index in range(6))
    x, y = x + w * cos * along - h * sin * across, y + w * sin * along + h * cos * across
    grid = torch.stack([x / features.shape[3], y / features.shape[2]], dim=3) * (2 / stride) - 1
    return F.grid_sample(features.float(), grid, align_corners=False)


class BoxHead(nn.Module):
    """Two dense layers on each proposal's features. Class 0 is the background."""

    def __init__(
        self,
        width: int,
        levels: Sequence[int],
        size: int,
        hidden: int,
        classes: int,
        offset_count: int,
    ) -> None:
        super().__init__()
        self.levels, self.size = levels, size
        self.pooled = nn.Linear(width * size**2, hidden)
        # Pooling discards a proposal's size and direction, which a coarse map cannot recover.
        self.geometry = nn.Linear(6, hidden, bias=False)
        self.hidden = nn.Sequential(
            nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.logits, self.offsets = nn.Linear(hidden, classes + 1), nn.Linear(hidden, offset_count)
        nn.init.normal_(self.offsets.weight, std=0.001)

    def _pool_features(self, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
        size = (boxes[..., 2] * boxes[..., 3]).sqrt()[:, None, None]
        result = None
        for features, stride in zip(maps, self.levels, strict=False):
            # A margin of one position includes the boundary of a thin object.
            padded_boxes = boxes + boxes.new_tensor([0, 0, 2 * stride, 2 * stride, 0, 0])
            pooled = roi_align(features, padded_boxes, stride, self.size)
            is_large = size >= MIN_POOLED_POSITIONS * stride
            result = pooled if result is None else torch.where(is_large, pooled, result)
        assert result is not None
        return result.flatten(1, 2).transpose(1, 2)

    def forward(self, maps: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (B x N x classes + 1) and offsets for `boxes` (B x N x 6)."""
        direction = boxes[..., 4:]
        shape = [(boxes[..., 2:4] / 32).log(), direction, direction * direction[..., :1]]
        x = self.pooled(self._pool_features(maps, boxes)) + self.geometry(torch.cat(shape, dim=2))
        x = self.hidden(x)
        return self.logits(x).float(), self.offsets(x).float()

"""InternImage (Wang et al., 2023), with DCNv3 in standard operators.

Modules are named and numbered as in the published checkpoints. Internal feature maps are
B x H x W x C.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP_CHANNELS, TAPS, MLP_RATIO = 16, 9, 4
STRIDES = (4, 8, 16, 32)


class InternImageSize(NamedTuple):
    """The hyperparameters of one variant. With `post_norm`, residual branches are also scaled."""

    channels: int
    depths: tuple[int, ...]
    offset_scale: float
    post_norm: bool


SIZES = {
    "internimage_t": InternImageSize(64, (4, 4, 18, 4), 1, post_norm=False),
    "internimage_s": InternImageSize(80, (4, 4, 21, 4), 1, post_norm=True),
    "internimage_b": InternImageSize(112, (4, 4, 21, 4), 1, post_norm=True),
    "internimage_l": InternImageSize(160, (5, 5, 22, 5), 2, post_norm=True),
    "internimage_xl": InternImageSize(192, (5, 5, 24, 5), 2, post_norm=True),
}


class _Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


def _make_norm(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(channels, eps=1e-6))


def _make_norm_after_conv(channels: int) -> nn.Sequential:
    return nn.Sequential(_Permute(0, 2, 3, 1), *_make_norm(channels))


def _make_sequential(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def compute_deformable_sum(
    values: Tensor, offsets: Tensor, weights: Tensor, offset_scale: float
) -> Tensor:
    """Return each group's weighted sum of nine bilinear samples, with zero padding.

    Args:
        values: B x H x W x C, as is the result.
        offsets: B x H x W x (group, tap, (x, y)), in pixels. Among the taps, x is the slow index.
        weights: B x H x W x (group, tap).
        offset_scale: A sample lies at pixel + (tap + offset) * `offset_scale`.
    """
    batch, height, width, channels = values.shape
    groups, device = weights.shape[3] // TAPS, values.device
    taps = torch.tensor([(x, y) for x in (-1.0, 0, 1) for y in (-1.0, 0, 1)], device=device)

    def split_groups(x: Tensor) -> Tensor:
        x = x.float().reshape(batch, height * width, groups, -1)
        return x.transpose(1, 2).reshape(batch * groups, height * width, TAPS, -1)

    displacements = (split_groups(offsets) + taps) * offset_scale
    columns, rows = torch.arange(width, device=device), torch.arange(height, device=device)
    grid = [
        (pixels.expand(height, width).reshape(-1, 1) + displacements[..., axis] + 0.5) * 2 / length
        - 1
        for axis, (pixels, length) in enumerate([(columns, width), (rows[:, None], height)])
    ]
    planes = values.float().permute(0, 3, 1, 2).reshape(batch * groups, -1, height, width)
    samples = F.grid_sample(planes, torch.stack(grid, dim=3), align_corners=False)
    summed = (samples * split_groups(weights).permute(0, 3, 1, 2)).sum(dim=3)
    return summed.reshape(batch, channels, height, width).permute(0, 2, 3, 1)


class DCNv3(nn.Module):
    """A 3x3 deformable convolution, with softmax weights for each group of 16 channels."""

    def __init__(self, channels: int, offset_scale: float) -> None:
        super().__init__()
        self.offset_scale = offset_scale
        taps = channels // GROUP_CHANNELS * TAPS
        self.dw_conv = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            _make_norm_after_conv(channels),
            nn.GELU(),
        )
        self.offset, self.mask = nn.Linear(channels, 2 * taps), nn.Linear(channels, taps)
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Map B x H x W x C to the same shape."""
        context = self.dw_conv(x.permute(0, 3, 1, 2))
        weights = self.mask(context).unflatten(3, (-1, TAPS)).softmax(dim=4).flatten(3)
        return self.output_proj(
            compute_deformable_sum(
                self.input_proj(x), self.offset(context), weights, self.offset_scale
            )
        )


class _Block(nn.Module):
    def __init__(self, channels: int, size: InternImageSize) -> None:
        super().__init__()
        self.post_norm, hidden = size.post_norm, MLP_RATIO * channels
        self.norm1, self.norm2 = _make_norm(channels), _make_norm(channels)
        self.dcn = DCNv3(channels, size.offset_scale)
        self.mlp = _make_sequential(
            fc1=nn.Linear(channels, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, channels)
        )
        if size.post_norm:
            self.gamma1 = nn.Parameter(torch.full((channels,), 1e-5))
            self.gamma2 = nn.Parameter(torch.full((channels,), 1e-5))

    def forward(self, x: Tensor) -> Tensor:
        if self.post_norm:
            x = x + self.gamma1 * self.norm1(self.dcn(x))
            return x + self.gamma2 * self.norm2(self.mlp(x))
        x = x + self.dcn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class _Level(nn.Module):
    def __init__(self, size: InternImageSize, index: int) -> None:
        super().__init__()
        channels = size.channels << index
        self.blocks = nn.Sequential(*(_Block(channels, size) for _ in range(size.depths[index])))
        self.norm = nn.Identity() if size.post_norm else _make_norm(channels)
        self.downsample: nn.Module = nn.Identity()
        if index < len(size.depths) - 1:
            self.downsample = _make_sequential(
                planar=_Permute(0, 3, 1, 2),
                conv=nn.Conv2d(channels, 2 * channels, 3, 2, 1, bias=False),
                norm=_make_norm_after_conv(2 * channels),
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(self.norm(self.blocks(x)))


class InternImage(nn.Module):
    """The InternImage backbone, without a classification head."""

    def __init__(self, size: InternImageSize, bands: int = 3) -> None:
        super().__init__()
        stem_channels = size.channels // 2
        self.patch_embed = _make_sequential(
            conv1=nn.Conv2d(bands, stem_channels, 3, 2, 1),
            norm1=_make_norm_after_conv(stem_channels),
            planar=_Permute(0, 3, 1, 2),
            act=nn.GELU(),
            conv2=nn.Conv2d(stem_channels, size.channels, 3, 2, 1),
            norm2=_make_norm_after_conv(size.channels),
        )
        self.levels = nn.Sequential(*(_Level(size, index) for index in range(len(size.depths))))

    def truncate_levels(self, count: int) -> None:
        """Keep the first `count` levels, and remove the last one's downsampling."""
        del self.levels[count:]
        self.levels[-1].downsample = nn.Identity()

    def forward(self, image: Tensor) -> Tensor:
        """Map B x bands x H x W to the last level's feature map, B x C x H/stride x W/stride."""
        return self.levels(self.patch_embed(image)).permute(0, 3, 1, 2)

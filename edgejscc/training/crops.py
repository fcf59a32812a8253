"""Random augmented crops, sampled on the training device from one flat pixel buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

# Downscaled copies add high-frequency content and remove the block artifacts of JPEG sources.
SCALES = (0.75, 0.5)
MIN_DOWNSCALED_SIZE = 192
# Saturated uniform crops are rare in photographs, but common in signs and false-color scenes.
TINTED_FRACTION = 0.06
# The fractions of the crops that `diversify_crops` changes in each way.
MOSAIC_FRACTION, NOISY_FRACTION, GRAY_FRACTION = 0.15, 0.3, 0.06
INVERTED_BAND_FRACTION, REVERSED_BANDS_FRACTION = 0.015, 0.04
MAX_NOISE_DEVIATION = 2 / 255


def _build_pyramid(
    image: NDArray[np.floating], device: torch.device, scales: Sequence[float]
) -> list[Tensor]:
    levels = [torch.from_numpy(image).to(device).float().permute(2, 0, 1)[None]]
    for scale in scales:
        if min(image.shape[:2]) * scale >= MIN_DOWNSCALED_SIZE:
            downscaled = F.interpolate(
                levels[0], scale_factor=scale, mode="bicubic", antialias=True
            )
            levels.append(downscaled.clamp(0, 1))
    return [level[0].permute(1, 2, 0).half() for level in levels]


class CropPool:
    """Holds images (H x W x C in 0..1) and their copies at each of `scales`, as float16."""

    def __init__(
        self,
        images: Iterable[NDArray[np.floating]],
        device: torch.device,
        scales: Sequence[float] = SCALES,
    ) -> None:
        levels = [level for image in images for level in _build_pyramid(image, device, scales)]
        self.pixels = torch.cat([level.flatten(0, 1) for level in levels])
        self.heights = torch.tensor([level.shape[0] for level in levels], device=device)
        self.widths = torch.tensor([level.shape[1] for level in levels], device=device)
        self.areas = self.heights * self.widths
        self.starts = self.areas.cumsum(0) - self.areas
        self.min_dimensions = torch.minimum(self.heights, self.widths)
        self.max_crop_size = int(self.min_dimensions.max())

    def sample(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        """Return `count` x C x `size` x `size` float32 crops in 0..1, in random orientations.

        Each is the more detailed of two candidates, because detail causes most of an image's error.
        """
        first, second = self._sample_crops(2 * count, size, generator).chunk(2)
        is_first_more_detailed = _compute_gradient_energy(first) > _compute_gradient_energy(second)
        crops = _jitter_colors(torch.where(is_first_more_detailed, first, second), generator)
        return _randomize_mean_colors(crops, generator).permute(0, 3, 1, 2)

    def _sample_crops(self, count: int, size: int, generator: torch.Generator) -> Tensor:
        device = self.pixels.device
        draws = torch.rand(6, count, generator=generator, device=device, dtype=torch.float64)
        # Weight by the square root of the area, so that small images are not underrepresented.
        weights = (self.areas.double().sqrt() * (self.min_dimensions >= size)).cumsum(0)
        image_indices = torch.searchsorted(weights, draws[0] * weights[-1], right=True)
        offsets = torch.arange(size, device=device)

        def sample_coordinates(length: Tensor, position: Tensor, flip: Tensor) -> Tensor:
            first = (position * (length - size + 1)).long()
            return first[:, None] + torch.where(flip[:, None] < 0.5, offsets, size - 1 - offsets)

        rows = (
            sample_coordinates(self.heights[image_indices], draws[1], draws[2])
            * self.widths[image_indices, None]
        )
        columns = (
            sample_coordinates(self.widths[image_indices], draws[3], draws[4])
            + self.starts[image_indices, None]
        )
        index = rows[:, :, None] + columns[:, None, :]
        index = torch.where(draws[5, :, None, None] < 0.5, index, index.mT)
        return F.embedding(index, self.pixels).float()  # A faster pixels[index].


def diversify_crops(crops: Tensor, generator: torch.Generator) -> Tensor:
    """Apply mosaics, false color, sensor noise and grayscale to some of `crops` (B x C x S x S).

    In a mosaic, each quadrant comes from another crop of the batch. Its cells then differ as much
    as those of a whole scene do, which a variable-rate codec must learn from small crops.
    """
    (count, bands, size, _), device = crops.shape, crops.device
    draws = torch.rand(6, count, 1, 1, 1, generator=generator, device=device)
    mosaic_draw, color_draw, band_draw, noise_draw, deviation_draw, gray_draw = draws
    in_second_half = torch.arange(size, device=device) >= size // 2
    for shift, region in (1, in_second_half), (2, in_second_half[:, None]):
        crops = torch.where((mosaic_draw < MOSAIC_FRACTION) & region, crops.roll(shift, 0), crops)
    is_band = torch.arange(bands, device=device)[:, None, None] == (band_draw * bands).long()
    crops = torch.where((color_draw < INVERTED_BAND_FRACTION) & is_band, 1 - crops, crops)
    crops = torch.where(color_draw > 1 - REVERSED_BANDS_FRACTION, crops.flip(1), crops)
    noise = torch.randn(crops.shape, generator=generator, device=device)
    deviation = (noise_draw < NOISY_FRACTION) * deviation_draw * MAX_NOISE_DEVIATION
    crops = crops + deviation * (0.4 * noise + 0.8 * noise[:, :1])
    return torch.where(gray_draw < GRAY_FRACTION, crops.mean(1, keepdim=True), crops).clamp(0, 1)


def _compute_gradient_energy(crops: Tensor) -> Tensor:
    return (crops[:, 1:, 1:] - crops[:, :-1, :-1]).square().mean(dim=(1, 2, 3), keepdim=True)


def _jitter_colors(crops: Tensor, generator: torch.Generator) -> Tensor:
    """Vary saturation, contrast and each band's gain in half of the crops (B x H x W x C)."""
    count, bands = crops.shape[0], crops.shape[3]
    draws = torch.rand(count, 1, 1, 4 + bands, generator=generator, device=crops.device)
    varied = (draws[..., :1] < 0.5).float()
    change = varied * (2 * draws[..., 1:] - 1)
    gray = crops.mean(dim=3, keepdim=True)
    saturation = (1 + 0.8 * change[..., :1] - 0.3 * varied).clamp_min(0)
    crops = gray + (crops - gray) * saturation
    gain = 1 + 0.25 * change[..., 1:2] + 0.12 * change[..., 3:]
    return ((crops - 0.5) * gain + 0.5 + 0.1 * change[..., 2:3]).clamp(0, 1)


def _randomize_mean_colors(crops: Tensor, generator: torch.Generator) -> Tensor:
    """Shift the mean of `TINTED_FRACTION` of the crops (B x H x W x C) to a random color."""
    count, bands = crops.shape[0], crops.shape[3]
    draws = torch.rand(count, 1, 1, 1 + bands, generator=generator, device=crops.device)
    shift = draws[..., 1:] - crops.mean(dim=(1, 2), keepdim=True)
    return (crops + (draws[..., :1] < TINTED_FRACTION) * shift).clamp(0, 1)

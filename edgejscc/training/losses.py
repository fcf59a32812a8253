"""The distortion measures of the image codecs. Each takes two B x C x H x W batches in 0..1."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from edgejscc.imaging.metrics import MS_SSIM_SCALE_WEIGHTS, SSIM_SIGMA, SSIM_WINDOW_SIZE

# A lower bound on each factor of MS-SSIM, whose fractional power has an infinite gradient at 0.
_MIN_FACTOR = 1e-4


def compute_mse(reference: Tensor, decoded: Tensor) -> Tensor:
    """Return each image's mean squared error, of shape B."""
    return (decoded - reference).square().mean(dim=(1, 2, 3))


def _blur(maps: Tensor) -> Tensor:
    """Apply the Gaussian window of SSIM to each channel, at the offsets where it fits."""
    channel_count, size = maps.shape[1], min(SSIM_WINDOW_SIZE, *maps.shape[2:])
    offsets = torch.arange(size, device=maps.device) - (size - 1) / 2
    taps = (-offsets.square() / (2 * SSIM_SIGMA**2)).softmax(dim=0).repeat(channel_count, 1, 1, 1)
    return F.conv2d(F.conv2d(maps, taps, groups=channel_count), taps.mT, groups=channel_count)


def compute_ms_ssim(reference: Tensor, decoded: Tensor) -> Tensor:
    """Return each image's MS-SSIM, of shape B: a differentiable form of `imaging.metrics`.

    At a scale that is smaller than the window, the window shrinks to fit, so any size is valid.
    """
    # Centering keeps the variances accurate in float32.
    pair, product = torch.cat([reference, decoded], dim=1) - 0.5, reference.new_ones(())
    for scale_index, weight in enumerate(MS_SSIM_SCALE_WEIGHTS, start=1):
        x, y = pair.chunk(2, dim=1)
        moments = _blur(torch.cat([x, y, x * x + y * y, x * y], dim=1))
        mean_x, mean_y, squares, products = moments.chunk(4, dim=1)
        variance_sum = squares - mean_x.square() - mean_y.square()
        similarity = (2 * (products - mean_x * mean_y) + 0.03**2) / (variance_sum + 0.03**2)
        if scale_index == len(MS_SSIM_SCALE_WEIGHTS):
            mean_x, mean_y = mean_x + 0.5, mean_y + 0.5
            luminance = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
            similarity = similarity * luminance
        else:
            pair = F.avg_pool2d(pair, 2, ceil_mode=True)
        product = product * similarity.mean(dim=(2, 3)).clamp_min(_MIN_FACTOR) ** weight
    return product.mean(dim=1)

"""A reference level in the code, from which the decoder estimates the transmit gain.

Power normalization scales each code by an image-dependent gain that is not transmitted. The
encoder therefore fixes the mean of channel 0, and the decoder divides by the received mean.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

# Noise can push a small tile's estimate to zero or below.
MIN_GAIN = 0.05


def make_code_order(channels: int) -> list[int]:
    """Return the DCT coefficient of each code channel. The reference channel's has mean 0."""
    return [2, 0, 1, *range(3, channels)]


def _compute_reference_level(code: Tensor) -> Tensor:
    """Return 8 / N^(1/4) for N positions, which trades power against estimation error."""
    positions = code.new_ones(1) * (code.shape[2] * code.shape[3])
    return 8 / positions.sqrt().sqrt()


def _make_first_channel_mask(code: Tensor) -> Tensor:
    return (torch.arange(code.shape[1], device=code.device) == 0).to(code.dtype).reshape(-1, 1, 1)


class GainReference(nn.Module):
    """Inserts the reference in the encoder (`add`) and evaluates it in the decoder (`remove`).

    With `damps_means`, the means of the other channels are attenuated. Each is one value that all N
    positions repeat, and unattenuated they use a sixth of a photograph's power.
    """

    damping: Tensor | None

    def __init__(self, damps_means: bool) -> None:
        super().__init__()
        self.register_buffer("damping", torch.tensor(0.25) if damps_means else None)

    def _compute_mean_scale(self, code: Tensor) -> Tensor | float:
        return 1.0 if self.damping is None else self.damping * _compute_reference_level(code)

    def add(self, features: Tensor) -> Tensor:
        """Return `features` (B x C x H x W) with the reference level as the mean of channel 0."""
        means, mask = features.mean(dim=(2, 3), keepdim=True), _make_first_channel_mask(features)
        new_means = (
            mask * _compute_reference_level(features)
            + (1 - mask) * self._compute_mean_scale(features) * means
        )
        return features + (new_means - means)

    def remove(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Invert `add` and the transmit gain. Return the features and the gain, B x 1 x 1 x 1."""
        means = code.mean(dim=(2, 3), keepdim=True)
        gain = (means[:, :1] / _compute_reference_level(code)).clamp_min(MIN_GAIN)
        original_means = (
            (1 - _make_first_channel_mask(code)) * means / self._compute_mean_scale(code)
        )
        return (code + (original_means - means)) * (1 / gain), gain

"""The class-aware compressor: classify in the encoder, and spread the result over all symbols.

The linear CAM spends much of its power on within-class variation. Here all power separates the
classes. Their codewords are the vertices of a regular simplex, which maximizes the distance
between codewords of equal energy.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from edgejscc.models.layers import disable_autocast
from edgejscc.rate import ceil_divide

# Above 1, the most probable class gets more power, while some uncertainty is still transmitted.
INVERSE_TEMPERATURE = 2


def make_simplex_codewords(class_count: int, length: int) -> Tensor:
    """Return `class_count` x `length` float32 codewords.

    Each block of `class_count` - 1 values is a randomly rotated simplex. Every prefix is therefore
    approximately a simplex, and a lower rate only reduces the energy.
    """
    generator = torch.Generator().manual_seed(0)
    block_count = ceil_divide(length, class_count - 1)
    blocks = torch.randn(block_count, class_count, class_count - 1, generator=generator)
    vertices = torch.linalg.qr(blocks - blocks.mean(dim=1, keepdim=True)).Q
    return vertices.transpose(0, 1).flatten(1)[:, :length].contiguous() * (class_count / 2) ** 0.5


class CodewordCompressor(nn.Module):
    """Maps B x C x H x W features to a probability-weighted sum of the codewords, B x length."""

    codewords: Tensor

    def __init__(self, channels: int, class_count: int, length: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(channels, class_count)
        self.register_buffer("codewords", make_simplex_codewords(class_count, length))

    def compute_logits(self, features: Tensor) -> Tensor:
        """Return the B x classes logits of the average-pooled `features`."""
        with disable_autocast(features):
            return self.classifier(features.float().mean(dim=(2, 3)))

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            return (self.compute_logits(features) * INVERSE_TEMPERATURE).softmax(
                dim=1
            ) @ self.codewords


class Correlator(nn.Module):
    """The matched filter: correlates the masked code with each codeword, giving B x classes."""

    codewords: Tensor

    def __init__(self, class_count: int, length: int) -> None:
        super().__init__()
        self.register_buffer("codewords", make_simplex_codewords(class_count, length))

    def forward(self, code: Tensor) -> Tensor:
        with disable_autocast(code):
            return code.flatten(1) @ self.codewords.T


class Posterior(nn.Module):
    """Converts correlations to logits, given the noise variance and a learned error variance."""

    def __init__(self) -> None:
        super().__init__()
        # The log of the classifier's error variance per symbol. The name is a stored state key.
        self.log_doubt = nn.Parameter(torch.tensor([-1.8]))

    def forward(self, correlations: Tensor, snr_db: Tensor, symbols: Tensor) -> Tensor:
        """Return B x classes logits. `snr_db` and `symbols` have one value per image."""
        noise_variance = 0.5 * (snr_db.reshape(-1, 1) * (-math.log(10) / 10)).exp()
        error_variance = self.log_doubt.exp() * symbols.reshape(-1, 1).clamp_min(1)
        return correlations / (noise_variance + error_variance)

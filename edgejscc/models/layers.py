"""Small layers that the architectures share."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """A repeated residual block. `torch.compile` compiles each subclass once for all uses."""


class GDN(nn.Module):
    """y_i = x_i / sqrt(beta_i + sum_j gamma_ij x_j^2); the inverse multiplies instead.

    The parameters are the roots of beta and gamma, which keeps both non-negative.
    """

    def __init__(self, channels: int, inverse: bool = False, strength: float = 0.01) -> None:
        super().__init__()
        self.inverse = inverse
        self.beta_root = nn.Parameter(torch.ones(channels))
        self.gamma_root = nn.Parameter((strength * (torch.eye(channels) + 1 / channels)).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        squares = x * x
        gamma = self.gamma_root.square()[:, :, None, None]
        norm = F.conv2d(squares, gamma, self.beta_root.square() + 1e-3).float().sqrt()
        return (x * norm if self.inverse else x / norm).to(x.dtype)


def make_depthwise_conv(channels: int, size: int) -> nn.Conv2d:
    """Return a `size` x `size` depthwise convolution, initialized near the identity."""
    conv = nn.Conv2d(channels, channels, size, padding=size // 2, groups=channels, bias=False)
    with torch.no_grad():
        conv.weight.normal_(std=0.3 / size)
        conv.weight[:, :, size // 2, size // 2] += 1
    return conv


def make_pointwise_conv(
    inputs: int, outputs: int, gain: float = 1.0, bias: float = 0.0
) -> nn.Conv2d:
    """Return a 1x1 convolution, initialized to scale its input's deviation by about `gain`."""
    conv = nn.Conv2d(inputs, outputs, 1)
    nn.init.normal_(conv.weight, std=gain / inputs**0.5)
    set_bias(conv, bias)
    return conv


def make_conv_from_weights(weight: Tensor, bias: Tensor | None, padding: int = 0) -> nn.Conv2d:
    """Return a stride-1 convolution with `weight` (outputs x inputs x size x size) and `bias`."""
    outputs, inputs, size, _ = weight.shape
    conv = nn.Conv2d(inputs, outputs, size, 1, padding, bias=bias is not None)
    conv.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        conv.bias = nn.Parameter(bias.contiguous())
    return conv


def set_bias(layer: nn.Conv2d | nn.ConvTranspose2d | nn.Linear, value: float) -> None:
    """Fill the bias of `layer`, if it has one, with `value`."""
    if layer.bias is not None:
        nn.init.constant_(layer.bias, value)


def disable_autocast(x: Tensor) -> torch.autocast:
    """Return a context without autocast on the device of `x`, for precision-sensitive layers."""
    return torch.autocast(x.device.type, enabled=False)


def normalize_snr(snr_db: Tensor) -> Tensor:
    """Convert `snr_db` (shape B) to a B x 1 network input of approximately unit magnitude."""
    return (snr_db.reshape(-1, 1) - 10) / 8


class BlocksToChannels(nn.Module):
    """Pixel unshuffle with the channels ordered by row, column and band.

    Backends use a channels-last layout, in which this order copies contiguous runs of values.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        """Map B x C x H x W to B x (size^2 * C) x H/size x W/size."""
        batch, bands, height, width = x.shape
        rows, columns = height // self.size, width // self.size
        x = x.permute(0, 2, 3, 1).reshape(batch * rows, self.size, columns, self.size * bands)
        return x.transpose(1, 2).reshape(batch, rows, columns, -1).permute(0, 3, 1, 2)


class ChannelsToBlocks(nn.Module):
    """The inverse of `BlocksToChannels`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        """Map B x (size^2 * C) x H x W to B x C x (size * H) x (size * W)."""
        batch, channels, rows, columns = x.shape
        x = x.permute(0, 2, 3, 1).reshape(batch * rows, columns, self.size, channels // self.size)
        x = x.transpose(1, 2).reshape(batch, rows * self.size, columns * self.size, -1)
        return x.permute(0, 3, 1, 2)

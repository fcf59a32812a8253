"""A faster weight gradient for depthwise convolutions on a CPU.

PyTorch's implementation takes about 20 times as long as the forward pass. The same sum is a forward
convolution of each input plane with its output gradient, which takes about a tenth of that time.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _convolve_depthwise(x: Tensor, kernel: Tensor) -> Tensor:
    return F.conv2d(x, kernel, padding=kernel.shape[-1] // 2, groups=len(kernel))


class _DepthwiseConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return _convolve_depthwise(x, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, kernel = ctx.saved_tensors
        batch, channels, height, width = x.shape
        per_image = F.conv2d(
            x.reshape(1, -1, height, width),
            gradient.reshape(-1, 1, height, width),
            padding=kernel.shape[-1] // 2,
            groups=batch * channels,
        )
        input_gradient = _convolve_depthwise(gradient, kernel.flip(2, 3))
        return input_gradient, per_image.reshape(-1, *kernel.shape).sum(0)


def _run_forward(x: Tensor, kernel: Tensor, bias: None) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return _DepthwiseConv.apply(x.to(dtype), kernel.to(dtype))


def patch_depthwise_backward(model: nn.Module) -> None:
    """Use this gradient in `model`, whose grouped layers must be from `make_depthwise_conv`."""
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and conv.groups > 1:
            conv._conv_forward = _run_forward  # type: ignore[method-assign, assignment]

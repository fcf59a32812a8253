"""The blocks and attention modules that the STARJSCC paper compares its own with.

They have the Star Block's GDN instead of batch normalization, and start near the identity as it
does, so that a comparison depends on the structure and not on the initialization.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from edgejscc.models.layers import (
    GDN,
    Block,
    disable_autocast,
    make_depthwise_conv,
    make_pointwise_conv,
    set_bias,
)
from edgejscc.models.quantization import Int8Layer

# The ratio of the width to the hidden width of a channel attention network.
REDUCTION = 4


class SqueezeExcitation(nn.Module):
    """SE (Hu et al. 2018). The `state_size` link state values are appended to the channel means."""

    def __init__(self, width: int, state_size: int = 0, hidden: int | None = None) -> None:
        super().__init__()
        hidden = hidden or max(1, width // REDUCTION)
        self.state_size = state_size
        self.reduce = nn.Linear(width + state_size, hidden)
        self.expand = nn.Linear(hidden, width)
        nn.init.zeros_(self.expand.weight)
        set_bias(self.expand, 0)

    def _compute_logits(self, pooled: Tensor, state: Tensor | None) -> Tensor:
        if self.state_size and state is not None:
            pooled = torch.cat([pooled, state], dim=1)
        return self.expand(self.reduce(pooled.float()).relu())[:, :, None, None]

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        """Scale each channel of `x` (B x width x H x W) by 0..2. `state` is B x state_size."""
        with disable_autocast(x):
            return x * (2 * self._compute_logits(x.mean(dim=(2, 3)), state).sigmoid())


class ConvolutionalBlockAttention(SqueezeExcitation):
    """CBAM (Woo et al. 2018): channel attention on means and maxima, then spatial attention."""

    def __init__(self, width: int, state_size: int = 0) -> None:
        super().__init__(width, state_size)
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)
        nn.init.zeros_(self.spatial.weight)

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        """Scale each channel, then each position, of `x` (B x width x H x W) by 0..2."""
        with disable_autocast(x):
            logits = self._compute_logits(x.mean(dim=(2, 3)), state)
            x = x * (2 * (logits + self._compute_logits(x.amax(dim=(2, 3)), state)).sigmoid())
            pooled = torch.cat([x.mean(dim=1, keepdim=True), x.amax(dim=1, keepdim=True)], dim=1)
            return x * (2 * self.spatial(pooled).sigmoid())


class MobileNetBlock(Block):
    """The inverted residual of MobileNetV2: 1x1, ReLU6, depthwise 3x3, ReLU6 and 1x1."""

    kernel_size = 3
    activation_class: type[nn.Module] = nn.ReLU6

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        # Two pointwise layers of this width have the parameters of the Star Block's three.
        self.hidden = width * expansion * 3 // 2
        self.norm = GDN(width, strength=0.25)
        self.features = nn.Sequential(
            Int8Layer(make_pointwise_conv(width, self.hidden, bias=0.3)),
            self.activation_class(),
            Int8Layer(make_depthwise_conv(self.hidden, self.kernel_size)),
            self.activation_class(),
        )
        self.project = Int8Layer(make_pointwise_conv(self.hidden, width, gain=0.05))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(self.features(self.norm(x)))


class EfficientNetBlock(MobileNetBlock):
    """EfficientNet's MBConv: an inverted residual with a 5x5 kernel, SiLU and SE."""

    kernel_size = 5
    activation_class = nn.SiLU

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__(width, expansion)
        self.features.append(SqueezeExcitation(self.hidden, hidden=max(1, width // REDUCTION)))

"""`starjscc`: a reimplementation of the STARJSCC paper's three-stage architecture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgejscc.models.base import CONDITIONING_INPUTS, Codec, CodecConfig, CodecDecoder, CodecEncoder
from edgejscc.models.basis import make_whitened_basis
from edgejscc.models.layers import (
    GDN,
    Block,
    disable_autocast,
    make_depthwise_conv,
    make_pointwise_conv,
    normalize_snr,
    set_bias,
)
from edgejscc.models.quantization import EqualizationGroup, FakeQuantize, Int8Layer, Int8Region
from edgejscc.models.reference import GainReference, make_code_order
from edgejscc.models.star_ablations import (
    ConvolutionalBlockAttention,
    EfficientNetBlock,
    MobileNetBlock,
    SqueezeExcitation,
)


@dataclass(frozen=True)
class StarConfig(CodecConfig):
    """The configuration of `starjscc`. `widths` and `depths` have one value per stage.

    `block` (a key of `BLOCKS`), `attention` (a key of `ATTENTION_MODULES`) and `snr_input` select
    the paper's ablations. Without `snr_input`, neither component is conditioned on the SNR.
    """

    widths: tuple[int, int, int] = (64, 128, 128)
    depths: tuple[int, int, int] = (2, 3, 6)
    expansion: int = 3
    # Whether the decoder removes the transmit gain, and applies each CSA before the stage's blocks.
    mirrored: bool = True
    block: str = "star"
    attention: str = "csa"
    snr_input: bool = True

    def __post_init__(self) -> None:
        for name, choices in ("block", BLOCKS), ("attention", ATTENTION_MODULES):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of: {', '.join(choices)}")
        if not isinstance(self.snr_input, bool):
            raise TypeError("snr_input must be true or false")


class StarProduct(Int8Region):
    """The part of a Star Block after its GDN: PReLU(gate) * value, a projection and a 7x7."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = make_pointwise_conv(width, hidden, bias=0.3)
        self.activation = nn.PReLU(init=0.1)
        self.value = make_pointwise_conv(width, hidden)
        self.project = make_pointwise_conv(hidden, width, gain=0.05)
        self.spatial = make_depthwise_conv(width, 7)
        self.input, self.gate_in = FakeQuantize(), FakeQuantize()
        self.gate_out, self.value_out = FakeQuantize(), FakeQuantize()
        self.product, self.projected, self.output = FakeQuantize(), FakeQuantize(), FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        x = self.input(x)
        gate = self.gate_out(self.activation(self.gate_in(self.gate(x))))
        product = self.product(gate * self.value_out(self.value(x)))
        return self.output(self.spatial(self.projected(self.project(product))))

    def get_equalization_groups(self) -> list[EqualizationGroup]:
        """Return the output channels of `value` and `project`."""
        return [
            EqualizationGroup([self.product, self.value_out], self.value, [self.project]),
            EqualizationGroup([self.projected], self.project, [self.spatial]),
        ]


class StarBlock(Block):
    """The paper's Star Block: a residual 7x7 depthwise convolution, GDN and `StarProduct`."""

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.spatial = Int8Layer(make_depthwise_conv(width, 7))
        self.norm = GDN(width, strength=0.25)
        self.star = StarProduct(width, width * expansion)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.star(self.norm(self.spatial(x)))


class ChannelStateAttention(nn.Module):
    """The paper's CSA module (Eq. 11 to 17): channel weights from the content and the SNR."""

    def __init__(self, width: int, state_size: int = 1) -> None:
        super().__init__()
        self.local = nn.Conv1d(1, 1, 5, padding=2, bias=False)
        self.dense = nn.Linear(width, width)
        self.balance = nn.Parameter(torch.zeros(1))
        self.snr_net = (
            nn.Sequential(nn.Linear(state_size, width), nn.ReLU(), nn.Linear(width, width))
            if state_size
            else None
        )
        self.fuse = nn.Linear(2 * width if state_size else width, width)
        nn.init.zeros_(self.fuse.weight)
        set_bias(self.fuse, 0)

    def _compute_content_weights(self, means: Tensor) -> Tensor:
        local, dense = self.local(means[:, None])[:, 0], self.dense(means)
        # A row sum of an outer product is one vector times the sum of the other.
        by_dense = (dense * local.sum(dim=1, keepdim=True)).sigmoid()
        by_local = (local * dense.sum(dim=1, keepdim=True)).sigmoid()
        dense_weight = self.balance.sigmoid()
        weights = (dense_weight * by_dense + (1 - dense_weight) * by_local).sigmoid()
        # Eq. 16c confines the weights to 0.5..0.73. Rescale them before fusing them with the SNR.
        return (weights - 0.62) * 16

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        """Scale each channel of `x` (B x width x H x W) by 0..2. `state` is B x state_size."""
        with disable_autocast(x):
            fused = self._compute_content_weights(x.mean(dim=(2, 3)))
            if self.snr_net is not None:
                fused = torch.cat([fused, self.snr_net(state)], dim=1)
            return x * (2 * self.fuse(fused).sigmoid())[:, :, None, None]


# Each is called with the width and the expansion.
BLOCKS: dict[str, Callable[[int, int], nn.Module]] = {
    "star": StarBlock,
    "mobilenet": MobileNetBlock,
    "efficientnet": EfficientNetBlock,
}
# Each is called with the width and the size of the link state.
ATTENTION_MODULES: dict[str, Callable[[int, int], nn.Module]] = {
    "csa": ChannelStateAttention,
    "se": SqueezeExcitation,
    "cbam": ConvolutionalBlockAttention,
}


def _make_blocks(config: StarConfig, width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(BLOCKS[config.block](width, config.expansion) for _ in range(depth)))


class Stage(nn.Module):
    """Blocks followed by attention."""

    def __init__(self, config: StarConfig, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = _make_blocks(config, width, depth)
        self.attention = ATTENTION_MODULES[config.attention](width, int(config.snr_input))

    def forward(self, x: Tensor, state: Tensor | None) -> Tensor:
        """Transform `x` (B x width x H x W). `state` is the normalized SNR, B x 1, or None."""
        return self.attention(self.blocks(x.float()), state)


class DecoderStage(nn.Module):
    """Attention, conditioned on the SNR and the transmit gain, followed by blocks."""

    def __init__(self, config: StarConfig, width: int, depth: int) -> None:
        super().__init__()
        self.entry_attention = ATTENTION_MODULES[config.attention](width, config.snr_input + 1)
        self.blocks = _make_blocks(config, width, depth)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Transform `x` (B x width x H x W). `state` is the SNR, if used, and the log gain."""
        return self.blocks(self.entry_attention(x.float(), state))


def _make_stride_2_conv(
    inputs: int, outputs: int, bands: int, level: int, inverse: bool
) -> nn.Module:
    """Return a layer initialized to map one block DCT to that of twice the block size.

    Level 0 maps from pixels and has a 9x9 kernel. The others have 5x5 kernels.
    """
    size, block = (9 if level == 0 else 5), 2**level
    fine = make_whitened_basis(bands, block) if level else (torch.eye(bands)[:, :, None, None],) * 2
    coarse = make_whitened_basis(bands, 2 * block)
    quadrants = coarse[inverse].reshape(-1, bands, 2, block, 2, block)
    transform = torch.einsum("obiyjx,cbyx->ocij", quadrants, fine[not inverse])[:outputs, :inputs]
    layer = (
        nn.ConvTranspose2d(outputs, inputs, size, 2, size // 2, output_padding=1)
        if inverse
        else nn.Conv2d(inputs, outputs, size, 2, size // 2)
    )
    center = slice(size // 2, size // 2 + 2)
    with torch.no_grad():
        layer.weight.mul_(0.05)
        layer.weight[: transform.shape[0], : transform.shape[1], center, center] += transform
    set_bias(layer, 0)
    return layer


def _make_resampling_layer(config: StarConfig, level: int, inverse: bool) -> nn.Sequential:
    fine, coarse = config.widths[level - 1 : level + 1]
    conv = Int8Layer(
        _make_stride_2_conv(fine, coarse, config.bands, level, inverse),
        exclude_from_quantization=True,
    )
    return nn.Sequential(conv, GDN(fine if inverse else coarse, inverse))


def _make_stages(config: StarConfig, stage: type[Stage | DecoderStage] = Stage) -> nn.ModuleList:
    shapes = zip(config.widths, config.depths, strict=True)
    return nn.ModuleList(stage(config, width, depth) for width, depth in shapes)


def _make_code_projection(config: StarConfig, inverse: bool) -> nn.Conv2d:
    """Return a 1x1 layer initialized to map one DCT coefficient to each code channel."""
    count = min(config.code_channels, config.widths[2])
    gains = 2 * make_whitened_basis(config.bands, 8)[2][:count]
    widths = (config.widths[2], config.code_channels)
    conv = make_pointwise_conv(*(widths[::-1] if inverse else widths), gain=0.01)
    kernel = conv.weight.data[:, :, 0, 0].T if inverse else conv.weight.data[:, :, 0, 0]
    kernel[: len(gains), : len(gains)] += (1 / gains if inverse else gains).diag()
    kernel[:] = kernel[make_code_order(config.code_channels)]
    return conv


class StarEncoder(CodecEncoder):
    """Three downsampling stages and a projection to the code."""

    def __init__(self, config: StarConfig) -> None:
        super().__init__(config)
        self.snr_input = config.snr_input
        self.stem = _make_stride_2_conv(
            config.bands, config.widths[0], config.bands, 0, inverse=False
        )
        self.down = nn.ModuleList(
            _make_resampling_layer(config, level, inverse=False) for level in (1, 2)
        )
        self.stages = _make_stages(config)
        self.head = _make_code_projection(config, inverse=False)
        self.reference = GainReference(damps_means=True) if config.mirrored else None

    def analyze(self, centered: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return the unconstrained code. The paper's encoder is not conditioned on `cbr`."""
        x = centered.contiguous(memory_format=torch.channels_last)
        for down, stage in zip((self.stem, *self.down), self.stages, strict=True):
            x = stage(down(x), normalize_snr(snr_db) if self.snr_input else None)
        return self.reference.add(self.head(x).float()) if self.reference else self.head(x)


class StarDecoder(CodecDecoder):
    """A projection from the code and three upsampling stages."""

    def __init__(self, config: StarConfig) -> None:
        super().__init__(config)
        self.snr_input = config.snr_input
        self.stem = _make_code_projection(config, inverse=True)
        self.stages = _make_stages(config, DecoderStage if config.mirrored else Stage)
        self.up = nn.ModuleList(
            _make_resampling_layer(config, level, inverse=True) for level in (1, 2)
        )
        self.head = _make_stride_2_conv(
            config.bands, config.widths[0], config.bands, 0, inverse=True
        )
        self.reference = GainReference(damps_means=True) if config.mirrored else None

    def synthesize(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return the centered image. The paper's decoder is not conditioned on `cbr`."""
        state = normalize_snr(snr_db) if self.snr_input else None
        if self.reference:
            code, gain = self.reference.remove(code)
            log_gain = gain.log().reshape(-1, 1)
            state = log_gain if state is None else torch.cat([state, log_gain], dim=1)
        x = self.stem(code.contiguous(memory_format=torch.channels_last))
        for stage, up in reversed(list(zip(self.stages, (self.head, *self.up), strict=True))):
            x = up(stage(x, state))
        return x


class StarCodec(Codec):
    """The `starjscc` model."""

    config: StarConfig

    def __init__(self, name: str, config: StarConfig) -> None:
        super().__init__(name, config, StarEncoder(config), StarDecoder(config))

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        """Return the CBR, and the SNR unless `config.snr_input` is False."""
        return CONDITIONING_INPUTS if self.config.snr_input else ("cbr",)

"""`starjscc-edge`: star blocks at a single resolution, designed for INT8 backends.

A block DCT maps the image directly to stride 8, where a floating-point residual stream carries
it. Each block adds a correction from a contiguous sequence of convolutions and one product, all
of which can run in INT8. No normalization layer interrupts that sequence.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.models.base import STRIDE, Codec, CodecConfig, CodecDecoder, CodecEncoder
from edgejscc.models.basis import make_whitened_basis
from edgejscc.models.layers import (
    Block,
    BlocksToChannels,
    ChannelsToBlocks,
    disable_autocast,
    make_conv_from_weights,
    make_depthwise_conv,
    make_pointwise_conv,
    normalize_snr,
)
from edgejscc.models.quantization import EqualizationGroup, FakeQuantize, Int8Region
from edgejscc.models.reference import GainReference, make_code_order

# Photographs rarely reach this limit. Without it, each block amplifies the previous one's output,
# and a patch of saturated stripes grows until it uses all of the image's power.
BLOCK_INPUT_LIMIT = 5.0


@dataclass(frozen=True)
class EdgeConfig(CodecConfig):
    """The configuration of `starjscc-edge`.

    Attributes:
        encoder: The stream width, the hidden width and the block count.
        decoder: The same for the decoder.
        damps_means: See `GainReference`.
        bounded: Whether each block clamps its input to `BLOCK_INPUT_LIMIT`.
    """

    snr_db_range: tuple[float, float] = (-5.0, 25.0)
    encoder: tuple[int, int, int] = (128, 256, 6)
    decoder: tuple[int, int, int] = (160, 320, 6)
    damps_means: bool = True
    bounded: bool = True


class GatedStarBlock(Block, Int8Region):
    """x + project(blend(ReLU6(gate(d)) * value(d))), where d = spatial(x).

    `spatial` and `blend` are depthwise 3x3 convolutions. The INT8 region starts at d, because a
    single range for x would clip the colors of a saturated image.
    """

    limit: Tensor | None

    def __init__(self, width: int, hidden: int, bounded: bool) -> None:
        super().__init__()
        self.register_buffer("limit", torch.tensor(BLOCK_INPUT_LIMIT) if bounded else None)
        self.spatial = make_depthwise_conv(width, 3)
        self.gate = make_pointwise_conv(width, hidden, bias=0.3)
        self.value = make_pointwise_conv(width, hidden)
        self.blend = make_depthwise_conv(hidden, 3)
        self.project = make_pointwise_conv(hidden, width, gain=0.05)
        self.mixed = FakeQuantize()
        self.gate_out = FakeQuantize(signed=False)
        self.value_out = FakeQuantize()
        self.product, self.blended, self.output = FakeQuantize(), FakeQuantize(), FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.spatial(x)
        mixed = self.mixed(mixed if self.limit is None else mixed.clamp(-self.limit, self.limit))
        gate = self.gate_out(F.relu6(self.gate(mixed)))
        product = self.product(gate * self.value_out(self.value(mixed)))
        return x + self.output(self.project(self.blended(self.blend(product))))

    def iter_convolutions(self) -> Iterator[nn.Conv2d]:
        """Iterate over all convolutions except `spatial`, which precedes the region."""
        return iter((self.gate, self.value, self.blend, self.project))

    def get_equalization_groups(self) -> list[EqualizationGroup]:
        """Return the output channels of `spatial`, `value` and `blend`."""
        return [
            EqualizationGroup([self.mixed], self.spatial, [self.gate, self.value]),
            EqualizationGroup([self.product, self.value_out], self.value, [self.blend]),
            EqualizationGroup([self.blended], self.blend, [self.project]),
        ]


class StateGate(nn.Module):
    """Scales each channel by 0..2, given the channel means and a B x `state_size` link state."""

    def __init__(self, width: int, state_size: int, hidden: int = 64) -> None:
        super().__init__()
        self.from_means = nn.Linear(width, hidden, bias=False)
        self.from_state = nn.Linear(state_size, hidden)
        self.to_gain = nn.Linear(hidden, width)
        nn.init.zeros_(self.to_gain.weight)
        nn.init.zeros_(self.to_gain.bias)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Scale `x` (B x width x H x W), given `state` (B x state_size)."""
        with disable_autocast(x):
            hidden = F.silu(self.from_means(x.mean(dim=(2, 3))) + self.from_state(state))
            return x * (2 * self.to_gain(hidden).sigmoid())[:, :, None, None]


class Trunk(nn.Module):
    """Blocks with a state gate before every second one, and one at the end."""

    def __init__(self, width: int, hidden: int, depth: int, bounded: bool, state_size: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(GatedStarBlock(width, hidden, bounded) for _ in range(depth))
        self.gates = nn.ModuleList(
            StateGate(width, state_size) for _ in range((depth + 1) // 2 + 1)
        )

    def forward(self, x: Tensor, snr_db: Tensor, cbr: Tensor, *extra_state: Tensor) -> Tensor:
        """Transform `x` (B x width x H x W). Each of `extra_state` is a B x 1 gate input."""
        state = torch.cat(
            [normalize_snr(snr_db), (cbr.reshape(-1, 1) - 0.125) * 16, *extra_state], dim=1
        )
        for index, block in enumerate(self.blocks):
            if index % 2 == 0:
                x = self.gates[index // 2](x, state)
            x = block(x)
        return self.gates[-1](x, state)


def make_diagonal_conv(inputs: int, outputs: int, gains: Tensor) -> nn.Conv2d:
    """Return a 1x1 convolution, initialized to scale channel i by about `gains[i]`."""
    conv = make_pointwise_conv(inputs, outputs, gain=0.01)
    count = min(inputs, outputs, len(gains))
    with torch.no_grad():
        conv.weight[:count, :count, 0, 0] += gains[:count].diag()
    return conv


def _move_bands_last(blocks: Tensor) -> Tensor:
    """Reorder axis 0 from (band, row, column) to the (row, column, band) of `BlocksToChannels`."""
    return blocks.unflatten(0, (-1, STRIDE**2)).transpose(0, 1).flatten(0, 1)


class BlockAnalysis(nn.Module):
    """A learned mix of fixed DCT filters. Training is better conditioned than on raw pixels."""

    filters: Tensor

    def __init__(self, filters: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("filters", filters.flatten(1), persistent=False)
        self.mix = make_diagonal_conv(len(filters), width, torch.ones(width))

    def compute_kernel(self) -> Tensor:
        """Return the product of the mix and the filters, as a 1x1 kernel."""
        return (self.mix.weight.flatten(1) @ self.filters)[:, :, None, None]

    def make_folded_layers(self, offset: float = 0) -> nn.Sequential:
        """Return layers with one convolution that compute `forward(image - offset)`."""
        kernel = _move_bands_last(self.compute_kernel().transpose(0, 1)).transpose(0, 1)
        bias = self.mix.get_parameter("bias") - offset * kernel.sum(dim=(1, 2, 3))
        return nn.Sequential(BlocksToChannels(STRIDE), make_conv_from_weights(kernel, bias))

    def forward(self, image: Tensor) -> Tensor:
        """Map B x bands x H x W to B x width x H/8 x W/8."""
        blocks = F.pixel_unshuffle(image, STRIDE).contiguous(memory_format=torch.channels_last)
        with disable_autocast(image):
            return F.conv2d(blocks, self.compute_kernel(), self.mix.bias)


class BlockSynthesis(nn.Module):
    """The inverse structure of `BlockAnalysis`."""

    filters: Tensor

    def __init__(self, filters: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("filters", filters.flatten(1).T.contiguous(), persistent=False)
        self.mix = make_diagonal_conv(width, len(filters), torch.ones(width))

    def compute_kernel(self) -> Tensor:
        """Return the product of the filters and the mix, as a 1x1 kernel."""
        return (self.filters @ self.mix.weight.flatten(1))[:, :, None, None]

    def compute_bias(self) -> Tensor:
        """Return the mix's bias after the filters."""
        return self.filters @ self.mix.get_parameter("bias")

    def make_folded_layers(self, offset: float = 0) -> nn.Sequential:
        """Return layers with one convolution that compute `forward(x) + offset`."""
        kernel = _move_bands_last(self.compute_kernel())
        bias = _move_bands_last(self.compute_bias()) + offset
        return nn.Sequential(make_conv_from_weights(kernel, bias), ChannelsToBlocks(STRIDE))

    def forward(self, x: Tensor) -> Tensor:
        """Map B x width x H/8 x W/8 to B x bands x H x W."""
        with disable_autocast(x):
            return F.pixel_shuffle(F.conv2d(x, self.compute_kernel(), self.compute_bias()), STRIDE)


class EdgeEncoder(CodecEncoder):
    """Block analysis, the trunk, a projection to the code, and the gain reference."""

    def __init__(self, config: EdgeConfig) -> None:
        super().__init__(config)
        analysis, _, gains = make_whitened_basis(config.bands, STRIDE)
        self.stem = BlockAnalysis(analysis, config.encoder[0])
        self.trunk = Trunk(*config.encoder, config.bounded, state_size=2)
        self.head = make_diagonal_conv(config.encoder[0], config.code_channels, 2 * gains)
        self.head.weight.data = self.head.weight.data[make_code_order(config.code_channels)]
        self.reference = GainReference(config.damps_means)

    def analyze(self, centered: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return the unconstrained code, including the gain reference."""
        return self.reference.add(self.head(self.trunk(self.stem(centered), snr_db, cbr)).float())


class EdgeDecoder(CodecDecoder):
    """The reverse of `EdgeEncoder`. Its gates are also conditioned on the transmit gain."""

    def __init__(self, config: EdgeConfig) -> None:
        super().__init__(config)
        _, synthesis, gains = make_whitened_basis(config.bands, STRIDE)
        self.stem = make_diagonal_conv(config.code_channels, config.decoder[0], 0.5 / gains)
        self.stem.weight.data = self.stem.weight.data[:, make_code_order(config.code_channels)]
        self.trunk = Trunk(*config.decoder, config.bounded, state_size=3)
        self.head = BlockSynthesis(synthesis, config.decoder[0])
        self.reference = GainReference(config.damps_means)

    def synthesize(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Remove the transmit gain and return the centered image."""
        code, gain = self.reference.remove(code)
        stream = self.stem(code.contiguous(memory_format=torch.channels_last)).float()
        return self.head(self.trunk(stream, snr_db, cbr, gain.log().reshape(-1, 1)))


class EdgeCodec(Codec):
    """The `starjscc-edge` model."""

    def __init__(self, name: str, config: EdgeConfig) -> None:
        super().__init__(name, config, EdgeEncoder(config), EdgeDecoder(config))

    @torch.no_grad()
    def fold_for_export(self, module: nn.Module) -> None:
        """Fold the fixed DCT, its learned mix and the mid-gray offset into one convolution."""
        if isinstance(module, EdgeEncoder):
            module.set_submodule("stem", module.stem.make_folded_layers(module.mid_gray))
            module.mid_gray = 0
        elif isinstance(module, EdgeDecoder):
            module.set_submodule("head", module.head.make_folded_layers(module.mid_gray))
            module.mid_gray = 0

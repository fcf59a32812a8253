"""Function-preserving rewrites of the detector's decoder for export, at batch size 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.models.cam import Projection
from edgejscc.models.layers import make_conv_from_weights
from edgejscc.tasks.detection import box_coding
from edgejscc.tasks.detection.heads import (
    ContextBlock,
    RegionProposalNetwork,
    compress_magnitude,
    flatten_positions,
)

if TYPE_CHECKING:
    from edgejscc.tasks.detection.model import DetectorDecoder


def _make_pointwise_conv(weight: Tensor) -> nn.Conv2d:
    return make_conv_from_weights(weight[..., None, None], None)


class _RestoredLateral(nn.Module):
    """The restorer fused with the lateral convolution, which avoids the wide map between them.

    With one group, GroupNorm's mean and variance can be computed from the narrow code. The columns
    of `affine` multiply the scaled code, the constant 1, and the scaled mean.
    """

    def __init__(self, restorer: Projection, affine: Tensor) -> None:
        super().__init__()
        widen = restorer.get_parameter("0.weight").flatten(1)
        self.mix = _make_pointwise_conv(affine[:, :-2])
        self.energy = _make_pointwise_conv(widen.T @ widen / len(widen))
        self.mean = nn.Parameter(widen.mean(dim=0)[:, None, None])
        self.bias, self.gain = (nn.Parameter(affine[:, i, None, None].clone()) for i in (-2, -1))
        self.epsilon = cast(nn.GroupNorm, restorer[1]).eps

    def forward(self, code: Tensor) -> Tensor:
        mean, energy = (
            (code * factor).mean(dim=(2, 3), keepdim=True).sum(dim=1, keepdim=True)
            for factor in (self.mean, self.energy(code))
        )
        scale = ((energy - mean * mean).clamp_min(0) + self.epsilon).rsqrt()
        return self.mix(code * scale) + (self.bias + self.gain * (mean * scale))


class _NarrowContext(nn.Module):
    """A `ContextBlock` whose input is in the coordinates of a low-rank orthonormal `basis`."""

    def __init__(self, context: ContextBlock, basis: Tensor) -> None:
        super().__init__()
        self.blocks, self.widen, self.width = (
            context.blocks,
            _make_pointwise_conv(basis),
            len(basis),
        )
        first = cast(nn.Conv2d, self.blocks.get_submodule("0.0"))
        first.weight = nn.Parameter(torch.einsum("oiyx,ik->okyx", first.weight, basis).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        x = compress_magnitude(x, (x * x).sum(dim=1, keepdim=True) / self.width)
        return self.widen(x) + F.interpolate(self.blocks(x), x.shape[2:])


def _fold_restorer(decoder: DetectorDecoder, restorer: Projection) -> None:
    pyramid = decoder.head.pyramid
    widen, gain, shift = map(restorer.get_parameter, ("0.weight", "1.weight", "1.bias"))
    narrow, bias = pyramid.lateral.weight.flatten(1), pyramid.lateral.get_parameter("bias")
    columns = narrow * gain @ widen.flatten(1), narrow @ shift + bias, -narrow @ gain
    affine = torch.column_stack(columns)
    if isinstance(pyramid.context, ContextBlock) and affine.shape[1] < len(affine):
        basis, affine = torch.linalg.qr(affine)
        pyramid.set_submodule("context", _NarrowContext(pyramid.context, basis))
    decoder.restorer = _RestoredLateral(restorer, affine)
    pyramid.set_submodule("lateral", nn.Identity())


class _LazyCandidates(NamedTuple):
    """Like `Candidates`, but computes offsets only at the selected positions."""

    proposer: RegionProposalNetwork
    hidden: Sequence[Tensor]

    def select_top(self, count: int) -> tuple[Tensor, Tensor]:
        proposer = self.proposer
        logits = flatten_positions(map(proposer.logits, self.hidden)).flatten(0, 1)
        top_logits, position = logits.amax(dim=1).topk(count)
        anchor, anchor_count = F.embedding(position, logits).argmax(dim=1), logits.shape[1]
        features = F.embedding(position, flatten_positions(self.hidden).flatten(0, 1))
        offsets = F.linear(features, proposer.offsets.weight.flatten(1), proposer.offsets.bias)
        rows = torch.arange(count) * anchor_count + anchor
        offsets = F.embedding(rows[None], offsets.reshape(-1, proposer.offset_count))
        anchors = F.embedding(
            (position * anchor_count + anchor)[None], proposer.make_anchors(self.hidden)
        )
        return box_coding.decode_proposals(anchors, offsets), top_logits[None].sigmoid()


class _LazyProposer(nn.Module):
    def __init__(self, proposer: RegionProposalNetwork) -> None:
        super().__init__()
        self.proposer = proposer

    def forward(self, maps: Sequence[Tensor]) -> _LazyCandidates:
        return _LazyCandidates(self.proposer, [self.proposer.hidden(x) for x in maps])


class _DenseOverBins(nn.Module):
    """The first dense layer as a convolution, which reads RoIAlign's output without a copy."""

    def __init__(self, dense: nn.Linear, bins: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(dense.in_features // bins, dense.out_features, (bins, 1))
        self.conv.weight = nn.Parameter(dense.weight.reshape(self.conv.weight.shape))
        self.conv.bias = dense.bias

    def forward(self, pooled: Tensor) -> Tensor:
        bins = pooled.transpose(1, 2).unflatten(1, (self.conv.in_channels, -1))
        return self.conv(bins).flatten(1, 2).transpose(1, 2)


@torch.no_grad()
def fold_detector(decoder: DetectorDecoder) -> None:
    """Rewrite a detector's decoder in place."""
    head = decoder.head
    if isinstance(decoder.restorer, Projection) and head.config.groups == 1:
        _fold_restorer(decoder, decoder.restorer)
    head.set_submodule("proposer", _LazyProposer(head.proposer))
    head.set_submodule("refiner.pooled", _DenseOverBins(head.refiner.pooled, head.refiner.size**2))

"""A repetition code for the amplitude and the channel mask, transmitted before the code.

It uses only comparisons and sums, which every graph format supports with the same tie-breaking.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# log2 of the power is quantized from -24 to 24, which gives the amplitude to within 0.2 %.
POWER_BITS, POWER_OCTAVES = 12, 48
# The linear Eb/N0 at the lowest trained SNR. It gives a bit error rate of 4e-6.
EB_OVER_N0 = 10
_LEVELS_PER_NAT = 2**POWER_BITS / POWER_OCTAVES / math.log(2)


def _make_lower_triangle(size: int) -> Tensor:
    """Return the square matrix that is 1 where the column index is below the row index."""
    return torch.ones(size, size).tril(-1)


def strongest(scores: Tensor, channels: Tensor) -> Tensor:
    """Return a top-k mask in which k remains a graph input, unlike with a sort and a slice.

    Args:
        scores: B x C. Ties go to the lower index.
        channels: Shape B, the k of each row.

    Returns:
        B x C float32, with 1 for the selected channels and 0 for the others.
    """
    score, other = scores[:, :, None], scores[:, None, :]
    is_earlier = _make_lower_triangle(scores.shape[1])
    outranks = (other > score).float() * (1 - is_earlier) + (other >= score).float() * is_earlier
    return (outranks.sum(dim=2) < channels.reshape(-1, 1)).float()


def make_packing_matrix(mask: Tensor, row_count: int) -> Tensor:
    """Return the B x row_count x C matrix that moves the channels in a B x C mask to the front."""
    target_row = (mask[:, None, :] * _make_lower_triangle(mask.shape[1])).sum(dim=2)
    is_target = (target_row[:, None, :] - torch.arange(row_count).float()[:, None]).abs() < 0.5
    return is_target.float() * mask[:, None, :]


@dataclass(frozen=True)
class SideInformation:
    """The format of one tile's side information.

    Attributes:
        has_power: Whether the code's power is transmitted.
        mask_bit_count: The length of the channel mask, or 0 if none is transmitted.
        min_snr_db: The SNR at which each bit reaches `EB_OVER_N0`.
    """

    has_power: bool
    mask_bit_count: int
    min_snr_db: float

    @property
    def bit_count(self) -> int:
        return self.mask_bit_count + (POWER_BITS if self.has_power else 0)

    @property
    def symbols_per_bit(self) -> int:
        return math.ceil(EB_OVER_N0 / 10 ** (self.min_snr_db / 10))

    @property
    def symbol_count(self) -> int:
        return self.bit_count * self.symbols_per_bit

    def encode(self, power: Tensor, mask: Tensor | None) -> Tensor:
        """Return unit-power QPSK symbols as B x (2 * symbol_count) real values.

        The repetitions are interleaved, so that a fade does not erase all copies of a bit.
        """
        bits = [mask] if self.mask_bit_count and mask is not None else []
        if self.has_power:
            level = (power.reshape(-1, 1) + 1e-12).log() * _LEVELS_PER_NAT + 2 ** (POWER_BITS - 1)
            shifted = (level.clamp(0, 2**POWER_BITS - 1) / 2.0 ** torch.arange(POWER_BITS)).floor()
            bits.append(shifted - 2 * (shifted / 2).floor())
        values = (2 * torch.cat(bits, dim=1) - 1) * math.sqrt(0.5)
        return values.repeat(1, 2 * self.symbols_per_bit)

    def _sum_repetitions(self, received: Tensor) -> Tensor:
        return received[:, : 2 * self.symbol_count].unflatten(1, (-1, self.bit_count)).sum(dim=1)

    def decode_power(self, received: Tensor) -> Tensor:
        """Return the power per complex symbol, of shape B, from B x real values."""
        bits = (self._sum_repetitions(received)[:, self.mask_bit_count :] > 0).float()
        level = (bits * 2.0 ** torch.arange(POWER_BITS)).sum(dim=1) + 0.5
        return ((level - 2 ** (POWER_BITS - 1)) / _LEVELS_PER_NAT).exp()

    def decode_mask(self, received: Tensor, channels: Tensor) -> Tensor:
        """Return the maximum-likelihood B x C mask among those that select `channels[b]`."""
        return strongest(self._sum_repetitions(received)[:, : self.mask_bit_count], channels)

"""The true SNR of each training sample, given the SNR that its encoder assumes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.link.channels import Channel, parse_channel
from edgejscc.link.layer import MIN_SNR_DB

# Of the mismatched samples, this fraction has an SNR that is independent of the assumed one.
INDEPENDENT_FRACTION = 0.45
MISMATCH_DEVIATION_DB = 3.0
# An independent SNR is uniform over the trained range, extended by these margins.
LOWER_MARGIN_DB, UPPER_MARGIN_DB = 4.0, 10.0
# The mean over this many fading blocks is within about 0.2 dB of the mean over any larger number.
MAX_FADING_BLOCKS = 4096


def parse_training_channel(spec: str) -> Channel:
    """Return `parse_channel(spec)`, or raise `InputError` if training cannot simulate it."""
    names = {part.partition("=")[0].strip() for part in spec.lower().split(",")}
    if unsupported := sorted(names - {"awgn", "rayleigh", "rician", "block"}):
        raise InputError(
            f"Training cannot simulate the `channel` setting '{unsupported[0]}'. "
            "Use awgn, rayleigh, rician=K_DB and block=SYMBOLS."
        )
    return parse_channel(spec)


def sample_mismatched_snr(
    assumed_snr_db: Tensor,
    fraction: float,
    snr_db_range: tuple[float, float],
    generator: torch.Generator,
) -> Tensor:
    """Return `assumed_snr_db` (shape B), with `fraction` of its values replaced at random."""
    count, device = len(assumed_snr_db), assumed_snr_db.device
    selection, position = torch.rand(2, count, generator=generator, device=device)
    error_db = MISMATCH_DEVIATION_DB * torch.randn(count, generator=generator, device=device)
    low, high = snr_db_range[0] - LOWER_MARGIN_DB, snr_db_range[1] + UPPER_MARGIN_DB
    return torch.where(
        selection < INDEPENDENT_FRACTION * fraction,
        low + (high - low) * position,
        assumed_snr_db + (selection < fraction) * error_db,
    )


def sample_faded_snr(
    snr_db: Tensor, symbol_counts: Tensor, channel: Channel, generator: torch.Generator
) -> Tensor:
    """Return the effective SNR in dB of each frame after block fading, with known gains.

    The link layer spreads each symbol over all fading blocks. After MMSE equalization, the decoder
    therefore receives white noise, whose power depends only on the gains of the frame's blocks.

    Args:
        snr_db: Shape B. The SNR at a fading gain of 1.
        symbol_counts: Shape B. The length of each frame.
        channel: The fading model. Without one, the result is `snr_db`.
        generator: The source of the gains.
    """
    if channel.k_factor is None:
        return snr_db
    shape, device = (2, len(snr_db), MAX_FADING_BLOCKS), snr_db.device
    in_phase, quadrature = torch.randn(shape, generator=generator, device=device) * math.sqrt(0.5)
    line_of_sight = math.sqrt(channel.k_factor)
    powers = ((in_phase + line_of_sight).square() + quadrature.square()) / (channel.k_factor + 1)
    block_counts = symbol_counts[:, None] / channel.block_symbols
    block_weights = (block_counts - torch.arange(MAX_FADING_BLOCKS, device=device)).clamp(0, 1)
    errors = 1 / (1 + powers * 10 ** (snr_db[:, None] / 10))
    effective_snr = (block_weights * (1 - errors)).sum(dim=1) / (block_weights * errors).sum(dim=1)
    return (10 * effective_snr.log10()).clamp_min(MIN_SNR_DB)

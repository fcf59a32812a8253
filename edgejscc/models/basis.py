"""The block DCT over bands, rows and columns, with which the image codecs are initialized."""

from __future__ import annotations

import torch
from torch import Tensor

from edgejscc.imaging.dct import make_dct_basis


def make_whitened_basis(bands: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return analysis filters, the inverse synthesis filters, and a transmit gain for each.

    The filters (N x bands x size x size) whiten partially, which keeps all coefficients in one
    numeric range. Filter times gain is proportional to deviation^-1/2, the optimal power allocation
    for a linear code over AWGN.
    """
    images, deviation = map(torch.from_numpy, make_dct_basis(bands, size))
    whitening = (deviation**-0.75)[:, None, None, None] * 0.75
    return images * whitening, images / whitening, (deviation / deviation[0]) ** 0.25

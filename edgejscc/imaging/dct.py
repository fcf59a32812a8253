"""The block DCT over bands, rows and columns, ordered by its variance in natural images."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def _make_dct_matrix(size: int) -> NDArray[np.float64]:
    index = np.arange(size)
    matrix: NDArray[np.float64] = np.cos(np.pi * index[:, None] * (index + 0.5) / size)
    return matrix / np.sqrt(np.square(matrix).sum(axis=1, keepdims=True))


def make_dct_basis(bands: int, size: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return orthonormal basis images (N x bands x size x size) and their expected deviations.

    The standard deviations follow the 1/f spectrum of natural images in 0..1, and descend.
    Across three bands, the DCT gives luma and two color differences.
    """
    spatial = _make_dct_matrix(size)
    images = np.einsum("ab,uy,vx->auvbyx", _make_dct_matrix(bands), spatial, spatial)
    cycles_per_pixel = np.arange(size) / (2 * size)
    frequency = np.hypot(cycles_per_pixel[:, None], cycles_per_pixel[None, :])
    frequency[0, 0] = 0.09 / size
    band_weight = 1 / (1 + 4.5 * np.sqrt(np.arange(bands)))
    deviation = (0.016 * band_weight[:, None, None] * frequency**-1.15).ravel()
    order = np.argsort(-deviation, kind="stable")
    images = images.reshape(-1, bands, size, size)
    return images[order].astype(np.float32), deviation[order].astype(np.float32)

"""Regions of interest and masks, which reach the allocation and the network as contrast.

Less contrast in a region gives it fewer symbols and less power. Restoring the contrast after
decoding amplifies its error by the same factor.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

# The contrast outside a region of interest. It is part of the frame format.
BACKGROUND_CONTRAST = 0.125


def find_marked_cells(mask: NDArray[Any], cell_size: int) -> NDArray[np.bool_]:
    """Return True for each cell in which the H x W (x C) `mask` has a nonzero value."""
    rows, columns = (length // cell_size for length in mask.shape[:2])
    return np.asarray(mask.reshape(rows, cell_size, columns, -1).any(axis=1).any(axis=2))


def get_roi_contrast(roi_cells: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return each cell's contrast factor: 1 in the region of interest, and less outside it."""
    return np.where(roi_cells, 1, BACKGROUND_CONTRAST).astype(np.float32)


def get_mask_contrast(valid_cells: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return 0 for the cells that can be flattened without changing a valid cell, and else 1."""
    neighborhoods = sliding_window_view(np.pad(valid_cells, 1), (3, 3))
    return np.asarray(neighborhoods.any(axis=(2, 3)), np.float32)


def scale_contrast(
    image: NDArray[np.float32],
    band_means: NDArray[Any],
    cell_contrast: NDArray[np.float32],
    inverse: bool = False,
) -> NDArray[np.float32]:
    """Scale the differences from the band means by a bilinear interpolation of `cell_contrast`.

    Args:
        image: 1 x C x H x W in 0..1, as is the result.
        band_means: Shape (C,).
        cell_contrast: The factor at the center of each cell.
        inverse: Divide by the interpolated factor instead.
    """
    size = image.shape[3], image.shape[2]
    factors = np.asarray(Image.fromarray(cell_contrast).resize(size, Image.Resampling.BILINEAR))
    means = band_means.astype(np.float32)[:, None, None]
    return np.asarray((image - means) * (1 / factors if inverse else factors) + means, np.float32)

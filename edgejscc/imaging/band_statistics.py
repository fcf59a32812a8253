"""Measures the range of each band of a raster, and the bands' covariance, in one pass."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.band_mapping import GROUP_SIZE, MAX_MAGNITUDE
from edgejscc.imaging.masks import MaskArray
from edgejscc.imaging.tiling import Window

if TYPE_CHECKING:
    from edgejscc.imaging.rasters import Raster

_WINDOW_ROWS, _WINDOW_COLUMNS = 512, 1024
# The covariance is estimated from about this many pixels.
_COVARIANCE_PIXELS = 2**18


class BandStatistics(NamedTuple):
    """Statistics of the valid samples. A band without any has the lowest value of the others.

    Attributes:
        minimums: Shape (C,).
        maximums: Shape (C,).
        covariance: C x C, of the differences between adjacent pixels, up to a factor. It is zero
            if the bands fit one group.
    """

    minimums: NDArray[np.float64]
    maximums: NDArray[np.float64]
    covariance: NDArray[np.float64]


def measure_bands(
    raster: Raster, read_mask: Callable[[Window], MaskArray] | None
) -> BandStatistics:
    """Read H x W x C `raster` by windows. `read_mask` must mark NaN and infinity as invalid.

    Raises:
        InputError: If a valid sample's magnitude exceeds `MAX_MAGNITUDE`.
    """
    height, width, bands = raster.shape
    minimums, maximums = np.full(bands, np.inf), np.full(bands, -np.inf)
    covariance, row_step = np.zeros((bands, bands)), 1 + height * width // _COVARIANCE_PIXELS
    for top, left in product(range(0, height, _WINDOW_ROWS), range(0, width, _WINDOW_COLUMNS)):
        window = slice(top, top + _WINDOW_ROWS), slice(left, left + _WINDOW_COLUMNS)
        samples, valid = raster[window], read_mask(window) if read_mask else None
        if valid is not None and not valid.all():
            samples = np.where(valid, samples, np.float32("nan"))
        # Reducing one axis at a time is several times faster. fmin and fmax skip NaN.
        np.fmin(minimums, np.fmin.reduce(np.fmin.reduce(samples)), out=minimums)
        np.fmax(maximums, np.fmax.reduce(np.fmax.reduce(samples)), out=maximums)
        if (magnitude := max(-minimums.min(), maximums.max())) > MAX_MAGNITUDE:
            raise InputError(
                f"Samples reach a magnitude of {magnitude:g}, and the limit is {MAX_MAGNITUDE:g}. "
                "If that value marks missing data, set it as the no-data value."
            )
        if bands > GROUP_SIZE:
            differences = np.diff(samples[::row_step].astype(np.float64), axis=1)
            differences = np.nan_to_num(differences, copy=False).reshape(-1, bands)
            covariance += differences.T @ differences
    is_empty = minimums > maximums
    minimums[is_empty] = maximums[is_empty] = 0 if is_empty.all() else minimums.min()
    return BandStatistics(minimums, maximums, covariance)

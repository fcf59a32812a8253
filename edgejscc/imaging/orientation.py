"""Applies an EXIF orientation to a raster that is read by windows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.tiling import Window

# The stored axes that each orientation reverses. Orientations 5 to 8 then transpose the image.
_REVERSED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class OrientedRaster:
    """The upright view of stored H x W x C samples, with the interface of a `Raster`."""

    def __init__(
        self,
        read_window: Callable[[Window], NDArray[Any]],
        stored_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        orientation: int,
    ) -> None:
        self._read_window, self._stored_shape, self.dtype = read_window, stored_shape, dtype
        self._reversed_axes = _REVERSED_AXES.get(orientation, ())
        self._is_transposed = orientation in TRANSPOSING_ORIENTATIONS
        height, width, bands = stored_shape
        self.shape = (width, height, bands) if self._is_transposed else stored_shape

    def __getitem__(self, window: Window, /) -> NDArray[Any]:
        spans = []
        for axis, span in enumerate(window[::-1] if self._is_transposed else window):
            length = self._stored_shape[axis]
            start, stop, _ = span.indices(length)
            is_reversed = axis in self._reversed_axes
            spans.append(
                slice(length - stop, length - start) if is_reversed else slice(start, stop)
            )
        pixels = np.flip(self._read_window((spans[0], spans[1])), self._reversed_axes)
        return pixels.swapaxes(0, 1) if self._is_transposed else pixels

"""Combines the estimated errors of a frame's tiles into a PSNR, without the original image."""

from __future__ import annotations

import math

from edgejscc.imaging.regions import Region
from edgejscc.link.frame import Header
from edgejscc.tasks.base import TileOutputs

# The key of a tile's estimated mean squared error, among the decoder's outputs.
ESTIMATED_MSE = "estimated_mse"


class PsnrEstimator:
    """Accumulates the estimates of the tiles of the frame with `header`, as they are decoded."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._squared_error = self._pixel_count = 0.0

    def track(self, tiles: TileOutputs) -> TileOutputs:
        """Yield `tiles` unchanged, and add each estimate, weighted by the tile's valid pixels."""
        for tile, outputs in tiles:
            if ESTIMATED_MSE in outputs:
                window, mask = (tile.rows.kept, tile.columns.kept), self._header.mask
                valid_fraction = float(mask.read(window).mean()) if mask else 1.0
                pixel_count = valid_fraction * Region.from_window(window).area
                self._squared_error += pixel_count * float(outputs[ESTIMATED_MSE])
                self._pixel_count += pixel_count
            yield tile, outputs

    def compute_psnr(self) -> float | None:
        """Return the PSNR in dB of the valid pixels so far, or None if no tile had an estimate."""
        if not self._pixel_count:
            return None
        return -10 * math.log10(self._squared_error / self._pixel_count)

"""The graph inputs of one tile at one operating point, for export and calibration."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.imaging.pixels import to_planar
from edgejscc.rate import compute_noise_power
from edgejscc.variable_rate.encoder_map import read_rate_map
from edgejscc.variable_rate.packing import TileFormat, UnpackedTile
from edgejscc.variable_rate.rate_map import make_code_mask
from edgejscc.variable_rate.tiles import TileAllocator


class SimulatedTile:
    """An H x W x C uint8 tile at `snr_db` and `cbr`, or at the lowest rate that its size allows.

    Without an allocation rule, the encoder's output sets the rate, and `min_snr_db` is as for
    `TileFormat.select`.

    Attributes:
        encoder_inputs: The float32 inputs of the encoder graph, by name.
    """

    def __init__(
        self,
        info: VariableRateInfo,
        pixels: NDArray[np.uint8],
        snr_db: float,
        cbr: float | Fraction,
        min_snr_db: float = -5,
    ) -> None:
        self._format, self._snr_db = (
            TileFormat.select(info, pixels.shape, 1, min_snr_db=min_snr_db),
            snr_db,
        )
        if info.allocation is None:
            self.encoder_inputs = {
                "image": to_planar(pixels),
                "snr_db": np.array([snr_db], np.float32),
            }
            return
        self._symbol_count = max(math.floor(cbr * pixels.size), self._format.min_symbol_count)
        self._side_information = TileAllocator(self._format, pixels, 255).allocate(
            self._symbol_count
        )
        conditioning = self._format.make_graph_inputs(
            self._side_information, self._symbol_count, snr_db, snr_db
        )
        self.encoder_inputs = {"image": to_planar(pixels), **conditioning}

    def pack(self, code: NDArray[Any]) -> NDArray[np.complex64]:
        """Return the tile's symbols, for the encoder graph's output `code`."""
        if self._format.info.allocation is None:
            self._side_information, self._symbol_count = read_rate_map(self._format, code)
        return self._format.pack(code, self._side_information, self._symbol_count)

    def make_decoder_inputs(
        self, code: NDArray[Any], rng: np.random.Generator | None = None
    ) -> dict[str, NDArray[np.float32]]:
        """Return the decoder graph's inputs. With `rng`, the payload has the channel's noise."""
        unpacked = self._format.unpack(self.pack(code))
        assert isinstance(unpacked, UnpackedTile), "noiseless side information always decodes"
        received, side_information = unpacked
        inputs = self._format.make_graph_inputs(
            side_information, self._symbol_count, self._snr_db, self._snr_db
        )
        if rng is not None:
            mask = make_code_mask(self._format.info, side_information.rate_map)
            deviation = math.sqrt(compute_noise_power(inputs["snr_db"].item()) / 2)
            deviation *= math.exp(-side_information.log_gain)
            received[0][mask] += deviation * rng.standard_normal(mask.sum(), np.float32)
        return {"code": received, **inputs}

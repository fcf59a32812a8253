"""Packs a dense code and its side information into a tile's symbols, and unpacks them.

The mechanism does not depend on what computed the rate map. `docs/variable-rate.md` specifies it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.link import fec
from edgejscc.link.frame import Symbols
from edgejscc.rate import ceil_divide
from edgejscc.variable_rate import side_information as fields
from edgejscc.variable_rate.rate_map import (
    count_values,
    make_code_mask,
    make_uniform_map,
    repeat_cells,
)
from edgejscc.variable_rate.side_information import Quantizer, SideInformation

# The least power of a side information symbol. Fewer, stronger ones leave more for the payload.
SIDE_POWER = 3
# The side information has at least 1 / this of a tile's energy, as a margin against deep fades.
_SIDE_ENERGY_DIVISOR = 25
# The smallest mean power that the side information may leave to the other symbols, as 1 / this.
_MAX_PAYLOAD_ATTENUATION = 4
# The side information decodes down to this SNR. A frame of several tiles needs all of them.
MIN_SNR_DB, MULTI_TILE_MIN_SNR_DB = -5.25, -6.0
# The `group_size` of a map that the decoder derives from the symbol count.
UNIFORM = 0
# With an allocation rule, a tile of up to this many cells scores better without a coded map.
_MAX_UNIFORM_CELLS = 8


class UnpackedTile(NamedTuple):
    """`code` is 1 x channels x rows x columns float32 at the encoder's scale, and 0 if not sent."""

    code: NDArray[np.float32]
    side_information: SideInformation


@dataclass(frozen=True)
class TileFormat:
    """The layout of each tile of a frame.

    Attributes:
        info: The model's code geometry.
        map_shape: The rows and columns of cells.
        bands: The image's band count.
        group_size: The side, in cells, of the squares that share one level; or `UNIFORM`.
        min_snr_db: The lowest channel SNR at which the side information decodes.
        has_roi: Whether the side information has a region of interest.
    """

    info: VariableRateInfo
    map_shape: tuple[int, int]
    bands: int
    group_size: int
    min_snr_db: float = MIN_SNR_DB
    has_roi: bool = False

    @staticmethod
    def select(
        info: VariableRateInfo,
        tile_shape: tuple[int, ...],
        tile_count: int,
        has_roi: bool = False,
        min_snr_db: float = -5,
    ) -> TileFormat:
        """Return the format of a frame of `tile_count` tiles of (height, width, bands).

        `min_snr_db` is the lowest trained SNR. A model with an allocation rule ignores it.
        """
        height, width, bands = tile_shape
        rows, columns = height // info.cell_size, width // info.cell_size
        if info.allocation is None:
            group_size = 1
        elif rows * columns > _MAX_UNIFORM_CELLS:
            group_size = 2
        else:
            group_size = 1 if has_roi else UNIFORM
        offset_db = 0 if info.allocation else min_snr_db - math.ceil(MIN_SNR_DB)
        min_snr_db = offset_db + (MIN_SNR_DB if tile_count == 1 else MULTI_TILE_MIN_SNR_DB)
        return TileFormat(info, (rows, columns), bands, group_size, min_snr_db, has_roi)

    @property
    def cell_count(self) -> int:
        return math.prod(self.map_shape)

    @functools.cached_property
    def side_bit_count(self) -> int:
        """The length of the side information, without its checksum."""
        return sum(quantizer.bit_count * count for quantizer, count in self._fields.values())

    @property
    def side_symbol_count(self) -> int:
        """The number of symbols that carry the side information."""
        snr_db = self.min_snr_db + 10 * math.log10(self._side_power)
        return fec.get_symbol_count(self.side_bit_count, snr_db)

    @property
    def min_symbol_count(self) -> int:
        """The fewest symbols that hold the side information and the lowest level of every cell."""
        side_count, attenuation = self.side_symbol_count, _MAX_PAYLOAD_ATTENUATION
        value_count = count_values(self.info, np.zeros(self.map_shape, np.intp))
        for_energy = ceil_divide((attenuation * self._side_power - 1) * side_count, attenuation - 1)
        return max(side_count + ceil_divide(value_count, 2), for_energy)

    def get_value_budget(self, symbol_count: int) -> int:
        """Return the number of real code values that fit in a tile of `symbol_count` symbols."""
        return 2 * (symbol_count - self.side_symbol_count)

    def compute_payload_power(self, value_count: int, symbol_count: int) -> float:
        """Return the mean symbol power of `value_count` code values in a unit-power tile."""
        payload_energy = symbol_count - self._get_side_energy(symbol_count)
        return 2 * payload_energy / max(value_count, 1)

    def compute_payload_snr(self, snr_db: float, value_count: int, symbol_count: int) -> float:
        """Return the payload's SNR in dB, on a channel whose SNR is `snr_db`."""
        return snr_db + 10 * math.log10(self.compute_payload_power(value_count, symbol_count))

    def make_graph_inputs(
        self,
        side_information: SideInformation,
        symbol_count: int,
        assumed_snr_db: float,
        snr_db: float,
    ) -> dict[str, NDArray[np.float32]]:
        """Return the inputs of either graph, other than `image` and `code`.

        Args:
            side_information: As the receiver decodes it.
            symbol_count: The length of the tile.
            assumed_snr_db: The channel SNR that the encoder assumes.
            snr_db: The true channel SNR for the decoder, or `assumed_snr_db` for the encoder.
        """
        value_count = count_values(self.info, side_information.rate_map)
        inputs: dict[str, Any] = {
            "snr_db": self.compute_payload_snr(snr_db, value_count, symbol_count),
            "assumed_snr_db": self.compute_payload_snr(assumed_snr_db, value_count, symbol_count),
            "rate_map": side_information.rate_map[None],
            "log_threshold": side_information.log_threshold,
            "log_gain": side_information.log_gain,
            "band_means": side_information.band_means,
        }
        return {
            name: np.array([value], np.float32)
            for name, value in inputs.items()
            if value is not None
        }

    def make_example(self, symbol_count: int) -> SideInformation:
        """Return valid side information for `symbol_count` symbols, with one level everywhere."""
        rate_map = make_uniform_map(self.info, self.map_shape, self.get_value_budget(symbol_count))
        return SideInformation(
            rate_map if self.group_size == UNIFORM else np.full_like(rate_map, rate_map.min()),
            band_means=np.full(self.bands, 0.5),
            statistics=np.full(fields.STATISTIC_COUNT, fields.STATISTIC.high),
        )

    def pack(
        self, code: NDArray[Any], side_information: SideInformation, symbol_count: int
    ) -> Symbols:
        """Return `symbol_count` symbols of unit mean power.

        Args:
            code: The encoder's output, 1 x channels x rows x columns, at any scale.
            side_information: Its `log_gain` is ignored. Its map must fit `get_value_budget`.
            symbol_count: At least `min_symbol_count`. Symbols that the map leaves unused are 0.
        """
        mask = make_code_mask(self.info, side_information.rate_map)
        values = code[0, : len(mask)][mask]
        energy = float(np.einsum("i,i->", values, values, dtype=np.float64))
        gain = math.sqrt(max(values.size, 1) / 2 / max(energy, 1e-20))
        amplitude = gain * math.sqrt(self.compute_payload_power(values.size, symbol_count))
        payload = np.zeros(self.get_value_budget(symbol_count), np.float32)
        np.multiply(values, np.float32(amplitude), out=payload[: values.size])
        bits = self._serialize(dataclasses.replace(side_information, log_gain=math.log(gain)))
        symbols, is_side = np.empty(symbol_count, np.complex64), self._make_side_mask(symbol_count)
        side_power = self._get_side_energy(symbol_count) / self.side_symbol_count
        symbols[is_side] = math.sqrt(side_power) * fec.encode_bits(bits, self.side_symbol_count)
        symbols[~is_side] = payload.view(np.complex64)
        return symbols

    def unpack(self, symbols: Symbols) -> UnpackedTile | None:
        """Invert `pack`. Return None if the side information fails its checksum or is invalid."""
        if symbols.size < self.min_symbol_count:
            return None
        bits = fec.decode_bits(symbols[self._make_side_mask(symbols.size)], self.side_bit_count)
        value_budget = self.get_value_budget(symbols.size)
        if bits is None or (side_information := self._parse(bits, value_budget)) is None:
            return None
        rate_map = side_information.rate_map
        value_count = count_values(self.info, rate_map)
        power = self.compute_payload_power(value_count, symbols.size)
        scale = np.float32(math.exp(-side_information.log_gain) / math.sqrt(power))
        payload = self.get_payload(symbols).view(np.float32)
        mask = make_code_mask(self.info, rate_map)
        code = np.zeros(mask.shape, np.float32)
        code[mask] = payload[:value_count] * scale
        return UnpackedTile(code[None], side_information)

    def get_payload(self, symbols: Symbols) -> Symbols:
        """Return a tile's symbols without those of its side information."""
        return symbols[~self._make_side_mask(symbols.size)].astype(np.complex64, copy=False)

    @property
    def _side_power(self) -> int:
        """A map from the encoder is long, so a boost would lower the payload's SNR noticeably."""
        return SIDE_POWER if self.info.allocation else 1

    def _get_side_energy(self, symbol_count: int) -> int:
        return max(self._side_power * self.side_symbol_count, symbol_count // _SIDE_ENERGY_DIVISOR)

    def _make_side_mask(self, symbol_count: int) -> NDArray[np.bool_]:
        """The side information is spread evenly, so that a burst erases only its share."""
        is_side, side_count = np.zeros(symbol_count, bool), self.side_symbol_count
        is_side[np.arange(side_count, dtype=np.int64) * symbol_count // side_count] = True
        return is_side

    @property
    def _group_shape(self) -> tuple[int, ...]:
        return tuple(ceil_divide(length, self.group_size) for length in self.map_shape)

    @functools.cached_property
    def _fields(self) -> dict[str, tuple[Quantizer, int]]:
        """The quantizer and the value count of each transmitted field of `SideInformation`."""
        layout = {"log_gain": (fields.LOG_GAIN, 1)}
        if self.group_size != UNIFORM:
            level_quantizer = Quantizer.for_integers(len(self.info.channel_counts))
            layout["rate_map"] = (level_quantizer, math.prod(self._group_shape))
        if self.info.allocation:
            layout["log_threshold"] = (fields.LOG_THRESHOLD, 1)
            layout["band_means"] = (fields.BAND_MEAN, self.bands)
            layout["statistics"] = (fields.STATISTIC, fields.STATISTIC_COUNT)
            layout["is_constant"] = (fields.FLAG, 1)
        if self.has_roi:
            layout["roi_cells"] = (fields.FLAG, self.cell_count)
        return layout

    def _serialize(self, side_information: SideInformation) -> NDArray[np.uint8]:
        step = self.group_size or 1
        values = vars(side_information) | {"rate_map": side_information.rate_map[::step, ::step]}
        return np.concatenate(
            [quantizer.encode(values[name]) for name, (quantizer, _) in self._fields.items()]
        )

    def _parse(self, bits: NDArray[np.uint8], value_budget: int) -> SideInformation | None:
        values, start = {}, 0
        for name, (quantizer, count) in self._fields.items():
            values[name] = quantizer.decode(bits[start : start + count * quantizer.bit_count])
            start += count * quantizer.bit_count
        if self.group_size == UNIFORM:
            rate_map = make_uniform_map(self.info, self.map_shape, value_budget)
        else:
            levels = values["rate_map"].astype(np.intp).reshape(self._group_shape)
            rate_map = repeat_cells(levels, self.group_size, self.map_shape)
        has_valid_levels = rate_map.max() < len(self.info.channel_counts)
        if not has_valid_levels or count_values(self.info, rate_map) > value_budget:
            return None
        return SideInformation(
            rate_map,
            float(values["log_gain"][0]),
            float(values.get("log_threshold", [0])[0]),
            values.get("band_means"),
            values.get("statistics"),
            bool(values.get("is_constant", [0])[0]),
            values["roi_cells"].reshape(self.map_shape) > 0 if self.has_roi else None,
        )

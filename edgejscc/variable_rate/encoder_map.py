"""Tiles of a model without an allocation rule, whose encoder graph selects the rate map.

That graph's `code` has one more channel than the decoder's. It holds each position's level.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.rate import ceil_divide
from edgejscc.variable_rate.packing import TileFormat
from edgejscc.variable_rate.rate_map import RateMap, count_values
from edgejscc.variable_rate.side_information import SideInformation


def count_tile_symbols(tile_format: TileFormat, rate_map: RateMap) -> int:
    """Return the length of a tile that holds `rate_map` and the values that it selects."""
    payload_count = ceil_divide(count_values(tile_format.info, rate_map), 2)
    return max(tile_format.side_symbol_count + payload_count, tile_format.min_symbol_count)


def read_rate_map(tile_format: TileFormat, code: NDArray[Any]) -> tuple[SideInformation, int]:
    """Return the side information in the encoder graph's `code`, and the tile's symbol count."""
    max_level = len(tile_format.info.channel_counts) - 1
    rate_map = np.rint(code[0, -1]).clip(0, max_level).astype(np.intp)
    return SideInformation(rate_map), count_tile_symbols(tile_format, rate_map)

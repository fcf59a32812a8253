"""Helpers for the outputs of commands: path checks, report fields and progress messages."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from edgejscc.imaging.rasters import GRAY_KEY
from edgejscc.link.channels import compute_airtime
from edgejscc.link.frame import Header
from edgejscc.link.modem.framing import FrameLayout
from edgejscc.link.orbit import SatellitePass
from edgejscc.link.transceiver import count_mask_symbols
from edgejscc.output_guard import OutputGuard

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
# The JSON object that a command prints and saves for one frame.
Report = dict[str, Any]


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Raise `InputError`, before a long run, for named `outputs` that `OutputGuard` rejects."""
    if named_outputs := list(filter(None, outputs)):
        OutputGuard(inputs, named_outputs)


def make_rate_report(
    header: Header,
    transmitted_symbol_count: int,
    symbol_rate: float | None,
    orbit: SatellitePass | None = None,
    layout: FrameLayout | None = None,
) -> Report:
    """Return a report's rate fields. The achieved CBR counts every symbol, and the mask.

    Args:
        header: The frame's parameters.
        transmitted_symbol_count: The payload, synchronization, pilots and padding.
        symbol_rate: Symbols per second. None omits the airtime fields.
        orbit: As for `compute_airtime`.
        layout: That of a version 2 frame.
    """
    mask_symbol_count = count_mask_symbols(header, layout)
    total_count = transmitted_symbol_count + mask_symbol_count
    band_count = 1 if header.metadata.get(GRAY_KEY) else header.shape[2]
    return {
        "cbr": str(header.cbr),
        "symbols": header.symbol_count,
        "air_symbols": transmitted_symbol_count,
        "sync_symbols": layout.sync_count * layout.sync_length if layout else 0,
        "mask_symbols": mask_symbol_count,
        "achieved_cbr": total_count / (math.prod(header.shape[:2]) * band_count),
        **(compute_airtime(total_count, symbol_rate, orbit) if symbol_rate else {}),
    }


def log_tile_progress(tiles: Iterable[Item], name: str, tile_count: int) -> Iterator[Item]:
    """Yield `tiles`, and log each one's number for the file `name` if there are several."""
    for number, tile in enumerate(tiles, 1):
        if tile_count > 1:
            logger.info("%s: tile %d of %d", name, number, tile_count)
        yield tile

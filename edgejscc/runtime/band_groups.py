"""Runs a frame with a `BandMapping` as one ordinary frame for each group of bands.

A tile's symbols are those of its groups, concatenated, so the link layer sees no difference.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.imaging.adaptation import ConvertedRaster
from edgejscc.imaging.band_mapping import MAPPING_KEY, MAX_LEVEL, BandMapping, list_channel_bands
from edgejscc.imaging.masks import ValidityMask
from edgejscc.imaging.rasters import Raster
from edgejscc.imaging.tiling import Window
from edgejscc.link.frame import Header, ReceivedTile
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.psnr_estimate import ESTIMATED_MSE
from edgejscc.tasks.reconstruction.task import RESTORED_SAMPLES

RunTile = Callable[[Header, ReceivedTile], "Arrays | None"]


def make_group_headers(header: Header, channel_count: int, with_mask: bool = False) -> list[Header]:
    """Return each group's header: a uint16 image with the model's `channel_count` bands.

    Raises:
        InputError: If the mapping does not fit the model or the frame's symbol counts.
    """
    mapping, shape = cast(BandMapping, header.mapping), (*header.shape[:2], channel_count)
    group_count, totals = len(mapping.groups), header.tile_symbol_counts
    counts = mapping.symbol_counts or tuple(
        tuple((total + index) // group_count for total in totals) for index in range(group_count)
    )
    if (
        max(map(len, mapping.groups)) > channel_count
        or list(map(len, counts)) != [len(totals)] * group_count
        or tuple(map(sum, zip(*counts, strict=True))) != totals
        or min(map(min, counts)) < 0
    ):
        raise InputError(
            f"Invalid header: {MAPPING_KEY} must have groups of at most {channel_count} bands, "
            "whose symbol counts sum to each tile's."
        )
    return [
        Header(
            header.pair_id,
            shape,
            header.tiling,
            Fraction(sum(group_counts), math.prod(shape)),
            header.snr_db,
            _encode_group_mask(header, group, shape) if with_mask else {},
            bits=16,
            white_level=MAX_LEVEL,
            symbol_counts=group_counts if header.symbol_counts or mapping.symbol_counts else (),
        )
        for group, group_counts in zip(mapping.groups, counts, strict=True)
    ]


def _encode_group_mask(
    header: Header, group: Sequence[int], shape: tuple[int, ...]
) -> dict[str, Any]:
    if not (mask := header.mask) or not mask.strips:
        return {}
    bands = list_channel_bands(group, shape[2])
    return ValidityMask.encode(shape, lambda window: mask.read(window)[..., bands]).to_metadata()


def assign_symbol_counts(header: Header, counts: Sequence[int]) -> Header:
    """Return `header` with `counts`, which has one item for each group of each tile in turn."""
    if (mapping := header.mapping) is None or header.group_count == 1:
        return dataclasses.replace(header, symbol_counts=tuple(counts))
    by_group = tuple(tuple(counts[i :: header.group_count]) for i in range(header.group_count))
    metadata = header.metadata | dataclasses.replace(mapping, symbol_counts=by_group).to_metadata()
    totals = tuple(map(sum, zip(*by_group, strict=True)))
    return dataclasses.replace(header, metadata=metadata, symbol_counts=totals)


class _CachedRaster:
    """Keeps the last window of `source`, which every group reads in turn."""

    def __init__(self, source: Raster) -> None:
        self._source, self.shape, self.dtype = source, source.shape, source.dtype
        self._window: Window | None = None
        self._samples: NDArray[Any] = np.empty(0)

    def __getitem__(self, window: Window, /) -> NDArray[Any]:
        if window != self._window:
            self._window, self._samples = window, self._source[window]
        return self._samples


def split_groups(
    image: Raster, header: Header, channel_count: int, with_mask: bool
) -> list[tuple[Raster, Header]]:
    """Return the model's input and the header of each group. Without a mapping, there is one."""
    if (mapping := header.mapping) is None:
        return [(image, header)]
    source, groups = _CachedRaster(image), []
    headers = make_group_headers(header, channel_count, with_mask)
    for group, group_header in zip(mapping.groups, headers, strict=True):
        extract = functools.partial(mapping.extract_group, group=group, channel_count=channel_count)
        raster: Raster = ConvertedRaster(source, extract, group_header.shape, group_header.dtype)
        groups.append((raster, group_header))
    return groups


def decode_groups(
    run_tile: RunTile,
    header: Header,
    group_headers: Sequence[Header],
    tile_index: int,
    tile: ReceivedTile,
) -> Arrays | None:
    """Call `run_tile` on each group of `tile`, and return the samples in the image's own type.

    Returns None if `run_tile` does for any group.
    """
    mapping, tiling = cast(BandMapping, header.mapping), header.tiling
    samples = np.empty((tiling.height, tiling.width, header.shape[2]), header.dtype)
    start, estimates = 0, []
    for group, group_header in zip(mapping.groups, group_headers, strict=True):
        stop = start + group_header.tile_symbol_counts[tile_index]
        outputs = run_tile(group_header, tile._replace(symbols=tile.symbols[start:stop]))
        if outputs is None:
            return None
        if np.isnan(outputs["image"].min()):
            raise EdgeJsccError("The decoder overflowed. Check the symbols' scale, or use fp32.")
        mapping.restore_group(outputs["image"][0], group, samples)
        if ESTIMATED_MSE in outputs:
            estimates.append(mapping.get_error_weight(group) * float(outputs[ESTIMATED_MSE]))
        start = stop
    return {RESTORED_SAMPLES: samples} | (
        {ESTIMATED_MSE: np.array(sum(estimates))} if estimates else {}
    )

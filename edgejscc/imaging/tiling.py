"""Divides an image into tiles of equal size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from edgejscc.rate import ceil_divide

MAX_SINGLE_TILE = 2048
SCENE_TILE = 1024
SCENE_OVERLAP = 8
# The (height, width) of a Kodak image: the default for cost reports and TensorRT profiles.
DEFAULT_IMAGE_SIZE = (512, 768)
# Rows and columns of an image.
Window = tuple[slice, slice]


class Span(NamedTuple):
    """One axis of a tile. It is read from `source`, and gives the output pixels in `kept`."""

    source: slice
    kept: slice


class Tile(NamedTuple):
    """The row and column spans of one tile, in image coordinates."""

    rows: Span
    columns: Span


def _count_tiles(length: int, tile_size: int, overlap: int) -> int:
    return 1 if length <= tile_size else ceil_divide(length - overlap, tile_size - overlap)


def _make_spans(length: int, tile_size: int, overlap: int) -> list[Span]:
    """Space the tiles evenly. The boundary between neighbors is the middle of their overlap."""
    count = _count_tiles(length, tile_size, overlap)
    starts = [index * (length - tile_size) // max(1, count - 1) for index in range(count)]
    boundaries = [0, *((a + tile_size + b) // 2 for a, b in pairwise(starts)), length]
    return [
        Span(
            slice(start, min(start + tile_size, length)),
            slice(boundaries[index], boundaries[index + 1]),
        )
        for index, start in enumerate(starts)
    ]


@dataclass(frozen=True)
class Tiling:
    """Tiles of `height` x `width` in row order, which overlap by at least `overlap` pixels.

    Only an image that is smaller than the tile is padded, at the bottom and the right.
    """

    height: int
    width: int
    overlap: int = 0

    @staticmethod
    def for_dynamic_shape(height: int, width: int, stride: int, group_count: int = 1) -> Tiling:
        """Return the tiling with the least padding whose sizes are multiples of `stride`.

        With a `group_count` of several band groups, tiles are smaller, which bounds their memory.
        """
        divisor = 1 if group_count == 1 else 2 if group_count <= 8 else 4
        is_single_tile = max(height, width) <= (
            SCENE_TILE // divisor if divisor > 1 else MAX_SINGLE_TILE
        )
        max_size, overlap = (MAX_SINGLE_TILE, 0) if is_single_tile else (SCENE_TILE, SCENE_OVERLAP)
        max_size //= divisor

        def compute_tile_size(length: int) -> int:
            count = _count_tiles(length, max_size, overlap)
            return ceil_divide(length + (count - 1) * overlap, count * stride) * stride

        return Tiling(compute_tile_size(height), compute_tile_size(width), overlap)

    @staticmethod
    def for_fixed_shape(height: int, width: int, tile: tuple[int, int]) -> Tiling:
        """Return a tiling of size `tile`, with overlap unless that adds over 10 % more tiles."""
        adjacent = Tiling(*tile)
        if min(tile) < 2 * SCENE_OVERLAP or adjacent.count(height, width) == 1:
            return adjacent
        overlapping = Tiling(*tile, SCENE_OVERLAP)
        is_affordable = overlapping.count(height, width) <= 1.1 * adjacent.count(height, width)
        return overlapping if is_affordable else adjacent

    def count(self, height: int, width: int) -> int:
        """Return the number of tiles of an image of `height` x `width` pixels."""
        return _count_tiles(height, self.height, self.overlap) * _count_tiles(
            width, self.width, self.overlap
        )

    def tiles(self, height: int, width: int) -> Iterator[Tile]:
        """Yield the tiles of an image of `height` x `width` pixels in row order."""
        columns = _make_spans(width, self.width, self.overlap)
        for rows in _make_spans(height, self.height, self.overlap):
            yield from (Tile(rows, span) for span in columns)

"""Blends overlapping tiles with a linear cross-fade, buffering only their border strips."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.tiling import Span, Tile, Window


def get_output_window(tile: Tile, shape: tuple[int, ...], overlap: int) -> Window:
    """Return the window that `blend_tiles` yields for `tile`. With `overlap` 0, that is `kept`."""
    rows, columns = (
        slice(
            max(0, span.kept.start - overlap // 2),
            length if span.kept.stop == length else span.kept.stop - overlap // 2,
        )
        for span, length in zip(tile, shape, strict=False)
    )
    return rows, columns


def blend_tiles(
    tiles: Iterable[tuple[Tile, NDArray[Any]]], shape: tuple[int, ...], overlap: int
) -> Iterator[tuple[Window, NDArray[Any]]]:
    """Yield non-overlapping windows of the image with their blended pixels.

    Args:
        tiles: Tiles in row order with their H x W x C pixels, which are modified in place.
            Any tile may be missing.
        shape: The shape of the image, starting with its height and width.
        overlap: The width of the cross-fade in pixels.
    """
    margin = overlap // 2
    # Border strips to blend with a later tile, by axis and by top left corner in the image.
    pending_strips: dict[tuple[int, int, int], NDArray[Any]] = {}
    for tile, pixels in tiles:
        rows = _extend_span(tile.rows, margin, shape[0])
        pixels = pixels[rows, _extend_span(tile.columns, margin, shape[1])]
        corner = [max(0, span.kept.start - margin) for span in tile]
        for axis in (1, 0) if margin else ():
            view = pixels.swapaxes(0, axis)
            if (previous := pending_strips.pop((axis, corner[0], corner[1]), None)) is not None:
                ramp = (np.arange(2 * margin, dtype=np.float32)[:, None, None] + 0.5) / (2 * margin)
                blended = ramp * view[: 2 * margin] + (1 - ramp) * previous
                view[: 2 * margin] = blended if view.dtype.kind == "f" else np.rint(blended)
            if tile[axis].kept.stop < shape[axis]:
                next_corner = corner.copy()
                next_corner[axis] = tile[axis].kept.stop - margin
                pending_strips[axis, next_corner[0], next_corner[1]] = view[-2 * margin :].copy()
                pixels = view[: -2 * margin].swapaxes(0, axis)
        (top, left), (height, width) = corner, pixels.shape[:2]
        yield (slice(top, top + height), slice(left, left + width)), pixels


def _extend_span(span: Span, margin: int, length: int) -> slice:
    """Return `span.kept` extended by `margin` toward each neighbor, in tile coordinates."""
    start, stop = max(0, span.kept.start - margin), min(length, span.kept.stop + margin)
    return slice(start - span.source.start, stop - span.source.start)

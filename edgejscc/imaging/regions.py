"""Rectangles of an image for which no tile was received."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from edgejscc.imaging.tiling import Window


class Region(NamedTuple):
    """Pixel coordinates from the top left corner. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @staticmethod
    def from_window(window: Window) -> Region:
        """Convert row and column slices, which must have explicit bounds."""
        rows, columns = window
        return Region(columns.start, rows.start, columns.stop, rows.stop)

    @property
    def window(self) -> Window:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def area(self) -> int:
        return (self.right - self.left) * (self.bottom - self.top)


def merge_regions(regions: Iterable[Region]) -> tuple[Region, ...]:
    """Join disjoint `regions`, given in row order, that share a whole edge."""
    runs: list[Region] = []
    for region in regions:
        if runs and runs[-1][1:] == (region.top, region.left, region.bottom):
            region = region._replace(left=runs.pop().left)
        runs.append(region)
    by_bottom_edge: dict[tuple[int, int, int], Region] = {}
    for run in runs:
        above = by_bottom_edge.pop((run.left, run.right, run.top), run)
        by_bottom_edge[run.left, run.right, run.bottom] = run._replace(top=above.top)
    return tuple(sorted(by_bottom_edge.values(), key=lambda region: (region.top, region.left)))


def regions_to_json(regions: Iterable[Region]) -> list[dict[str, list[int]]]:
    """Return each region's `box`, as x1, y1, x2, y2 like that of a detected object."""
    return [{"box": list(region)} for region in regions]

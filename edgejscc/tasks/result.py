"""The result of decoding a frame: its value and its lost regions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.blending import get_output_window
from edgejscc.imaging.masks import MaskArray
from edgejscc.imaging.regions import Region, merge_regions
from edgejscc.imaging.tiling import Window
from edgejscc.link.frame import Header

ValueT = TypeVar("ValueT")


@dataclass(frozen=True, eq=False)
class DecodeResult(Generic[ValueT]):
    """A decoded frame.

    Attributes:
        value: An H x W x C image, a `Classification` or `Detections`.
        header: The frame's header.
        lost_regions: The rectangles of `header.shape` for which no tile was received.
        estimated_psnr_db: Of the received, valid samples, if the model can estimate it.
    """

    value: ValueT
    header: Header
    lost_regions: tuple[Region, ...] = ()
    estimated_psnr_db: float | None = None

    @property
    def warnings(self) -> list[str]:
        return describe_loss(self.header, self.lost_regions)

    def get_valid_mask(self) -> MaskArray:
        """Return H x W x C bool, True for samples that were valid in the source and received."""
        mask = self.header.mask
        valid = np.ones(self.header.shape, bool) if mask is None else mask.read()
        for region in self.lost_regions:
            valid[region.window] = False
        return valid


class WrittenResult(NamedTuple):
    """What a report needs of a frame that was decoded to a file.

    `notes` cover the lost tiles and what the file format cannot store. `summary` describes a
    prediction in one line, and is None for an image.
    """

    lost_regions: tuple[Region, ...]
    notes: list[str]
    summary: str | None = None


def describe_loss(header: Header, lost_regions: Sequence[Region]) -> list[str]:
    """Return a warning with the lost fraction of the image, or none for a complete frame."""
    fraction = sum(region.area for region in lost_regions) / (header.shape[0] * header.shape[1])
    return [f"Tiles were lost: {fraction:.1%} of the image was not received."] if fraction else []


class LossTracker:
    """Records the decoded windows of a frame, to find the regions whose tiles were lost.

    `overlap` is the width of the cross-fade between tiles in pixels, or 0 without one.
    """

    def __init__(self, header: Header, overlap: int) -> None:
        self._header, self._overlap = header, overlap
        self._received: set[Region] = set()

    def add(self, window: Window) -> None:
        """Record that `window` was decoded."""
        self._received.add(Region.from_window(window))

    def track(
        self, windows: Iterable[tuple[Window, NDArray[Any]]]
    ) -> Iterator[tuple[Window, NDArray[Any]]]:
        """Yield each (window, pixels) pair of `windows`, and record its window."""
        for window, pixels in windows:
            self.add(window)
            yield window, pixels

    def get_lost_regions(self) -> tuple[Region, ...]:
        """Return the merged regions of the tiles whose windows have not been recorded."""
        shape = self._header.shape
        tiles = self._header.tiling.tiles(*shape[:2])
        regions = (Region.from_window(get_output_window(t, shape, self._overlap)) for t in tiles)
        return merge_regions(region for region in regions if region not in self._received)

"""The masks of files that Pillow reads and writes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from edgejscc.imaging.masks import MaskArray
from edgejscc.imaging.pillow_files import open_pillow_image

ALPHA_SUFFIXES = frozenset({".png", ".webp", ".tif", ".tiff", ".jp2"})
# Content with a higher mean 8-bit level would be unreadable on white.
_MAX_LEVEL_ON_WHITE = 224


def read_alpha_mask(path: Path) -> MaskArray | None:
    """Return H x W x 1 bool in EXIF orientation, True where alpha > 0, or None without alpha."""
    with open_pillow_image(path) as image:
        if not image.has_transparency_data:
            return None
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image.convert("RGBA"))[..., 3:] > 0


def select_background(pixels: NDArray[Any], is_visible: MaskArray) -> int:
    """Return the level to show behind H x W x C uint8 `pixels`: 255, or 0 if they are white."""
    is_white = is_visible.any() and pixels.mean(where=is_visible) > _MAX_LEVEL_ON_WHITE
    return 0 if is_white else 255

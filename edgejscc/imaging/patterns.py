"""Test images. No shipped model was trained or calibrated on them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import import_optional

# Public-domain and CC0 photographs that come inside scikit-image's wheel.
SAMPLE_PHOTOS = ("astronaut", "coffee", "chelsea", "rocket")


def load_sample_photo(name: str) -> NDArray[np.uint8]:
    """Return the photograph `name`, one of `SAMPLE_PHOTOS`, as H x W x 3 uint8."""
    return np.asarray(getattr(import_optional("skimage.data", "export"), name)())


def make_test_pattern(height: int, width: int, bands: int) -> NDArray[np.uint8]:
    """Return H x W x C uint8 ramps, rings and edges, asymmetric in both axes and the bands."""
    y, x, band = np.ogrid[:height, :width, :bands]
    ramps = 0.2 * np.sin(x / 23 + band) + 0.1 * np.cos(y / 13 - 2 * band)
    rings = 0.08 * np.sin(40 * np.sin(np.hypot(x - 9, 1.4 * y) / 50))
    edges = 0.15 * ((x // 19 + y // 11) % 3 == 0)
    return np.rint(255 * (0.45 + ramps + rings + edges).clip(0, 1)).astype(np.uint8)

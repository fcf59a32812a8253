"""Synthetic scenes with known objects, for checks that run without a data set."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from edgejscc.tasks.detection.geometry import Floats, rectangles_to_corners

CELL_SIZE = 64


def render_speckled_image(
    height: int, width: int, corners: Floats, seed: int = 0
) -> NDArray[np.uint8]:
    """Return H x W x 1: bright N x 4 x (x, y) boxes on a dark background, with radar speckle."""
    from PIL import Image, ImageDraw  # slow to import, because of its font support

    image = Image.new("L", (width, height), 25)
    for box in corners:
        ImageDraw.Draw(image).polygon((box - 0.5).ravel().tolist(), 230)
    speckle = np.random.default_rng(seed).gamma(6, 1 / 6, (height, width))
    return (np.asarray(image) * speckle).clip(0, 255).astype(np.uint8)[..., None]


def make_speckled_scene(height: int, width: int, seed: int) -> tuple[NDArray[np.uint8], Floats]:
    """Return an H x W x 1 image with a bar in every second grid cell, and the bars' corners."""
    rng = np.random.default_rng(seed)
    cells = np.argwhere(np.ones((max(1, width // CELL_SIZE), max(1, height // CELL_SIZE))))
    cells = rng.permutation(cells)[::2]
    bars = rng.uniform((24, 24, 24, 9, -1.57), (40, 40, 44, 14, 1.57), (len(cells), 5))
    bars[:, :2] += CELL_SIZE * cells
    corners = rectangles_to_corners(bars)
    return render_speckled_image(height, width, corners, seed), corners

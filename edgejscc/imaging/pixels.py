"""Conversions between stored pixels (H x W x C integers) and graph tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from edgejscc.errors import EdgeJsccError


def to_planar(pixels: NDArray[Any], white_level: int = 255) -> NDArray[np.float32]:
    """Convert H x W x C integers in 0..`white_level` to 1 x C x H x W float32 in 0..1.

    Samples above `white_level` are clipped.
    """
    planar = np.ascontiguousarray(pixels.transpose(2, 0, 1))[None].astype(np.float32)
    planar *= np.float32(1 / white_level)
    if white_level < np.iinfo(pixels.dtype).max:
        np.minimum(planar, 1, out=planar)
    return planar


def from_planar(
    planar: NDArray[np.float32], white_level: int = 255, dtype: DTypeLike = np.uint8
) -> NDArray[Any]:
    """Convert 1 x C x H x W float32 in 0..1 to H x W x C `dtype`, clipped to 0..`white_level`.

    Raises:
        EdgeJsccError: If `planar` contains NaN.
    """
    values = planar[0] * np.float32(white_level)
    if np.isnan(values.min()):
        raise EdgeJsccError("The decoder overflowed. Check the symbols' scale, or use fp32.")
    np.rint(np.clip(values, 0, white_level, out=values), out=values)
    pixels = np.empty((*values.shape[1:], len(values)), dtype)
    # Copying band by band is several times faster than one transposed copy.
    for band, plane in enumerate(values):
        pixels[..., band] = plane
    return pixels


def to_8_bits(pixels: NDArray[Any], white_level: int) -> NDArray[np.uint8]:
    """Scale uint8 or uint16 `pixels` from 0..`white_level` to uint8, clipping larger values."""
    if pixels.dtype == np.uint8 and white_level == 255:
        return pixels
    values = np.arange(np.iinfo(pixels.dtype).max + 1) * (255 / white_level)
    return np.rint(values.clip(max=255)).astype(np.uint8)[pixels]


def resize_image(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize H x W x C uint8 `image` bicubically, without preserving its aspect ratio."""
    if image.shape[:2] == (height, width):
        return image
    bands = (Image.fromarray(image[..., band]) for band in range(image.shape[2]))
    resized = (band.resize((width, height), Image.Resampling.BICUBIC) for band in bands)
    return np.dstack([np.asarray(band) for band in resized])

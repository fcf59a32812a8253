"""Regions of interest: rasters in which any nonzero sample marks its pixel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgejscc.errors import InputError
from edgejscc.imaging.deep_images import read_deep_image
from edgejscc.imaging.io import is_pillow_image, read_pillow_image
from edgejscc.imaging.masks import iterate_strips
from edgejscc.imaging.rasters import Raster
from edgejscc.imaging.transparency import read_alpha_mask


@contextmanager
def open_roi(path: Path | None) -> Iterator[Raster | None]:
    """Open a gray or color image file, or yield None. A large TIFF is read by windows."""
    if path is None:
        yield None
    elif is_pillow_image(path, 1) or is_pillow_image(path, 3):
        deep_image = read_deep_image(path)
        samples = deep_image.samples if deep_image else read_pillow_image(path)[0]
        is_visible = None if deep_image else read_alpha_mask(path)
        yield samples if is_visible is None else samples * is_visible
    else:
        from edgejscc.imaging.geotiff import open_raster

        with open_raster(path, 1, [1]) as raster:
            yield raster


def validate_roi(roi: Raster, image_shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `roi` has the height and width of the image, and marks a pixel."""
    if len(roi.shape) not in (2, 3) or roi.shape[:2] != image_shape[:2]:
        size = "x".join(map(str, roi.shape[:2] if len(roi.shape) == 3 else roi.shape))
        raise InputError(
            f"`roi` is {size}, but the image is {image_shape[0]}x{image_shape[1]} "
            "(height x width). Use a mask of the image's size."
        )
    if not any(roi[window].any() for window in iterate_strips(roi.shape)):
        raise InputError("`roi` is 0 everywhere. Mark the region of interest with nonzero values.")

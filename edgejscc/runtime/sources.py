"""Opens image files with a model's band count and white level."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from edgejscc.bundle import Manifest
from edgejscc.enums import TaskType
from edgejscc.errors import InputError
from edgejscc.imaging.adaptation import adapt_scene
from edgejscc.imaging.rasters import Scene, SourceImage, open_scene
from edgejscc.imaging.raw_video import VideoFrame


def open_source(
    path: str | Path | VideoFrame,
    manifest: Manifest,
    white_level: int | None = None,
    bands: Sequence[int] | None = None,
) -> AbstractContextManager[Scene]:
    """Open an image file for `Encoder.stream`, as a context manager.

    Args:
        path: The image file, or a frame in memory. A TIFF is read incrementally.
        manifest: The model's manifest.
        white_level: The sample value that is normalized to 1. The default is the model's for
            uint16 data. Without one, samples other than uint8 are scaled by their own range.
        bands: The file's bands to read, numbered from 1.
    """
    trained_level, is_codec = (
        manifest.model_info.white_level,
        manifest.output == TaskType.RECONSTRUCTION,
    )
    if isinstance(path, VideoFrame):
        pixels, band_count = path.pixels, path.pixels.shape[2]
        if bands:
            if not 1 <= min(bands) <= max(bands) <= band_count:
                raise InputError(f"`bands` must be 1 to {band_count}, not {list(bands)}.")
            pixels = pixels[..., [band - 1 for band in bands]]
        return nullcontext(
            adapt_scene(
                Scene(pixels), manifest.bands, white_level, trained_level, is_codec, path.name
            )
        )
    return open_scene(path, manifest.bands, white_level, bands, trained_level, is_codec)


def read_source(
    path: str | Path,
    manifest: Manifest,
    white_level: int | None = None,
    bands: Sequence[int] | None = None,
) -> SourceImage:
    """Read a complete image into memory. The arguments are those of `open_source`."""
    with open_source(path, manifest, white_level, bands) as scene:
        return SourceImage(
            scene.read(), scene.white_level, scene.build_frame_metadata(), scene.notes
        )

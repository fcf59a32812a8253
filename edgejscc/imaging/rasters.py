"""Opens any image or scene file with the band count and white level of a model."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from edgejscc.errors import InputError, summarize_error
from edgejscc.imaging.adaptation import adapt_scene
from edgejscc.imaging.band_mapping import MAPPING_KEY, MAX_LEVEL, BandMapping
from edgejscc.imaging.deep_images import read_deep_image
from edgejscc.imaging.io import check_single_page, is_pillow_image, read_pillow_image
from edgejscc.imaging.masks import MaskArray, ValidityMask, fill_invalid, get_nodata
from edgejscc.imaging.orientation import TRANSPOSING_ORIENTATIONS, OrientedRaster
from edgejscc.imaging.pillow_files import PILLOW_READ_ERRORS, open_pillow_image
from edgejscc.imaging.pixels import to_8_bits
from edgejscc.imaging.tiff_tags import read_tiff_layout
from edgejscc.imaging.tiling import Window
from edgejscc.imaging.transparency import read_alpha_mask

# The limit on the samples of an in-memory image. Image codecs stream larger scenes.
MAX_IN_MEMORY_VALUES = 2**29
# The metadata key that marks a gray 8-bit image that is sent as three equal bands.
GRAY_KEY = "is_gray"
# The metadata key that marks a deep PNG or Netpbm image. Its value is the file's largest level.
MAX_VALUE_KEY = "image_max_value"
_FULL_WINDOW = (slice(None), slice(None))


class Raster(Protocol):
    """An H x W x C array, or a file that supports the same slicing by rows and columns."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, window: tuple[slice, slice], /) -> NDArray[Any]: ...


@dataclass
class Scene:
    """A raster with its white level and metadata.

    Attributes:
        raster: The samples: uint8 or uint16, unless `metadata` has a `BandMapping`.
        white_level: The sample value that is normalized to 1, if there is no mapping.
        metadata: JSON values for the frame's header, such as the georeferencing.
        changes: Notes on lossy conversions of the file.
        read_mask: Returns the validity of a window, if the raster has a mask. Invalid samples are
            replaced as they are read, so their values reach no model.
        is_composited: Whether the raster's invalid samples already show a background.
    """

    raster: Raster
    white_level: int = 255
    metadata: dict[str, Any] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    read_mask: Callable[[Window], MaskArray] | None = None
    is_composited: bool = False
    _max_sample: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raster.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.raster.dtype

    def __getitem__(self, window: tuple[slice, slice], /) -> NDArray[Any]:
        pixels = self.raster[window]
        if self.read_mask:
            pixels = fill_invalid(pixels, self.read_mask(window))
        if (self.dtype, self.white_level) != (np.uint8, 255) and MAPPING_KEY not in self.metadata:
            self._max_sample = max(self._max_sample, int(pixels.max(initial=0)))
        return pixels

    def build_frame_metadata(self) -> dict[str, Any]:
        """Return `metadata` with the coded mask, which takes one pass over a masked raster."""
        if self.read_mask is None:
            return self.metadata
        mask = ValidityMask.encode(self.shape, self.read_mask)
        # An empty mask tells the decoder that no sample may take the no-data value.
        if mask.strips or get_nodata(self.metadata, self.dtype) is not None:
            return self.metadata | mask.to_metadata()
        return self.metadata

    def read(self) -> NDArray[Any]:
        """Return the entire H x W x C image, clipped at the white level."""
        check_fits_in_memory(
            self.shape, "Use encode and decode with an image codec, or split the image."
        )
        pixels = self[_FULL_WINDOW]
        return pixels if self._max_sample <= self.white_level else pixels.clip(max=self.white_level)

    def read_8_bits(self) -> NDArray[np.uint8]:
        """Return the entire image, scaled to H x W x C uint8."""
        return to_8_bits(self.read(), self.white_level)

    @property
    def notes(self) -> list[str]:
        """`changes`, plus a note if the white level does not suit the samples read so far."""
        summary = f"Samples reach {self._max_sample}, and the white level is {self.white_level}"
        if self._max_sample > self.white_level:
            return [*self.changes, f"{summary}: larger values were clipped."]
        if 0 < 8 * self._max_sample < self.white_level:
            return [*self.changes, f"{summary}. A lower `white_level` would improve the quality."]
        return self.changes


def check_fits_in_memory(shape: tuple[int, ...], hint: str) -> None:
    """Raise `InputError`, ending in `hint`, if (H, W, C) exceeds `MAX_IN_MEMORY_VALUES`."""
    height, width, bands = shape
    if height * width * bands > MAX_IN_MEMORY_VALUES:
        raise InputError(
            f"A {width} x {height} x {bands} scene is too large to load into memory (limit: "
            f"{MAX_IN_MEMORY_VALUES} samples). {hint}"
        )


@contextmanager
def open_scene(
    path: str | Path,
    bands: int,
    white_level: int | None = None,
    select: Sequence[int] | None = None,
    deep_white_level: int | None = None,
    use_mapping: bool = False,
) -> Iterator[Scene]:
    """Open an image file as a `Scene`.

    Args:
        path: The file.
        bands: The model's band count.
        white_level: The sample value to normalize to 1. It overrides `deep_white_level`.
        select: The 1-based indices of the bands to read, or None for all.
        deep_white_level: The default for uint16 samples. If None, the data's range is used.
        use_mapping: As for `adapt_scene`.

    Raises:
        InputError: If the file is unreadable, or does not fit `bands` or `white_level`.
    """
    path = Path(path)
    with ExitStack() as stack:
        scene = _open_pillow_scene(path, select) if is_pillow_image(path, bands) else None
        is_gray_image = scene is not None and (scene.dtype, scene.shape[2]) == (np.uint8, 1)
        if scene is None or read_tiff_layout(path).has_gdal_mask:
            scene, is_gray_image = stack.enter_context(_open_gdal_scene(path, bands, select)), False
        if use_mapping and is_gray_image and bands == 3 and not select:
            scene.raster = scene.raster[_FULL_WINDOW].repeat(3, axis=2)
            scene.metadata[GRAY_KEY] = True
            scene.changes.append(
                "The image is grayscale, and got the symbols of three bands. With `bands=1`, the "
                "CBR counts one."
            )
        yield adapt_scene(scene, bands, white_level, deep_white_level, use_mapping, str(path))


@contextmanager
def _open_gdal_scene(path: Path, bands: int, select: Sequence[int] | None) -> Iterator[Scene]:
    from edgejscc.imaging.geotiff import open_raster

    layout = read_tiff_layout(path)
    check_single_page(path, layout.page_count)
    with open_raster(path, bands, select) as raster:
        scene = Scene(raster, raster.max_value, raster.read_metadata(), raster.changes)
        if raster.is_png:
            scene.metadata[MAX_VALUE_KEY] = raster.max_value
        read_mask: Callable[[Window], MaskArray] = raster.read_mask
        orientation = _read_exif_orientation(path) if raster.is_png else layout.orientation
        # Georeferencing refers to the stored rows and columns, and a GIS ignores the orientation.
        if orientation != 1 and "geo" not in scene.metadata:
            shape = raster.shape
            scene.raster = OrientedRaster(raster.__getitem__, shape, raster.dtype, orientation)
            read_mask = OrientedRaster(read_mask, shape, np.dtype(bool), orientation).__getitem__
        scene.read_mask = read_mask if raster.has_mask else None
        yield scene


def _read_exif_orientation(path: Path) -> int:
    try:
        with open_pillow_image(path) as image:
            # PNG's override decodes every pixel, to look for EXIF data after them.
            exif = Image.Image.getexif(image)
            return exif.get(ExifTags.Base.Orientation, 1)
    except PILLOW_READ_ERRORS:
        return 1


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of the scene that `open_scene` yields, from the file's header.

    Raises:
        InputError: If the file is unreadable.
    """
    if not is_pillow_image(path, 3):
        with _open_gdal_scene(path, 3, None) as scene:
            return scene.shape[1], scene.shape[0]
    try:
        with open_pillow_image(path) as image:
            (width, height), is_tiff = image.size, image.format == "TIFF"
    except PILLOW_READ_ERRORS as error:
        raise InputError(f"Cannot read {path} as an image: {summarize_error(error)}") from error
    # Pillow gives the upright size of a TIFF, and the stored size of other formats.
    is_transposed = not is_tiff and _read_exif_orientation(path) in TRANSPOSING_ORIENTATIONS
    return (height, width) if is_transposed else (width, height)


def _open_pillow_scene(path: Path, select: Sequence[int] | None) -> Scene:
    if image := read_deep_image(path):
        scene = Scene(image.samples, metadata={MAX_VALUE_KEY: image.max_value or MAX_LEVEL})
        if image.icc_profile:
            scene.metadata["raster"] = {"icc_profile": base64.b64encode(image.icc_profile).decode()}
        valid = image.valid
    else:
        pixels, changes = read_pillow_image(path)
        scene, valid = Scene(pixels, changes=changes, is_composited=True), read_alpha_mask(path)
    if select:
        validate_band_selection(path, select, scene.shape[2])
        scene.raster = scene.raster[_FULL_WINDOW][..., [band - 1 for band in select]]
    scene.read_mask = None if valid is None else valid.__getitem__
    return scene


def validate_band_selection(path: Path, select: Sequence[int], band_count: int) -> None:
    """Raise `InputError` unless each index in `select` is in 1..`band_count`."""
    if not all(1 <= band <= band_count for band in select):
        raise InputError(f"Invalid `bands` {list(select)}: {path} has bands 1 to {band_count}.")


class SourceImage(NamedTuple):
    """H x W x C pixels, clipped at the white level unless `metadata` has a `BandMapping`.

    Masked samples are interpolated from valid ones, and `metadata` holds the coded mask.
    """

    pixels: NDArray[Any]
    white_level: int
    metadata: dict[str, Any]
    notes: list[str]

    def normalize(self, samples: NDArray[Any]) -> tuple[NDArray[Any], int]:
        """Return `pixels` or their reconstruction as unsigned levels, and the peak level."""
        mapping = BandMapping.from_metadata(self.pixels.shape[2], self.metadata)
        return (
            (mapping.convert_to_levels(samples), MAX_LEVEL)
            if mapping
            else (samples, self.white_level)
        )

    def get_valid_mask(self) -> MaskArray | None:
        """Return H x W x C bool, True for valid samples, or None if all are valid."""
        mask = ValidityMask.from_metadata(self.pixels.shape, self.metadata)
        return mask.read() if mask and mask.strips else None

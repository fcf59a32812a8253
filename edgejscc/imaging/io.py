"""Reads, writes and finds 8-bit images, through Pillow."""

from __future__ import annotations

import io
import logging
import re
import zlib
from collections.abc import Container
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from edgejscc.errors import InputError, summarize_error
from edgejscc.files import atomic_path
from edgejscc.imaging.listing import (
    CAMERA_RAW_SUFFIXES,
    ErrorHandler,
    is_image_file,
    walk_files,
)
from edgejscc.imaging.pillow_files import PILLOW_READ_ERRORS, open_pillow_image
from edgejscc.imaging.tiff_tags import read_tiff_layout
from edgejscc.imaging.transparency import select_background

IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".ppm", ".pgm", ".gif", ".jp2"}
)
TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
# GeoTIFF's pixel scale, tie points, transform and keys, and RPC coefficients.
_GEO_TAGS = frozenset({33550, 33922, 34264, 34735, 50844})
_BITS_TAG, _EXTRA_SAMPLES_TAG, _SAMPLE_FORMAT_TAG = 258, 338, 339
# The formats that GDAL reads, by signature. Pillow reads PNG unless it has several 16-bit bands.
_GDAL_SIGNATURES = {
    "GTiff": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "JP2OpenJPEG": re.compile(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
    "PNG": re.compile(rb"\x89PNG.{20}\x10[^\0]", re.DOTALL),
}
# Further frames of these are previews, gain maps or layers of the image that a viewer shows.
_LAYERED_FORMATS = frozenset({"MPO", "PSD"})
_MAX_PILLOW_TIFF_PIXELS = 2**24
# Pillow logs an error for each multiband TIFF, which GDAL reads instead.
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())


def find_gdal_driver(path: Path) -> str | None:
    """Return the name of GDAL's driver for a TIFF, a JPEG 2000 or a 16-bit color PNG file."""
    if not path.is_file() or path.suffix.lower() in CAMERA_RAW_SUFFIXES:
        return None
    try:
        with path.open("rb") as file:
            header = file.read(32)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return next((name for name, pattern in _GDAL_SIGNATURES.items() if pattern.match(header)), None)


def is_pillow_image(path: Path, bands: int) -> bool:
    """Return whether Pillow reads `path` without loss, for a model with `bands` bands.

    JPEG 2000 and 16-bit color PNG require GDAL, as does a TIFF that is large, georeferenced,
    multiband, signed or over 8 bits.
    """
    if (driver := find_gdal_driver(path)) != "GTiff":
        return driver is None
    try:
        with open_pillow_image(path) as image:
            tags = getattr(image, "tag_v2", None)
            return tags is None or (
                bands in (1, 3)
                and max(tags.get(_BITS_TAG, (1,))) <= 8
                and set(tags.get(_SAMPLE_FORMAT_TAG, ())) <= {1}
                and 0 not in tags.get(_EXTRA_SAMPLES_TAG, ())
                and _GEO_TAGS.isdisjoint(tags)
                and image.width * image.height <= _MAX_PILLOW_TIFF_PIXELS
            )
    except PILLOW_READ_ERRORS:
        return False


def read_image(path: str | Path) -> NDArray[np.uint8]:
    """Return the image as H x W x 3 uint8 RGB, with its EXIF orientation applied."""
    pixels, _ = read_pillow_image(path)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def read_pillow_image(path: str | Path) -> tuple[NDArray[np.uint8], list[str]]:
    """Return H x W x 1 or H x W x 3 uint8 pixels, and a note on each lossy conversion.

    The pixels are what a viewer shows: upright, in sRGB, and composited over a background, so that
    the hidden values of transparent pixels are not transmitted.

    Raises:
        InputError: If the file is missing, corrupt or unsupported, or has several pages.
    """
    # Most are TIFF containers, of which Pillow would return the embedded thumbnail.
    if Path(path).suffix.lower() in CAMERA_RAW_SUFFIXES:
        raise InputError(f"Cannot read {path}: it is a camera raw file. Convert it to TIFF or PNG.")
    try:
        with open_pillow_image(path) as image:
            if image.format == "TIFF":
                check_single_page(path, read_tiff_layout(Path(path)).page_count)
            elif image.format not in _LAYERED_FORMATS:
                check_single_page(path, getattr(image, "n_frames", 1))
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_pixels(image)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"The image {path} does not exist.") from error
    except IsADirectoryError as error:
        raise InputError(f"{path} is a directory. Pass one image.") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read {path} as an image: it is corrupt, or its format is not supported. "
            "Convert it to PNG, JPEG or TIFF."
        ) from error
    except PILLOW_READ_ERRORS as error:
        raise InputError(f"Cannot read {path} as an image: {summarize_error(error)}") from error


def check_single_page(path: str | Path, page_count: int) -> None:
    """Raise `InputError` if the file `path` has more than one page or animation frame."""
    if page_count > 1:
        raise InputError(
            f"{path} has {page_count} pages or frames, and a frame holds one image. Split it into "
            "one file for each, as 'magick FILE page-%d.tif' does."
        )


def _convert_to_srgb(image: Image.Image, profile: bytes, changes: list[str]) -> Image.Image:
    """Convert an L, RGB or CMYK `image` from its ICC `profile`, and keep L as L."""
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[arg-type]
    except ImageCms.PyCMSError as error:
        changes.append(f"The color profile is invalid, and was ignored: {summarize_error(error)}.")
        return image
    return cast(Image.Image, converted).convert("L" if image.mode == "L" else "RGB")


def _convert_pixels(image: Image.Image) -> tuple[NDArray[np.uint8], list[str]]:
    changes = ["The image was converted from CMYK to RGB."] if image.mode == "CMYK" else []
    if image.mode == "F":
        raise ValueError("it has floating-point samples, with no white level. Save it as 8-bit.")
    if image.mode.startswith("I"):
        # Pillow clips 16-bit grayscale at 255 when it converts.
        samples = np.asarray(image)
        if samples.min() < 0 or samples.max() > 65535:
            raise ValueError("its samples lie outside 0..65535. Save it as 8-bit or 16-bit.")
        image = Image.fromarray(np.rint(samples / 257).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    profile, alpha = image.info.get("icc_profile"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if profile:
        image = image if image.mode in (mode, "CMYK") else image.convert(mode)
        image = _convert_to_srgb(image, profile, changes)
    image = image if image.mode == mode else image.convert(mode)
    if alpha is not None:
        level = select_background(
            np.atleast_3d(np.asarray(image)), np.atleast_3d(np.asarray(alpha)) > 0
        )
        background = Image.new("L", image.size, level).convert(mode)
        image = Image.composite(image, background, alpha)
        changes.append("Pixels with alpha 0 are masked, and translucent ones were made opaque.")
    return np.atleast_3d(np.asarray(image)), changes


def to_pillow(image: NDArray[np.uint8]) -> Image.Image:
    """Convert H x W x C uint8 pixels with 1 to 4 bands to a Pillow image."""
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)


def write_image(path: str | Path, image: NDArray[np.uint8]) -> None:
    """Atomically write H x W x C uint8 pixels, in the format of the suffix of `path`."""
    path = Path(path)
    pillow_image = to_pillow(image)
    try:
        with atomic_path(path) as temporary_path:
            # Photographs have few repeated runs, so Huffman-only PNG coding is much faster.
            pillow_image.save(temporary_path, compress_type=zlib.Z_HUFFMAN_ONLY, quality=95)
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(f"Cannot write {path}: use a suffix such as .png or .tif.") from error


def find_images(location: str | Path, on_error: ErrorHandler | None = None) -> list[Path]:
    """Return `location` if it is a file, or else its `list_images`, which must not be empty."""
    location = Path(location)
    if location.is_file():
        return [location]
    if not location.is_dir():
        raise InputError(f"{location} does not exist. Pass an image or a directory of images.")
    paths = list_images(location, on_error)
    if not paths:
        list_images(location)  # an unreadable directory is the more likely cause
        raise InputError(f"{location} holds no images (PNG, JPEG, TIFF, WebP, BMP).")
    return paths


def list_images(directory: Path, on_error: ErrorHandler | None = None) -> list[Path]:
    """Return the sorted image files under `directory`, including unreadable ones.

    `on_error` is as in `walk_files`.
    """
    return sorted(filter(is_image_file, walk_files(directory, on_error)))


def list_files(
    directory: Path, suffixes: Container[str], on_error: ErrorHandler | None = None
) -> list[Path]:
    """Return the sorted files under `directory` whose lowercase suffix is in `suffixes`."""
    return sorted(p for p in walk_files(directory, on_error) if p.suffix.lower() in suffixes)

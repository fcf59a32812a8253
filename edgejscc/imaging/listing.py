"""Directory traversal and image file detection."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from edgejscc.errors import InputError
from edgejscc.imaging.pillow_files import open_pillow_image

ErrorHandler = Callable[[InputError], None]


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


CAMERA_RAW_SUFFIXES = _parse_suffixes(
    "3fr arw cr2 cr3 crw dcr dng erf gpr iiq kdc mef mos mrw nef nrw orf pef raf rw2 rwl sr2 srf "
    "srw x3f"
)
# A file with one of these is listed even if it is corrupt or unsupported, so that it is reported.
_KNOWN_IMAGE_SUFFIXES = CAMERA_RAW_SUFFIXES | _parse_suffixes(
    "apng avif avifs bmp bpg dcm dds dib ecw exr fit fits fts gif heic heics heif hif ico j2c j2k "
    "jfif jp2 jpc jpe jpeg jpf jpg jpx jxl jxr mpo nitf ntf pam pbm pcx pfm pgm png pnm ppm psd "
    "qoi sgi sid tga tif tiff webp xcf"
)
# Transfers in progress, GDAL's overviews and masks of another file, and I/Q samples.
_EXCLUDED_SUFFIXES = _parse_suffixes("tmp temp part partial filepart crdownload ovr msk sigmf-data")
# Data sets hold thousands of these, and Pillow would try every plugin on each.
_TEXT_SUFFIXES = _parse_suffixes("txt xml json geojson csv md sigmf-meta")
# PNG, JPEG, TIFF, BigTIFF, JPEG 2000, JPEG XL, HEIF, AVIF, OpenEXR, Radiance and NITF.
_IMAGE_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|\0\0\0\x0c(jP  |JXL )"
    rb"|....ftyp(hei[cxms]|hev[cx]|mif1|msf1|avi[fs])|v/1\x01|#\?RADIANCE|NITF0",
    re.DOTALL,
)
# Pillow identifies these containers, documents and videos, but has no decoder of its own for them.
_NON_IMAGE_FORMATS = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"})
# File systems create these at their root, readable only by the administrator.
_SYSTEM_DIRECTORIES = frozenset({"lost+found", "System Volume Information"})


def is_image_file(path: Path) -> bool:
    """Return whether the suffix or the content of `path` is that of an image, readable or not."""
    suffix = path.suffix.lower()
    if suffix in _KNOWN_IMAGE_SUFFIXES or suffix in _EXCLUDED_SUFFIXES:
        return suffix in _KNOWN_IMAGE_SUFFIXES
    try:
        with path.open("rb") as file:
            signature = file.read(16)
    except OSError:
        # With no suffix it may be an image, or a link to a directory that is not mounted.
        return not suffix
    if _IMAGE_SIGNATURE.match(signature):
        return True
    if suffix in _TEXT_SUFFIXES:
        return False
    try:
        with open_pillow_image(path) as image:
            return image.format not in _NON_IMAGE_FORMATS
    except Image.DecompressionBombError:
        return True
    except Exception:  # plugins raise many types for content in another format
        return False


def _is_special_file(path: Path) -> bool:
    """Return whether `path` is a pipe, socket or device, on which a read could block."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except OSError:
        return False


def walk_files(directory: Path, on_error: ErrorHandler | None = None) -> Iterator[Path]:
    """Yield the files and broken links under `directory`, except hidden ones, in no fixed order.

    Args:
        directory: The root. Linked directories are entered at most once, so link cycles terminate.
        on_error: Receives an `InputError` for each directory that cannot be listed. If None, the
            error is raised.
    """

    def handle_error(cause: OSError) -> None:
        if isinstance(cause, FileNotFoundError):  # removed during the walk
            return
        error = InputError(f"Cannot list the directory {cause.filename}: {cause.strerror}.")
        if on_error is None:
            raise error from cause
        on_error(error)

    visited = set()
    for parent, subdirectories, names in os.walk(directory, onerror=handle_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        visible = (n for n in subdirectories if n[0] != "." and n not in _SYSTEM_DIRECTORIES)
        # Visit a directory before a sibling link to it, so that its files get their real paths.
        subdirectories[:] = sorted(
            visible,
            key=lambda name: (os.path.islink(Path(parent, name)), name),  # noqa: PTH114
        )
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if not _is_special_file(path))

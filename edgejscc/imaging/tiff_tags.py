"""Reads the image file directories of a TIFF, including one whose samples Pillow cannot decode."""

from __future__ import annotations

import struct
import warnings
from pathlib import Path
from typing import NamedTuple

_SUBFILE_TYPE_TAG, _ORIENTATION_TAG, _GDAL_NODATA_TAG = 254, 274, 42113
_OVERVIEW_BIT, _MASK_BIT = 1, 4
_BIGTIFF_VERSION = 43


class TiffLayout(NamedTuple):
    """What the directories of a TIFF say about its first image.

    Attributes:
        page_count: The number of images, without overviews, thumbnails and masks.
        orientation: The EXIF orientation, 1 to 8.
        has_gdal_mask: Whether there is a no-data value or a mask band, which Pillow ignores.
    """

    page_count: int = 1
    orientation: int = 1
    has_gdal_mask: bool = False


def read_tiff_layout(path: Path) -> TiffLayout:
    """Return the layout of `path`, or the default if it is not a readable TIFF."""
    subfile_types: dict[int, int] = {}
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            header = file.read(16)
            if header[:2] not in (b"II", b"MM"):
                return TiffLayout()
            from PIL import TiffImagePlugin  # slow to import, and other formats do not need it

            is_bigtiff = _BIGTIFF_VERSION in header[2:4]
            # Pillow recognizes BigTIFF only by its little-endian signature.
            signature = b"II+\0" if is_bigtiff else header[:4]
            directory = TiffImagePlugin.ImageFileDirectory_v2(
                signature + header[4 : 16 if is_bigtiff else 8], prefix=header[:2]
            )
            first_tags: dict[int, int] = {}
            while (offset := directory.next) and offset not in subfile_types:
                file.seek(offset)
                directory.load(file)
                if not directory:
                    break
                if not subfile_types:
                    tags = (_ORIENTATION_TAG, _GDAL_NODATA_TAG)
                    first_tags = {tag: directory[tag] for tag in tags if tag in directory}
                subfile_types[offset] = int(directory.get(_SUBFILE_TYPE_TAG, 0))
    except (OSError, SyntaxError, ValueError, TypeError, OverflowError, struct.error):
        return TiffLayout()  # the image reader reports the cause
    later_types = list(subfile_types.values())[1:]
    return TiffLayout(
        1 + sum(not bits & (_OVERVIEW_BIT | _MASK_BIT) for bits in later_types),
        first_tags.get(_ORIENTATION_TAG, 1),
        _GDAL_NODATA_TAG in first_tags
        or any(bits & _MASK_BIT for bits in later_types)
        or Path(f"{path}.msk").is_file(),
    )

"""Reads and writes PNG, Netpbm and JPEG 2000 images of more than 8 bits, in their own units."""

from __future__ import annotations

import base64
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from edgejscc.errors import InputError
from edgejscc.files import atomic_path
from edgejscc.imaging.io import check_single_page
from edgejscc.imaging.masks import MaskArray
from edgejscc.imaging.pillow_files import PILLOW_READ_ERRORS, open_pillow_image

DEEP_SUFFIXES = frozenset({".png", ".pgm", ".ppm", ".jp2"})
_NETPBM_HEADER = re.compile(rb"P([2356])" + 3 * rb"(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})" + rb"\s")
_MAX_HEADER_BYTES = 2**16
_NETPBM_MAX_VALUE = 65_535


class DeepImage(NamedTuple):
    """H x W x C samples, their validity if some may be invalid, and Netpbm's maximum value."""

    samples: NDArray[Any]
    valid: MaskArray | None = None
    max_value: int | None = None
    icc_profile: bytes | None = None


def read_deep_image(path: Path) -> DeepImage | None:
    """Read a Netpbm file of over 8 bits, or such a one-band image in another of Pillow's formats.

    Returns None for any other file, including one that Pillow cannot read.
    """
    try:
        with path.open("rb") as file:
            header = _NETPBM_HEADER.match(file.read(_MAX_HEADER_BYTES))
        if header:
            return _read_netpbm(path, header) if int(header[4]) > 255 else None
        with open_pillow_image(path) as image:
            if image.mode[0] not in "IF":
                return None
            check_single_page(path, getattr(image, "n_frames", 1))
            ImageOps.exif_transpose(image, in_place=True)
            samples, info = np.atleast_3d(np.asarray(image)), image.info
    except InputError:
        raise
    except PILLOW_READ_ERRORS:
        return None  # `read_pillow_image` reports the cause
    valid = samples != info["transparency"] if "transparency" in info else None
    valid = np.isfinite(samples) if samples.dtype.kind == "f" else valid
    samples = samples.astype(samples.dtype.name, copy=False)
    return DeepImage(samples, valid, icc_profile=info.get("icc_profile"))


def _read_netpbm(path: Path, header: re.Match[bytes]) -> DeepImage:
    """Pillow would rescale gray samples to 65,535, and reduce color ones to 8 bits."""
    version, width, height, max_value = map(int, header.groups())
    shape, content = (height, width, 3 if version in (3, 6) else 1), path.read_bytes()
    count = height * width * shape[2]
    try:
        if version in (2, 3):
            samples = np.array(content[header.end() :].split()[:count], np.int64)
        else:
            samples = np.frombuffer(content, ">u2", count, header.end())
        if not 0 <= samples.min() <= samples.max() <= max_value <= _NETPBM_MAX_VALUE:
            raise ValueError(f"its samples must be 0 to {min(max_value, _NETPBM_MAX_VALUE)}")
        return DeepImage(samples.reshape(shape).astype(np.uint16), max_value=max_value)
    except (ValueError, OverflowError) as error:
        raise InputError(f"Cannot read {path} as a {width} x {height} image: {error}.") from error


def can_store_samples(suffix: str, dtype: np.dtype[Any]) -> bool:
    """Return whether `write_deep_image` stores samples of `dtype` in a file with `suffix`."""
    suffix = suffix.lower()
    return (dtype == np.uint16 and suffix in DEEP_SUFFIXES) or (dtype, suffix) == (np.int16, ".jp2")


def write_deep_image(path: Path, image: DeepImage) -> None:
    """Atomically write 1 or 3 bands without loss. PNG and JPEG 2000 store `valid` as alpha."""
    samples, suffix = image.samples, path.suffix.lower()
    height, width, bands = samples.shape
    if suffix in (".pgm", ".ppm"):
        max_value = max(image.max_value or _NETPBM_MAX_VALUE, int(samples.max()))
        header = f"P{5 if bands == 1 else 6}\n{width} {height}\n{max_value}\n".encode()
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(header + samples.astype(">u2").tobytes())
    elif suffix == ".png" and bands == 1 and image.valid is None:
        with atomic_path(path) as temporary_path:
            Image.fromarray(samples[..., 0]).save(temporary_path, icc_profile=image.icc_profile)
    else:
        from edgejscc.imaging.geotiff import encode_image

        if image.valid is not None:
            alpha = image.valid.all(axis=2).astype(samples.dtype) * np.iinfo(samples.dtype).max
            samples = np.dstack([samples, alpha])
        profile = base64.b64encode(image.icc_profile or b"").decode()
        content = encode_image(samples, suffix, profile)
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(content)

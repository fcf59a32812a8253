"""The classical image codecs. Sizes count image-dependent data only, and no container."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgejscc.errors import import_optional
from edgejscc.imaging.io import to_pillow

Pixels = NDArray[np.uint8]
_JPEG_HUFFMAN_TABLE, _JPEG_SCAN = 0xC4, 0xDA
# libheif's defaults are perceptual. These optimize PSNR at a constant QP, on one thread.
_X265_PARAMETERS = {
    "preset": "slow",
    "tune": "psnr",
    "x265:ipratio": 1,
    "x265:aq-mode": 0,
    "x265:psy-rd": 0,
    "x265:psy-rdoq": 0,
    "x265:pools": "none",
    "x265:frame-threads": 1,
    "x265:wpp": 0,
}


class CompressedImage(NamedTuple):
    """The size of a compressed image, and its decoded H x W x C pixels."""

    bit_count: int
    pixels: Pixels


class ImageCodec(NamedTuple):
    """`levels` are the quality settings by increasing size. A curve samples every `step`-th."""

    name: str
    compress: Callable[[Pixels, int], CompressedImage]
    levels: Sequence[int]
    step: int
    library: str


def compress_hevc(image: Pixels, qp: int) -> CompressedImage:
    """Compress with x265 as one 8-bit YCbCr 4:4:4 intra frame, as in BPG. Count the slice data."""
    pillow_heif = import_optional("pillow_heif", "baselines")
    file, source = io.BytesIO(), to_pillow(image)
    parameters = _X265_PARAMETERS | {"x265:qp": qp}
    pillow_heif.encode(
        source.mode, source.size, source.tobytes(), file, chroma=444, enc_params=parameters
    )
    content, box_offset = file.getvalue(), 0
    while content[box_offset + 4 : box_offset + 8] != b"mdat":
        box_offset += int.from_bytes(content[box_offset : box_offset + 4], "big")
    decoded = np.array(pillow_heif.open_heif(content)).reshape(image.shape)
    return CompressedImage(8 * (len(content) - box_offset - 8), decoded)


def _encode_jpeg(image: Pixels, quality: int, optimize: bool) -> tuple[int, io.BytesIO]:
    """Return the byte count of the scan and any optimized Huffman tables, and the file."""
    file = io.BytesIO()
    to_pillow(image).save(file, "JPEG", quality=quality, optimize=optimize)
    content, offset, table_bytes, marker = file.getvalue(), 2, 0, 0
    while marker != _JPEG_SCAN:
        marker = content[offset + 1]
        length = 2 + int.from_bytes(content[offset + 2 : offset + 4], "big")
        table_bytes += length if optimize and marker == _JPEG_HUFFMAN_TABLE else 0
        offset += length
    return table_bytes + len(content) - offset, file


def compress_jpeg(image: Pixels, quality: int) -> CompressedImage:
    """Compress as baseline 4:2:0, with optimized Huffman tables if that is smaller with them."""
    files = (_encode_jpeg(image, quality, optimize) for optimize in (False, True))
    byte_count, file = min(files, key=lambda candidate: candidate[0])
    return CompressedImage(8 * byte_count, np.asarray(Image.open(file)).reshape(image.shape))


CODECS = {
    "hevc": ImageCodec("HEVC", compress_hevc, range(51, -1, -1), 4, "x265"),
    "jpeg": ImageCodec(
        "JPEG", compress_jpeg, [*range(1, 20), *range(20, 86, 3), *range(86, 101)], 4, "libjpeg"
    ),
}

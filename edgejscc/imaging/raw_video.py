"""Reads headerless video frames, as ffmpeg, GStreamer and rpicam-vid write them to a pipe."""

from __future__ import annotations

import io
import itertools
import os
import select
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgejscc.enums import Choice
from edgejscc.errors import InputError
from edgejscc.rate import ceil_divide

MAX_FRAME_BYTES = 2**29
_POLL_SECONDS = 0.1
_CONTAINER_SIGNATURES = {
    b"YUV4MPEG2 ": "YUV4MPEG2",
    b"\x89PNG\r\n\x1a\n": "PNG",
    b"\xff\xd8\xff\xe0\x00\x10JFIF": "JPEG",
}


class PixelFormat(Choice):
    """The memory layout of a frame, by ffmpeg's name."""

    RGB24 = "rgb24"
    BGR24 = "bgr24"
    RGB48LE = "rgb48le"
    GRAY = "gray"
    GRAY16LE = "gray16le"
    YUV420P = "yuv420p"
    NV12 = "nv12"
    YUYV422 = "yuyv422"
    UYVY422 = "uyvy422"


class ColorSpace(Choice):
    """The YUV matrix and range. JPEG is BT.601 at full range, and the others are limited."""

    BT601 = "bt601"
    BT709 = "bt709"
    JPEG = "jpeg"


# The sample type and the band count of each format that needs no color conversion.
_PACKED_FORMATS = {
    PixelFormat.RGB24: ("u1", 3),
    PixelFormat.BGR24: ("u1", 3),
    PixelFormat.RGB48LE: ("<u2", 3),
    PixelFormat.GRAY: ("u1", 1),
    PixelFormat.GRAY16LE: ("<u2", 1),
}
# The byte offsets of the first Y, of U and of V in each group of two pixels.
_YUV422_OFFSETS = {PixelFormat.YUYV422: (0, 1, 3), PixelFormat.UYVY422: (1, 0, 2)}


def _build_rgb_matrix(color_space: ColorSpace) -> tuple[float, ...]:
    """Return the 3 x 4 affine map from 8-bit (Y, U, V) to (R, G, B), in row-major order."""
    red, blue = (0.2126, 0.0722) if color_space == ColorSpace.BT709 else (0.299, 0.114)
    luma = np.array([red, 1 - red - blue, blue])
    u_row, v_row = (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)
    black, luma_span, chroma_span = (
        (0, 255, 255) if color_space == ColorSpace.JPEG else (16, 219, 224)
    )
    matrix = 255 * np.linalg.inv([luma * luma_span, u_row * chroma_span, v_row * chroma_span])
    return tuple(np.column_stack([matrix, -matrix @ [black, 128, 128]]).ravel().tolist())


@dataclass(frozen=True)
class RawVideoFormat:
    """The layout of every frame of a stream. Invalid values raise `InputError`.

    Attributes:
        width: In pixels.
        height: In pixels.
        pixel_format: The order and type of the samples.
        stride: The bytes per row of the first plane, or None if rows have no padding.
        color_space: Applies to the YUV formats.
    """

    width: int
    height: int
    pixel_format: PixelFormat
    stride: int | None = None
    color_space: ColorSpace = ColorSpace.BT601

    def __post_init__(self) -> None:
        if min(self.width, self.height) < 1:
            raise InputError(
                f"`width` and `height` must be positive, not {self.width} and {self.height}."
            )
        if self.stride is not None and self.stride < self._row_bytes:
            raise InputError(
                f"`stride` must be at least the {self._row_bytes} bytes of {self.width} "
                f"{self.pixel_format} pixels, not {self.stride}."
            )
        if self.frame_bytes > MAX_FRAME_BYTES:
            raise InputError(
                f"A frame would have {self.frame_bytes} bytes, and the limit is {MAX_FRAME_BYTES}. "
                "Check `width` and `height`."
            )

    @property
    def _row_bytes(self) -> int:
        if self.pixel_format in _PACKED_FORMATS:
            dtype, band_count = _PACKED_FORMATS[self.pixel_format]
            return self.width * band_count * np.dtype(dtype).itemsize
        return (
            4 * ceil_divide(self.width, 2) if self.pixel_format in _YUV422_OFFSETS else self.width
        )

    @property
    def frame_bytes(self) -> int:
        """The size of one frame, with the padding of its rows."""
        stride = self.stride or self._row_bytes
        is_yuv420 = self.pixel_format in (PixelFormat.YUV420P, PixelFormat.NV12)
        chroma_bytes = 2 * ceil_divide(stride, 2) * ceil_divide(self.height, 2)
        return stride * self.height + is_yuv420 * chroma_bytes

    def convert_frame(self, content: NDArray[np.uint8]) -> NDArray[Any]:
        """Return the H x W x C gray or RGB image, uint8 or uint16, in `frame_bytes` bytes."""
        plane_bytes = (self.stride or self._row_bytes) * self.height
        rows = content[:plane_bytes].reshape(self.height, -1)[:, : self._row_bytes]
        if self.pixel_format in _PACKED_FORMATS:
            dtype, band_count = _PACKED_FORMATS[self.pixel_format]
            pixels = np.ascontiguousarray(rows).view(dtype).reshape(self.height, -1, band_count)
            return pixels[..., ::-1].copy() if self.pixel_format == PixelFormat.BGR24 else pixels
        chroma_height, chroma_width = ceil_divide(self.height, 2), ceil_divide(self.width, 2)
        if self.pixel_format in _YUV422_OFFSETS:
            y_offset, *chroma_offsets = _YUV422_OFFSETS[self.pixel_format]
            chroma = [rows[:, offset::4] for offset in chroma_offsets]
            return self._convert_yuv(rows[:, y_offset::2][:, : self.width], chroma, self.height)
        if self.pixel_format == PixelFormat.NV12:
            planes = content[plane_bytes:].reshape(chroma_height, -1, 2).transpose(2, 0, 1)
        else:
            planes = content[plane_bytes:].reshape(2, chroma_height, -1)
        return self._convert_yuv(rows, list(planes[:, :, :chroma_width]), self.height / 2)

    def _convert_yuv(
        self, luma: NDArray[np.uint8], chroma: list[NDArray[np.uint8]], chroma_height: float
    ) -> NDArray[np.uint8]:
        size, box = (self.width, self.height), (0, 0, self.width / 2, chroma_height)
        upsampled = [
            Image.fromarray(p).resize(size, Image.Resampling.BILINEAR, box) for p in chroma
        ]
        image = Image.merge("RGB", [Image.fromarray(luma), *upsampled])
        return np.asarray(image.convert("RGB", _build_rgb_matrix(self.color_space)))


@dataclass(frozen=True)
class VideoFrame:
    """A frame's `number` in its stream, from 1, and its H x W x C `pixels`."""

    number: int
    pixels: NDArray[Any]

    @property
    def name(self) -> str:
        """The name that reports and output files use in place of a file name."""
        return f"frame-{self.number:06d}"

    def __str__(self) -> str:
        return self.name


def _read_into(file: io.FileIO, buffer: memoryview, stop: threading.Event) -> int:
    """Fill `buffer` until the end of `file` or until `stop` is set. Return the byte count."""
    byte_count = 0
    while byte_count < len(buffer) and not stop.is_set():
        if os.name == "posix" and not select.select([file], [], [], _POLL_SECONDS)[0]:
            continue
        if not (read_count := file.readinto(buffer[byte_count:])):
            break
        byte_count += read_count
    return byte_count


def read_video_frames(
    video_format: RawVideoFormat, stop: threading.Event | None = None
) -> Iterator[VideoFrame]:
    """Yield each frame of standard input as it arrives, until the end or until `stop` is set.

    Raises:
        InputError: If the input is a terminal, is empty, has a file header, or ends in a frame.
    """
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Standard input is not a pipe or a file. Pipe raw frames to it.")
    file, stop = io.FileIO(sys.stdin.fileno(), closefd=False), stop or threading.Event()
    for number in itertools.count(1):
        content = np.empty(video_format.frame_bytes, np.uint8)
        byte_count = _read_into(file, content.data, stop)
        if stop.is_set() or (number > 1 and not byte_count):
            return
        if not byte_count:
            raise InputError("Standard input is empty.")
        for signature, name in _CONTAINER_SIGNATURES.items() if number == 1 else ():
            if content[:byte_count][: len(signature)].tobytes() == signature:
                raise InputError(
                    f"Standard input is {name}, not raw frames. Use ffmpeg's '-f rawvideo'."
                )
        if byte_count < content.size:
            raise InputError(
                f"Standard input ended after {byte_count} of the {content.size} bytes of frame "
                f"{number}. Check `width`, `height`, `pixel_format` and `stride`."
            )
        yield VideoFrame(number, video_format.convert_frame(content))

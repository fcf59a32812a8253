"""The options that describe raw video frames on standard input."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgejscc.errors import InputError

if TYPE_CHECKING:
    from edgejscc.imaging.raw_video import RawVideoFormat

WidthOption = Annotated[int | None, typer.Option(help="For IMAGE -: the frames' width in pixels.")]
HeightOption = Annotated[int | None, typer.Option(help="For IMAGE -: their height in pixels.")]
PixelFormatOption = Annotated[
    str | None,
    typer.Option(
        help="For IMAGE -: rgb24, bgr24, rgb48le, gray, gray16le, yuv420p, nv12, yuyv422 or "
        "uyvy422."
    ),
]
StrideOption = Annotated[
    int | None, typer.Option(help="For IMAGE -: the bytes per row. [default: no padding]")
]
ColorSpaceOption = Annotated[
    str | None, typer.Option(help="For YUV frames: bt601, bt709 or jpeg. [default: bt601]")
]


def parse_video_format(
    images: Sequence[Path],
    width: int | None,
    height: int | None,
    pixel_format: str | None,
    stride: int | None,
    color_space: str | None,
) -> RawVideoFormat | None:
    """Return the format of the frames if `images` is standard input, and None for files."""
    if Path("-") not in images:
        if any(value is not None for value in (width, height, pixel_format, stride, color_space)):
            raise InputError(
                "`width`, `height`, `pixel_format`, `stride` and `color_space` describe raw frames "
                "on standard input. Pass - as IMAGE, or omit them."
            )
        return None
    if len(images) > 1:
        raise InputError("Standard input cannot be combined with files. Pass - as the only IMAGE.")
    if width is None or height is None or pixel_format is None:
        raise InputError("Raw frames on standard input need `width`, `height` and `pixel_format`.")
    from edgejscc.imaging.raw_video import ColorSpace, PixelFormat, RawVideoFormat

    return RawVideoFormat(
        width,
        height,
        PixelFormat.parse(pixel_format, "pixel_format"),
        stride,
        ColorSpace.parse(color_space or ColorSpace.BT601, "color_space"),
    )

"""Generated training images with content that photographs lack.

A codec that has seen only photographs can fail on text, saturated stripes, star fields and speckle.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

IMAGE_COUNT = 128
# The shape counts below are for an image of this size, and scale with the area.
_REFERENCE_SIZE = 768
_CHARACTERS = list("etaoinshrdlucmfwyp ETAOIN 0123456789 .,   ")


def _sample_color(rng: np.random.Generator) -> tuple[int, ...]:
    """Return an RGB color. 40 % are gray, and 30 % have only the values 0 and 255."""
    color = rng.integers(0, 256, 3) if rng.random() < 0.6 else np.repeat(rng.integers(0, 256), 3)
    return tuple((color if rng.random() < 0.7 else 255 * (color > 127)).tolist())


def _render_shapes(size: int, rng: np.random.Generator, max_count: int = 300) -> Image.Image:
    """Return rectangles, ellipses, lines and hatching on a uniform background."""
    image = Image.new("RGB", (size, size), _sample_color(rng))
    canvas = ImageDraw.Draw(image)
    for _ in range(math.ceil(max_count * rng.uniform(0.1, 1) * (size / _REFERENCE_SIZE) ** 2)):
        left, top = rng.integers(-size // 16, size, 2).tolist()
        width, height = (8 * 40 ** rng.random(2)).astype(int).tolist()
        right, bottom = left + width, top + height
        color, kind = _sample_color(rng), int(rng.integers(6))
        if kind < 2:
            (canvas.rectangle, canvas.ellipse)[kind]((left, top, right, bottom), color)
        elif kind < 4:
            ends = (left, top, right, bottom) if kind == 2 else (left, bottom, right, top)
            canvas.line(ends, color, int(rng.integers(1, 4)))
        elif kind == 4:
            for x in range(left, right, int(rng.integers(2, 9))):
                canvas.line((x, top, x, bottom), color)
        else:
            for y in range(top, bottom, int(rng.integers(2, 9))):
                canvas.line((left, y, right, y), color)
    return image


def _render_text(size: int, rng: np.random.Generator) -> Image.Image:
    image = _render_shapes(size, rng, max_count=40)
    canvas, color, font_size = ImageDraw.Draw(image), _sample_color(rng), int(rng.integers(10, 30))
    font = ImageFont.load_default(font_size)
    for top in range(0, size, font_size * 3 // 2):
        text = "".join(rng.choice(_CHARACTERS, rng.integers(1, size // 7 + 2)))
        canvas.text((int(rng.integers(size // 12 + 1)), top), text, color, font)
    return image


def _blur_gray_values(values: NDArray[np.floating], rng: np.random.Generator) -> Image.Image:
    image = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8))).convert("RGB")


def _render_speckle(size: int, rng: np.random.Generator) -> Image.Image:
    """Return the amplitude of a SAR image with 1 to 7 looks."""
    scene = np.asarray(_render_shapes(size, rng).convert("L").filter(ImageFilter.GaussianBlur(3)))
    look_count = rng.integers(1, 8)
    speckle = np.sqrt(rng.gamma(look_count, 1 / look_count, scene.shape))
    return _blur_gray_values((8 + scene * rng.uniform(0.1, 0.6)) * speckle, rng)


def _render_stars(size: int, rng: np.random.Generator) -> Image.Image:
    stars = (rng.random((size, size)) < 0.002) * rng.exponential(150, (size, size))
    return _blur_gray_values(rng.uniform(2, 20) + stars, rng)


def _render_periodic(size: int, rng: np.random.Generator) -> Image.Image:
    """Return overlapping patches of stripes, checkerboards and sinusoids."""
    pixels = np.zeros((size, size, 3), np.float32)
    for patch_index in range(rng.integers(1, 7)):
        top, left = rng.integers(0, size * 7 // 8, 2) * (patch_index > 0)
        y, x = np.ogrid[top:size, left:size]
        angle = rng.choice([0, np.pi / 2, np.pi / 4, rng.uniform(0, np.pi)])
        width = rng.choice([1, 1, 2, 3, 4, 8, rng.uniform(1, 12)])
        phase = (x * np.cos(angle) + y * np.sin(angle) + 0.01) / width
        kind = rng.integers(3)
        if kind == 0:
            weight = np.floor(phase).astype(int) & 1
        elif kind == 1:
            weight = ((x // width).astype(int) + (y // width).astype(int)) & 1
        else:
            weight = 0.5 + 0.5 * np.cos(np.pi * phase)
        first, second = np.array([_sample_color(rng), _sample_color(rng)], np.float32)
        pixels[top:, left:] = first + weight[..., None].astype(np.float32) * (second - first)
    return Image.fromarray(pixels.round().astype(np.uint8))


_RENDERERS = (
    *[_render_periodic] * 6,
    *[_render_shapes] * 5,
    *[_render_text] * 3,
    _render_speckle,
    _render_stars,
)


def generate_images(size: int, bands: int, seed: int) -> Iterator[NDArray[np.float32]]:
    """Yield `IMAGE_COUNT` images of `size` x `size` x `bands` in 0..1, determined by `seed`.

    With other than three `bands`, each band is a random one of the rendered RGB channels.
    """
    rng = np.random.default_rng(seed)
    for index in range(IMAGE_COUNT):
        pixels = np.array(_RENDERERS[index % len(_RENDERERS)](size, rng), np.float32)
        pixels /= 255
        yield pixels if bands == 3 else pixels[..., rng.integers(3, size=bands)]

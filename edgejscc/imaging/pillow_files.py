"""Opens image files with Pillow."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

# The exceptions that Pillow raises for a missing, corrupt, unsupported or oversized file.
PILLOW_READ_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


@contextmanager
def open_pillow_image(path: str | Path) -> Iterator[Image.Image]:
    """Open `path`, and suppress all warnings until the block ends."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with Image.open(path) as image:
            yield image

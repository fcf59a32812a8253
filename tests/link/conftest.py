from fractions import Fraction

import numpy as np
import pytest

from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Frame, Header


@pytest.fixture(scope="session")
def make_frame():
    """Return a factory of frames with `count` symbols per tile, of decreasing power."""

    def make(count, tiles=1, seed=0):
        header = Header(
            "0123456789abcdef", (8, 8 * tiles, 1), Tiling(8, 8), Fraction(count, 64), 10
        )
        values = np.random.default_rng(seed).standard_normal((tiles, 2 * count), np.float32)
        symbols = values.view(np.complex64) / np.linspace(1, 12, count, dtype=np.float32)
        if count:
            symbols /= np.sqrt(np.mean(np.abs(symbols) ** 2, axis=1, keepdims=True))
        return Frame(header, symbols.reshape(-1))

    return make

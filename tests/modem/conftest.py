import runpy
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from edgejscc.link.modem.description import FrameDescription
from edgejscc.link.modem.framing import FrameLayout, build_frame, plan_frame


class SentFrame(NamedTuple):
    layout: FrameLayout
    tiles: list
    symbols: np.ndarray

    def measure_snr_db(self, tile, index=0):
        """Return the actual SNR of a received tile."""
        return -10 * np.log10(np.mean(np.abs(tile.symbols - self.tiles[index]) ** 2))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def draw_impaired_radio():
    path = Path(__file__).parents[2] / "bench" / "simulated_radio.py"
    return runpy.run_path(str(path))["draw_impaired_radio"]


@pytest.fixture
def make_sent_frame(rng):
    def make(*counts, min_snr_db=-5, frame_number=1, metadata=b""):
        description = FrameDescription(
            "0123456789abcdef", (512, 768, 3), (512, 768, 0), Fraction(1, 6), 10, counts, 8, 255,
            metadata,
        )  # fmt: skip
        layout = plan_frame(description, min_snr_db, frame_number)
        tiles = [rng.normal(0, 0.5**0.5, 2 * count).astype("f4").view("c8") for count in counts]
        return SentFrame(layout, tiles, np.concatenate(list(build_frame(layout, tiles))))

    return make

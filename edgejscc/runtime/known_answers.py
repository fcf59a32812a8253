"""Known answers: FP32 outputs for a test pattern, and for images that expose INT8 saturation.

Each case has `image` (H x W x C uint8), `snr_db`, `cbr` (numerator and denominator) and `symbols`.
It also has either the `decoded` image, or each output of the decoder graph as `output.NAME`.
"""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import Bundle
from edgejscc.bundle.manifest import format_known_answer_key
from edgejscc.errors import EdgeJsccError
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.pair import has_reference_graphs, open_reference_pair

TEST_PATTERN_CASE = "card"
# A task model's error is near 0 or near 1 on any one image, so only a mean over many is stable.
MOSAIC_COUNT = 24
# In the .npz file, the test pattern's arrays have plain names, and the others are CASE:NAME.
_SEPARATOR = ":"
KnownAnswers = Mapping[str, Arrays]


def make_stress_images(height: int, width: int, bands: int) -> dict[str, NDArray[np.uint8]]:
    """Return H x W x C images by case name: a white page with marks, and saturated colors."""
    page = np.full((height, width, bands), 255, np.uint8)
    page[8:-8:12, 6:-6:3] = 0
    colors = (make_test_pattern(height, width, bands) > 115) * np.uint8(255)
    return {"page": page, "colors": colors}


def make_mosaic_images(height: int, width: int, bands: int) -> dict[str, NDArray[np.uint8]]:
    """Return H x W x C images by case name: random blocks of many sizes, tints and contrasts."""
    rng, images = np.random.default_rng(0), {}
    for index in range(MOSAIC_COUNT):
        block_count = 4 * (1 + index % 6)
        blocks = rng.normal(0, rng.uniform(10, 90), (block_count, block_count, 1))
        blocks = (blocks + rng.uniform(60, 230) + rng.uniform(-40, 40, bands)).clip(0, 255)
        rows, columns = (np.arange(length) * block_count // length for length in (height, width))
        images[f"mosaic{index}"] = blocks.astype(np.uint8)[rows][:, columns]
    return images


def read_known_answers(bundle: Bundle, tile: tuple[int, int] | None) -> dict[str, Arrays]:
    """Return the arrays that `bundle` stores for graphs of the fixed size `tile`, by case name."""
    name = bundle.manifest.known_answers[format_known_answer_key(tile)]
    cases: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for key, array in np.load(io.BytesIO(bundle.read(name)), allow_pickle=False).items():
        case, _, array_name = key.rpartition(_SEPARATOR)
        cases[case or TEST_PATTERN_CASE][array_name] = array
    return dict(cases)


def serialize_known_answers(cases: KnownAnswers) -> bytes:
    """Return the .npz file that `read_known_answers` reads."""
    arrays: dict[str, Any] = {
        name if case == TEST_PATTERN_CASE else f"{case}{_SEPARATOR}{name}": array
        for case, answer in cases.items()
        for name, array in answer.items()
    }
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def load_known_answers(bundle: Bundle, tile: tuple[int, int] | None) -> KnownAnswers:
    """Return the stored cases. If there is only the test pattern, the FP32 graphs compute more."""
    cases = read_known_answers(bundle, tile)
    if len(cases) > 1 or not has_reference_graphs(bundle.manifest):
        return cases
    encoder, decoder = open_reference_pair(bundle, threads=1)
    pattern = cases[TEST_PATTERN_CASE]
    snr_db, cbr = float(pattern["snr_db"]), Fraction(*pattern["cbr"].tolist())
    decodes_images, selects_own_rate = (
        "decoded" in pattern,
        bundle.manifest.model_info.selects_own_rate,
    )
    make_images = make_stress_images if decodes_images else make_mosaic_images
    for case, image in make_images(*pattern["image"].shape).items():
        try:
            frame = encoder.encode(image, snr_db, None if selects_own_rate else cbr, warn=False)
        except EdgeJsccError:  # a model that overflows on this image in FP32 has no answer for it
            continue
        if decodes_images:
            outputs = {"decoded": decoder.decode(frame)}
        else:
            ((_, arrays),) = decoder.run_tiles(frame.header, [frame.symbols])
            outputs = {f"output.{name}": array for name, array in arrays.items()}
        inputs = {"image": image, "snr_db": pattern["snr_db"], "cbr": pattern["cbr"]}
        if selects_own_rate:
            inputs["cbr"] = np.array(frame.header.cbr.as_integer_ratio())
        cases[case] = {**inputs, "symbols": frame.symbols, **outputs}
    return cases

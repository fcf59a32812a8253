"""Compares a loaded component with the output that PyTorch produced at export."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle.manifest import Manifest
from edgejscc.enums import Precision
from edgejscc.errors import EdgeJsccError
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Frame, Header, Symbols
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.known_answers import TEST_PATTERN_CASE, read_known_answers
from edgejscc.runtime.variable_rate import unpack_tile
from edgejscc.tasks.base import compute_relative_error
from edgejscc.tasks.registry import create_task

# Relative errors, far above each precision's rounding and far below an unrelated output's (1).
TOLERANCES = {
    Precision.FP32: 0.005,
    Precision.FP16: 0.02,
    Precision.BF16: 0.06,
    Precision.INT8: 0.25,
}
# Subtracted from 8-bit images, so that their mean does not dominate the norm.
_MID_GRAY = 127.5


def get_tolerance(manifest: Manifest, precision: Precision) -> float:
    """Return the maximum relative error of the model's self-test in `precision`."""
    factor = create_task(manifest).int8_tolerance_factor if precision == Precision.INT8 else 1
    return TOLERANCES[precision] * factor


def _compute_payload_error(
    encoder: Encoder, header: Header, image: NDArray[np.uint8], expected: Symbols
) -> float:
    """Reuse the stored rate map and skip its symbols, in which one changed bit alters half."""
    if (unpacked := unpack_tile(encoder.manifest, header, expected)) is None:
        return math.inf
    tile_format, (_, side_information) = unpacked
    actual = encoder.encode_with_side_information(
        image, header, tile_format, side_information, expected.size
    )
    return compute_relative_error(*map(tile_format.get_payload, (actual, expected)))


def compute_error(component: Encoder | Decoder, answer: Arrays) -> float:
    """Return the relative error of `component` on `answer`, one case of `read_known_answers`."""
    image, symbols = answer["image"], answer["symbols"]
    snr_db, cbr = float(answer["snr_db"]), Fraction(*answer["cbr"].tolist())
    header = Header(component.manifest.pair_id, image.shape, Tiling(*image.shape[:2]), cbr, snr_db)
    if isinstance(component, Encoder) and component.manifest.model_info.variable_rate:
        return _compute_payload_error(component, header, image, symbols)
    if isinstance(component, Encoder):
        frame = component.encode(image, snr_db, cbr, warn=False)
        return compute_relative_error(frame.symbols, symbols)
    if "decoded" in answer:
        decoded = component.decode(Frame(header, symbols))
        return compute_relative_error(decoded - _MID_GRAY, answer["decoded"] - _MID_GRAY)
    ((_, outputs),) = component.run_tiles(header, [symbols])
    expected = {name: answer[f"output.{name}"] for name in outputs}
    return component.task.compute_output_error(outputs, expected)


def run_self_test(component: Encoder | Decoder) -> float:
    """Return the relative error of `component` on the bundle's test pattern.

    Raises:
        EdgeJsccError: If the error exceeds `get_tolerance`, or is NaN.
    """
    answer = read_known_answers(component.bundle, component.variant.tile)[TEST_PATTERN_CASE]
    error = compute_error(component, answer)
    tolerance = get_tolerance(component.manifest, component.route.precision)
    if not error <= tolerance:
        raise EdgeJsccError(
            f"The {component.component} failed its self-test with {component.route}: relative "
            f"error {error:.2g} exceeds {tolerance:.2g}."
        )
    return error

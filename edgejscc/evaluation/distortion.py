"""The accuracy gate's loss for one decoded image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The added error of an image that decodes above this PSNR is measured against this PSNR.
PSNR_CEILING_DB = 40.0
# The minimum fraction of the deviation from the FP32 image that counts as added error.
MIN_DEVIATION_FRACTION = 0.5
# Rounding two images to integers adds 1/12 for each to their mean squared difference.
_ROUNDING_MSE = 2 / 12


def _compute_mse(first: NDArray[Any], second: NDArray[Any]) -> float:
    return float(np.square(first.astype(np.float32) - second).mean(dtype=np.float64))


def compute_image_drop(
    source: NDArray[Any],
    reference: NDArray[Any],
    candidate: NDArray[Any],
    white_level: int = 255,
    counts_deviation: bool = False,
) -> float:
    """Return the PSNR in dB that `candidate` loses against `reference`. It is never negative.

    If `reference` is above `PSNR_CEILING_DB`, the added error is relative to the error at that
    PSNR instead, since both are then invisible.

    Args:
        source: The H x W x C integer image that was sent.
        reference: Its FP32 reconstruction.
        candidate: Its reconstruction in reduced precision, with the same channel noise.
        white_level: The peak sample value.
        counts_deviation: Also count an error that happens to cancel part of the codec's own, by
            its deviation from `reference`.
    """
    reference_mse = _compute_mse(source, reference)
    added_mse = max(_compute_mse(source, candidate) - reference_mse, 0.0)
    if counts_deviation:
        deviation = _compute_mse(reference, candidate) - _ROUNDING_MSE
        added_mse = max(added_mse, MIN_DEVIATION_FRACTION * deviation)
    min_mse = white_level**2 * 10 ** (-PSNR_CEILING_DB / 10)
    return 10 * math.log10(1 + added_mse / max(reference_mse, min_mse))

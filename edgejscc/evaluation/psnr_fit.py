"""Fits a variable-rate model's PSNR estimate to the errors that its graphs produce."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import cycle
from pathlib import Path

import numpy as np

from edgejscc.bundle import Bundle
from edgejscc.link.channels import awgn
from edgejscc.runtime.pair import open_reference_pair
from edgejscc.runtime.variable_rate import unpack_tile
from edgejscc.variable_rate.quality import fit_coefficients
from edgejscc.variable_rate.tiles import get_conditions

CROP_SIZE = (256, 256)
TRIAL_COUNT = 320
# The fraction of the trials whose channel has the SNR that the encoder assumes.
_MATCHED_FRACTION = 0.6


def fit_psnr_coefficients(
    bundle: Bundle, files: Sequence[Path], trial_count: int = TRIAL_COUNT
) -> tuple[float, ...]:
    """Return `Manifest.psnr_coefficients` for `bundle`, which must have its FP32 ONNX graphs.

    Each trial transmits a crop of one of the image `files` at a random rate and SNR.
    """
    encoder, decoder = open_reference_pair(bundle)
    manifest, rng = bundle.manifest, np.random.default_rng(0)
    selected = [files[index] for index in rng.permutation(len(files))[:trial_count]]
    samples = encoder.task.load_calibration_samples(selected, CROP_SIZE)
    images = [sample.pad_to(CROP_SIZE).source.pixels for sample in samples]
    min_snr_db, max_snr_db = manifest.snr_db_range
    min_log_cbr, max_log_cbr = (math.log(Fraction(text)) for text in manifest.cbr_range)
    conditions, mses = [], []
    for _, image in zip(range(trial_count), cycle(images)):
        snr_db = assumed_snr_db = rng.uniform(min_snr_db, max_snr_db)
        if rng.random() > _MATCHED_FRACTION:
            snr_db = rng.uniform(min_snr_db, max_snr_db + 10)
        cbr = math.exp(rng.uniform(min_log_cbr, max_log_cbr))
        frame = encoder.encode(image, assumed_snr_db, cbr)
        symbols = awgn(frame.symbols, snr_db, rng)
        if (received := unpack_tile(manifest, frame.header, symbols)) is None:
            continue
        tile_format, (_, side_information) = received
        if not side_information.is_constant:
            decoded = decoder.decode(dataclasses.replace(frame, symbols=symbols), snr_db)
            mses.append(float(np.mean(np.square(decoded / 255 - image / 255))))
            conditions.append(
                get_conditions(tile_format, side_information, symbols.size, assumed_snr_db, snr_db)
            )
    return fit_coefficients(conditions, mses) if conditions else ()

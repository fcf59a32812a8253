"""Measures how far above the encoder's assumed SNR a decoder may be conditioned."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import Bundle
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.enums import Backend, Precision, TaskType
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.link.channels import awgn
from edgejscc.rate import ceil_divide
from edgejscc.runtime.conditioning import SnrMargins, can_mismatch_snr, get_measured_margins
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.pair import open_pair
from edgejscc.tasks.registry import create_task

CROP_SIZE = (96, 128)
ASSUMED_SNR_COUNT = 6
CANDIDATE_MARGINS_DB = (0, 1, 2, 3, 4, 6, 8, 11, 15, 20, 30)
# Half of the 0.1 dB that PSNR may fall on a better channel, to allow for other images.
TOLERANCE_DB = 0.05


def load_crops(bundle: Bundle, files: Sequence[Path] | None) -> list[NDArray[Any]]:
    """Return H x W x C uint8 crops of `files`, or of the sample photographs if it is None.

    A synthetic pattern is appended, since smooth content is the most sensitive to a mismatch.
    """
    manifest = bundle.manifest
    height, width = manifest.fixed_size or (
        ceil_divide(length, manifest.stride) * manifest.stride for length in CROP_SIZE
    )
    samples = create_task(manifest).load_calibration_samples(files, (height, width))
    crops = [sample.source.pixels for sample in samples]
    return [*crops, make_test_pattern(height, width, manifest.bands)]


def _iterate_margins(
    encoder: Encoder, decoder: Decoder, images: Sequence[NDArray[Any]], assumed_snr_db: float
) -> Iterator[tuple[float, NDArray[np.float64], NDArray[np.float64]]]:
    """Yield each margin from 0 dB up, with every image's PSNR at that SNR and without noise."""
    manifest = decoder.manifest
    # The highest rate has the least source distortion, so it is the most sensitive to a mismatch.
    cbr = Fraction(manifest.cbr_range[1])
    frames = [encoder.encode(image, assumed_snr_db, cbr) for image in images]
    max_margin_db = manifest.snr_db_range[1] - assumed_snr_db
    candidates = [margin for margin in CANDIDATE_MARGINS_DB if margin < max_margin_db]
    for margin_db in [*candidates, max_margin_db]:
        snr_db, noisy, noiseless = assumed_snr_db + margin_db, [], []
        for seed, (image, frame) in enumerate(zip(images, frames, strict=True)):
            symbols = awgn(frame.symbols, snr_db, np.random.default_rng(seed))
            received = dataclasses.replace(frame, symbols=symbols)
            noisy.append(compute_psnr(image, decoder.decode(received, snr_db)))
            noiseless.append(compute_psnr(image, decoder.decode(frame, snr_db)))
        yield round(float(margin_db), 2), np.array(noisy), np.array(noiseless)


def _measure_pair(encoder: Encoder, decoder: Decoder, images: Sequence[NDArray[Any]]) -> SnrMargins:
    """Raise each margin until an image's PSNR falls, or the mean PSNR without noise does."""
    low_db, high_db = decoder.manifest.snr_db_range
    grid = np.linspace(low_db, high_db, ASSUMED_SNR_COUNT, endpoint=False)
    assumed_snrs_db = np.unique(grid.round(2).clip(low_db, high_db)).tolist()
    sweeps = [_iterate_margins(encoder, decoder, images, snr_db) for snr_db in assumed_snrs_db]
    matched = [next(sweep) for sweep in sweeps]
    # If noise improves an image at margin 0, no margin makes its PSNR monotonic.
    is_monotonic = np.all([clean >= noisy - TOLERANCE_DB for _, noisy, clean in matched], axis=0)
    margins = []
    for sweep, (accepted_db, best_noisy, noiseless) in zip(sweeps, matched, strict=True):
        best_mean = noiseless.mean()
        for margin_db, noisy, noiseless in sweep:
            best_noisy, best_mean = np.maximum(best_noisy, noisy), max(best_mean, noiseless.mean())
            has_fallen = np.minimum(noisy, noiseless) < best_noisy - TOLERANCE_DB
            if np.any(has_fallen & is_monotonic) or noiseless.mean() < best_mean - TOLERANCE_DB:
                break
            accepted_db = margin_db
        margins.append(accepted_db)
    # A larger mismatch is never safer, so no limit may exceed that of a higher assumed SNR.
    limits_db = np.minimum.accumulate(np.add(assumed_snrs_db, margins)[::-1])[::-1]
    margins = (limits_db - assumed_snrs_db).round(2).tolist()
    return tuple(zip(assumed_snrs_db, margins, strict=True))


def measure_snr_margins(bundle: Bundle, images: Sequence[NDArray[Any]]) -> SnrMargins:
    """Return (assumed SNR, margin) pairs in dB across the trained range, from the FP32 graphs.

    `images` are H x W x C uint8. Margins that `bundle` already has do not affect the result.
    """
    low_db, high_db = bundle.manifest.snr_db_range
    unlimited = InMemoryBundle.from_bundle(bundle)
    unlimited.manifest = dataclasses.replace(
        bundle.manifest, snr_margins_db=((low_db, high_db - low_db),)
    )
    return _measure_pair(*open_pair(unlimited, Backend.ONNXRUNTIME, Precision.FP32), images)


def record_snr_margins(staged_bundle: InMemoryBundle, files: Sequence[Path] | None = None) -> None:
    """Store the margins in the manifest of `staged_bundle`, which must hold the onnx-fp32 variant.

    Margins that are not shipped are measured on `files`, or on the sample photographs.
    """
    manifest = staged_bundle.manifest
    if manifest.output == TaskType.RECONSTRUCTION and can_mismatch_snr(manifest):
        margins = get_measured_margins(manifest) or measure_snr_margins(
            staged_bundle, load_crops(staged_bundle, files)
        )
        staged_bundle.manifest = dataclasses.replace(manifest, snr_margins_db=margins)

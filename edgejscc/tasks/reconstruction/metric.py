"""Image quality: the means of each image's PSNR, SSIM and MS-SSIM."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.imaging.metrics import compute_psnr, compute_ssim_and_ms_ssim
from edgejscc.imaging.rasters import SourceImage
from edgejscc.tables import Column
from edgejscc.tasks.base import Metric, Sample, Scores, Thumbnail, convert_to_rgb

METRICS = (
    Column("psnr_db", "PSNR dB", ".2f"),
    Column("ssim", "SSIM", ".4f"),
    Column("ms_ssim", "MS-SSIM", ".4f"),
)
THUMBNAIL_SIZE = 224


def normalize_pair(
    source: SourceImage, decoded: NDArray[Any] | None
) -> tuple[NDArray[Any], NDArray[Any], int]:
    """Return the source and `decoded` as unsigned levels, and the peak level. None is black."""
    image, peak = source.normalize(source.pixels)
    return image, np.zeros_like(image) if decoded is None else source.normalize(decoded)[0], peak


def compute_sample_errors(
    image: NDArray[Any], decoded: NDArray[Any], valid: NDArray[Any] | None
) -> dict[str, Any]:
    """Return `rmse`, `band_rmse` and `max_error` of the `valid` samples, in the image's units."""
    squares, counts, max_error = [], [], 0.0
    for band in range(image.shape[2]):
        is_valid = ... if valid is None else valid[..., band]
        errors = np.abs(
            image[..., band][is_valid].astype(np.float64) - decoded[..., band][is_valid]
        )
        squares.append(float(np.square(errors).sum()))
        counts.append(errors.size)
        max_error = max(max_error, float(errors.max(initial=0)))
    band_rmse = [
        (s / count) ** 0.5 if count else None for s, count in zip(squares, counts, strict=True)
    ]
    rmse = (sum(squares) / sum(counts)) ** 0.5
    return {"rmse": rmse, "band_rmse": band_rmse, "max_error": max_error}


def compute_image_scores(
    image: NDArray[Any],
    decoded: NDArray[Any],
    white_level: float = 255,
    valid: NDArray[Any] | None = None,
) -> Scores:
    """Return the scores of `METRICS` for one image. A score is None if the image is too small.

    Args:
        image: The H x W x C source.
        decoded: Its reconstruction, with the same shape and dtype.
        white_level: The peak sample value.
        valid: H x W x C bool, True for the samples to score; by default, all of them.
    """
    arguments = image, decoded, white_level, valid
    ssim, ms_ssim = compute_ssim_and_ms_ssim(*arguments)
    return {"psnr_db": compute_psnr(*arguments), "ssim": ssim, "ms_ssim": ms_ssim}


class ImageQualityMetric(Metric[NDArray[Any]]):
    """The mean of each score of `METRICS`, or None if it is undefined for any image."""

    def __init__(self) -> None:
        self._image_count = 0
        self._totals: Scores = {}

    def update(self, sample: Sample, prediction: NDArray[Any] | None) -> None:
        """Score the valid samples of the source. A lost frame scores as a black image."""
        source = sample.source
        self.add_scores(self._compute_scores(source, prediction))

    def _compute_scores(self, source: SourceImage, decoded: NDArray[Any] | None) -> Scores:
        valid = source.get_valid_mask()
        return compute_image_scores(*normalize_pair(source, decoded), valid)

    def add_scores(self, scores: Scores) -> None:
        """Accumulate the scores of one image."""
        self._image_count += 1
        for key, score in scores.items():
            total = self._totals.get(key, 0.0)
            self._totals[key] = None if total is None or score is None else total + score

    def compute(self) -> Scores:
        return {
            key: None if total is None else total / self._image_count
            for key, total in self._totals.items()
        }


class PsnrMetric(ImageQualityMetric):
    """The mean PSNR in dB, without the cost of SSIM."""

    def _compute_scores(self, source: SourceImage, decoded: NDArray[Any] | None) -> Scores:
        valid = source.get_valid_mask()
        return {"psnr_db": compute_psnr(*normalize_pair(source, decoded), valid)}


def render_thumbnail(source: SourceImage, decoded: NDArray[Any] | None) -> Thumbnail:
    """Return a center crop of `decoded`, or of `source` if it is None.

    The crop is not scaled, since scaling would hide the codec's artifacts.
    """
    image, levels, white_level = normalize_pair(source, decoded)
    top, left = (max(0, (length - THUMBNAIL_SIZE) // 2) for length in image.shape[:2])
    window = np.s_[top : top + THUMBNAIL_SIZE, left : left + THUMBNAIL_SIZE]
    if decoded is None:
        caption = "Middle part" if max(image.shape[:2]) > THUMBNAIL_SIZE else ""
        return Thumbnail(convert_to_rgb(image[window], white_level), caption)
    psnr_db = compute_psnr(image, levels, white_level, source.get_valid_mask())
    return Thumbnail(convert_to_rgb(levels[window], white_level), f"{psnr_db:.2f} dB, whole image")

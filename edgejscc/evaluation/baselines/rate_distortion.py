"""One image's quality as a function of its compressed size."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

import numpy as np

from edgejscc.evaluation.baselines.codecs import ImageCodec, Pixels
from edgejscc.evaluation.image_scores import ImageScorer
from edgejscc.imaging.masks import MaskArray
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.tasks.base import Scores
from edgejscc.tasks.reconstruction.metric import compute_image_scores

_BLOCK_SIZE = 16


class RatePoint(NamedTuple):
    """The size and the scores of the image at `codec.levels[level_index]`."""

    level_index: int
    bit_count: int
    scores: Scores


class RateDistortionCurve:
    """Measures each point once, and only up to the largest budget that has been requested.

    `image` is H x W x C uint8, and `valid` marks the samples to score. If no file fits a budget,
    the result is the image's mean color.
    """

    def __init__(
        self,
        codec: ImageCodec,
        image: Pixels,
        valid: MaskArray | None = None,
        scorer: ImageScorer = compute_image_scores,
    ) -> None:
        self._codec, self._image, self._valid, self._scorer = codec, image, valid, scorer
        last_index = len(codec.levels) - 1
        self._pending_indices = iter([*range(0, last_index, codec.step), last_index])
        self._points: list[RatePoint] = []

    def interpolate_scores(self, bit_budget: float) -> Scores:
        """Interpolate in the logarithm of the size, as if the codec could fill any budget."""
        below, above = self._find_neighbors(bit_budget)
        if below is None:
            return self._outage_scores
        if above is None:
            return below.scores
        interval = math.log(above.bit_count / below.bit_count)
        fraction = math.log(bit_budget / below.bit_count) / interval
        return {
            key: None if low is None or high is None else low + fraction * (high - low)
            for (key, low), high in zip(below.scores.items(), above.scores.values(), strict=True)
        }

    def reconstruct_image(self, bit_budget: float) -> Pixels:
        """Return an image with the PSNR of `interpolate_scores`.

        A file at one quality level underfills the budget, and scores up to 0.9 dB less. The image
        therefore takes its blocks from two adjacent levels, which models a quantizer per block.
        """
        below, above = self._find_neighbors(bit_budget)
        if below is None:
            return self._make_mean_color_image()
        target_db = cast(float, self.interpolate_scores(bit_budget)["psnr_db"])
        levels = self._codec.levels[below.level_index : (above or below).level_index + 1]
        coarse = fine = self._codec.compress(self._image, levels[0]).pixels
        for level in levels[1:]:
            coarse, fine = fine, self._codec.compress(self._image, level).pixels
            psnrs_db = [compute_psnr(self._image, p, valid=self._valid) for p in (coarse, fine)]
            if min(psnrs_db) <= target_db <= max(psnrs_db):
                break
        return self._mix_blocks(coarse, fine, target_db)

    def _mix_blocks(self, coarse: Pixels, fine: Pixels, target_db: float) -> Pixels:
        """Replace scattered blocks of `coarse` by those of `fine`, up to a PSNR of `target_db`."""
        height, width, bands = self._image.shape
        valid = np.broadcast_to(True if self._valid is None else self._valid, self._image.shape)
        coarse_errors, fine_errors = (
            np.square(self._image.astype(np.int32) - pixels).sum(axis=2, where=valid).ravel()
            for pixels in (coarse, fine)
        )
        rows, columns = np.arange(height) // _BLOCK_SIZE, np.arange(width) // _BLOCK_SIZE
        priorities = np.random.default_rng(0).random((rows[-1] + 1, columns[-1] + 1))
        order = np.argsort(priorities[np.ix_(rows, columns)], axis=None, kind="stable")
        errors = np.cumsum(np.r_[coarse_errors.sum(), (fine_errors - coarse_errors)[order]])
        target_error = np.count_nonzero(valid) * 255**2 * 10 ** (-target_db / 10)
        replaced = order[: np.abs(errors - target_error).argmin()]
        mixed = coarse.reshape(-1, bands).copy()
        mixed[replaced] = fine.reshape(-1, bands)[replaced]
        return mixed.reshape(self._image.shape)

    def _find_neighbors(self, bit_budget: float) -> tuple[RatePoint | None, RatePoint | None]:
        """Return the predecessor of the first point over `bit_budget`, and that point."""
        while bit_budget > 0 and all(point.bit_count <= bit_budget for point in self._points):
            if (level_index := next(self._pending_indices, None)) is None:
                break
            file = self._codec.compress(self._image, self._codec.levels[level_index])
            scores = self._scorer(self._image, file.pixels, valid=self._valid)
            self._points.append(RatePoint(level_index, file.bit_count, scores))
        below = None
        for point in self._points:
            if point.bit_count > bit_budget:
                return below, point
            below = point
        return below, None

    @functools.cached_property
    def _outage_scores(self) -> Scores:
        return self._scorer(self._image, self._make_mean_color_image(), valid=self._valid)

    def _make_mean_color_image(self) -> Pixels:
        color = np.rint(self._image.mean(axis=(0, 1))).astype(np.uint8)
        return np.broadcast_to(color, self._image.shape)

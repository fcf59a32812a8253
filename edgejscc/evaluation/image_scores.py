"""The scores that `eval` reports for image codecs, beyond those of the task's own metric."""

from __future__ import annotations

import contextlib
import io
import math
import warnings
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError, import_optional, summarize_error
from edgejscc.imaging.metrics import PERFECT_PSNR_DB
from edgejscc.imaging.rasters import SourceImage
from edgejscc.tables import Column
from edgejscc.tasks.base import Sample, Scores, Task
from edgejscc.tasks.reconstruction.metric import (
    METRICS,
    ImageQualityMetric,
    compute_image_scores,
    normalize_pair,
)

# A function with the signature of `compute_image_scores`.
ImageScorer = Callable[..., Scores]
MS_SSIM_DB = Column("ms_ssim_db", "MS-SSIM dB", ".2f")
POOLED_PSNR = Column("pooled_psnr_db", "Pooled PSNR dB", ".2f")
LPIPS = Column("lpips", "LPIPS", ".4f")
IMAGE_METRICS = (*METRICS, MS_SSIM_DB, POOLED_PSNR)
# AlexNet's last pooling layer has no output for a smaller image.
MIN_LPIPS_SIZE = 31


def convert_error_to_db(error: float) -> float:
    """Return -10 log10(`error`), at most `PERFECT_PSNR_DB`."""
    return min(PERFECT_PSNR_DB, 10 * math.log10(1 / error)) if error > 0 else PERFECT_PSNR_DB


def add_ms_ssim_db(scores: Scores) -> Scores:
    """Return `scores` with `ms_ssim_db`, which is -10 log10(1 - `ms_ssim`)."""
    ms_ssim = scores["ms_ssim"]
    return scores | {MS_SSIM_DB.key: None if ms_ssim is None else convert_error_to_db(1 - ms_ssim)}


class DetailedImageMetric(ImageQualityMetric):
    """The scores of `IMAGE_METRICS`, and the means of any others that `scorer` returns.

    Attributes:
        last_scores: The scores of the most recent image.
    """

    def __init__(self, scorer: ImageScorer = compute_image_scores) -> None:
        super().__init__()
        self._scorer, self._squared_error, self._value_count = scorer, 0.0, 0
        self.last_scores: Scores = {}

    def update(self, sample: Sample, prediction: NDArray[Any] | None) -> None:
        source = sample.source
        scores = self._scorer(*normalize_pair(source, prediction), source.get_valid_mask())
        self.add_image(scores, count_valid_values(source))

    def add_image(self, scores: Scores, value_count: int) -> None:
        """Accumulate the scores of an image with `value_count` valid samples."""
        self.add_scores(scores)
        self.last_scores = scores
        self._squared_error += value_count * 10 ** (-(scores["psnr_db"] or 0.0) / 10)
        self._value_count += value_count

    def compute(self) -> Scores:
        pooled_psnr_db = convert_error_to_db(self._squared_error / self._value_count)
        return add_ms_ssim_db(super().compute()) | {POOLED_PSNR.key: pooled_psnr_db}


def has_image_metric(task: Task[Any]) -> bool:
    """Return whether `task` is scored as an image, so that `DetailedImageMetric` applies."""
    return isinstance(task.create_metric(), ImageQualityMetric)


def count_valid_values(source: SourceImage) -> int:
    """Return the number of samples of `source` that are scored."""
    valid = source.get_valid_mask()
    return source.pixels.size if valid is None else int(np.count_nonzero(valid))


def create_lpips_scorer() -> ImageScorer:
    """Return `compute_image_scores` with `lpips` added: version 0.1 on AlexNet, on the CPU.

    The score is None unless the image has 1 or 3 bands and sides of `MIN_LPIPS_SIZE` or more.

    Raises:
        InputError: If the `lpips` extra or AlexNet's weights are unavailable.
    """
    lpips, torch = import_optional("lpips", "lpips"), import_optional("torch", "lpips")
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.filterwarnings("ignore", module="torchvision")
            network = lpips.LPIPS(net="alex", pretrained=False, verbose=False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"`lpips` cannot load AlexNet's weights ({summarize_error(error)}). torchvision "
            f"downloads them to {torch.hub.get_dir()}/checkpoints. Offline, copy them there."
        ) from error
    # The linear layers are a pre-1.6 pickle, on which `pretrained=True` fails in current PyTorch.
    # The file is part of the installed package, and is trusted like the code that was imported.
    path = resources.files(lpips) / "weights" / "v0.1" / "alex.pth"
    network.load_state_dict(torch.load(str(path), "cpu", weights_only=False), strict=False)

    def compute_scores(
        image: NDArray[Any],
        decoded: NDArray[Any],
        white_level: float = 255,
        valid: NDArray[Any] | None = None,
    ) -> Scores:
        scores = compute_image_scores(image, decoded, white_level, valid)
        if min(image.shape[:2]) < MIN_LPIPS_SIZE or image.shape[2] not in (1, 3):
            return scores | {LPIPS.key: None}
        pair = np.stack([image, decoded]).astype(np.float32) / white_level
        if valid is not None:
            pair *= valid
        tensors = torch.from_numpy(pair).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
        with torch.inference_mode():
            return scores | {LPIPS.key: float(network(*tensors.split(1), normalize=True))}

    return compute_scores

"""The validation split of every task, and the image loading of the image codecs."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.imaging.band_mapping import MAX_LEVEL, BandMapping
from edgejscc.imaging.rasters import open_scene
from edgejscc.models.base import STRIDE
from edgejscc.training.crops import CropPool

MAX_VALIDATION_SIZE = 2048
# About 2 GB with the downscaled copies. A larger data set is loaded as successive random subsets.
MAX_POOL_VALUES = 600_000_000
STEPS_PER_POOL = 2000
# Each pool holds a different random window of a scene that exceeds this size.
MAX_POOLED_SIZE = 4096


def _read_band_groups(
    path: Path,
    bands: int,
    white_level: int | None,
    size: int,
    position: tuple[float, float] = (0, 0),
) -> Iterator[NDArray[np.float32]]:
    """Read at most `size` x `size` pixels, and yield each band group as H x W x `bands` in 0..1.

    `position` is the window's vertical and horizontal offset, as a fraction of the maximum.
    """
    with open_scene(path, bands, deep_white_level=white_level, use_mapping=True) as scene:
        top = int(position[0] * max(0, scene.shape[0] - size))
        left = int(position[1] * max(0, scene.shape[1] - size))
        pixels = scene[top : top + size, left : left + size]
    if mapping := BandMapping.from_metadata(scene.shape[2], scene.metadata):
        for group in mapping.groups:
            levels = mapping.extract_group(pixels, group, bands)
            yield np.divide(levels, MAX_LEVEL, dtype=np.float32)
    else:
        yield np.minimum(pixels.astype(np.float32) / scene.white_level, 1)


def select_validation_files(
    files: Sequence[Path], max_count: int, labels: Mapping[Path, int] | None = None
) -> list[Path]:
    """Select a tenth of `files` by the hash of their names, which is independent of the seed.

    Args:
        files: All files of the data set.
        max_count: The maximum number to select. It is approximate if there are `labels`.
        labels: Each file's class. With it, the selection is stratified: each class contributes at
            least one file, unless that is its only file.
    """
    ordered = sorted(files, key=lambda path: hashlib.sha256(os.fsencode(path.name)).digest())
    if labels is None:
        return ordered[: min(max_count, max(1, len(files) // 10))]
    fraction = min(0.1, max_count / len(files))
    files_by_class: dict[int, list[Path]] = {}
    for path in ordered:
        files_by_class.setdefault(labels[path], []).append(path)
    selected = []
    for members in files_by_class.values():
        selected += members[: min(len(members) - 1, max(1, round(fraction * len(members))))]
    return selected


def exclude_validation_files(
    files: Sequence[Path], validation_files: Sequence[Path], data: Path
) -> list[Path]:
    """Return the `files` of the data set `data` that do not resolve to one of `validation_files`.

    Raises:
        InputError: If the training set or the validation set is empty.
    """
    excluded = {path.resolve() for path in validation_files}
    training_files = [path for path in files if path.resolve() not in excluded]
    if not training_files or not validation_files:
        raise InputError(
            f"{data} has too few images: {len(training_files)} for training and "
            f"{len(validation_files)} for validation. Each requires at least 1."
        )
    return training_files


def load_validation_images(
    files: list[Path],
    device: torch.device,
    bands: int = 3,
    white_level: int | None = None,
    stride: int = STRIDE,
) -> Iterator[Tensor]:
    """Yield each image as 1 x C x H x W in 0..1, cropped to one tile and padded to `stride`."""
    groups = (_read_band_groups(path, bands, white_level, MAX_VALIDATION_SIZE) for path in files)
    for image in itertools.chain.from_iterable(groups):
        padding = [(0, -size % stride) for size in image.shape[:2]] + [(0, 0)]
        yield torch.from_numpy(np.pad(image, padding, "edge")).to(device).permute(2, 0, 1)[None]


class TrainingImages:
    """Loads the crop pool of each step. Its content depends only on the seed and the step."""

    def __init__(
        self,
        files: list[Path],
        seed: int,
        device: torch.device,
        bands: int = 3,
        white_level: int | None = None,
    ) -> None:
        self.files, self.seed, self.device = files, seed, device
        self.bands, self.white_level = bands, white_level
        self._pool: CropPool | None = None
        self._pool_index = 0
        self._is_complete = False

    def load_pool(self, step: int) -> CropPool:
        """Return the pool for `step`. A partial pool is replaced every `STEPS_PER_POOL` steps."""
        pool_index = step // STEPS_PER_POOL
        if self._pool is None or (pool_index != self._pool_index and not self._is_complete):
            self._pool = None  # Free the old pool before allocating the new one.
            self._pool_index = pool_index
            self._pool = CropPool(self._read_images(), self.device)
        return self._pool

    def _read_images(self) -> list[NDArray[np.float16]]:
        rng = np.random.default_rng([self.seed, self._pool_index])
        order = rng.permutation(len(self.files))
        images, value_count = {}, 0
        for index in order:
            if value_count >= MAX_POOL_VALUES:
                break
            position = rng.random(), rng.random()
            groups = _read_band_groups(
                self.files[index], self.bands, self.white_level, MAX_POOLED_SIZE, position
            )
            images[index] = [image.astype(np.float16) for image in groups]
            value_count += sum(image.size for image in images[index])
        has_cropped_images = any(
            MAX_POOLED_SIZE in first.shape[:2] for first, *_ in images.values()
        )
        self._is_complete = len(images) == len(self.files) and not has_cropped_images
        # Use file order, so that a complete pool is independent of the step that loaded it.
        return [image for index in sorted(images) for image in images[index]]

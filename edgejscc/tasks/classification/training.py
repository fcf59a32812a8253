"""The training objective of a classifier, on a directory per class."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from edgejscc.imaging.pixels import resize_image
from edgejscc.imaging.rasters import open_scene
from edgejscc.rate import ceil_divide
from edgejscc.tasks.classification.dataset import (
    find_skipped_files,
    list_labeled_images,
    read_classes,
)
from edgejscc.tasks.classification.model import Classifier
from edgejscc.training.cache import load_or_build_cache
from edgejscc.training.dataset import exclude_validation_files, select_validation_files
from edgejscc.training.objective import SupervisedObjective
from edgejscc.training.settings import SupervisedSettings

logger = logging.getLogger(__name__)

# The CAM paper's image size, which is the limit of the size that is derived from the data.
MAX_DEFAULT_IMAGE_SIZE = 224
MAX_VALIDATION_IMAGES = 800
STANDARDIZER_SAMPLE_COUNT = 256
# The number of pixels in a batch that the backbone processes without gradients.
INFERENCE_BATCH_PIXELS = 2**17


def augment_images(images: Tensor, generator: torch.Generator) -> Tensor:
    """Randomly rotate, flip and shift each of the square overhead `images` (B x C x H x W)."""
    size, max_shift = images.shape[2], images.shape[2] // 16
    padded = F.pad(images, (max_shift,) * 4, "reflect")
    draws = torch.randint(2**16, (len(images), 3), generator=generator, device=images.device)
    results = []
    for image, (orientation, row, column) in zip(padded, draws.tolist(), strict=True):
        top, left = row % (2 * max_shift + 1), column % (2 * max_shift + 1)
        image = image[:, top : top + size, left : left + size].rot90(orientation % 4, (1, 2))
        results.append(image.flip(2) if orientation & 4 else image)
    return torch.stack(results)


class ClassificationObjective(SupervisedObjective):
    """Cross-entropy over the channel.

    The cache has one C x H x W entry per image, training images first. An entry is the backbone's
    feature map, or the pixels if the backbone is fine-tuned.
    """

    model: Classifier

    def __init__(self, settings: SupervisedSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        classes = read_classes(settings.data)
        self.load_model(classes=classes, image_size=self._infer_image_size(classes))
        labels = self._read_labels(settings.data)
        if settings.validation:
            validation_labels = self._read_labels(settings.validation)
        else:
            selected = select_validation_files(list(labels), MAX_VALIDATION_IMAGES, labels)
            validation_labels = {path: labels[path] for path in sorted(selected)}
        files = exclude_validation_files(list(labels), list(validation_labels), settings.data)
        config = self.model.config
        self.training_samples = [(path, config.classes[labels[path]]) for path in files]
        self.files = [*files, *validation_labels]
        labels |= validation_labels
        self.labels = torch.tensor([labels[path] for path in self.files], device=device)
        self.chunk_size = max(1, INFERENCE_BATCH_PIXELS // config.input_size**2)

    def _infer_image_size(self, classes: Sequence[str]) -> int:
        if not self.settings.is_new:
            return MAX_DEFAULT_IMAGE_SIZE
        first_image = list_labeled_images(self.settings.data, classes)[0]
        with open_scene(first_image.path, self.settings.config.get("bands", 3)) as scene:
            return max(8, min(*scene.shape[:2], MAX_DEFAULT_IMAGE_SIZE))

    def _read_labels(self, directory: Path) -> dict[Path, int]:
        labels = dict(list_labeled_images(directory, self.model.config.classes))
        for note in find_skipped_files(directory, labels):
            logger.warning(note)
        return labels

    def prepare(self, step: int) -> None:
        """Build or open the cache, and compute the feature statistics."""
        config, count = self.model.config, len(self.training_samples)
        held_out_count = len(self.files) - count
        logger.info(
            f"{count} images in {len(config.classes)} classes, and {held_out_count} held out"
        )
        key: list[object] = [config.bands, config.white_level, config.image_size, config.input_size]
        key += [config.backbone, config.backbone_digest, config.feature_stride]
        self.cache = load_or_build_cache(self.settings.output, self.files, key, self._make_entries)
        indices = range(0, count, max(1, count // STANDARDIZER_SAMPLE_COUNT))
        chunk_count = ceil_divide(len(indices), self.chunk_size)
        # The model stays in training mode, in which a fine-tuned backbone uses batch statistics.
        # Interleaved chunks mix the classes, as a training batch does.
        with torch.no_grad(), self.autocast:
            maps = [self._load_features(indices[i::chunk_count]) for i in range(chunk_count)]
        self.start_epochs(count, torch.cat(maps))

    def _split_chunks(self, indices: range) -> list[range]:
        starts = range(0, len(indices), self.chunk_size)
        return [indices[start : start + self.chunk_size] for start in starts]

    def _read_pixels(self, path: Path) -> Tensor:
        config = self.model.config
        with open_scene(path, config.bands, deep_white_level=config.white_level) as scene:
            pixels = resize_image(scene.read_8_bits(), config.image_size, config.image_size)
        return torch.tensor(pixels).permute(2, 0, 1)

    def _make_entries(self) -> Iterator[Tensor]:
        for chunk in self._split_chunks(range(len(self.files))):
            entries = torch.stack([self._read_pixels(self.files[index]) for index in chunk])
            if not self.model.config.fine_tune:
                with torch.no_grad(), self.autocast:
                    entries = self.run_backbone(entries)
            yield from entries

    def _load_features(self, indices: Sequence[int], augment: bool = False) -> Tensor:
        entries = torch.stack([self.cache[index] for index in indices]).to(self.device)
        if not self.model.config.fine_tune:
            return entries.contiguous(memory_format=torch.channels_last)
        return self.run_backbone(augment_images(entries, self.generator) if augment else entries)

    def compute_loss(self, batch: list[int]) -> Tensor:
        """Return the classifier's loss on the images with the indices in `batch`."""
        with self.autocast:
            features = self._load_features(batch, augment=True)
            channel = self.sample_channel(len(batch), 1, 1)
            return self.model.compute_loss(features, self.labels[batch], *channel)

    def validate(self) -> dict[str, float]:
        """Return the top-1 accuracy in percent at three SNRs, at the highest CBR."""
        min_snr, max_snr = self.model.config.snr_db_range
        correct_counts = dict.fromkeys((max_snr, 0.75 * min_snr + 0.25 * max_snr, min_snr), 0)
        indices = range(self.sample_count, len(self.files))
        for chunk in self._split_chunks(indices):
            with self.autocast:
                features = self._load_features(chunk).float()
            for snr_db in correct_counts:
                channel = self.sample_validation_channel(snr_db, len(chunk), 1, 1)
                predictions = self.model.compute_scores(features, *channel).argmax(dim=1)
                correct_counts[snr_db] += int((predictions == self.labels[list(chunk)]).sum())
        return {
            f"% ({snr_db:g} dB)": 100 * count / len(indices)
            for snr_db, count in correct_counts.items()
        }

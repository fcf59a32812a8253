"""The training objective of a detector, on crops of cached feature maps."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.imaging.rasters import open_scene
from edgejscc.models.cam import compute_feature_loss
from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.dataset import (
    GroundTruthBoxes,
    collect_class_names,
    make_ground_truth,
    read_detection_dataset,
)
from edgejscc.tasks.detection.loss import DetectionTargets, compute_detection_loss
from edgejscc.tasks.detection.metric import DetectionMatcher
from edgejscc.tasks.detection.model import Detector
from edgejscc.training.cache import load_or_build_cache
from edgejscc.training.dataset import exclude_validation_files, select_validation_files
from edgejscc.training.objective import ChannelBatch, SupervisedObjective
from edgejscc.training.settings import SupervisedSettings

logger = logging.getLogger(__name__)

MAX_VALIDATION_IMAGES = 200
STANDARDIZER_SAMPLE_COUNT = 64
# The other crops are positioned uniformly, so that the model also sees background at full power.
OBJECT_CROP_FRACTION = 0.8
# The eight orientations as (flip x, flip y, transpose). The most dissimilar ones come first.
VIEWS = ((0, 0, 0), (1, 0, 1), (1, 1, 0), (0, 0, 1), (1, 0, 0), (0, 1, 1), (0, 1, 0), (1, 1, 1))


def transform_image(pixels: Tensor, view: int) -> Tensor:
    """Return `pixels` (H x W x C) in the orientation `VIEWS[view]`."""
    flip_x, flip_y, transpose = VIEWS[view]
    pixels = pixels.flip([axis for axis, is_flipped in enumerate((flip_y, flip_x)) if is_flipped])
    return pixels.transpose(0, 1) if transpose else pixels


def transform_boxes(
    objects: GroundTruthBoxes, height: int, width: int, view: int
) -> GroundTruthBoxes:
    """Return the `objects` of a `height` x `width` image in the orientation `VIEWS[view]`."""
    *flips, transpose = VIEWS[view]
    corners = np.where(flips, (width, height) - objects.corners, objects.corners)
    return objects._replace(corners=corners[..., ::-1] if transpose else corners)


def _serialize_objects(objects: GroundTruthBoxes, classes: Sequence[str]) -> list[Any]:
    """Return one JSON row per object, sorted. Corners are rounded to 0.01 pixel."""
    names = [classes[label] for label in objects.labels]
    corners = np.rint(100 * objects.corners).astype(np.int64).tolist()
    flags = objects.ignored.tolist(), objects.crowds.tolist()
    return sorted(zip(names, corners, *flags, strict=True))


class DetectionObjective(SupervisedObjective):
    """The losses of both R-CNN stages. A sample is one view of one image.

    The cache has one H x W x C entry per sample, training samples first, and then the images'
    sizes. An entry is the backbone's feature map, or the pixels if the backbone is fine-tuned.
    """

    default_epochs = 20
    default_batch_size = 8
    model: Detector

    def __init__(self, settings: SupervisedSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        oriented = settings.read_task_name() == "obb"
        labels = read_detection_dataset(settings.data, oriented)
        files, classes = list(labels), collect_class_names(labels)
        if not classes:
            raise InputError(f"{settings.data} has no labeled objects to train on.")
        if settings.validation:
            validation_labels = read_detection_dataset(settings.validation, oriented)
            validation_files = list(validation_labels)
            labels |= validation_labels
        else:
            validation_files = sorted(select_validation_files(files, MAX_VALIDATION_IMAGES))
        files = exclude_validation_files(files, validation_files, settings.data)
        self.load_model(classes=classes)
        config = self.model.config
        self.ground_truth = {
            path: make_ground_truth(labels[path], config.classes) for path in labels
        }
        self.training_samples = [
            (path, _serialize_objects(self.ground_truth[path], config.classes)) for path in files
        ]
        self.views = [(path, view) for path in files for view in range(config.views)]
        self.views += [(path, 0) for path in validation_files]

    def prepare(self, step: int) -> None:
        """Build or open the cache, transform the labels, and compute the feature statistics."""
        config, image_count = self.model.config, len(self.training_samples)
        count = image_count * config.views
        held_out_count = len(self.views) - count
        logger.info(
            f"{image_count} images, {len(config.classes)} classes, {held_out_count} held out"
        )
        key = (
            config.bands,
            config.white_level,
            config.backbone,
            config.backbone_digest,
            config.stride,
        )
        files = [path for path, _ in self.views]
        self.cache = load_or_build_cache(self.settings.output, files, key, self._make_entries)
        size_digits = self.cache[len(self.views)].long()
        self.image_sizes = (size_digits[..., 0] + 256 * size_digits[..., 1]).tolist()
        self.objects = []
        for (path, view), (height, width) in zip(self.views, self.image_sizes, strict=True):
            clipped = self.ground_truth[path].clip_to_image(height, width, config.oriented)
            self.objects.append(transform_boxes(clipped, height, width, view))
        indices = range(0, count, max(1, count // STANDARDIZER_SAMPLE_COUNT))
        with torch.no_grad(), self.autocast:
            maps = [self._load_features(self.cache[i][None])[0, :, ::2, ::2] for i in indices]
        self.start_epochs(count, maps)

    def _make_entries(self) -> Iterator[Tensor]:
        config, size_digits = self.model.config, []
        for path, view in self.views:
            if view == 0:
                with open_scene(path, config.bands, deep_white_level=config.white_level) as scene:
                    pixels = torch.tensor(scene.read_8_bits())
            # Two base-256 digits, which the cache's bf16 represents exactly.
            size_digits.append([(size % 256, size // 256) for size in pixels.shape[:2]])
            image = transform_image(pixels, view).numpy()
            padding = [(0, -size % config.stride) for size in image.shape[:2]]
            entry = torch.from_numpy(np.pad(image, [*padding, (0, 0)], "edge"))
            if not config.fine_tune:
                with torch.no_grad(), self.autocast:
                    entry = self.run_backbone(entry[None].permute(0, 3, 1, 2))[0].permute(1, 2, 0)
            yield entry
        yield torch.tensor(size_digits)

    def _load_features(self, entries: Tensor) -> Tensor:
        """Convert B x H x W x C cache entries to B x C x H x W feature maps."""
        entries = entries.to(self.device).permute(0, 3, 1, 2)
        return self.run_backbone(entries) if self.model.config.fine_tune else entries

    def _sample_crop(self, index: int) -> tuple[Tensor, GroundTruthBoxes]:
        config, entry, objects = self.model.config, self.cache[index], self.objects[index]
        stride = 1 if config.fine_tune else config.stride
        size, draws = config.crop // stride, torch.rand(4, dtype=torch.float64).numpy()
        height, width, _ = entry.shape
        max_origin = np.maximum([width - size, height - size], 0)
        origin = draws[:2] * (max_origin + 1)
        if len(objects.labels) and draws[2] < OBJECT_CROP_FRACTION:
            center = objects.corners[int(draws[3] * len(objects.labels))].mean(axis=0)
            origin = center / stride - (0.1 + 0.8 * draws[:2]) * size
        left, top = origin.clip(0, max_origin).astype(int).tolist()
        crop = entry[top : top + size, left : left + size]
        crop = F.pad(crop, (0, 0, 0, size - crop.shape[1], 0, size - crop.shape[0]))
        return crop, objects.crop(left * stride, top * stride, config.crop, config.crop)

    def _transmit_and_restore(self, features: Tensor, channel: ChannelBatch) -> Tensor:
        received = self.model.transmit_features(features, *channel)
        return self.model.decoder.restore(received, channel.cbr)

    def compute_loss(self, batch: list[int]) -> Tensor:
        """Return the detection loss on one random crop of each sample in `batch`."""
        config = self.model.config
        crops, objects = zip(*map(self._sample_crop, batch), strict=True)
        targets = DetectionTargets.from_batch(objects, config.oriented, self.device)
        with self.autocast:
            features = self.model.encoder.standardiser(self._load_features(torch.stack(crops)))
            channel = self.sample_channel(len(batch), *features.shape[2:])
            restored = self._transmit_and_restore(features, channel)
            loss = compute_detection_loss(self.model.decoder.head, restored, targets)
            # The gated compressor suppresses the background, which the feature loss would penalize.
            if config.restorer and config.compressor == "linear":
                return loss + compute_feature_loss(restored, features)
        return loss

    def validate(self) -> dict[str, float]:
        """Return AP50 on the uncropped images at two SNRs, at the highest CBR."""
        config = self.model.config
        min_snr, max_snr = config.snr_db_range
        snrs_db = 0.25 * min_snr + 0.75 * max_snr, 0.75 * min_snr + 0.25 * max_snr
        matchers = {snr_db: DetectionMatcher(len(config.classes)) for snr_db in snrs_db}
        for index in range(self.sample_count, len(self.views)):
            with self.autocast:
                features = self._load_features(self.cache[index][None])
            features = self.model.encoder.standardiser(features)
            height, width = self.image_sizes[index]
            for snr_db, matcher in matchers.items():
                channel = self.sample_validation_channel(snr_db, 1, *features.shape[2:])
                with self.autocast:
                    outputs = self.model.decoder.head(self._transmit_and_restore(features, channel))
                boxes = Boxes.from_outputs(*(output[0].cpu().numpy() for output in outputs))
                boxes = boxes.filter_and_suppress(height, width, config.oriented)
                matcher.add(boxes, self.objects[index])
        return {
            f"AP50 ({snr_db:g} dB)": matcher.compute_mean_precision()
            for snr_db, matcher in matchers.items()
        }

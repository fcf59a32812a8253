"""The object detector: the encoder transmits one feature map, and the decoder is an R-CNN."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from edgejscc.enums import Component, TaskType
from edgejscc.errors import InputError
from edgejscc.models.backbones import Backbone
from edgejscc.models.base import CodecDecoder
from edgejscc.models.cam import CamConfig, FeatureEncoder, Projection, TaskModel
from edgejscc.tasks.detection import box_coding
from edgejscc.tasks.detection.folding import fold_detector
from edgejscc.tasks.detection.heads import BoxHead, FeaturePyramid, RegionProposalNetwork
from edgejscc.tasks.detection.synthetic import make_speckled_scene

MAX_CLASSES = 1000
GATE_WIDTH = 32


@dataclass(frozen=True)
class DetectorConfig(CamConfig):
    """The configuration of a `Detector`."""

    task: str = "hbb"
    cbr_range: tuple[str, str] = ("1/60", "1/30")
    feature_stride: int = 8
    # "linear" is the paper's CAM. "gated" also learns a spatial power allocation.
    compressor: str = "gated"
    # The pyramid's strides (by default `feature_stride`), its channel count, and the number of
    # convolutions in its `ContextBlock`.
    levels: tuple[int, ...] = ()
    width: int = 64
    context: int = 3
    # In positions of each level.
    anchor_sizes: tuple[float, ...] = (2, 5, 12)
    pixels_per_proposal: int = 1024
    roi_size: int = 5
    hidden: int = 192
    # For training: the crop size in pixels, and how many of an image's 8 orientations are cached.
    crop: int = 256
    views: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "levels", levels := self.levels or (self.stride,))
        if not 1 <= len(set(self.classes)) == len(self.classes) <= MAX_CLASSES:
            raise ValueError(f"classes must hold 1 to {MAX_CLASSES} different class names")
        if self.compressor not in ("linear", "gated"):
            raise ValueError('compressor must be "linear" or "gated"')
        if self.stride not in levels or levels != tuple(levels[0] << i for i in range(len(levels))):
            raise ValueError("levels must double from one to the next, and include feature_stride")
        if self.pixels_per_proposal < levels[0] ** 2:
            raise ValueError("pixels_per_proposal must be at least the square of the first level")
        if self.crop < 4 * self.stride or self.crop % self.stride or not 1 <= self.views <= 8:
            raise ValueError("crop must be feature_stride times 4 or more, and views 1 to 8")
        if min(self.width, self.roi_size, self.hidden, min(self.anchor_sizes)) <= 0:
            raise ValueError("width, roi_size, hidden and anchor_sizes must be above 0")

    @property
    def stride(self) -> int:
        return self.feature_stride

    @property
    def oriented(self) -> bool:
        return self.task == "obb"


class GatedProjection(nn.Module):
    """A compressor with a spatial gate, which moves power from the background to objects."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.projection = Projection(inputs, outputs, groups)
        self.hidden = nn.Sequential(nn.Conv2d(inputs, GATE_WIDTH, 1), nn.ReLU())
        self.correction = nn.Conv2d(GATE_WIDTH, outputs, 1)
        self.gate = nn.Sequential(nn.Conv2d(GATE_WIDTH, 1, 3, padding=1), nn.Sigmoid())

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.hidden(features)
        return (self.projection(features) + self.correction(hidden)) * self.gate(hidden)


class DetectionHead(nn.Module):
    """Restored features to B x N x 6 boxes and their B x N x classes scores, before any NMS."""

    def __init__(self, config: DetectorConfig, channels: int) -> None:
        super().__init__()
        self.config, width, levels = config, config.width, config.levels
        self.pyramid = FeaturePyramid(channels, width, config.stride, levels, config.context)
        self.proposer = RegionProposalNetwork(width, levels, config.anchor_sizes, config.oriented)
        pooled = [level for level in levels if level <= config.stride]
        self.refiner = BoxHead(
            width,
            pooled,
            config.roi_size,
            config.hidden,
            len(config.classes),
            5 if config.oriented else 4,
        )

    def count_proposals(self, restored: Tensor) -> int:
        """Return the number of proposals per image, which is proportional to its area."""
        pixels = restored.shape[2] * restored.shape[3] * self.config.stride**2
        # Round up without a negative operand, because ONNX's integer division truncates.
        return (pixels + self.config.pixels_per_proposal - 1) // self.config.pixels_per_proposal

    def forward(self, restored: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.pyramid(restored)
        proposals, objectness = self.proposer(maps).select_top(self.count_proposals(restored))
        logits, offsets = self.refiner(maps, proposals)
        scores = (logits.softmax(dim=2)[..., 1:] * objectness[..., None]).sqrt()
        return box_coding.decode_boxes(proposals, offsets), scores


class DetectorDecoder(CodecDecoder):
    """Maps a received code to the boxes and scores of `DetectionHead`."""

    def __init__(self, config: DetectorConfig, channels: int) -> None:
        super().__init__(config)
        self.restorer: nn.Module = nn.Identity()
        if config.restorer:
            self.restorer = Projection(config.code_channels, channels, config.groups)
        self.head = DetectionHead(config, channels if config.restorer else config.code_channels)

    def restore(self, code: Tensor, cbr: Tensor) -> Tensor:
        """Return the B x C x H x W features that the head receives."""
        return self.restorer(self.mask(code, cbr))

    def forward(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return B x N x 6 boxes and B x N x classes scores. `snr_db` is unused."""
        return self.head(self.restore(code, cbr))


def _check_variable_size(backbone: Backbone) -> None:
    hint = "A detector needs a backbone that takes any size, such as a ResNet or a ConvNeXt."
    for positions in (5, 7), (6, 4):
        height, width = (count * backbone.stride for count in positions)
        if backbone.map_size(height, width, hint) != positions:
            raise InputError(f"{backbone.name} drops the edges of an image. {hint}")


class Detector(TaskModel):
    """Faster R-CNN for the task "hbb", and Oriented R-CNN for "obb"."""

    output = TaskType.DETECTION
    output_names = ("boxes", "scores")
    fp32_only = (Component.DECODER,)
    config: DetectorConfig
    decoder: DetectorDecoder

    def __init__(self, name: str, config: DetectorConfig, trained: bool = False) -> None:
        backbone = config.open_backbone(trained)
        if not trained:
            _check_variable_size(backbone)
        compressor_class = GatedProjection if config.compressor == "gated" else Projection
        compressor = compressor_class(backbone.channels, config.code_channels, config.groups)
        encoder = FeatureEncoder(config, backbone, compressor)
        super().__init__(name, config, encoder, DetectorDecoder(config, backbone.channels))

    def fold_for_export(self, module: nn.Module) -> None:
        """Apply the rewrites of `folding` to the decoder."""
        if isinstance(module, DetectorDecoder):
            fold_detector(module)

    def make_validation_image(self, pattern: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return bright bars. Without objects, the transmit gain amplifies rounding errors."""
        return make_speckled_scene(pattern.shape[0], pattern.shape[1], 0)[0].repeat(
            pattern.shape[2], axis=2
        )

    def get_details(self) -> dict[str, Any]:
        """Add the group count and the processing steps."""
        return super().get_details() | {
            "groups": self.config.groups,
            "preprocess": "none: the graph normalises for the backbone",
            "postprocess": "boxes holds centre x, centre y, w, h in pixels, and the cosine and "
            "sine of w's direction; scores holds one for each class; apply NMS within each class",
        }

"""The scene classifier. Its input has a fixed size, and its code has a single position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from edgejscc.enums import Component, TaskType
from edgejscc.errors import InputError
from edgejscc.models.backbones import Backbone
from edgejscc.models.base import CONDITIONING_INPUTS, CodecDecoder, count_symbols
from edgejscc.models.cam import (
    CamConfig,
    FeatureEncoder,
    Projection,
    TaskModel,
    compute_feature_loss,
)
from edgejscc.rate import ceil_divide
from edgejscc.tasks.classification.codewords import CodewordCompressor, Correlator, Posterior

MAX_IMAGE_SIZE = 1024
MAX_CLASSES = 1000
LABEL_SMOOTHING = 0.1
VALIDATION_TINT_COUNT = 16


@dataclass(frozen=True)
class ClassifierConfig(CamConfig):
    """The configuration of a `Classifier`."""

    # 192 to 784 symbols at 64 x 64. The paper sends 32 x 7 x 7 real values, which is 784.
    cbr_range: tuple[str, str] = ("1/64", "49/768")
    # The height and width of the graph's input, and the size to which the backbone's is resized.
    image_size: int = 64
    input_size: int = 224
    # "linear" is the paper's CAM, and "codewords" the class-aware one.
    compressor: str = "linear"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= len(set(self.classes)) == len(self.classes) <= MAX_CLASSES:
            raise ValueError(f"classes must hold 2 to {MAX_CLASSES} different class names")
        if not all(8 <= size <= MAX_IMAGE_SIZE for size in (self.image_size, self.input_size)):
            raise ValueError(f"image_size and input_size must be between 8 and {MAX_IMAGE_SIZE}")
        if self.compressor not in ("linear", "codewords"):
            raise ValueError('compressor must be "linear" or "codewords"')

    @property
    def stride(self) -> int:
        return self.image_size


class _Encoder(FeatureEncoder):
    def __init__(self, config: ClassifierConfig, backbone: Backbone, compressor: nn.Module) -> None:
        super().__init__(config, backbone, compressor)
        self.input_size, self.length = config.input_size, config.code_channels

    def extract(self, image: Tensor) -> Tensor:
        if image.shape[2:] != (self.stride, self.stride):
            raise InputError(
                f"Image size {image.shape[2]}x{image.shape[3]} is not {self.stride}x{self.stride}. "
                "Resize the image."
            )
        if self.input_size != self.stride:
            image = F.interpolate(image, (self.input_size, self.input_size), mode="bilinear")
        return self.backbone(image)

    def compress(self, features: Tensor) -> Tensor:
        return self.compressor(features).flatten(1)[:, : self.length, None, None]


class _Head(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.mean(dim=(2, 3)))


class _LinearDecoder(CodecDecoder):
    """`map_shape` is the compressed map's C', H', W', and `channels` is the backbone's C."""

    def __init__(self, config: ClassifierConfig, map_shape: tuple[int, ...], channels: int) -> None:
        super().__init__(config)
        self.map_shape = map_shape
        self.padding_count = torch.Size(map_shape).numel() - config.code_channels
        self.restorer: nn.Module = nn.Identity()
        if config.restorer:
            self.restorer = Projection(map_shape[0], channels, config.groups)
        self.head = _Head(channels if config.restorer else map_shape[0], len(config.classes))

    def restore(self, code: Tensor, cbr: Tensor) -> Tensor:
        values = self.mask(code, cbr).flatten(1)
        if self.padding_count:
            values = torch.cat([values, values.new_zeros(len(values), self.padding_count)], dim=1)
        return self.restorer(values.reshape(-1, *self.map_shape))

    def forward(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        return self.head(self.restore(code, cbr)).softmax(dim=1)


class _CodewordDecoder(CodecDecoder):
    def __init__(self, config: ClassifierConfig) -> None:
        super().__init__(config)
        self.restorer = Correlator(len(config.classes), config.code_channels)
        self.head = Posterior()

    def compute_logits(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        symbols = count_symbols(code, cbr, self.values_per_position)
        return self.head(self.restorer(self.mask(code, cbr)), snr_db, symbols)

    def forward(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        return self.compute_logits(code, snr_db, cbr).softmax(dim=1)


class Classifier(TaskModel):
    """A classifier whose decoder returns the class probabilities, B x classes."""

    output = TaskType.CLASSIFICATION
    output_names = ("scores",)
    config: ClassifierConfig
    decoder: _LinearDecoder | _CodewordDecoder

    def __init__(self, name: str, config: ClassifierConfig, trained: bool = False) -> None:
        backbone = config.open_backbone(trained, config.input_size)
        channels, length = backbone.channels, config.code_channels
        size = config.input_size
        rows, columns = backbone.map_size(
            size, size, "Choose another with `config` input_size=SIZE."
        )
        compressor: nn.Module
        decoder: nn.Module
        if config.compressor == "codewords":
            compressor = CodewordCompressor(channels, len(config.classes), length)
            decoder = _CodewordDecoder(config)
        else:
            compressed_channels = (
                ceil_divide(length, rows * columns * config.groups) * config.groups
            )
            compressor = Projection(channels, compressed_channels, config.groups)
            decoder = _LinearDecoder(config, (compressed_channels, rows, columns), channels)
        super().__init__(name, config, _Encoder(config, backbone, compressor), decoder)
        self.tile = config.image_size, config.image_size

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        """Return the CBR, and also the SNR for the codeword decoder."""
        uses_snr = component == Component.DECODER and self.config.compressor == "codewords"
        return CONDITIONING_INPUTS if uses_snr else ("cbr",)

    def get_details(self) -> dict[str, Any]:
        """Add the backbone's input size, the group count and the processing steps."""
        config = self.config
        return super().get_details() | {
            "input_size": config.input_size,
            "groups": config.groups,
            "preprocess": f"resize to {config.image_size}x{config.image_size} (bicubic); the "
            "graph scales and normalises for the backbone",
            "postprocess": "scores holds the probability of each of the classes",
        }

    @torch.no_grad()
    def make_validation_image(self, pattern: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the low-contrast tint of `pattern` that has the largest classification margin.

        Near a decision boundary, a rounding error would move the code to another codeword.
        """
        rng, bands = np.random.default_rng(0), pattern.shape[2]
        count = VALIDATION_TINT_COUNT if self.config.compressor == "codewords" else 1
        levels = rng.uniform(50, 130, (count, 1, 1, 1)) + rng.uniform(-25, 25, (count, 1, 1, bands))
        contrasts = rng.uniform(0.05, 0.4, (count, 1, 1, 1))
        patterns = (levels + contrasts * (pattern - pattern.mean())).clip(0, 255).astype(np.uint8)
        if not isinstance(compressor := self.encoder.compressor, CodewordCompressor):
            return patterns[0]
        extracted = self.encoder.extract(torch.from_numpy(patterns).permute(0, 3, 1, 2) / 255)
        first, second = (
            compressor.compute_logits(self.encoder.standardiser(extracted)).topk(2).values.T
        )
        return patterns[int((first - second).argmax())]

    def compute_loss(
        self, features: Tensor, labels: Tensor, snr_db: Tensor, cbr: Tensor, unit_noise: Tensor
    ) -> Tensor:
        """Return the scalar training loss. `Codec.forward` describes the channel's arguments.

        Args:
            features: The B x C x H x W result of `encoder.extract`.
            labels: The int64 class indices, shape B.
        """
        compressor, decoder = self.encoder.compressor, self.decoder
        features = self.encoder.standardiser(features)
        received = self.transmit_features(features, snr_db, cbr, unit_noise)
        if isinstance(decoder, _CodewordDecoder):
            assert isinstance(compressor, CodewordCompressor)
            # The codewords are fixed, so the channel would only add noise to the encoder gradient.
            encoder_logits = compressor.compute_logits(features)
            decoder_logits = decoder.compute_logits(received.detach(), snr_db, cbr)
            encoder_loss = F.cross_entropy(encoder_logits, labels, label_smoothing=LABEL_SMOOTHING)
            return encoder_loss + F.cross_entropy(decoder_logits, labels)
        restored = decoder.restore(received, cbr)
        loss = F.cross_entropy(decoder.head(restored).float(), labels)
        return loss + compute_feature_loss(restored, features) if self.config.restorer else loss

    def compute_scores(
        self, features: Tensor, snr_db: Tensor, cbr: Tensor, unit_noise: Tensor
    ) -> Tensor:
        """Return the result of `forward`, starting from the result of `encoder.extract`."""
        features = self.encoder.standardiser(features)
        return self.decoder(self.transmit_features(features, snr_db, cbr, unit_noise), snr_db, cbr)

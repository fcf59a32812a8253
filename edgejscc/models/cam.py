"""The channel adaptation module (CAM) and the base classes of the task models."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.errors import InputError
from edgejscc.models.backbones import Backbone, BackboneSpec
from edgejscc.models.base import Codec, CodecConfig, CodecEncoder, scale_noise
from edgejscc.models.state_dicts import AmbiguousCheckpointError, split_checkpoint_key
from edgejscc.rate import parse_cbr

BACKBONE_PREFIX = "encoder.backbone."
FEATURE_LOSS_WEIGHT = 0.2


class Projection(nn.Sequential):
    """A compressor or a restorer: GroupNorm(W z), with a 1x1 convolution W.

    W has no bias, so the restorer cancels the transmit gain and no scale has to be transmitted.
    """

    def __init__(self, inputs: int, outputs: int, groups: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, 1, bias=False), nn.GroupNorm(groups, outputs))


class Standardizer(nn.Module):
    """Normalizes each feature channel to mean 0 and variance 1 over the training set.

    Backbones differ in scale by a factor of 1000, which would otherwise weight the feature loss.
    """

    mean: Tensor
    gain: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("gain", torch.ones(channels, 1, 1))

    def fit(self, values: Tensor) -> None:
        """Estimate the statistics from `values`, which is channels x samples."""
        deviation, mean = torch.std_mean(values.float(), dim=1, correction=0)
        self.mean.copy_(mean.reshape(-1, 1, 1))
        # The floor prevents a nearly constant channel from amplifying rounding errors.
        floor = 0.2 * deviation.mean().clamp_min(1e-3)
        self.gain.copy_(1 / deviation.clamp_min(floor).reshape(-1, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.gain


def compute_feature_loss(restored: Tensor, features: Tensor) -> Tensor:
    """Return the weighted MSE. Detaching `features` keeps a backbone from collapsing."""
    return FEATURE_LOSS_WEIGHT * F.mse_loss(restored.float(), features.detach().float())


@dataclass(frozen=True)
class CamConfig(CodecConfig):
    """The configuration that all task models share. A subclass defines `stride`."""

    snr_db_range: tuple[float, float] = (-20.0, 20.0)
    task: str = "cls"
    classes: tuple[str, ...] = ()
    backbone: str = "resnet18.a1_in1k"
    # A local checkpoint that replaces the one on the Hugging Face hub.
    backbone_weights: str | None = None
    # The hash of the frozen backbone that the model was trained with. `TaskModel` sets it.
    backbone_digest: str | None = None
    # The stride of the transmitted feature map. None selects the backbone's last stage.
    feature_stride: int | None = None
    fine_tune: bool = False
    restorer: bool = True
    # The group count of both GroupNorms. It cannot be inferred from the weights' shapes.
    groups: int = 1

    def __post_init__(self) -> None:
        low, high = map(parse_cbr, self.cbr_range)
        if low > high or high > 1 or self.snr_db_range[0] > self.snr_db_range[1]:
            raise ValueError(
                "cbr_range and snr_db_range must be ascending, with a CBR of at most 1"
            )
        if Fraction(self.cbr_range[0]) != low or Fraction(self.cbr_range[1]) != high:
            raise ValueError('cbr_range must hold strings, such as "1/48"')

    def open_backbone(self, trained: bool, size: int | None = None) -> Backbone:
        """Create the backbone.

        Args:
            trained: Whether a checkpoint is loaded next. If it holds a fine-tuned backbone, the
                pretrained weights are not read.
            size: The input's height and width in pixels, if they are fixed.
        """
        file = Path(self.backbone_weights) if self.backbone_weights else None
        pretrained = not (trained and self.fine_tune)
        if pretrained and file and not split_checkpoint_key(file)[0].is_file():
            raise InputError(f"The backbone's weights are not at {file}. Restore that file.")
        spec = BackboneSpec(self.backbone, self.bands, self.feature_stride, size, file, pretrained)
        try:
            return Backbone(spec)
        except AmbiguousCheckpointError as error:
            if self.backbone_digest is None:
                raise
            # The digest identifies the weights that the model was trained on, and is verified.
            return Backbone(spec._replace(file=Path(f"{file}:{error.keys[0]}")))


class FeatureEncoder(CodecEncoder):
    """Applies the backbone, standardizer, compressor, rate mask and power constraint."""

    def __init__(self, config: CamConfig, backbone: Backbone, compressor: nn.Module) -> None:
        super().__init__(config)
        self.mid_gray = 0
        self.backbone = backbone
        self.standardiser = Standardizer(backbone.channels)
        self.compressor = compressor

    def extract(self, image: Tensor) -> Tensor:
        """Return the backbone's feature map of `image`, which is B x C x H x W in 0..1."""
        return self.backbone(image)

    def compress(self, features: Tensor) -> Tensor:
        """Map standardized features to the code, before its rate and power constraints."""
        return self.compressor(features)

    def analyze(self, centered: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return the unconstrained code. `mid_gray` is 0, so `centered` is the image itself."""
        return self.compress(self.standardiser(self.extract(centered)))


class TaskModel(Codec):
    """A classifier or a detector. A frozen backbone stays in evaluation mode and is not saved."""

    config: CamConfig
    encoder: FeatureEncoder

    def __init__(
        self, name: str, config: CamConfig, encoder: FeatureEncoder, decoder: nn.Module
    ) -> None:
        digest = None if config.fine_tune else encoder.backbone.digest()
        if digest and config.backbone_digest not in (None, digest):
            raise InputError(
                f"{name} was trained on other weights than {config.backbone} has in "
                f"{config.backbone_weights or 'the hub'} now. Restore those, or train it again."
            )
        super().__init__(
            name, dataclasses.replace(config, backbone_digest=digest), encoder, decoder
        )
        encoder.backbone.requires_grad_(config.fine_tune)
        self.train()

    def train(self, mode: bool = True) -> TaskModel:
        """Set the mode of all modules except a frozen backbone."""
        super().train(mode)
        self.encoder.backbone.train(mode and self.config.fine_tune)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state, without that of a frozen backbone."""
        state = super().state_dict(*args, **kwargs)
        if not self.config.fine_tune:
            for key in [key for key in state if key.startswith(BACKBONE_PREFIX)]:
                del state[key]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load a result of `state_dict`. A frozen backbone keeps its weights."""
        frozen = self.encoder.backbone.state_dict(prefix=BACKBONE_PREFIX)
        state = state_dict if self.config.fine_tune else {**frozen, **state_dict}
        return super().load_state_dict(state, *args, **kwargs)

    def transmit_features(
        self, features: Tensor, snr_db: Tensor, cbr: Tensor, unit_noise: Tensor
    ) -> Tensor:
        """Return the code of standardized `features` after AWGN. See `Codec.forward`."""
        code = self.encoder.constrain(self.encoder.compress(features), cbr)
        return code + scale_noise(unit_noise, snr_db)

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        """Return only the CBR, because a CAM is not conditioned on the SNR."""
        return ("cbr",)

    def get_details(self) -> dict[str, Any]:
        """Add the task, the class names and the backbone."""
        config = self.config
        return super().get_details() | {
            "task": config.task,
            "classes": list(config.classes),
            "backbone": config.backbone,
            "backbone_digest": config.backbone_digest,
        }

    def get_cost_modules(self) -> dict[str, nn.Module]:
        """Return the backbone, the compressor, the restorer and the head."""
        names = ("encoder.backbone", "encoder.compressor", "decoder.restorer", "decoder.head")
        return {name: self.get_submodule(name) for name in names}

"""Pretrained networks as feature extractors: any of timm's, and InternImage."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgejscc.errors import InputError, import_optional, summarize_error
from edgejscc.models import internimage
from edgejscc.models.checkpoint import load_strictly, read_checkpoint

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PREFIXES = ("backbone.", "encoder.")


class BackboneSpec(NamedTuple):
    """Selects a backbone and its weights.

    Attributes:
        name: A timm model, or a key of `internimage.SIZES`.
        bands: The number of input channels.
        stride: The stride of the output feature map in pixels, or None for the last stage.
        size: The input's edge length in pixels, for networks with a fixed input size.
        file: A checkpoint to load instead of the weights on the Hugging Face hub.
        pretrained: If False, the weights are random.
    """

    name: str
    bands: int = 3
    stride: int | None = None
    size: int | None = None
    file: Path | None = None
    pretrained: bool = True


class Backbone(nn.Module):
    """A feature extractor, without the stages that follow its output feature map."""

    mean: Tensor
    gain: Tensor

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        build = _build_internimage if spec.name.lower() in internimage.SIZES else _build_timm_model
        self.name = spec.name
        self.network, self.channels, self.stride, mean, deviation = build(spec)
        for name, values in ("mean", torch.tensor(mean)), ("gain", 1 / torch.tensor(deviation)):
            if len(values) != spec.bands:
                values = values.mean().repeat(spec.bands)
            self.register_buffer(name, values.reshape(-1, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """Map B x bands x H x W in [0, 1] to B x `channels` x H/`stride` x W/`stride`."""
        maps = self.network((image - self.mean) * self.gain)
        return maps if isinstance(maps, Tensor) else maps[0]

    @torch.no_grad()
    def map_size(self, height: int, width: int, hint: str) -> tuple[int, ...]:
        """Return the feature map's (rows, columns), and leave the backbone in evaluation mode.

        Raises:
            InputError: If the network rejects `height` x `width`. The message ends with `hint`.
        """
        try:
            return tuple(self.eval()(torch.zeros(1, len(self.mean), height, width)).shape[2:])
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"{self.name} cannot take {height}x{width} pixels ({summarize_error(error)}). "
                f"{hint}"
            ) from error

    def digest(self) -> str:
        """Return 16 hexadecimal digits of the SHA-256 of the parameters."""
        digest = hashlib.sha256()
        for tensor in self.network.parameters():
            digest.update(tensor.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]


# The network, its output channels and stride, and the mean and deviation of its input.
_BackboneParts = tuple[nn.Module, int, int, Sequence[float], Sequence[float]]


def _find_stage_index(spec: BackboneSpec, strides: Sequence[int]) -> int:
    """Return the index of the deepest stage whose stride is `spec.stride`."""
    requested_stride = spec.stride or strides[-1]
    if requested_stride not in strides:
        choices = ", ".join(map(str, sorted(set(strides))))
        raise InputError(
            f"{spec.name} has no features at stride {requested_stride}. It has: {choices}."
        )
    return max(index for index, stride in enumerate(strides) if stride == requested_stride)


def _build_internimage(spec: BackboneSpec) -> _BackboneParts:
    size = internimage.SIZES[spec.name.lower()]
    stage = _find_stage_index(spec, internimage.STRIDES)
    if spec.pretrained and spec.file is None:
        raise InputError(
            f"{spec.name} is not downloaded automatically. Get MTP's or the official checkpoint, "
            "and pass it as `backbone_weights`."
        )
    network = internimage.InternImage(size, spec.bands)
    if spec.pretrained and spec.file:
        _load_file(network, spec.file, ("conv_head", "head"))
    network.truncate_levels(stage + 1)
    stride = internimage.STRIDES[stage]
    return network, size.channels << stage, stride, IMAGENET_MEAN, IMAGENET_DEVIATION


class _PrunedModel(nn.Module):
    """A timm model without the layers that follow the feature map at `index`."""

    def __init__(self, model: Any, index: int) -> None:
        super().__init__()
        self.indices = model.prune_intermediate_layers([index], prune_norm=True)
        self.model: Any = model

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(x, indices=self.indices, intermediates_only=True)


def _build_timm_model(spec: BackboneSpec) -> _BackboneParts:
    timm = import_optional("timm", "export")
    if not timm.is_model(spec.name):
        raise InputError(
            f"There is no backbone '{spec.name}'. Name a timm model, such as resnet18.a1_in1k, "
            f"or one of {', '.join(internimage.SIZES)}."
        )
    try:
        model = _create_timm_model(timm, spec)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot get {spec.name} from the Hugging Face hub ({summarize_error(error)[:120]}). "
            "Check the name and the network, copy the hub's cache (HF_HOME) from a machine that "
            "has it, or train with a file given by `backbone_weights`."
        ) from error
    pretrained_config = model.pretrained_cfg
    if spec.pretrained and spec.file:
        heads = pretrained_config["classifier"]
        hint = " and `config` input_size=SIDE" if pretrained_config["fixed_input_size"] else ""
        _load_file(model, spec.file, (heads,) if isinstance(heads, str) else heads, hint)
    stages = getattr(model, "feature_info", None)
    if not stages:
        raise InputError(f"timm has no feature maps for {spec.name}. Choose another backbone.")
    stages = list(getattr(stages, "info", stages))
    index = _find_stage_index(spec, [stage["reduction"] for stage in stages])
    if hasattr(model, "prune_intermediate_layers"):
        network: nn.Module = _PrunedModel(model, index - len(stages))
    else:
        network = timm.models.FeatureHookNet(model, [index], no_rewrite=True)
    channels, stride = stages[index]["num_chs"], stages[index]["reduction"]
    return network, channels, stride, pretrained_config["mean"], pretrained_config["std"]


def _create_timm_model(timm: Any, spec: BackboneSpec) -> Any:
    pretrained_config = timm.get_pretrained_cfg(spec.name)
    has_fixed_size = spec.size and pretrained_config and pretrained_config.fixed_input_size
    return timm.create_model(
        spec.name,
        pretrained=spec.pretrained and spec.file is None,
        in_chans=spec.bands,
        **({"img_size": spec.size} if has_fixed_size else {}),
    )


def _load_file(network: nn.Module, path: Path, heads: Collection[str], hint: str = "") -> None:
    """Load `path` strictly, ignoring the modules named in `heads` and any wrapper's prefix.

    `hint` names further parameters to check in the error message.
    """
    saved = read_checkpoint(path).state
    state = {key.removeprefix("module."): value for key, value in saved.items()}
    for prefix in _PREFIXES:
        prefixed_state = {
            k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)
        }
        state = prefixed_state or state
    head_prefixes = tuple(f"{head}." for head in heads)
    state = {key: value for key, value in state.items() if not key.startswith(head_prefixes)}
    for key, value in network.state_dict().items():
        if key.startswith(head_prefixes) or key.endswith("num_batches_tracked"):
            state[key] = value
    try:
        load_strictly(network, state, path)
    except InputError as error:
        raise InputError(str(error).replace("Check `model`", f"Check `backbone`{hint}")) from None

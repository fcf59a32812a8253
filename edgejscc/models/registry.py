"""The model registry: builds each model by name, and loads shipped or user weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from edgejscc.errors import InputError
from edgejscc.models.adapters import is_adapter, load_adapter
from edgejscc.models.adaptive import AdaptiveCodec, AdaptiveConfig
from edgejscc.models.base import Codec, CodecConfig, Provenance
from edgejscc.models.cam import CamConfig
from edgejscc.models.checkpoint import Checkpoint, load_strictly, read_checkpoint
from edgejscc.models.edge import EdgeCodec, EdgeConfig
from edgejscc.models.starjscc import StarCodec, StarConfig
from edgejscc.tasks.classification.model import Classifier, ClassifierConfig
from edgejscc.tasks.detection.model import Detector, DetectorConfig

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"


class _CodecArchitecture(NamedTuple):
    """`switches` maps boolean configuration fields to the state key suffix that implies True.

    A state dict without a configuration is thereby loaded into the matching architecture.
    """

    config_class: type[CodecConfig]
    model_class: Callable[[str, Any], Codec]
    switches: dict[str, str]


class TaskArchitecture(NamedTuple):
    """The classes of a task model, which is created as `model_class(name, config, trained)`."""

    config_class: type[CamConfig]
    model_class: type[Classifier | Detector]


_CODEC_ARCHITECTURES = {
    "starjscc": _CodecArchitecture(StarConfig, StarCodec, {"mirrored": ".damping"}),
    "starjscc-edge": _CodecArchitecture(
        EdgeConfig, EdgeCodec, {"damps_means": ".damping", "bounded": ".limit"}
    ),
    "starjscc-adaptive": _CodecArchitecture(AdaptiveConfig, AdaptiveCodec, {}),
}
TASK_ARCHITECTURES = {
    "cls": TaskArchitecture(ClassifierConfig, Classifier),
    "hbb": TaskArchitecture(DetectorConfig, Detector),
    "obb": TaskArchitecture(DetectorConfig, Detector),
}

_EUROSAT = {"feature_stride": 16, "image_size": 64, "input_size": 64}
# The task models, with the default settings of an untrained one. "cam" has no shipped weights.
_PRESETS: dict[str, dict[str, Any]] = {
    "cam": {},
    "cam-eurosat": {**_EUROSAT, "backbone": "resnet50.a1_in1k"},
    "cam-eurosat-edge": {**_EUROSAT, "compressor": "codewords", "fine_tune": True},
    "cam-ssdd-hbb": {"task": "hbb"},
    "cam-ssdd-obb": {"task": "obb"},
}
CODEC_NAMES = tuple(_CODEC_ARCHITECTURES)
TASK_MODEL_NAMES = tuple(_PRESETS)
NAMES = (*CODEC_NAMES, *(name for name in TASK_MODEL_NAMES if name != "cam"))


def _check_name(name: str) -> None:
    if name not in (known := (*CODEC_NAMES, *TASK_MODEL_NAMES)):
        raise InputError(f"There is no model '{name}'. Choose one of: {', '.join(known)}.")


def resolve_task_name(name: str, settings: dict[str, Any]) -> str:
    """Return the `task` in `settings`, or the default task of the task model `name`."""
    return str((_PRESETS[name] | settings).get("task", "cls"))


def get_task_architecture(task: str) -> TaskArchitecture:
    """Return the architecture for `task`, or raise `InputError` if there is none."""
    if task not in TASK_ARCHITECTURES:
        raise InputError(f"There is no task '{task}'. Use one of: {', '.join(TASK_ARCHITECTURES)}.")
    return TASK_ARCHITECTURES[task]


def _build_model(name: str, settings: dict[str, Any], trained: bool) -> Codec:
    _check_name(name)
    architecture = _CODEC_ARCHITECTURES.get(name) or get_task_architecture(
        resolve_task_name(name, settings)
    )
    fields = [field.name for field in dataclasses.fields(architecture.config_class)]
    if unknown := sorted(set(settings) - set(fields)):
        raise InputError(f"{name} has no setting '{unknown[0]}'. It has: {', '.join(fields)}.")
    values: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()
    }
    try:
        config: Any = architecture.config_class(**_PRESETS.get(name, {}) | values)
        if isinstance(architecture, TaskArchitecture):
            return architecture.model_class(name, config, trained)
        return architecture.model_class(name, config)
    except InputError:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError, ZeroDivisionError) as error:
        displayed = {key: value for key, value in settings.items() if key != "classes"}
        raise InputError(f"Cannot build {name} with the settings {displayed}: {error}") from error


def build(name: str, **settings: Any) -> Codec:
    """Return an untrained model. A task model's backbone has its pretrained weights.

    Args:
        name: One of `CODEC_NAMES` or `TASK_MODEL_NAMES`.
        **settings: Overrides of the configuration's fields, such as `bands`.

    Raises:
        InputError: If the name or a setting is invalid.
    """
    return _build_model(name, settings, trained=False)


def read_weights(name: str, checkpoint: str | Path | None = None) -> tuple[Path, Checkpoint]:
    """Return the path and content of `checkpoint`, or of the shipped weights of model `name`."""
    _check_name(name)
    if checkpoint is None and name not in NAMES:
        raise InputError(
            f"{name} ships no weights. Set `checkpoint` to a file from 'edgejscc train --model "
            f"{name}', or choose one of: {', '.join(NAMES)}."
        )
    path = WEIGHTS_DIRECTORY / f"{name}.safetensors" if checkpoint is None else Path(checkpoint)
    saved = read_checkpoint(path)
    if saved.model not in (None, name):
        raise InputError(f"{path} holds weights for {saved.model}. Use `model={saved.model}`.")
    if name in TASK_MODEL_NAMES and not saved.config:
        raise InputError(
            f"{path} was not written by 'edgejscc train', so it specifies no backbone or classes. "
            "If it holds a backbone, train with it as `backbone_weights`."
        )
    return path, saved


def load(name: str, checkpoint: str | Path | None = None) -> Codec:
    """Return a trained PyTorch model, on the CPU and in evaluation mode.

    Args:
        name: A registered name, or an adapter as "FILE.py:FUNCTION".
        checkpoint: A safetensors file or a PyTorch state dict. The default is the shipped weights.

    Raises:
        InputError: If the name is unknown, or the checkpoint is unreadable or does not match.
    """
    if is_adapter(name):
        return load_adapter(name, checkpoint)
    path, saved = read_weights(name, checkpoint)
    settings = dict(saved.config)
    if name in _CODEC_ARCHITECTURES:
        for switch, key_suffix in _CODEC_ARCHITECTURES[name].switches.items():
            settings[switch] = any(key.endswith(key_suffix) for key in saved.state)
    model = _build_model(name, settings, trained=True)
    load_strictly(model, saved.state, path)
    source = "shipped" if checkpoint is None else "checkpoint"
    model.provenance = Provenance(
        source, saved.int8_scales, saved.pair_id_version, saved.psnr_coefficients
    )
    return model.eval()

"""Train or fine-tune any of the package's models."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgejscc.errors import InputError
from edgejscc.models.registry import TASK_MODEL_NAMES
from edgejscc.tasks.registry import get_task_class
from edgejscc.training.settings import ReconstructionSettings, RunSettings, SupervisedSettings
from edgejscc.training.trainer import Trainer, TrainingProgress, join_process_group

_RECONSTRUCTION_OPTIONS = (
    "crops",
    "batch_pixels",
    "qat",
    "compile",
    "loss",
    "channel",
    "mismatch_fraction",
    "synthetic_fraction",
)
# Options that are fields of a task model's configuration.
_ARCHITECTURE_OPTIONS = ("task", "backbone", "backbone_weights", "fine_tune")
_SUPERVISED_OPTIONS = (*_ARCHITECTURE_OPTIONS, "epochs", "batch")


def make_settings(model: str, data: Path, output: Path, **options: Any) -> RunSettings:
    """Return the settings of the type that `model` requires.

    Args:
        model: A name in the model registry.
        data: The training data.
        output: The run's directory.
        **options: Fields of `ReconstructionSettings` or `SupervisedSettings`, and a task model's
            `task`, `backbone`, `backbone_weights` and `fine_tune`. None and False mean the default.

    Raises:
        InputError: If an option is invalid or does not apply to `model`.
    """
    options = {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    if model not in TASK_MODEL_NAMES:
        _reject_options(options, _SUPERVISED_OPTIONS, model, "task models such as cam")
        return ReconstructionSettings(model, data, output, **options)
    _reject_options(options, _RECONSTRUCTION_OPTIONS, model, "image codecs")
    config = {name: options.pop(name) for name in _ARCHITECTURE_OPTIONS if name in options}
    if "backbone_weights" in config:
        config["backbone_weights"] = str(Path(config["backbone_weights"]).absolute())
    options["config"] = options.get("config", {}) | config
    return SupervisedSettings(model, data, output, **options)


def _reject_options(
    options: dict[str, Any], names: tuple[str, ...], model: str, scope: str
) -> None:
    for name in names:
        if name in options:
            raise InputError(f"`{name}` is for {scope}, not for {model}. Check `model`.")


def train(
    settings: RunSettings, on_report: Callable[[TrainingProgress], None] = lambda _: None
) -> None:
    """Start or resume the run in `settings.output`, and write its weights there.

    Args:
        settings: `ReconstructionSettings` for an image codec, or else `SupervisedSettings`.
        on_report: Called after each save, in the first process only.

    Raises:
        InputError: If the data is invalid, or the directory holds a different run.
        EdgeJsccError: If training diverges.
    """
    objective_class = get_task_class(settings.get_task_type()).get_objective_class()
    with join_process_group(settings.device) as device:
        Trainer(objective_class, settings, device).fit(on_report)

"""The settings of a training run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from edgejscc.enums import Choice, TaskType
from edgejscc.errors import InputError
from edgejscc.models.registry import get_task_architecture, read_weights, resolve_task_name
from edgejscc.models.state_dicts import split_checkpoint_key
from edgejscc.training.channels import parse_training_channel

DEFAULT_MISMATCH_FRACTION, DEFAULT_SYNTHETIC_FRACTION = 0.22, 0.05


class Loss(Choice):
    """The distortion that an image codec minimizes."""

    MSE = "mse"
    MS_SSIM = "ms-ssim"


# The entries of `get_identity` that runs up to 0.4.0 do not store, with the values that they used.
IMPLICIT_IDENTITY = {
    "loss": Loss.MSE,
    "channel": "awgn",
    "mismatch fraction": 0.0,
    "synthetic fraction": 0.0,
}


@dataclass(frozen=True)
class RunSettings:
    """The settings that all tasks share. The run ends when any one budget is used.

    Attributes:
        model: A name in the model registry.
        data: The training data, in the layout that the task reads.
        output: The run's directory. A run that is saved there is resumed.
        steps: The budget in steps.
        minutes: The budget in training time, which excludes saving and validation.
        checkpoint: The initial weights. The default is the shipped weights.
        from_scratch: Whether to start with untrained weights.
        config: Overrides of an untrained model's configuration fields.
        validation: The validation data. The default is a subset that is held out of `data`.
        white_level: The sample value that is normalized to 1, for files of more than 8 bits.
        learning_rate: The peak learning rate. The default depends on the model and its weights.
        weight_decay: The decoupled weight decay of kernels and matrices.
        device: "auto", "cpu" or "cuda".
        seed: Determines the initialization and every batch.
        save_seconds: The interval between saves.
        force: Whether to replace a run in `output` instead of resuming it.
    """

    model: str
    data: Path
    output: Path
    steps: int | None = None
    minutes: float | None = None
    checkpoint: Path | None = None
    from_scratch: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    validation: Path | None = None
    white_level: int | None = None
    learning_rate: float | None = None
    weight_decay: float = 0.01
    device: str = "auto"
    seed: int = 0
    save_seconds: float = 60
    force: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if ".py:" in self.model:
            raise InputError(
                f"Cannot train the adapter {self.model}. Train the model with its own code, then "
                "export it with `checkpoint`."
            )
        for name in ("steps", "minutes", "epochs", "learning_rate", "batch", "batch_pixels"):
            value = getattr(self, name, None)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"`{name}` must be above 0 and finite, not {value}.")
        if self.from_scratch and self.checkpoint:
            raise InputError("`from_scratch` and `checkpoint` are mutually exclusive.")

    @property
    def peak_learning_rate(self) -> float:
        """`learning_rate`, or its default."""
        raise NotImplementedError

    def get_task_type(self) -> TaskType:
        """Return the task of the model that the run trains."""
        raise NotImplementedError

    def get_weight_files(self) -> dict[str, Path]:
        """Return the user's files of initial weights, by the name of the setting."""
        files = {
            "checkpoint": self.checkpoint,
            "backbone_weights": self.config.get("backbone_weights"),
        }
        return {
            name: split_checkpoint_key(Path(path))[0]
            for name, path in files.items()
            if isinstance(path, str | Path)
        }

    def resolve_defaults(self, saved_identity: dict[str, Any]) -> RunSettings:
        """Return the settings with the defaults that a resumed run takes from `saved_identity`.

        Args:
            saved_identity: The saved run's `get_identity`. It is empty for a new run.
        """
        return self

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that must not change when the run is resumed, by stored key."""
        return {
            "model": self.model,
            "start": "scratch" if self.from_scratch else str(self.checkpoint or "shipped"),
            "set": self.config,
            "white level": self.white_level,
            "lr": self.peak_learning_rate,
            "weight decay": self.weight_decay,
            "seed": self.seed,
        }


@dataclass(frozen=True)
class ReconstructionSettings(RunSettings):
    """The settings for an image codec. `steps` or `minutes` is required.

    Attributes:
        crops: The crop sizes in pixels, which successive steps cycle through.
        batch_pixels: The number of pixels in a batch, per process.
        qat: Whether to use quantization-aware training for INT8.
        compile: Whether to apply `torch.compile` to the repeated blocks.
        loss: "mse" or "ms-ssim".
        channel: A spec of AWGN or block fading, such as "rician=6,block=256".
        mismatch_fraction: The fraction of the crops whose SNR is not the one that the encoder
            assumes. None is the saved run's value, or `DEFAULT_MISMATCH_FRACTION` for a new run.
        synthetic_fraction: The fraction of the crops that come from generated images. None is the
            saved run's value, or `DEFAULT_SYNTHETIC_FRACTION` for a new run.
    """

    crops: tuple[int, ...] = (128, 192)
    batch_pixels: int = 2**16
    qat: bool = False
    compile: bool = False
    loss: str = Loss.MSE
    channel: str = "awgn"
    mismatch_fraction: float | None = None
    synthetic_fraction: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is None and self.minutes is None:
            raise InputError("The run has no budget. Set `minutes` or `steps`.")
        if not self.crops or any(size < 8 or size % 8 for size in self.crops):
            raise InputError(f"Crop sizes must be multiples of 8, not {list(self.crops)}.")
        if self.config and not self.from_scratch:
            raise InputError("`config` changes the architecture, so it requires `from_scratch`.")
        for name in ("mismatch_fraction", "synthetic_fraction"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise InputError(f"`{name}` must be 0 to 1, not {value}.")
        Loss.parse(self.loss, "loss")
        parse_training_channel(self.channel)

    @property
    def peak_learning_rate(self) -> float:
        untrained_rate = 2e-3 if self.model == "starjscc-edge" else 1e-3
        return self.learning_rate or (untrained_rate if self.from_scratch else 1e-4)

    def get_task_type(self) -> TaskType:
        """Return the reconstruction task."""
        return TaskType.RECONSTRUCTION

    def resolve_defaults(self, saved_identity: dict[str, Any]) -> ReconstructionSettings:
        """Replace None in `mismatch_fraction` and `synthetic_fraction`."""
        mismatch, synthetic = self.mismatch_fraction, self.synthetic_fraction
        if mismatch is None:
            mismatch = saved_identity.get("mismatch fraction", DEFAULT_MISMATCH_FRACTION)
        if synthetic is None:
            synthetic = saved_identity.get("synthetic fraction", DEFAULT_SYNTHETIC_FRACTION)
        return replace(self, mismatch_fraction=mismatch, synthetic_fraction=synthetic)

    def get_identity(self) -> dict[str, Any]:
        """Add all settings of this class except `compile`."""
        return super().get_identity() | {
            "crops": list(self.crops),
            "batch pixels": self.batch_pixels,
            "qat": self.qat,
            "loss": self.loss,
            "channel": parse_training_channel(self.channel).spec,
            "mismatch fraction": self.mismatch_fraction,
            "synthetic fraction": self.synthetic_fraction,
        }


@dataclass(frozen=True)
class SupervisedSettings(RunSettings):
    """The settings for a classifier or a detector. `config` holds its task and backbone.

    Attributes:
        epochs: The budget in passes over the data. With no budget, the task's default applies.
        batch: The number of images in a batch, per process.
    """

    weight_decay: float = 0.05
    epochs: float | None = None
    batch: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config and not self.is_new:
            raise InputError(
                "`backbone`, `task`, `fine_tune` and `config` configure a new model, but this run "
                "starts from trained weights. Omit them, or use `model=cam` with no `checkpoint`."
            )

    @property
    def is_new(self) -> bool:
        """Whether everything except the pretrained backbone starts untrained."""
        return self.from_scratch or (self.model == "cam" and self.checkpoint is None)

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or (2e-3 if self.is_new else 2e-4)

    def read_task_name(self) -> str:
        """Return "cls", "hbb" or "obb", from `config` or else from the initial weights."""
        config = self.config if self.is_new else read_weights(self.model, self.checkpoint)[1].config
        return resolve_task_name(self.model, config)

    def get_task_type(self) -> TaskType:
        """Return the task that `read_task_name` selects."""
        return get_task_architecture(self.read_task_name()).model_class.output

    def get_identity(self) -> dict[str, Any]:
        """Add the batch size."""
        return super().get_identity() | {"batch": self.batch}

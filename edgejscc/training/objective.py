"""The task-specific part of a training run: the model, the data, the loss and the validation."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from edgejscc import models
from edgejscc.enums import Device
from edgejscc.models.base import Codec
from edgejscc.models.cam import TaskModel
from edgejscc.training.optimizers import AdamW, Optimizer
from edgejscc.training.settings import RunSettings, SupervisedSettings

# The fraction of samples below the lowest nominal CBR, which padding and truncation can cause.
BELOW_RANGE_FRACTION = 0.04
# Low SNRs are the hardest to learn. This exponent puts half of the samples in the lowest third.
LOW_SNR_EXPONENT = 1.6


class ChannelBatch(NamedTuple):
    """Each sample's SNR and CBR (shape B), and standard normal noise in the code's shape."""

    snr_db: Tensor
    cbr: Tensor
    unit_noise: Tensor


def get_rank() -> int:
    """Return this process's index in the process group, or 0 if there is no group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == Device.CUDA:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


class Objective(ABC):
    """What `Trainer` requires of a task.

    A subclass's constructor creates the model and lists the data. It defers expensive work to
    `prepare`, which runs after the trainer has checked that a saved run has the same inputs.

    Attributes:
        model: The model to train.
        training_samples: Each training file, with its label as a JSON value.
        data_config: The fields of the model's configuration that are derived from the data.
        max_steps: The budget in steps, if there is one. It is final after `prepare`.
    """

    warm_up_steps: ClassVar[int] = 200
    model: Codec
    training_samples: list[tuple[Path, Any]]

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        self.settings, self.device = settings, device
        self.data_config: dict[str, Any] = {}
        self.max_steps = settings.steps
        self.generator = torch.Generator(device)
        self.autocast = torch.autocast(
            device.type, torch.bfloat16, enabled=_has_fast_bf16(device), cache_enabled=False
        )

    @classmethod
    def create(cls, settings: RunSettings, device: torch.device) -> Objective:
        """Return the objective of the run's model. A task with several subclasses overrides it."""
        return cls(settings, device)

    @abstractmethod
    def prepare(self, step: int) -> None:
        """Load or cache the data and initialize the model, for a run that continues at `step`."""

    @abstractmethod
    def create_optimizer(self) -> Optimizer:
        """Return the optimizer of the prepared model."""

    @abstractmethod
    def sample_batch(self, step: int) -> Any:
        """Call `seed_step`, and return this process's argument for `compute_loss` at `step`."""

    @abstractmethod
    def compute_loss(self, batch: Any) -> Tensor:
        """Return the scalar loss of a batch from `sample_batch`."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return the validation scores by display label. The model is in evaluation mode."""

    def seed_step(self, step: int) -> int:
        """Seed `generator` from the run's seed, `step` and the rank, and return the new seed.

        A resumed run therefore samples the same batches as an uninterrupted one.
        """
        entropy = np.random.SeedSequence([self.settings.seed, step, get_rank()])
        seed = int(entropy.generate_state(1, np.uint64)[0])
        self.generator.manual_seed(seed)
        return seed

    def sample_channel(self, batch_size: int, rows: int, columns: int) -> ChannelBatch:
        """Sample an SNR, a log-uniform CBR and noise for each code of `rows` x `columns`."""
        config, device = self.model.config, self.device
        snr_offset, cbr_draw, below_range_draw, low_cbr_draw = torch.rand(
            4, batch_size, generator=self.generator, device=device
        )
        # Stratify the SNR over the batch, so that no step has only high or only low SNRs.
        quantiles = (snr_offset[0] + torch.arange(batch_size, device=device) / batch_size) % 1
        min_snr, max_snr = config.snr_db_range
        snr_db = min_snr + (max_snr - min_snr) * quantiles**LOW_SNR_EXPONENT
        # Sample 5 % beyond each limit and clamp, so that the limits themselves are trained.
        min_cbr, max_cbr = (float(Fraction(text)) for text in config.cbr_range)
        log_ratio = math.log(max_cbr / min_cbr) * (1.1 * cbr_draw - 0.05)
        cbr = (min_cbr * log_ratio.exp()).clamp(min_cbr, max_cbr)
        is_below_range = below_range_draw < BELOW_RANGE_FRACTION
        cbr = torch.where(is_below_range, min_cbr * (0.1 + 0.9 * low_cbr_draw), cbr)
        shape = batch_size, config.code_channels, rows, columns
        return ChannelBatch(
            snr_db, cbr, torch.randn(shape, generator=self.generator, device=device)
        )


class SupervisedObjective(Objective):
    """The base of the objectives with labels: a backbone, epochs over indexed samples, and AdamW.

    A subclass calls `load_model` in its constructor and `start_epochs` in `prepare`.
    A batch is a list of sample indices.
    """

    warm_up_steps = 100
    default_epochs: ClassVar[float] = 15
    default_batch_size: ClassVar[int] = 64
    settings: SupervisedSettings
    model: TaskModel

    def load_model(self, **data_config: Any) -> None:
        """Set `model`. `data_config`, such as `classes`, holds the defaults for a new model."""
        settings = self.settings
        if settings.is_new:
            config = data_config | {"white_level": settings.white_level} | settings.config
            model = models.build(settings.model, **config)
        else:
            model = models.load(settings.model, settings.checkpoint)
        assert isinstance(model, TaskModel)
        self.data_config = {name: getattr(model.config, name) for name in data_config}
        self.model = model.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]

    def start_epochs(self, sample_count: int, feature_maps: Iterable[Tensor]) -> None:
        """Convert the budget to steps, and fit a new model's feature standardizer.

        Args:
            sample_count: The number of training samples in an epoch.
            feature_maps: The backbone's outputs for a subset of them, each C x H x W.
        """
        settings = self.settings
        self.sample_count = sample_count
        self.batch_size = settings.batch or self.default_batch_size
        self.world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        steps_per_epoch = sample_count / (self.batch_size * self.world_size)
        if settings.epochs:
            steps = math.ceil(steps_per_epoch * settings.epochs)
            self.max_steps = min(steps, settings.steps or steps)
        elif not (settings.steps or settings.minutes):
            # A small data set still requires enough steps for the warm-up and the decay.
            steps = math.ceil(steps_per_epoch * self.default_epochs)
            self.max_steps = max(steps, 3 * self.warm_up_steps)
        if settings.is_new:
            values = torch.cat([features.flatten(1) for features in feature_maps], dim=1)
            self.model.encoder.standardiser.fit(values)

    def create_optimizer(self) -> Optimizer:
        """Return AdamW for the parameters that are not frozen."""
        return AdamW(self.model, self.settings.weight_decay)

    def sample_batch(self, step: int) -> list[int]:
        """Return sample indices. Each epoch is one permutation, divided among the processes."""
        # Dropout and the detection samplers use the global generator.
        torch.manual_seed((self.seed_step(step) + 1) % 2**63)
        start = (step * self.world_size + get_rank()) * self.batch_size
        epochs, offsets = np.divmod(np.arange(start, start + self.batch_size), self.sample_count)
        orders = {
            epoch: np.random.default_rng([self.settings.seed, epoch]).permutation(self.sample_count)
            for epoch in set(epochs.tolist())
        }
        return [int(orders[epoch][offset]) for epoch, offset in zip(epochs, offsets, strict=True)]

    def sample_validation_channel(self, snr_db: float, *code_size: int) -> ChannelBatch:
        """Return `sample_channel(*code_size)` with a fixed `snr_db` and the highest CBR."""
        channel = self.sample_channel(*code_size)
        channel.snr_db.fill_(snr_db)
        channel.cbr.fill_(float(Fraction(self.model.config.cbr_range[1])))
        return channel

    def run_backbone(self, pixels: Tensor) -> Tensor:
        """Return the feature maps of `pixels`, which is B x C x H x W in 0..255."""
        images = pixels.to(self.device).float().contiguous(memory_format=torch.channels_last)
        return self.model.encoder.extract(images / 255)

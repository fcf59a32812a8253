"""The training loop of every model: the budget, the learning rate schedule and periodic saves."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from edgejscc.enums import Device
from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.training.objective import Objective, get_rank
from edgejscc.training.run_directory import OPTIMIZER_PREFIX, RunDirectory
from edgejscc.training.settings import RunSettings

# The final fraction of the budget, over which the learning rate decays linearly to 0.
DECAY_FRACTION = 0.7
MAX_VALIDATION_TIME_FRACTION = 0.05


@dataclass(frozen=True)
class TrainingProgress:
    """The state of a run when it is saved.

    Attributes:
        step: The number of completed steps.
        seconds: The total duration of those steps.
        progress: The fraction of the budget that is used, 0..1.
        loss: The mean loss since the previous report, or NaN if there was no step.
        scores: Validation scores by display label. Empty if this save skipped validation.
        initial_step: The step at which this process resumed the run, or 0.
    """

    step: int
    seconds: float
    progress: float
    loss: float
    scores: dict[str, float]
    initial_step: int

    def format_line(self) -> str:
        """Return the report as one line of text."""
        text = f"{self.progress:4.0%}  step {self.step}  {self.seconds:.0f} s"
        if self.step > self.initial_step:
            text += f"  loss {self.loss:.3f}"
        return "  ".join([text, *(f"{value:.2f} {label}" for label, value in self.scores.items())])


@contextmanager
def join_process_group(requested_device: str) -> Iterator[torch.device]:
    """Join the process group if `torchrun` started this process, and yield the process's device.

    Args:
        requested_device: "auto", "cpu" or "cuda".
    """
    device_type = Device.parse_auto(requested_device, "device")
    if device_type == Device.CUDA and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device. Use `device=cpu`.")
    device = torch.device(Device.CPU)
    if device_type != Device.CPU and torch.cuda.is_available():
        device = torch.device(Device.CUDA, int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("nccl" if device.type == Device.CUDA else "gloo")
    try:
        yield device
        if distributed.is_initialized():
            # A process that exits directly after its last collective can abort in a Gloo thread.
            distributed.barrier()
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


class Trainer:
    """Starts or resumes the run in `settings.output`. Only rank 0 accesses the saved state.

    Raises:
        InputError: If the directory holds a run with other settings or inputs.
    """

    def __init__(
        self, objective_class: type[Objective], settings: RunSettings, device: torch.device
    ) -> None:
        self.device = device
        self.step, self.seconds = 0, 0.0
        # Open the directory first, so that a mismatch is rejected before any expensive work.
        self.directory = RunDirectory(settings) if get_rank() == 0 else None
        saved_identities = [self.directory.saved_identity if self.directory else {}]
        if distributed.is_initialized():
            distributed.broadcast_object_list(saved_identities, 0)
        self.settings = settings.resolve_defaults(saved_identities[0])
        torch.manual_seed(settings.seed)
        self.objective = objective_class.create(self.settings, device)
        self.model = self.objective.model
        if self.directory:
            self.directory.check_data(self.objective.training_samples, self.objective.data_config)
            self.step, self.seconds = self.directory.initial_step, self.directory.initial_seconds
            self.model.provenance.pair_id_version = self.directory.pair_id_version
        self.objective.prepare(self.step)
        # The calibration of the initial weights does not apply to the trained weights.
        self.model.provenance.int8_scales = {}
        self.model.provenance.psnr_coefficients = ()
        self.optimizer = self.objective.create_optimizer()
        if self.directory:
            self.directory.restore_state(self._get_state())
        if distributed.is_initialized():
            for tensor in self._get_state().values():
                distributed.broadcast(tensor, 0)
            self._broadcast_clock()

    @property
    def progress(self) -> float:
        """The fraction of the budget that is used, 0..1."""
        max_steps, max_minutes = self.objective.max_steps, self.settings.minutes
        step_fraction = self.step / max_steps if max_steps else 0
        time_fraction = self.seconds / 60 / max_minutes if max_minutes else 0
        return min(1.0, max(step_fraction, time_fraction))

    def fit(self, on_report: Callable[[TrainingProgress], None]) -> None:
        """Train until the budget is used. Rank 0 calls `on_report` after each save.

        Raises:
            EdgeJsccError: If the loss is not finite. The previous save is kept.
        """
        self._next_validation_time = 0.0
        while True:
            losses: list[Tensor] = []
            save_time = time.monotonic() + self.settings.save_seconds
            while self.progress < 1 and (not losses or time.monotonic() < save_time):
                losses.append(self._run_step())
            loss = float(torch.stack(losses).nanmean()) if losses else math.nan
            if losses and not math.isfinite(loss):
                raise EdgeJsccError(
                    f"Training diverged: the loss is {loss} at step {self.step}. "
                    "Restart with a lower `learning_rate`."
                )
            if self.directory:
                self.directory.save_state(self.model, self._get_state(), self.step, self.seconds)
                scores, initial_step = self._validate_if_due(), self.directory.initial_step
                on_report(
                    TrainingProgress(
                        self.step, self.seconds, self.progress, loss, scores, initial_step
                    )
                )
            if self.progress >= 1:
                return

    def _run_step(self) -> Tensor:
        start_time = time.monotonic()
        warm_up = (self.step + 1) / self.objective.warm_up_steps
        decay = (1 - self.progress) / DECAY_FRACTION
        learning_rate = self.settings.peak_learning_rate * min(warm_up, 1, decay)
        batch = self.objective.sample_batch(self.step)
        loss = self.optimizer.compute_gradients(self.objective.compute_loss, batch)
        if distributed.is_initialized():
            for gradient in self.optimizer.gradients:
                distributed.all_reduce(gradient.div_(distributed.get_world_size()))
        self.optimizer.update_parameters(learning_rate, self.step)
        self.step += 1
        self.seconds += time.monotonic() - start_time
        if distributed.is_initialized():
            self._broadcast_clock()
        return loss

    @torch.no_grad()
    def _validate_if_due(self) -> dict[str, float]:
        start_time = time.monotonic()
        if self.progress < 1 and start_time < self._next_validation_time:
            return {}
        self.model.eval()
        self.objective.generator.manual_seed(0)
        scores = self.objective.validate()
        self.model.train()
        duration = time.monotonic() - start_time
        self._next_validation_time = start_time + duration / MAX_VALIDATION_TIME_FRACTION
        return scores

    def _get_state(self) -> dict[str, Tensor]:
        optimizer_state = self.optimizer.get_state()
        prefixed = {OPTIMIZER_PREFIX + key: tensor for key, tensor in optimizer_state.items()}
        return self.model.state_dict() | prefixed

    def _broadcast_clock(self) -> None:
        """Adopt rank 0's step and time, so that all processes follow the same schedule."""
        clock = torch.tensor([self.step, self.seconds], dtype=torch.float64, device=self.device)
        distributed.broadcast(clock, 0)
        self.step, self.seconds = int(clock[0]), float(clock[1])

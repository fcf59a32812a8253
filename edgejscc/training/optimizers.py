"""The optimizer interface of `Trainer`, and AdamW. `soap` has the other implementation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from edgejscc.models.cam import BACKBONE_PREFIX

LossFunction = Callable[[Any], Tensor]
# The learning rate of a pretrained backbone, relative to that of the new layers.
BACKBONE_RATE_FACTOR = 0.25
MAX_GRADIENT_NORM = 5.0


class Optimizer(ABC):
    """A training step in two phases, between which the trainer averages over the processes.

    Attributes:
        gradients: The buffers that `compute_gradients` fills and `update_parameters` reads.
    """

    gradients: list[Tensor]

    @abstractmethod
    def compute_gradients(self, compute_loss: LossFunction, batch: Any) -> Tensor:
        """Differentiate `compute_loss(batch)` into `gradients`, and return the detached loss."""

    @abstractmethod
    def update_parameters(self, learning_rate: float, step: int) -> None:
        """Apply `gradients` to the parameters. `step` counts from 0."""

    @abstractmethod
    def get_state(self) -> dict[str, Tensor]:
        """Return the live state tensors by their stored keys. Resuming overwrites them in place."""


class AdamW(Optimizer):
    """Fused AdamW with gradient clipping. Biases and normalization gains have no weight decay."""

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        groups: list[dict[str, Any]] = [
            {
                "params": [parameter],
                "rate_factor": BACKBONE_RATE_FACTOR if name.startswith(BACKBONE_PREFIX) else 1,
                "weight_decay": weight_decay if parameter.ndim > 1 else 0.0,
            }
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        ]
        self._optimizer = torch.optim.AdamW(groups, fused=True)
        self._parameters = [group["params"][0] for group in groups]
        self.gradients = [torch.zeros_like(parameter) for parameter in self._parameters]
        # PyTorch would allocate the state in the first step, but resuming requires it earlier.
        for parameter, gradient in zip(self._parameters, self.gradients, strict=True):
            parameter.grad = gradient
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def compute_gradients(self, compute_loss: LossFunction, batch: Any) -> Tensor:
        """Backpropagate into `gradients`, which are the parameters' `grad` tensors."""
        self._optimizer.zero_grad(set_to_none=False)
        loss = compute_loss(batch)
        loss.backward()
        return loss.detach()

    def update_parameters(self, learning_rate: float, step: int) -> None:
        """Clip the gradients and apply them, unless their norm is not finite."""
        if nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True).isfinite():
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate * group["rate_factor"]
            self._optimizer.step()

    def get_state(self) -> dict[str, Tensor]:
        """Return each parameter's step count and moments, by "index.name"."""
        return {
            f"{index}.{name}": tensor
            for index, parameter in enumerate(self._parameters)
            for name, tensor in self._optimizer.state[parameter].items()
        }

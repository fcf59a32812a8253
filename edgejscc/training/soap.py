"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each kernel's gradient covariance.

Codecs are ill-conditioned, because a block's mean is about 100 times its high-frequency content.
Kernels of equal shape are stacked, so a step is a few batched products that a CUDA graph replays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from edgejscc.training.optimizers import LossFunction, Optimizer

MOMENTUM, VARIANCE_DECAY = 0.95, 0.99


def _rotate(stack: Tensor, bases: list[Tensor]) -> Tensor:
    """Multiply each axis after the first by its basis. Each product cycles the axes by one."""
    shape = stack.shape
    for basis in bases:
        stack = stack.reshape(shape[0], basis.shape[1], -1).mT @ basis
    return stack.reshape(shape)


class _Group:
    """Parameters of equal shape that are updated together. With no `axes`, this is Adam."""

    def __init__(self, parameters: list[nn.Parameter], axes: tuple[int, ...]) -> None:
        self.parameters = parameters
        # The updates of a dense kernel's taps add up in its output, so each is scaled down.
        self.step_factor = axes[2] ** -0.5 if len(axes) == 3 else 1.0
        self.shape = (len(parameters), *axes) if axes else (sum(p.numel() for p in parameters),)
        device = parameters[0].device
        self.mean = torch.zeros(self.shape, device=device)
        self.variance = torch.zeros(self.shape, device=device)
        self.bases = [torch.eye(n, device=device).repeat(len(parameters), 1, 1) for n in axes]
        self.covariances = [torch.zeros_like(basis) for basis in self.bases]

    def gather_gradient(self) -> Tensor:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        return torch.cat([part.reshape(-1) for part in parts]).reshape(self.shape)

    def apply_gradient(self, gradient: Tensor, step_size: Tensor, decay_factor: Tensor) -> None:
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.variance.lerp_(_rotate(gradient, self.bases).square(), 1 - VARIANCE_DECAY)
        direction = _rotate(self.mean, self.bases) / (self.variance.sqrt() + 1e-10)
        update = _rotate(direction, [basis.mT for basis in self.bases]) * (
            step_size * self.step_factor
        )
        for axis, covariance in enumerate(self.covariances, start=1):
            rows = gradient.movedim(axis, 1).reshape(*covariance.shape[:2], -1)
            covariance.baddbmm_(rows, rows.mT, beta=VARIANCE_DECAY)
        parts = update.reshape(-1).split([p.numel() for p in self.parameters])
        tensors: list[Tensor] = list(self.parameters)
        if self.bases:
            torch._foreach_mul_(tensors, decay_factor)
        torch._foreach_sub_(tensors, [u.view_as(p) for u, p in zip(parts, tensors, strict=True)])

    def refresh_bases(self) -> None:
        transitions = []
        for basis, covariance in zip(self.bases, self.covariances, strict=True):
            scaled = covariance / covariance.amax(dim=(1, 2), keepdim=True).clamp_min(1e-30)
            # Small distinct diagonal values prevent repeated zero eigenvalues.
            jitter = torch.linspace(1e-7, 1e-6, basis.shape[1], device=basis.device).diag()
            # Many small eigenproblems are solved faster on the CPU than on a GPU.
            new_basis = torch.linalg.eigh((scaled + jitter).cpu()).eigenvectors.to(basis.device)
            transitions.append((basis.mT @ new_basis).square())
            basis.copy_(new_basis)
        self.variance.copy_(_rotate(self.variance, transitions))


def _is_refresh_step(step: int) -> bool:
    """Refresh the bases every 8 steps at first, then at intervals that double up to 512 steps."""
    interval = min(512, max(8, 2 ** step.bit_length() // 16))
    return step % interval == 2


class Soap(Optimizer):
    """SOAP for kernels and matrices, and Adam for other parameters, with gradient clipping at 1.

    On a GPU, the update and the backward pass for each batch shape are captured as CUDA graphs.
    A batch must therefore be a sequence of tensors, and the loss function must not change.
    """

    def __init__(self, model: nn.Module, weight_decay: float) -> None:
        parameters_by_axes = defaultdict(list)
        for parameter in model.parameters():
            axes: tuple[int, ...] = ()
            if parameter.ndim in (2, 4):
                axes = (*parameter.shape[:2], parameter[0, 0].numel())
            parameters_by_axes[tuple(size for size in axes if size > 1)].append(parameter)
        self._groups = [_Group(members, axes) for axes, members in parameters_by_axes.items()]
        self._model, self._weight_decay = model, weight_decay
        self.gradients = [torch.zeros_like(group.mean) for group in self._groups]
        # These scalars are tensors, so that a captured graph reads their current values.
        self._learning_rate = self.gradients[0].new_zeros(())
        self._step_count = self.gradients[0].new_zeros(())
        self._uses_cuda_graphs = self.gradients[0].is_cuda
        self._backward_graphs: dict[torch.Size, Callable[[Sequence[Tensor]], Tensor]] = {}
        self._update_graph: torch.cuda.CUDAGraph | None = None

    def compute_gradients(self, compute_loss: LossFunction, batch: Sequence[Tensor]) -> Tensor:
        """Backpropagate, and stack the gradients of each group into `gradients`."""
        if not self._uses_cuda_graphs:
            return self._run_backward(compute_loss, batch)
        shape = batch[0].shape
        if shape not in self._backward_graphs:
            self._backward_graphs[shape] = self._capture_backward(compute_loss, batch)
        return self._backward_graphs[shape](batch)

    def update_parameters(self, learning_rate: float, step: int) -> None:
        """Clip the gradients and apply them, and periodically recompute the eigenbases."""
        self._learning_rate.fill_(learning_rate)
        if self._update_graph is not None:
            self._update_graph.replay()
        else:
            self._apply_gradients()
            if self._uses_cuda_graphs:
                self._update_graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._update_graph):
                    self._apply_gradients()
        if _is_refresh_step(step):
            for group in self._groups:
                group.refresh_bases()

    def get_state(self) -> dict[str, Tensor]:
        """Return the step count, and each group's moments, bases and covariances."""
        state = {"steps": self._step_count}
        for group_index, group in enumerate(self._groups):
            tensors = [group.mean, group.variance, *group.bases, *group.covariances]
            state |= {f"{group_index}.{index}": tensor for index, tensor in enumerate(tensors)}
        return state

    def _run_backward(self, compute_loss: LossFunction, batch: Sequence[Tensor]) -> Tensor:
        self._model.zero_grad(set_to_none=True)
        loss = compute_loss(batch)
        loss.backward()
        torch._foreach_copy_(self.gradients, [group.gather_gradient() for group in self._groups])
        return loss.detach()

    def _capture_backward(
        self, compute_loss: LossFunction, example: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], Tensor]:
        static_batch = [tensor.clone() for tensor in example]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Compilation and kernel autotuning must finish before the capture.
            for _ in range(2):
                self._run_backward(compute_loss, static_batch)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = self._run_backward(compute_loss, static_batch)

        def run_graph(batch: Sequence[Tensor]) -> Tensor:
            for target, source in zip(static_batch, batch, strict=True):
                target.copy_(source)
            graph.replay()
            return loss.clone()

        return run_graph

    @torch.no_grad()
    def _apply_gradients(self) -> None:
        norm = torch.stack([gradient.norm() for gradient in self.gradients]).norm()
        # A non-finite gradient becomes zero, which avoids a device synchronization to test it.
        clip_factor = (1 / norm.clamp_min(1)).nan_to_num(0)
        step_count = self._step_count.add_(1)
        bias_correction = (1 - VARIANCE_DECAY**step_count).sqrt() / (1 - MOMENTUM**step_count)
        step_size = self._learning_rate * bias_correction
        decay_factor = 1 - self._learning_rate * self._weight_decay
        for group, gradient in zip(self._groups, self.gradients, strict=True):
            group.apply_gradient((gradient * clip_factor).nan_to_num(0), step_size, decay_factor)

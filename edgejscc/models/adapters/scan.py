"""Linear recurrences in standard operators, whose graphs grow with the logarithm of the length."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The chunk length of MambaJSCC's CUDA kernel, which writes the SNR to the state between chunks.
_KERNEL_CHUNK_LENGTH = 2048


def _scan_rows(decay: Tensor, inputs: Tensor) -> Tensor:
    """Scan L x M tensors along axis 0, by merging pairs of steps into a scan of length L / 2."""
    length, width = inputs.shape
    if length == 1:
        return inputs
    if length % 2:
        return _scan_rows(F.pad(decay, (0, 0, 0, 1)), F.pad(inputs, (0, 0, 0, 1)))[:length]
    even_decay, odd_decay = decay.reshape(-1, 2 * width).split(width, dim=1)
    even_inputs, odd_inputs = inputs.reshape(-1, 2 * width).split(width, dim=1)
    odd_states = even_inputs * odd_decay + odd_inputs
    even_states = even_inputs
    if length > 2:
        odd_states = _scan_rows(even_decay * odd_decay, odd_states)
        even_states = even_decay * F.pad(odd_states[:-1], (0, 0, 1, 0)) + even_inputs
    return torch.cat([even_states, odd_states], dim=1).reshape(length, width)


def compute_linear_scan(decay: Tensor, inputs: Tensor, dim: int = -1) -> Tensor:
    """Return all states of h[t] = decay[t] * h[t - 1] + inputs[t], where h[-1] = 0.

    Args:
        decay: A float tensor that broadcasts to the shape of `inputs`.
        inputs: A float tensor. The result has its shape.
        dim: The axis of t. Its length must be constant, so the adapter needs a `tile`.
    """
    decay, inputs = decay.expand_as(inputs).movedim(dim, 0), inputs.movedim(dim, 0)
    states = _scan_rows(decay.reshape(len(inputs), -1), inputs.reshape(len(inputs), -1))
    return states.reshape(inputs.shape).movedim(0, dim)


def compute_selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    chunk_state: Tensor | float | None = None,
) -> Tensor:
    """Return Mamba's y[t] = C[t] h[t] + D u[t], for h[t] = exp(delta A) h[t-1] + delta B[t] u[t].

    Args:
        u: batch x channels x length. The result has this shape.
        delta: The step sizes, shaped as `u`.
        A: channels x states, real.
        B: batch x groups x states x length, or batch x states x length for one group.
        C: Shaped as `B`.
        D: Shape (channels,).
        delta_bias: Shape (channels,). It is added to `delta`.
        delta_softplus: Whether softplus is applied to `delta`, after the bias.
        chunk_state: A scalar or shape (batch,). It replaces state 0 after every 2048 steps.
    """
    batch_size, _, length = u.shape
    state_count = A.shape[1]
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    # Each operand is length x (batch * groups) x channels per group x states, or broadcasts to it.
    B, C = (x.reshape(-1, state_count, length).permute(2, 0, 1)[:, :, None] for x in (B, C))
    group_count = B.shape[1]
    steps, weighted = (
        x.permute(2, 0, 1).reshape(length, group_count, -1, 1) for x in (delta, delta * u)
    )
    decay = (steps * A.repeat(batch_size, 1).reshape(group_count, -1, state_count)).exp()
    inputs = weighted * B
    if chunk_state is not None and length > _KERNEL_CHUNK_LENGTH:
        is_reset = torch.zeros(length, 1, 1, state_count)
        is_reset[_KERNEL_CHUNK_LENGTH::_KERNEL_CHUNK_LENGTH, :, :, 0] = 1
        values = chunk_state * torch.ones(group_count // batch_size, batch_size)
        reset_decay = decay * is_reset
        decay, inputs = decay - reset_decay, inputs + reset_decay * values.T.reshape(-1, 1, 1)
    outputs = (compute_linear_scan(decay, inputs, 0) * C).sum(dim=3)
    outputs = outputs.reshape(length, batch_size, -1).permute(1, 2, 0).contiguous()
    return outputs if D is None else outputs + D[:, None] * u


def _run_mamba_kernel(*arguments: Any) -> tuple[Tensor | None, ...]:
    *operands, gate, delta_bias, delta_softplus = arguments
    outputs = compute_selective_scan(
        *operands, delta_bias=delta_bias, delta_softplus=delta_softplus
    )  # type: ignore[misc]
    return (outputs, None) if gate is None else (outputs, None, outputs * F.silu(gate))


def _run_vmamba_kernel(*arguments: Any) -> tuple[Tensor, None]:
    """Argument 8 is the kernel's row count, which does not affect the result."""
    return compute_selective_scan(*arguments[:8]), None


def _run_mambajscc_kernel(*arguments: Any) -> tuple[Tensor, None]:
    """As `_run_vmamba_kernel`, with the SNR as argument 9."""
    return compute_selective_scan(*arguments[:8], *arguments[9:]), None


def make_scan_extensions() -> dict[str, ModuleType]:
    """Return inference-only replacements for the CUDA extensions of the scan, by module name."""
    kernels = {
        "selective_scan_cuda": _run_mamba_kernel,
        "selective_scan_cuda_core": _run_vmamba_kernel,
        "adaptive_selective_scan_cuda_core": _run_mambajscc_kernel,
    }
    modules = {name: ModuleType(name) for name in kernels}
    for name, module in modules.items():
        vars(module)["fwd"] = kernels[name]
    return modules

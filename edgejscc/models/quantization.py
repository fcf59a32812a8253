"""Annotations of the INT8 parts of a network, and quantization-aware training (QAT).

A model applies a `FakeQuantize` to each activation that an INT8 backend quantizes, inside an
`Int8Region`. Neither has an effect until QAT or export replaces the quantizers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

# QAT amplifies each quantization error by this, so the actual errors have a quarter of the MSE.
ERROR_GAIN = 2.0
# Dense layers train with 7-bit weights, which x86 without VNNI computes without saturation.
MAX_7_BIT_WEIGHT, MAX_8_BIT_WEIGHT = 63, 127


class FakeQuantize(nn.Module):
    """Annotates an activation with a per-tensor scale: -127..127 if `signed`, else 0..255."""

    def __init__(self, signed: bool = True) -> None:
        super().__init__()
        self.low, self.high = (-127, 127) if signed else (0, 255)

    def forward(self, x: Tensor) -> Tensor:
        return x


class Int8Region(nn.Module):
    """Convolutions and quantizers that run in INT8 either all together or not at all."""

    # True for a region on the residual path. Clipping there costs several dB on a saturated image,
    # which a calibration set may not contain.
    exclude_from_quantization = False

    def iter_convolutions(self) -> Iterator[nn.Conv2d]:
        """Iterate over the convolutions whose weights QAT quantizes."""
        return (m for m in self.modules() if isinstance(m, nn.Conv2d))

    def get_equalization_groups(self) -> list[EqualizationGroup]:
        """Return the channels that `equalize_channels` may rescale. The default is none."""
        return []


class Int8Layer(Int8Region):
    """A region of one convolution."""

    def __init__(self, conv: nn.Module, exclude_from_quantization: bool = False) -> None:
        super().__init__()
        self.exclude_from_quantization = exclude_from_quantization
        self.input = FakeQuantize()
        self.conv = conv
        self.output = FakeQuantize()

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.conv(self.input(x)))


def find_regions(model: nn.Module) -> dict[str, Int8Region]:
    """Return the `Int8Region` modules of `model` by name."""
    return {name: m for name, m in model.named_modules() if isinstance(m, Int8Region)}


def find_quantizers(model: nn.Module) -> dict[str, FakeQuantize]:
    """Return the `FakeQuantize` modules of `model` by name."""
    return {name: m for name, m in model.named_modules() if isinstance(m, FakeQuantize)}


def _round_straight_through(x: Tensor) -> Tensor:
    return x + (x.round() - x).detach()


class LearnedFakeQuantize(FakeQuantize):
    """Quantizes every second image of a batch, with a learned scale (LSQ).

    The other images stay in floating point, so one set of weights is trained for both precisions.
    """

    def __init__(self, quantizer: FakeQuantize, scale: float) -> None:
        super().__init__(signed=quantizer.low < 0)
        self.log_scale = nn.Parameter(torch.tensor(scale).log())

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        scale = self.log_scale.exp()
        rounded = _round_straight_through((x.float() / scale).clamp(self.low, self.high)) * scale
        is_quantized = torch.arange(x.shape[0], device=x.device).reshape(-1, 1, 1, 1) % 2 == 0
        # Without the clamp, amplifying a large clipping error would invert the value's sign.
        error = ((rounded - x) / scale).clamp(-16, 16) * scale
        return torch.where(is_quantized, (rounded + (ERROR_GAIN - 1) * error).to(x.dtype), x)


def _fake_quantize_weight(conv: nn.Conv2d) -> Tensor:
    """Return the weight after symmetric quantization with one scale per output channel."""
    is_depthwise = 1 < conv.groups == conv.in_channels == conv.out_channels
    peaks = conv.weight.detach().abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-8)
    scale = peaks / (MAX_8_BIT_WEIGHT if is_depthwise else MAX_7_BIT_WEIGHT)
    return _round_straight_through(conv.weight / scale) * scale


# `parametrize` would create a class per layer, and `torch.compile` would compile each separately.
class _FakeQuantizedConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, _fake_quantize_weight(self), self.bias)


@torch.no_grad()
def observe_outputs(
    modules: Mapping[str, nn.Module],
    run: Callable[[], object],
    record: Callable[[str, Tensor], None],
) -> None:
    """Call `record` with the name and each output of `modules` during `run()`."""

    def record_output(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        record(name, output)

    with ExitStack() as hooks:
        for name, module in modules.items():
            hook = module.register_forward_hook(functools.partial(record_output, name))
            hooks.enter_context(hook)
        run()


def estimate_initial_scales(model: nn.Module, run: Callable[[], object]) -> dict[str, float]:
    """Return each quantizer's scale that clips about 1 in 10,000 of its values during `run()`."""
    quantizers, scales = find_quantizers(model), {}

    def record(name: str, values: Tensor) -> None:
        limit = values.abs().flatten().topk(1 + values.numel() // 10_000, sorted=False).values.min()
        scales[name] = max(float(limit) / quantizers[name].high, 1e-6)

    observe_outputs(quantizers, run, record)
    return scales


def prepare_qat(model: nn.Module, scales: dict[str, float]) -> None:
    """Make `model` simulate INT8 activations and weights, with initial `scales` by name."""
    for prefix, region in find_regions(model).items():
        if region.exclude_from_quantization:
            continue
        for name, quantizer in find_quantizers(region).items():
            region.set_submodule(name, LearnedFakeQuantize(quantizer, scales[f"{prefix}.{name}"]))
        for conv in region.iter_convolutions():
            conv.__class__ = _FakeQuantizedConv


def get_quantized_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Return the state dict of the model without QAT modules, and the learned scales by name.

    Weights that QAT quantizes are returned with their quantized values.
    """
    state, scales = dict(model.state_dict()), {}
    for name, module in model.named_modules():
        if isinstance(module, _FakeQuantizedConv):
            state[f"{name}.weight"] = _fake_quantize_weight(module).detach()
        elif isinstance(module, LearnedFakeQuantize):
            scales[name] = float(state.pop(f"{name}.log_scale").exp())
    return state, scales


# A consumer's weights shrink by this factor, which makes the optimizer's steps relatively larger.
MAX_EQUALIZATION_FACTOR = 4
# The remaining headroom is reserved for peaks that the observed batch does not contain.
HEADROOM_FRACTION = 0.8


class EqualizationGroup(NamedTuple):
    """Quantizers whose channels scale with the outputs of `producer` and feed only `consumers`."""

    quantizers: Sequence[nn.Module]
    producer: nn.Module
    consumers: Sequence[nn.Conv2d]


def _reshape_for_axis(factors: Tensor, weight: Tensor, axis: int) -> Tensor:
    return factors.reshape(-1, *[1] * (weight.ndim - 1 - axis))


@torch.no_grad()
def equalize_channels(
    model: nn.Module, run: Callable[[], object], scales: Mapping[str, float]
) -> None:
    """Rescale channels to fill their quantization ranges, without changing the model's function.

    Args:
        model: Its regions' `get_equalization_groups` list the channels.
        run: Runs `model` on a representative batch.
        scales: The scale of each quantizer, by name.
    """
    quantizers = find_quantizers(model)
    headroom: dict[nn.Module, Tensor] = {}

    def record(name: str, values: Tensor) -> None:
        limit = scales[name] * quantizers[name].high
        headroom[quantizers[name]] = limit / values.abs().amax(dim=(0, 2, 3)).clamp_min(1e-9)

    observe_outputs(quantizers, run, record)
    regions = find_regions(model).values()
    for group in chain.from_iterable(region.get_equalization_groups() for region in regions):
        # Channels are only amplified, and stay within range, so no quantization error grows.
        min_headroom = torch.stack([headroom[quantizer] for quantizer in group.quantizers]).amin(
            dim=0
        )
        factors = (HEADROOM_FRACTION * min_headroom).clamp(1, MAX_EQUALIZATION_FACTOR)
        for parameter in group.producer.parameters():
            parameter.mul_(_reshape_for_axis(factors, parameter, 0))
        for consumer in group.consumers:
            weight = consumer.weight.data
            weight /= _reshape_for_axis(factors, weight, 0 if consumer.groups > 1 else 1)

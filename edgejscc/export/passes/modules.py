"""Function-preserving rewrites of PyTorch modules, which speed up every export format."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.models.adapters.codec import ExternalComponent
from edgejscc.models.adapters.external import wrap_external_errors
from edgejscc.models.layers import ChannelsToBlocks, make_conv_from_weights
from edgejscc.models.quantization import Int8Layer

ModuleT = TypeVar("ModuleT", bound=nn.Module)
# A layer with fewer output channels is assumed to produce the image.
_MIN_FEATURE_CHANNELS = 16


class DepthToSpace(nn.Module):
    """`ChannelsToBlocks`, traced as a single ONNX DepthToSpace node."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        """Rearrange B x (size^2 * C) x H x W to B x C x (size * H) x (size * W)."""
        if not torch.onnx.is_in_onnx_export():
            return ChannelsToBlocks(self.size)(x)
        batch, channels, rows, columns = x.shape
        shape = (batch, channels // self.size**2, self.size * rows, self.size * columns)
        # PyTorch's pixel shuffle has the CRD order, which copies single values instead of runs.
        attributes: dict[str, Any] = {"blocksize": self.size, "mode": "DCR"}
        return torch.onnx.ops.symbolic("DepthToSpace", [x], attributes, dtype=x.dtype, shape=shape)


def _get_upsampling_factor(module: nn.Module) -> int | None:
    """Return the stride of a square transposed convolution that scales the size by exactly that."""
    if type(module) is not nn.ConvTranspose2d or module.groups != 1 or module.dilation != (1, 1):
        return None
    geometry: list[Any] = [module.kernel_size, module.stride, module.padding, module.output_padding]
    size, stride, padding, output_padding = (pair[0] for pair in geometry)
    is_square = all(rows == columns for rows, columns in geometry)
    return stride if is_square and size + output_padding - 2 * padding == stride <= size else None


def _make_polyphase_convolution(transposed: Any) -> nn.Module:
    """Return one convolution for all output phases, with shorter kernels padded by zeros."""
    size, stride, padding = transposed.kernel_size[0], transposed.stride[0], transposed.padding[0]
    # Output index stride * m + phase reads input m + d through tap phase + padding - stride * d.
    before, after = (size - 1 - padding) // stride, (stride - 1 + padding) // stride
    start, tap_count = stride * after - padding, before + after + 1
    kernel = F.pad(transposed.weight, (start, stride * tap_count - size - start) * 2)
    phases = kernel.unflatten(3, (tap_count, stride)).unflatten(2, (tap_count, stride)).flip(2, 4)
    weight = phases.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    bias = None if transposed.bias is None else transposed.bias.repeat(stride**2)
    if before == after:
        return make_conv_from_weights(weight, bias, before)
    return nn.Sequential(nn.ZeroPad2d((before, after) * 2), make_conv_from_weights(weight, bias))


def _rewrite_layer(module: nn.Module) -> nn.Module | None:
    """Return a faster equivalent of `module`, or None if there is none."""
    # A hook, such as that of weight normalization, would be lost with its layer.
    if any(child._forward_hooks or child._forward_pre_hooks for child in module.modules()):
        return None
    if type(module) is nn.PReLU and module.weight.numel() == 1:
        # Backends fuse a LeakyReLU into the preceding convolution.
        return nn.LeakyReLU(float(module.weight))
    if isinstance(module, Int8Layer) and (factor := _get_upsampling_factor(module.conv)):
        # The shuffle is outside the region, so that the convolution's output is quantized directly.
        module.conv = _make_polyphase_convolution(module.conv)
        return nn.Sequential(module, DepthToSpace(factor))
    if (factor := _get_upsampling_factor(module)) is None:
        return None
    convolution = _make_polyphase_convolution(module)
    if factor == 1:
        return convolution
    is_image = module.get_parameter("weight").shape[1] < _MIN_FEATURE_CHANNELS
    shuffle = ChannelsToBlocks(factor) if is_image else DepthToSpace(factor)
    return nn.Sequential(convolution, shuffle)


def _rewrite_children(parent: nn.Module) -> None:
    for name, child in list(parent.named_children()):
        if (replacement := _rewrite_layer(child)) is None:
            _rewrite_children(child)
        else:
            setattr(parent, name, replacement)


@torch.no_grad()
def rewrite_for_inference(module: ModuleT) -> ModuleT:
    """Return a copy of `module` in which PReLU and transposed convolutions are replaced.

    Rewrites that depend on the architecture belong in `Codec.fold_for_export`.

    Raises:
        InputError: If an adapted model fails with the replaced layers.
    """
    result = copy.deepcopy(module)
    if isinstance(result, ExternalComponent) and not result.rewrites:
        return result
    _rewrite_children(result)
    if isinstance(result, ExternalComponent):
        hint = "The model depends on the type of a replaced layer: declare rewrites=False."
        with wrap_external_errors("After the inference rewrites, the model", hint):
            result(*result.make_example_inputs())
    return result.eval()

"""Module rewrites on layer types that only external models use."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from edgejscc.errors import InputError
from edgejscc.export.passes.modules import rewrite_for_inference
from edgejscc.models.adapters import Adapter, adapt


@torch.no_grad()
def get_rewritten_types(*layers):
    original, x = nn.Sequential(*layers), torch.randn(2, 4, 7, 9)
    rewritten = rewrite_for_inference(original)
    torch.testing.assert_close(rewritten(x), original(x))
    return {type(module) for module in rewritten.modules()}


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(0, 4), st.integers(0, 3), st.sampled_from([3, 16]))
def test_upsampling_transposed_convolution_is_replaced(stride, pad, output_padding, width):
    output_padding = min(output_padding, stride - 1, 2 * pad)
    layer = nn.ConvTranspose2d(
        4, width, stride + 2 * pad - output_padding, stride, pad, output_padding, bias=pad % 2
    )
    assert nn.ConvTranspose2d not in get_rewritten_types(layer)


@pytest.mark.parametrize(
    "geometry", [{"groups": 2}, {"dilation": 2}, {"padding": 0}, {"stride": (2, 1)}], ids=str
)
def test_other_transposed_convolutions_are_unchanged(geometry):
    layer = nn.ConvTranspose2d(4, 4, 4, **{"stride": 2, "padding": 1, **geometry})
    assert nn.ConvTranspose2d in get_rewritten_types(layer)


def test_layer_with_hook_is_unchanged():
    layer = nn.PReLU()
    layer.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    assert nn.PReLU in get_rewritten_types(layer)


def test_adapter_that_depends_on_layer_type_requires_rewrites_disabled():
    def build_decoder(rewrites):
        adapter = Adapter(
            encoder=nn.Conv2d(3, 4, 2, 2),
            decoder=nn.ConvTranspose2d(4, 3, 2, 2),
            decode=lambda layer, code, size: layer(code, output_size=size),
            stride=2,
            snr_db=10,
            normalised_by="adapter",
            rewrites=rewrites,
        )
        return adapt(adapter, random_weights=True).decoder

    with pytest.raises(InputError, match="rewrites=False"):
        rewrite_for_inference(build_decoder(True))
    assert type(rewrite_for_inference(build_decoder(False)).foreign.module) is nn.ConvTranspose2d

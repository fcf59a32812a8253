import copy

import pytest
import torch

from edgejscc.models.layers import make_depthwise_conv
from edgejscc.training.depthwise import patch_depthwise_backward


@pytest.mark.parametrize("size", [3, 7])
def test_patched_gradients_match_pytorch(size):
    reference = make_depthwise_conv(5, size)
    patched = copy.deepcopy(reference)
    patch_depthwise_backward(patched)
    x = torch.randn(3, 5, 4, 9).contiguous(memory_format=torch.channels_last).requires_grad_()
    output_gradient = torch.randn(3, 5, 4, 9)
    outputs = [conv(x) for conv in (reference, patched)]
    assert outputs[0].grad_fn.name() != outputs[1].grad_fn.name()
    expected, actual = (
        (y, *torch.autograd.grad(y, (x, conv.weight), output_gradient))
        for y, conv in zip(outputs, (reference, patched), strict=True)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

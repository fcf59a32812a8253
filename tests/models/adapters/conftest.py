import pytest
import torch
from torch import nn

from edgejscc.models.adapters import Adapter


@pytest.fixture
def make_adapter():
    """`make_adapter(**declared)` adapts a lossless pair: 2x2 pixels to 12 channels, and back."""

    def make_lossless_adapter(**declared):
        basis = torch.linalg.qr(torch.randn(12, 12, generator=torch.manual_seed(0)))[0]
        encoder = nn.Conv2d(3, 12, 2, 2, bias=False)
        decoder = nn.ConvTranspose2d(12, 3, 2, 2, bias=False)
        for module in encoder, decoder:
            module.weight = nn.Parameter(basis.reshape(12, 3, 2, 2).clone())
        defaults = {"stride": 2, "snr_db": (0, 20), "normalised_by": "adapter", "trained": True}
        return Adapter(**{"encoder": encoder, "decoder": decoder, **defaults, **declared})

    return make_lossless_adapter

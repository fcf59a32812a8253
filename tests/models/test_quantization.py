import pytest
import torch

from edgejscc.models.quantization import ERROR_GAIN, FakeQuantize, LearnedFakeQuantize


def apply_fake_quantize(value):
    """Return the outputs for the quantized image and the floating-point image, at scale 1."""
    return (
        LearnedFakeQuantize(FakeQuantize(), 1.0)(torch.full((2, 1, 1, 1), value)).flatten().tolist()
    )


def test_fake_quantize_amplifies_error_in_every_second_image():
    assert apply_fake_quantize(3.25) == pytest.approx([3.25 - ERROR_GAIN * 0.25, 3.25])


def test_fake_quantize_preserves_sign_of_clipped_value():
    assert 100 < apply_fake_quantize(1e4)[0] <= 127

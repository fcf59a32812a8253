import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from edgejscc import InputError, models
from edgejscc.models.cam import Projection, Standardizer
from edgejscc.models.checkpoint import read_checkpoint, save_checkpoint
from edgejscc.tasks.classification.codewords import make_simplex_codewords

CLASSES = ["a", "b", "c"]


@pytest.mark.parametrize(
    ("widths", "size", "parameters", "operations"),
    [
        ((1536, 205), 25, 315_290, 197_440_625),
        ((1536, 205, 1536), 25, 633_242, 399_040_625),
        ((1536, 32, 1536), 7, 101_440, 5_201_056),
    ],
)
def test_cam_costs_match_paper_table_1(widths, size, parameters, operations):
    """The paper counts MACs, and five operations for each normalized value."""
    cam = nn.Sequential(*(Projection(*pair) for pair in itertools.pairwise(widths)))
    normalized = []
    for _, norm in cam:
        norm.register_forward_hook(lambda _m, _x, result: normalized.append(result.numel()))
    with FlopCounterMode(display=False) as counter:
        cam(torch.zeros(1, 1536, size, size))
    assert sum(parameter.numel() for parameter in cam.parameters()) == parameters
    assert counter.get_total_flops() // 2 + 5 * sum(normalized) == operations


def test_restorer_is_invariant_to_transmit_gain():
    restorer, code = Projection(8, 32), torch.randn(2, 8, 3, 3)
    torch.testing.assert_close(restorer(7 * code), restorer(code), atol=1e-3, rtol=0)


def test_standardizer_does_not_amplify_constant_channel():
    standardizer, values = Standardizer(3), torch.randn(3, 500) * torch.tensor([[9], [6], [0]]) + 4
    standardizer.fit(values)
    result = standardizer(values[..., None])
    assert result.std(dim=(1, 2)).tolist() == pytest.approx([1, 1, 0], abs=0.01)
    assert result.mean().abs() < 1e-4 and standardizer.gain.max() < 2


@settings(max_examples=20)
@given(st.integers(2, 12), st.integers(1, 9), st.integers(0, 20))
def test_codeword_prefix_of_complete_blocks_is_simplex(classes, blocks, extra_length):
    length = blocks * (classes - 1)
    prefix = make_simplex_codewords(classes, length + extra_length)[:, :length]
    cosines = (torch.eye(classes) * classes - 1) / (classes - 1)
    torch.testing.assert_close(prefix @ prefix.T / (length / 2), cosines, atol=2e-3, rtol=0)


@pytest.mark.parametrize("change", [{}, {"restorer": False}, {"compressor": "codewords"}])
def test_lower_rate_code_is_normalized_prefix(tiny, change):
    model = models.build("cam", classes=CLASSES, **tiny, **change).eval()
    image, snr_db = torch.rand(1, 3, 64, 64).expand(2, -1, -1, -1), torch.tensor([0.0, 9.0])
    cbr = torch.tensor([49 / 768, 1 / 64])
    code = model.encoder(image, snr_db, cbr)
    full_code, truncated_code = code.flatten(1)
    assert (full_code.count_nonzero(), truncated_code.count_nonzero()) == (2 * 784, 2 * 192)
    assert code.square().sum(dim=(1, 2, 3)).tolist() == pytest.approx([784, 192], rel=1e-4)
    torch.testing.assert_close(
        truncated_code[:384], full_code[:384] * math.sqrt(192) / full_code[:384].norm()
    )
    masked_noise = (code == 0) * torch.randn_like(code)
    scores = model.decoder(code, snr_db, cbr)
    torch.testing.assert_close(model.decoder(code + masked_noise, snr_db, cbr), scores)
    torch.testing.assert_close(scores.sum(dim=1), torch.ones(2))


def test_default_geometry_matches_paper(tiny):
    model = models.build("cam", classes=CLASSES, **tiny | {"feature_stride": 32, "input_size": 224})
    assert model.decoder.map_shape == (32, 7, 7)


@pytest.mark.parametrize("restorer", [True, False])
def test_loss_matches_paper(tiny, restorer):
    model = models.build("cam", classes=CLASSES, restorer=restorer, **tiny)
    image, labels = torch.rand(2, 3, 64, 64), torch.tensor([2, 0])
    snr_db, cbr, noise = torch.zeros(2), torch.full((2,), 1 / 32), torch.randn(2, 1568, 1, 1)
    features, received = (
        model.encoder.extract(image),
        model.encoder(image, snr_db, cbr) + noise * 0.5**0.5,
    )
    expected = -model.decoder(received, snr_db, cbr)[[0, 1], labels].log().mean()
    if restorer:
        expected += 0.2 * (model.decoder.restore(received, cbr) - features).square().mean()
    torch.testing.assert_close(model.compute_loss(features, labels, snr_db, cbr, noise), expected)


@pytest.mark.parametrize("fine_tune", [False, True])
def test_checkpoint_includes_backbone_only_if_fine_tuned(tiny, tmp_path, fine_tune):
    model = models.build("cam", classes=CLASSES, fine_tune=fine_tune, groups=2, **tiny)
    assert model.train().encoder.backbone.training == fine_tune
    save_checkpoint(model, path := tmp_path / "w.safetensors")
    assert any("backbone" in key for key in read_checkpoint(path).state) == fine_tune
    inputs = torch.rand(1, 3, 64, 64), torch.zeros(1), torch.tensor([0.05]), torch.ones(1, 1, 1, 1)
    assert torch.equal(models.load("cam", path)(*inputs), model.eval()(*inputs))


def test_load_rejects_changed_or_missing_frozen_backbone(tiny, tmp_path):
    state, file = torch.load(tiny["backbone_weights"]), tmp_path / "backbone.pth"
    torch.save(state, file)
    model = models.build("cam", classes=CLASSES, **tiny | {"backbone_weights": str(file)})
    save_checkpoint(model, path := tmp_path / "w.safetensors")
    torch.save(state | {"bn1.bias": state["bn1.bias"] + 1}, file)
    with pytest.raises(InputError, match="trained on other weights"):
        models.load("cam", path)
    file.unlink()
    with pytest.raises(InputError, match=r"not at .*backbone\.pth"):
        models.load("cam", path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classes": ["a", "a"]}, "different class names"),
        ({"compressor": "zip"}, "linear"),
        ({"cbr_range": ["1/4", "1/8"]}, "must be ascending"),
        ({"feature_stride": 3}, "It has: 2, 4, 8, 16, 32"),
        ({"backbone": "resnet19"}, "no backbone 'resnet19'"),
        ({"task": "segment"}, "no task 'segment'"),
        ({"width": 3}, "no setting 'width'"),
    ],
)
def test_build_rejects_invalid_settings(tiny, change, message):
    with pytest.raises(InputError, match=message):
        models.build("cam", **{"classes": CLASSES} | tiny | change)


def test_load_requires_checkpoint_for_cam():
    with pytest.raises(InputError, match="ships no weights"):
        models.load("cam")

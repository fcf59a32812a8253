import itertools
import math

import numpy as np
import pytest
import timm
import torch

from edgejscc import InputError
from edgejscc.models.backbones import Backbone, BackboneSpec
from edgejscc.models.internimage import SIZES, DCNv3, InternImage, InternImageSize

SMALL_SIZE = InternImageSize(16, (1, 1, 2, 1), 2, post_norm=True)


def sample_bilinear(values, x, y):
    total = np.zeros(values.shape[2])
    for row, column in itertools.product((0, 1), repeat=2):
        row, column = math.floor(y) + row, math.floor(x) + column
        if 0 <= row < values.shape[0] and 0 <= column < values.shape[1]:
            total += (1 - abs(y - row)) * (1 - abs(x - column)) * values[row, column]
    return total


@torch.no_grad()
def compute_reference_dcn(layer, x):
    """Compute the output of `layer` for one H x W x C image, one sample at a time."""
    context = layer.dw_conv(x.permute(2, 0, 1)[None])[0]
    values, offsets = layer.input_proj(x).numpy(), layer.offset(context).numpy()
    logits, result = layer.mask(context).numpy(), np.zeros(x.shape, np.float32)
    for row, column, group in np.ndindex(*x.shape[:2], x.shape[2] // 16):
        weights = np.exp(logits[row, column, 9 * group : 9 * group + 9])
        channels = slice(16 * group, 16 * group + 16)
        for tap in range(9):
            dx, dy = offsets[row, column, 2 * (9 * group + tap) :][:2]
            sample_x = column + (tap // 3 - 1 + dx) * layer.offset_scale
            sample_y = row + (tap % 3 - 1 + dy) * layer.offset_scale
            sample = sample_bilinear(values[..., channels], sample_x, sample_y)
            result[row, column, channels] += weights[tap] / weights.sum() * sample
    return layer.output_proj(torch.from_numpy(result))


@pytest.mark.parametrize("offset_scale", [1, 2])
def test_dcnv3_matches_reference_implementation(offset_scale):
    torch.manual_seed(0)
    layer, x = DCNv3(32, offset_scale), torch.randn(2, 4, 7, 32)
    for branch in layer.offset, layer.mask:
        torch.nn.init.normal_(branch.weight, std=0.4)
    expected = torch.stack([compute_reference_dcn(layer, image) for image in x])
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("size", "millions"), [("t", 30), ("s", 50), ("b", 97), ("l", 223), ("xl", 335)]
)
def test_internimage_has_published_parameter_count(size, millions):
    """The count includes the ImageNet head: a 1x1 convolution, a BatchNorm and a dense layer."""
    with torch.device("meta"):
        network = InternImage(size := SIZES[f"internimage_{size}"])
    feature_channels, head_channels = 8 * size.channels, 12 * size.channels
    head = feature_channels * head_channels + 2 * head_channels + (head_channels + 1) * 1000
    assert round((sum(p.numel() for p in network.parameters()) + head) / 1e6) == millions


@pytest.mark.parametrize("name", ["internimage_t", "internimage_xl"])
def test_internimage_has_published_state_keys(name):
    size = SIZES[name]._replace(channels=16, depths=(1, 1, 2, 1))
    layers = ["patch_embed." + part for part in ("conv1", "conv2", "norm1.1", "norm2.1")]
    keys = {f"levels.{level}.downsample.conv.weight" for level in range(3)}
    layers += [f"levels.{level}.downsample.norm.1" for level in range(3)]
    for level, depth in enumerate(size.depths):
        if not size.post_norm:
            layers.append(f"levels.{level}.norm.0")
        for block in (f"levels.{level}.blocks.{index}." for index in range(depth)):
            layers += [block + part for part in ("norm1.0", "norm2.0", "mlp.fc1", "mlp.fc2")]
            dcn = ("dw_conv.0", "dw_conv.1.1", "offset", "mask", "input_proj", "output_proj")
            layers += [f"{block}dcn.{part}" for part in dcn]
            keys |= {block + "gamma1", block + "gamma2"} if size.post_norm else set()
    keys |= {f"{layer}.{suffix}" for layer in layers for suffix in ("weight", "bias")}
    assert set(InternImage(size).state_dict()) == keys


@pytest.fixture
def small_state(monkeypatch):
    monkeypatch.setitem(SIZES, "internimage_t", SMALL_SIZE)
    return InternImage(SMALL_SIZE).state_dict()


@pytest.mark.parametrize("layout", ["official", "", "module.", "backbone.", "module.encoder."])
def test_published_checkpoint_layouts_load(small_state, tmp_path, layout):
    if layout == "official":
        content = {
            "model": small_state | {"conv_head.0.weight": torch.ones(1), "head.bias": torch.ones(1)}
        }
    else:
        state = {layout + key: value for key, value in small_state.items()}
        content = {"state_dict": state, "epoch": 3, "loss_pretrain": np.ones(3)}
    torch.save(content, tmp_path / "w.pth")
    backbone = Backbone(BackboneSpec("internimage_t", file=tmp_path / "w.pth"))
    torch.testing.assert_close(backbone.network.state_dict(), small_state)


def test_backbone_reports_mismatched_or_missing_checkpoint(small_state, tiny, tmp_path):
    torch.save(
        InternImage(SMALL_SIZE._replace(channels=32)).state_dict(), path := tmp_path / "w.pth"
    )
    with pytest.raises(InputError, match=r"conv1\.weight is \[16, 3, 3, 3\], not \[8, 3, 3, 3\]"):
        Backbone(BackboneSpec("internimage_t", file=path))
    with pytest.raises(InputError, match=r"missing \(conv1.*unexpected \(patch_embed.*`backbone`"):
        Backbone(BackboneSpec("test_resnet", file=path))
    with pytest.raises(InputError, match="`backbone_weights`"):
        Backbone(BackboneSpec("internimage_t"))


@pytest.mark.parametrize(
    ("name", "stride"),
    [
        ("internimage_t", 8),
        ("test_resnet", 16),
        ("test_convnext", 8),
        ("test_efficientnet", 16),
        ("test_nfnet", None),
        ("test_vit", None),
    ],
)
def test_backbone_output_matches_channels_and_stride(small_state, name, stride):
    backbone = Backbone(BackboneSpec(name, bands=4, stride=stride, size=64, pretrained=False))
    map_size = 64 // backbone.stride
    assert backbone(torch.rand(2, 4, 64, 64)).shape == (2, backbone.channels, map_size, map_size)
    assert stride in (None, backbone.stride)


def test_backbone_ignores_checkpoint_head(tmp_path):
    model = timm.create_model("test_resnet", num_classes=7).eval()
    torch.save(model.state_dict(), tmp_path / "w.pth")
    backbone = Backbone(BackboneSpec("test_resnet", file=tmp_path / "w.pth"))
    image = torch.rand(1, 3, 32, 32)
    mean, deviation = (
        torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std")
    )
    expected = model.forward_features((image - mean) / deviation)
    torch.testing.assert_close(backbone.eval()(image), expected)


def test_backbone_reports_unreachable_hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"Cannot get test_resnet .*hub.*`backbone_weights`"):
        Backbone(BackboneSpec("test_resnet"))

"""Bars in speckle with DOTA labels, and a tiny oriented detector that is trained on them."""

import pytest
import timm
import torch

from edgejscc.imaging.io import write_image
from edgejscc.tasks.detection.synthetic import make_speckled_scene
from edgejscc.training.settings import SupervisedSettings
from edgejscc.workflows.train import train


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    """Every fourth label is in upper case, and one image has no objects."""
    root = tmp_path_factory.mktemp("bars")
    (root / "labelTxt").mkdir()
    for seed in range(20):
        pixels, corners = make_speckled_scene(128, 131, seed)
        if seed == 5:
            pixels, corners = pixels.clip(max=40), []
        name = "bar" if seed % 4 < 3 else "BAR"
        lines = [" ".join(map(str, box.ravel())) + f" {name} 0\n" for box in corners]
        write_image(root / f"images/{seed:02}.png", pixels)
        (root / f"labelTxt/{seed:02}.txt").write_text("".join(lines))
    return root


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The settings of a narrow detector on a ResNet with random weights."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("backbone") / "test_resnet.pth"
    torch.save(timm.create_model("test_resnet", zero_init_last=False).state_dict(), path)
    backbone = {"backbone": "test_resnet", "backbone_weights": str(path)}
    return backbone | {"task": "obb", "width": 16, "hidden": 48, "context": 1, "crop": 64}


@pytest.fixture(scope="session")
def detector_weights(bars, small, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    config = small | {"snr_db_range": (0, 20), "anchor_sizes": (3,), "pixels_per_proposal": 512}
    options = {"config": config, "learning_rate": 0.02, "device": "cpu"}
    train(SupervisedSettings("cam", bars, output, steps=200, **options))
    return output / "weights.safetensors"

"""A tiny backbone in a local file, and three classes that it can separate."""

import numpy as np
import pytest
import timm
import torch

from edgejscc.imaging.io import write_image
from edgejscc.training.settings import SupervisedSettings
from edgejscc.workflows.train import train

COLORS = {"field": (170, 150, 60), "Forest": (40, 120, 50), "sea": (30, 60, 150)}


@pytest.fixture(scope="session")
def class_directories(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    for name, color in COLORS.items():
        for number in range(12):
            pixels = rng.normal(color, 20, (32, 32, 3)).clip(0, 255).astype(np.uint8)
            write_image(root / name / f"{name}{number}.png", pixels)
    return root


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings of a model on a ResNet with random weights."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("backbone") / "test_resnet.pth"
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    backbone = {"backbone": "test_resnet", "backbone_weights": str(path), "feature_stride": 8}
    return backbone | {"input_size": 40}


@pytest.fixture(scope="session")
def trained(class_directories, tiny, tmp_path_factory):
    """The weights of a linear CAM on `class_directories`."""
    output = tmp_path_factory.mktemp("run")
    options = {"config": tiny, "learning_rate": 0.03, "batch": 16, "device": "cpu"}
    train(SupervisedSettings("cam", class_directories, output, steps=60, **options))
    return output / "weights.safetensors"

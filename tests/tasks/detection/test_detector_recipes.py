import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from edgejscc import InputError, models
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.synthetic import make_speckled_scene
from edgejscc.training.settings import SupervisedSettings
from edgejscc.workflows.train import train

RECIPES = Path(__file__).parents[3] / "export"


@pytest.fixture
def small_dataset(bars, tmp_path):
    for path in bars.glob("*/0[456].*"):
        (tmp_path / "small_dataset").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / "small_dataset")
    return tmp_path / "small_dataset"


def test_ssdd_recipe_initializes_horizontal_head_from_oriented_head(small_dataset, small, tmp_path):
    runpy.run_path(str(RECIPES / "ssdd.py"))["main"](small_dataset, tmp_path, "2", **small)
    oriented, horizontal = (
        models.load(name, tmp_path / name / "weights.safetensors")
        for name in ("cam-ssdd-obb", "cam-ssdd-hbb")
    )
    predicted, expected = (
        model.decoder.head.proposer.offsets.weight for model in (horizontal, oriented)
    )
    assert horizontal.config.task == "hbb" and horizontal.config.classes == ("bar",)
    torch.testing.assert_close(predicted[4:8], expected[6:10], atol=1e-3, rtol=0)


def test_paper_recipe_trains_at_reduced_width(cli, small_dataset, small, tmp_path):
    # A stub of the command prints the recipe's arguments, which then run in this process.
    (tmp_path / "edgejscc").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "edgejscc").chmod(0o755)
    narrow = ["--backbone", small["backbone"], "--backbone-weights", small["backbone_weights"]]
    narrow += ["--set", "width=8", "--set", "hidden=8", "--set", "crop=128", "--batch", "2"]
    command = [RECIPES / "paper_detector.sh", small_dataset, *narrow, "--steps", "1", "--fine-tune"]
    listed = subprocess.check_output(command, env=os.environ | {"PATH": str(tmp_path)}, text=True)
    outcome = cli(*listed.splitlines(), "-o", tmp_path / "run")
    assert outcome.code == 0 and "AP50 (10 dB)" in outcome.out, outcome.err
    model = models.load("cam", tmp_path / "run/weights.safetensors")
    assert model.config.code_channels == 205 and len(model.decoder.head.pyramid.biases) == 3


def test_train_rejects_dataset_without_objects(small_dataset, small, tmp_path):
    for path in small_dataset.glob("*.txt"):
        path.write_text("")
    with pytest.raises(InputError, match="no labeled objects"):
        train(SupervisedSettings("cam", small_dataset, tmp_path / "run", config=small))


@pytest.mark.parametrize("name", ["cam-ssdd-hbb", "cam-ssdd-obb"])
@torch.no_grad()
def test_shipped_detectors_find_synthetic_bars(name):
    try:
        model = models.load(name)
    except InputError as error:
        if "Hugging Face" not in str(error):
            raise
        pytest.skip("needs the backbone from the Hugging Face hub")
    (pixels, ground_truth), oriented = make_speckled_scene(192, 256, 0), model.config.oriented
    image = torch.tensor(pixels).permute(2, 0, 1).expand(1, 3, -1, -1) / 255
    noise = torch.randn(model.get_code_shape(image), generator=torch.Generator().manual_seed(0))
    outputs = model(image, torch.zeros(1), torch.tensor([1 / 30]), noise)
    boxes = Boxes.from_outputs(*(output[0].numpy() for output in outputs)).filter_and_suppress(
        192, 256, oriented
    )
    if not oriented:
        ground_truth = geometry.xyxy_to_corners(geometry.corners_to_xyxy(ground_truth))
    ious = geometry.compute_iou_matrix(ground_truth, boxes.corners[: len(ground_truth)])
    assert (ious.max(axis=1) > 0.5).sum() >= 5

import dataclasses
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from edgejscc import InputError, models
from edgejscc.models.backbones import Backbone
from edgejscc.tasks.classification.dataset import (
    find_skipped_files,
    list_labeled_images,
    read_classes,
)
from edgejscc.training.cache import load_or_build_cache
from edgejscc.training.settings import SupervisedSettings
from edgejscc.workflows.train import train


class Interrupted(Exception):
    pass


@pytest.fixture
def settings(class_directories, tiny, tmp_path):
    return SupervisedSettings(
        "cam", class_directories, tmp_path / "run", 6, config=tiny, batch=8, device="cpu"
    )


@pytest.fixture
def directories(class_directories, tmp_path):
    return shutil.copytree(class_directories, tmp_path / "data")


def read_weights(settings):
    return load_file(settings.output / "weights.safetensors")


@pytest.mark.parametrize("change", [{}, {"fine_tune": True, "compressor": "codewords"}])
def test_interrupted_run_resumes_bit_exactly(settings, tmp_path, change):
    settings = dataclasses.replace(settings, config=settings.config | change)
    train(settings)

    def interrupt(report):
        if report.step == 2:
            raise Interrupted

    interrupted = dataclasses.replace(settings, output=tmp_path / "interrupted", save_seconds=0)
    with pytest.raises(Interrupted):
        train(interrupted, interrupt)
    train(dataclasses.replace(interrupted, save_seconds=60))
    torch.testing.assert_close(read_weights(interrupted), read_weights(settings), rtol=0, atol=0)


def test_frozen_backbone_runs_once_per_image(settings, monkeypatch):
    batch_sizes, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda s, x: batch_sizes.append(len(x)) or forward(s, x)
    )
    train(settings)
    train(dataclasses.replace(settings, steps=12))
    # Each start also runs one blank image, to measure the feature map's size.
    assert sum(batch_sizes) == 36 + 2


def test_training_continues_from_checkpoint(settings, trained):
    reports = []
    train(dataclasses.replace(settings, checkpoint=trained, config={}), reports.append)
    assert reports[-1].scores["% (20 dB)"] == 100


def test_cache_preserves_shapes_and_invalidates_on_file_change(tmp_path):
    file, tensors = tmp_path / "a.png", [torch.arange(256.0).reshape(2, 128), torch.ones(3, 1, 5)]
    file.write_text("1")
    load_or_build_cache(tmp_path, [file], "key", lambda: tensors)
    cache = load_or_build_cache(tmp_path, [file], "key", lambda: [])
    torch.testing.assert_close([cache[0].float(), cache[1].float()], tensors, rtol=0, atol=0)
    file.write_text("22")
    assert len(load_or_build_cache(tmp_path, [file], "key", lambda: tensors[:1])) == 1


def test_dataset_skips_other_files_and_ignores_name_case(directories):
    for relative_path in ("README.txt", "sea/Thumbs.db", "sea/._sea0.png", "__MACOSX/sea/a.png"):
        (directories / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directories / relative_path).write_text("not an image")
    (directories / "sea/sea0.png").rename(directories / "sea/SEA0.PNG")
    assert read_classes(directories) == ("field", "Forest", "sea")
    paths, labels = zip(*list_labeled_images(directories, ["SEA", "forest", "Field"]), strict=True)
    assert labels == (2,) * 12 + (1,) * 12 + (0,) * 12
    (note,) = find_skipped_files(directories, paths)
    assert note.startswith("Skipped 2 files") and note.endswith("README.txt, sea/Thumbs.db")
    with pytest.raises(InputError, match="sea is named after none of the model's classes"):
        list_labeled_images(directories, ["field", "forest"])


@pytest.mark.parametrize(
    ("relative_path", "message"),
    [("desert/notes.txt", "desert holds no images"), ("sea/z.png", r"Cannot read .*z\.png")],
)
def test_train_rejects_empty_class_or_corrupt_image(settings, directories, relative_path, message):
    (directories / relative_path).parent.mkdir(exist_ok=True)
    (directories / relative_path).write_text("not an image")
    with pytest.raises(InputError, match=message):
        train(dataclasses.replace(settings, data=directories))
    assert not list(settings.output.glob("*"))


def test_read_classes_rejects_non_class_directories(directories, tmp_path):
    with pytest.raises(InputError, match="no class directories"):
        read_classes(directories / "sea")
    for name in "train", "val":
        (tmp_path / "splits" / name).mkdir(parents=True)
    with pytest.raises(InputError, match="splits, not classes"):
        read_classes(tmp_path / "splits")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "cam", "--qat"], "--qat is for image codecs"),
        (["--backbone", "resnet18"], "--backbone is for task models"),
        (["--model", "cam-eurosat", "--fine-tune"], "starts from trained weights"),
        (["--model", "cam", "--epochs", "0"], "epochs must be above 0"),
    ],
)
def test_command_rejects_inapplicable_options(cli, class_directories, tmp_path, options, message):
    outcome = cli("train", class_directories, "-o", tmp_path / "run", *options)
    assert outcome.code == 2 and message in " ".join(outcome.err.split())


def test_distributed_training_divides_epochs(class_directories, tiny, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    backbone = ["--backbone", "test_resnet", "--backbone-weights", tiny["backbone_weights"]]
    options = ["--task", "cls", "--set", "input_size=32", "--epochs", "2", "--batch", "11"]
    command = ["-m", "edgejscc", "train", class_directories, "--model", "cam", *backbone, *options]
    outcome = subprocess.run(
        [*launch, *command, "--device", "cpu", "-o", tmp_path], capture_output=True, text=True
    )
    assert outcome.returncode == 0 and "100%  step 3 " in outcome.stdout, outcome.stderr
    config = models.load("cam", tmp_path / "weights.safetensors").config
    assert (config.classes, config.image_size) == (("field", "Forest", "sea"), 32)

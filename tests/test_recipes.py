"""The recipes for the image codecs, on inputs small enough for CI."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file

from edgejscc import models
from edgejscc.bundle import Bundle
from edgejscc.evaluation.gate import split_calibration_images
from edgejscc.export.manifest import compute_pair_id
from edgejscc.imaging.io import find_images, read_image, write_image
from edgejscc.models import registry
from edgejscc.tasks.reconstruction.task import ReconstructionTask

ROOT = Path(__file__).parents[1]
TINY_BUDGET = ("--steps=1", "--crops=32", "--batch-pixels=512")


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Return a function that runs a Python script in this process and returns its output."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend((ROOT / name).parent)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(ROOT / name), run_name="__main__")
        except SystemExit as exited:
            assert not exited.code
        return capsys.readouterr().out

    return run


def test_prepare_data_splits_photos(script, tmp_path):
    for name in (
        f"{'camera' if index < 20 else 'wallpaper'}/{index:02}.jpg" for index in range(30)
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    options = "--photos", "camera", "wallpaper", "--calibration", "camera"
    script("export/prepare_data.py", "out", *options)
    names = {d.name: sorted(path.name for path in d.iterdir()) for d in tmp_path.glob("out/*")}
    assert names["held-out"] == ["camera-07.jpg", "wallpaper-22.jpg"]
    assert names["calibration"] == ["camera-00.jpg", "camera-09.jpg", "camera-17.jpg"]
    assert len(names["train"]) == 28 and set(names["train"]).isdisjoint(names["held-out"])


def test_ship_reproduces_shipped_fp16_tensors(script, tmp_path):
    source = registry.WEIGHTS_DIRECTORY / "starjscc-edge.safetensors"
    script("export/ship.py", "starjscc-edge", source, source.name)
    torch.testing.assert_close(load_file(tmp_path / source.name), load_file(source), rtol=0, atol=0)


def test_int8_tuning_excludes_gate_images_and_their_copies(script, photo_directory, tmp_path):
    images = shutil.copytree(photo_directory, tmp_path / "images")
    gate_paths = split_calibration_images(images, ReconstructionTask.max_gate_samples).gate_images
    shutil.copyfile(gate_paths[0], images / "copy.png")
    for _ in range(2):
        script("calibration/link_training_images.py", images, tmp_path / "training")
    training = {path.read_bytes() for path in find_images(tmp_path / "training")}
    assert (len(training), len(gate_paths)) == (15, 5)
    assert training.isdisjoint(path.read_bytes() for path in gate_paths)


def test_speed_compares_equal_images(script, edge_bundle, photo_directory, tmp_path):
    options = ("--bundles", edge_bundle, "--images", 2, "--json", "speed.json")
    script("bench/speed.py", photo_directory, *options)
    rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert len(rows) >= 4
    assert [row["psnr"] for row in rows] == pytest.approx([rows[0]["psnr"]] * len(rows), abs=0.1)


@pytest.fixture
def run_shell_recipe(script, cli, monkeypatch, tmp_path):
    """Return a function that records a shell recipe's commands and runs them in this process."""
    monkeypatch.setattr("edgejscc.tasks.reconstruction.training.MIN_CALIBRATION_PIXELS", 2048)
    for tool in ("edgejscc", "python"):
        (tmp_path / tool).write_text(f'#!/bin/sh\nprintf "%s\\t" {tool} "$@"\necho\n')
        (tmp_path / tool).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run(name, *arguments):
        lines = subprocess.check_output(
            ["bash", ROOT / name, *arguments], env=environment, text=True
        )
        for line in lines.splitlines():
            tool, *tool_arguments = line.rstrip("\t").split("\t")
            if tool == "python":
                script(*tool_arguments)
            else:
                outcome = cli(*tool_arguments)
                assert outcome.code == 0, outcome.err

    return run


def test_codec_recipe_trains_every_codec(run_shell_recipe, script, photo, tmp_path):
    write_image(tmp_path / "data/train/a.png", photo[:32, :32])
    write_image(tmp_path / "data/held-out/b.png", photo[32:48, :16])
    run_shell_recipe("export/train_codecs.sh", tmp_path / "data", tmp_path / "runs", *TINY_BUDGET)
    for name in registry.CODEC_NAMES:
        script("export/ship.py", name, f"runs/{name}/weights.safetensors", f"{name}.safetensors")
        assert models.load(name, tmp_path / f"{name}.safetensors").provenance.int8_scales


def test_int8_tuning_recipe_exports_tuned_weights(run_shell_recipe, photo, tmp_path):
    for index in range(16):
        write_image(tmp_path / f"images/{index}.png", photo[8 * index :, 12 * index :][:32, :32])
    config = "--from-scratch", "--set=encoder=[96,8,1]", "--set=decoder=[96,8,1]"
    arguments = "starjscc-edge", tmp_path / "images", tmp_path / "out", *config, *TINY_BUDGET
    run_shell_recipe("calibration/tune_for_int8.sh", *arguments)
    model = models.load("starjscc-edge", tmp_path / "out/run/weights.safetensors")
    manifest = Bundle(tmp_path / "out/bundle").manifest
    assert manifest.pair_id == compute_pair_id(model)
    assert manifest.get_variant("onnx-int8").info.quantization.regions


TINY_STAR_CONFIG = {"widths": [12, 16, 16], "depths": [0, 0, 1], "expansion": 2}


def test_cifar10_recipe_converts_batches_and_trains(script, photo, tmp_path):
    images = photo[:32, :128].reshape(32, 4, 32, 3).swapaxes(0, 1)
    records = np.pad(images.transpose(0, 3, 1, 2).reshape(4, -1), ((0, 0), (1, 0)))
    records[:3].tofile(tmp_path / "data_batch_1.bin")
    records[3:].tofile(tmp_path / "test_batch.bin")
    config = [f"--set={key}={value}" for key, value in TINY_STAR_CONFIG.items()]
    script("export/cifar10.py", ".", "out", *config, "--set=attention=se", *TINY_BUDGET)
    assert np.array_equal(read_image(tmp_path / "out/test/test_batch-00000.png"), images[3])
    assert len(find_images(tmp_path / "out/train")) == 3
    model = models.load("starjscc", tmp_path / "out/run/weights.safetensors")
    assert model.config.attention == "se"


def test_ablations_train_every_variant(script, photo_directory, tmp_path):
    options = "--steps=1", "--seeds=1", "--training-images=2", "--patches=1", "--size=16"
    options += ("--config", json.dumps(TINY_STAR_CONFIG), "-o", "ablations.json")
    script("bench/ablations.py", photo_directory, photo_directory, *options)
    rows = json.loads((tmp_path / "ablations.json").read_text())["rows"]
    assert len({row["parameter_count"] for row in rows}) == len(rows) == 8
    assert all(10 < row["block_psnr_db"] < 40 for row in rows)


def write_bright_cell_detector(path):
    """Write a detector with one box per 8x8 cell, which scores if the cell is almost white."""
    centers = 8 * np.indices((8, 8))[::-1].reshape(2, 64) + 4
    boxes = np.concatenate([centers, np.full((2, 64), 8)])[None].astype(np.float32)
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        detector (float[1, 3, 64, 64] images) => (float[1, 5, 64] output)
        <int64[3] shape = {1, 1, 64}> {
            gray = ReduceMean<axes = [1]>(images)
            cells = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(gray)
            brightness = Reshape(cells, shape)
            scores = ThresholdedRelu<alpha = 0.85>(brightness)
            output = Concat<axis = 1>(boxes, scores)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(boxes, "boxes"))
    onnx.save(model, path)


def test_detection_on_received_images_degrades_with_channel(script, edge_bundle, photo, tmp_path):
    write_bright_cell_detector(tmp_path / "detector.onnx")
    image = photo[:96, :128] // 2
    image[16:32, 96:112] = image[64:80, 32:48] = 255
    write_image(tmp_path / "images/a.png", image)
    precisions = {}
    for channel in ("awgn", "loss=100%"):
        options = "--snr=20", "--cbr=1/4", f"--channel={channel}", "-o", "result.json"
        script("bench/received_detection.py", "detector.onnx", "images", edge_bundle, *options)
        (row,) = json.loads((tmp_path / "result.json").read_text())["rows"]
        precisions[channel] = row["ap50"]
        assert row["reference_count"] == 2
    assert precisions == {"awgn": 100, "loss=100%": 0}

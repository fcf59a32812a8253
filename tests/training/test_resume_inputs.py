"""A run resumes only with the images, labels and initial weights that it was trained from."""

import dataclasses
import shutil

import pytest
import timm
import torch

from edgejscc import InputError, models
from edgejscc.export.manifest import compute_pair_id
from edgejscc.imaging.io import write_image
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.models.checkpoint import read_tensors, write_tensors
from edgejscc.tasks.detection.synthetic import make_speckled_scene
from edgejscc.training.settings import ReconstructionSettings, SupervisedSettings
from edgejscc.workflows.train import train


def write_images(directory, first_index=0):
    for index in range(4):
        pattern = make_test_pattern(32, 32 + first_index + index, 3)[:, -32:]
        write_image(directory / f"{index}.png", pattern)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_metadata(settings):
    return read_tensors(settings.output / "state.safetensors")[1]


def remove_digests(settings):
    """Convert the state to that of release 0.4.0."""
    path = settings.output / "state.safetensors"
    tensors, metadata = read_tensors(path)
    del metadata["digests"]
    write_tensors(path, tensors, metadata)


def assert_rejected(settings, message):
    before = read_files(settings.output)
    for steps in (settings.steps, settings.steps + 1):
        with pytest.raises(InputError, match=message):
            train(dataclasses.replace(settings, steps=steps))
    assert read_files(settings.output) == before


@pytest.fixture
def codec_run(tmp_path):
    settings = ReconstructionSettings(
        "starjscc-edge",
        write_images(tmp_path / "data"),
        tmp_path / "run",
        steps=1,
        from_scratch=True,
        config={"encoder": [96, 8, 1], "decoder": [96, 8, 1]},
        crops=(16,),
        batch_pixels=512,
        device="cpu",
    )
    train(settings)
    return settings


@pytest.fixture
def backbone_config(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "backbone.pth")
    return {"backbone": "test_resnet", "backbone_weights": str(tmp_path / "backbone.pth")}


@pytest.fixture
def classifier_run(backbone_config, tmp_path):
    write_images(tmp_path / "data/field")
    write_images(tmp_path / "data/sea", 10)
    config = backbone_config | {"input_size": 32}
    settings = SupervisedSettings(
        "cam", tmp_path / "data", tmp_path / "run", 1, config=config, batch=2, device="cpu"
    )
    train(settings)
    return settings


def test_codec_rejects_other_images_with_the_same_paths(codec_run):
    write_images(codec_run.data, 10)
    assert_rejected(codec_run, "other images or labels")


def test_codec_resumes_on_a_copy_of_its_images(codec_run, tmp_path):
    copy = shutil.copytree(codec_run.data, tmp_path / "copy", copy_function=shutil.copyfile)
    reports = []
    train(dataclasses.replace(codec_run, data=copy, steps=2), reports.append)
    assert (reports[-1].initial_step, reports[-1].step) == (1, 2)


def test_force_replaces_a_run_with_a_new_one(codec_run, tmp_path):
    config = {"encoder": [96, 16, 1], "decoder": [96, 8, 1]}
    other = dataclasses.replace(codec_run, data=write_images(tmp_path / "other", 10), config=config)
    fresh = dataclasses.replace(other, output=tmp_path / "fresh")
    train(fresh)
    train(dataclasses.replace(other, force=True))
    weights = [read_files(run.output)["weights.safetensors"] for run in (other, fresh)]
    assert weights[0] == weights[1]


def test_force_never_replaces_the_initial_checkpoint(codec_run):
    checkpoint = codec_run.output / "weights.safetensors"
    changes = {"checkpoint": checkpoint, "from_scratch": False, "config": {}, "force": True}
    assert_rejected(dataclasses.replace(codec_run, **changes), "is an input")


def test_initial_checkpoint_may_be_deleted_but_not_replaced(codec_run, tmp_path):
    checkpoint = codec_run.output / "weights.safetensors"
    tuning = dataclasses.replace(
        codec_run, output=tmp_path / "tuned", checkpoint=checkpoint, from_scratch=False, config={}
    )
    train(tuning)
    train(dataclasses.replace(codec_run, steps=2))
    assert_rejected(tuning, "other weights")
    checkpoint.unlink()
    train(dataclasses.replace(tuning, steps=2))
    assert read_metadata(tuning)["step"] == 2


def test_run_without_digests_records_the_data_of_its_next_step(codec_run, tmp_path):
    remove_digests(codec_run)
    other = dataclasses.replace(codec_run, data=write_images(tmp_path / "other", 10))
    train(other)
    assert read_metadata(codec_run)["digests"] == {}
    train(dataclasses.replace(codec_run, steps=2))
    assert read_metadata(codec_run)["step"] == 2
    assert_rejected(other, "other images or labels")


def test_command_reports_that_a_finished_run_trained_no_step(cli, tmp_path):
    options = "--steps", 1, "--crops", 16, "--batch-pixels", 512, "-o", tmp_path / "run"
    data = write_images(tmp_path / "data")
    assert "Wrote" in cli("train", data, *options).out
    repeated = cli("train", data, *options)
    assert repeated.code == 0
    assert "Trained no step" in repeated.out and "Wrote" not in repeated.out
    assert cli("train", write_images(tmp_path / "other", 10), *options).code == 2


@pytest.mark.parametrize("has_digests", [True, False])
def test_classifier_rejects_other_class_names(classifier_run, has_digests):
    if not has_digests:
        remove_digests(classifier_run)
    (classifier_run.data / "sea").rename(classifier_run.data / "town")
    assert_rejected(classifier_run, r"classes \['field', 'sea'\], not .*'town'")


def test_classifier_rejects_swapped_labels(classifier_run):
    write_images(classifier_run.data / "field", 10)
    write_images(classifier_run.data / "sea")
    assert_rejected(classifier_run, "other images or labels")


def test_classifier_rejects_other_backbone_weights(classifier_run, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "backbone.pth")
    assert_rejected(classifier_run, "other weights")


def test_detector_resumes_until_its_boxes_change(backbone_config, tmp_path):
    def write_labels(left):
        for index in range(3):
            line = f"{left} 8 40 8 40 20 {left} 20 ship 0\n"
            (tmp_path / f"data/labelTxt/{index}.txt").write_text(line)

    for index in range(3):
        write_image(tmp_path / f"data/images/{index}.png", make_speckled_scene(128, 128, index)[0])
    (tmp_path / "data/labelTxt").mkdir()
    write_labels(8)
    config = backbone_config | {"task": "obb", "crop": 64, "views": 1}
    settings = SupervisedSettings(
        "cam", tmp_path / "data", tmp_path / "run", 1, config=config, batch=1, device="cpu"
    )
    train(settings)
    train(dataclasses.replace(settings, steps=2))
    assert read_metadata(settings)["step"] == 2
    write_labels(9)
    assert_rejected(settings, "other images or labels")


def load_trained_model(settings):
    return models.load(settings.model, settings.output / "weights.safetensors")


@pytest.mark.parametrize("saved_version", [1, 2])
def test_resumed_run_keeps_pair_id_version(codec_run, saved_version):
    if saved_version == 1:
        tensors, metadata = read_tensors(codec_run.output / "state.safetensors")
        del metadata["pair_id_version"]
        write_tensors(codec_run.output / "state.safetensors", tensors, metadata)
    train(dataclasses.replace(codec_run, steps=2))
    assert load_trained_model(codec_run).provenance.pair_id_version == saved_version


def test_pair_id_of_new_run_ignores_descriptive_sentences(classifier_run, monkeypatch):
    model = load_trained_model(classifier_run)
    details, pair_id = model.get_details(), compute_pair_id(model)
    reworded = details | {"preprocess": "reworded", "postprocess": "reworded"}
    monkeypatch.setattr(model, "get_details", lambda: reworded)
    assert compute_pair_id(model) == pair_id
    monkeypatch.setattr(model, "get_details", lambda: details | {"classes": ["sea", "field"]})
    assert compute_pair_id(model) != pair_id


def test_load_rejects_unknown_pair_id_version(codec_run):
    tensors, metadata = read_tensors(codec_run.output / "weights.safetensors")
    write_tensors(
        codec_run.output / "weights.safetensors", tensors, metadata | {"pair_id_version": 3}
    )
    with pytest.raises(InputError, match="newer edgejscc"):
        load_trained_model(codec_run)

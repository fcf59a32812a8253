from pathlib import Path

import numpy as np
import pytest
import torch

from edgejscc.errors import InputError
from edgejscc.imaging.geotiff import write_geotiff
from edgejscc.training import dataset

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(0, 5000, (24, 40, 13), np.uint16)


@pytest.fixture
def files(tmp_path):
    tiles = [((slice(0, 24), slice(0, 40)), PIXELS)]
    write_geotiff(tmp_path / "a.tif", PIXELS.shape, PIXELS.dtype, {}, tiles)
    return [tmp_path / "a.tif"]


def test_multispectral_images_are_scaled_by_white_level(files):
    (image,) = dataset.load_validation_images(files, CPU, 13, 4000)
    assert np.allclose(image[0].permute(1, 2, 0), np.minimum(PIXELS / 4000, 1))
    crops = (
        dataset.TrainingImages(files, 0, CPU, 13, 4000)
        .load_pool(0)
        .sample(2, 16, torch.Generator())
    )
    assert crops.shape == (2, 13, 16, 16)


def test_band_mismatch_error_names_setting(files):
    with pytest.raises(InputError, match="`config` bands=13"):
        dataset.TrainingImages(files, 0, CPU, 5).load_pool(0)


def test_large_scene_has_different_window_in_each_pool(files, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_POOLED_SIZE", 8)
    images = dataset.TrainingImages(files, 0, CPU, 13, 5000)
    first, second = (images.load_pool(step).pixels for step in (0, dataset.STEPS_PER_POOL))
    assert first.shape == second.shape == (64, 13) and not torch.equal(first, second)


def test_validation_selection_ignores_directory_and_order():
    files = [Path("a", f"{index}.png") for index in range(50)]
    moved = [Path("b", path.name) for path in reversed(files)]
    selected, reselected = (dataset.select_validation_files(paths, 24) for paths in (files, moved))
    assert len(selected) == 5
    assert [path.name for path in selected] == [path.name for path in reselected]
    assert dataset.select_validation_files(files, 2) == selected[:2]


def test_stratified_selection_leaves_each_class_a_training_file():
    labels = {Path(f"{index}.png"): label for index, label in enumerate([0] * 20 + [1, 1, 2])}
    selected = dataset.select_validation_files(list(labels), 800, labels)
    assert sorted(labels[path] for path in selected) == [0, 0, 1]


def test_training_files_exclude_links_to_validation_files(tmp_path):
    validation, link, other = (tmp_path / name for name in ("a.png", "link.png", "b.png"))
    link.symlink_to(validation)
    assert dataset.exclude_validation_files([link, other], [validation], tmp_path) == [other]
    with pytest.raises(InputError, match="0 for training and 1 for validation"):
        dataset.exclude_validation_files([link], [validation], tmp_path)

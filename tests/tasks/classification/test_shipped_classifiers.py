import io
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from edgejscc import EdgeJsccWarning, InputError, models
from edgejscc.runtime.pair import open_pair
from edgejscc.workflows.export import ExportOptions, export


def call_or_skip_without_hub(call):
    try:
        return call()
    except InputError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip(f"needs the Hugging Face hub: {error}")


@pytest.fixture(scope="module")
def eurosat(shared_data):
    """Every twentieth validation image, with its class."""
    with tarfile.open(shared_data / "eurosat.tar.gz") as archive:
        members = [m for m in archive if "val" in Path(m.name).parts and m.isfile()][::20]
        return [
            (
                np.array(Image.open(io.BytesIO(archive.extractfile(m).read()))),
                Path(m.name).parent.name,
            )
            for m in members
        ]


@pytest.mark.shared_data
@pytest.mark.parametrize(("name", "snr_db"), [("cam-eurosat", -10), ("cam-eurosat-edge", -20)])
@torch.no_grad()
def test_shipped_weights_classify_at_low_snr(eurosat, name, snr_db):
    model = call_or_skip_without_hub(lambda: models.load(name))
    images = torch.tensor(np.stack([image for image, _ in eurosat])).permute(0, 3, 1, 2) / 255
    noise = torch.randn(model.get_code_shape(images), generator=torch.Generator().manual_seed(0))
    scores = model(images, torch.full((100,), float(snr_db)), torch.full((100,), 49 / 768), noise)
    predictions = [model.config.classes[index] for index in scores.argmax(dim=1)]
    expected = [label for _, label in eurosat]
    assert np.sum(np.array(predictions) == expected) >= 90


def test_edge_classifier_exports_to_int8_without_calibration_images(tmp_path, photo):
    options = ExportOptions(format="tflite", precision="int8")
    with pytest.warns(EdgeJsccWarning, match="was not measured"):
        exported = export("cam-eurosat-edge", tmp_path, options)
    assert exported.variant.quality == ()
    assert any("was not measured" in note for note in exported.notes)
    assert exported.bundle.manifest.costs["encoder"].parameters <= 3_000_000
    encoder, decoder = open_pair(tmp_path, "litert", "int8", threads=1)
    frame = encoder.encode(photo)
    assert frame.symbols.size == 784 and decoder.decode(frame).scores.shape == (10,)


def test_eurosat_recipe_writes_checkpoint(class_directories, tmp_path):
    recipe = runpy.run_path(str(Path(__file__).parents[3] / "export/eurosat.py"))["main"]
    call_or_skip_without_hub(lambda: recipe(class_directories, tmp_path, "1"))
    model = models.load("cam-eurosat-edge", tmp_path / "cam-eurosat-edge/weights.safetensors")
    assert model.config.classes == ("field", "Forest", "sea")

"""Pair ids, symbols and public names, as 0.4.0 produced them. Never update a value to pass.

A pair id hashes attribute names, field names and sentences as well as weights. If one changes, a
new export no longer decodes existing recordings or matches deployed packs.
"""

import importlib
import inspect
import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from edgejscc import InputError, models

# The only undocumented name here. An export gives the same id, but takes much longer.
from edgejscc.export.manifest import compute_pair_id
from edgejscc.imaging.io import read_image

RELEASE = Path(__file__).with_name("0.4.0")
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
# name: (pair id, CBR of the golden code)
SHIPPED_MODELS = {
    "starjscc": ("cd9e8b0f9721474e", "1/20"),
    "starjscc-edge": ("0cf4180a76458dbb", "1/20"),
    "cam-eurosat": ("87f208fe862da851", "1/64"),
    "cam-eurosat-edge": ("a32cfd17d593d120", "1/64"),
    "cam-ssdd-hbb": ("3ea4c5077e656c9e", "1/60"),
    "cam-ssdd-obb": ("5cd6bb15be2a5809", "1/60"),
}


@pytest.fixture(scope="module")
def golden():
    with np.load(RELEASE / "golden.npz") as arrays:
        return dict(arrays)


@pytest.fixture(scope="module", params=SHIPPED_MODELS)
def shipped_model(request):
    try:
        return request.param, models.load(request.param)
    except InputError as error:
        if "Hugging Face" not in str(error):
            raise
        pytest.skip("needs the backbone from the Hugging Face hub")


def read_pair_id(bundle):
    return json.loads((bundle / "manifest.json").read_text())["pair_id"]


def test_shipped_model_keeps_pair_id(shipped_model):
    name, model = shipped_model
    assert compute_pair_id(model) == SHIPPED_MODELS[name][0]


def test_export_writes_golden_pair_id(edge_bundle):
    assert read_pair_id(edge_bundle) == SHIPPED_MODELS["starjscc-edge"][0]


@pytest.mark.parametrize(
    ("checkpoint", "bundle"),
    [("classifier-run/weights.safetensors", "classifier"), ("detector.safetensors", "detector")],
)
def test_task_checkpoint_keeps_pair_id(checkpoint, bundle):
    """These contain their backbone, so this test runs without the hub."""
    assert compute_pair_id(models.load("cam", RELEASE / checkpoint)) == read_pair_id(
        RELEASE / bundle
    )


def test_import_with_every_convention_keeps_pair_id(cli, tmp_path):
    """The ids of the documented import and adapters are in doc_examples.toml."""
    graphs = RELEASE / "encoder.onnx", RELEASE / "decoder.onnx"
    options = "--snr 5 --tile 32x48 --normalised-by adapter --iq halves --pixel-range -1,1"
    assert cli("import", *graphs, *options.split(), "-o", tmp_path / "bundle").code == 0
    assert read_pair_id(tmp_path / "bundle") == "6bdb1d2fbadf6e70"


@torch.no_grad()
def test_shipped_encoder_produces_golden_code(shipped_model, golden):
    name, model = shipped_model
    image = torch.tensor(read_image(RELEASE / "photo.png")).permute(2, 0, 1)[None] / 255
    cbr = float(Fraction(SHIPPED_MODELS[name][1]))
    code = model.encoder(image, torch.tensor([10.0]), torch.tensor([cbr]))
    # The golden code is stored as float16.
    np.testing.assert_allclose(code.numpy(), golden[name], rtol=1e-3, atol=1e-3)


def test_runtime_produces_golden_symbols_and_image(encoder, decoder, golden):
    frame = encoder.encode(read_image(RELEASE / "photo.png")[:45, :59], snr_db=7, cbr="1/6")
    np.testing.assert_allclose(frame.symbols, golden["symbols"], rtol=0, atol=1e-3, strict=True)
    decoded = decoder.decode(frame, snr_db=7)
    np.testing.assert_allclose(decoded.astype(int), golden["decoded"], rtol=0, atol=1)


@pytest.mark.parametrize("verb", INTERFACE["options"])
def test_command_keeps_options(cli, verb):
    listed_options = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", cli(verb, "--help").out)
    assert not set(INTERFACE["options"][verb].split()) - set(listed_options)


@pytest.mark.parametrize("path", INTERFACE["parameters"])
def test_python_name_keeps_documented_parameters(path):
    module_name, _, qualified_name = path.partition(":")
    value = importlib.import_module(module_name)
    for name in qualified_name.split("."):
        value = getattr(value, name)
    assert callable(value)
    if expected := INTERFACE["parameters"][path].split():
        assert not set(expected) - set(inspect.signature(value).parameters)

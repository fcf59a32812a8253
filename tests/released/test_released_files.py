"""Each directory here has files that a release wrote with `write_files.py`. Never edit them."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from edgejscc import Decoder, Encoder, __version__, models
from edgejscc.bundle import Bundle
from edgejscc.export.manifest import compute_pair_id
from edgejscc.export.validation import run_torch_component
from edgejscc.imaging.io import read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.pixels import to_planar
from edgejscc.models.checkpoint import read_tensors
from edgejscc.runtime.component import make_cbr_input
from edgejscc.runtime.selftest import run_self_test

BACKEND_OPTIONS = ("--backend", "onnxruntime", "--threads", 1)
COMMANDS = runpy.run_path(str(Path(__file__).with_name("write_files.py")))["COMMANDS"]
STEP_KEYS = ("optimiser.steps", ".step")
RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda directory: directory.name)
def release(request):
    return request.param


def test_changelog_releases_have_fixtures():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    versions = set(re.findall(r"^## \[?(\d+\.\d+\.\d+)", changelog, re.MULTILINE))
    # The fixtures of the current version are written after it is released.
    assert versions - {__version__} == {path.name for path in RELEASES} - {__version__}


@pytest.mark.parametrize(
    ("name", "component"), [("bundle", Encoder), ("bundle", Decoder), ("ground.pack", Decoder)]
)
def test_bundles_and_packs_pass_self_test(cli, release, name, component):
    assert cli("inspect", release / name).code == 0
    assert run_self_test(component(release / name, "onnxruntime", threads=1)) < 0.005


def test_recording_decodes_to_released_image(cli, release, tmp_path, monkeypatch):
    def decode_image(path):
        inputs = release / "ground.pack", release / "heard"
        assert cli("decode", *inputs, "-o", path, *BACKEND_OPTIONS).code == 0
        return read_image(path)

    original, released = read_image(release / "card.png"), read_image(release / "heard.png")
    assert compute_psnr(original, decode_image(tmp_path / "limited.png")) > compute_psnr(
        original, released
    )
    # Releases up to 0.4.0 conditioned the decoder on the channel's SNR with no limit.
    monkeypatch.setattr("edgejscc.runtime.conditioning.can_mismatch_snr", lambda _: False)
    assert np.abs(decode_image(tmp_path / "unlimited.png").astype(int) - released).max() <= 1


def test_profile_reproduces_released_samples(cli, release, tmp_path):
    arguments = release / "bundle", release / "card.png", "--profile", release / "sent.sigmf-meta"
    assert cli("encode", *arguments, "-o", tmp_path / "sent.iq", *BACKEND_OPTIONS).code == 0
    actual, expected = (
        np.fromfile(p, "<i2") for p in (tmp_path / "sent.iq", release / "sent.sigmf-data")
    )
    assert np.abs(actual.astype(int) - expected).max() <= 2


def test_checkpoint_matches_released_bundle(release):
    model = models.load("starjscc-edge", release / "weights.safetensors")
    assert compute_pair_id(model) == Bundle(release / "bundle").manifest.pair_id
    image = read_image(release / "card.png")[:48, :64, :1]
    symbols = Encoder(release / "bundle", "onnxruntime", threads=1).encode(image).symbols
    inputs = {"snr_db": np.float32([10]), "cbr": make_cbr_input(symbols.size, image.size)}
    code = run_torch_component(model, "encoder", {"image": to_planar(image), **inputs})["code"]
    assert np.allclose(code.reshape(-1)[: 2 * symbols.size], symbols.view(np.float32), atol=1e-3)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda directory: directory.name)
class TestInt8Bundles:
    @pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
    def test_int8_bundle_passes_self_test(self, release, backend):
        for component in (Encoder, Decoder):
            assert run_self_test(component(release / "int8", backend, "int8", threads=1)) < 0.1

    def test_quantization_config_exports_to_tflite(self, cli, release, tmp_path):
        bundle = shutil.copytree(release / "int8", tmp_path / "int8")
        weights = "--model", "starjscc-edge", "--checkpoint", release / "run/weights.safetensors"
        options = "--format", "tflite", "--tile", "64x64", "--precision", "int8", "--max-drop", 1
        assert cli("export", *weights, *options, "-o", bundle).code == 0
        variant = Bundle(bundle).manifest.get_variant("tflite-int8")
        assert len(variant.info.quantization.regions) == 2


# 0.4.0 has no codec run state (590 kB): its optimizer tensors have the names and shapes of 0.3.0's.
@pytest.mark.parametrize(
    "state_path",
    sorted(Path(__file__).parent.glob("*/*run/state.safetensors")),
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
def test_training_run_resumes(cli, state_path, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(state_path.parents[1], tmp_path / "files"))
    run_name = state_path.parent.name
    (command,) = (line for line in COMMANDS if line.endswith(f"-o {run_name}"))
    outcome = cli(*command.replace("--steps 2", "--steps 3").split())
    assert outcome.code == 0, outcome.err
    tensors, description = read_tensors(Path(run_name, "state.safetensors"))
    step_counts = {int(tensor) for key, tensor in tensors.items() if key.endswith(STEP_KEYS)}
    assert description["step"] == 3 and step_counts == {3}
    assert description["seconds"] > read_tensors(state_path)[1]["seconds"]


@pytest.mark.parametrize("name", ["imported", "classifier", "detector"])
def test_imported_and_task_bundles_pass_self_test(cli, name):
    bundle = Path(__file__).with_name("0.4.0") / name
    assert cli("inspect", bundle).code == 0
    for component in Encoder, Decoder:
        assert run_self_test(component(bundle, "onnxruntime", threads=1)) < 0.005

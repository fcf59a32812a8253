"""The bundle that is installed with the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgejscc import Decoder, Encoder
from edgejscc.bundle import Bundle, shipped
from edgejscc.errors import InputError
from edgejscc.imaging.io import write_image

NAME = "starjscc-edge"
ROOT = Path(__file__).parents[2]
REGENERATE = "Run 'python export/ship_bundle.py'."
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "safetensors", "skimage", "openvino", "scipy"]))
from edgejscc.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as exited:
        assert not exited.code, line
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_archive_is_at_most_3_mb_and_matches_its_hashes():
    assert shipped.SHIPPED_ARCHIVE.stat().st_size <= 3_000_000
    Bundle(NAME).verify()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.03)])
def test_outputs_equal_those_of_a_fresh_export(edge_int8, photo, precision, tolerance):
    actual, expected = Bundle(NAME).manifest, Bundle(edge_int8).manifest
    for field in ("pair_id", "format_version", "default_cbr", "cbr_range", "snr_db_range"):
        assert getattr(actual, field) == getattr(expected, field), REGENERATE
    assert [v.name for v in actual.variants] == [v.name for v in expected.variants], REGENERATE
    options, bundles = ("onnxruntime", precision, 1), (NAME, edge_int8)
    frames = [Encoder(bundle, *options).encode(photo[:64, :96]) for bundle in bundles]
    images = [Decoder(bundle, *options).decode(frames[1]) / 255 for bundle in bundles]
    for first, second in ([frame.symbols for frame in frames], images):
        assert np.sqrt(np.mean(np.abs(first - second) ** 2)) <= tolerance, REGENERATE


def test_commands_take_the_name_without_torch(photo):
    write_image(Path("photo.png"), photo[:64, :64])
    lines = [
        f"transmit {NAME} photo.png -o out.png",
        f"encode {NAME} photo.png -o sent",
        f"decode {NAME} sent.sigmf-meta -o decoded.png",
        f"pack {NAME} --side onboard -o edge.onboard.pack",
        f"inspect {NAME}",
        f"eval {NAME} photo.png --snr 10 --cbr 1/6",
        f"validate {NAME} photo.png --crop 64x64 --max-drop 1",
        "bench --device jetson",
    ]
    command = [sys.executable, "-c", WITHOUT_TORCH, *lines]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Orin Nano" in result.stdout
    assert Path("out.png").is_file() and Path("decoded.png").is_file()
    assert Bundle("edge.onboard.pack").manifest.pair_id == Bundle(NAME).manifest.pair_id


def test_existing_path_takes_precedence():
    Path(NAME).mkdir()
    with pytest.raises(InputError, match="it has no manifest"):
        Bundle(NAME)


def test_modified_weights_fail_the_hash_check(tmp_path, monkeypatch):
    content = bytearray((shipped.WEIGHTS_DIRECTORY / f"{NAME}.safetensors").read_bytes())
    content[len(content) // 2 :] = bytes(len(content) - len(content) // 2)
    (tmp_path / f"{NAME}.safetensors").write_bytes(content)
    monkeypatch.setattr(shipped, "WEIGHTS_DIRECTORY", tmp_path)
    with pytest.raises(InputError, match=r"does not match its hash\. Reinstall"):
        Bundle(NAME).verify()


def test_kit_script_outside_a_checkout_requires_a_wheel(tmp_path):
    recipes = shutil.copytree(ROOT / "runtime", tmp_path / "share/runtime")
    Path("edge.onboard.pack").touch()
    command = [recipes / "make-kit.sh", "edge.onboard.pack", "kit"]
    for wheel, message in ("", "Set WHEEL"), ("edge.onboard.pack", "not an edgejscc wheel"):
        environment = os.environ | {"WHEEL": wheel}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 2 and message in result.stderr

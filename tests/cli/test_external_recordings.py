"""`decode` and `channel` on recordings that other programs wrote or converted."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr

EXECUTION_OPTIONS = ("--backend", "onnxruntime", "--precision", "fp32", "--threads", "1")


@pytest.fixture
def run_command(cli, edge_bundle, tmp_path, monkeypatch):
    """Return a function that runs a command, and returns its standard error."""
    monkeypatch.chdir(tmp_path)

    def run_and_check(name, *arguments, code=0):
        model = () if name == "channel" else (edge_bundle, *EXECUTION_OPTIONS)
        outcome = cli(name, *model, *arguments)
        assert outcome.code == code, outcome.err
        return outcome.err

    return run_and_check


@pytest.fixture
def source(photo):
    return photo[:160, :160]


@pytest.fixture
def control(run_command, source):
    """Write the ci16 recording `control`, and return its metadata and its (n, 2) samples."""
    write_image(Path("source.png"), source)
    run_command("encode", "source.png", "-o", "sent")
    run_command("channel", "sent", "--snr", 10, "--seed", 0, "--format", "ci16", "-o", "control")
    run_command("decode", "control", "-o", "control.png")
    samples = np.fromfile("control.sigmf-data", "<i2").reshape(-1, 2)
    return json.loads(Path("control.sigmf-meta").read_text()), samples


def compute_psnr_loss(source, path):
    control_psnr = compute_psnr(source, read_image("control.png"))
    return control_psnr - compute_psnr(source, read_image(path))


def write_archive(path, *stems):
    with tarfile.open(path, "w") as archive:
        for stem in stems:
            for suffix in ".sigmf-meta", ".sigmf-data":
                archive.add(stem + suffix, f"{stem}/{stem}{suffix}")


def test_non_conforming_dataset_with_gap_decodes(run_command, control, source):
    metadata, samples = control
    metadata["global"] |= {"core:datatype": "ci16_be", "core:dataset": "got.bin"}
    metadata["captures"] = [
        {"core:sample_start": 0, "core:header_bytes": 61},
        {"core:sample_start": 6000, "core:header_bytes": 3, "core:global_index": 6363},
    ]
    samples = samples.astype(">i2")
    data = bytes(61) + samples[:6000].tobytes() + bytes(3) + samples[6363:].tobytes()
    Path("got.bin").write_bytes(data)
    Path("got.sigmf-meta").write_text(json.dumps(metadata))
    run_command("decode", "got.sigmf-meta", "-o", "got.png", "--json", "report.json")
    assert "dropped 363 samples" in Path("report.json").read_text()
    samples[6000:6363] = 0
    samples.astype("<i2").tofile("control.sigmf-data")
    run_command("decode", "control", "-o", "erased.png")
    assert np.array_equal(read_image("got.png"), read_image("erased.png"))
    assert compute_psnr_loss(source, "got.png") < 1
    run_command("channel", "got.sigmf-meta", "--snr", 40, "-o", "copy")
    assert Path("copy.sigmf-data").stat().st_size == 8 * len(samples)
    assert "is an input" in run_command("decode", "got", "-o", "a.png", "--json", "got.bin", code=2)


def test_archives_decode(run_command, control, source):
    write_archive("one.sigmf", "control")
    run_command("decode", "one.sigmf", "-o", "out/")
    assert compute_psnr_loss(source, "out/one.png") == 0
    write_archive("two.sigmf", "control", "sent")
    run_command("decode", "two.sigmf", "-o", "out/")
    assert compute_psnr_loss(source, "out/control/control.png") == 0
    assert compute_psnr_loss(source, "out/sent/sent.png") < 0


def test_unsigned_capture_decodes_with_and_without_metadata(run_command, control, source):
    samples = np.pad(control[1], ((900, 0), (0, 0)))
    data = np.clip(np.rint(samples / 256 + 127.5), 0, 255).astype(np.uint8).tobytes()
    metadata = {"global": {"core:datatype": "cu8", "core:version": "1.0.0"}, "captures": []}
    Path("got.sigmf-meta").write_text(json.dumps(metadata))
    Path("got.sigmf-data").write_bytes(data)
    Path("raw.cu8").write_bytes(data)
    for arguments in ["got"], ["got.sigmf-meta", "--profile", "control.sigmf-meta"], ["raw.cu8"]:
        run_command("decode", *arguments, "-o", "got.png")
        assert compute_psnr_loss(source, "got.png") < 0.1
        Path("got.png").unlink()


def test_checksum_mismatch_writes_nothing(run_command, control):
    metadata, _ = control
    metadata["global"]["core:sha512"] = "0" * 128
    Path("control.sigmf-meta").write_text(json.dumps(metadata))
    assert "core:sha512" in run_command("decode", "control", "-o", "none.png", code=2)
    assert "core:sha512" in run_command("channel", "control", "-o", "none", code=2)
    assert not list(Path().glob("*none*"))

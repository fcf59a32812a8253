"""Without a GPU, the real onnxruntime-gpu still lists CUDA, and would run on the CPU instead."""

import json
import os
import subprocess

import pytest

from edgejscc.bench import machine


@pytest.fixture
def encode(tool, command, edge_bundle, photo_file, tmp_path):
    if machine.get_gpu_name():
        pytest.skip("needs a machine without a GPU")
    environment = {**os.environ, "PYTHONPATH": str(tool("onnxruntime-gpu"))}
    arguments = ["encode", edge_bundle, photo_file, "-o", tmp_path / "a", "--backend=onnxruntime"]
    return lambda *options: subprocess.run(
        [*command, *arguments, *options], env=environment, capture_output=True, text=True
    )


def test_explicit_cuda_fails_without_gpu(encode, tmp_path):
    process = encode("--device=cuda")
    assert process.returncode == 1 and "on cuda did not load" in process.stderr
    assert not list(tmp_path.glob("a.*"))


def test_auto_falls_back_to_cpu_with_note(encode, tmp_path):
    assert encode("--json", tmp_path / "report").returncode == 0
    report = json.loads((tmp_path / "report").read_text())
    assert report["encoder"].endswith("on cpu") and "on cuda did not load" in report["notes"][0]

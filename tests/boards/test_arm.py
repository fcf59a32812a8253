"""The runtime's self-test on an emulated Cortex-A72, the core of a Raspberry Pi 4."""

import json
import subprocess
from pathlib import Path

import pytest

import edgejscc
from edgejscc.bundle import Bundle
from edgejscc.bundle.pack import write_pack


@pytest.mark.parametrize(("backend", "variant"), [("onnxruntime", "onnx"), ("litert", "tflite")])
def test_self_tests_pass_on_aarch64(backend, variant, tool, board_bundle, tmp_path):
    root, bundle = tool("arm"), Bundle(board_bundle)
    pack = write_pack(bundle, [bundle.manifest.get_variant(f"{variant}-fp32")], tmp_path / "pack")
    emulator = [tool("host/usr/bin/qemu-aarch64-static"), "-cpu", "cortex-a72", "-L", root]
    python = [
        root / "usr/bin/python3",
        "-m",
        "edgejscc.workflows.backend_check",
        backend,
        pack.path,
    ]
    paths = f"{root / 'wheels'}:{Path(edgejscc.__file__).parents[1]}"
    environment = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": paths}
    process = subprocess.run([*emulator, *python], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    findings = [json.loads(line) for line in process.stdout.splitlines() if line]
    assert [(finding["subject"], finding["status"]) for finding in findings] == [
        (backend, "ok"),
        (f"encoder, {backend} fp32 on cpu", "ok"),
        (f"decoder, {backend} fp32 on cpu", "ok"),
    ], findings

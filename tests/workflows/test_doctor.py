import io
import json

import numpy as np
import pytest

from edgejscc.bundle import Bundle
from edgejscc.bundle.writer import InMemoryBundle, write_bundle
from edgejscc.runtime.backends import BACKENDS
from edgejscc.workflows import doctor


@pytest.fixture(autouse=True)
def two_backends(monkeypatch):
    """One installed and one missing backend, since each installed one starts a process."""
    monkeypatch.setattr(BACKENDS["litert"], "packages", ("no_such_package",))
    backends = {name: BACKENDS[name] for name in ("onnxruntime", "litert")}
    monkeypatch.setattr(doctor, "BACKENDS", backends)


def test_valid_bundle_passes_self_tests(edge_bundle, cli, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('shadows the library')")
    monkeypatch.chdir(tmp_path)
    code, out, _ = cli("doctor", edge_bundle, "--json", tmp_path / "a.json")
    assert code == 0 and f"numpy {np.__version__}" in out
    assert "litert: not installed" in out and 'pip install ".[tflite]"' in out
    findings = json.loads((tmp_path / "a.json").read_text())["findings"]
    passed = [f["subject"] for f in findings if "self-test passed" in f["text"]]
    assert passed == [
        f"{component}, onnxruntime fp32 on cpu" for component in ("encoder", "decoder")
    ]


def test_wrong_known_answer_is_reported(edge_copy, cli):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_copy))
    known = dict(np.load(io.BytesIO(staged_bundle.read("known-answer.npz"))))
    np.savez(file := io.BytesIO(), **known | {"decoded": 255 - known["decoded"]})
    staged_bundle.put_known_answer(None, file.getvalue())
    write_bundle(staged_bundle)
    code, out, err = cli("doctor", edge_copy)
    assert code == 1 and "Problems found: 1" in err
    assert "ok       encoder" in out and "PROBLEM  decoder" in out and "--backend" in out


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("import os; os.kill(os.getpid(), 9)", "crashed: Killed"),
        ("raise ImportError('libx.so is missing')", "does not load: libx.so is missing"),
    ],
)
def test_broken_backend_is_reported(source, expected_text, cli, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    code, out, _ = cli("doctor")
    assert (
        code == 1
        and f"onnxruntime: {expected_text}" in out
        and 'pip install ".[onnxruntime]"' in out
    )


def test_conflicting_packages_and_missing_backend_are_reported(
    edge_bundle, cli, tmp_path, monkeypatch
):
    (directory := tmp_path / "onnxruntime_gpu-1.20.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: onnxruntime_gpu\nVersion: 1.20\n")
    monkeypatch.syspath_prepend(tmp_path)
    doctor.BACKENDS["onnxruntime"] = doctor.BACKENDS["litert"]
    code, out, _ = cli("doctor", edge_bundle)
    assert code == 1 and "pip uninstall -y onnxruntime onnxruntime-gpu" in out
    assert "no installed backend runs this bundle" in out


def test_corrupt_bundle_is_input_error(edge_copy, cli):
    (edge_copy / "decoder.onnx").write_bytes(b"")
    code, _, err = cli("doctor", edge_copy)
    assert code == 2 and "decoder.onnx does not match" in err


def test_load_failure_does_not_recommend_doctor(edge_copy, cli):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_copy))
    staged_bundle.contents["encoder.onnx"] = b"not a graph"
    write_bundle(staged_bundle)
    code, out, _ = cli("doctor", edge_copy)
    assert code == 1 and "did not load" in out and "edgejscc doctor" not in out

"""`edgejscc verify`, against the doubles. One test uses real subprocesses."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from edgejscc import models
from edgejscc.bench import machine
from edgejscc.bundle import Bundle
from edgejscc.bundle.pack import pack_component
from edgejscc.enums import Component
from edgejscc.runtime.backends import onnxruntime
from edgejscc.workflows import gpu_baselines, gpu_check, verify

from .tensorrt_double import RTX_VERSION


@pytest.fixture
def run_verify(cli, monkeypatch, tmp_path, photo_file):
    """Runs the checks in this process, where the doubles are. Returns the exit code and JSON."""
    monkeypatch.setattr(verify, "_send_request", gpu_check.handle_request)
    monkeypatch.setattr(gpu_check, "GATE_CROP", (32, 48))
    monkeypatch.setattr(onnxruntime, "_has_cuda_provider", lambda: False)
    monkeypatch.chdir(tmp_path)

    def run(bundle, *options):
        defaults = "--size", "32x48", "--seconds", 0, "--images", photo_file
        code, out, err = cli("verify", bundle, *defaults, *options)
        assert "Wrote verification.json" in out, err
        return code, json.loads((tmp_path / "verification.json").read_text())

    return run


def select_rows(report, source, backend, precision):
    key = source, backend, precision
    return [r for r in report["rows"] if (r["source"], r["backend"], r["precision"]) == key]


def test_paths_are_scored_and_compared_with_baselines(
    install_tensorrt, board_bundle, run_verify, monkeypatch
):
    install_tensorrt(RTX_VERSION)
    monkeypatch.setattr(gpu_baselines, "find_torch_gpu", lambda: "cpu")
    write_plain_export = gpu_baselines.write_plain_export

    def write_encoder_only(model, component, inputs, path):  # since a trace takes seconds
        if component == Component.ENCODER:
            write_plain_export(model, component, inputs, path)
        else:
            shutil.copy(board_bundle / "decoder.onnx", path)

    monkeypatch.setattr(gpu_baselines, "write_plain_export", write_encoder_only)
    code, report = run_verify(board_bundle)
    assert code == 0 and report["passed"] and report["is_complete"]
    rows = select_rows(report, "edgejscc", "tensorrt", "fp16")
    assert [row["component"] for row in rows] == ["encoder", "decoder"]
    for row in rows:
        assert row["outcome"] == "passed" and row["uses_cuda_graph"] and row["accuracy"]["passed"]
        assert 0 < row["relative_error"] < 0.02 and min(row["network_ms"], row["end_to_end_ms"]) > 0
    for baseline in ("plain export", "tensorrt", "fp32"), ("model", "pytorch", "fp32"):
        errors = [row["relative_error"] for row in select_rows(report, *baseline)]
        assert len(errors) == 2 and max(errors) < 1e-4
    for skipped in ("plain export", "tensorrt", "fp16"), ("edgejscc", "onnxruntime", "fp32"):
        assert {row["outcome"] for row in select_rows(report, *skipped)} == {"skipped"}
    assert len(report["summary"]) == 2 and "as fast as the fastest baseline" in report["summary"][0]


def test_wrong_outputs_fail_and_other_weights_are_not_a_baseline(
    install_tensorrt, board_bundle, run_verify, monkeypatch
):
    install_tensorrt().fault = "answer"
    monkeypatch.setattr(models, "load", lambda name, _: models.build(name).eval())
    code, report = run_verify(board_bundle)
    assert code == 1 and not report["passed"] and not report["summary"]
    assert "self-test" in select_rows(report, "edgejscc", "tensorrt", "fp16")[0]["message"]
    assert "`checkpoint`" in report["notes"][0]
    assert select_rows(report, "model", "pytorch", "fp32")[0]["outcome"] == "skipped"
    baseline = select_rows(report, "onnx-fp32 graph", "tensorrt", "fp32")[0]
    assert baseline["outcome"] == "failed" and baseline["relative_error"] > 1


def test_pack_is_tested_without_scores(install_tensorrt, board_bundle, run_verify, cli, tmp_path):
    install_tensorrt()
    pack = pack_component(board_bundle, "onboard", tmp_path / "a.pack", "tensorrt", "fp16").path
    code, report = run_verify(pack)
    (row,) = report["rows"]
    assert code == 0 and row["accuracy"] is None and "Nothing was scored" in report["notes"][0]
    for arguments, message in ([], "--force"), (["-o", pack], "is an input"):
        code, _, err = cli("verify", pack, *arguments)
        assert code == 2 and message in err


def test_manifest_cannot_name_an_adapter(board_bundle, tmp_path):
    bundle = Bundle(board_bundle)
    (tmp_path / "adapter.py").write_text("raise SystemExit")
    object.__setattr__(bundle.manifest, "model", f"{tmp_path}/adapter.py:load")
    settings = gpu_check.CheckSettings("", (), (8, 8), 0, False, (), None, None, "")
    with pytest.raises(gpu_check.CheckSkippedError, match="`model`"):
        gpu_check._load_model(settings, bundle)


def test_crash_becomes_a_failed_row(board_bundle, monkeypatch, tmp_path):
    crash = [sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"]
    monkeypatch.setattr(verify, "build_module_command", lambda module: crash)
    report = verify.verify_gpu(board_bundle, tmp_path / "result.json")
    assert not report.passed and {row.message for row in report.rows} == {
        "The check crashed: Killed"
    }


def test_verification_fails_without_a_gpu(tool, command, board_bundle, tmp_path):
    if machine.get_gpu_name():
        pytest.skip("needs a machine without a GPU")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tool("rtx")), *sys.path])}
    arguments = [*command, "verify", board_bundle, "-o", tmp_path / "result.json"]
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert process.returncode == 1 and "No GPU path can run" in process.stdout, process.stderr
    report = json.loads((tmp_path / "result.json").read_text())
    assert {row["outcome"] for row in report["rows"]} == {"skipped"} and not report["passed"]
    assert "tensorrt-rtx-cu13-libs" in report["packages"]

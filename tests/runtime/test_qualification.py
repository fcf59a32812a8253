"""`auto` tests a reduced precision if its accuracy record comes from different arithmetic."""

import dataclasses

import numpy as np
import pytest

from edgejscc import Decoder, Encoder
from edgejscc.bundle import AccuracyRecord, Bundle
from edgejscc.bundle.pack import pack_component
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.errors import EdgeJsccWarning
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.runtime import qualification
from edgejscc.runtime.backends import cpu, openvino
from edgejscc.runtime.environment import get_environment
from edgejscc.runtime.execution import ExecutionConfig, ExecutionOptions, select_executions
from edgejscc.runtime.known_answers import read_known_answers
from edgejscc.workflows.inspect import make_variant_table

OPENVINO_INT8 = ExecutionConfig("openvino", "int8")
RELEASED_RECORD = {
    "device": None,
    "compute_precision": None,
    "engine_version": None,
    "known_answer_errors": {},
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEJSCC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tested_executions(monkeypatch):
    """The execution configurations on which the known-answer test has run."""
    executions, run_test = [], qualification._run_test

    def record_run(bundle, component, execution):
        executions.append(execution)
        return run_test(bundle, component, execution)

    monkeypatch.setattr(qualification, "_run_test", record_run)
    return executions


@pytest.fixture
def saturating_openvino(monkeypatch):
    if cpu.get_cpu_features() != ("avx2",):
        pytest.skip("needs an AVX2 CPU without VNNI")
    monkeypatch.setattr(openvino, "can_saturate_int8", lambda: False)


def replace_records(path, **fields):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(path))
    variant = staged_bundle.manifest.get_variant("onnx-int8")
    records = tuple(dataclasses.replace(record, **fields) for record in variant.quality)
    staged_bundle.put_variant(dataclasses.replace(variant, quality=records))
    return staged_bundle


def test_auto_skips_test_in_recorded_environment(edge_int8, tested_executions):
    record = OPENVINO_INT8.get_accuracy_record(Bundle(edge_int8).manifest)
    assert record.device == f"cpu {cpu.describe_cpu()}"
    assert record.compute_precision.endswith(
        "fp32" if ExecutionConfig("openvino", "bf16").get_unavailable_reason() else "bf16"
    )
    assert record.known_answer_errors["encoder"].keys() == {"card", "page", "colors"}
    assert Encoder(edge_int8).route == OPENVINO_INT8 and tested_executions == []


@pytest.mark.parametrize("field", ["device", "compute_precision", "engine_version"])
def test_different_environment_is_tested_once(edge_int8, tested_executions, field):
    bundle = replace_records(edge_int8, **{field: "other"})
    assert Encoder(bundle).route == Encoder(bundle).route == OPENVINO_INT8
    assert tested_executions == [OPENVINO_INT8]


def test_cached_result_does_not_cover_another_cpu(edge_int8, tested_executions, monkeypatch):
    for name in "first", "second":
        monkeypatch.setattr("edgejscc.runtime.backends.base.describe_cpu", lambda name=name: name)
        Encoder(edge_int8)
    assert tested_executions == [OPENVINO_INT8] * 2


def test_unwritable_cache_is_not_an_error(edge_int8, cache_directory):
    cache_directory.write_text("a file")
    assert Encoder(replace_records(edge_int8, device="other")).route == OPENVINO_INT8


@pytest.mark.parametrize("component_class", [Encoder, Decoder])
def test_error_above_the_recorded_error_is_rejected(edge_int8, component_class):
    errors = {component_class.component: {"colors": 0.012}}
    bundle = replace_records(edge_int8, compute_precision="other", known_answer_errors=errors)
    with pytest.warns(EdgeJsccWarning, match="known-answer test"):
        component = component_class(bundle, "openvino")
    assert component.route.precision != "int8" and "known-answer test" in component.notes[0]
    assert component_class(bundle, "openvino", "int8").route == OPENVINO_INT8


@pytest.mark.parametrize("fields", [{"device": "other"}, RELEASED_RECORD])
def test_saturation_is_rejected(edge_int8, saturating_openvino, fields):
    encoder = Encoder(replace_records(edge_int8, **fields))
    assert encoder.route == ExecutionConfig("onnxruntime", "int8")
    assert "openvino int8 on cpu failed" in encoder.notes[0]


def test_saturation_is_rejected_in_a_pack(edge_int8, saturating_openvino, tmp_path):
    bundle = replace_records(edge_int8, device="other")
    onboard = pack_component(bundle, "onboard", tmp_path / "onboard.pack", precision="int8")
    assert read_known_answers(onboard, None).keys() == {"card", "page", "colors"}
    assert Encoder(onboard).route == ExecutionConfig("onnxruntime", "int8")


def test_released_bundle_decodes_white_page_without_saturation(edge_int8):
    page = np.full((96, 96, 3), 255, np.uint8)
    page[40:44, 20:76:4] = 0
    bundle = replace_records(edge_int8, **RELEASED_RECORD)
    actual, expected = (
        compute_psnr(page, Decoder(bundle, name).decode(Encoder(bundle, name).encode(page)))
        for name in ("auto", "onnxruntime")
    )
    assert actual > expected - 1


def test_cpu_record_does_not_cover_cuda():
    on_cpu, on_cuda = (
        get_environment(ExecutionConfig("onnxruntime", "fp16", d)) for d in ("cpu", "cuda")
    )
    assert on_cuda.device.startswith("cuda") and on_cpu.device.startswith("cpu")
    assert on_cuda.compute_precision == "fp16"


def test_released_task_record_on_photographs_is_ignored(edge_int8):
    record = AccuracyRecord("onnxruntime", "int8", 0.0, 0.0, "points (no labels)", True)
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_int8))
    variant = dataclasses.replace(
        staged_bundle.manifest.get_variant("onnx-int8"), quality=(record,)
    )
    staged_bundle.put_variant(variant)
    packed = dataclasses.replace(staged_bundle.manifest, variants=(variant,))
    for manifest, expected in (staged_bundle.manifest, "fp32"), (packed, "int8"):
        assert make_variant_table(manifest).rows[-1]["loss"] == "not measured"
        executions = select_executions(
            manifest, "encoder", ExecutionOptions("onnxruntime", device="cpu")
        )
        assert next(executions).precision == expected

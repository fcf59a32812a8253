import dataclasses
import subprocess
import sys
import time
import warnings

import numpy as np
import onnx
import pytest

from edgejscc import Decoder, Encoder, InputError
from edgejscc.bundle import AccuracyRecord, Bundle
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.enums import GraphFormat
from edgejscc.errors import EdgeJsccWarning
from edgejscc.runtime import execution
from edgejscc.runtime.backends import BACKENDS, onnxruntime
from edgejscc.runtime.backends.base import InferenceSession
from edgejscc.runtime.backends.shape_cache import ShapeSpecializationCache
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.runtime.pair import open_pair
from edgejscc.runtime.selftest import run_self_test

BF16 = ExecutionConfig("openvino", "bf16")
needs_bf16 = pytest.mark.skipif(bool(BF16.get_unavailable_reason()), reason="needs a CPU with bf16")
EXECUTIONS = [
    ("onnxruntime", "fp32", False),
    ("openvino", "fp32", False),
    pytest.param("openvino", "bf16", False, marks=needs_bf16),
    pytest.param("openvino", "bf16", True, marks=needs_bf16),
]


def replace_variant_fields(bundle, **fields):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(bundle))
    staged_bundle.put_variant(dataclasses.replace(staged_bundle.manifest.variants[0], **fields))
    return staged_bundle


@pytest.mark.parametrize(("backend", "precision", "fp32_residual_path"), EXECUTIONS)
def test_execution_encodes_and_decodes_every_symbol(
    edge_bundle, photo, backend, precision, fp32_residual_path
):
    bundle = replace_variant_fields(edge_bundle, details={"exact_main_path": fp32_residual_path})
    encoder, decoder = Encoder(bundle, backend, precision), Decoder(bundle, backend, precision)
    assert encoder.route == decoder.route == (backend, precision, "cpu")
    assert max(run_self_test(encoder), run_self_test(decoder)) < 0.02
    for cbr in ("1/20", "1/13", "1/7", "11/47", "1/4"):
        frame = encoder.encode(photo, 10, cbr)
        assert np.mean(np.abs(frame.symbols) ** 2) == pytest.approx(1, abs=0.01)
        assert frame.symbols[-1].imag != 0
        before = decoder.decode(frame)
        frame.symbols[-1] += 30j
        assert not np.array_equal(decoder.decode(frame), before)


@needs_bf16
def test_fp32_residual_path_reduces_bf16_error(edge_bundle, photo):
    expected = Encoder(edge_bundle, precision="fp32").encode(photo).symbols
    errors = {}
    for enabled in False, True:
        bundle = replace_variant_fields(edge_bundle, details={"exact_main_path": enabled})
        actual = Encoder(bundle, "openvino", "bf16").encode(photo).symbols
        errors[enabled] = np.linalg.norm(actual - expected)
    assert 0 < errors[True] < 0.7 * errors[False]


@needs_bf16
def test_bf16_weight_rounding_is_unbiased():
    kernel = np.random.default_rng(0).uniform(1, 2, (64, 16, 3, 3)).astype(np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "layer (float[1, 16, 3, 3] x) => (float[1, 64, 1, 1] y) { y = Conv(x, kernel) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    session = open_session(model.SerializeToString(), BF16, fp32_residual_path=True)
    gains = session.run({"x": np.ones((1, 16, 3, 3), np.float32)})["y"].ravel()
    errors = gains / kernel.sum(axis=(1, 2, 3)) - 1
    assert abs(errors.mean()) < 5e-4 < np.abs(errors).max()


@needs_bf16
def test_auto_selects_bf16_only_if_gate_passed(edge_bundle):
    assert Encoder(edge_bundle).route == BF16
    failed = replace_variant_fields(
        edge_bundle, quality=(AccuracyRecord("openvino", "bf16", 0.4, 1.0, "dB", False),)
    )
    assert Encoder(failed).route.precision == "fp32"
    assert Encoder(replace_variant_fields(edge_bundle, quality=())).route.precision == "fp32"
    assert "failed the gate" in Encoder(failed, precision="bf16", warn=False).notes[0]


def test_constructor_warns_of_failed_gate_and_open_pair_does_not(edge_bundle):
    record = AccuracyRecord("onnxruntime", "fp32", 0.4, 1.0, "dB", False)
    bundle = replace_variant_fields(edge_bundle, quality=(record,))
    with pytest.warns(EdgeJsccWarning, match="failed the gate: 0.40 dB") as caught:
        notes = Encoder(bundle, "onnxruntime").notes
    assert [(str(warning.message), warning.filename) for warning in caught] == [(*notes, __file__)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", EdgeJsccWarning)
        assert open_pair(bundle, "onnxruntime")[0].notes == notes


def test_registered_session_subclass_decodes(edge_bundle, encoder, decoder, photo, monkeypatch):
    class PlainSession(InferenceSession):
        graph_format = GraphFormat.ONNX
        extra = "onnxruntime"
        packages = ("onnxruntime",)
        import_backend_module = staticmethod(onnxruntime.import_backend_module)

        def _load(self, graph):
            self._session = self.import_backend_module().InferenceSession(graph)

        def run(self, inputs):
            feeds = {tensor.name: inputs[tensor.name] for tensor in self._session.get_inputs()}
            return {"image": self._session.run(["image"], feeds)[0]}

    plain_execution = ExecutionConfig("plain", "fp32")
    monkeypatch.setitem(BACKENDS, "plain", PlainSession)
    monkeypatch.setattr(
        execution, "EXECUTION_PRIORITY", (plain_execution, *execution.EXECUTION_PRIORITY)
    )
    frame, plain_decoder = encoder.encode(photo[:32, :48]), Decoder(edge_bundle)
    assert plain_decoder.route == plain_execution
    plain_decoder.prepare(frame.header)
    np.testing.assert_allclose(plain_decoder.decode(frame), decoder.decode(frame), atol=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "int8"}, "--precision int8"),
        (
            {"backend": "onnxruntime", "precision": "bf16"},
            "No backend supports `backend=onnxruntime` with `precision=bf16`",
        ),
        ({"backend": "onnx"}, "Invalid `backend` 'onnx'"),
        ({"threads": 0}, "threads"),
    ],
)
def test_explicit_options_do_not_fall_back(edge_bundle, options, cause):
    with pytest.raises(InputError, match=cause):
        Encoder(edge_bundle, **options)


def test_missing_backend_error_has_install_command(edge_bundle, monkeypatch):
    monkeypatch.setattr(BACKENDS["openvino"], "packages", ("absent",))
    assert Encoder(edge_bundle).route.backend == "onnxruntime"
    with pytest.raises(InputError, match=r"pip install \"\.\[openvino\]\""):
        Encoder(edge_bundle, backend="openvino")


def test_shape_cache_specializes_only_recurring_shapes(monkeypatch):
    clock, compiled = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def advance_clock(seconds):
        clock[0] += seconds

    def compile_for(shapes):
        compiled.append(shapes)
        advance_clock(10)
        return lambda inputs: advance_clock(1)

    cache = ShapeSpecializationCache(["x"], compile_for)
    for size in [1, *range(2, 50), *[50] * 30, 1]:
        cache.run({"x": np.empty(size)})
    assert compiled == [((1,),), None, ((50,),)]


def test_openvino_int8_output_is_independent_of_previous_shapes(edge_int8, photo):
    reused, fresh = (Decoder(edge_int8, "openvino", "int8") for _ in range(2))
    encoder = Encoder(edge_int8, precision="fp32")
    reused.decode(encoder.encode(photo[:16, :16]))
    frame = encoder.encode(photo)
    assert np.array_equal(reused.decode(frame), fresh.decode(frame))
    assert not any("_dynamic_graph" in vars(s._shape_cache) for s in reused._sessions.values())


def test_help_and_transmit_import_no_heavy_packages(edge_bundle, photo_file):
    def list_imports(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "edgejscc", *arguments]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return {line.rpartition("|")[2].strip() for line in lines.splitlines()}

    for_help, for_transmit = (
        list_imports("--help"),
        list_imports("transmit", edge_bundle, photo_file),
    )
    assert "typer" in for_help
    assert not for_help & {"numpy", "rich", "PIL"}
    assert not for_transmit & {"torch", "onnx", "openvino_telemetry.main"}


def test_importing_runtime_imports_no_framework_or_backend():
    script = (
        "import importlib, pkgutil, sys, edgejscc.runtime as runtime\n"
        "for module in pkgutil.walk_packages(runtime.__path__, 'edgejscc.runtime.'):\n"
        "    importlib.import_module(module.name)\n"
        "print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "edgejscc.runtime.backends.tensorrt_builder" in modules
    assert not modules & {"torch", "onnx", "onnx_ir", "onnxruntime", "openvino", "tensorrt"}

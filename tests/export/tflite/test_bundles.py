"""`export --format tflite` and the `litert` backend, through the public API."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from edgejscc import Decoder, Encoder
from edgejscc.enums import Backend, Precision
from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.models import quantization
from edgejscc.models.base import Codec, CodecConfig, CodecDecoder, CodecEncoder
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.runtime.pair import open_pair
from edgejscc.runtime.selftest import run_self_test
from edgejscc.workflows.export import ExportOptions, export

ROOT = Path(__file__).parents[3]
TFLITE_RUNTIME_PYTHON = ROOT / "build" / "tflite-runtime" / "bin" / "python"
TILE = (96, 128)
LITERT_FP32 = ExecutionConfig(Backend.LITERT, Precision.FP32)
CONDITIONING = {"snr_db": np.float32([10]), "cbr": np.float32([0.125])}


class TinyEncoder(CodecEncoder):
    def __init__(self, config, activation):
        super().__init__(config)
        self.layer = quantization.Int8Layer(nn.Conv2d(3, config.code_channels, 8, 8))
        self.activation = activation

    def analyze(self, centered, snr_db, cbr):
        return self.activation(self.layer(centered))


class TinyDecoder(CodecDecoder):
    def __init__(self, config):
        super().__init__(config)
        self.layer = quantization.Int8Layer(nn.Conv2d(config.code_channels, 192, 1))

    def synthesize(self, code, snr_db, cbr):
        return nn.functional.pixel_shuffle(0.1 * self.layer(code), 8)


def build_tiny_codec(activation=torch.tanh):
    torch.manual_seed(0)
    config = CodecConfig()
    model = Codec("tiny", config, TinyEncoder(config, activation), TinyDecoder(config)).eval()
    scales = {
        name: 0.02 if name.startswith("encoder") else 0.08
        for name in quantization.find_quantizers(model)
    }
    model.provenance.int8_scales = scales
    return model


@pytest.fixture(scope="module")
def bundle(get_cached_bundle):
    options = ExportOptions(format="tflite", tile=TILE)
    return get_cached_bundle("edge-tflite", lambda path: export("starjscc-edge", path, options))


@pytest.fixture(scope="module")
def int8_bundle(get_cached_bundle):
    options = ExportOptions(format="tflite", precision="int8", tile=(32, 48))
    return get_cached_bundle("tiny-tflite", lambda path: export(build_tiny_codec(), path, options))


def test_self_tests_pass_without_stderr_output(bundle, capfd):
    for component in open_pair(bundle, "litert", threads=1):
        assert (str(component.route), component.variant.tile) == ("litert fp32 on cpu", TILE)
        assert run_self_test(component) < 1e-3
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("size", [(192, 256), (101, 203), (80, 100)])
def test_other_sizes_are_tiled_and_decode_on_any_backend(bundle, photo, size):
    image = photo[: size[0], : size[1]]
    frame = Encoder(bundle, "litert", threads=1).encode(image, 20, "1/6")
    assert frame.symbols.size <= image.size // 6
    actual, expected = (
        Decoder(bundle, name, "fp32", 1).decode(frame) for name in ("litert", "onnxruntime")
    )
    assert compute_psnr(image, actual) > 24
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_snr_and_cbr_inputs_affect_outputs(bundle, photo):
    encoder, decoder = open_pair(bundle, "litert", threads=1)
    low, high = (encoder.encode(photo, snr_db, "1/6") for snr_db in (0, 20))
    assert not np.allclose(low.symbols, high.symbols)
    assert not np.array_equal(decoder.decode(high, 0), decoder.decode(high, 20))
    low_rate = encoder.encode(photo, 20, "1/12")
    assert 2 * low_rate.symbols.size == high.symbols.size
    assert np.mean(np.abs(low_rate.symbols) ** 2) == pytest.approx(1, rel=1e-3)


def test_packed_pixels_match_planar_pixels(bundle, photo):
    image = photo[: TILE[0], : TILE[1]]

    def run(component, packed, **tensor):
        graph = (bundle / f"{component}.fp32.tflite").read_bytes()
        session = open_session(graph, LITERT_FP32, threads=1, packed_pixels=packed)
        return session.run({**tensor, **CONDITIONING})

    code = run("encoder", False, image=to_planar(image))["code"]
    np.testing.assert_array_equal(run("encoder", True, image=image[None])["code"], code)
    planar = run("decoder", False, code=code)["image"]
    np.testing.assert_array_equal(run("decoder", True, code=code)["image"][0], from_planar(planar))


def test_fixed_graph_rejects_incompatible_sizes(bundle, photo):
    with pytest.raises(InputError, match="smaller `tile`"):
        Encoder(bundle, "litert").encode(photo[:20, :20])
    untiled = Encoder(bundle, "onnxruntime", "fp32").encode(photo)
    with pytest.raises(InputError, match="cannot take"):
        Decoder(bundle, "litert").decode(untiled)
    session = open_session((bundle / "encoder.fp32.tflite").read_bytes(), LITERT_FP32)
    with pytest.raises(InputError, match="only in the shape"):
        session.run({"image": to_planar(photo[: TILE[1], : TILE[0]]), **CONDITIONING})


def test_export_rejects_tile_not_divisible_by_stride(cli, tmp_path):
    arguments = ("export", "--model", "starjscc-edge", "--format", "tflite", "--tile", "100x128")
    code, _, message = cli(*arguments, "-o", tmp_path / "new")
    assert code == 2
    assert "multiples of 8" in message
    assert not (tmp_path / "new").exists()


def test_int8_passes_gate_and_interoperates_with_fp32_decoder(int8_bundle, photo):
    encoder, decoder = open_pair(int8_bundle, "litert", "int8", threads=1)
    (record,) = encoder.variant.quality
    assert (record.backend, record.passed) == ("litert", True)
    frame = encoder.encode(photo)
    expected = Decoder(int8_bundle, "onnxruntime", "fp32").decode(frame)
    assert compute_psnr(expected, decoder.decode(frame)) > 40


def test_unsupported_operator_is_reported_and_bundle_is_unchanged(tmp_path):
    def read_files():
        return {path.name: path.read_bytes() for path in (tmp_path / "bundle").iterdir()}

    model = build_tiny_codec(torch.atan)
    export(model, tmp_path / "bundle")
    before = read_files()
    with pytest.raises(EdgeJsccError, match="encoder uses the operator Atan"):
        export(model, tmp_path / "bundle", ExportOptions(format="tflite", tile=(32, 48)))
    assert read_files() == before


@pytest.mark.skipif(not TFLITE_RUNTIME_PYTHON.exists(), reason="needs .ci/setup/tflite.sh")
def test_tflite_runtime_runs_both_precisions_without_stderr_output(bundle, int8_bundle):
    script = (
        "import sys\n"
        "from edgejscc.runtime.pair import open_pair\n"
        "from edgejscc.runtime.selftest import run_self_test\n"
        "for path in sys.argv[1:]:\n"
        "    for component in open_pair(path):\n"
        "        run_self_test(component)\n"
        "        print(component.route)\n"
        "print('tflite_runtime' in sys.modules)\n"
    )
    result = subprocess.run(
        [TFLITE_RUNTIME_PYTHON, "-c", script, bundle, int8_bundle],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.stderr == ""
    executions = [f"litert {precision} on cpu" for precision in ("fp32", "fp32", "int8", "int8")]
    assert result.stdout.splitlines() == [*executions, "True"]

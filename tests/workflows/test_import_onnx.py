"""Importing ONNX pairs. The graphs are in ONNX's text format, so no test needs PyTorch."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from edgejscc import Decoder, Encoder
from edgejscc.errors import EdgeJsccWarning, InputError
from edgejscc.imaging.io import write_image
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.selftest import run_self_test
from edgejscc.workflows.import_onnx import import_pair

BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0].astype(np.float32)
CONV, CONV_TRANSPOSE = "Conv <strides = [2, 2]>", "ConvTranspose <strides = [2, 2]>"
CONSTANTS = {"w": BASIS.reshape(12, 3, 2, 2), "small": np.float32(1e-3), "flat": np.int64([1, -1])}
CONSTANTS |= {"grid": np.int64([1, 12, 3, 5]), "odd": np.ones((180, 7), np.float32)}
CONSTANTS |= {"back": np.ones((7, 180), np.float32) / 99}
ENCODER = f"(float[n,3,h,w] x) => (float[n,12,r,c] z) {{ z = {CONV} (x, w) }}"
DECODER = f"(float[n,12,r,c] z) => (float[n,3,h,w] x) {{ x = {CONV_TRANSPOSE} (z, w) }}"
ADAPTIVE = f"""(float[n,1] csi, float[n,12,r,c] z, int64 mode) => (float[n,3,h,w] x) {{
    bias = Mul (csi, small)
    y = {CONV_TRANSPOSE} (z, w)
    x = Add (y, bias)
}}"""
UNUSED_SNR = (
    f"(float[n,12,r,c] z, float snr) => (float[n,3,h,w] x) {{ x = {CONV_TRANSPOSE} (z, w) }}"
)
# Channels last, one size and a flat code, as from Keras.
FIXED = (
    f"""(float[1,6,10,3] x) => (float[1,180] z) {{
    planes = Transpose <perm = [0, 3, 1, 2]> (x)
    maps = {CONV} (planes, w)
    z = Reshape (maps, flat)
}}""",
    f"""(float[1,180] z) => (float[1,6,10,3] x) {{
    maps = Reshape (z, grid)
    planes = {CONV_TRANSPOSE} (maps, w)
    x = Transpose <perm = [0, 2, 3, 1]> (planes)
}}""",
)
ODD = (
    "(float[1,3,6,10] x) => (float[1,7] z) { v = Reshape (x, flat) z = MatMul (v, odd) }",
    f"""(float[1,7] z) => (float[1,3,6,10] x) {{
    v = MatMul (z, back)
    maps = Reshape (v, grid)
    x = {CONV_TRANSPOSE} (maps, w)
}}""",
)
DECLARED = {"snr_db": (0, 20), "stride": 2, "normalised_by": "adapter"}


@pytest.fixture
def write_graphs(tmp_path):
    def write_pair(encoder=ENCODER, decoder=DECODER, opset=13):
        for name, text in ("e.onnx", encoder), ("d.onnx", decoder):
            start = f'<ir_version: 8, opset_import: ["" : {opset}, "mine" : 1]> main '
            model = onnx.parser.parse_model(start + text)
            used = {name for node in model.graph.node for name in node.input} & set(CONSTANTS)
            weights = (numpy_helper.from_array(np.asarray(CONSTANTS[n]), n) for n in sorted(used))
            model.graph.initializer.extend(weights)
            onnx.save(model, tmp_path / name)
        return tmp_path / "e.onnx", tmp_path / "d.onnx", tmp_path / "bundle"

    return write_pair


@pytest.mark.parametrize(("iq", "opset"), [("neighbours", 11), ("halves", 20)])
def test_import_preserves_native_symbols_and_power(write_graphs, photo, iq, opset):
    image = photo[:16, :24]
    blocks = (image / 127.5 - 1).reshape(8, 2, 12, 2, 3).transpose(4, 1, 3, 0, 2).reshape(12, -1)
    native_code = (BASIS @ blocks).ravel()
    power = 2 * float(np.mean(native_code**2))
    declared = {**DECLARED, "iq": iq, "power": power, "pixel_range": (-1, 1)}
    bundle = import_pair(*write_graphs(opset=opset), **declared).bundle
    frame = Encoder(bundle, "onnxruntime").encode(image)
    real, imaginary = (
        np.split(native_code, 2) if iq == "halves" else (native_code[::2], native_code[1::2])
    )
    np.testing.assert_allclose(frame.symbols, (real + 1j * imaginary) / power**0.5, atol=1e-5)
    np.testing.assert_array_equal(Decoder(bundle, "onnxruntime").decode(frame), image)
    assert bundle.manifest.cbr_range == ("1/2", "1/2")
    for component in "encoder", "decoder":
        cost = bundle.manifest.costs[component]
        assert (cost.parameters, cost.count_macs(2, 2)) == (144, 144)


@pytest.mark.parametrize(("pair", "cbr"), [(FIXED, "1/2"), (ODD, "1/45")], ids=["keras", "odd"])
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_fixed_input_size_becomes_tile(write_graphs, pair, cbr, backend):
    bundle = import_pair(*write_graphs(*pair), snr_db=10, normalised_by="adapter").bundle
    assert (bundle.manifest.variants[0].tile, bundle.manifest.default_cbr) == ((6, 10), cbr)
    assert max(run_self_test(component(bundle, backend)) for component in (Encoder, Decoder)) < 1e-3


def test_import_keeps_snr_input_and_measures_bf16(write_graphs, photo, tmp_path):
    for index in range(16):
        write_image(tmp_path / "calib" / f"{index}.png", photo[index : index + 32, :32])
    settings = {"held": {"mode": 1}, "calib": tmp_path / "calib", "power": 0.5, **DECLARED}
    imported = import_pair(*write_graphs(decoder=ADAPTIVE), **settings)
    assert "'csi' of d.onnx is the SNR" in " ".join(imported.notes)
    frame, decoder = Encoder(imported.bundle).encode(photo), Decoder(imported.bundle, "onnxruntime")
    assert np.median(decoder.decode(frame, 20) - decoder.decode(frame, 0)) == 5
    bf16 = ExecutionConfig("openvino", "bf16")
    assert (bf16.get_accuracy_record(imported.bundle.manifest) is None) == bool(
        bf16.get_unavailable_reason()
    )


@pytest.mark.parametrize(
    ("message", "graphs", "declared"),
    [
        ("SNR of .* is frozen.*`held` snr=0", {"decoder": UNUSED_SNR}, {}),
        ("`held` NAME=VALUE", {"decoder": ADAPTIVE}, {}),
        ("input 'rate', which neither", {}, {"held": {"rate": 1}}),
        ("not normalized", {}, {"normalised_by": "model"}),
        ("does not match stride=3", {}, {"stride": 3}),
        ("Pass the encoder first", {"encoder": DECODER.replace("r,c", "r,8")}, {}),
        ("fails on an input of shape", {"decoder": ENCODER}, {}),
        ("operator mine::Conv", {"encoder": ENCODER.replace("Conv", "mine.Conv")}, {}),
        ("batch of 1", {"encoder": ENCODER.replace("n,", "8,")}, {}),
        ("opset 11 or later", {"opset": 9}, {}),
    ],
)
def test_invalid_graph_is_rejected_without_output(write_graphs, message, graphs, declared):
    paths = write_graphs(**graphs)
    with pytest.raises(InputError, match=message):
        import_pair(*paths, **DECLARED | declared)
    assert not paths[2].exists()


def test_import_does_not_overwrite_inputs_or_other_pair(write_graphs, photo_file):
    encoder, decoder, output = write_graphs()
    with pytest.warns(EdgeJsccWarning, match="Neither graph has an SNR input"):
        first = import_pair(encoder, decoder, output, **DECLARED)
    assert "Neither graph has an SNR input" in first.notes[-1]
    with pytest.raises(InputError, match="`replace`"):
        import_pair(encoder, decoder, output, power=2, **DECLARED)
    with pytest.raises(InputError, match="contains the files to import"):
        import_pair(output / "encoder.onnx", decoder, output, replace=True, **DECLARED)
    with pytest.raises(InputError, match="not a valid ONNX model"):
        import_pair(photo_file, decoder, output, **DECLARED)
    second = import_pair(encoder, decoder, output, replace=True, power=2, **DECLARED)
    assert second.bundle.manifest.pair_id != first.bundle.manifest.pair_id


def test_import_command_runs_without_torch(write_graphs, photo_file, cli):
    encoder, decoder, output = write_graphs()
    script = "import sys; sys.modules['torch'] = None; from edgejscc.cli import main; main()"
    options = ["--snr", "10", "--stride", "2", "--normalised-by", "adapter", "-o", output]
    command = [sys.executable, "-c", script, "import", encoder, decoder, *options]
    process = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr
    assert "Measured CBR: 1/2" in process.stdout
    assert cli("inspect", output).code == 0
    assert "PSNR" in cli("transmit", output, photo_file, "--snr", 10).out

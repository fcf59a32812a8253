"""The adapters in export/adapters, from a checkpoint to images through the link."""

import runpy
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from edgejscc import Decoder, EdgeJsccError, Encoder
from edgejscc.bundle import Bundle
from edgejscc.export.formats.tensorrt import require_tensorrt_operators
from edgejscc.export.passes.modules import rewrite_for_inference
from edgejscc.imaging.io import write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.link.channels import parse_channel
from edgejscc.link.simulate import through_channel
from edgejscc.models.adapters import adapt

ROOT = Path(__file__).parents[2]
ADAPTERS, KAIRA = ROOT / "export" / "adapters", ROOT / "build" / "kaira"


def build_adapter(name, *settings):
    return runpy.run_path(str(ADAPTERS / f"{name}.py"))["build"](*settings)


@pytest.fixture
def kaira(monkeypatch):
    if not KAIRA.is_dir():
        pytest.skip("needs Kaira: run export/adapters/install_kaira.sh build/kaira")
    monkeypatch.setattr(sys, "path", [str(KAIRA), *sys.path])
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["kaira_deepjscc", "kaira_adaptive"])
@torch.no_grad()
def test_kaira_adapter_matches_native_pipeline(kaira, photo, name):
    from kaira.constraints import AveragePowerConstraint

    adapter, snr_db = build_adapter(name), torch.tensor([7.0])
    codec, image = adapt(adapter, random_weights=True), torch.tensor(to_planar(photo[:24, :40]))
    conditioning = [snr_db[:, None]] if name == "kaira_adaptive" else []
    code = AveragePowerConstraint(1.0)(adapter.encoder(image, *conditioning))
    noise = torch.randn_like(code)
    expected = adapter.decoder(code + noise * 10 ** (-snr_db / 20), *conditioning)
    codec.encoder, codec.decoder = (
        rewrite_for_inference(codec.encoder),
        rewrite_for_inference(codec.decoder),
    )
    actual = codec(image, snr_db, torch.tensor([1 / 6]), noise)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert codec.config.cbr_range == ("1/6", "1/6")
    assert codec.get_conditioning_inputs("decoder") == ("snr_db",) * len(conditioning)


def test_benchmark_trains_exports_and_times_deepjscc(kaira, photo, tmp_path, capsys, cli):
    bench = runpy.run_path(str(ROOT / "bench" / "own_models.py"))["main"]
    photos, work = tmp_path / "photos", str(tmp_path)
    for index in range(16):
        write_image(photos / f"{index}.png", photo[8 * index :, 8 * index :][:64, :64])
    bench(["train", "deepjscc", str(photos), work, "--steps", "20"])
    bench(["export", "deepjscc", work, "--calib", str(photos), "--size", "32x48"])
    bench(["time", "deepjscc", work, "--runs", "1", "--routes", "onnxruntime:int8"])
    assert '"route": "onnxruntime int8 on cpu"' in capsys.readouterr().out
    bundle = tmp_path / "deepjscc"
    assert cli("eval", bundle, photos, "--snr", "10").code == 0
    # Padding to 32x48 stays within the rate.
    frame = Encoder(bundle).encode(photo[:30, :45])
    assert frame.symbols.size == 30 * 45 * 3 // 6
    assert Decoder(bundle).decode(frame).shape == (30, 45, 3)


@torch.no_grad()
def build_pca_adapter(image):
    """Return an adapter whose weights are the image's principal components, in random order."""
    adapter = build_adapter("content_mask")
    blocks = torch.nn.functional.unfold(image, 8, stride=8)[0]
    order = torch.randperm(64, generator=torch.manual_seed(0))
    basis = torch.linalg.svd(blocks, full_matrices=False)[0][:, order]
    weights = basis.T.reshape(64, 3, 8, 8), torch.eye(64), basis[:, :, None, None]
    layers = adapter.encoder.embed, adapter.encoder.score, adapter.decoder.expand
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.copy_(weight)
        layer.bias.zero_()
    return adapter


def test_content_mask_decodes_with_tflite_and_link_layer(photo, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    pixels = np.pad(photo, [(0, 64), (0, 0), (0, 0)], "symmetric")
    image = torch.from_numpy(to_planar(pixels))
    adapter = build_pca_adapter(image)
    torch.save({"state_dict": adapter.get_root_module().state_dict()}, tmp_path / "last.ckpt")
    model = ["--model", f"{ADAPTERS / 'content_mask.py'}:build"]
    options = ["--checkpoint", tmp_path / "last.ckpt", "--format", "tflite", "-o", tmp_path / "b"]
    outcome = cli("export", *model, *options)
    assert outcome.code == 0, outcome.err
    assert "608 symbols per tile for 76 bits of side information" in outcome.out

    bundle, cbr = Bundle(tmp_path / "b"), Fraction(608 + 24 * 512, pixels.size)
    with torch.no_grad():
        tokens, scores = adapter.encoder(image)
        mask = torch.zeros(64).index_fill(0, scores[0].topk(24).indices, 1)
        expected = from_planar(adapter.decoder(tokens * mask, 256, 256).numpy())
    for sender, receiver in ("litert", "onnxruntime"), ("openvino", "litert"):
        frame = Encoder(bundle, sender, "fp32").encode(pixels, cbr=cbr)
        decoder = Decoder(bundle, receiver, "fp32")
        assert frame.symbols.size == cbr * pixels.size
        assert compute_psnr(expected, decoder.decode(frame)) > 48
        reception = through_channel(frame, parse_channel("gain=-20,loss=5%"), 13, 0)
        # The basis is orthogonal, so the image has the SNR of its symbols.
        predicted = reception.snr_db - 10 * np.log10(float(image.square().mean()))
        assert (
            abs(
                compute_psnr(expected, decoder.decode(reception.frame, reception.snr_db))
                - predicted
            )
            < 1.5
        )


def test_unsupported_tensorrt_operator_is_named():
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,8,1] x) => (float[1,8,2] y)'
    require_tensorrt_operators(onnx.parser.parse_model(text + "{ y = Relu (x) }"), "encoder")
    with pytest.raises(EdgeJsccError, match="encoder uses the operator DFT"):
        require_tensorrt_operators(onnx.parser.parse_model(text + "{ y = DFT (x) }"), "encoder")

"""The export workflow and command."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from edgejscc import Decoder, Encoder, InputError
from edgejscc.bundle import Bundle
from edgejscc.bundle.manifest import RegionSensitivity
from edgejscc.errors import EdgeJsccError
from edgejscc.evaluation.gate import split_calibration_images
from edgejscc.export import exporter
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.pixels import to_planar
from edgejscc.models import quantization
from edgejscc.models.base import Codec, CodecConfig, CodecDecoder, CodecEncoder
from edgejscc.quantization import fp16, search
from edgejscc.quantization.rounding import read_rounded_weights
from edgejscc.tasks.reconstruction.task import ReconstructionTask
from edgejscc.workflows import export as workflow
from edgejscc.workflows.export import ExportOptions, export


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def small_crops(monkeypatch):
    """Calibrate and score on few, small crops, to save time."""
    monkeypatch.setattr(exporter, "GATE_CROP", (48, 64))
    for name in ("CALIBRATION_CROP", "SENSITIVITY_CROP", "GATE_CROP"):
        monkeypatch.setattr(search, name, (48, 64))
    monkeypatch.setattr(ReconstructionTask, "max_gate_samples", 3)


@pytest.fixture
def export_tiny(tiny_star, tiny_star_traced, small_crops, tmp_path, monkeypatch):
    """Return a function that exports `tiny_star` from the session's trace."""
    monkeypatch.setattr(workflow, "trace_model", lambda _: tiny_star_traced)
    return lambda **options: export(tiny_star, tmp_path / "tiny", ExportOptions(**options))


def test_shipped_int8_config_passes_gate_and_interoperates_with_fp32(edge_int8, edge_bundle, photo):
    manifest = Bundle(edge_int8).manifest
    assert manifest.pair_id == Bundle(edge_bundle).manifest.pair_id
    assert all(record.passed for record in manifest.get_variant("onnx-int8").quality)
    encoder = Encoder(edge_int8)
    assert encoder.route.precision == "int8"
    decoded = Decoder(edge_bundle, precision="fp32").decode(encoder.encode(photo))
    assert np.abs(decoded.astype(int) - photo).mean() < 5
    for component in ("encoder", "decoder"):
        assert (
            manifest.files[f"{component}.int8.onnx"].bytes
            < 0.6 * manifest.files[f"{component}.onnx"].bytes
        )


def test_bundle_runs_with_plain_onnxruntime(edge_bundle, photo):
    import onnxruntime

    tensor = photo.transpose(2, 0, 1)[None].astype(np.float32) / 255
    interface = json.loads((edge_bundle / "manifest.json").read_text())["interface"]
    for component in ("encoder", "decoder"):
        inputs = (tensor, np.float32([20]), np.float32([1 / 6]))
        session = onnxruntime.InferenceSession(edge_bundle / f"{component}.onnx")
        (tensor,) = session.run(
            None, dict(zip(interface[component]["inputs"], inputs, strict=True))
        )
    assert np.abs(tensor[0].transpose(1, 2, 0) * 255 - photo).mean() < 5


def test_export_adds_variants_and_preserves_unrelated_files(export_tiny):
    directory = export_tiny(cbr="1/12").bundle.path
    (directory / "notes.txt").write_text("user data")
    manifest = export_tiny(precision="fp16").bundle.manifest
    assert [variant.name for variant in manifest.variants] == ["onnx-fp32", "onnx-fp16"]
    assert manifest.default_cbr == "1/12"
    export_tiny(replace=True)
    assert (directory / "notes.txt").read_text() == "user data"
    assert not (directory / "encoder.fp16.onnx").exists()


def test_search_excludes_sensitive_regions(export_tiny, photo_directory, cli):
    exported = export_tiny(precision="int8", calib=photo_directory)
    config = exported.variant.info.quantization
    assert config.pair_id == exported.bundle.manifest.pair_id
    assert 0 < len(config.regions) < len(config.sensitivity) == 12
    most_sensitive = max(config.sensitivity, key=lambda name: config.sensitivity[name].drop)
    assert most_sensitive not in config.regions
    assert "decoder.up.0.0" in cli("inspect", exported.bundle.path, "--sensitivity").out

    before = read_files(exported.bundle.path)
    with pytest.raises(exporter.AccuracyGateError, match=r"nothing was written.*--qat") as failure:
        export_tiny(precision="int8", max_drop=1e-6)
    assert failure.value.exit_code == 1
    assert read_files(exported.bundle.path) == before


def test_search_excludes_region_that_clips_only_stress_images(
    export_tiny, tiny_star, photo_directory, tmp_path, monkeypatch
):
    """The scales fit the low-contrast images exactly, as scales learned on them would."""
    low_contrast = tmp_path / "low_contrast"
    low_contrast.mkdir()
    for path in photo_directory.iterdir():
        write_image(low_contrast / path.name, read_image(path) // 4 + 96)
    name, layer = "encoder.down.0.0", tiny_star.encoder.down[0][0]
    images = torch.cat([torch.from_numpy(to_planar(read_image(p))) for p in low_contrast.iterdir()])
    conditioning = torch.full((len(images),), 10.0), torch.full((len(images),), 0.2)
    scales = quantization.estimate_initial_scales(
        layer, lambda: tiny_star.encoder(images, *conditioning)
    )
    monkeypatch.setattr(layer, "exclude_from_quantization", False)
    learned_scales = {f"{name}.{point}": scale for point, scale in scales.items()}
    monkeypatch.setattr(tiny_star.provenance, "int8_scales", learned_scales)
    config = export_tiny(
        precision="int8", calib=low_contrast, max_drop=0.3
    ).variant.info.quantization
    assert config.sensitivity[name].drop < 0.1 < 3 < config.sensitivity[name].vivid_drop
    assert name not in config.regions


class LinearEncoder(CodecEncoder):
    def __init__(self, config):
        super().__init__(config)
        self.conv = nn.Conv2d(3, config.code_channels, 8, 8)

    def analyze(self, centered, snr_db, cbr):
        return self.conv(centered)


class CompensatingDecoder(CodecDecoder):
    """Has two equal regions of opposite sign, whose quantization errors cancel."""

    def __init__(self, config):
        super().__init__(config)
        self.conv = nn.Conv2d(config.code_channels, 192, 1)
        self.positive = quantization.Int8Layer(nn.Conv2d(3, 3, 1, bias=False))
        nn.init.dirac_(self.positive.conv.weight)
        self.negative = copy.deepcopy(self.positive)

    def synthesize(self, code, snr_db, cbr):
        image = nn.functional.pixel_shuffle(0.1 * self.conv(code), 8)
        return image + self.positive(image + 1) - self.negative(image + 1)


def test_search_keeps_clipping_regions_that_compensate_each_other(
    small_crops, photo_directory, tmp_path
):
    torch.manual_seed(0)
    codec_config = CodecConfig()
    modules = LinearEncoder(codec_config), CompensatingDecoder(codec_config)
    model = Codec("compensating", codec_config, *modules).eval()
    # These scales clip values near 1 to 0.127.
    model.provenance.int8_scales = dict.fromkeys(quantization.find_quantizers(model), 0.001)
    options = ExportOptions(precision="int8", calib=photo_directory, max_drop=0.1)
    config = export(model, tmp_path, options).variant.info.quantization
    for name in "decoder.positive", "decoder.negative":
        assert config.sensitivity[name].vivid_drop > search.CLIPPING_FACTOR * options.max_drop
        assert name in config.regions


class DenseEncoder(CodecEncoder):
    """A dense layer on each block of pixels, scaled by a gate on the SNR."""

    def __init__(self, config):
        super().__init__(config)
        self.dense = nn.Linear(192, config.code_channels)
        self.gate = nn.Linear(1, 192)

    def analyze(self, centered, snr_db, cbr):
        blocks = nn.functional.pixel_unshuffle(centered, 8).permute(0, 2, 3, 1)
        gains = self.gate(snr_db.reshape(-1, 1) / 20).sigmoid()
        return self.dense(blocks * gains[:, None, None]).permute(0, 3, 1, 2)


class DenseDecoder(CodecDecoder):
    def __init__(self, config):
        super().__init__(config)
        self.dense = nn.Linear(config.code_channels, 192)

    def synthesize(self, code, snr_db, cbr):
        blocks = self.dense(code.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return nn.functional.pixel_shuffle(0.1 * blocks, 8)


@pytest.fixture(scope="module")
def dense_model_and_trace():
    torch.manual_seed(0)
    codec_config = CodecConfig()
    model = Codec("dense", codec_config, DenseEncoder(codec_config), DenseDecoder(codec_config))
    return model.eval(), workflow.trace_model(model.eval())


@pytest.fixture
def export_dense(dense_model_and_trace, small_crops, tmp_path, monkeypatch):
    model, traced = dense_model_and_trace
    monkeypatch.setattr(workflow, "trace_model", lambda _: traced)
    return lambda **options: export(model, tmp_path / "dense", ExportOptions(**options))


def test_dense_layers_are_lowered_and_later_formats_reuse_their_rounding(
    export_dense, photo_directory
):
    result = export_dense(precision="int8", calib=photo_directory)
    summary = dict(result.summarize())
    assert summary["int8 MACs"] == "encoder 100 %, decoder 100 %"
    assert list(summary) == ["parity", "quality", "int8 MACs", "speedup", "next"]
    assert summary["quality"].startswith(f"PSNR {result.quality.score:.2f} dB at CBR 1/6")
    # The SNR gate, encoder.dense0, stays in floating point.
    expected_regions = ("encoder.dense1", "decoder.dense0")
    assert result.variant.info.quantization.regions == expected_regions
    assert export_dense(precision="fp16").variant.info.quantization.regions == expected_regions

    bundle = export_dense(precision="int8", format="tensorrt").bundle
    expected, actual = (
        read_rounded_weights(bundle.read(f"encoder.int8{suffix}"))
        for suffix in (".onnx", ".trt.onnx")
    )
    ((name, weight),) = expected.items()
    assert np.array_equal(actual[name], weight)


def test_variant_that_lowers_nothing_is_not_written(export_dense, tmp_path, monkeypatch):
    monkeypatch.setattr(fp16, "MAX_FP16_ACTIVATION", 0)
    with pytest.raises(EdgeJsccError, match="No layer of dense can run in fp16"):
        export_dense(precision="fp16")
    assert not (tmp_path / "dense").exists()


def test_export_tries_a_smaller_configuration_if_the_gate_rejects_one(
    export_dense, photo_directory, monkeypatch
):
    score_variant = exporter.Exporter._score_variant

    def reject_two_regions(self, variant, contents, executions, max_drop):
        scored = score_variant(self, variant, contents, executions, max_drop)
        if variant.precision == "int8" and len(variant.info.quantization.regions) == 2:
            return replace(scored, quality=(replace(scored.quality[0], passed=False),))
        return scored

    def assign_equal_drops(self, config):
        return dict.fromkeys(config.regions, RegionSensitivity(drop=0.01, saved_ms=0))

    monkeypatch.setattr(exporter.Exporter, "_score_variant", reject_two_regions)
    monkeypatch.setattr(search.MixedPrecisionSearch, "_measure_sensitivity", assign_equal_drops)
    config = export_dense(precision="int8", calib=photo_directory).variant.info.quantization
    assert config.regions == ("encoder.dense1",)


def test_gate_and_search_images_are_disjoint(photo_directory, tmp_path):
    directory = shutil.copytree(photo_directory, tmp_path / "photos")
    for path in photo_directory.iterdir():
        shutil.copy(path, directory / f"copy of {path.name}")
    search_images, gate_images = (
        {path.read_bytes() for path in part} for part in split_calibration_images(directory, 8)
    )
    assert (len(search_images), len(gate_images), len(search_images | gate_images)) == (15, 5, 20)


def test_export_rejects_invalid_calibration_directory(export_tiny, photo_directory, tmp_path):
    with pytest.raises(InputError, match="no INT8 scales"):
        export_tiny(precision="int8")
    directory = shutil.copytree(photo_directory, tmp_path / "photos")
    (directory / "broken.png").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"broken\.png"):
        export_tiny(precision="int8", calib=directory)
    for path in sorted(directory.iterdir())[:6]:
        path.unlink()
    with pytest.raises(InputError, match="15 different images"):
        export_tiny(precision="int8", calib=directory)
    assert not (tmp_path / "tiny").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cbr", "1/2"], "outside the trained range"),
        (["--precision", "int4"], "Invalid --precision 'int4'"),
        (["--checkpoint", "missing.pt"], "does not exist"),
        (["--tile", "64x64"], "accept any size"),
        (["--format", "tflite", "--tile", "60x64"], "multiples of 8"),
        (["--random-weights"], "holds other weights"),
    ],
)
def test_rejected_export_leaves_bundle_unchanged(cli, edge_copy, options, message):
    before = read_files(edge_copy)
    result = cli("export", "--model", "starjscc-edge", *options, "-o", edge_copy)
    assert result.code == 2
    assert message in result.err
    assert read_files(edge_copy) == before


def test_export_preserves_directory_that_is_not_a_bundle(cli, tmp_path):
    (tmp_path / "encoder.onnx").write_text("user data")
    assert cli("export", "--model", "starjscc-edge", "--force", "-o", tmp_path).code == 2
    assert read_files(tmp_path) == {"encoder.onnx": b"user data"}


def test_random_weights_are_labeled(export_tiny, tiny_star, monkeypatch, cli, photo_file):
    monkeypatch.setattr(tiny_star.provenance, "source", "random")
    path = export_tiny().bundle.path
    assert "RANDOM WEIGHTS" in cli("inspect", path).out
    assert "RANDOM WEIGHTS" in cli("transmit", path, photo_file).out

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgejscc import FrameLostError, InputError, models
from edgejscc.bundle import Bundle
from edgejscc.evaluation.gate import AccuracyGate, make_operating_points
from edgejscc.export.formats.tflite.tensors import UntranslatableError
from edgejscc.export.formats.tflite.translate import translate_model
from edgejscc.imaging.io import find_images, read_image, write_image
from edgejscc.link.channels import Channel
from edgejscc.link.simulate import simulate_reception
from edgejscc.models.internimage import SIZES, InternImageSize
from edgejscc.runtime.pair import open_pair
from edgejscc.workflows.export import export

ROOT = Path(__file__).parents[3]
CROPS_PER_PHOTO = "edgejscc.tasks.classification.task.CROPS_PER_PHOTO"


@pytest.fixture(scope="module")
def bundle(get_cached_bundle, trained):
    return get_cached_bundle("cam", lambda path: export(models.load("cam", trained), path))


@pytest.fixture(scope="module")
def pair(bundle):
    return open_pair(bundle, "onnxruntime", "fp32", threads=1)


def test_manifest_lists_inputs_classes_and_module_costs(bundle):
    manifest = Bundle(bundle).manifest
    assert list(manifest.get_input_names("encoder")) == ["image", "cbr"]
    assert manifest.model_info.class_names == ("field", "Forest", "sea")
    part_counts = (
        manifest.costs[f"encoder.{part}"].parameters for part in ("backbone", "compressor")
    )
    assert sum(part_counts) == manifest.costs["encoder"].parameters
    assert (
        min(manifest.costs[f"decoder.{part}"].count_macs(32, 32) for part in ("restorer", "head"))
        > 0
    )


def test_image_of_any_size_decodes_to_label(pair, class_directories):
    encoder, decoder = pair
    image = read_image(class_directories / "sea/sea0.png")
    frame = encoder.encode(np.tile(image, (2, 3, 1)))
    result = decoder.decode(frame)
    assert frame.symbols.size == 196 and result.label == "sea"
    assert result.scores.shape == (3,) and result.scores.sum() == pytest.approx(1)
    zero_frame = dataclasses.replace(frame, symbols=0 * frame.symbols)
    with pytest.raises(FrameLostError):
        decoder.decode(zero_frame)


def test_commands_write_json_and_annotated_image(cli, bundle, class_directories, tmp_path):
    image, backend = class_directories / "Forest/Forest1.png", ["--backend", "onnxruntime"]
    assert cli("encode", bundle, image, "-o", tmp_path / "x", *backend).code == 0
    outcome = cli("decode", bundle, tmp_path / "x.sigmf-meta", "-o", tmp_path / "x.json", *backend)
    assert outcome.code == 0
    written = json.loads((tmp_path / "x.json").read_text())
    assert written["label"] == max(written["scores"], key=written["scores"].get) == "Forest"
    outcome = cli("transmit", bundle, image, "--snr", 15, "-o", tmp_path / "x.png", *backend)
    assert "Forest" in outcome.out and read_image(tmp_path / "x.png").shape == (256, 256, 3)


def test_geojson_contains_source_footprint(pair, class_directories):
    encoder, decoder = pair
    image = np.tile(read_image(class_directories / "sea/sea0.png"), (2, 4, 1))
    # 10 m pixels, from the central meridian of UTM zone 31 at the equator.
    geo = {"crs": "EPSG:32631", "transform": [10, 0, 500_000, 0, -10, 640]}
    frame = encoder.encode(image, metadata={"geo": geo})
    result = decoder.decode(frame)
    (feature,) = result.to_geojson(frame.header)["features"]
    ring = [(3, 0.00579), (3, 0), (3.0115, 0), (3.0115, 0.00579), (3, 0.00579)]
    np.testing.assert_allclose(feature["geometry"]["coordinates"], [ring], atol=1e-5)
    assert feature["properties"]["label"] == "sea"
    with pytest.raises(InputError, match="no georeferencing"):
        result.to_geojson(encoder.encode(image).header)


def test_eval_reports_accuracy_confusion_and_cascaded_system(
    cli, bundle, edge_bundle, class_directories, tmp_path
):
    data = shutil.copytree(class_directories, tmp_path / "data")
    shutil.move(data / "sea/sea0.png", data / "field")
    options = ["--snr", "-30,20", "--draws", 1, "--backend", "onnxruntime", "--threads", 1]
    outcome = cli(
        "eval", bundle, data, *options, "--via", edge_bundle, "--json", tmp_path / "e.json"
    )
    assert outcome.code == 0, outcome.err
    report = json.loads((tmp_path / "e.json").read_text())
    low_snr, high_snr, _, via = report["rows"]
    assert low_snr["accuracy"] < high_snr["accuracy"] == pytest.approx(100 * 35 / 36)
    assert high_snr["balanced_accuracy"] == pytest.approx(100 * (12 / 13 + 2) / 3)
    assert (
        via["system"] == "starjscc-edge, then cam" and via["symbols"] == high_snr["symbols"] == 196
    )
    assert report["extras"][0]["values"] == [[0.9231, 0, 0.0769], [0, 1, 0], [0, 0, 1]]


def test_gate_scores_labeled_images_by_accuracy(pair, score_samples, class_directories, tmp_path):
    task, points = pair[0].task, make_operating_points(pair[0].manifest)[-1:]
    write_image(tmp_path / "FIELD/mislabeled.png", read_image(class_directories / "sea/sea0.png"))
    files = [*find_images(class_directories)[::12], tmp_path / "FIELD/mislabeled.png"]
    samples = task.load_calibration_samples(files, (32, 32))
    assert task.has_labels(samples) and score_samples(pair, samples, points) == [75]


def test_gate_scores_unlabeled_images_by_fp32_probability(
    pair, score_samples, class_directories, tmp_path
):
    task, points = pair[0].task, make_operating_points(pair[0].manifest)[-1:]
    image = read_image(class_directories / "sea/sea0.png")
    write_image(tmp_path / "unlabeled.png", image)
    samples = task.load_calibration_samples([tmp_path / "unlabeled.png"], (32, 32))
    confidence = pair[1].decode(pair[0].encode(image)).scores.max()
    assert not task.has_labels(samples)
    assert score_samples(pair, samples, points) == pytest.approx([100 * confidence])


def test_gate_without_images_detects_broken_decoder(bundle, monkeypatch):
    monkeypatch.setattr(CROPS_PER_PHOTO, 4)
    encoder, decoder = open_pair(bundle, "onnxruntime", "fp32", threads=1)
    samples = encoder.task.load_calibration_samples(None, (32, 32))
    points = make_operating_points(encoder.manifest)[-1:]
    gate = AccuracyGate(Bundle(bundle), samples, 0.3, points)
    assert gate.compute_drops(encoder, decoder) == pytest.approx([0], abs=1e-3)
    assemble = decoder.task.assemble

    def assemble_inverted(header, tiles):
        return assemble(header, ((tile, {"scores": -out["scores"]}) for tile, out in tiles))

    monkeypatch.setattr(decoder.task, "assemble", assemble_inverted)
    assert gate.compute_drops(encoder, decoder) > 30


def test_lower_cbr_is_renormalized_prefix_of_highest(pair, photo):
    encoder = pair[0]
    low, high = (encoder.encode(photo, cbr=cbr).symbols for cbr in encoder.manifest.cbr_range)
    prefix = high[: len(low)]
    assert encoder.task.has_prefix_code and len(low) < len(high)
    np.testing.assert_allclose(low, prefix / np.sqrt(np.mean(np.abs(prefix) ** 2)), atol=1e-5)


def test_label_survives_link_layer_with_noise(pair, class_directories):
    encoder, decoder = pair
    for seed, path in enumerate(find_images(class_directories)[::6]):
        frame = encoder.encode(read_image(path))
        received, symbol_count = simulate_reception(frame, Channel(), 8, seed, link=True)
        assert decoder.decode_received(received).value.label == path.parent.name
        assert symbol_count > frame.symbols.size
        assert received.get_statistics().estimated_snr_db == pytest.approx(8, abs=4)


def test_internimage_exports_standard_onnx_and_tflite_rejects_grid_sample(monkeypatch, tmp_path):
    monkeypatch.setitem(
        SIZES, "internimage_t", InternImageSize(16, (1, 1, 1, 1), 2, post_norm=True)
    )
    monkeypatch.setattr(CROPS_PER_PHOTO, 1)
    script = runpy.run_path(str(ROOT / "bench/internimage_export.py"))["main"]
    small = [str(tmp_path), "--backbone=internimage_t", "--input-size=24", "--feature-stride=4"]
    script(small)
    graph = onnx.load(tmp_path / "encoder.onnx")
    assert {node.domain for node in graph.graph.node} == {""}
    with pytest.raises(UntranslatableError, match="GridSample"):
        translate_model(graph, {"image": (1, 3, 64, 64), "cbr": (1,)})

import dataclasses
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from edgejscc import EdgeJsccWarning, Frame, FrameLostError, InputError, models
from edgejscc.bundle import Bundle
from edgejscc.enums import Backend, Precision
from edgejscc.evaluation.gate import make_operating_points
from edgejscc.export.validation import run_torch_component, validate_outputs
from edgejscc.imaging.io import find_images, read_image, write_image
from edgejscc.imaging.tiling import Tiling
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.runtime.pair import open_pair
from edgejscc.runtime.selftest import run_self_test
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.result import COLORS
from edgejscc.tasks.detection.synthetic import make_speckled_scene
from edgejscc.tasks.detection.task import DetectionTask
from edgejscc.workflows.export import export

BACKEND_OPTIONS = ["--backend", "onnxruntime", "--threads", 1]


@pytest.fixture(scope="module")
def model(detector_weights):
    return models.load("cam", detector_weights)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgejscc.tasks.detection.task.SAMPLE_PHOTOS", ())
        patch.setattr("edgejscc.tasks.detection.task.SYNTHETIC_SCENE_COUNT", 1)
        return export(model, tmp_path_factory.mktemp("bundle") / "cam").bundle.path


@pytest.fixture(scope="module")
def pair(bundle):
    return open_pair(bundle, "onnxruntime", "fp32", threads=1)


def make_scene(height, width, seed=99):
    pixels, corners = make_speckled_scene(height, width, seed)
    return pixels.repeat(3, axis=2), corners


def test_decoder_uses_standard_operators_and_runs_in_openvino(bundle, model):
    content = Bundle(bundle).read("decoder.onnx")
    nodes = onnx.load_from_string(content).graph.node
    assert {node.domain for node in nodes} == {""}
    assert not {node.op_type for node in nodes} & {"If", "Loop", "NonZero", "NonMaxSuppression"}
    session = open_session(content, ExecutionConfig(Backend.OPENVINO, Precision.FP32), threads=1)
    assert validate_outputs(model, {"decoder": session}) < 1e-3


def test_decoder_runs_in_bf16_only_if_gate_covered_it(bundle, tmp_path):
    if reason := ExecutionConfig(Backend.OPENVINO, Precision.BF16).get_unavailable_reason():
        pytest.skip(reason)
    decoder = open_pair(bundle, "openvino", "bf16", threads=1)[1]
    assert decoder.route.precision == "bf16" and 1e-5 < run_self_test(decoder) < 0.06
    manifest = shutil.copytree(bundle, tmp_path / "older") / "manifest.json"
    manifest.write_text(manifest.read_text().replace("bf16_everywhere", "unrelated"))
    assert open_pair(manifest.parent, "openvino", "bf16", threads=1)[1].route.precision == "fp32"


def test_output_error_ignores_order_and_ties_but_detects_shift(model):
    code = torch.randn(1, 13, 12, 12, generator=torch.Generator().manual_seed(0)).numpy()
    conditioning = {"snr_db": np.float32([0]), "cbr": np.float32([1 / 30])}
    expected = run_torch_component(model, "decoder", {"code": code, **conditioning})
    shuffled = {name: array[:, ::-1].copy() for name, array in expected.items()}
    shuffled["boxes"][0, 0] += 30
    compute_error = DetectionTask.compute_output_error
    assert compute_error(shuffled, expected) == 0
    assert compute_error(expected | {"boxes": expected["boxes"] + np.eye(6)[0]}, expected) > 5e-3
    assert compute_error(expected | {"scores": expected["scores"] + 0.01}, expected) > 5e-3
    assert not compute_error(expected | {"scores": np.nan * expected["scores"]}, expected) < 1


@pytest.mark.parametrize("size", [(133, 197), (70, 2100)])
def test_image_of_any_size_decodes_to_objects(pair, size):
    image, ground_truth = make_scene(*size)
    frame = pair[0].encode(image)
    boxes = pair[1].decode(frame).candidates
    assert frame.header.tile_count == (3 if size[1] > 2048 else 1)
    overlaps = geometry.compute_iou_matrix(
        ground_truth, boxes.corners[: 2 * len(ground_truth)]
    ).max(axis=1)
    assert np.mean(overlaps > 0.3) >= 0.66


def test_detections_expose_boxes_scores_and_labels(pair):
    result = pair[1].decode(pair[0].encode(make_scene(128, 192)[0]))
    boxes, count = result.boxes, len(result.scores)
    assert boxes.shape == (count, 5) and result.labels == ["bar"] * count and count
    assert type(boxes) is np.ndarray
    ious = geometry.compute_paired_iou(geometry.rectangles_to_corners(boxes), result.corners)
    assert ious.min() > 0.999
    assert (np.diff(result.scores) <= 0).all() and result.label_indices.tolist() == [0] * count
    horizontal = dataclasses.replace(result, oriented=False).boxes
    assert horizontal.tolist() == geometry.corners_to_xyxy(result.corners).tolist()


def test_blank_image_has_no_objects_and_zero_frame_is_lost(pair):
    frame = pair[0].encode(np.zeros((8, 8, 3), np.uint8))
    assert pair[1].decode(frame).summary() == "no objects"
    with pytest.raises(FrameLostError):
        pair[1].decode(dataclasses.replace(frame, symbols=0 * frame.symbols))


def test_commands_write_json_and_annotated_image(cli, bundle, tmp_path):
    image, ground_truth = make_scene(128, 192)
    write_image(source := tmp_path / "scene.png", image)
    assert cli("encode", bundle, source, "-o", tmp_path / "x", *BACKEND_OPTIONS).code == 0
    outcome = cli(
        "decode", bundle, tmp_path / "x.sigmf-meta", "-o", tmp_path / "x.json", *BACKEND_OPTIONS
    )
    assert outcome.code == 0, outcome.err
    best = json.loads((tmp_path / "x.json").read_text())["objects"][0]
    corners = np.array([best["corners"]])
    assert best["label"] == "bar" and geometry.compute_iou_matrix(corners, ground_truth).max() > 0.3
    assert (
        geometry.compute_iou_matrix(corners, geometry.rectangles_to_corners(best["rectangle"]))
        > 0.99
    )
    assert best["box"] == geometry.corners_to_xyxy(corners)[0].tolist()
    outcome = cli(
        "transmit", bundle, source, "--snr", 15, "-o", tmp_path / "x.png", *BACKEND_OPTIONS
    )
    drawn = (read_image(tmp_path / "x.png") == list(bytes.fromhex(COLORS[0][1:]))).all(axis=2)
    assert "bar: " in outcome.out and 50 < drawn.sum() < 2000
    options = ["--score-threshold", 1, "-o", tmp_path / "x.json", *BACKEND_OPTIONS]
    assert "no objects" in cli("transmit", bundle, source, *options).out
    assert json.loads((tmp_path / "x.json").read_text()) == {"objects": []}


def test_geojson_georeferences_boxes_and_may_be_empty(pair):
    # 10 m pixels, from the central meridian of UTM zone 31 at the equator.
    geo = {"crs": "EPSG:32631", "transform": [10, 0, 500_000, 0, -10, 0]}
    frame = pair[0].encode(make_scene(128, 192)[0], metadata={"geo": geo})
    result = pair[1].decode(frame)
    features = result.to_geojson(frame.header)["features"]
    centers = [np.mean(feature["geometry"]["coordinates"][0][:4], axis=0) for feature in features]
    degrees = result.sure.corners.mean(axis=1) * (8.9868e-5, -9.0473e-5) + np.array([3, 0])
    assert len(features) and features[0]["properties"]["label"] == "bar"
    np.testing.assert_allclose(centers, degrees, atol=2e-6)
    empty = dataclasses.replace(result, candidates=result.candidates.select([]))
    assert empty.to_geojson(frame.header)["features"] == empty.to_json()["objects"] == []


def test_eval_reports_both_ap_variants_and_rejects_unknown_class(cli, bundle, bars, tmp_path):
    options = ["--snr", "-30,20", "--draws", 1, *BACKEND_OPTIONS]
    outcome = cli("eval", bundle, bars, *options, "--json", tmp_path / "e.json")
    assert outcome.code == 0, outcome.err
    low_snr, high_snr = json.loads((tmp_path / "e.json").read_text())["rows"]
    assert low_snr["ap50"] < 10 and high_snr["ap50"] > 30
    assert high_snr["ap50_11_point"] == pytest.approx(high_snr["ap50"], abs=10)
    write_image(tmp_path / "data/a.png", make_scene(64, 64)[0])
    (tmp_path / "data/a.txt").write_text("gsd:1\n0 0 9 0 9 9 0 9 boat 0\n")
    outcome = cli("eval", bundle, tmp_path / "data", *options)
    assert outcome.code == 2 and "line 2: 'boat'" in " ".join(outcome.err.split())


def test_gate_scores_ap_with_labels_and_agreement_without(pair, score_samples, bars, tmp_path):
    task, size = pair[0].task, (96, 160)
    last_point = make_operating_points(pair[0].manifest)[-1]
    points = [last_point._replace(snr_db=snr_db) for snr_db in (60, -30)]
    labeled = task.load_calibration_samples(find_images(bars / "images")[:8], size)
    high_snr, low_snr = score_samples(pair, labeled, points)
    assert task.has_labels(labeled) and high_snr > 20 > low_snr
    write_image(tmp_path / "unlabeled.png", make_scene(128, 192)[0])
    unlabeled = task.load_calibration_samples([tmp_path / "unlabeled.png"], size)
    high_snr, low_snr = score_samples(pair, unlabeled, points)
    assert not task.has_labels(unlabeled) and high_snr > 98 and low_snr < 40


def test_bench_script_reports_equal_ap_for_export_and_pytorch(
    bundle, detector_weights, bars, capsys
):
    script = runpy.run_path(str(Path(__file__).parents[3] / "bench/detector.py"))["main"]
    options = [bundle, "--checkpoint", detector_weights, "--data", bars, "--limit", 8]
    script([*map(str, options), "--size", "64", "64", "--runs", "1"])
    scores = dict(re.findall(r"(.+): AP50 ([\d.]+)", capsys.readouterr().out))
    exported, eager = float(scores["onnxruntime fp32"]), float(scores["PyTorch"])
    assert exported == pytest.approx(eager, abs=0.3) and eager > 20


def test_lost_tile_appears_in_json_geojson_and_drawing(pair):
    geo = {"crs": "EPSG:32631", "transform": [10, 0, 500_000, 0, -10, 0]}
    image = make_scene(128, 256)[0]
    header = pair[0].encode(image, metadata={"geo": geo}).header
    header = dataclasses.replace(header, tiling=Tiling(128, 128))
    first, second = pair[0].encode_tiles(image, header)
    with pytest.warns(EdgeJsccWarning, match="50.0%"):
        result = pair[1].decode(Frame(header, np.concatenate([first, 0 * second])))
    assert result.to_json()["lost_regions"] == [{"box": [128, 0, 256, 128]}]
    lost = result.to_geojson(header)["features"][-1]
    assert lost["properties"] == {"label": "not received", "lost": True}
    center = np.mean(lost["geometry"]["coordinates"][0][:4], axis=0)
    np.testing.assert_allclose(center, (3 + 192 * 8.9868e-5, 64 * -9.0473e-5), atol=2e-6)
    assert "received part" in result.summary() and (result.draw(image)[100, 250] == 128).all()


def test_masked_pixels_do_not_affect_detector(pair):
    image, valid = make_scene(128, 192)[0], np.ones((128, 192), bool)
    valid[:, 96:] = False
    frame = pair[0].encode(image, mask=valid)
    assert np.array_equal(
        frame.symbols, pair[0].encode(image * valid[..., None], mask=valid).symbols
    )
    assert (pair[1].decode(frame).candidates.corners[..., 0].min(axis=1) < 96).all()
    with pytest.raises(InputError, match="Every pixel is masked"):
        pair[0].encode(image, mask=0 * valid)

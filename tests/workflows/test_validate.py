import dataclasses
import json

import numpy as np
import pytest

from edgejscc.bundle import Bundle
from edgejscc.bundle.pack import pack_component
from edgejscc.evaluation.distortion import compute_image_drop
from edgejscc.evaluation.evaluator import Evaluator
from edgejscc.evaluation.gate import AccuracyGate, make_operating_points
from edgejscc.imaging.io import write_image
from edgejscc.link.channels import awgn
from edgejscc.runtime.pair import open_pair
from edgejscc.tasks.base import Sample
from edgejscc.tasks.reconstruction.metric import ImageQualityMetric


@pytest.fixture
def image(photo, tmp_path):
    write_image(tmp_path / "image.png", photo[:48, :64])
    return photo[:48, :64]


def decode_grid(bundle, image, precision):
    encoder, decoder = open_pair(bundle, "onnxruntime", precision)
    for cbr, snr_db, _ in make_operating_points(encoder.manifest):
        frame = encoder.encode(image, snr_db, cbr)
        symbols = awgn(frame.symbols, snr_db, np.random.default_rng(0))
        yield decoder.decode(dataclasses.replace(frame, symbols=symbols))


def test_gate_drop_compares_the_images_of_two_evaluations(edge_int8, photo):
    bundle = Bundle(edge_int8)
    samples = [Sample.from_pixels(photo[top : top + 32, :48]) for top in (0, 90)]
    points = make_operating_points(bundle.manifest)[::5]
    pairs = {name: open_pair(bundle, "onnxruntime", name) for name in ("fp32", "int8")}
    psnrs_db, results = {}, {"fp32": [], "int8": []}
    for precision, pair in pairs.items():
        evaluator = Evaluator(*pair, points, ImageQualityMetric)
        for index, sample in enumerate(samples):
            evaluator.update(sample, [index], results[precision].append)
        psnrs_db[precision] = np.array([scores["psnr_db"] for (scores,) in evaluator.compute()])
    expected = np.zeros(len(points))
    for index, (reference, candidate) in enumerate(zip(*results.values(), strict=True)):
        source = samples[index // len(points)].source.pixels
        drop = compute_image_drop(source, reference.prediction, candidate.prediction)
        expected[reference.point_index] += drop / len(samples)
    gate = AccuracyGate(bundle, samples, 0.1, points)
    # A chance gain counts as 0, so single points may have no drop.
    assert expected.any() and gate.compute_drops(*pairs["int8"]) == pytest.approx(expected)
    assert gate.compute_scores(*pairs["int8"]) == pytest.approx(psnrs_db["int8"])
    assert not gate.compute_drops(*pairs["fp32"]).any()


def test_validate_reports_the_loss_of_each_backend(cli, edge_int8, image, tmp_path):
    manifest = Bundle(edge_int8).manifest
    options = "--max-drop", 1, "--device", "cpu", "--json", tmp_path / "report.json"
    assert cli("validate", edge_int8, tmp_path / "image.png", *options).code == 0
    report = json.loads((tmp_path / "report.json").read_text())
    rows = {(row["backend"], row["precision"]): row for row in report["rows"]}
    grids = (decode_grid(edge_int8, image, precision) for precision in ("fp32", "int8"))
    drops = np.array([compute_image_drop(image, *pair) for pair in zip(*grids, strict=True)])
    assert rows["onnxruntime", "int8"]["macs"] == "encoder 93 %, decoder 94 %"
    assert rows["onnxruntime", "int8"]["mean_drop"] == pytest.approx(drops.mean(), abs=1e-3)
    assert rows["onnxruntime", "int8"]["worst_drop"] == pytest.approx(drops.max(), abs=1e-3)
    assert rows["openvino", "fp32"]["mean_drop"] == pytest.approx(0, abs=0.01)
    assert report["passed"] and ("openvino", "int8") in rows
    assert Bundle(edge_int8).manifest == manifest


@pytest.mark.usefixtures("image")
def test_validate_exits_with_1_above_the_limit(cli, edge_int8, tmp_path):
    options = "--max-drop", 0, "--backend", "onnxruntime"
    code, out, _ = cli("validate", edge_int8, tmp_path / "image.png", *options)
    assert code == 1 and "FAILED" in out and "openvino" not in out


@pytest.mark.usefixtures("image")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--precision", "int8"), "no onnx int8"),
        (("--backend", "onnxruntime", "--device", "cpu"), "nothing to compare"),
        (("--max-drop", "nan"), "--max-drop"),
        (("--crop", "1x1"), "--crop"),
    ],
)
def test_validate_rejects_invalid_options(cli, edge_bundle, tmp_path, options, cause):
    code, _, err = cli("validate", edge_bundle, tmp_path / "image.png", *options)
    assert code == 2 and cause in err


@pytest.mark.usefixtures("image")
def test_validate_rejects_a_pack(cli, edge_bundle, tmp_path):
    onboard = pack_component(edge_bundle, "onboard", tmp_path / "onboard.pack")
    code, _, err = cli("validate", onboard.path, tmp_path / "image.png")
    assert code == 2 and "not a pack" in err

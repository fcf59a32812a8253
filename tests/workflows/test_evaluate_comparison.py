"""`evaluate` with models at different rates, digital links, and the outputs for a paper."""

import csv
import dataclasses
import urllib.error
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from edgejscc import InputError
from edgejscc.bundle.reader import open_bundle
from edgejscc.evaluation.baselines.schemes import load_thresholds, select_scheme
from edgejscc.evaluation.image_scores import DetailedImageMetric, create_lpips_scorer
from edgejscc.evaluation.outputs import Outputs
from edgejscc.evaluation.rates import select_cbrs
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.runtime.execution import ExecutionOptions
from edgejscc.tasks.base import Sample
from edgejscc.workflows.evaluate import Options, evaluate

ENGINES = [ExecutionOptions.parse("onnxruntime", "fp32", 1)]
OPTIONS = Options([10], ["1/6"], draws=1, engines=ENGINES, baselines=["jpeg"])


@pytest.fixture
def data(photo, tmp_path):
    write_image(tmp_path / "data/a/0.png", photo[:48, :64])
    write_image(tmp_path / "data/b/0.png", photo[100:132, 100:148])
    return tmp_path / "data"


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_model_outside_the_requested_rates_adds_its_own():
    flexible = SimpleNamespace(cbr_range=("1/48", "1/6"), default_cbr="1/6")
    fixed = SimpleNamespace(cbr_range=("1/16", "1/16"), default_cbr="1/16")
    requested, own_cbr, fixed_cbr = Fraction(1, 12), Fraction(1, 5), Fraction(1, 16)
    grid, cbrs = select_cbrs([flexible, fixed, fixed], [None, None, own_cbr], [requested], [])
    assert grid == (requested, fixed_cbr, own_cbr)
    assert cbrs == [[requested, fixed_cbr], [fixed_cbr], [own_cbr]]
    with pytest.raises(InputError, match="outside the trained range"):
        select_cbrs([flexible, fixed], [None, None], [Fraction(1, 2)], [])


def test_per_image_rows_and_saved_images_match_the_table(edge_bundle, data, tmp_path):
    outputs = Outputs(per_image=tmp_path / "images.csv", image_directory=tmp_path / "decoded")
    rows = evaluate([edge_bundle], data, dataclasses.replace(OPTIONS, outputs=outputs)).rows
    image_rows = read_csv(outputs.per_image)
    for row, directory in zip(rows, sorted(outputs.image_directory.iterdir()), strict=True):
        lines = [line for line in image_rows if line["system"] == row["system"]]
        assert [line["image"] for line in lines] == ["a/0.png", "b/0.png"]
        assert {line["engine"] for line in lines} == {row["engine"]}
        squared_errors = []
        for line in lines:
            source = read_image(data / line["image"])
            decoded = read_image(directory / "cbr1-6_snr10" / line["image"])
            assert compute_psnr(source, decoded) == pytest.approx(float(line["psnr_db"]), abs=0.02)
            squared_errors += [np.square(source.astype(float) - decoded).ravel()]
        assert np.mean([float(line["psnr_db"]) for line in lines]) == pytest.approx(row["psnr_db"])
        pooled_db = 10 * np.log10(255**2 / np.concatenate(squared_errors).mean())
        assert row["pooled_psnr_db"] == pytest.approx(pooled_db, abs=0.02)


def test_ms_ssim_db_converts_the_mean():
    metric = DetailedImageMetric()
    for ms_ssim in (0.985, 0.995):
        metric.add_image({"psnr_db": 30.0, "ms_ssim": ms_ssim}, 100)
    assert metric.compute()["ms_ssim_db"] == pytest.approx(20)


def test_comparison_joins_quality_and_costs(edge_bundle, data, tmp_path):
    outputs = Outputs(latex=tmp_path / "rows.tex", comparison=tmp_path / "comparison.csv")
    options = dataclasses.replace(OPTIONS, snrs_db=[1, 10], outputs=outputs)
    evaluation = evaluate([edge_bundle], data, options)
    assert {row["assumed_snr_db"] for row in evaluation.rows} == {None}
    model, _, digital = read_csv(outputs.comparison)
    assert (model["engine"], model["precision"]) == ("onnxruntime on cpu", "fp32")
    assert "onnxruntime on cpu & fp32" in outputs.latex.read_text("utf-8")
    assert float(model["psnr_db_at_10_db"]) == evaluation.rows[1]["psnr_db"]
    parts = [row for row in evaluation.costs[0].rows if row["part"] in ("encoder", "decoder")]
    assert int(model["parameters"]) == sum(row["parameters"] for row in parts)
    costs = open_bundle(edge_bundle).manifest.costs.values()
    mac_count = sum(cost.count_macs(*size) for cost in costs for size in [(48, 64), (32, 48)])
    assert float(model["gflop"]) == pytest.approx(2 * (mac_count / 2) / 1e9)
    graph_bytes = sum(path.stat().st_size for path in edge_bundle.glob("*.onnx"))
    assert float(model["storage_mb"]) == graph_bytes / 1e6
    assert (digital["engine"], digital["parameters"]) == ("libjpeg", "")


def test_ldpc_curves_are_vertical_at_the_thresholds(edge_bundle, data):
    options = dataclasses.replace(OPTIONS, snrs_db=[1, 10], assumed_snrs_db=[7])
    chart = evaluate([edge_bundle], data, options).make_charts()[0]
    adaptive, fixed = (curve for curve in chart.panels["CBR 1/6"] if "LDPC" in curve.label)
    for curve, schemes in (adaptive, load_thresholds().schemes), (fixed, [select_scheme(7)]):
        steps = np.flatnonzero(np.diff(curve.y))
        expected = [scheme.threshold_db for scheme in schemes if 1 < scheme.threshold_db <= 10]
        assert np.take(curve.x, steps) == pytest.approx(expected, abs=1e-3)
        assert np.diff(curve.x)[steps].max() < 1e-3
        assert np.take(curve.x, curve.marker_indices).tolist() == [1, 10]


@pytest.mark.filterwarnings("ignore::UserWarning:torchvision")
def test_lpips_matches_the_package(photo, monkeypatch):
    lpips, torch = pytest.importorskip("lpips"), pytest.importorskip("torch")
    # AlexNet has random weights here, since its trained ones are a download.
    network = lpips.LPIPS(net="alex", pretrained=False, pnet_rand=True, verbose=False)
    monkeypatch.setattr(lpips, "LPIPS", lambda **_: network)
    scorer, image, decoded = create_lpips_scorer(), photo[:31, :40], photo[1:32, :40]
    # The trained linear layers are non-negative, unlike the initial ones.
    assert all(parameter.min() >= 0 for parameter in network.lins.parameters())
    tensors = [torch.tensor(x / 127.5 - 1).float().permute(2, 0, 1)[None] for x in (image, decoded)]
    metric = DetailedImageMetric(scorer)
    metric.update(Sample.from_pixels(image), decoded)
    assert metric.compute()["lpips"] == pytest.approx(network(*tensors).item(), rel=1e-3)
    assert scorer(image[..., :1], decoded[..., :1])["lpips"] > scorer(image, image)["lpips"] == 0
    assert scorer(image[:30], decoded[:30])["lpips"] is None


def test_lpips_reports_unavailable_weights(monkeypatch):
    def fail_download(**_):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(pytest.importorskip("lpips"), "LPIPS", fail_download)
    with pytest.raises(InputError, match="cannot load AlexNet's weights"):
        create_lpips_scorer()

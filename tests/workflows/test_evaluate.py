import dataclasses
import json
import logging
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from edgejscc import Decoder, Encoder, InputError
from edgejscc.errors import EdgeJsccWarning
from edgejscc.evaluation import summary
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.evaluation.evaluator import Evaluator
from edgejscc.evaluation.outputs import Outputs
from edgejscc.evaluation.systems import JsccSystem
from edgejscc.imaging.io import write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.link.channels import awgn, parse_channel
from edgejscc.rate import parse_cbr
from edgejscc.runtime.execution import ExecutionOptions
from edgejscc.runtime.pair import open_pair
from edgejscc.tables import Column
from edgejscc.tasks.base import Metric, OperatingPoint, Sample
from edgejscc.tasks.reconstruction.metric import PsnrMetric
from edgejscc.workflows.evaluate import Options, evaluate

EXECUTION = {"backend": "onnxruntime", "precision": "fp32", "threads": 1}


def make_options(**changes):
    engines = [ExecutionOptions.parse(**EXECUTION)]
    return dataclasses.replace(Options([10], ["1/6"], draws=2, engines=engines), **changes)


@pytest.fixture
def crops(photo):
    return [photo[:64, :96], photo[100:148, 100:148]]


@pytest.fixture
def directory(crops, tmp_path):
    for index, crop in enumerate(crops):
        write_image(tmp_path / "data" / f"{index}.png", crop)
    return tmp_path / "data"


@pytest.mark.parametrize("blind", [False, True])
def test_rows_equal_a_manual_encode_channel_decode_loop(edge_bundle, crops, directory, blind):
    options = make_options(snrs_db=[2], assumed_snrs_db=[15], blind_decoder=blind, seed=5)
    rows = evaluate([edge_bundle], directory, options).rows
    encoder, decoder = Encoder(edge_bundle, **EXECUTION), Decoder(edge_bundle, **EXECUTION)
    config = EvaluationConfig((2,), (parse_cbr("1/6"),), trial_count=2, seed=5)
    for row, (assumed, conditioning_snr_db) in zip(
        rows, [(2, 2), (15, 15 if blind else 2)], strict=True
    ):
        scores = np.empty((len(crops), 2))
        for index, crop in enumerate(crops):
            frame = encoder.encode(crop, assumed, "1/6")
            for trial_index, seed in enumerate(config.make_noise_seeds(index)):
                noisy = awgn(frame.symbols, 2, np.random.default_rng(seed))
                decoded = decoder.decode(
                    dataclasses.replace(frame, symbols=noisy), conditioning_snr_db
                )
                scores[index, trial_index] = compute_psnr(crop, decoded)
        assert row["psnr_db"] == pytest.approx(scores.mean())
        first, second = scores.mean(axis=0)
        assert row["psnr_db_ci95"] == pytest.approx(12.706 * abs(first - second) / 2, rel=1e-3)
        assert row["psnr_db_ci95"] > 0
        assert (row["symbols"], row["ms_ssim"]) == ((64 * 96 + 48 * 48) / 4, None)


def test_quality_rises_with_snr_and_rate(edge_bundle, photo_file):
    options = make_options(snrs_db=[13, 1], cbrs=[], draws=1)
    rows = evaluate([edge_bundle], photo_file, options).rows
    assert [(r["cbr"], r["snr_db"]) for r in rows] == [
        (cbr, snr_db) for cbr in ("1/12", "1/6") for snr_db in (1, 13)
    ]
    for key in ("psnr_db", "ssim", "ms_ssim"):
        grid = np.reshape([row[key] for row in rows], (2, 2))
        assert (np.diff(grid, axis=0) > 0).all() and (np.diff(grid, axis=1) > 0).all()


def test_bundles_get_identical_fading_and_noise(edge_bundle, edge_copy, directory):
    options = make_options(channel=parse_channel("rician,block=256,loss=10%"))
    first, second = evaluate([edge_bundle, edge_copy], directory, options).rows
    assert first["system"] != second["system"]
    assert first["psnr_db_ci95"] > 0
    assert second["psnr_db_minus_first"] == second["psnr_db_minus_first_ci95"] == 0
    (other,) = evaluate([edge_bundle], directory, dataclasses.replace(options, seed=1)).rows
    assert other["psnr_db"] != first["psnr_db"]


def test_pilots_count_in_the_rate_and_the_airtime(edge_bundle, directory):
    channel = parse_channel("rayleigh", 1000)
    (known,), (estimated,) = (
        evaluate([edge_bundle], directory, make_options(channel=channel, link=link)).rows
        for link in (False, True)
    )
    assert known["achieved_cbr"] == pytest.approx(1 / 6)
    assert estimated["achieved_cbr"] > 1.01 / 6
    assert estimated["airtime_s"] == pytest.approx(estimated["symbols"] / 1000)


def test_12_bit_samples_are_scored_against_their_white_level(edge_bundle, crops, tmp_path):
    pytest.importorskip("rasterio")
    tifffile = pytest.importorskip("tifffile")
    write_image(tmp_path / "8.png", crops[0])
    tifffile.imwrite(tmp_path / "12.tif", crops[0].astype(np.uint16) * 16, photometric="rgb")
    (eight_bit,) = evaluate([edge_bundle], tmp_path / "8.png", make_options()).rows
    (twelve_bit,) = evaluate(
        [edge_bundle], tmp_path / "12.tif", make_options(white_level=255 * 16)
    ).rows
    assert twelve_bit["psnr_db"] == pytest.approx(eight_bit["psnr_db"], abs=0.2)
    assert twelve_bit["ssim"] == pytest.approx(eight_bit["ssim"], abs=0.005)


def test_memory_is_independent_of_the_image_count(edge_bundle, photo, tmp_path, monkeypatch):
    write_image(tmp_path / "0.png", photo[:96, :96])
    for index in range(1, 24):
        shutil.copy(tmp_path / "0.png", tmp_path / f"{index}.png")
    allocated_bytes, update = [], JsccSystem.update

    def record_memory(*arguments):
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
        update(*arguments)

    monkeypatch.setattr(JsccSystem, "update", record_memory)
    tracemalloc.start()
    try:
        evaluate([edge_bundle], tmp_path, make_options(draws=1))
    finally:
        tracemalloc.stop()
    assert len(allocated_bytes) == 24
    assert allocated_bytes[-1] - allocated_bytes[3] < 3 * photo[:96, :96].nbytes


def test_evaluate_logs_progress_and_warns_of_lost_frames(edge_bundle, directory, caplog):
    options = make_options(channel=parse_channel("loss=99.99%"), draws=1)
    with (
        caplog.at_level(logging.INFO, "edgejscc"),
        pytest.warns(EdgeJsccWarning, match="2 of 2 frames were lost") as warnings,
    ):
        evaluation = evaluate([edge_bundle], directory, options)
    assert [str(warning.message) for warning in warnings] == evaluation.table.notes
    assert evaluation.rows[0]["psnr_db"] < 15
    assert "Image 2 of 2: 1.png" in caplog.messages


def test_evaluate_rejects_an_empty_bundle_list(directory):
    with pytest.raises(InputError, match="`bundles` is empty"):
        evaluate([], directory)


@pytest.mark.parametrize(
    ("input_names", "encode_count"), [(["image", "snr_db"], 6), (["image"], 2)]
)
def test_evaluator_encodes_once_per_distinct_input(
    edge_bundle, crops, monkeypatch, input_names, encode_count
):
    encoder, decoder = open_pair(edge_bundle, **EXECUTION)
    monkeypatch.setattr(type(encoder.manifest), "get_input_names", lambda *_: input_names)
    encoder.encode_tiles = mock.Mock(wraps=encoder.encode_tiles)
    cbrs = parse_cbr("1/12"), parse_cbr("1/6")
    points = [OperatingPoint(cbr, snr_db) for snr_db in (1, 4, 7) for cbr in cbrs]
    evaluator = Evaluator(encoder, decoder, points, PsnrMetric, trial_count=2)
    evaluator.update(Sample.from_pixels(crops[1]), [0, 1])
    assert encoder.encode_tiles.call_count == encode_count
    assert np.shape(evaluator.compute()) == (6, 2)


class BrightnessError(Metric):
    def update(self, sample, prediction):
        self.error = abs(prediction - sample.ground_truth)

    def compute(self):
        return {"error": self.error}


def test_cascaded_system_scores_the_task_on_decoded_images(edge_bundle, crops, monkeypatch):
    pair = open_pair(edge_bundle, **EXECUTION)
    task = SimpleNamespace(create_metric=BrightnessError)
    monkeypatch.setattr("edgejscc.evaluation.systems.create_task", lambda _: task)
    monkeypatch.setattr(
        "edgejscc.evaluation.systems.predict_noiseless", lambda _, pixels, *rest: pixels.mean()
    )
    config = EvaluationConfig((20,), (parse_cbr("1/192"),), trial_count=2)
    system = JsccSystem("via", pair, config, [parse_cbr("1/6")], task_pair=pair)
    system.update(Sample.from_pixels(crops[0], crops[0].mean()), 0)
    columns = [Column("error", "Error", ".2f")]
    (row,) = summary.summarize_measurements(system.measurements, columns, config.channel)
    assert 0 < row["error"] < 3
    assert (row["cbr"], row["symbols"]) == ("1/6", crops[0].size / 6)


def test_report_has_curves_costs_and_images(edge_bundle, directory, tmp_path):
    pytest.importorskip("matplotlib")
    (directory / "1.png").rename(directory / os.fsdecode(b"caf\xe9.png"))
    outputs = Outputs(html=tmp_path / "report.html", plot=tmp_path / "a.PNG", plot_metric="ssim")
    options = make_options(
        snrs_db=[1, 10], assumed_snrs_db=[10], baselines=["jpeg"], outputs=outputs
    )
    evaluation = evaluate([edge_bundle], directory, options)
    html = outputs.html.read_text("utf-8")
    # Two images by three rows of an original and each system; capacity has no fixed scheme.
    assert html.count("<figure>") == 2 * (4 + 4 + 3)
    assert 'class="images"' in html and ".images {" in html
    assert html.count('class="chart"') == 3
    assert "GMAC" in html and "onnxruntime fp32 on cpu" in html
    assert [curve.style for curve in evaluation.make_charts()[0].panels["CBR 1/6"]].count("--") == 2
    assert outputs.plot.read_bytes().startswith(b"\x89PNG")


def test_quality_script_writes_its_result_and_figure(edge_bundle, directory, tmp_path):
    pytest.importorskip("matplotlib")
    script = Path(__file__).parents[2] / "bench" / "quality.py"
    arguments = [edge_bundle, "--kodak", directory, "--photos", directory, "--precision", "fp32"]
    arguments += ["--figure", tmp_path / "curves.svg", "-o", tmp_path / "quality.json"]
    subprocess.run([sys.executable, script, *arguments], check=True)
    kodak, photos = json.loads((tmp_path / "quality.json").read_text())["rows"]
    (row,) = evaluate([edge_bundle], directory, make_options(draws=1)).rows
    assert kodak["psnr_db"] == pytest.approx(row["psnr_db"], abs=0.011)
    assert photos["low_snr_psnr_db"] < photos["psnr_db"] > photos["low_cbr_psnr_db"]
    assert "HEVC at capacity" in (tmp_path / "curves.svg").read_text("utf-8")

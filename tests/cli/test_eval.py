import csv
import json
import sys

import pytest

from edgejscc.imaging.io import write_image

FAST_OPTIONS = ("--backend", "onnxruntime", "--threads", "1", "--draws", "2")


@pytest.fixture
def data(photo, tmp_path, monkeypatch):
    for name in ("a/one.png", "a/two.PNG", "b/three.jpg", "b/four.png"):
        write_image(tmp_path / "data" / name, photo[:32, :48])
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


@pytest.fixture
def no_extras(monkeypatch):
    for module in ("matplotlib", "pillow_heif"):
        monkeypatch.setitem(sys.modules, module, None)


def test_table_json_and_csv_agree_without_extras(cli, edge_bundle, data, no_extras):
    grid = ("--snr", "-30,10", "--cbr", "1/12,0.125", "--limit", "2", "--baseline", "JPEG")
    files = ("--json", "out/r.json", "--csv", "r.csv", "--latex", "r.tex")
    outcome = cli("eval", edge_bundle, data, *FAST_OPTIONS, *grid, *files)
    assert outcome.code == 0, outcome.err
    report = json.loads((data.parent / "out/r.json").read_text())
    lines = list(csv.DictReader((data.parent / "r.csv").read_text().splitlines()))
    assert (report["format_version"], report["settings"]["images"]) == (1, 2)
    assert report["systems"][0]["encoder"] == "onnxruntime fp32 on cpu"
    assert len(report["rows"]) == 4 * 3
    latex = (data.parent / "r.tex").read_text("utf-8")
    for row, line in zip(report["rows"], lines, strict=True):
        assert (float(line["snr_db"]), float(line["psnr_db"])) == (row["snr_db"], row["psnr_db"])
        assert f"{row['psnr_db']:.2f}" in outcome.out and f"{row['psnr_db']:.2f}" in latex
    assert "SNR input was clamped" in outcome.out


def test_backends_get_separate_rows(cli, edge_bundle, data):
    pytest.importorskip("openvino")
    backends = ("--backend", "onnxruntime,openvino", "--precision", "fp32", "--threads", "1")
    point = ("--snr", "4", "--cbr", "1/6", "--json", "r.json")
    assert cli("eval", edge_bundle, data, *backends, *point).code == 0
    first, second = json.loads((data.parent / "r.json").read_text())["rows"]
    assert second["system"] == "starjscc-edge openvino"
    assert abs(second["psnr_db_minus_first"]) < 0.01 < first["psnr_db_ci95"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--snr ten", "not a list of numbers"),
        ("--snr 1e9", "from -300 to 300"),
        ("--cbr 1/6,", "not a CBR"),
        ("--cbr 1/2", "outside the trained range"),
        ("--draws 99999", "decodes of each image"),
        ("--blind-decoder", "--assumed-snr"),
        ("--precision fp32,int4", "Invalid --precision 'int4'"),
        ("--baseline bpg", "Invalid --baseline 'bpg'"),
        ("--baseline hevc", ".[baselines]"),
        ("--baseline jpeg --channel rayleigh", "plain AWGN"),
        ("--via-cbr 1/6", "--via"),
        ("--html r.html", ".[plots]"),
        ("--plot r.png", ".[plots]"),
        ("--plot-metric lpips", "Invalid --plot-metric 'lpips'"),
        ("--csv data/a/../b/four.png --limit 1", "is an input"),
        ("--plot-axis psnr", "Invalid --plot-axis 'psnr'"),
        ("--comparison r.txt", ".csv or .tex"),
        ("--per-image data/b/four.png", "is an input"),
        ("--save-images data/a", "not an empty directory"),
        ("--save-images data/new", "inside the data set"),
        ("--csv r.json", "another output"),
        ("--csv data", "directory"),
        ("--csv data/a/one.png/r.csv", "Cannot write"),
    ],
)
def test_invalid_options_are_rejected_and_nothing_is_written(
    cli, edge_bundle, data, no_extras, arguments, message
):
    before = {path: path.read_bytes() for path in data.parent.rglob("*.*")}
    outcome = cli("eval", edge_bundle, data, *FAST_OPTIONS, "--json", "r.json", *arguments.split())
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert message in outcome.err
    assert before == {path: path.read_bytes() for path in data.parent.rglob("*.*")}


def test_corrupt_image_is_reported_before_any_encode(cli, edge_bundle, data, monkeypatch):
    monkeypatch.delattr("edgejscc.evaluation.evaluator.Evaluator.update")
    (data / "z.png").write_bytes((data / "a/one.png").read_bytes()[:200])
    outcome = cli("eval", edge_bundle, data, *FAST_OPTIONS)
    assert outcome.code == 2 and "z.png" in outcome.err


def test_via_requires_a_task_model(cli, edge_bundle, data):
    outcome = cli("eval", edge_bundle, data, *FAST_OPTIONS, "--via", edge_bundle)
    assert outcome.code == 2 and "needs a task model" in outcome.err

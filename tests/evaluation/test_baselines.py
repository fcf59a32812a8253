import io
import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgejscc.evaluation.baselines.codecs import CODECS, compress_jpeg
from edgejscc.evaluation.baselines.rate_distortion import RateDistortionCurve
from edgejscc.evaluation.baselines.schemes import compute_capacity, load_thresholds, select_scheme
from edgejscc.evaluation.baselines.system import DigitalSystem
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.imaging.io import write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.tasks.base import Sample

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture(params=list(CODECS))
def codec(request):
    if request.param == "hevc":
        pytest.importorskip("pillow_heif")
    return CODECS[request.param]


def test_capacity_is_per_complex_symbol():
    assert compute_capacity(0) == 1
    assert compute_capacity(10 * np.log10(15)) == pytest.approx(4)


def test_scheme_thresholds_are_slightly_above_the_shannon_limit():
    schemes = sorted(load_thresholds().schemes, key=lambda scheme: scheme.efficiency)
    assert schemes == sorted(schemes, key=lambda scheme: scheme.threshold_db)
    for scheme in schemes:
        assert compute_capacity(scheme.threshold_db - 3.5) < scheme.efficiency
        assert scheme.efficiency < compute_capacity(scheme.threshold_db - 0.7)


@given(st.floats(-10, 40))
def test_select_scheme_returns_the_most_efficient_decodable_one(snr_db):
    decodable = [scheme for scheme in load_thresholds().schemes if scheme.threshold_db <= snr_db]
    assert select_scheme(snr_db) == (decodable[-1] if decodable else load_thresholds().schemes[0])


@pytest.mark.parametrize("shape", [(1, 1, 3), (33, 47, 3), (40, 24, 1)])
def test_codecs_preserve_the_shape(codec, photo, shape):
    image = photo[: shape[0], : shape[1], : shape[2]]
    compressed = codec.compress(image, codec.levels[-1])
    assert compressed.pixels.shape == shape
    assert compute_psnr(image, compressed.pixels) > 35


def test_containers_are_not_counted(codec):
    assert (
        0 < codec.compress(np.full((16, 16, 3), 128, np.uint8), codec.levels[0]).bit_count < 8 * 30
    )


def test_jpeg_counts_its_scan_and_tables(photo):
    file = io.BytesIO()
    Image.fromarray(photo).save(file, "JPEG", quality=90, optimize=True)
    # Start, JFIF, two quantization tables, the frame header and the scan header.
    assert compress_jpeg(photo, 90).bit_count == 8 * (file.tell() - 2 - 18 - 2 * 69 - 19 - 14)


def test_curve_compresses_each_point_once_and_interpolates(codec, photo):
    image, requested_levels = photo[:96, :128], []

    def record_and_compress(image, level):
        requested_levels.append(level)
        return codec.compress(image, level)

    curve = RateDistortionCurve(codec._replace(compress=record_and_compress), image)
    for level_index in (22, 14, 22):
        compressed = codec.compress(image, codec.levels[level_index])
        expected = compute_psnr(image, compressed.pixels)
        assert curve.interpolate_scores(compressed.bit_count)["psnr_db"] == pytest.approx(
            expected, abs=0.2
        )
    assert requested_levels == list(codec.levels[:25:4])


@pytest.mark.parametrize("is_masked", [False, True])
def test_reconstruction_has_the_interpolated_psnr(codec, photo, is_masked):
    image, valid = photo[:48, :56], np.ones((48, 56, 3), bool)
    valid[:20] = not is_masked
    curve = RateDistortionCurve(codec, image, valid)
    for bit_budget in (0, 1500, 2900, 6100, 1e9):
        psnr_db = compute_psnr(image, curve.reconstruct_image(bit_budget), valid=valid)
        assert psnr_db == pytest.approx(curve.interpolate_scores(bit_budget)["psnr_db"], abs=0.01)


def test_curve_is_bounded_by_the_mean_color_and_the_best_level(photo):
    curve, color = RateDistortionCurve(CODECS["jpeg"], photo), np.rint(photo.mean(axis=(0, 1)))
    assert (curve.reconstruct_image(8) == color).all()
    assert curve.interpolate_scores(8)["psnr_db"] == compute_psnr(
        photo, np.broadcast_to(color, photo.shape)
    )
    assert curve.interpolate_scores(1e9)["psnr_db"] == compute_psnr(
        photo, compress_jpeg(photo, 100).pixels
    )


def test_fixed_scheme_fails_below_its_threshold_and_saturates_above(photo):
    scheme, cbr = select_scheme(7), Fraction(1, 6)
    below_db, threshold_db = scheme.threshold_db - 0.1, scheme.threshold_db
    baseline = DigitalSystem("jpeg", EvaluationConfig((below_db, threshold_db, 13), (cbr,), (7,)))
    baseline.update(Sample.from_pixels(photo), 0)
    psnrs_db = {
        (m.system_name, *m.point[1:]): m.metrics[0].compute()["psnr_db"]
        for m in baseline.measurements
    }
    ldpc, bound = "JPEG + LDPC", "JPEG at capacity"
    bits = photo.size // 6 * scheme.bits_per_symbol * scheme.code_rate
    assert psnrs_db[ldpc, threshold_db, 7] == pytest.approx(
        RateDistortionCurve(CODECS["jpeg"], photo).interpolate_scores(float(bits))["psnr_db"]
    )
    assert psnrs_db[ldpc, below_db, 7] < 15 < psnrs_db[ldpc, below_db, None]
    assert psnrs_db[ldpc, threshold_db, 7] == psnrs_db[ldpc, 13, 7] < psnrs_db[ldpc, 13, None]
    assert all(
        psnrs_db[ldpc, snr, None] < psnrs_db[bound, snr, None]
        for snr in (below_db, threshold_db, 13)
    )


def test_baseline_script_writes_the_stored_format(photo, tmp_path):
    pytest.importorskip("pillow_heif")
    write_image(tmp_path / "photo.png", photo[:64, :64])
    script = [sys.executable, BENCH / "baselines.py", tmp_path, "-o", tmp_path / "curves.json"]
    stored = json.loads((BENCH / "results" / "kodak_digital.json").read_text())
    subprocess.run(
        [*script, f"--max-snr={stored['snr_db'][-1]:g}"], check=True, capture_output=True
    )
    regenerated = json.loads((tmp_path / "curves.json").read_text())
    assert (regenerated["snr_db"], regenerated["fixed_scheme"]) == (
        stored["snr_db"],
        stored["fixed_scheme"],
    )
    assert regenerated["psnr_db"]["1/6"].keys() == stored["psnr_db"]["1/6"].keys()


def test_sionna_reproduces_the_stored_threshold(tmp_path):
    pytest.importorskip("sionna")
    script = [sys.executable, BENCH / "ldpc_thresholds.py", "-o", tmp_path / "one.json"]
    subprocess.run([*script, "--only", "4", "1/2", "--blocks", "10"], check=True)
    (measured,) = json.loads((tmp_path / "one.json").read_text())["schemes"]
    stored = next(scheme for scheme in load_thresholds().schemes if str(scheme) == "16-QAM 1/2")
    assert measured["threshold_db"] == pytest.approx(stored.threshold_db, abs=0.35)

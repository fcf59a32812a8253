"""Link version 2 and the modem through the commands, and the checks on version 1 frames."""

import json
import runpy
import select
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio

from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr

EXECUTION_OPTIONS = ("--backend", "onnxruntime", "--precision", "fp32", "--threads", "1")
RATES = ("--symbol-rate", 100e3, "--sample-rate", 400e3)
RELEASE = Path(__file__).parents[1] / "released/0.4.0"
VERSION_1 = ("--link-version", 1)


@pytest.fixture
def image(tmp_path, monkeypatch, photo):
    """Change to a directory that contains the returned pixels as in.png."""
    monkeypatch.chdir(tmp_path)
    write_image("in.png", photo[:96, :128])
    return photo[:96, :128]


@pytest.fixture
def run(cli, edge_bundle, image):
    """Return a function that runs a command, and returns its JSON report or its error message."""

    def run_and_check(command_name, *arguments, code=0, bundles=(edge_bundle,)):
        model = () if command_name == "channel" else (*bundles, *EXECUTION_OPTIONS)
        outcome = cli(command_name, *model, *arguments, "--json", "report.json")
        assert outcome.code == code, outcome.err
        return outcome.err if code else json.loads(Path("report.json").read_text())

    return run_and_check


def read_samples(path):
    return np.fromfile(path, np.complex64)


def write_noise(path, count):
    np.random.default_rng(0).normal(0, 0.5**0.5, 2 * count).astype(np.float32).tofile(path)


def measure_psnr(image, report):
    return compute_psnr(image, read_image(report["output"]))


def test_impaired_8_bit_capture_decodes_without_profile(run, image):
    expected_psnr = run("transmit", "in.png", "--seed", 0)["psnr_db"]
    sent = run("encode", "in.png", *RATES, "-o", "sent.cf32")
    waveform, rng = read_samples("sent.cf32"), np.random.default_rng(0)
    assert np.abs(waveform).max() <= 1 and sent["pass"] is None
    assert 10 * np.log10(np.mean(np.abs(waveform) ** 2)) == pytest.approx(-12, abs=0.2)
    radio = runpy.run_path(str(Path(__file__).parents[2] / "bench/simulated_radio.py"))
    capture = radio["draw_impaired_radio"](10, rng, receive_rate=240e3).record(waveform, rng)
    np.rint(capture.view(np.float32) * 127.5 + 127.5).astype(np.uint8).tofile("capture.cu8")
    (report,) = run("decode", "capture.cu8", *RATES[:3], 240e3, "-o", "out/")
    assert measure_psnr(image, report) > expected_psnr - 0.4
    assert report["link"]["is_spectrum_inverted"] and report["air_symbols"] == sent["air_symbols"]
    assert "--sample-rate" in run("decode", "capture.cu8", "-o", "none/", code=2)
    assert "--symbol-rate" in run("decode", "capture.cu8", *RATES[2:], "-o", "none/", code=2)


def test_channel_impairs_a_waveform_as_specified(run):
    run("encode", "in.png", *RATES, "--format", "ci16", "-o", "sent")
    spec = "delay=900.3,clock=300,offset=0.1,doppler=600,dc=-10,swap,amp=9"
    run(
        "channel",
        "sent",
        "--snr",
        3,
        "--channel",
        spec,
        "--format",
        "cu8",
        "--seed",
        0,
        "-o",
        "got",
    )
    report = run("decode", "got", "-o", "out.png")
    link = report["link"]
    assert link["estimated_snr_db"] == pytest.approx(3, abs=0.7) and link["is_spectrum_inverted"]
    assert abs(link["offset"]) == pytest.approx(0.1, abs=2e-3)
    assert abs(link["doppler_rate"]) == pytest.approx(600 / 100e3**2, rel=0.3)
    assert link["clock_offset_ppm"] == pytest.approx(300, abs=30)
    assert report["skipped_symbols"] == pytest.approx(900 + 12, abs=2)
    run("encode", "in.png", "-o", "symbols")
    assert "waveform" in run("channel", "symbols", "--channel", "clock=5", "-o", "none", code=2)


def test_peak_limit_lowers_the_papr(run, image):
    plain = run("encode", "in.png", *RATES, "-o", "plain")
    limited = run("encode", "in.png", *RATES, "--peak-limit", 5, "-o", "limited")
    assert plain["papr_db"] > 9 and limited["papr_db"] < 6 and limited["back_off_db"] == 5.5
    assert measure_psnr(image, run("decode", "limited", "-o", "out.png")) > 25


def test_stream_selects_bundles_and_counts_lost_and_skipped_frames(run, edge_bundle):
    for index in range(3):
        write_image(f"images/{index}.png", read_image("in.png")[index:][:64])
    run("encode", "images", "-o", "first.cf32")
    run("encode", RELEASE / "card.png", "-o", "other.cf32", bundles=[RELEASE / "bundle"])
    first, _, third = np.split(read_samples("first.cf32"), 3)
    np.concatenate([first[1:], third, read_samples("other.cf32")]).tofile("capture.cf32")
    reports = run("decode", "capture.cf32", "-o", "a", bundles=[edge_bundle, RELEASE / "bundle"])
    assert [report["frame_number"] for report in reports] == [1, 3, 1]
    assert reports[0]["pair_id"] != reports[2]["pair_id"]
    last = run("decode", "capture.cf32", "-o", "b")[-1]
    assert (last["frame_number"], last["lost_frames"], last["skipped_frames"]) == (3, 1, 1)
    assert "bundle that encoded it" in run("decode", "other.cf32", "-o", "c", code=2)


def test_header_carries_georeferencing_and_mask(run, image):
    pixels, transform = np.maximum(image, 1), rasterio.Affine(10, 0, 6e5, 0, -10, 5e6)
    pixels[20:50, 30:70] = 0
    profile = {"dtype": "uint8", "crs": "EPSG:32632", "transform": transform, "nodata": 0}
    with rasterio.open("scene.tif", "w", "GTiff", 128, 96, 3, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    plain, sent = (run("encode", name, "-o", "sent.cf32") for name in ("in.png", "scene.tif"))
    assert sent["achieved_cbr"] == read_samples("sent.cf32").size / image.size
    assert sent["sync_symbols"] > plain["sync_symbols"]
    run("decode", "sent.cf32", "-o", "out.tif")
    with rasterio.open("out.tif") as file:
        assert (file.crs, file.transform) == (profile["crs"], transform)
        assert np.array_equal(file.read(1) == 0, pixels[..., 0] == 0)


def test_paused_pipe_delivers_each_complete_frame(run, command, edge_bundle):
    run("encode", "in.png", "-o", "sent.cf32")
    arguments = [*command, "decode", edge_bundle, "-", "-o", "out", *EXECUTION_OPTIONS]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for number in 1, 2:
            process.stdin.write(Path("sent.cf32").read_bytes())
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 60)[0]
            assert f"frame-00000{number}".encode() in process.stdout.readline()
        process.stdin.close()
    assert process.returncode == 0 and len(list(Path("out").iterdir())) == 2


@pytest.mark.parametrize("options", [(), ("--no-header",), VERSION_1])
def test_noise_fast_fading_and_other_rates_give_no_output(run, options):
    run("encode", "in.png", *options, "-o", "sent")
    for cbr in "1/12", "1/4":
        run("encode", "in.png", *options, "--cbr", cbr, "-o", "other")
        shutil.copy("other.sigmf-data", "other.iq")
        run("decode", "other.iq", "--profile", "sent", "-o", "none", code=2)
    run("channel", "sent", "--channel", "rayleigh,block=1", "--seed", 0, "-o", "faded")
    assert "too fast" in run("decode", "faded", "-o", "none.png", code=2)
    write_noise("sent.sigmf-data", read_samples("sent.sigmf-data").size)
    shutil.copy("sent.sigmf-data", "noise.iq")
    run("decode", "sent", "-o", "none.png", code=2)
    run("decode", "noise.iq", "--profile", "sent", "-o", "none", code=2)
    assert not list(Path().glob("none*"))


@pytest.mark.parametrize("options", [(), VERSION_1])
def test_dc_offset_and_swapped_iq_are_corrected(run, image, options):
    run("encode", "in.png", *options, "-o", "sent")
    run("channel", "sent", "--seed", 0, "-o", "got")
    expected_psnr = measure_psnr(image, run("decode", "got", "-o", "control.png"))
    run("channel", "sent", "--channel", "dc=-10,swap", "--seed", 0, "-o", "got")
    for report in (
        run("decode", "got", "-o", "out.png"),
        *run("decode", "got", "--profile", "sent", "-o", "out"),
    ):
        assert measure_psnr(image, report) == pytest.approx(expected_psnr, abs=0.1)


def test_short_frame_omits_header_and_decodes_at_minus_20_db(run):
    write_image("in.png", read_image("in.png")[:16, :16])
    sent = run("encode", "in.png", "--min-snr", -20, "-o", "sent")
    assert sent["frame_number"] is None and sent["sync_symbols"] == 11_264
    run("channel", "sent", "--snr", -20, "--channel", "phase=70", "--seed", 0, "-o", "got")
    link = run("decode", "got", "-o", "out.png")["link"]
    assert link["estimated_snr_db"] == pytest.approx(-20, abs=2)
    assert "at least -20" in run("encode", "in.png", "--min-snr", -21, "-o", "none", code=2)


def test_short_version_1_frame_needs_a_stated_low_snr(run):
    write_image("in.png", read_image("in.png")[:32, :48])
    run("encode", "in.png", *VERSION_1, "--snr", 0, "-o", "sent")
    run("channel", "sent", "--snr", 0, "--seed", 0, "-o", "got")
    assert "too few to prove" in "".join(run("decode", "got", "-o", "out.png")["notes"])
    shutil.copy("got.sigmf-data", "sent.sigmf-data")
    assert "--snr" in run("decode", "sent", "-o", "out.png", code=2)
    run("decode", "sent", "--snr", 0, "-o", "out.png")

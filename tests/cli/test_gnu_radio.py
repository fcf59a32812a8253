"""Interoperability with GNU Radio's filters, channel model and timing recovery."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgejscc import Decoder, Encoder
from edgejscc.imaging.io import read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.link.channels import awgn

ROOT = Path(__file__).parents[2]
EXECUTION_OPTIONS = ("--backend", "onnxruntime", "--precision", "fp32", "--threads", "1")
# One noise realization moves the PSNR of this small image by up to 0.3 dB.
FRAME_COUNT = 4
RATE_OPTIONS = {"symbols": (), "waveform": ("--symbol-rate", "250e3", "--sample-rate", "1e6")}


@pytest.fixture(scope="module")
def gnu_radio_python():
    if (path := ROOT / "build/gnuradio/python3").exists():
        return path
    if not shutil.which("gnuradio-config-info"):
        pytest.skip("needs Debian's gnuradio package, or `bash .ci/setup/gnuradio.sh`")
    return "/usr/bin/python3"


@pytest.fixture(scope="module")
def ideal_psnr(edge_bundle, photo):
    """The mean PSNR over an AWGN channel at 10 dB, without a link layer."""
    options = {"backend": "onnxruntime", "precision": "fp32", "threads": 1}
    frame, decoder = Encoder(edge_bundle, **options).encode(photo), Decoder(edge_bundle, **options)
    rng = np.random.default_rng(0)
    frames = [replace(frame, symbols=awgn(frame.symbols, 10, rng)) for _ in range(FRAME_COUNT)]
    return np.mean([compute_psnr(photo, decoder.decode(frame, 10)) for frame in frames])


@pytest.mark.parametrize(
    ("input_signal", "output_signal", "clock_ppm", "carrier_offset"),
    [
        ("symbols", "symbols", 0, 2e-4),
        ("symbols", "waveform", 50, 0.05),
        ("waveform", "symbols", -50, 2e-4),
        ("waveform", "waveform", -50, -0.1),
    ],
)
def test_flowgraph_round_trip_matches_ideal_channel(
    gnu_radio_python,
    cli,
    edge_bundle,
    photo,
    photo_file,
    ideal_psnr,
    monkeypatch,
    input_signal,
    output_signal,
    clock_ppm,
    carrier_offset,
):
    def run_command(name, *arguments):
        outcome = cli(name, edge_bundle, *EXECUTION_OPTIONS, *arguments, "--json", "report.json")
        assert outcome.code == 0, outcome.err
        return json.loads(Path("report.json").read_text())

    monkeypatch.chdir(photo_file.parent)
    run_command("encode", photo_file, *RATE_OPTIONS[input_signal], "-o", "sent")
    command = [gnu_radio_python, ROOT / "runtime/flowgraph.py", f"--clock={clock_ppm}"]
    command += [f"--input={input_signal}", f"--output={output_signal}"]
    command += [f"--offset={carrier_offset}"]
    # The leading zeros put a waveform half a symbol off the receiver's initial timing.
    samples = bytes(8 * 2) + FRAME_COUNT * Path("sent.sigmf-data").read_bytes()
    with Path("received.cf32").open("wb") as received:
        subprocess.run(command, input=samples, stdout=received, check=True, timeout=60)
    reports = run_command("decode", "received.cf32", *RATE_OPTIONS[output_signal], "-o", "out/")
    assert len(reports) == FRAME_COUNT
    for report in reports:
        assert report["link"]["estimated_snr_db"] == pytest.approx(10, abs=0.8)
        assert report["link"]["offset"] == pytest.approx(carrier_offset, rel=0.02)
    psnrs = [compute_psnr(photo, read_image(report["output"])) for report in reports]
    assert np.mean(psnrs) > ideal_psnr - 0.3

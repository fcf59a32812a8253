"""Every JSON key that 0.4.0 stored or printed still exists. New keys may be added.

doc_examples.toml lists the records that the documented examples write. These are the others.
"""

import json
import shutil
import signal
import socket
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from edgejscc.imaging.io import read_image

EDGE, CLASSIFIER = "bundles/starjscc-edge", "released/classifier"
DETECTOR = "released/detector"
BACKEND = "--backend onnxruntime --threads 1"
EVAL = f"--snr 10 --draws 1 {BACKEND}"
# Each case's commands write files whose names are their names in 0.4.0/keys.json.
CASES = {
    "link": [
        f"encode {EDGE} photo.png -o sent --symbol-rate 1e6 --json encode.json {BACKEND}",
        "channel sent.sigmf-meta --snr 10 --channel rician=10 --seed 1 -o got --json channel.json",
        f"decode {EDGE} got.sigmf-meta -o out.png --json decode.json {BACKEND}",
        "inspect got.sigmf-meta --json inspect-recording.json",
        f"encode {EDGE} kodak -o batch/ --json encode-batch.json {BACKEND}",
        f"decode {EDGE} batch -o images/ --json decode-batch.json {BACKEND}",
    ],
    "transmit": [
        f"transmit {EDGE} photo.png --seed 0 --json transmit.json {BACKEND}",
        f"transmit {EDGE} photo.png --seed 0 --channel rician=10 --symbol-rate 1e6 "
        f"--json transmit-link.json {BACKEND}",
    ],
    "tasks": [
        f"transmit {CLASSIFIER} rgb.tif --seed 0 --white-level 2550 -o classes.geojson "
        f"--json transmit-classes.json {BACKEND}",
        f"transmit {DETECTOR} rgb.tif --seed 0 --white-level 2550 -o boxes.geojson "
        f"--json transmit-boxes.json {BACKEND}",
        f"encode {DETECTOR} photo.png -o sent {BACKEND}",
        f"decode {DETECTOR} sent.sigmf-meta -o boxes.json --json decode-boxes.json {BACKEND}",
    ],
    "inspect": [f"inspect {EDGE} --json inspect.json"],
    "doctor": ["doctor released/bundle --json doctor.json"],
    "eval": [
        f"eval {EDGE} kodak --cbr 1/6 --assumed-snr 5 --channel rician=10 "
        f"--json eval-link.json --csv eval.csv {EVAL}",
        f"eval {EDGE} kodak --cbr 1/6 --baseline jpeg --json eval-baseline.json {EVAL}",
    ],
    "bench": [
        f"bench {EDGE} --device rpi --json bench-estimate.json --csv bench.csv",
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_reports_keep_keys(cli, workspace, assert_released_keys, case):
    for line in CASES[case]:
        outcome = cli(*line.split())
        assert outcome.code == 0, f"{line}\n{outcome.err}"
        for word in line.split():
            if word.endswith((".json", ".geojson", ".csv")):
                assert_released_keys(word, workspace / word)


def test_int8_manifest_and_pack_keep_keys(cli, workspace, assert_released_keys):
    assert_released_keys("manifest-int8", workspace / EDGE / "manifest.json")
    assert cli("pack", EDGE, "--side", "onboard", "--precision", "int8", "-o", "a.pack").code == 0
    with zipfile.ZipFile("a.pack") as pack:
        assert_released_keys("manifest-pack", json.loads(pack.read("manifest.json")))


@contextmanager
def start_service(command, line):
    """Yield a process that is killed on exit from the context, or after a timeout of 120 s."""
    arguments = [*command, *line.split(), *BACKEND.split()]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        timer = threading.Timer(120, process.kill)
        timer.start()
        try:
            yield process
        finally:
            timer.cancel()
            process.kill()


def read_event(process, name):
    for event in map(json.loads, process.stdout):
        if event["event"] == name:
            return event
    pytest.fail(f"The process exited without the event {name!r}.")


def test_live_link(cli, command, workspace, assert_released_keys):
    """The example of live-link.md, on the loopback interface."""
    for side in "onboard", "ground":
        assert cli("pack", EDGE, "--side", side, "-o", f"{side}.pack").code == 0
    shutil.copy("released/ground.pack", "last-month.pack")
    Path("camera/corrupt.png").write_text("not an image")
    receive = "receive ground.pack last-month.pack -o received --listen 127.0.0.1:0"
    with start_service(command, f"{receive} --status-seconds 0.2") as receiver:
        listening = read_event(receiver, "listening")
        assert_released_keys("receive-listening", listening)
        send = (
            f"send onboard.pack camera/ --watch --move-to sent/ --to 127.0.0.1:{listening['port']}"
        )
        with start_service(command, f"{send} --symbol-rate 1e6 --poll-seconds 0.05") as sender:
            for name in "started", "sent", "skipped":
                assert_released_keys(f"send-{name}", read_event(sender, name))
            sender.send_signal(signal.SIGTERM)
            assert_released_keys("send-stopped", read_event(sender, "stopped"))
        frame = read_event(receiver, "frame")
        assert_released_keys("receive-frame", frame)
        assert_released_keys("receive-status", read_event(receiver, "status"))
        receiver.send_signal(signal.SIGTERM)
        assert_released_keys("receive-stopped", read_event(receiver, "stopped"))
    assert read_image(frame["output"]).shape == read_image("sent/0.png").shape


def test_released_datagrams_decode(cli, command, workspace):
    """datagrams.npz holds what `send` of 0.4.0 emitted for the image in sent.sigmf-data."""
    decode = f"decode released/ground.pack released/sent.sigmf-meta -o expected.png {BACKEND}"
    assert cli(*decode.split()).code == 0
    receive = "receive released/ground.pack -o received --listen 127.0.0.1:0 --count 1"
    with (
        start_service(command, receive) as receiver,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
        np.load("released/datagrams.npz") as datagrams,
    ):
        port = read_event(receiver, "listening")["port"]
        for datagram in datagrams.values():
            sender.sendto(datagram.tobytes(), ("127.0.0.1", port))
        frame = read_event(receiver, "frame")
    assert frame["name"] == "card.png"
    decoded = read_image(frame["output"]).astype(int)
    np.testing.assert_allclose(decoded, read_image("expected.png"), rtol=0, atol=1)

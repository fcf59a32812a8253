"""PSNR does not fall as the channel's SNR rises above the one that the encoder assumed."""

import dataclasses
import json
import math
import queue
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgejscc import Decoder, Encoder
from edgejscc.bundle import Bundle
from edgejscc.bundle.pack import pack_component
from edgejscc.bundle.writer import InMemoryBundle, write_bundle
from edgejscc.evaluation import snr_margins
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.link.channels import awgn
from edgejscc.link.datagrams import packetize_frame
from edgejscc.link.frame import Frame
from edgejscc.link.iq import Quantizer, SampleFormat
from edgejscc.link.layer import build_link_frame
from edgejscc.link.recording import StreamDescriptor
from edgejscc.runtime.conditioning import SHIPPED_MARGINS, limit_decoder_snr
from edgejscc.workflows.receive import ReceiveSettings, UdpReceiver

RELEASES = sorted((Path(__file__).parents[1] / "released").glob("0.[123].0"))
EXECUTION_OPTIONS = ("--backend", "onnxruntime", "--precision", "fp32", "--threads", 1)


def compute_psnr_curve(encoder, decoder, image, assumed_snr_db):
    frame = encoder.encode(image, assumed_snr_db)
    curve = []
    for snr_db in sorted({assumed_snr_db + step for step in (-3, 0, 1, 2, 3, 5, 10)} | {25, 60}):
        symbols = awgn(frame.symbols, snr_db, np.random.default_rng(0))
        decoded = decoder.decode(dataclasses.replace(frame, symbols=symbols), snr_db)
        curve.append(compute_psnr(image, decoded))
    return curve


def compute_max_drop(curve):
    return np.max(np.maximum.accumulate(curve) - curve)


def replace_manifest(bundle, **changes):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(bundle))
    staged_bundle.manifest = dataclasses.replace(staged_bundle.manifest, **changes)
    return staged_bundle


@pytest.fixture
def manifest():
    return Bundle(RELEASES[0] / "bundle").manifest


@pytest.mark.parametrize("assumed_snr_db", [-5, 2.5, 10, 17, 23])
def test_psnr_rises_with_the_channel_snr(encoder, decoder, photo, assumed_snr_db):
    curve = compute_psnr_curve(encoder, decoder, photo[:96, 64:192], assumed_snr_db)
    assert compute_max_drop(curve) <= 0.1


@pytest.mark.parametrize("changes", [{}, {"pair_id": "0" * 16, "weights": "checkpoint"}])
def test_bundle_without_recorded_margins_is_limited(edge_bundle, photo, changes):
    staged_bundle = replace_manifest(edge_bundle, snr_margins_db=(), **changes)
    pair = (component(staged_bundle, "onnxruntime", "fp32", 1) for component in (Encoder, Decoder))
    assert compute_max_drop(compute_psnr_curve(*pair, photo[:96, 64:192], 10)) <= 0.1


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_released_pack_is_limited(release):
    encoder = Encoder(release / "bundle", "onnxruntime", threads=1)
    decoder = Decoder(release / "ground.pack", "onnxruntime", threads=1)
    curve = compute_psnr_curve(encoder, decoder, read_image(release / "card.png")[..., :1], 10)
    assert compute_max_drop(curve) <= 0.1


def test_recording_improves_with_the_channel(cli, edge_bundle, photo, tmp_path):
    image, sent = photo[:96, 64:192], tmp_path / "sent.sigmf-meta"
    write_image(tmp_path / "in.png", image)
    source = edge_bundle, tmp_path / "in.png"
    assert cli("encode", *source, "--snr", 0, "-o", tmp_path / "sent", *EXECUTION_OPTIONS).code == 0
    recordings = []
    for snr_db in (4, 10, 20):
        output = tmp_path / f"received{snr_db}"
        assert cli("channel", sent, "--snr", snr_db, "--seed", 0, "-o", output).code == 0
        recordings.append(output.with_suffix(".sigmf-meta"))
    curve = []
    for recording in [*recordings, sent]:
        output = recording.with_suffix(".png")
        assert cli("decode", edge_bundle, recording, "-o", output, *EXECUTION_OPTIONS).code == 0
        curve.append(compute_psnr(image, read_image(output)))
    assert compute_max_drop(curve) <= 0.1


def test_noiseless_udp_link_matches_best_noisy_channel(encoder, decoder, photo, tmp_path):
    image, sample_format = photo[:96, 64:192], SampleFormat.from_name("ci16")
    frame = encoder.encode(image, 10)
    samples = [Quantizer(sample_format)(tile) for tile in build_link_frame([frame.symbols])]
    events, stop = queue.SimpleQueue(), threading.Event()

    def wait_for_event(key):
        while key not in (fields := events.get(timeout=60)):
            pass
        return fields[key]

    receiver = UdpReceiver([decoder], ReceiveSettings(tmp_path), lambda _, f: events.put(f), stop)
    thread = threading.Thread(target=receiver.run, args=["127.0.0.1:0"])
    thread.start()
    try:
        address = "127.0.0.1", wait_for_event("port")
        profile = StreamDescriptor(frame.header, sample_format)
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for datagram in packetize_frame(bytes(8), 1, "a.png", profile, samples):
                sender.sendto(datagram.pack(), address)
        decoded = read_image(wait_for_event("output"))
    finally:
        stop.set()
        thread.join()
    assert (
        compute_psnr(image, decoded) >= max(compute_psnr_curve(encoder, decoder, image, 10)) - 0.1
    )


def test_transmit_takes_an_assumed_snr(cli, edge_bundle, photo_file, tmp_path):
    def run_transmit(*options):
        path = tmp_path / "report.json"
        arguments = edge_bundle, photo_file, "--seed", 0, "--json", path
        assert cli("transmit", *arguments, *options, *EXECUTION_OPTIONS).code == 0
        return json.loads(path.read_text())

    low, high = run_transmit("--snr", 0), run_transmit("--snr", 20)
    mismatched = run_transmit("--snr", 20, "--assumed-snr", 0)
    assert (mismatched["snr_db"], mismatched["assumed_snr_db"]) == (20, 0)
    assert high["assumed_snr_db"] == 20
    assert low["psnr_db"] + 2 < mismatched["psnr_db"] < high["psnr_db"]


@pytest.mark.parametrize(
    ("assumed_snr_db", "channel_snr_db", "expected_db"),
    [(0, 20, 6), (5, 20, 9), (15, 20, 17), (5, 7, 7), (5, -3, -3), (5, math.inf, 9)],
)
def test_recorded_margins_are_interpolated(manifest, assumed_snr_db, channel_snr_db, expected_db):
    manifest = dataclasses.replace(manifest, snr_margins_db=((0, 6), (10, 2)))
    assert limit_decoder_snr(manifest, assumed_snr_db, channel_snr_db) == expected_db


@pytest.mark.parametrize("changes", [{"model": "custom"}, {"weights": "imported"}])
def test_unmeasured_architecture_has_zero_margin(manifest, changes):
    assert limit_decoder_snr(dataclasses.replace(manifest, **changes), 10, 20) == 10


def test_encoder_without_an_snr_input_sets_no_limit(manifest):
    interface = manifest.interface | {"encoder": {"inputs": {"image": {}, "cbr": {}}}}
    assert limit_decoder_snr(dataclasses.replace(manifest, interface=interface), 10, 20) == 20


def test_starjscc_keeps_its_larger_margin(manifest):
    for pair_id in SHIPPED_MARGINS["starjscc"]:
        starjscc = dataclasses.replace(manifest, model="starjscc", pair_id=pair_id)
        assert limit_decoder_snr(starjscc, 0, 25) > limit_decoder_snr(manifest, 0, 25)


@pytest.mark.parametrize(("tolerated_mismatch_db", "expected_db"), [(0, 0), (4, 4), (99, 15)])
def test_measurement_finds_the_margin_of_a_known_decoder(tolerated_mismatch_db, expected_db):
    image = make_test_pattern(8, 8, 3)

    def decode(frame, snr_db):
        return image + np.uint8(1 + max(0, snr_db - 10 - tolerated_mismatch_db))

    encoder = SimpleNamespace(encode=lambda *_: Frame(None, np.ones(8, np.complex64)))
    ranges = SimpleNamespace(snr_db_range=(10, 25), cbr_range=("1/6", "1/6"))
    decoder = SimpleNamespace(decode=decode, manifest=ranges)
    assert snr_margins._measure_pair(encoder, decoder, [image])[0] == (10, expected_db)


def test_new_weights_are_measured_and_packs_carry_the_result(tmp_path):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(RELEASES[0] / "bundle"))
    staged_bundle.path = tmp_path / "bundle"
    snr_margins.record_snr_margins(staged_bundle)
    margins = staged_bundle.manifest.snr_margins_db
    assert [snr_db for snr_db, _ in margins] == [-5, 0, 5, 10, 15, 20]
    packed = pack_component(write_bundle(staged_bundle), "ground", tmp_path / "ground.pack")
    assert packed.manifest.snr_margins_db == margins
    assert packed.manifest.pair_id == Bundle(RELEASES[0] / "bundle").manifest.pair_id
    pair = (
        Encoder(staged_bundle, "onnxruntime", threads=1),
        Decoder(packed, "onnxruntime", threads=1),
    )
    assert compute_max_drop(compute_psnr_curve(*pair, make_test_pattern(64, 64, 1), 10)) <= 0.1

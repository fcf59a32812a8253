import dataclasses
import errno
import json
import os
import queue
import random
import signal
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgejscc import Decoder, InputError
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.datagrams import Datagram, FrameDescriptor, packetize_frame
from edgejscc.link.iq import Quantizer, SampleFormat
from edgejscc.link.layer import build_link_frame
from edgejscc.link.recording import StreamDescriptor
from edgejscc.link.udp import Pacer, resolve_address
from edgejscc.workflows import receive
from edgejscc.workflows.encode_job import EncodeSettings
from edgejscc.workflows.send import UdpSender

CI16 = SampleFormat.from_name("ci16")
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def image(photo):
    return photo[:96, :128]


@pytest.fixture(scope="module")
def datagrams(encoder, image):
    frame = encoder.encode(image)
    samples = [Quantizer(CI16)(tile) for tile in build_link_frame([frame.symbols])]

    def make_datagrams(number=1, name="a.png", **changes):
        profile = StreamDescriptor(dataclasses.replace(frame.header, **changes), CI16)
        return list(packetize_frame(bytes(8), number, name, profile, samples))

    return make_datagrams


class EventQueue(queue.SimpleQueue):
    def __call__(self, event, fields):
        self.put({"event": event} | fields)

    def wait_for(self, name):
        while (event := self.get(timeout=TIMEOUT_SECONDS))["event"] != name:
            pass
        return event


@contextmanager
def run_in_thread(function, stop):
    thread = threading.Thread(target=function)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def run_receiver(output, *decoders, **settings):
    """A receiver in a thread, with `send(datagrams)` and its `events`."""
    events, stop = EventQueue(), threading.Event()
    receiver = receive.UdpReceiver(
        decoders, receive.ReceiveSettings(output, **settings), events, stop
    )
    with socket.socket(type=socket.SOCK_DGRAM) as client:

        def send(items):
            for item in items:
                client.sendto(
                    item if isinstance(item, bytes) else item.pack(), ("127.0.0.1", receiver.port)
                )

        receiver.send, receiver.events = send, events
        with run_in_thread(lambda: receiver.run("127.0.0.1:0"), stop):
            receiver.port = events.wait_for("listening")["port"]
            yield receiver


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def get_nonzero_counters(receiver):
    return {
        name: count for name, count in receiver.counters.items() if count and name != "datagrams"
    }


@given(st.data())
def test_corrupt_descriptor_fails_the_checksum_and_parses_safely(datagrams, data):
    sent = datagrams()[5]
    assert Datagram.unpack(sent.pack()) == sent
    changed = bytearray(sent.pack())
    changed[data.draw(st.integers(0, len(sent.descriptor) - 1))] ^= data.draw(st.integers(1, 255))
    assert Datagram.unpack(bytes(changed)) is None
    try:
        name = FrameDescriptor.unpack(bytes(changed[: len(sent.descriptor)])).frame_id
    except ValueError:
        return
    assert set(name) <= set("0123456789abcdef-")


def test_loss_duplicates_and_reordering_give_one_image(tmp_path, decoder, datagrams, image):
    impaired = [d for d in datagrams(name="../../escape.png") if d.chunk_index not in (3, 24)] * 2
    random.Random(0).shuffle(impaired)
    with run_receiver(tmp_path / "a" / "b", decoder) as receiver:
        receiver.send(impaired)
    event = receiver.events.wait_for("frame")
    assert (event["name"], event["packets"], event["received"]) == ("../../escape.png", 25, 23)
    assert list(tmp_path.rglob("*.png")) == [tmp_path / "a/b/0000000000000000-000001.png"]
    assert compute_psnr(image, read_image(event["output"])) > 27
    assert get_nonzero_counters(receiver) == {"written": 1, "duplicate": 23}


def test_invalid_datagrams_are_counted_and_lose_no_frame(tmp_path, decoder, datagrams):
    valid = datagrams()
    sample = valid[1]
    large_tiles = {"tiling": Tiling(1024, 1024, 8)}
    oversized_descriptor = (
        sample.descriptor[:25] + struct.pack(">I", 2**31) + sample.descriptor[29:]
    )
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send([b"", os.urandom(700), sample.pack()[:-1], bytes(60_000)])
        receiver.send(
            [
                sample._replace(chunk_index=10**9),
                sample._replace(body=b"x"),
                sample._replace(kind=7),
            ]
        )
        receiver.send(
            [sample._replace(descriptor=oversized_descriptor), datagrams(2, pair_id="f" * 16)[1]]
        )
        receiver.send([datagrams(3, shape=(60_000, 60_000, 3), **large_tiles)[1]])
        receiver.send([datagrams(4, shape=(10_000, 10_000, 3), **large_tiles)[1]])
        receiver.send([*valid, sample])
    expected = {"garbage": 3, "oversized": 1, "bad_header": 4, "other_pair": 1, "too_large": 1}
    assert get_nonzero_counters(receiver) == expected | {"too_little": 1, "written": 1, "late": 1}
    assert list_names(tmp_path / ".spool") == ["0000000000000000-000004.open", "lock"]


def test_receiver_selects_the_decoder_by_pair_id(tmp_path, decoder, edge_copy, datagrams):
    manifest = edge_copy / "manifest.json"
    renamed = json.loads(manifest.read_text()) | {"pair_id": "f" * 16, "model": "last-month"}
    manifest.write_text(json.dumps(renamed))
    with run_receiver(tmp_path, decoder, Decoder(edge_copy, "onnxruntime", "fp32", 1)) as receiver:
        receiver.send(datagrams(1, pair_id="f" * 16) + datagrams(2))
        assert [receiver.events.wait_for("frame")["model"] for _ in "ab"] == [
            "last-month",
            "starjscc-edge",
        ]


def test_open_frames_are_bounded_and_time_out(tmp_path, decoder, datagrams, monkeypatch):
    monkeypatch.setattr("edgejscc.link.reassembly.MAX_OPEN_FRAMES", 2)
    with run_receiver(tmp_path / "a", decoder, timeout_seconds=600) as receiver:
        receiver.send(d for number in (1, 2, 3) for d in datagrams(number)[:20])
        assert receiver.events.wait_for("frame")["frame"].endswith("1")
    with run_receiver(tmp_path / "b", decoder, timeout_seconds=0.2) as receiver:
        receiver.send(datagrams()[:20])
        assert receiver.events.wait_for("frame")["link"]["lost_share"] > 0.2


def test_receiver_preserves_outputs_and_locks_its_directory(tmp_path, decoder, datagrams):
    (tmp_path / "0000000000000000-000001.png").write_text("finished earlier")
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send(datagrams())
        second = receive.UdpReceiver(
            [decoder], receive.ReceiveSettings(tmp_path), print, threading.Event()
        )
        with pytest.raises(InputError, match="Another receiver"):
            second.run("127.0.0.1:0")
    assert (tmp_path / "0000000000000000-000001.png").read_text() == "finished earlier"
    assert get_nonzero_counters(receiver) == {"late": len(datagrams())}


def test_full_disk_is_counted_and_the_frame_is_written_later(
    tmp_path, decoder, datagrams, monkeypatch
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, run_receiver(tmp_path, decoder) as receiver:
        patch.setattr(os, "fsync", raise_disk_full)
        receiver.send(datagrams(1))
        assert "No space" in receiver.events.wait_for("dropped")["reason"]
        patch.setattr(os, "pwrite", raise_disk_full)
        receiver.send(datagrams(2))
    assert get_nonzero_counters(receiver) == {"failed": 1, "spool_errors": len(datagrams())}
    with run_receiver(tmp_path, decoder) as receiver:
        assert receiver.events.wait_for("frame")["received"] == 25
    assert list_names(tmp_path / ".spool") == ["lock"]


def test_killed_receiver_resumes_its_frame_and_stops_cleanly(
    tmp_path, command, edge_bundle, datagrams
):
    arguments = ["receive", edge_bundle, "-o", tmp_path, "--listen", ":0", "--timeout", "600"]
    arguments += ["--status-seconds", "0.05", "--backend", "onnxruntime", "--threads", "1"]
    for part, signal_number in (
        (datagrams()[:12], signal.SIGKILL),
        (datagrams()[12:-1], signal.SIGTERM),
    ):
        with (
            subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE) as process,
            socket.socket(type=socket.SOCK_DGRAM) as client,
        ):
            events = map(json.loads, process.stdout)
            listening = next(events)
            for datagram in part:
                client.sendto(datagram.pack(), ("127.0.0.1", listening["port"]))
            next(event for event in events if event["datagrams"] == len(part))
            process.send_signal(signal_number)
            rest = [event for event in events if event["event"] != "status"]
    assert (process.returncode, listening["host"]) == (0, "127.0.0.1")
    assert [event["event"] for event in rest] == ["frame", "stopped"]
    assert rest[0]["received"] == 24


def test_send_skips_and_reports_an_invalid_file(
    tmp_path, cli, edge_bundle, decoder, photo, photo_file
):
    (tmp_path / "bad.png").write_text("no image")
    with run_receiver(tmp_path / "out", decoder) as receiver:
        to = ("--to", f"127.0.0.1:{receiver.port}", "--format", "ci8", "--backend", "onnxruntime")
        outcome = cli("send", edge_bundle, tmp_path / "bad.png", photo_file, *to, "--threads", 1)
    events = list(map(json.loads, outcome.out.splitlines()))
    assert outcome.code == 2 and [e["event"] for e in events] == ["started", "skipped", "sent"]
    assert compute_psnr(photo, read_image(tmp_path / "out" / f"{events[2]['frame']}.png")) > 27


def test_watch_sends_each_file_once(tmp_path, encoder, decoder, image):
    outbox, sent_directory, events, stop = (
        tmp_path / "outbox",
        tmp_path / "sent_directory",
        EventQueue(),
        threading.Event(),
    )
    outbox.mkdir()
    (outbox / "truncated.png").write_bytes(b"\x89PNG")
    with run_receiver(tmp_path / "out", decoder) as receiver:
        sender = UdpSender(
            encoder, f":{receiver.port}", EncodeSettings(CI16), events, stop, sent_directory
        )
        with pytest.raises(InputError, match="sent again"):
            sender.watch([tmp_path], 0.01)
        with run_in_thread(lambda: sender.watch([outbox], 0.01), stop):
            events.wait_for("skipped")
            for _ in range(2):
                write_image(outbox / "truncated.png", image)
                events.wait_for("sent")
    assert list_names(sent_directory) == ["truncated-2.png", "truncated.png"]
    assert (sender.counters["skipped"], receiver.counters["written"]) == (1, 2)


def test_pacer_keeps_the_symbol_rate_without_a_burst_after_idling(monkeypatch):
    pacer, clock = Pacer(1000), [100.0]
    monkeypatch.setattr(
        "edgejscc.link.udp.time", type("Clock", (), {"monotonic": lambda: clock[0]})
    )
    for _ in range(2):
        assert [pacer.reserve_symbols(250) for _ in range(3)] == pytest.approx(
            [0, 0.25, 0.5], abs=0.011
        )
        clock[0] += 60


@pytest.mark.parametrize("text", ["", "127.0.0.1", "127.0.0.1:70000", "127.0.0.1:-1", ":²"])
def test_resolve_address_rejects_invalid_text(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        resolve_address(text)

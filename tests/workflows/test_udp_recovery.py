"""Pauses, signals, restarts and changing files on a loopback link. Nothing that arrived is lost."""

import errno
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from edgejscc import InputError
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.link import reassembly
from edgejscc.link.datagrams import METADATA, SAMPLES, packetize_frame
from edgejscc.link.iq import SampleFormat
from edgejscc.link.spool import SpooledFrame
from edgejscc.link.udp import LinkDownError, Pacer
from edgejscc.workflows import moves, publish, send
from edgejscc.workflows.encode_job import EncodeSettings, open_encode_job
from edgejscc.workflows.receive import ReceiveSettings, UdpReceiver

SETTINGS = EncodeSettings(SampleFormat.from_name("ci16"), link=1)
TIMEOUT_SECONDS = 60
FRAME_ID = "0000000000000000-000001"
PACKET_COUNT = 25


class EventQueue(queue.SimpleQueue):
    def __call__(self, event, fields):
        self.put({"event": event} | fields)

    def wait_for(self, name, /, **expected):
        expected = {"event": name} | expected
        while not expected.items() <= (event := self.get(timeout=TIMEOUT_SECONDS)).items():
            pass
        return event


@contextmanager
def run_in_thread(function, stop):
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function)
        try:
            yield future
        finally:
            stop.set()
        future.result()


def send_datagrams(datagrams, port):
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        for datagram in datagrams:
            link.sendto(datagram.pack(), ("127.0.0.1", port))


@contextmanager
def run_receiver(output_directory, decoder, port=0, **settings):
    events, stop = EventQueue(), threading.Event()
    settings = ReceiveSettings(output_directory, **({"timeout_seconds": 0.1} | settings))
    receiver = UdpReceiver([decoder], settings, events, stop)
    with run_in_thread(lambda: receiver.run(f"127.0.0.1:{port}"), stop) as future:
        port = events.wait_for("listening")["port"]
        yield SimpleNamespace(
            port=port,
            future=future,
            counters=receiver.counters,
            wait_for=events.wait_for,
            send=lambda datagrams: send_datagrams(datagrams, port),
        )


@contextmanager
def reserve_closed_port():
    """Yield a port that this test owns and that rejects datagrams from any other socket."""
    with socket.socket(type=socket.SOCK_DGRAM) as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        placeholder.connect(placeholder.getsockname())
        yield placeholder.getsockname()[1]


def make_datagrams(encoder, path, number=1):
    with open_encode_job(encoder, path, SETTINGS) as job:
        return list(packetize_frame(bytes(8), number, path.name, job.profile, job.samples))


def list_names(directory):
    return sorted(path.name for path in directory.iterdir() if path.name != ".spool")


def write_geotiff(path, image, **options):
    rasterio = pytest.importorskip("rasterio")
    height, width, bands = image.shape
    transform = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
    with rasterio.open(
        path, "w", "GTiff", width, height, bands, "EPSG:32633", transform, image.dtype, **options
    ) as dataset:
        dataset.write(image.transpose(2, 0, 1))
    return path


@pytest.fixture(scope="module")
def image(photo):
    return photo[:96, :128]


@pytest.fixture(scope="module")
def other_image(photo):
    return photo[96:, 128:]


@pytest.fixture(scope="module")
def image_path(image, tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "a.png"
    write_image(path, image)
    return path


@pytest.fixture(scope="module")
def datagrams(encoder, image_path):
    return make_datagrams(encoder, image_path)


@pytest.fixture(scope="module")
def expected_bytes(decoder, datagrams, image, tmp_path_factory):
    """The output file of an uninterrupted transmission."""
    directory = tmp_path_factory.mktemp("control")
    with run_receiver(directory, decoder, timeout_seconds=600) as receiver:
        receiver.send(datagrams)
    assert compute_psnr(image, read_image(directory / f"{FRAME_ID}.png")) > 30
    return (directory / f"{FRAME_ID}.png").read_bytes()


def assert_complete(directory, expected_bytes):
    assert list_names(directory) == [f"{FRAME_ID}.png"]
    assert (directory / f"{FRAME_ID}.png").read_bytes() == expected_bytes
    assert list_names(directory / ".spool") == ["lock"]


def test_datagrams_after_each_pause_complete_the_frame(
    tmp_path, decoder, datagrams, expected_bytes
):
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send(datagrams[:1])
        receiver.wait_for("dropped", why="too_little")
        receiver.send(datagrams[1:12])
        receiver.wait_for("frame", received=10, complete=False)
        assert (tmp_path / f"{FRAME_ID}.png").read_bytes() != expected_bytes
        receiver.send(datagrams[12:-2] + datagrams[-1:])
        receiver.wait_for("frame", received=PACKET_COUNT - 1, complete=False)
        receiver.send(datagrams[-2:-1])
        receiver.wait_for("frame", received=PACKET_COUNT, complete=True)
    assert_complete(tmp_path, expected_bytes)
    assert (receiver.counters["written"], receiver.counters["late"]) == (1, 0)


def test_datagrams_during_a_decode_complete_the_frame(
    tmp_path, decoder, datagrams, expected_bytes, monkeypatch
):
    decode_frame, remaining = publish.decode_frame, [datagrams[12:]]

    def decode_then_receive(*arguments):
        report = decode_frame(*arguments)
        if remaining:
            receiver.send(remaining.pop())
            receiver.wait_for("status", datagrams=len(datagrams))
            has_received.set()
        return report

    has_received = threading.Event()
    monkeypatch.setattr(publish, "decode_frame", decode_then_receive)
    with run_receiver(tmp_path, decoder, status_seconds=0.05) as receiver:
        receiver.send(datagrams[:12])
        assert has_received.wait(TIMEOUT_SECONDS)
    assert_complete(tmp_path, expected_bytes)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_restarted_receiver_completes_a_frame_that_it_has_written(
    tmp_path, command, edge_bundle, decoder, datagrams, expected_bytes, signal_number
):
    arguments = ["receive", edge_bundle, "-o", tmp_path, "--listen", ":0", "--timeout", "0.1"]
    arguments += ["--backend", "onnxruntime", "--precision", "fp32", "--threads", "1"]
    with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE) as process:
        events = map(json.loads, process.stdout)
        send_datagrams(datagrams[:12], next(events)["port"])
        next(event for event in events if event.get("received") == 10)
        process.send_signal(signal_number)
        process.communicate()
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send(datagrams[12:])
    assert_complete(tmp_path, expected_bytes)
    assert (receiver.counters["written"], receiver.counters["late"]) == (0, 0)


def test_restart_and_duplicates_decode_nothing_again(tmp_path, decoder, datagrams):
    for expected_count in (1, 0):
        with run_receiver(tmp_path, decoder, timeout_seconds=600) as receiver:
            receiver.send(datagrams[:12])
        assert receiver.counters["written"] + receiver.counters["updated"] == expected_count


def test_crash_before_the_final_record_leaves_one_output(
    tmp_path, decoder, datagrams, expected_bytes, monkeypatch
):
    write_record = SpooledFrame.write_record

    def fail_on_final_record(frame, record):
        if record.chunk_count == frame.chunk_count:
            raise OSError(errno.EIO, "Input/output error")
        write_record(frame, record)

    with monkeypatch.context() as patch, run_receiver(tmp_path, decoder) as receiver:
        patch.setattr(SpooledFrame, "write_record", fail_on_final_record)
        receiver.send(datagrams[:12])
    assert receiver.counters["failed"] and list_names(tmp_path) == [f"{FRAME_ID}.png"]
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send(datagrams[12:])
    assert_complete(tmp_path, expected_bytes)


@pytest.mark.parametrize("suffix", [".open", ".ready"])
def test_spool_file_of_0_4_0_is_completed(tmp_path, decoder, datagrams, expected_bytes, suffix):
    metadata = datagrams[0]
    packets = [datagram.body for datagram in datagrams if datagram.kind == SAMPLES]
    flags = bytes([1] * 10 + [0] * (PACKET_COUNT - 10) + [1])
    samples = b"".join(packets[:10]).ljust(sum(map(len, packets)), b"\0")
    (tmp_path / ".spool").mkdir()
    content = metadata.descriptor + flags + metadata.body + samples
    (tmp_path / ".spool" / (FRAME_ID + suffix)).write_bytes(content)
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send(datagrams[12:])
    assert_complete(tmp_path, expected_bytes)


def test_edited_partial_result_is_not_replaced(tmp_path, decoder, datagrams, expected_bytes):
    with run_receiver(tmp_path, decoder) as receiver:
        receiver.send(datagrams[:12])
        receiver.wait_for("frame", received=10)
        (tmp_path / f"{FRAME_ID}.png").write_text("annotated")
        receiver.send(datagrams[12:20])
        receiver.wait_for("frame", received=17)
        receiver.send(datagrams[20:])
    assert list_names(tmp_path) == [f"{FRAME_ID}-2.png", f"{FRAME_ID}.png"]
    assert (tmp_path / f"{FRAME_ID}.png").read_text() == "annotated"
    assert (tmp_path / f"{FRAME_ID}-2.png").read_bytes() == expected_bytes


def test_late_metadata_restores_the_georeferencing(tmp_path, encoder, decoder, image):
    datagrams = make_datagrams(encoder, write_geotiff(tmp_path / "a.tif", image))
    with run_receiver(tmp_path / "out", decoder) as receiver:
        receiver.send(datagram for datagram in datagrams if datagram.kind != METADATA)
        receiver.wait_for("frame", received=PACKET_COUNT, name=None, complete=False)
        receiver.send(datagram for datagram in datagrams if datagram.kind == METADATA)
    assert list_names(tmp_path / "out") == [f"{FRAME_ID}.tif"]
    with pytest.importorskip("rasterio").open(tmp_path / "out" / f"{FRAME_ID}.tif") as dataset:
        assert dataset.crs.to_epsg() == 32633


def test_count_waits_for_the_rest_of_a_paused_frame(
    tmp_path, decoder, datagrams, expected_bytes, monkeypatch
):
    with run_receiver(tmp_path / "truncated", decoder, count=1) as receiver:
        receiver.send(datagrams[:12])
        receiver.future.result(TIMEOUT_SECONDS)
    assert list_names(tmp_path / "truncated") == [f"{FRAME_ID}.png"]
    monkeypatch.setattr("edgejscc.workflows.receive.LINGER_TIMEOUTS", 10_000)
    with run_receiver(tmp_path / "paused", decoder, count=1) as receiver:
        receiver.send(datagrams[:12])
        receiver.wait_for("frame", complete=False)
        receiver.send(datagrams[12:])
        receiver.future.result(TIMEOUT_SECONDS)
    assert_complete(tmp_path / "paused", expected_bytes)


@pytest.mark.parametrize("limit", ["bytes", "frames", "free_space"])
def test_retained_frames_are_bounded_and_the_oldest_is_evicted(
    tmp_path, encoder, decoder, image_path, expected_bytes, monkeypatch, limit
):
    frames = [make_datagrams(encoder, image_path, number) for number in (1, 2, 3, 4)]
    limit_bytes = 2.5 * sum(len(datagram.body) for datagram in frames[0])
    settings = {"max_retained_bytes": limit_bytes} if limit == "bytes" else {}
    if limit == "frames":
        monkeypatch.setattr(reassembly, "MAX_RETAINED_FRAMES", 2)
    if limit == "free_space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=limit_bytes))
    for pair in (frames[:2], frames[2:]):
        with run_receiver(tmp_path, decoder, timeout_seconds=600, **settings) as receiver:
            receiver.send(datagram for frame in pair for datagram in frame[:-1])
    assert receiver.counters["evicted"] == 2
    assert [name[-6] for name in list_names(tmp_path / ".spool")[:-1]] == ["3", "4"]
    with run_receiver(tmp_path, decoder, **settings) as receiver:
        receiver.send(frame[-1] for frame in frames)
    is_complete = [
        (tmp_path / name).read_bytes() == expected_bytes for name in list_names(tmp_path)
    ]
    assert is_complete == [False, False, True, True]
    assert receiver.counters["late"] == 2


def test_frame_over_the_retention_limit_survives_a_pause(
    tmp_path, decoder, datagrams, expected_bytes
):
    for part in (datagrams[:12], datagrams[12:]):
        with run_receiver(tmp_path, decoder, max_retained_bytes=0) as receiver:
            receiver.send(part)
    assert_complete(tmp_path, expected_bytes)


@pytest.fixture
def outbox(tmp_path, image_path):
    (tmp_path / "outbox").mkdir()
    shutil.copy(image_path, tmp_path / "outbox")
    return tmp_path / "outbox"


@pytest.fixture
def make_sender(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(send, "RETRY_SECONDS", 0.02)

    def create_sender(port):
        events, stop = EventQueue(), threading.Event()
        sender = send.UdpSender(encoder, f":{port}", SETTINGS, events, stop, tmp_path / "sent")
        return sender, events, stop

    return create_sender


def call_before_datagram(monkeypatch, index, function):
    indices = iter(range(10**6))

    def get_delay(*_):
        if next(indices) == index:
            function()
        return 0

    monkeypatch.setattr(Pacer, "reserve_symbols", get_delay)


@pytest.mark.parametrize("mode", ["watch", "once"])
@pytest.mark.parametrize("change", ["rename", "in_place"])
def test_file_replaced_in_mid_send_is_sent_before_it_is_moved(
    tmp_path, outbox, make_sender, decoder, image, other_image, monkeypatch, mode, change
):
    replacement = tmp_path / "replacement.png"
    write_image(replacement, other_image)
    replace = os.replace if change == "rename" else shutil.copyfile
    call_before_datagram(monkeypatch, 10, lambda: replace(replacement, outbox / "a.png"))
    with run_receiver(tmp_path / "out", decoder) as receiver:
        sender, events, stop = make_sender(receiver.port)
        if mode == "once":
            sender.send_all([outbox])
        else:
            with run_in_thread(lambda: sender.watch([outbox], 0.01), stop):
                events.wait_for("sent", moved_to=str(tmp_path / "sent" / "a.png"))
    first, second = (read_image(tmp_path / "out" / name) for name in list_names(tmp_path / "out"))
    assert compute_psnr(image, first) > 30 and compute_psnr(other_image, second) > 30
    assert (list_names(outbox), list_names(tmp_path / "sent")) == ([], ["a.png"])
    assert np.array_equal(read_image(tmp_path / "sent" / "a.png"), other_image)


def test_scene_rewritten_in_place_is_not_sent_as_a_mixed_frame(
    tmp_path, make_sender, decoder, image, other_image, monkeypatch
):
    path = write_geotiff(tmp_path / "a.tif", image)
    replacement = write_geotiff(tmp_path / "b.tif", other_image)
    original_packetize_frame = send.packetize_frame

    def rewrite_before_first_tile(stream, number, *arguments):
        if number == 1:
            shutil.copyfile(replacement, path)
        return original_packetize_frame(stream, number, *arguments)

    monkeypatch.setattr(send, "packetize_frame", rewrite_before_first_tile)
    with run_receiver(tmp_path / "out", decoder) as receiver:
        sender, events, _ = make_sender(receiver.port)
        sender.send_all([path])
    events.wait_for("changed")
    (name,) = list_names(tmp_path / "out")
    assert compute_psnr(other_image, read_image(tmp_path / "out" / name)) > 30


def test_stopped_sender_leaves_the_file_for_the_next_start(
    tmp_path, outbox, make_sender, decoder, expected_bytes, monkeypatch
):
    with run_receiver(tmp_path / "out", decoder) as receiver:
        sender, events, stop = make_sender(receiver.port)
        call_before_datagram(monkeypatch, 10, stop.set)
        sender.send_all([outbox])
        assert (list_names(outbox), list_names(tmp_path / "sent")) == (["a.png"], [])
        sender, events, _ = make_sender(receiver.port)
        sender.send_all([outbox])
    frame_id = events.wait_for("sent")["frame"]
    assert (tmp_path / "out" / f"{frame_id}.png").read_bytes() == expected_bytes
    assert (list_names(outbox), list_names(tmp_path / "sent")) == ([], ["a.png"])


def test_rejected_file_is_not_moved(tmp_path, outbox, make_sender, monkeypatch):
    monkeypatch.setattr(send, "LINK_TIMEOUT_SECONDS", 0)
    with reserve_closed_port() as port, pytest.raises(LinkDownError, match="refused"):
        make_sender(port)[0].send_all([outbox])
    assert (list_names(outbox), list_names(tmp_path / "sent")) == (["a.png"], [])


def test_file_that_cannot_be_moved_is_sent_once(
    tmp_path, outbox, make_sender, decoder, image_path, monkeypatch
):
    with run_receiver(tmp_path / "out", decoder) as receiver:
        sender, events, stop = make_sender(receiver.port)
        call_before_datagram(monkeypatch, 0, (tmp_path / "sent").rmdir)
        with run_in_thread(lambda: sender.watch([outbox], 0.01), stop):
            events.wait_for("skipped")
            (tmp_path / "sent").mkdir()
            shutil.copy(image_path, outbox / "b.png")
            events.wait_for("sent", input=str(outbox / "b.png"))
    assert (sender.counters["sent"], list_names(outbox)) == (2, ["a.png"])


def test_receiver_restart_in_mid_send_gives_one_complete_frame(
    tmp_path, outbox, make_sender, decoder, expected_bytes, monkeypatch
):
    is_paused, is_resumed = threading.Event(), threading.Event()
    call_before_datagram(monkeypatch, 12, lambda: (is_paused.set(), is_resumed.wait(60)))
    with ThreadPoolExecutor(1) as executor:
        with run_receiver(tmp_path / "out", decoder) as receiver:
            sender, events, _ = make_sender(receiver.port)
            future = executor.submit(sender.send_all, [outbox])
            assert is_paused.wait(TIMEOUT_SECONDS)
        is_resumed.set()
        events.wait_for("link_down")
        with run_receiver(tmp_path / "out", decoder, receiver.port):
            future.result(TIMEOUT_SECONDS)
    (name,) = list_names(tmp_path / "out")
    assert (tmp_path / "out" / name).read_bytes() == expected_bytes


@pytest.mark.parametrize("file_system", ["same", "other", "no_hard_links"])
def test_move_replaces_nothing(tmp_path, outbox, image_path, monkeypatch, file_system):
    (tmp_path / "a.png").write_text("earlier")
    (tmp_path / "a-2.png").symlink_to("absent")

    def inject_error(function, should_fail, error_number):
        def call_or_fail(source, target, **options):
            if should_fail(source, target):
                raise OSError(error_number, os.strerror(error_number))
            return function(source, target, **options)

        monkeypatch.setattr(os, function.__name__, call_or_fail)

    if file_system == "other":
        for function in (os.link, os.replace):
            inject_error(
                function,
                lambda *paths: len({outbox in Path(p).parents for p in paths}) > 1,
                errno.EXDEV,
            )
    if file_system == "no_hard_links":
        inject_error(os.link, lambda *_: True, errno.EPERM)
    path = outbox / "a.png"
    target = moves.move_if_unchanged(path, moves.get_file_version(path), tmp_path)
    assert target == tmp_path / "a-3.png" and target.read_bytes() == image_path.read_bytes()
    assert (tmp_path / "a.png").read_text() == "earlier"
    assert list_names(tmp_path) == ["a-2.png", "a-3.png", "a.png", "outbox"]
    assert list_names(outbox) == []


def test_file_replaced_just_before_the_rename_stays(tmp_path, outbox, monkeypatch):
    path, rename = outbox / "a.png", os.rename

    def replace_then_rename(source, target):
        (tmp_path / "new").write_text("unsent")
        (tmp_path / "new").replace(path)
        rename(source, target)

    monkeypatch.setattr(os, "rename", replace_then_rename)
    assert moves.move_if_unchanged(path, moves.get_file_version(path), tmp_path) is None
    assert list_names(outbox) == ["a.png"] and path.read_text() == "unsent"


def test_force_replaces_another_file_only_with_a_complete_frame(
    tmp_path, decoder, datagrams, expected_bytes
):
    (tmp_path / f"{FRAME_ID}.png").write_text("earlier")
    with run_receiver(tmp_path, decoder, force=True) as receiver:
        receiver.send(datagrams[:12])
        receiver.wait_for("frame", received=10)
        assert (tmp_path / f"{FRAME_ID}.png").read_text() == "earlier"
        receiver.send(datagrams[12:])
    assert_complete(tmp_path, expected_bytes)


def test_restart_removes_staged_outputs(tmp_path, decoder):
    (tmp_path / ".spool" / ".0-0.partial").mkdir(parents=True)
    (tmp_path / ".spool" / ".0-0.partial" / ".0.png").touch()
    (tmp_path / ".spool" / f"{FRAME_ID}.partial.png").touch()
    with run_receiver(tmp_path, decoder):
        assert list_names(tmp_path / ".spool") == ["lock"]


@pytest.mark.parametrize("mode", ["watch", "once"])
def test_directory_images_are_sent_or_reported_once(
    tmp_path, outbox, make_sender, decoder, image, monkeypatch, mode
):
    Image.fromarray(image).save(outbox / "b.jfif", "JPEG")
    Image.fromarray(image).save(outbox / "c.pnm", "PPM")
    (outbox / "d.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    (outbox / "e.png").symlink_to("absent")
    (outbox / "private").mkdir()
    scandir, listings = os.scandir, queue.SimpleQueue()

    def deny_private_directory(path):
        if str(path).endswith("private"):
            listings.put(path)
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_private_directory)
    with run_receiver(tmp_path / "out", decoder) as receiver:
        sender, _, stop = make_sender(receiver.port)
        if mode == "once":
            with pytest.raises(InputError, match=r"skipped: 3.*private"):
                sender.send_all([outbox])
        else:
            with run_in_thread(lambda: sender.watch([outbox], 0.01), stop):
                for _ in range(5):
                    listings.get(timeout=TIMEOUT_SECONDS)
    assert (sender.counters["sent"], sender.counters["skipped"]) == (3, 3)
    assert list_names(tmp_path / "sent") == ["a.png", "b.jfif", "c.pnm"]
    assert len(list_names(tmp_path / "out")) == 3


def test_masked_frame_waits_for_its_metadata_and_returns_the_mask(
    tmp_path, encoder, decoder, image
):
    masked = np.maximum(image, 1)
    masked[20:60, 30:90] = 0
    datagrams = make_datagrams(encoder, write_geotiff(tmp_path / "a.tif", masked, nodata=0))
    with run_receiver(tmp_path / "out", decoder) as receiver:
        receiver.send(datagram for datagram in datagrams if datagram.kind != METADATA)
        receiver.wait_for("dropped", why="too_little")
    assert list_names(tmp_path / "out") == []
    with run_receiver(tmp_path / "out", decoder) as receiver:
        receiver.send(datagram for datagram in datagrams if datagram.kind == METADATA)
    with pytest.importorskip("rasterio").open(tmp_path / "out" / f"{FRAME_ID}.tif") as dataset:
        assert np.array_equal(dataset.read_masks() > 0, masked.transpose(2, 0, 1) > 0)


def test_lost_tile_is_masked_until_it_arrives(tmp_path, encoder, decoder, image):
    rasterio = pytest.importorskip("rasterio")
    path = write_geotiff(tmp_path / "a.tif", np.tile(image[:32], (1, 20, 1)))
    datagrams, output = make_datagrams(encoder, path), tmp_path / "out" / f"{FRAME_ID}.tif"
    split_index = len(datagrams) // 4
    with run_receiver(tmp_path / "out", decoder, timeout_seconds=600) as receiver:
        receiver.send(datagrams[:split_index])
    assert receiver.wait_for("frame")["lost_regions"]
    with rasterio.open(output) as dataset:
        assert dataset.dataset_mask()[0, [0, -1]].tolist() == [255, 0]
    with run_receiver(tmp_path / "out", decoder, timeout_seconds=600) as receiver:
        receiver.send(datagrams[split_index:])
    assert receiver.wait_for("frame")["lost_regions"] == []
    with rasterio.open(output) as dataset:
        assert dataset.dataset_mask().all()

"""Sends frames between two network namespaces, with loss, duplicates, reordering and a crash.

    sudo python bench/soak.py bundles/starjscc-edge [--frames 1000] [-o bench/results/soak.json]

`send` and a relay that impairs the datagrams run in one namespace, and `receive` in the other,
joined by a veth pair. The receiver is killed halfway and restarted. --loopback needs no root.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from result_files import write_result

from edgejscc.bench.machine import get_machine_name
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.link.datagrams import SAMPLES, Datagram, FrameDescriptor
from edgejscc.tables import Column, Table

LOSS_RATE, DUPLICATE_RATE, REORDER_RATE, MALFORMED_RATE = 0.05, 0.05, 0.2, 0.01
# A frame must be written if a running receiver got this many of its 25 packets.
MIN_DELIVERED_PACKETS = 18
DRAIN_TIMEOUT_SECONDS = 30
EDGEJSCC = [sys.executable, "-m", "edgejscc"]


@contextlib.contextmanager
def open_ground_namespace():
    """Yield the command prefix for a second namespace. This process must be in a new one."""
    namespace_process = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    namespace_process.stdout.readline()
    ground_prefix = ["nsenter", f"--net=/proc/{namespace_process.pid}/ns/net"]
    for prefix, step in (
        ([], f"link add sky type veth peer name ground netns {namespace_process.pid}"),
        ([], "address add 192.0.2.1/24 dev sky"),
        ([], "link set sky up"),
        ([], "link set lo up"),
        (ground_prefix, "address add 192.0.2.2/24 dev ground"),
        (ground_prefix, "link set ground up"),
    ):
        subprocess.run([*prefix, "ip", *step.split()], check=True)
    try:
        yield ground_prefix
    finally:
        namespace_process.communicate()


class Receiver:
    """`receive` as a process, with its telemetry and its memory after each frame."""

    def __init__(self, prefix, bundle, output, host, port):
        listen = ["--listen", f"{host}:{port}", "--threads", "1", "--timeout", "1"]
        listen += ["--status-seconds", "0.2"]
        command = [*prefix, *EDGEJSCC, "receive", bundle, "-o", output, *listen]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.port = json.loads(self.process.stdout.readline())["port"]
        self.events, self.digests, self.megabytes = [], [], []
        self._reader = threading.Thread(target=self._read_events)
        self._reader.start()

    def _read_events(self):
        for event in map(json.loads, self.process.stdout):
            self.events.append(event)
            if event["event"] == "frame":
                self.digests.append(
                    (event["output"], compute_digest(event["output"]), event["received"])
                )
                with contextlib.suppress(OSError):
                    pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
                    self.megabytes += [pages * os.sysconf("SC_PAGESIZE") / 1e6] if pages else []

    def stop(self, signal_number):
        self.process.send_signal(signal_number)
        self._reader.join()
        return self.process.wait()


def compute_digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class Relay(threading.Thread):
    """Forwards datagrams with impairments.

    `delivered` holds each frame's packet indices that were forwarded while `is_receiver_ready`.
    """

    def __init__(self, destination):
        super().__init__(daemon=True)
        self.destination, self.delivered, self.is_receiver_ready = destination, {}, True
        self.forwarded_count = 0
        self.listener = socket.socket(type=socket.SOCK_DGRAM)
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**23)
        self.listener.bind(("127.0.0.1", 0))

    def run(self):
        rng, pending, client = random.Random(0), [], socket.socket(type=socket.SOCK_DGRAM)
        while True:
            content = self.listener.recv(4096)
            if rng.random() > LOSS_RATE:
                pending.append(content)
            if rng.random() < DUPLICATE_RATE:
                pending.append(content)
            if rng.random() < MALFORMED_RATE:
                pending.append(rng.randbytes(900))
            if rng.random() > REORDER_RATE:
                while pending:
                    self._forward(client, pending.pop())

    def _forward(self, client, content):
        client.sendto(content, self.destination)
        self.forwarded_count += 1
        datagram = Datagram.unpack(content)
        if datagram and datagram.kind == SAMPLES and self.is_receiver_ready:
            frame_id = FrameDescriptor.unpack(datagram.descriptor).frame_id
            self.delivered.setdefault(frame_id, set()).add(datagram.chunk_index)


def wait_until_drained(relay, receiver):
    """Wait until the receiver's status has counted every forwarded datagram."""
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if any(event.get("datagrams") == relay.forwarded_count for event in receiver.events[-20:]):
            return


def run_soak(options, directory, prefix, host):
    photo, outbox, output = load_sample_photo("astronaut"), directory / "in", directory / "out"
    for index in range(options.frames):
        top, left = 13 * (index % 30), 11 * (index // 30 % 35)
        write_image(outbox / f"{index:05d}.png", photo[top : top + 96, left : left + 128])
    first = Receiver(prefix, options.bundle, output, host, 0)
    relay = Relay((host, first.port))
    relay.start()
    command = [*EDGEJSCC, "send", options.bundle, outbox, "--threads", "1"]
    command += ["--to", f"127.0.0.1:{relay.listener.getsockname()[1]}", "--symbol-rate", "1.5e5"]
    with (directory / "sent.jsonl").open("w+") as log:
        sender = subprocess.Popen(command, stdout=log)
        while len(relay.delivered) < options.frames // 2 and sender.poll() is None:
            time.sleep(0.01)
        if options.pause_sender:
            sender.send_signal(signal.SIGSTOP)
            wait_until_drained(relay, first)
        # The socket buffer is lost with the process, so its content counts as undelivered.
        relay.is_receiver_ready, has_crashed = False, first.process.poll() is not None
        time.sleep(0.1)
        first.stop(signal.SIGKILL)
        try:
            second = Receiver(prefix, options.bundle, output, host, first.port)
            relay.is_receiver_ready = True
        finally:
            sender.send_signal(signal.SIGCONT)
        exit_codes = [sender.wait()]
        time.sleep(0.2)
        exit_codes.append(second.stop(signal.SIGTERM))
        log.seek(0)
        sent = {e["frame"]: e["input"] for e in map(json.loads, log) if e["event"] == "sent"}
    written = {path.stem: path for path in output.glob("*.png")}
    expected_ids = {
        frame_id
        for frame_id, indices in relay.delivered.items()
        if len(indices) >= MIN_DELIVERED_PACKETS
    }
    psnrs_db = [
        compute_psnr(read_image(sent[frame_id]), read_image(written[frame_id]))
        for frame_id in expected_ids & written.keys()
    ]
    return {
        "sent": len(sent),
        "delivered": len(relay.delivered),
        "written": len(written),
        "crashes": sum(map(bool, exit_codes)) + has_crashed,
        "lost": len(expected_ids - written.keys()),
        "overwritten": count_overwritten(first.digests + second.digests),
        "min_psnr_db": round(min(psnrs_db), 1),
        # Of each receiver process, after a fifth of its frames and at its end.
        "resident_megabytes": [
            [round(run.megabytes[len(run.megabytes) // 5], 1), round(run.megabytes[-1], 1)]
            for run in (first, second)
            if run.megabytes
        ],
        "counters": second.events[-1],
    }


def count_overwritten(digests):
    """Count the results that changed after their event, or that fewer packets replaced."""
    latest, regression_count = {}, 0
    for path, digest, packet_count in digests:
        regression_count += packet_count < latest.get(path, (None, 0))[1]
        latest[path] = digest, packet_count
    return regression_count + sum(compute_digest(path) != latest[path][0] for path in latest)


def make_table(result, machine_name):
    memory = (f"{early} and {final} MB" for early, final in result["resident_megabytes"])
    counters = result["counters"]
    values = {
        "Crashes": result["crashes"],
        "Frames written": f"{result['written']} of {result['sent']}",
        "Frames that reached a running receiver and were lost": result["lost"],
        "Results changed, or replaced by a less complete one": result["overwritten"],
        "Receiver's memory after a fifth of its frames, and at its end": (
            "; after the restart, ".join(memory)
        ),
        "Retained in the spool at the end": (
            f"{counters['retained']} frames, {counters['retained_bytes'] / 1e6:.1f} MB"
        ),
    }
    rows = [{"name": name, "value": value} for name, value in values.items()]
    columns = [Column("name", "Figure"), Column("value", "Result")]
    return Table("Endurance", columns, rows, [f"Measured on {machine_name}."])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("--frames", type=int, default=1000)
    parser.add_argument("--loopback", action="store_true")
    parser.add_argument("--pause-sender", action="store_true", help="during the restart")
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not (options.loopback or options.in_namespace):
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--in-namespace"])
    ground = contextlib.nullcontext([]) if options.loopback else open_ground_namespace()
    with tempfile.TemporaryDirectory() as directory, ground as prefix:
        result = run_soak(options, Path(directory), prefix, "192.0.2.2" if prefix else "127.0.0.1")
    print(json.dumps(result))
    if options.output:
        write_result(options.output, make_table(result, get_machine_name()), result=result)
    sys.exit(bool(result["crashes"] or result["lost"] or result["overwritten"]))


if __name__ == "__main__":
    main()

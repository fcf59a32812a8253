"""The UDP receiver. One thread spools the datagrams, and another decodes the queued frames."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from edgejscc.errors import EdgeJsccError, InputError, summarize_error
from edgejscc.link.datagrams import MAX_DATAGRAM_BYTES, SAMPLES, Datagram, FrameDescriptor
from edgejscc.link.frame import FrameLostError
from edgejscc.link.reassembly import ReassemblyBuffer
from edgejscc.link.spool import SpooledFrame
from edgejscc.link.udp import open_listening_socket
from edgejscc.runtime.decoder import Decoder
from edgejscc.workflows.publish import SPOOL_DIRECTORY, has_output, publish_frame
from edgejscc.workflows.send import Telemetry

# With `count`, the wait for the rest of a truncated frame, as a multiple of `timeout_seconds`.
LINGER_TIMEOUTS = 5
_TICK_SECONDS = 0.05
_REJECTION_CACHE_SIZE = 1024
COUNTERS = (
    *("datagrams", "garbage", "oversized", "bad_header", "other_pair", "too_large"),
    *("duplicate", "late", "busy", "spool_errors"),
    *("written", "updated", "too_little", "failed", "evicted"),
)


@dataclass(frozen=True)
class ReceiveSettings:
    """The options of a `UdpReceiver`.

    Attributes:
        output: The directory for the results and the spool.
        suffix: The results' format. By default, the task selects it for each frame.
        timeout_seconds: The idle time after which an incomplete frame is decoded.
        status_seconds: The interval between `status` events.
        max_pixels: The largest tiled area of a frame that is accepted.
        count: The number of frames after which to stop, or None for no limit.
        max_retained_bytes: The disk space for decoded frames that await late datagrams.
        force: Whether a complete frame may replace another program's file.
    """

    output: Path
    suffix: str | None = None
    timeout_seconds: float = 5.0
    status_seconds: float = 10.0
    max_pixels: float = 2e8
    count: int | None = None
    max_retained_bytes: float = 1e9
    force: bool = False


class UdpReceiver:
    """Writes each frame as FRAME_ID.suffix, with the decoder of its pair id.

    A frame that times out is decoded from what has arrived, and again after late datagrams.
    """

    def __init__(
        self,
        decoders: Sequence[Decoder],
        settings: ReceiveSettings,
        telemetry: Telemetry,
        stop: threading.Event,
    ) -> None:
        self._decoders = {decoder.manifest.pair_id: decoder for decoder in decoders}
        if len(self._decoders) < len(decoders):
            raise InputError("Two of the bundles have the same pair id. Pass only one of them.")
        if settings.suffix:
            for decoder in decoders:
                decoder.task.validate_suffix(settings.suffix)
        self._settings, self._telemetry, self._stop = settings, telemetry, stop
        self._buffer = ReassemblyBuffer(
            settings.output / SPOOL_DIRECTORY, settings.timeout_seconds, settings.max_retained_bytes
        )
        # The counter for the datagrams of each rejected descriptor.
        self._rejections: OrderedDict[bytes, str] = OrderedDict()
        # With `count`: each written frame, and the monotonic time until which it delays the exit.
        self._linger_deadlines: dict[str, float] = {}
        self.counters = dict.fromkeys(COUNTERS, 0)

    def run(self, address: str) -> None:
        """Listen on `address` (HOST:PORT) until `stop` is set, and then decode what has arrived."""
        with contextlib.ExitStack() as stack:
            self._lock_output_directory(stack)
            self._buffer.recover()
            stack.callback(self._buffer.close)
            # Bound last. A closed port makes a sender retry, but an unread one drops its datagrams.
            listener = stack.enter_context(open_listening_socket(address))
            host, port, *_ = listener.getsockname()
            buffer_bytes = listener.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
            executions = {pair: str(decoder.route) for pair, decoder in self._decoders.items()}
            self._telemetry(
                "listening",
                {"host": host, "port": port, "buffer_bytes": buffer_bytes, "decoders": executions},
            )
            worker = stack.enter_context(ThreadPoolExecutor(1)).submit(self._decode_queue)
            worker.add_done_callback(lambda _: self._stop.set())
            try:
                self._receive_datagrams(listener, buffer_bytes)
            finally:
                listener.close()
                self._buffer.close()
            worker.result()
        self._report_counters("stopped")

    def _lock_output_directory(self, stack: contextlib.ExitStack) -> None:
        import fcntl

        output = self._settings.output
        try:
            (output / SPOOL_DIRECTORY).mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((output / SPOOL_DIRECTORY / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another receiver is writing to {output}. Choose another `output`."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {output}: {error.strerror}.") from error

    def _report_counters(self, event: str) -> None:
        self.counters["evicted"] = self._buffer.evicted_count
        self._telemetry(event, self.counters | self._buffer.get_backlog())

    def _receive_datagrams(self, listener: socket.socket, buffer_bytes: int) -> None:
        listener.settimeout(_TICK_SECONDS)
        next_tick, next_status = 0.0, time.monotonic() + self._settings.status_seconds
        while not self._stop.is_set():
            with contextlib.suppress(TimeoutError):
                self._handle_datagram(listener.recv(MAX_DATAGRAM_BYTES + 1))
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                self._buffer.enqueue_idle_frames(now)
            if now >= next_status:
                next_status = now + self._settings.status_seconds
                self._report_counters("status")
        listener.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            # Drain the socket buffer, but read no more than it can hold.
            for _ in range(buffer_bytes // 512):
                self._handle_datagram(listener.recv(MAX_DATAGRAM_BYTES + 1))

    def _handle_datagram(self, content: bytes) -> None:
        try:
            counter = self._store_datagram(content)
        except ValueError:
            counter = "bad_header"
        except OSError as error:
            counter = "spool_errors"
            if not self.counters[counter]:
                self._telemetry("spool_error", {"reason": error.strerror})
        self.counters["datagrams"] += 1
        if counter:
            self.counters[counter] += 1

    def _store_datagram(self, content: bytes) -> str | None:
        """Spool a datagram. Return None, or the name of the counter for its drop reason."""
        if len(content) > MAX_DATAGRAM_BYTES:
            return "oversized"
        datagram = Datagram.unpack(content)
        if datagram is None:
            return "garbage"
        descriptor = datagram.descriptor
        if not self._buffer.is_open(descriptor) and (
            reason := self._rejections.get(descriptor) or self._open_frame(descriptor)
        ):
            if reason != "busy":
                self._reject_descriptor(descriptor, reason)
            return reason
        is_new = self._buffer.add_datagram(datagram)
        if not self._buffer.is_open(descriptor):
            self._reject_descriptor(descriptor, "late")
        return "duplicate" if datagram.kind == SAMPLES and not is_new else None

    def _reject_descriptor(self, descriptor: bytes, reason: str) -> None:
        self._rejections[descriptor] = reason
        if len(self._rejections) > _REJECTION_CACHE_SIZE:
            self._rejections.popitem(last=False)

    def _open_frame(self, descriptor: bytes) -> str | None:
        """Open the frame's spool file, or return the name of the drop reason's counter."""
        frame_id, profile, *_ = FrameDescriptor.unpack(descriptor)
        header, settings = profile.header, self._settings
        if header.pair_id not in self._decoders:
            return "other_pair"
        self._decoders[header.pair_id].validate_header(header)
        if header.tile_count * header.tiling.height * header.tiling.width > settings.max_pixels:
            return "too_large"
        if self._buffer.reopen_frame(frame_id, descriptor):
            return None
        if self._buffer.contains_frame(frame_id) or (
            not settings.force and has_output(settings.output, frame_id, settings.suffix)
        ):
            return "late"
        return None if self._buffer.create_frame(frame_id, descriptor) else "busy"

    def _decode_queue(self) -> None:
        deadlines = self._linger_deadlines
        while True:
            has_reached_count = len(deadlines) == self._settings.count
            timeout = max(deadlines.values()) - time.monotonic() if has_reached_count else None
            if timeout is not None and timeout <= 0:
                if not any(map(self._buffer.is_pending, deadlines)):
                    return
                timeout = _TICK_SECONDS
            try:
                frame_id = self._buffer.take_frame_id(timeout)
            except TimeoutError:
                continue
            if frame_id is None:
                return
            if has_reached_count and frame_id not in deadlines:
                continue
            try:
                with contextlib.closing(self._buffer.open_snapshot(frame_id)) as frame:
                    self._decode_frame(frame)
                    if frame.missing_chunk_count:
                        frame.sync()
                    self._buffer.release_frame(frame)
            except (EdgeJsccError, OSError, ValueError, MemoryError) as error:
                # The cause may be a full disk or a missing library. The next start tries again.
                self._report_dropped_frame(frame_id, "failed", error)

    def _decode_frame(self, frame: SpooledFrame) -> None:
        settings, record = self._settings, frame.read_record()
        if record.chunk_count and record.chunk_count == frame.chunk_count:
            return
        pair_id = frame.profile.header.pair_id
        if pair_id not in self._decoders:
            raise InputError(f"The frame is from pair {pair_id}. Add that bundle.")
        try:
            event = publish_frame(
                frame, self._decoders[pair_id], settings.output, settings.suffix, settings.force
            )
        except FrameLostError as error:
            frame.write_record(record._replace(chunk_count=frame.chunk_count))
            self._report_dropped_frame(frame.frame_id, "too_little", error)
            return
        self.counters["updated" if record.outputs else "written"] += 1
        if settings.count:
            linger = 0 if frame.has_last_packet else LINGER_TIMEOUTS * settings.timeout_seconds
            self._linger_deadlines[frame.frame_id] = time.monotonic() + linger
        self._telemetry("frame", event)

    def _report_dropped_frame(self, frame_id: str, counter: str, error: BaseException) -> None:
        self.counters[counter] += 1
        self._telemetry(
            "dropped", {"frame": frame_id, "why": counter, "reason": summarize_error(error)}
        )

"""The spool directory: which frames are being received, await decoding, or await late datagrams.

A frame is open until it is complete or times out, and then waits to be decoded. After that it is
deleted if it was complete, and otherwise retained until it is evicted. A late datagram reopens it.
Each frame is one file whose content determines its state, so a restart recovers every state.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections import OrderedDict
from pathlib import Path

from edgejscc.link.datagrams import Datagram
from edgejscc.link.spool import SpooledFrame

MAX_OPEN_FRAMES = 64
MAX_WAITING_FRAMES = 100_000
MAX_RETAINED_FRAMES = 10_000
# The timeout of a frame whose last packet has arrived, to allow for reordering.
REORDER_SECONDS = 0.5
_SUFFIX = ".open"
_STAT_BLOCK_BYTES = 512


class ReassemblyBuffer:
    """The frames in `directory`. One thread adds datagrams, and another takes frames to decode.

    An open frame is queued after `timeout_seconds` without a new datagram. Decoded frames that lack
    datagrams are retained in at most `max_retained_bytes` of disk.
    """

    def __init__(self, directory: Path, timeout_seconds: float, max_retained_bytes: float) -> None:
        self._directory = directory
        self._timeout_seconds, self._max_retained_bytes = timeout_seconds, max_retained_bytes
        self._condition = threading.Condition()
        self._open: dict[bytes, SpooledFrame] = {}
        self._arrival_times: dict[bytes, float] = {}
        self._waiting: OrderedDict[str, None] = OrderedDict()
        # Allocated bytes by frame id, least recently active first.
        self._retained: OrderedDict[str, int] = OrderedDict()
        self._retained_bytes = 0
        self._is_closed = False
        self.evicted_count = 0

    def recover(self) -> None:
        """Restore the frames that an earlier process left, and delete its staged outputs."""
        with self._condition:
            paths = sorted(
                self._directory.iterdir(), key=lambda path: (path.lstat().st_mtime_ns, path)
            )
            for path in paths:
                if ".partial" in path.name:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
                elif path.suffix in (_SUFFIX, ".ready"):  # 0.4.0 named waiting frames ID.ready
                    self._recover_frame(path.rename(path.with_suffix(_SUFFIX)))

    def _recover_frame(self, path: Path) -> None:
        try:
            frame = SpooledFrame.reopen(path)
        except ValueError:
            path.unlink()
            return
        if path != self._get_path(frame.frame_id):
            frame.close()
        elif frame.missing_chunk_count and frame.chunk_count == frame.read_record().chunk_count:
            frame.close()
            self._retain(frame.frame_id)
        else:
            self._register(frame)
            if not frame.missing_chunk_count:
                self._enqueue(frame.descriptor)

    def get_backlog(self) -> dict[str, int]:
        """Return the number of frames in each state, and the disk use of the retained ones."""
        with self._condition:
            return {
                "open": len(self._open),
                "waiting": len(self._waiting),
                "retained": len(self._retained),
                "retained_bytes": self._retained_bytes,
            }

    def is_open(self, descriptor: bytes) -> bool:
        """Return whether `add_datagram` accepts datagrams with `descriptor`."""
        return descriptor in self._open

    def is_pending(self, frame_id: str) -> bool:
        """Return whether the frame is open or waiting."""
        with self._condition:
            open_ids = (frame.frame_id for frame in self._open.values())
            return frame_id in self._waiting or frame_id in open_ids

    def reopen_frame(self, frame_id: str, descriptor: bytes) -> bool:
        """Open a spooled frame for late datagrams. Return False if it is complete or not spooled.

        Raises ValueError if the spooled frame has another `descriptor`.
        """
        with self._condition:
            try:
                frame = SpooledFrame.reopen(self._get_path(frame_id))
            except FileNotFoundError:
                return False
            if frame.descriptor != descriptor:
                frame.close()
                raise ValueError(f"frame {frame_id} has two different descriptors")
            if not frame.missing_chunk_count:
                frame.close()
                return False
            self._register(frame)
            return True

    def contains_frame(self, frame_id: str) -> bool:
        """Return whether the frame has a spool file, in any state."""
        return self._get_path(frame_id).exists()

    def create_frame(self, frame_id: str, descriptor: bytes) -> bool:
        """Open a new frame. Return False if `MAX_WAITING_FRAMES` frames await decoding."""
        with self._condition:
            if len(self._waiting) >= MAX_WAITING_FRAMES:
                return False
            self._evict_frames()
            self._register(SpooledFrame.create(self._get_path(frame_id), descriptor))
            return True

    def add_datagram(self, datagram: Datagram) -> bool:
        """Store a datagram of an open frame, as `SpooledFrame.add` does."""
        with self._condition:
            frame = self._open[datagram.descriptor]
            is_new = frame.add(datagram)
            if is_new:
                self._arrival_times[datagram.descriptor] = time.monotonic()
            if not frame.missing_chunk_count:
                self._enqueue(datagram.descriptor)
            return is_new

    def enqueue_idle_frames(self, now: float) -> None:
        """Queue the open frames whose timeout has expired at `now`, in monotonic seconds."""
        with self._condition:
            for descriptor, frame in list(self._open.items()):
                timeout = self._timeout_seconds
                if frame.has_last_packet:
                    timeout = min(timeout, REORDER_SECONDS)
                if now - self._arrival_times[descriptor] >= timeout:
                    self._enqueue(descriptor)

    def close(self) -> None:
        """Queue every open frame. `take_frame_id` returns None once the queue is empty."""
        with self._condition:
            for descriptor in list(self._open):
                self._enqueue(descriptor)
            self._is_closed = True
            self._condition.notify_all()

    def take_frame_id(self, timeout_seconds: float | None = None) -> str | None:
        """Dequeue the oldest waiting frame. Raises TimeoutError after `timeout_seconds`."""
        with self._condition:
            if not self._condition.wait_for(
                lambda: self._waiting or self._is_closed, timeout_seconds
            ):
                raise TimeoutError
            return self._waiting.popitem(last=False)[0] if self._waiting else None

    def open_snapshot(self, frame_id: str) -> SpooledFrame:
        """Open a second handle on a frame, whose counts ignore later datagrams."""
        with self._condition:
            return SpooledFrame.reopen(self._get_path(frame_id))

    def release_frame(self, frame: SpooledFrame) -> None:
        """Delete a decoded snapshot's file if it was complete, and otherwise retain it."""
        with self._condition:
            if not frame.missing_chunk_count:
                self._waiting.pop(frame.frame_id, None)
                self._get_path(frame.frame_id).unlink(missing_ok=True)
            elif frame.descriptor not in self._open and frame.frame_id not in self._waiting:
                self._retain(frame.frame_id)

    def _get_path(self, frame_id: str) -> Path:
        return self._directory / (frame_id + _SUFFIX)

    def _register(self, frame: SpooledFrame) -> None:
        if len(self._open) >= MAX_OPEN_FRAMES:
            self._enqueue(min(self._arrival_times, key=self._arrival_times.__getitem__))
        self._waiting.pop(frame.frame_id, None)
        self._retained_bytes -= self._retained.pop(frame.frame_id, 0)
        self._open[frame.descriptor] = frame
        self._arrival_times[frame.descriptor] = time.monotonic()

    def _enqueue(self, descriptor: bytes) -> None:
        frame = self._open.pop(descriptor)
        del self._arrival_times[descriptor]
        frame.close()
        self._waiting[frame.frame_id] = None
        self._condition.notify_all()

    def _retain(self, frame_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            allocated_bytes = self._get_path(frame_id).stat().st_blocks * _STAT_BLOCK_BYTES
            self._retained[frame_id] = allocated_bytes
            self._retained_bytes += allocated_bytes
        self._evict_frames()

    def _evict_frames(self) -> None:
        """Delete the least recently active retained frames until the rest are within the limits.

        The most recent one is exempt, so that a frame of any size survives a pause. The others
        never occupy more than the disk has free, so that they cannot starve new frames.
        """
        while len(self._retained) > 1 and (
            len(self._retained) > MAX_RETAINED_FRAMES
            or self._retained_bytes
            > min(self._max_retained_bytes, shutil.disk_usage(self._directory).free)
        ):
            frame_id, allocated_bytes = self._retained.popitem(last=False)
            self._retained_bytes -= allocated_bytes
            self._get_path(frame_id).unlink(missing_ok=True)
            self.evicted_count += 1

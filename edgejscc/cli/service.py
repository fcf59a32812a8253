"""Telemetry output and graceful shutdown for `send` and `receive`."""

from __future__ import annotations

import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_stdout_lock = threading.Lock()


def emit_telemetry(event: str, fields: dict[str, Any]) -> None:
    """Print one JSON line. Errors are ignored, so that a full or closed log loses no frame."""
    line = json.dumps({"event": event, "time": round(time.time(), 3)} | fields)
    with _stdout_lock, suppress(OSError):
        sys.stdout.write(line + "\n")
        sys.stdout.flush()


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A second signal terminates the process."""
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        # The handler may interrupt `stop.wait` while that holds the event's lock.
        threading.Thread(target=stop.set).start()

    previous_handlers = {
        signal_number: signal.signal(signal_number, request_stop) for signal_number in _STOP_SIGNALS
    }
    try:
        yield stop
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

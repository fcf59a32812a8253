"""Cleanup on SIGTERM and SIGHUP, whose default action would leave temporary files behind."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Unwind the block as Ctrl-C does, then end the process by the signal that was received.

    Signals that are ignored, as under `nohup`, or that have a handler are left as they are.
    """
    received: list[int] = []

    def raise_interrupt(number: int, _frame: object) -> None:
        # `timeout` signals the process and then its group. A repeat must not abort the cleanup.
        if not received:
            received.append(number)
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        number
        for number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    try:
        for number in handled:
            signal.signal(number, raise_interrupt)
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])

"""UDP addresses, sockets and rate limiting."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from edgejscc.errors import EdgeJsccError, InputError

# Half a second of ci16 at two million symbols per second. Linux caps it at net.core.rmem_max.
RECEIVE_BUFFER_BYTES = 8 * 2**20
_MIN_SLEEP_SECONDS = 0.001
_MAX_BURST_SECONDS = 0.01


def resolve_address(text: str) -> tuple[socket.AddressFamily, Any]:
    """Return the family and socket address of `HOST:PORT` or `[IPV6]:PORT`, preferring IPv4.

    An empty host is the loopback address. Raises `InputError` if `text` does not resolve.
    """
    if not text:
        raise InputError("The address is empty. Write HOST:PORT; for the systemd unit, set TO.")
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise InputError(f"'{text}' is not an address. Write HOST:PORT, such as 127.0.0.1:47800.")
    try:
        addresses = socket.getaddrinfo(
            host.strip("[]") or "127.0.0.1", port, type=socket.SOCK_DGRAM
        )
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot resolve the host in '{text}': {error}.") from error
    family, _, _, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def open_listening_socket(text: str) -> socket.socket:
    """Return a UDP socket that is bound to the address `text`, with a large receive buffer."""
    family, address = resolve_address(text)
    listener = socket.socket(family, socket.SOCK_DGRAM)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {text}: {error.strerror}. Change `listen`.") from error
    return listener


class LinkDownError(EdgeJsccError):
    """The network or the destination host rejected a datagram, so the frame must be sent again."""


@contextmanager
def open_link(family: socket.AddressFamily, address: Any) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that sends one datagram to `address`. It and the exit raise LinkDownError.

    The socket is connected, since only then does the system report ICMP "port unreachable".
    """

    def raise_link_down(reason: str | None) -> NoReturn:
        raise LinkDownError(f"Cannot send to {address[0]} port {address[1]}: {reason}.")

    def send_datagram(content: bytes) -> None:
        try:
            link.send(content)
        except OSError as error:
            raise_link_down(error.strerror)

    with socket.socket(family, socket.SOCK_DGRAM) as link:
        try:
            link.connect(address)
        except OSError as error:
            raise_link_down(error.strerror)
        yield send_datagram
        if error_number := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise_link_down(os.strerror(error_number))


class Pacer:
    """Limits a sender to `symbol_rate` symbols per second. Idle time allows no later burst."""

    def __init__(self, symbol_rate: float) -> None:
        self._symbol_rate = symbol_rate
        self._next_send_time = 0.0

    def reserve_symbols(self, symbol_count: int) -> float:
        """Account for `symbol_count` symbols, and return the seconds to wait before sending."""
        now = time.monotonic()
        start = max(self._next_send_time, now - _MAX_BURST_SECONDS)
        self._next_send_time = start + symbol_count / self._symbol_rate
        return start - now if start - now >= _MIN_SLEEP_SECONDS else 0.0

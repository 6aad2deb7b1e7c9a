"""Gives connections to model servers a deadline for the whole call, and probes for a dropped link.

The HTTP client's timeout is for each read, so headers or a stream that drip would never reach it.
"""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import httpx2

# A model may think in silence for minutes, so only probes tell that from a link that has dropped.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_deadline_s: ContextVar[float] = ContextVar("deadline_s", default=math.inf)


def watch_connections(request: httpx2.Request) -> None:
    """A hook for every request of a client, since any may open a connection that others reuse."""
    request.extensions["trace"] = _on_progress


@contextmanager
def reading_for_at_most(seconds: float) -> Iterator[None]:
    """After that, this thread's reads from watched connections raise httpx2.ReadTimeout."""
    token = _deadline_s.set(time.perf_counter() + seconds)
    try:
        yield
    finally:
        _deadline_s.reset(token)


def _on_progress(event: str, details: dict[str, Any]) -> None:
    if not event.endswith((".connect_tcp.complete", ".start_tls.complete")):
        return
    stream = details["return_value"]
    stream.read = partial(_read_by_deadline, stream.read)
    connection = stream.get_extra_info("socket")
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read_by_deadline(
    read: Callable[[int, float | None], bytes], max_bytes: int, timeout: float | None = None
) -> bytes:
    left_s = _deadline_s.get() - time.perf_counter()
    if left_s <= 0:
        raise httpx2.ReadTimeout("timed out")
    return read(max_bytes, left_s if left_s < (timeout or math.inf) else timeout)

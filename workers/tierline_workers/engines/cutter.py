"""Cuts connections at their deadlines. A read timeout alone would never end a dripping stream."""

import math
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Cutter:
    """One thread for all calls. It sleeps until the first deadline, and ends if none is left."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: dict[object, tuple[float, socket.socket]] = {}
        self._wakes_at_s = math.inf

    @contextmanager
    def cutting(self, connection: socket.socket, after_s: float) -> Iterator[None]:
        call, at_s = object(), time.monotonic() + after_s
        with self._changed:
            if self._wakes_at_s == math.inf:
                threading.Thread(target=self._watch, name="cutter", daemon=True).start()
            self._due[call] = (at_s, connection)
            if at_s < self._wakes_at_s:
                self._wakes_at_s = at_s
                self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._due.pop(call, None)

    def _watch(self) -> None:
        with self._changed:
            while self._wakes_at_s < math.inf:
                self._changed.wait(min(self._wakes_at_s - time.monotonic(), threading.TIMEOUT_MAX))
                for call, (at_s, connection) in list(self._due.items()):
                    if at_s <= time.monotonic():
                        del self._due[call]
                        with suppress(OSError):
                            socket.socket.shutdown(connection, socket.SHUT_RDWR)
                self._wakes_at_s = min((at_s for at_s, _ in self._due.values()), default=math.inf)

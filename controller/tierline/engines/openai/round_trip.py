"""The network's part of a call to a server that does not say how long it worked."""

import math
import threading
import time

import httpx2

from tierline.engines.openai.exchange import Endpoint

_TIMEOUT_S = 3
_LIFETIME_S = 300
# A busy moment only ever adds time, so the least of a few is nearest the truth.
_PROBES = 3


class RoundTrip:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lock = threading.Lock()
        self._stale_at_s = -math.inf
        self._probes_left = 0
        self._times_ms: list[float] = []

    def estimate_ms(self) -> float | None:
        """Makes one probe at most, since an answer waits for it."""
        with self._lock:
            if (now_s := time.monotonic()) > self._stale_at_s:
                self._stale_at_s, self._probes_left = now_s + _LIFETIME_S, _PROBES
            if self._probes_left:
                self._probes_left -= 1
                try:
                    self._times_ms = [*self._times_ms, self._probe_ms()][-_PROBES:]
                except (httpx2.HTTPError, OSError):
                    self._probes_left = 0
            return min(self._times_ms, default=None)

    def _probe_ms(self) -> float:
        """Any status is a round trip."""
        started_s = time.perf_counter()
        self._endpoint.list_models(_TIMEOUT_S)
        return (time.perf_counter() - started_s) * 1000

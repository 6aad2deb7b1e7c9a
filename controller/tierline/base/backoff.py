"""Spaces out the restarts of a process that keeps dying."""

from dataclasses import dataclass

_FIRST_DELAY_S = 1.0
_MAX_DELAY_S = 30.0
_HEALTHY_AFTER_S = 60.0


@dataclass
class Backoff:
    _next_delay_s: float = 0.0

    def delay_s(self, uptime_s: float) -> float:
        """How long to wait after a death: not at all at first, or after a long healthy run."""
        delay_s = 0.0 if uptime_s >= _HEALTHY_AFTER_S else self._next_delay_s
        self._next_delay_s = min(max(2 * delay_s, _FIRST_DELAY_S), _MAX_DELAY_S)
        return delay_s

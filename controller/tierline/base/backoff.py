"""How long to wait before trying again."""

from dataclasses import dataclass

_HEALTHY_AFTER_S = 60


def backoff_s(retry: int, first_s: float, longest_s: float) -> float:
    """It doubles with each retry, counted from 0."""
    return min(first_s * 2.0 ** min(retry, 64), longest_s)


def retry_after_s(header: str | None) -> int:
    """The whole seconds of a `Retry-After`, or 0."""
    return int(header) if header and header.isdecimal() and len(header) < 9 else 0


@dataclass
class Backoff:
    """Spaces out the restarts of a process that keeps dying."""

    _deaths: int = 0

    def delay_s(self, uptime_s: float) -> float:
        """How long to wait after a death: not at all at first, or after a long healthy run."""
        earlier = 0 if uptime_s >= _HEALTHY_AFTER_S else self._deaths
        self._deaths = earlier + 1
        return backoff_s(earlier - 1, 1, 30) if earlier else 0

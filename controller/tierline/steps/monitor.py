"""What a runner knows of the tiers just now, and of how tasks usually go."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tierline_policies.routing.prediction import Leg, Speed


class Monitor:
    """By itself it knows only this process's calls; a runner's also reads the database."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own_calls: Counter[str] = Counter()

    @contextmanager
    def calling(self, tier: str) -> Iterator[None]:
        """Counted here and at once, so that a burst of steps sees the queue that it makes."""
        with self._lock:
            self._own_calls[tier] += 1
        try:
            yield
        finally:
            with self._lock:
                self._own_calls[tier] -= 1

    def calls_in_flight(self, tier: str) -> int:
        return self._own_calls[tier]

    def measurements(self) -> Mapping[str, Speed]:
        return {}

    def usual_steps(self, workflow: str) -> Sequence[Leg]:
        """The steps of a typical recent task, in order."""
        return []

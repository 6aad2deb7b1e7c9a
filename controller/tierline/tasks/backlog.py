"""Whether the queue has room, known without a query for each submission."""

import threading
import time
from contextlib import suppress

from tierline.base.errors import Unavailable
from tierline.db.database import Database

_SOONEST_RECOUNT_S = 1
# So that counting a long queue takes a fiftieth of one connection's time at most.
_REST_PER_COUNT = 50
_LATEST_RECOUNT_S = 30


class Backlog:
    """The last count, plus what this process has accepted since. Others' tasks show late."""

    def __init__(self, database: Database, most_tasks: int) -> None:
        self._database = database
        self.most_tasks = most_tasks
        self._accepted = 0
        self._counted_less_accepted = 0
        self._recount_at_s: float | None = None
        self._counting = threading.Lock()
        self._noting = threading.Lock()

    def is_full(self) -> bool:
        """Raises Unavailable."""
        if self._recount_at_s is None or self._looks_full():
            # A refusal must not rest on an old count.
            self._count_if_due()
        elif self.recount_in_s <= 0 and not self._counting.locked():
            threading.Thread(target=self._count_aside, name="backlog", daemon=True).start()
        return self._looks_full()

    def note_accepted(self) -> None:
        with self._noting:
            self._accepted += 1

    @property
    def recount_in_s(self) -> float:
        return 0 if self._recount_at_s is None else self._recount_at_s - time.monotonic()

    def _looks_full(self) -> bool:
        return self._counted_less_accepted + self._accepted >= self.most_tasks

    def _count_aside(self) -> None:
        # The submission itself reports an outage.
        with suppress(Unavailable):
            self._count_if_due()

    def _count_if_due(self) -> None:
        if self.recount_in_s > 0 or not self._counting.acquire(blocking=False):
            return
        try:
            started_s, accepted = time.monotonic(), self._accepted
            counted = self._database.value(
                "SELECT count(*) FROM tierline.tasks WHERE state = 'queued'"
            )
            self._counted_less_accepted = counted - accepted
            rest_s = min((time.monotonic() - started_s) * _REST_PER_COUNT, _LATEST_RECOUNT_S)
            self._recount_at_s = time.monotonic() + max(rest_s, _SOONEST_RECOUNT_S)
        finally:
            self._counting.release()

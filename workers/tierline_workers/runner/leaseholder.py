"""A runner's threads with their leases: renews them, and ends the process when a task hangs."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tierline.base.errors import Unavailable
from tierline.base.periodic import repeat
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.project.project import Project
from tierline.steps.tool_call import count_abandoned_calls
from tierline.tasks.leases import Leases
from tierline_workers.celery.watchdog import exit_unless_called_again
from tierline_workers.runner.task_runner import TaskRunner
from tierline_workers.runner.task_threads import TaskThreads

log = logging.getLogger(__name__)

_SIGN_OF_LIFE_S = 1
_MOST_ABANDONED_CALLS = 200
_RENEWALS_PER_LEASE = 4
_EXIT_TO_BE_RESTARTED = 75


class Leaseholder:
    def __init__(
        self, project: Project, database: Database, broker: Broker, name: str, purpose: str
    ) -> None:
        self._settings = settings = project.config.runner
        self.leases = Leases(
            database, name, project.catalog.versions(), settings.lease, settings.threads, purpose
        )
        self.stopping = threading.Event()
        self.tasks = TaskRunner(project, database, broker, self.leases, self.stopping)
        self.threads = TaskThreads(self.leases, self.tasks.run, settings.threads, self.stopping)
        self._recycle_at_s: float | None = None

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Leaving waits for the steps in flight."""
        exited = threading.Event()
        self._renew_leases()
        repeat(self._renew_leases, self._settings.lease / _RENEWALS_PER_LEASE, until=exited)
        repeat(self._show_signs_of_life, _SIGN_OF_LIFE_S, until=exited)
        try:
            yield
        finally:
            self.stopping.set()
            self.threads.join()
            exited.set()
            with suppress(Unavailable):
                self.leases.resign()

    def wake_for_queued(self) -> int:
        """Returns for how many tasks."""
        for _ in range(count := self.leases.count_claimable(self.threads.free_threads)):
            self.threads.wake()
        return count

    def _show_signs_of_life(self) -> None:
        exit_unless_called_again(self._settings.step_timeout + self._settings.lease)

    def _renew_leases(self) -> None:
        held = list(self.threads.held)
        healthy = [lease for lease in held if not lease.is_overdue()]
        if len(healthy) < len(held):
            hung = ", ".join(str(lease.task.id) for lease in held if lease not in healthy)
            self._begin_recycling(f"task {hung} is past its step's deadline")
        elif count_abandoned_calls() > _MOST_ABANDONED_CALLS:
            self._begin_recycling("too many tool calls are still running after their timeout")
        if self._recycle_at_s and (not healthy or time.monotonic() > self._recycle_at_s):
            # A thread cannot be killed, and a normal exit would wait for it.
            with suppress(Unavailable):
                self.leases.resign()
            os._exit(_EXIT_TO_BE_RESTARTED)
        self.leases.renew([lease.task.id for lease in healthy])

    def _begin_recycling(self, why: str) -> None:
        if self._recycle_at_s is None:
            log.error("%s; this runner will restart", why)
            self._recycle_at_s = time.monotonic() + self._settings.step_timeout
            self.stopping.set()

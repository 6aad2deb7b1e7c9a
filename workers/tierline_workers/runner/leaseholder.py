"""A runner's threads with their leases: renews them, and ends the process when a task hangs."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tierline.base.errors import Unavailable
from tierline.base.periodic import repeat
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.project.project import Project
from tierline.steps.tool_call import count_abandoned_calls
from tierline.tasks.leases import Lease, Leases
from tierline_workers.celery.watchdog import exit_unless_called_again
from tierline_workers.runner.task_runner import TaskRunner

log = logging.getLogger(__name__)

_SIGN_OF_LIFE_S = 1
_MOST_ABANDONED_CALLS = 200
_RENEWALS_PER_LEASE = 4
_EXIT_TO_BE_RESTARTED = 75


class TaskThreads:
    """Each thread that is woken claims and runs tasks until none is due."""

    def __init__(
        self, leases: Leases, run: Callable[[Lease], None], threads: int, stopping: threading.Event
    ) -> None:
        self._leases = leases
        self._run = run
        self._stopping = stopping
        self._pool = ThreadPoolExecutor(threads, "task")
        self._changed = threading.Condition()
        self._missed_wake_ups = 0
        self._at_work = 0
        self._is_one_alone = False
        self.free_threads = threads
        self.held: set[Lease] = set()

    def wake(self) -> bool:
        """Sets a thread to work. False if none is free to."""
        with self._changed:
            if self._stopping.is_set() or self._is_one_alone or not self.free_threads:
                self._missed_wake_ups += 1
                return False
            self.free_threads -= 1
            self._pool.submit(self._work_until_idle)
            return True

    def join(self) -> None:
        self._pool.shutdown()

    def _work_until_idle(self) -> None:
        while True:
            missed_before = self._missed_wake_ups
            try:
                if self._claim_and_run():
                    continue
            except Unavailable as error:
                log.warning("%s", error)
            except Exception:
                log.exception("a runner's thread failed")
            with self._changed:
                # Tasks may have come just after the claim that found none.
                if self._missed_wake_ups == missed_before:
                    self.free_threads += 1
                    return

    def _claim_and_run(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_one_alone)
            self._at_work += 1
        lease = None
        try:
            if self._stopping.is_set() or (lease := self._leases.claim()) is None:
                return False
            self.held.add(lease)
            (self._run_alone if lease.is_suspect else self._run)(lease)
            return True
        finally:
            self.held.discard(lease)
            with self._changed:
                self._at_work -= 1

    def _run_alone(self, lease: Lease) -> None:
        """So that if it crashes the process again, no other task takes the blame."""
        with self._changed:
            is_its_turn, self._is_one_alone = not self._is_one_alone, True
            missed_before = self._missed_wake_ups
        if not is_its_turn:
            return self._leases.release(lease, "another task must run alone first")
        try:
            while self._at_work > 1:
                if self._stopping.wait(0.05):
                    return self._leases.release(lease, "its runner is stopping")
            self._run(lease)
        finally:
            with self._changed:
                self._is_one_alone = False
                self._changed.notify_all()
                for _ in range(min(self._missed_wake_ups - missed_before, self.free_threads)):
                    self.wake()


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

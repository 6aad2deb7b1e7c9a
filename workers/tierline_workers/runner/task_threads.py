"""A runner's threads. Each one that is woken claims and runs tasks until none is due."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tierline.base.errors import Unavailable
from tierline.tasks.leases import Lease, Leases

log = logging.getLogger(__name__)


class TaskThreads:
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

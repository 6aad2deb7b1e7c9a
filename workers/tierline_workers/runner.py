"""A runner: a Celery worker whose threads claim tasks from Postgres when they are woken."""

import logging
import math
import os
import threading
import time
from contextlib import suppress
from typing import Any

from tierline.broker import SUBMIT, WAKE, Broker
from tierline.config.project import Project
from tierline.errors import Unavailable
from tierline.steps.tool_call import count_abandoned_calls
from tierline.store.database import Database, outlast_outage
from tierline.store.leases import Lease, Leases, sweep, unpark_due_tasks
from tierline.store.submissions import submit_message
from tierline_workers.bookkeeper import keep_books, keep_counters, keep_learning, keep_schedule
from tierline_workers.celery_worker import repeat, run_worker, worker_name
from tierline_workers.span_exporter import SpanExporter
from tierline_workers.task_runner import TaskRunner
from tierline_workers.webhooks import WebhookSender

log = logging.getLogger(__name__)

_SWEEP_S = 1
_OUTBOX_POLL_S = 0.5
_MOST_ABANDONED_CALLS = 200
# Beyond the task threads, so that broker submissions are taken in while all of those are busy.
_INTAKE_THREADS = 2
_RENEWALS_PER_LEASE = 4
_EXIT_TO_BE_RESTARTED = 75


class Runner:
    def __init__(self, project: Project, database: Database, broker: Broker) -> None:
        self._project = project
        self._database = database
        self._broker = broker
        self._settings = project.config.runner
        self._name = worker_name("runner")
        self._leases = Leases(
            database, self._name, project.catalog.versions(), self._settings.lease
        )
        self._stopping = threading.Event()
        self._exited = threading.Event()
        self._tasks = TaskRunner(project, database, broker, self._leases, self._stopping)
        self._senders: list[WebhookSender | SpanExporter] = [
            *(WebhookSender(project, database, name) for name in project.config.webhooks),
            *(SpanExporter(project, database, name) for name in project.config.traces.export),
        ]
        self._free_threads = threading.Semaphore(self._settings.threads)
        self._claiming = threading.Lock()
        self._held: set[Lease] = set()
        self._recycle_at_s: float | None = None
        self._last_reached_s = self._reachable_since_s = time.monotonic()

    def run(self) -> None:
        self._broker.note_start()
        app = self._broker.app

        @app.task(name=WAKE, shared=False)
        def wake() -> None:
            self._work_until_idle()

        # Acknowledged only once it is a row.
        @app.task(name=SUBMIT, shared=False, acks_late=True, bind=True)
        def submit(task: Any, /, *args: Any, **kwargs: Any) -> None:
            is_one_argument = len(args) == 1 and not kwargs
            message = args[0] if is_one_argument else kwargs | ({"args": args} if args else {})
            # Where OpenTelemetry's Celery instrumentation puts the producer's trace.
            if isinstance(message, dict) and task.request.get("traceparent"):
                message = {n: task.request.get(n) for n in ("traceparent", "tracestate")} | message
            self._take_in(message)

        self._renew_leases()
        repeat(self._renew_leases, self._settings.lease / _RENEWALS_PER_LEASE, until=self._exited)
        try:
            run_worker(
                app,
                on_ready=self._start_sweeping,
                on_stop=self._stop,
                hostname=self._name,
                queues=[WAKE, SUBMIT],
                pool_cls="threads",
                concurrency=self._settings.threads + _INTAKE_THREADS,
            )
        finally:
            self._exited.set()
            with suppress(Unavailable):
                self._leases.resign()

    def _start_sweeping(self) -> None:
        log.info("runner is ready, with workflows %s", self._project.catalog.versions())
        repeat(self._sweep, _SWEEP_S, until=self._stopping)
        keep_books(self._database, self._broker, self._project.config, until=self._stopping)
        keep_counters(self._database, self._broker, self._project, until=self._stopping)
        keep_learning(self._database, self._project, self._tasks.engines, until=self._stopping)
        keep_schedule(self._database, self._broker, self._project, until=self._stopping)
        for sender in self._senders:
            repeat(sender.send_due, _OUTBOX_POLL_S, until=self._stopping)

    def _stop(self) -> None:
        self._stopping.set()
        log.info("runner is stopping, once its steps in flight have finished")

    def _take_in(self, message: Any) -> None:
        if outlast_outage(lambda: submit_message(self._database, self._project, message), math.inf):
            self._broker.wake_runners()
        else:
            log.warning("refused a broker message; `tierline list --refused` says why")

    def _work_until_idle(self) -> None:
        # With every thread busy the wake-up is not needed: each claims again when it finishes.
        if not self._free_threads.acquire(blocking=False):
            return
        try:
            while not self._stopping.is_set() and self._claim_and_run():
                pass
        except Unavailable as error:
            log.warning("%s", error)
        finally:
            self._free_threads.release()

    def _claim_and_run(self) -> bool:
        with self._claiming:
            lease = None if self._stopping.is_set() else self._leases.claim()
            if lease is None:
                return False
            self._held.add(lease)
            if lease.is_suspect:
                # Alone, so that if it crashes the process again no other task takes the blame.
                while len(self._held) > 1 and not self._stopping.wait(0.05):
                    pass
                self._run(lease)
                return True
        self._run(lease)
        return True

    def _run(self, lease: Lease) -> None:
        try:
            self._tasks.run(lease)
        finally:
            self._held.discard(lease)

    def _renew_leases(self) -> None:
        held = list(self._held)
        healthy = [lease for lease in held if not lease.is_overdue()]
        if len(healthy) < len(held):
            hung = ", ".join(str(lease.task.id) for lease in held if lease not in healthy)
            self._begin_recycling(f"task {hung} is past its step's deadline")
        elif count_abandoned_calls() > _MOST_ABANDONED_CALLS:
            self._begin_recycling("too many tool calls are still running after their timeout")
        if self._recycle_at_s and (not healthy or time.monotonic() > self._recycle_at_s):
            # A thread cannot be killed, and a normal exit would wait for it.
            with suppress(Unavailable):
                self._leases.resign()
            os._exit(_EXIT_TO_BE_RESTARTED)
        self._leases.renew([lease.task.id for lease in healthy])

    def _begin_recycling(self, why: str) -> None:
        if self._recycle_at_s is None:
            log.error("%s; this runner will restart", why)
            self._recycle_at_s = time.monotonic() + self._settings.step_timeout
            self._stopping.set()

    def _sweep(self) -> None:
        unpark_due_tasks(self._database)
        now_s = time.monotonic()
        if now_s - self._last_reached_s > max(self._settings.lease / 2, 2 * _SWEEP_S):
            self._reachable_since_s = now_s
        self._last_reached_s = now_s
        # After an outage every lease looks lapsed. Live runners need time to renew and settle.
        if now_s - self._reachable_since_s >= self._settings.lease * 3 / 4:
            sweep(self._database)
        if (free := self._settings.threads - len(self._held)) > 0:
            self._broker.wake_runners(self._leases.count_claimable(free))

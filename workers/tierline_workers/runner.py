"""A runner: a Celery worker that takes in messages, and wakes its crew to claim tasks."""

import logging
import math
import os
import threading
import time
from contextlib import suppress
from typing import Any

from tierline.broker import BROKER_ERRORS, SUBMIT, WAKE, Broker
from tierline.config.project import Project
from tierline.errors import Unavailable
from tierline.garbage import collect_by_the_clock
from tierline.steps.tool_call import count_abandoned_calls
from tierline.store.broker_messages import refuse_message, submit_message
from tierline.store.database import Database, outlast_outage
from tierline.store.leases import Leases, sweep, unpark_due_tasks
from tierline_workers.acks import outlast_lost_acks
from tierline_workers.bookkeeper import keep_books, keep_counters, keep_learning, keep_schedule
from tierline_workers.celery_worker import repeat, run_worker, worker_name
from tierline_workers.crew import Crew
from tierline_workers.span_exporter import SpanExporter
from tierline_workers.task_runner import TaskRunner
from tierline_workers.unreadable import set_aside_unreadable
from tierline_workers.watchdog import exit_unless_called_again
from tierline_workers.webhooks import WebhookSender

log = logging.getLogger(__name__)

_SWEEP_S = 1
_OUTBOX_POLL_S = 0.5
_MOST_ABANDONED_CALLS = 200
_INTAKE_THREADS = 4
_MOST_PASSES = 8
_RENEWALS_PER_LEASE = 4
_EXIT_TO_BE_RESTARTED = 75
_REFUSED = "refused a broker message; `tierline list --refused` says why"


class Runner:
    def __init__(self, project: Project, database: Database, broker: Broker) -> None:
        self._project = project
        self._database = database
        self._broker = broker
        self._settings = project.config.runner
        self._name = worker_name("runner")
        self._leases = Leases(
            database,
            self._name,
            project.catalog.versions(),
            self._settings.lease,
            self._settings.threads,
        )
        self._stopping = threading.Event()
        self._exited = threading.Event()
        self._tasks = TaskRunner(project, database, broker, self._leases, self._stopping)
        self._senders: list[WebhookSender | SpanExporter] = [
            *(WebhookSender(project, database, name) for name in project.config.webhooks),
            *(SpanExporter(project, database, name) for name in project.config.traces.export),
        ]
        self._crew = Crew(self._leases, self._tasks.run, self._settings.threads, self._stopping)
        self._others_have_room = False
        self._recycle_at_s: float | None = None
        self._last_reached_s = self._reachable_since_s = time.monotonic()

    def run(self) -> None:
        self._broker.note_start()
        outlast_lost_acks()
        app = self._broker.app
        set_aside_unreadable(app, self._refuse)

        @app.task(name=WAKE, shared=False)
        def wake(passes: str = "0", **newer: str) -> None:
            self._wake(int(passes))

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
        repeat(self._show_signs_of_life, _SWEEP_S, until=self._exited)
        try:
            run_worker(
                app,
                on_ready=self._start_sweeping,
                on_stop=self._stop,
                hostname=self._name,
                queues=[WAKE, SUBMIT],
                pool_cls="threads",
                concurrency=_INTAKE_THREADS,
                prefetch_multiplier=16,
            )
        finally:
            self._stopping.set()
            self._crew.join()
            self._exited.set()
            with suppress(Unavailable):
                self._leases.resign()

    def _start_sweeping(self) -> None:
        log.info("runner is ready, with workflows %s", self._project.catalog.versions())
        collect_by_the_clock()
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
            self._wake()
        else:
            log.warning(_REFUSED)

    def _refuse(self, message: Any, reason: str) -> None:
        try:
            refuse_message(self._database, message, reason)
            log.warning(_REFUSED)
        except Unavailable as error:
            log.warning("dropped a broker message (%s), and %s", reason, error)

    def _show_signs_of_life(self) -> None:
        exit_unless_called_again(self._settings.step_timeout + self._settings.lease)

    def _wake(self, passes: int = 0) -> None:
        """A busy runner passes the wake-up on. If all are busy, the first to finish claims."""
        if not self._crew.wake() and self._others_have_room and passes < _MOST_PASSES:
            with suppress(*BROKER_ERRORS):
                self._broker.send(WAKE, WAKE, passes=str(passes + 1))

    def _renew_leases(self) -> None:
        held = list(self._crew.held)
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
        for _ in range(self._leases.count_claimable(self._crew.free_threads)):
            self._crew.wake()
        self._others_have_room = self._leases.others_have_room()

"""A runner: a Celery worker that takes in messages, and wakes its threads to claim tasks."""

import logging
import math
import time
from contextlib import suppress
from typing import Any

from tierline.base.gc_tuning import collect_by_the_clock
from tierline.base.periodic import repeat
from tierline.db.broker import BROKER_ERRORS, SUBMIT, WAKE, Broker
from tierline.db.database import Database, outlast_outage
from tierline.evals.schedule import keep_evals
from tierline.project.project import Project
from tierline.server.startup import require_tiers_in_force
from tierline.tasks.leases import sweep
from tierline.tasks.submissions import refuse_message, submit_message
from tierline_workers.celery.worker import run_worker, use_own_transport, worker_name
from tierline_workers.runner.eval_runner import EvalProcess
from tierline_workers.runner.leaseholder import Leaseholder
from tierline_workers.runner.span_exporter import SpanExporter
from tierline_workers.runner.upkeep import keep_books, keep_counters, keep_learning
from tierline_workers.runner.webhooks import WebhookSender

log = logging.getLogger(__name__)

_SWEEP_S = 1
_EVALS_S = 2
_OUTBOX_POLL_S = 0.5
_INTAKE_THREADS = 4
_MOST_PASSES = 8
_REFUSED = "refused a broker message; `tierline list --refused` says why"


class Runner:
    def __init__(self, project: Project, database: Database, broker: Broker) -> None:
        require_tiers_in_force(database, project)
        self._project = project
        self._database = database
        self._broker = broker
        self._settings = project.config.runner
        self._name = worker_name("runner")
        self._holder = Leaseholder(project, database, broker, self._name, "serve")
        self._stopping = self._holder.stopping
        self._evals = EvalProcess(project, self._holder.leases, self._stopping)
        self._senders: list[WebhookSender | SpanExporter] = [
            *(WebhookSender(project, database, name) for name in project.config.webhooks),
            *(SpanExporter(project, database, name) for name in project.config.traces.export),
        ]
        self._others_have_room = False
        self._last_reached_s = self._reachable_since_s = time.monotonic()

    def run(self) -> None:
        self._broker.note_start()
        app = self._broker.app
        use_own_transport(app, self._refuse)

        @app.task(name=WAKE, shared=False)
        def wake(passes: str = "0") -> None:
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

        with self._holder.at_work():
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
        self._evals.stop(wait=True)

    def _start_sweeping(self) -> None:
        log.info("runner is ready, with workflows %s", self._project.catalog.versions())
        collect_by_the_clock()
        repeat(self._sweep, _SWEEP_S, until=self._stopping)
        repeat(self._evals.start_if_needed, _SWEEP_S, until=self._stopping)
        keep_books(self._database, self._broker, self._project.config, until=self._stopping)
        keep_counters(self._database, self._broker, self._project, until=self._stopping)
        keep_learning(
            self._database, self._project, self._holder.tasks.engines, until=self._stopping
        )
        repeat(keep_evals, _EVALS_S, self._stopping, self._database, self._broker, self._project)
        for sender in self._senders:
            repeat(sender.send_due, _OUTBOX_POLL_S, until=self._stopping)

    def _stop(self) -> None:
        self._stopping.set()
        self._evals.stop(wait=False)
        log.info("runner is stopping, once its steps in flight have finished")

    def _take_in(self, message: Any) -> None:
        if outlast_outage(lambda: submit_message(self._database, self._project, message), math.inf):
            self._wake()
        else:
            log.warning(_REFUSED)

    def _refuse(self, message: Any, reason: str) -> None:
        # It has left Redis, so this is its only record.
        outlast_outage(lambda: refuse_message(self._database, message, reason), math.inf)
        log.warning(_REFUSED)

    def _wake(self, passes: int = 0) -> None:
        """A busy runner passes the wake-up on. If all are busy, the first to finish claims."""
        if not self._holder.threads.wake() and self._others_have_room and passes < _MOST_PASSES:
            with suppress(*BROKER_ERRORS):
                self._broker.send(WAKE, WAKE, passes=str(passes + 1))

    def _sweep(self) -> None:
        self._database.call("unpark_due_tasks")
        now_s = time.monotonic()
        if now_s - self._last_reached_s > max(self._settings.lease / 2, 2 * _SWEEP_S):
            self._reachable_since_s = now_s
        self._last_reached_s = now_s
        # After an outage every lease looks lapsed. Live runners need time to renew and settle.
        if now_s - self._reachable_since_s >= self._settings.lease * 3 / 4:
            sweep(self._database)
        self._holder.wake_for_queued()
        self._others_have_room = self._holder.leases.others_have_room()

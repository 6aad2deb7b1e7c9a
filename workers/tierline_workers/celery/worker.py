"""Starts a Celery worker in this process."""

import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps, signals
from celery.exceptions import SecurityWarning


def worker_name(role: str) -> str:
    return f"{role}-{os.getpid()}@{socket.gethostname()}"


def run_worker(
    app: Celery, *, on_ready: Callable[[], None], on_stop: Callable[[], None], **options: Any
) -> None:
    """Returns once SIGTERM or Ctrl-C has stopped it and its tasks have ended."""
    was_asked_to_stop = threading.Event()
    signals.worker_shutting_down.connect(lambda **_: was_asked_to_stop.set(), weak=False)
    signals.worker_ready.connect(lambda **_: on_ready(), weak=False)
    signals.worker_shutting_down.connect(lambda **_: on_stop(), weak=False)
    # With a receiver here, Celery leaves logging and standard output as they are.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # Celery's warning against root is about pickle, which is never accepted.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    app.set_current()
    app.set_default()
    worker_class: Any = app.Worker
    worker = worker_class(
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
        redirect_stdouts=False,
        **options,
    )
    worker.start()
    if not was_asked_to_stop.is_set():
        sys.exit("Error: the Celery worker failed, for the reason above; start it again")


def stop_worker() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def between_tasks(app: Celery, queue: str, wants_more: Callable[[], bool], every_s: float) -> None:
    """The worker's own thread calls `wants_more`, and leaves `queue` alone while it is false."""

    class Intake(bootsteps.StartStopStep):
        """Started again with each new connection to Redis."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        _ticking: Any = None

        def start(self, consumer: Any) -> None:
            self._ticking = consumer.timer.call_repeatedly(every_s, self._tick, (consumer,))

        def stop(self, consumer: Any) -> None:
            if self._ticking:
                self._ticking.cancel()

        shutdown = stop

        def _tick(self, consumer: Any) -> None:
            is_taking = consumer.task_consumer.consuming_from(queue)
            if wants_more() != is_taking:
                (consumer.cancel_task_queue if is_taking else consumer.add_task_queue)(queue)

    app.steps["consumer"].add(Intake)

"""A runner's child process for evals' tasks, which lives only while there are any.

No tool acts in it, or in what it starts, and it shares no thread, queue or pool with production.
"""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil

from tierline.base.backoff import Backoff
from tierline.base.errors import Unavailable
from tierline.base.worker_commands import PURPOSE, worker_command
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.local import processes
from tierline.project.project import Project
from tierline.tasks.leases import Leases
from tierline_workers.celery.watchdog import exit_unless_called_again
from tierline_workers.celery.worker import worker_name
from tierline_workers.runner.leaseholder import Leaseholder

_POLL_S = 0.2
# Long enough to serve an eval's next target too.
_LONGEST_IDLE_S = 5
_RUNNERS_PID = "TIERLINE_RUNNER_PID"


class EvalProcess:
    """The runner's side."""

    def __init__(self, project: Project, leases: Leases, stopping: threading.Event) -> None:
        self._command = worker_command("evals", project.path)
        self._leases = leases
        self._stopping = stopping
        self._child: subprocess.Popen[bytes] | None = None
        self._backoff = Backoff()
        self._started_s = 0.0

    def start_if_needed(self) -> None:
        if self._child:
            if (status := self._child.poll()) is None:
                return
            self._child = None
            if status:
                self._stopping.wait(self._backoff.delay_s(time.monotonic() - self._started_s))
        if self._leases.count_claimable(1, "eval") and not self._stopping.is_set():
            env = os.environ | {PURPOSE: "eval", _RUNNERS_PID: str(os.getpid())}
            self._started_s = time.monotonic()
            self._child = subprocess.Popen(self._command, env=env)

    def stop(self, *, wait: bool) -> None:
        if child := self._child:
            child.terminate()
            if wait:
                child.wait()


def run_evals(project: Project, database: Database, broker: Broker) -> None:
    """The child's side. Returns when it is idle or told to stop, or its runner has gone."""
    holder = Leaseholder(project, database, broker, worker_name("evals"), "eval")
    signals_heard: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: signals_heard.append(number))
    # Or a child that a workflow forks would not hear `terminate`.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    busy_s = time.monotonic()
    with holder.at_work():
        while not signals_heard and str(os.getppid()) == os.environ[_RUNNERS_PID]:
            with suppress(Unavailable):
                if holder.wake_for_queued() or holder.threads.held:
                    busy_s = time.monotonic()
            if time.monotonic() - busy_s > _LONGEST_IDLE_S or holder.stopping.wait(_POLL_S):
                break
    # What the workflows started would pile up from eval to eval, or keep this process alive.
    processes.kill(psutil.Process().children(recursive=True))
    exit_unless_called_again(0)

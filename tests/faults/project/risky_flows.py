"""Workflows that harm their runner. The runner that is never killed does not have them."""

import ctypes
import signal
import threading
import time

from flows import follow
from notes import note

from tierline import Run, workflow

risky = workflow(name="risky")(follow)


def die_at_zero(number: int) -> None:
    time.sleep(0.02 if number else 0.2)
    if number:
        return
    note("loss")
    signal.raise_signal(signal.SIGKILL)


@workflow
def killer(run: Run, job: dict) -> None:
    follow(run, job)
    # Its other branches get on in every run, which must not hide it.
    run.map("all", lambda run, n: run.call(die_at_zero, n), range(200), concurrency=2)


@workflow
def hanger(run: Run, job: dict) -> None:
    follow(run, job)
    threading.Event().wait()


@workflow
def wedger(run: Run, job: dict) -> None:
    follow(run, job)
    note("loss")
    # It keeps the GIL, as a runaway regular expression would, but burns no core.
    ctypes.PyDLL(None).sleep(10**6)

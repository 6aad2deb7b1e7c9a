"""Workflows that harm their runner. The runner that is never killed does not have them."""

import signal
import threading

from flows import follow
from notes import note

from tierline import Run, workflow

risky = workflow(name="risky")(follow)


def die() -> None:
    note("loss")
    signal.raise_signal(signal.SIGKILL)


@workflow
def killer(run: Run, job: dict) -> None:
    follow(run, job)
    run.call(die)


@workflow
def hanger(run: Run, job: dict) -> None:
    follow(run, job)
    threading.Event().wait()

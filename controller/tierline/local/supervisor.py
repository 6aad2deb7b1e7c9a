"""Keeps a project's workers and API running, and stops them all at the end."""

import signal
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from tierline.base.state_dir import prepare_state_dir
from tierline.local.children import Children, Command
from tierline.local.logs import Log, Say
from tierline.local.service import Service
from tierline.local.signals import uninterrupted


class Supervisor:
    """A context manager: entering ends what a killed run left, leaving stops every child."""

    def __init__(self, state_dir: Path, say: Say) -> None:
        self._state_dir = state_dir.resolve()
        self._say = say
        self._children = Children(self._state_dir / "processes.json")
        self._services: list[Service] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        prepare_state_dir(self._state_dir)
        taken_over = self._children.taken_over("supervisor.lock", "this project's Tierline")
        if self._cleanup.enter_context(taken_over):
            self._say("Stopped the processes that an earlier run left behind")
        self._cleanup.callback(self.stop)
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def start(self, name: str, argv: list[str], *, env: Mapping[str, str], cwd: Path) -> None:
        """Start a child with exactly this environment, appending its output to logs/NAME.log."""
        log = Log(self._state_dir / "logs" / f"{name}.log")
        service = Service(name, lambda: Command(argv, env, cwd), log, self._children, self._say)
        service.start()
        self._services.append(service)

    def revive(self) -> None:
        for service in self._services:
            service.revive()

    def exited(self) -> dict[str, str]:
        """The last log line of each child that is now dead, by name."""
        return {each.name: each.log.last_line() for each in self._services if each.pid is None}

    def logged(self, mark: str) -> dict[str, str]:
        """What follows `mark` in each child's last line that has it, by name."""
        lines = {each.name: each.log.last_line(mark) for each in self._services}
        return {name: line.partition(mark)[2] for name, line in lines.items() if mark in line}

    def stop(self, grace_s: float = 10) -> None:
        """SIGTERM to every child, then SIGKILL to what is left. Ctrl-C cuts the grace short."""
        with uninterrupted() as waiting:
            self._services.clear()
            self._children.end_all(grace_s, hurry=lambda: signal.SIGINT in waiting)

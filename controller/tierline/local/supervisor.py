"""Keeps a project's workers and API running, and stops them all at the end."""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tierline.base.backoff import Backoff
from tierline.base.errors import ConfigError
from tierline.base.state_dir import prepare_state_dir
from tierline.local.children import Child, Children, Command
from tierline.local.logs import Log
from tierline.local.signals import uninterrupted


@dataclass
class _Service:
    command: Command
    log: Log
    child: Child
    backoff: Backoff = field(default_factory=Backoff)
    restart_at_s: float | None = None


class Supervisor:
    """A context manager: entering ends what a killed run left, leaving stops every child."""

    def __init__(self, state_dir: Path, say: Callable[[str], None]) -> None:
        self._state_dir = state_dir.resolve()
        self._say = say
        self._children = Children(self._state_dir / "processes.json")
        self._services: dict[str, _Service] = {}
        self._guard = threading.RLock()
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
        with self._guard:
            if name in self._services:
                raise ValueError(f"a child called {name!r} was already started")
            command = Command(list(argv), dict(env), cwd)
            log = Log(self._state_dir / "logs" / f"{name.replace('/', '-')}.log")
            self._services[name] = _Service(command, log, self._children.spawn(command, log))

    def revive(self) -> None:
        """Restart children that exited, less and less often if they keep on. Call it often."""
        with self._guard:
            for name, service in self._services.items():
                if service.restart_at_s is None and not service.child.alive:
                    self._bury(name, service)
                if service.restart_at_s is not None and time.monotonic() >= service.restart_at_s:
                    self._restart(name, service)

    def exited(self) -> dict[str, str]:
        """The last log line of each child that is now dead, by name."""
        with self._guard:
            return {
                name: service.log.last_line()
                for name, service in self._services.items()
                if not service.child.alive
            }

    def logged(self, mark: str) -> dict[str, str]:
        """What follows `mark` in each child's last line that has it, by name."""
        with self._guard:
            lines = {name: service.log.last_line(mark) for name, service in self._services.items()}
        return {name: line.partition(mark)[2] for name, line in lines.items() if mark in line}

    def stop(self, grace_s: float = 10) -> None:
        """SIGTERM to every child, then SIGKILL to what is left. Ctrl-C cuts the grace short."""
        with uninterrupted() as waiting, self._guard:
            self._services.clear()
            self._children.end_all(grace_s, hurry=lambda: signal.SIGINT in waiting)

    def _bury(self, name: str, service: _Service) -> None:
        self._children.end([service.child], grace_s=0)
        delay_s = service.backoff.delay_s(service.child.uptime_s)
        service.restart_at_s = time.monotonic() + delay_s
        status = service.child.popen.returncode or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        line = service.log.last_line()
        when = f" in {delay_s:.0f} s" if delay_s else ""
        self._say(f"{name} {how} ({line}); restarting it{when} (log: {service.log.path})")

    def _restart(self, name: str, service: _Service) -> None:
        try:
            service.child = self._children.spawn(service.command, service.log)
            service.restart_at_s = None
        except (ConfigError, OSError) as error:
            self._say(f"{name} could not be restarted: {error}")
            service.restart_at_s = time.monotonic() + service.backoff.delay_s(0)

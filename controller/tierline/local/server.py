"""What a private Postgres and a private Redis have in common: start, watch, stop."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from tierline.base.backoff import Backoff
from tierline.base.errors import TierlineError, Unavailable
from tierline.local import programs
from tierline.local.account import Account
from tierline.local.children import Child, Children, Command
from tierline.local.endpoints import endpoint_path, is_free, settle_endpoint
from tierline.local.logs import Log
from tierline.local.signals import uninterrupted

_READY_TIMEOUT_S = 300  # Recovery after a crash replays a log, which can be long.
_STOP_GRACE_S = 30


@dataclass(frozen=True)
class Site:
    """What a project's servers share."""

    data_dir: Path
    logs_dir: Path
    account: Account | None
    children: Children
    say: Callable[[str], None]
    guard: threading.RLock = field(default_factory=threading.RLock)


class Server(ABC):
    kind: ClassVar[programs.Kind]

    def __init__(self, site: Site) -> None:
        """Get the program, which may mean installing it, and choose the port."""
        name = self.kind.name.lower()
        self._site = site
        self._dir = site.data_dir / name
        self._log = Log(site.logs_dir / f"{name}.log")
        self._child: Child | None = None
        self._wanted = False
        self._backoff = Backoff()
        self._retry_at_s = 0.0
        install_log = Log(site.logs_dir / "install.log")
        self._program = programs.obtain(
            self.kind, self._required_major(), site.children, install_log, site.say
        ).path
        self._clear_remains()
        self._endpoint = settle_endpoint(endpoint_path(site.data_dir, name))

    @property
    @abstractmethod
    def url(self) -> str: ...

    @property
    def pid(self) -> int | None:
        """The server's pid while it runs."""
        child = self._child
        return child.popen.pid if child and child.alive else None

    def start(self) -> None:
        """Start the server, unless it runs, and wait until it takes connections."""
        with self._site.guard:
            if self.pid is None:
                self._end()
                self._launch()
            self._wanted = True

    def stop(self) -> None:
        """Stop the server. `revive` leaves it alone until the next `start`."""
        with self._site.guard, uninterrupted():
            self._wanted = False
            self._end()

    def revive(self) -> None:
        """Restart the server if it died. A failure is reported and tried again later."""
        with self._site.guard:
            if not self._wanted or self.pid is not None:
                return
            if self._child:
                self._site.say(f"{self.kind.name} died; restarting it (log: {self._log.path})")
                self._retry_at_s = time.monotonic() + self._backoff.delay_s(self._child.uptime_s)
                self._end()
            if time.monotonic() >= self._retry_at_s:
                try:
                    self._launch()
                except (TierlineError, OSError) as error:
                    self._site.say(str(error))
                    self._retry_at_s = time.monotonic() + self._backoff.delay_s(0)

    def _launch(self) -> None:
        name, port = self.kind.name, self._endpoint.port
        if not is_free(port):
            raise Unavailable(
                f"another program took {name}'s port, {port}; "
                "stop that program, or restart Tierline to move to a new port"
            )
        self._prepare()
        child = self._child = self._site.children.spawn(self._command(), self._log)
        try:
            while not self._is_ready(child.popen.pid):
                if not child.alive:
                    raise self._failure("did not start")
                if child.uptime_s > _READY_TIMEOUT_S:
                    raise self._failure(f"was not ready after {_READY_TIMEOUT_S} s")
                time.sleep(0.02)
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        if self._child:
            self._site.children.end([self._child], _STOP_GRACE_S)
            self._child = None
            self._clear_remains()

    def _failure(self, what: str) -> Unavailable:
        cause = self._log.last_line("FATAL", "PANIC", "error:")
        return Unavailable(f"{self.kind.name} {what} ({cause}); see {self._log.path}")

    def _as_server(self, argv: Sequence[str | Path], cwd: Path, stdin: str = "") -> Command:
        # Little of ours: a server has no use for API keys, and PG* variables would steer it.
        env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return Command(argv, env | {"LC_ALL": "C"}, cwd, stdin, self._site.account, umask=0o077)

    def _required_major(self) -> int | None:
        """The only major version that can read the existing data, if that matters."""
        return None

    def _clear_remains(self) -> None:  # noqa: B027
        """Remove whatever a killed server left that would stop the next."""

    @abstractmethod
    def _prepare(self) -> None:
        """Create the server's folder, if this is its first start."""

    @abstractmethod
    def _command(self) -> Command: ...

    @abstractmethod
    def _is_ready(self, pid: int) -> bool:
        """Read from the server's own files, since whoever answers on a port may be another."""

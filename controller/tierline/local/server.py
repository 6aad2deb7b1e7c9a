"""What a private Postgres and a private Redis have in common: start, watch, stop."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tierline.base.errors import Unavailable
from tierline.local import programs
from tierline.local.account import Account
from tierline.local.children import Children, Command
from tierline.local.endpoints import is_free, settle_endpoint
from tierline.local.logs import Log, Say
from tierline.local.service import Service
from tierline.local.signals import uninterrupted

_READY_TIMEOUT_S = 300  # Recovery after a crash replays a log, which can be long.


@dataclass(frozen=True)
class Site:
    """What a project's servers share."""

    data_dir: Path
    logs_dir: Path
    account: Account | None
    children: Children
    say: Say


class Server(Service, ABC):
    kind: ClassVar[programs.Kind]

    def __init__(self, site: Site) -> None:
        """Get the program, which may mean installing it, and choose the port."""
        name = self.kind.name
        log = Log(site.logs_dir / f"{name.lower()}.log")
        super().__init__(name, self._command, log, site.children, site.say)
        self._site = site
        self._dir = site.data_dir / name.lower()
        install_log = Log(site.logs_dir / "install.log")
        self._program = programs.obtain(
            self.kind, self._required_major(), site.children, install_log, site.say
        )
        self._clear_remains()
        self._endpoint = settle_endpoint(site.data_dir, name)

    @property
    @abstractmethod
    def url(self) -> str: ...

    def start(self) -> None:
        """Returns once it takes connections."""
        if not is_free(port := self._endpoint.port):
            raise Unavailable(
                f"another program took {self.name}'s port, {port}; "
                "stop that program, or restart Tierline to move to a new port"
            )
        self._prepare()
        super().start()
        child = self._child
        assert child
        try:
            while not self._is_ready(child.popen.pid):
                if not child.alive:
                    raise self._failure("did not start")
                if child.uptime_s > _READY_TIMEOUT_S:
                    raise self._failure(f"was not ready after {_READY_TIMEOUT_S} s")
                time.sleep(0.02)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        with uninterrupted():
            super().stop()
            self._clear_remains()

    def _failure(self, what: str) -> Unavailable:
        cause = self.log.last_line("FATAL", "PANIC", "error:")
        return Unavailable(f"{self.name} {what} ({cause}); see {self.log.path}")

    def _as_server(self, argv: Sequence[str | Path], cwd: Path, stdin: str = "") -> Command:
        # Little of ours: a server has no use for API keys, and PG* variables would steer it.
        env = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return Command(argv, env | {"LC_ALL": "C"}, cwd, stdin, self._site.account, umask=0o077)

    def _required_major(self) -> int | None:
        """The only major version that can read the existing data, if that matters."""
        return None

    def _clear_remains(self) -> None:
        """Remove whatever a killed server left that would stop the next."""

    @abstractmethod
    def _prepare(self) -> None:
        """Create the server's folder, if this is its first start."""

    @abstractmethod
    def _command(self) -> Command: ...

    @abstractmethod
    def _is_ready(self, pid: int) -> bool:
        """Read from the server's own files, since whoever answers on a port may be another."""

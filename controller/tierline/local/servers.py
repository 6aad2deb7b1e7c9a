"""A project's private Postgres and Redis, started and stopped together."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from tierline.base.errors import ConfigError, Unavailable, one_line
from tierline.base.state_dir import prepare_state_dir
from tierline.local import datadir, programs
from tierline.local.account import server_account
from tierline.local.children import Children
from tierline.local.endpoints import read_endpoint
from tierline.local.logs import Say
from tierline.local.postgres import PostgresServer
from tierline.local.redis import RedisServer
from tierline.local.server import Server, Site
from tierline.local.signals import uninterrupted

_LOCK = ("servers.lock", "a Tierline that uses this data")


class PrivateServers:
    """Real servers on loopback, behind passwords, whose data outlives a restart.

    Entering waits for them. If that fails, nothing is left running.
    """

    postgres: Server
    redis: Server

    def __init__(
        self,
        state_dir: Path,
        *,
        postgres: bool = True,
        redis: bool = True,
        say: Say = lambda line: None,
    ) -> None:
        self._state_dir = state_dir
        self._say = say
        self._wants_postgres, self._wants_redis = postgres, redis
        self._running: list[Server] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            if self._wants_postgres or self._wants_redis:
                self._start()
        except BaseException as error:
            self.__exit__()
            if isinstance(error, OSError):
                raise Unavailable(
                    f"cannot set up the servers' data ({one_line(error)}); "
                    "check that folder's permissions and free space"
                ) from error
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with uninterrupted():
            self._running = []
            self._cleanup.close()

    @property
    def database_url(self) -> str:
        return self.postgres.url

    @property
    def broker_url(self) -> str:
        return self.redis.url

    def revive(self) -> None:
        """Restart, on the same port, any server that died. Call it about once a second."""
        for server in self._running:
            server.revive()

    def _start(self) -> None:
        state_dir = prepare_state_dir(self._state_dir)
        account = server_account(self._say)
        data_dir = datadir.prepare_data_dir(state_dir, account, self._say)
        children = Children(data_dir / "processes.json")
        if self._cleanup.enter_context(children.taken_over(*_LOCK)):
            self._say("Stopped the servers that an earlier run left behind")
        datadir.claim(data_dir, state_dir)
        if account:
            self._say(f"Running as root, so this project's data is in {data_dir}")
        site = Site(data_dir, state_dir / "logs", account, children, self._say)
        if self._wants_postgres:
            self.postgres = self._started(PostgresServer(site))
        if self._wants_redis:
            self.redis = self._started(RedisServer(site))

    def _started(self, server: Server) -> Server:
        self._cleanup.callback(server.stop)
        server.start()
        self._running.append(server)
        return server


def external_url(state_dir: Path, kind: programs.Kind) -> str | None:
    """Of the user's own server, if the environment names one.

    After `export $(tierline env)` it names the private one, which is still Tierline's to start.
    """
    url = os.environ.get(kind.url_variable)
    return url if url and not is_private_url(state_dir, kind, url) else None


def is_private_url(state_dir: Path, kind: programs.Kind, url: str) -> bool:
    """By password, since the port may have changed."""
    data_dir = datadir.find_data_dir(state_dir)
    endpoint = read_endpoint(data_dir, kind.name) if data_dir else None
    return endpoint is not None and f":{endpoint.password}@" in url


def discard(state_dir: Path) -> None:
    """Delete the data of a stopped project, wherever it lies. Its logs are kept."""
    if data_dir := datadir.find_data_dir(state_dir):
        with Children(data_dir / "processes.json").taken_over(*_LOCK):
            try:
                shutil.rmtree(data_dir)
            except OSError as error:
                raise ConfigError(
                    f"cannot delete {data_dir} ({one_line(error)}); delete it by hand"
                ) from error
    datadir.forget(state_dir)

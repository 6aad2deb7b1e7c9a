"""A project's private Postgres."""

import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tierline.base.errors import ConfigError
from tierline.base.state_dir import write_private
from tierline.local import processes, programs
from tierline.local.account import hand_over
from tierline.local.children import Command
from tierline.local.endpoints import HOST, Endpoint, read_endpoint
from tierline.local.server import Server

_NAME = "tierline"  # Of the role and of the database.
_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": "200",
    "fsync": "on",
    "timezone": "UTC",
    # An error's DETAIL and CONTEXT quote rows, and no erasure reaches a log.
    "log_error_verbosity": "terse",
}
_PID_FILE_STATUS_LINE = 7


def data_major(data_dir: Path | None) -> int | None:
    """The major version of Postgres that made a project's data, if it has any."""
    if not (data_dir and (data_dir / "postgres").exists()):
        return None
    path = data_dir / "postgres" / "PG_VERSION"
    try:
        return int(path.read_text())
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} is missing or damaged; restore it, or delete {path.parent} to start afresh"
        ) from error


def remembered_url(data_dir: Path | None) -> str | None:
    """Where a project's Postgres last listened, if it has any data."""
    endpoint = data_dir and read_endpoint(data_dir, programs.POSTGRES.name)
    return _url_of(endpoint) if endpoint and data_major(data_dir) else None


def _url_of(endpoint: Endpoint) -> str:
    return f"postgresql://{_NAME}:{endpoint.password}@{HOST}:{endpoint.port}/{_NAME}"


class PostgresServer(Server):
    kind = programs.POSTGRES

    @property
    def url(self) -> str:
        return _url_of(self._endpoint)

    def _required_major(self) -> int | None:
        return data_major(self._site.data_dir)

    def _prepare(self) -> None:
        if self._dir.exists():
            self._dir.chmod(0o700)  # Postgres insists, and a copy may have lost the mode.
            return
        # Built aside and renamed, so that an interrupted first start leaves no half of a cluster.
        staging = self._dir.with_name("postgres.new")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700)
        hand_over(staging, self._site.account)
        password_file = self._dir.with_name("postgres.password")
        write_private(password_file, self._endpoint.password)
        hand_over(password_file, self._site.account)
        initdb = [str(self._program.with_name("initdb")), "--pgdata", str(staging)]
        initdb += ["--username", _NAME, "--pwfile", str(password_file), "--auth", "scram-sha-256"]
        initdb += ["--encoding", "UTF8", "--locale", "C"]
        try:
            self._set_up(initdb, staging)
        finally:
            password_file.unlink()
        single = [str(self._program), "--single", "-D", str(staging), "-c", "exit_on_error=on"]
        self._set_up([*single, "postgres"], staging, stdin=f"CREATE DATABASE {_NAME}\n")
        staging.rename(self._dir)

    def _set_up(self, argv: Sequence[str], cwd: Path, stdin: str = "") -> None:
        if not self._children.run(self._as_server(argv, cwd, stdin), self.log):
            raise self._failure("could not create its database")

    def _command(self) -> Command:
        argv = [str(self._program), "-D", str(self._dir), "-p", str(self._endpoint.port)]
        for name, value in {**_SETTINGS, "cluster_name": self._cluster_name()}.items():
            argv += ["-c", f"{name}={value}"]
        # On SIGTERM it would wait for every client to leave.
        return replace(self._as_server(argv, self._dir), stop_signal=signal.SIGINT)

    def _is_ready(self, pid: int) -> bool:
        lines = self._pid_file_lines()
        return lines[:1] == [str(pid)] and lines[_PID_FILE_STATUS_LINE:][:1] == ["ready"]

    def _clear_remains(self) -> None:
        pid_file = self._dir / "postmaster.pid"
        if not pid_file.exists():
            return  # It stopped cleanly.
        processes.kill(self._backends())
        # Postgres would take a zombie, a reused pid or the original of a copied project for a
        # server that is running on this data.
        if not self._may_be_in_use():
            pid_file.unlink(missing_ok=True)

    def _cluster_name(self) -> str:
        """Shown in the title of each of the server's processes. A copy of the data has another."""
        status = self._dir.stat()
        return f"tierline-{status.st_dev}-{status.st_ino}"

    def _backends(self) -> list[psutil.Process]:
        """Known by title: they leave the server's session, and a busy one outlives its death."""
        title = f"postgres: {self._cluster_name()}:"
        owner = self._dir.stat().st_uid
        backends = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.uids().real == owner and " ".join(process.cmdline()).startswith(title):
                    backends.append(process)
        return backends

    def _may_be_in_use(self) -> bool:
        """Whether the pid file could be that of a server which someone started by hand."""
        try:
            process = psutil.Process(int(self._pid_file_lines()[0]))
            if not processes.is_alive(process) or process.name() not in ("postgres", "postmaster"):
                return False
            return Path(process.cwd()) == self._dir.resolve()
        except (IndexError, ValueError, psutil.NoSuchProcess):
            return False
        except psutil.AccessDenied:
            return True  # Leave the decision to Postgres.

    def _pid_file_lines(self) -> list[str]:
        try:
            text = (self._dir / "postmaster.pid").read_text(errors="replace")
        except FileNotFoundError:
            return []
        return [line.strip() for line in text.splitlines()]

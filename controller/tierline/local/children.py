"""Starts child processes so that none outlives Tierline, however Tierline ends."""

import json
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tierline.base.errors import ConfigError
from tierline.base.state_dir import exclusive, write_private
from tierline.local import processes
from tierline.local.account import Account
from tierline.local.logs import Log
from tierline.local.processes import MARK_VARIABLE, Identity
from tierline.local.signals import uninterrupted

_LEFTOVER_GRACE_S = 5


@dataclass(frozen=True)
class Command:
    argv: Sequence[str | Path]
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    stdin: str = field(default="", repr=False)
    """A few lines at most. Unlike `argv`, other users cannot see them."""
    account: Account | None = None
    umask: int = -1
    stop_signal: int = signal.SIGTERM


@dataclass
class Child:
    popen: subprocess.Popen[bytes]
    identity: Identity
    started_at_s: float = field(default_factory=time.monotonic)

    @property
    def alive(self) -> bool:
        # Not `poll`: while it is unreaped its pid cannot be reused, so its session is surely ours.
        process = self.identity.process()
        return process is not None and processes.is_alive(process)

    @property
    def uptime_s(self) -> float:
        return time.monotonic() - self.started_at_s


class Children:
    """A set of children, known to a watchdog and, should that die too, written in `record`."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._children: list[Child] = []
        self._watchdog: subprocess.Popen[bytes] | None = None

    @contextmanager
    def taken_over(self, lock_name: str, holder: str) -> Iterator[bool]:
        """Be the record's only user. Yields whether a killed run had left children running."""
        with exclusive(self._record.with_name(lock_name), holder):
            try:
                yield self._end_leftovers()
            finally:
                self.end_all(_LEFTOVER_GRACE_S)

    def _end_leftovers(self) -> bool:
        try:
            saved = json.loads(self._record.read_text())
            # A copied project carries the record of processes that belong to the original.
            ours = saved["folder"] == self._folder_id()
            leftovers = [Identity(**fields) for fields in saved["children"]] if ours else []
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False
        found = [process for leftover in leftovers if (process := leftover.process())]
        running = any(map(processes.is_alive, found))
        processes.end(leftovers, _LEFTOVER_GRACE_S)
        self._record.unlink()
        return running

    def spawn(self, command: Command, log: Log) -> Child:
        """Start a child in its own session, where a terminal's Ctrl-C does not reach it."""
        mark = secrets.token_hex(16)
        account = command.account
        with uninterrupted(), log.open_for_run() as output:
            try:
                popen = subprocess.Popen(
                    command.argv,
                    bufsize=0,
                    env={**command.env, MARK_VARIABLE: mark},
                    cwd=command.cwd,
                    stdin=subprocess.PIPE if command.stdin else subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    umask=command.umask,
                    user=account.pw_uid if account else None,
                    group=account.pw_gid if account else None,
                    extra_groups=[] if account else None,
                )
            except OSError as error:
                raise ConfigError(
                    f"cannot run {command.argv[0]} in {command.cwd}: {error.strerror}; "
                    "check that both exist and may be used"
                ) from error
            started = processes.start_time(popen.pid)
            child = Child(popen, Identity(popen.pid, started, mark, command.stop_signal))
            self._children.append(child)
            self._publish()
            if popen.stdin:
                with suppress(BrokenPipeError), popen.stdin:
                    popen.stdin.write(command.stdin.encode())
        return child

    def run(self, command: Command, log: Log) -> bool:
        """Run a command to its end, and return whether it succeeded."""
        child = self.spawn(command, log)
        try:
            return child.popen.wait() == 0
        finally:
            self.end([child], grace_s=2)

    def end(
        self, children: Sequence[Child], grace_s: float, hurry: Callable[[], bool] = lambda: False
    ) -> None:
        """Stop these children and their descendants, and reap them."""
        processes.end([child.identity for child in children], grace_s, hurry)
        with uninterrupted():
            for child in children:
                child.popen.poll()
            self._children = [child for child in self._children if child not in children]
            self._publish()

    def end_all(self, grace_s: float, hurry: Callable[[], bool] = lambda: False) -> None:
        if self._children:
            self.end(self._children, grace_s, hurry)

    def _publish(self) -> None:
        if not self._children:
            self._dismiss_watchdog()
            self._record.unlink(missing_ok=True)
            return
        identities = [asdict(child.identity) for child in self._children]
        self._tell_watchdog(json.dumps(identities))
        # A full disk or a moved folder must not prevent a stop; the watchdog still knows.
        with suppress(OSError):
            record = {"folder": self._folder_id(), "children": identities}
            write_private(self._record, json.dumps(record))

    def _tell_watchdog(self, line: str) -> None:
        if self._watchdog is None or self._watchdog.poll() is not None:
            self._dismiss_watchdog()
            self._watchdog = subprocess.Popen(
                [sys.executable, "-P", "-m", "tierline.local.watchdog"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(f"{line}\n".encode())

    def _dismiss_watchdog(self) -> None:
        if self._watchdog:
            with self._watchdog:
                self._watchdog.kill()
            self._watchdog = None

    def _folder_id(self) -> list[int]:
        status = self._record.parent.stat()
        return [status.st_dev, status.st_ino]

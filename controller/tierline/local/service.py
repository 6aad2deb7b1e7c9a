"""A child that is started again when it dies, less and less often if it keeps on."""

import time
from collections.abc import Callable

from tierline.base.backoff import Backoff
from tierline.base.errors import TierlineError
from tierline.local.children import Child, Children, Command
from tierline.local.logs import Log, Say

_STOP_GRACE_S = 30


class Service:
    def __init__(
        self, name: str, command: Callable[[], Command], log: Log, children: Children, say: Say
    ) -> None:
        self.name, self.log = name, log
        self._make_command, self._children, self._say = command, children, say
        self._child: Child | None = None
        self._backoff = Backoff()
        self._restart_at_s = 0.0

    @property
    def pid(self) -> int | None:
        """While it runs."""
        child = self._child
        return child.popen.pid if child and child.alive else None

    def start(self) -> None:
        self._child = self._children.spawn(self._make_command(), self.log)

    def stop(self) -> None:
        if self._child:
            self._children.end([self._child], _STOP_GRACE_S)
            self._child = None

    def revive(self) -> None:
        """Call it often. A failure is reported, and tried again later."""
        if self.pid is not None:
            return
        if child := self._child:
            self.stop()
            delay_s = self._backoff.delay_s(child.uptime_s)
            self._restart_at_s = time.monotonic() + delay_s
            code = child.popen.returncode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            line, when = self.log.last_line(), f" in {delay_s:.0f} s" if delay_s else ""
            self._say(f"{self.name} {how} ({line}); restarting it{when} (log: {self.log.path})")
        if time.monotonic() >= self._restart_at_s:
            try:
                self.start()
            except (TierlineError, OSError) as error:
                self._say(f"{self.name} could not be restarted: {error}")
                self._restart_at_s = time.monotonic() + self._backoff.delay_s(0)

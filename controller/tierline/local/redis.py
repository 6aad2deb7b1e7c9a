"""A project's private Redis, or Valkey."""

from tierline.local import programs
from tierline.local.account import hand_over
from tierline.local.children import Command
from tierline.local.endpoints import HOST
from tierline.local.server import Server


class RedisServer(Server):
    kind = programs.REDIS

    @property
    def url(self) -> str:
        return f"redis://:{self._endpoint.password}@{HOST}:{self._endpoint.port}/0"

    def _prepare(self) -> None:
        self._dir.mkdir(mode=0o700, exist_ok=True)
        hand_over(self._dir, self._site.account)

    def _command(self) -> Command:
        config = [
            f"bind {HOST}",
            f"port {self._endpoint.port}",
            f"requirepass {self._endpoint.password}",
            "appendonly yes",
            "appendfsync everysec",
            'save ""',
        ]
        # The config comes on stdin, to keep the password out of `ps`.
        return self._as_server([self._program, "-"], self._dir, "\n".join(config) + "\n")

    def _is_ready(self, pid: int) -> bool:
        return any("Ready to accept connections" in line for line in self.log.tail())

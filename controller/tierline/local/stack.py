"""What `tierline up` runs: the servers, the migrations, then the workers and the API."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

import httpx2

from tierline.auth.keys import sign_in_link
from tierline.base.errors import ConfigError, Unavailable
from tierline.base.state_dir import project_lock
from tierline.base.worker_commands import WORKER_ENV, python_module, worker_command
from tierline.config import environment
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.db.migrate import migrate
from tierline.local.fetching import fetch_models
from tierline.local.logs import Say
from tierline.local.programs import POSTGRES, REDIS
from tierline.local.servers import PrivateServers, external_url
from tierline.local.supervisor import Supervisor
from tierline.project.project import Project
from tierline.server.serving import listen

_START_PATIENCE_S = 600
_TEND_EVERY_S = 0.5


@dataclass
class Stack:
    project: Project
    settings: dict[str, str]
    database: Database
    _servers: PrivateServers
    _supervisor: Supervisor

    @property
    def url(self) -> str:
        return self.settings[environment.URL]

    def sign_in_link(self) -> str:
        return sign_in_link(self.database, self.url, self.settings[environment.ADMIN_KEY])

    def start(self, name: str, argv: list[str]) -> None:
        env = {**os.environ, **self.settings, **WORKER_ENV, "PYTHONUNBUFFERED": "1"}
        self._supervisor.start(name, argv, env=env, cwd=self.project.folder)

    def wait_until(self, is_ready: Callable[[], bool], what: str) -> None:
        give_up_s = time.monotonic() + _START_PATIENCE_S
        logs = environment.state_dir(self.project.path) / "logs"
        while not is_ready():
            for name, last_line in self._supervisor.exited().items():
                cause = last_line.removeprefix("Error: ")
                raise ConfigError(f"{cause} (from {logs / name}.log)")
            if time.monotonic() > give_up_s:
                raise Unavailable(f"{what} did not start in time; see the logs in {logs}")
            time.sleep(0.1)

    def core_warnings(self) -> dict[str, str]:
        """Of the model workers that found too few free cores, by name."""
        return self._supervisor.logged("WARNING tierline_workers.model_worker.cores: ")

    def tend(self) -> None:
        """Restart whatever has died."""
        self._servers.revive()
        self._supervisor.revive()

    def tend_forever(self) -> None:
        while True:
            self.tend()
            time.sleep(_TEND_EVERY_S)


@contextmanager
def running_stack(
    project: Project, port: int, say: Say, before_runner: Callable[[Stack], None] | None = None
) -> Iterator[Stack]:
    """Yields once tasks can run. Everything that it started has stopped when it ends."""
    # Mistakes come out before the slow parts start.
    project.check()
    project.secrets.check()
    state_dir = environment.state_dir(project.path)
    with ExitStack() as running:
        running.enter_context(project_lock(state_dir))
        # Entered here to end a killed run's leftovers, which may still hold the port.
        supervisor = running.enter_context(Supervisor(state_dir, say))
        with listen("127.0.0.1", port) as trial:
            port = trial.getsockname()[1]
        if project.config.worker_tiers:
            fetch_models(project.file.path)

        database_url = external_url(state_dir, POSTGRES)
        broker_url = external_url(state_dir, REDIS)
        servers = PrivateServers(
            state_dir, postgres=not database_url, redis=not broker_url, say=say
        )
        running.enter_context(servers)
        # Workers stop before the servers that they write to.
        running.callback(supervisor.stop)
        settings = {
            environment.DATABASE_URL: database_url or servers.database_url,
            environment.BROKER_URL: broker_url or servers.broker_url,
            environment.URL: f"http://127.0.0.1:{port}",
            environment.ADMIN_KEY: os.environ.get(environment.ADMIN_KEY)
            or environment.saved_settings(state_dir).get(environment.ADMIN_KEY)
            or secrets.token_hex(24),
        }
        database = running.enter_context(closing(Database(settings[environment.DATABASE_URL])))
        broker = Broker(settings[environment.BROKER_URL])
        # They may have been exported for another project.
        if database_url:
            say(f"Using the Postgres at {database.address}, as {environment.DATABASE_URL} says")
        if broker_url:
            say(f"Using the Redis at {broker.address}, as {environment.BROKER_URL} says")
        migrate(database)
        broker.ping()
        environment.save_settings(state_dir, settings)

        stack = Stack(project, settings, database, servers, supervisor)
        _start_processes(stack, broker, port, before_runner)
        try:
            yield stack
        finally:
            # After a hang-up there is no terminal to write to.
            with suppress(OSError):
                say("Stopping the workers and the servers")


def _start_processes(
    stack: Stack, broker: Broker, port: int, before_runner: Callable[[Stack], None] | None
) -> None:
    config_path = stack.project.path
    local = stack.project.config.worker_tiers
    # Workers of a run that was killed stay in their pool for a few seconds.
    earlier = {name: broker.pool(name) for name in local}
    started_at = stack.database.value("SELECT now()")
    for name, tier in local.items():
        for number in range(1, tier.instances + 1):
            stack.start(f"model-{name}-{number}", worker_command("model", config_path, name))
    serve = [*python_module("tierline"), "serve", "--config", str(config_path), "--port", str(port)]
    if before_runner:
        before_runner(stack)
    # Else tasks left in the queue would overflow to a paid tier while the models load.
    stack.wait_until(lambda: all(broker.pool(n) - earlier[n] for n in local), "the model workers")
    stack.start("runner", worker_command("runner", config_path))
    stack.start("api", serve)
    has_runner = "SELECT count(*) FROM tierline.runners WHERE started_at >= :since"
    stack.wait_until(lambda: stack.database.value(has_runner, since=started_at), "the runner")
    stack.wait_until(lambda: answers_ok(f"{stack.url}/healthz"), "the API")


def answers_ok(url: str) -> bool:
    """For plain HTTP on loopback, so it spares each poll the loading of certificates."""
    try:
        return httpx2.get(url, timeout=5, trust_env=False, verify=False).is_success
    except httpx2.TransportError:
        return False

"""A project with its own database, and real Tierline processes that a test can kill."""

import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2
import psycopg
import redis
import yaml
from psycopg.rows import dict_row

from tests.support.receiver import SECRET
from tierline import Client
from tierline.db.database import Database
from tierline.db.migrate import migrate
from tierline.local.servers import PrivateServers, discard

TIERLINE = [sys.executable, "-P", "-m", "tierline"]
KEY = "key-of-the-tests"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_numbers = itertools.count()
_templates = {}
_databases = {}
_running = set()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(look, timeout_s=60):
    """The first true value that `look` gives."""
    started_s = time.monotonic()
    while not (value := look()):
        waited_s = time.monotonic() - started_s
        assert waited_s < timeout_s, f"still {value!r} after {timeout_s} s"
        # A look may open a connection, so a long wait would take a third of a core.
        time.sleep(min(0.05 + waited_s / 20, 0.25))
    return value


def clean_environment(**extra):
    kept = {k: v for k, v in os.environ.items() if k == "TIERLINE_CACHE" or "TIERLINE_" not in k}
    return kept | extra


def run_cli(*arguments, cwd, env=None, **options):
    return subprocess.run(
        [*TIERLINE, *map(str, arguments)],
        cwd=cwd,
        env=env or clean_environment(),
        capture_output=True,
        text=True,
        **options,
    )


def local_tier(**overrides):
    return {
        "engine": "llama.cpp",
        "model": SMALL_MODEL,
        "threads": 1,
        "region": "onprem",
        "price": {"usd_per_hour": 0.08},
    } | overrides


@contextmanager
def throwaway_servers(state_dir):
    try:
        with PrivateServers(state_dir) as servers:
            _running.add(servers.database_url)
            try:
                yield servers
            finally:
                _running.discard(servers.database_url)
    finally:
        discard(state_dir)


def drop_databases():
    """Those made since the last call, but for templates."""
    while _databases:
        name, url = _databases.popitem()
        if url in _running and name != _templates.get(url):
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


def new_database(servers, template="template1"):
    name = f"test_{next(_numbers)}"
    with psycopg.connect(servers.database_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    _databases[name] = servers.database_url
    return f"{servers.database_url.rpartition('/')[0]}/{name}"


def migrated_database(servers):
    """Migrated once for each server, and then copied."""
    if servers.database_url not in _templates:
        url = new_database(servers)
        with closing(Database(url)) as database:
            migrate(database)
        _templates[servers.database_url] = url.rpartition("/")[2]
    return new_database(servers, _templates[servers.database_url])


class Cluster:
    """Entering starts the API, a runner and each local tier's worker."""

    _redis_databases_in_use = set()

    def __init__(self, servers, folder: Path, config, rules=None, files=None):
        self.folder = folder
        self.config = config
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.database_url = migrated_database(servers)
        self._redis_database = min(set(range(1, 16)) - self._redis_databases_in_use)
        self.broker_url = f"{servers.broker_url.rpartition('/')[0]}/{self._redis_database}"
        self.redis = redis.Redis.from_url(self.broker_url)
        self.env = clean_environment(
            TIERLINE_DATABASE_URL=self.database_url,
            TIERLINE_BROKER_URL=self.broker_url,
            TIERLINE_URL=self.url,
            TIERLINE_ADMIN_KEY=KEY,
            WEBHOOK_SECRET=SECRET,
            PYTHONDONTWRITEBYTECODE="1",
        )
        self.client = Client(self.url, KEY)
        self.http = httpx2.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
        )
        self.processes = {}
        self.write("tierline.yaml", config)
        if rules:
            self.write("policy.yaml", {"name": "test", "rules": rules})
        for name, content in (files or {}).items():
            self.write(name, content)

    def __enter__(self):
        self._redis_databases_in_use.add(self._redis_database)
        try:
            self.redis.flushdb()
            self.start_api()
            self.start("runner", "worker")
            for name, tier in self.config["tiers"].items():
                if tier["engine"] != "openai":
                    self.start(name, "worker", "--tier", name)
            self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for name in list(self.processes):
            self.kill(name)
        self.client.close()
        self.http.close()
        self.redis.close()
        self._redis_databases_in_use.discard(self._redis_database)

    def write(self, name, content):
        if isinstance(content, Path):
            content = content.read_text()
        text = content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
        (self.folder / name).write_text(text)

    def start(self, name, *arguments):
        assert name not in self.processes
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [*TIERLINE, *arguments],
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=log,
                # As under `tierline up`. Linux may share cores out by session, and each Postgres
                # backend has one, so in pytest's these would starve beside a busy test.
                start_new_session=True,
            )

    def start_api(self):
        self.start("api", "serve", "--port", str(self.port))

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def restart_runner(self):
        self.kill("runner")
        self.start("runner", "worker")

    def redeploy(self):
        """Restart the API and the runner on the files as they now are."""
        for name in {"api", "runner"} & set(self.processes):
            self.kill(name)
        self.sql("DELETE FROM tierline.runners")
        self.start_api()
        self.start("runner", "worker")
        self.wait_until_healthy()

    def wait_until_healthy(self):
        def is_healthy():
            for name, process in self.processes.items():
                assert process.poll() is None, self.log(name)
            # On the client that exists: making one for each look would keep a core busy.
            try:
                return self.http.get("/healthz", timeout=5).is_success
            except httpx2.TransportError:
                return False

        eventually(is_healthy, timeout_s=240)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def cli(self, *arguments, **options):
        return run_cli(*arguments, cwd=self.folder, env=self.env, **options)

    def run(self, workflow, task_input, **options):
        return self.client.submit(workflow, task_input, **options).wait(timeout=90)

    def sql(self, query, *parameters):
        with psycopg.connect(
            self.database_url, autocommit=True, row_factory=dict_row
        ) as connection:
            cursor = connection.execute(query, parameters or None)
            return None if cursor.description is None else cursor.fetchall()

    def value(self, query, *parameters):
        return next(iter(self.sql(query, *parameters)[0].values()))

    def charges(self, task_id):
        return self.sql(
            "SELECT * FROM finance.charges WHERE task_id = %s ORDER BY charge_id", task_id
        )

    def assert_books_balance(self):
        """No hold is left, each cap's count equals the ledger, and each charge has its span."""
        eventually(lambda: not self.sql("SELECT 1 FROM tierline.attempts WHERE state = 'open'"))
        assert not self.sql(
            """
            SELECT id FROM tierline.tasks t WHERE held_usd <> 0 OR spent_usd <> (
                SELECT coalesce(sum(capped_usd), 0) FROM tierline.charges WHERE task_id = t.id)
            """
        )
        assert not self.sql(
            """
            SELECT id FROM tierline.budget_accounts a WHERE held_usd <> 0 OR spent_usd <> (
                SELECT coalesce(sum(capped_usd), 0) FROM tierline.charges
                WHERE incurred_at >= a.starts_at AND incurred_at < a.ends_at
                  AND a.tenant IN ('', tenant) AND a.feature IN ('', feature)
                  AND a.workflow IN ('', workflow) AND (is_overflow OR NOT a.is_overflow))
            """
        )
        assert not self.sql(
            """
            SELECT span_id FROM finance.charges c LEFT JOIN tierline.spans USING (trace_id, span_id)
            WHERE c.kind IN ('model', 'hardware', 'tool') OR span_id IS NOT NULL
            GROUP BY span_id, attributes
            HAVING coalesce(sum(cost_usd), 0)
                IS DISTINCT FROM (attributes ->> 'tierline.cost_usd')::numeric
            """
        )

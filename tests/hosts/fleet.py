"""Workers on test hosts, around one Postgres, Redis, API and scripted provider, under load."""

import itertools
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import psycopg

from tests.support import model_server
from tests.support.cluster import TIERLINE, Cluster, local_tier, throwaway_servers
from tests.support.hosts import HUB_ADDRESS, SUBNET, Hosts, private_network
from tests.support.model_server import Answer, ModelServer, last_text
from tierline.local import postgres, redis

THREADS = 2
# More than three runners can hold, so that there is work for whichever is free.
_TASKS_AT_ONCE = 4 * THREADS
RULES = [{"when": {"step": "count"}, "route": ["local"]}, {"route": ["frontier"]}]

Call = namedtuple("Call", "key step prompt address answer usd")


class Provider(ModelServer):
    """Knows which host made each call, and can keep a host's answers back."""

    def __init__(self):
        self.calls = []
        self.kept_back = []
        self._latches = {}
        self._billing = threading.Lock()
        self._caller = threading.local()
        caller = self._caller

        class Server(model_server._Server):
            def __init__(self, address, handler):
                super().__init__((HUB_ADDRESS, 0), handler)

            def server_bind(self):
                # HTTPServer's would look its own name up, where there is no DNS.
                self.socket.bind(self.server_address)
                self.server_port = self.socket.getsockname()[1]

            def finish_request(self, request, client_address):
                caller.address = client_address[0]
                super().finish_request(request, client_address)

        with patch.object(model_server, "_Server", Server):
            super().__init__(lambda request: Answer(uuid4().hex, work_s=0.05))
        self.base_url = f"http://{HUB_ADDRESS}:{self.port}/v1"

    def keep_back(self, hosts):
        """Their second steps are billed, and not answered until the event is set."""
        self.kept_back.clear()
        latch = threading.Event()
        self._latches = {host.address: latch for host in hosts}
        return latch

    def bill(self, request, answer):
        prompt, address = last_text(request), self._caller.address
        with self._billing:
            before_usd = self.tally_usd
            usage = super().bill(request, answer)
            usd = self.tally_usd - before_usd
        call = Call(*prompt.split()[:2], prompt, address, answer.text, usd)
        self.calls.append(call)
        latch = self._latches.get(address)
        if call.step == "second" and latch and not latch.is_set():
            self.kept_back.append(call)
            latch.wait(240)
        return usage


class Fleet:
    def __init__(self, hosts, cluster, provider):
        self.hosts = hosts
        self.cluster = cluster
        self.provider = provider
        self.accepted = []
        self._env = cluster.env | {
            name: cluster.env[name].replace("127.0.0.1", HUB_ADDRESS)
            for name in ("TIERLINE_DATABASE_URL", "TIERLINE_BROKER_URL")
        }
        # The hosts share two or so cores with the other tests, so none can be theirs alone.
        self._env |= {"no_proxy": "*", "TIERLINE_PIN_CORES": "off"}

    def start(self, host, *command, **options):
        log = self.cluster.folder / f"{host.hostname}-{host.address}.log"
        return host.start(command, log, cwd=self.cluster.folder, env=self._env, **options)

    def start_runner(self, host):
        return self.start(host, *TIERLINE, "worker")

    def start_model_worker(self, host):
        return self.start(host, *TIERLINE, "worker", "--tier", "local")

    def calls_from(self, host):
        return sum(call.address == host.address for call in self.provider.calls)

    def answers_from(self, host):
        query = "SELECT count(*) FROM tierline.spans WHERE attributes ->> 'tierline.worker' LIKE %s"
        return self.cluster.value(query, f"%@{host.hostname}")

    def is_answering(self, host):
        redis = self.cluster.redis
        holders = redis.mget(redis.keys("tierline:ticket:*") or ["none"])
        return any(f"@{host.hostname}".encode() in holder for holder in holders if holder)

    @contextmanager
    def under_load(self):
        """Each task that ends is replaced by a new one."""
        stop = threading.Event()
        keys = (f"task-{number}" for number in itertools.count())

        def feed():
            with psycopg.connect(self.cluster.database_url, autocommit=True) as connection:
                while not stop.is_set():
                    query = "SELECT count(*) FROM tierline.tasks WHERE finished_at IS NOT NULL"
                    [ended] = connection.execute(query).fetchone()
                    for key in itertools.islice(keys, _TASKS_AT_ONCE + ended - len(self.accepted)):
                        self.cluster.client.submit("relay", key, key=key)
                        self.accepted.append(key)
                    time.sleep(0.1)

        with ThreadPoolExecutor(1) as pool:
            feeding = pool.submit(feed)
            try:
                yield
            finally:
                stop.set()
            feeding.result()


@contextmanager
def running_fleet(folder, model_path):
    with ExitStack() as running:
        running.enter_context(private_network())
        # Everywhere, which in this namespace is loopback and the bridge.
        with (
            patch.dict(postgres._SETTINGS, listen_addresses="*", fsync="off"),
            patch.object(redis.RedisServer, "_command", _on_every_address),
        ):
            servers = running.enter_context(throwaway_servers(folder / "servers" / ".tierline"))
        _let_hosts_in(servers.database_url)
        provider = running.enter_context(Provider())
        config = {
            "workflows": ["flows"],
            "tiers": {
                "local": local_tier(model=str(model_path), context_tokens=256),
                "frontier": provider.tier(),
            },
            "budgets": [{"per": "day", "usd": 100}],
            "runner": {"threads": THREADS, "lease": "6s"},
        }
        files = {"flows.py": Path(__file__).with_name("flows.py")}
        cluster = Cluster(servers, folder, config, RULES, files)
        running.push(cluster)
        cluster.start_api()
        yield Fleet(running.enter_context(Hosts()), cluster, provider)


def _on_every_address(server, command=redis.RedisServer._command):
    with patch.object(redis, "HOST", "0.0.0.0"):
        return command(server)


def _let_hosts_in(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        [rules] = connection.execute("SHOW hba_file").fetchone()
        with Path(rules).open("a") as file:
            file.write(f"host all all {SUBNET} scram-sha-256\n")
        connection.execute("SELECT pg_reload_conf()")

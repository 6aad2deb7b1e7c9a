"""One seeded run of load and faults, on servers and processes of its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from random import Random

import httpx2
import psycopg

from tests.faults.evidence import gather
from tests.faults.faults import LONG_OPENING, OPENING, ROUND
from tests.faults.load import CAPPED_SHARE, CAPPED_TENANT, Load
from tests.faults.provider import Provider
from tests.faults.rig import Rig
from tests.support.cluster import KEY, Cluster, free_port, local_tier, throwaway_servers
from tierline import Client
from tierline.base.errors import Unavailable
from tierline.config.model import RunnerSettings
from tierline.db.broker import BROKER_ERRORS, Broker
from tierline.db.database import Database
from tierline.ledger.invariants import check_invariants

_RULES = [
    {"when": {"step": "local"}, "route": ["local", "strong"], "repairs": 0},
    {"route": ["cheap", "strong"], "repairs": 0},
]
# About half of what a task spends, so that the cap runs out in mid-run.
_CAP_FOR_EACH_TASK_USD = 0.00012
_UNFINISHED = """
    SELECT FROM tierline.tasks WHERE state IN ('queued', 'running', 'waiting')
    UNION ALL SELECT FROM tierline.attempts WHERE state = 'open' LIMIT 1
"""


@dataclass(frozen=True)
class Size:
    tasks: int
    rounds: int
    """Each has every kind of fault once."""
    duration_s: float
    give_up_s: float
    runners: int = 3
    """Besides the one that is never killed."""
    is_long: bool = True
    """Adds the slowest faults, and an API and a model worker that are never killed."""
    lease_s: float = RunnerSettings().lease
    step_timeout_s: float = 30
    tier_timeout_s: float = 5
    outage_s: float = 2
    doctor_every_s: float = 15


class Storm:
    def __init__(self, folder: Path, size: Size, seed: int, say=lambda line: None):
        self.size = size
        self.random = Random(seed)
        self.restarting = threading.Lock()
        self.losses = []
        self.outages_s = []
        self.faults = []
        self.lost_messages = []
        self.examinations = []
        self.plan = [*(LONG_OPENING if size.is_long else {}).items(), *OPENING.items()]
        for _ in range(size.rounds):
            self.plan += self.random.sample(list(ROUND.items()), len(ROUND))
        self.cap_usd = Decimal(f"{size.tasks * CAPPED_SHARE * _CAP_FOR_EACH_TASK_USD + 0.001:.4f}")
        self._folder, self._seed, self._say = folder, seed, say
        self._stopping = threading.Event()

    def __enter__(self):
        with ExitStack() as running:
            self.servers = running.enter_context(throwaway_servers(self._folder / ".tierline"))
            self.provider = running.enter_context(Provider(self.size.tier_timeout_s))
            self.cluster = running.push(self._set_up_project())
            self.broker = Broker(self.cluster.broker_url)
            clients = [self.cluster.client]
            self._steady_port = free_port() if self.size.is_long else None
            if self._steady_port:
                steady = Client(f"http://127.0.0.1:{self._steady_port}", KEY)
                clients.append(running.enter_context(closing(steady)))
            self.load = Load(clients, self._seed, self._stopping)
            self._running = running.pop_all()
        return self

    def __exit__(self, *exception):
        self._running.close()

    def _set_up_project(self):
        size = self.size
        remote = {"timeout": size.tier_timeout_s}
        config = {
            "workflows": ["flows", "risky_flows"],
            # Wherever it is far from midnight, which would begin a new period for the caps.
            "timezone": "UTC" if 1 < datetime.now(UTC).hour < 22 else "Asia/Tokyo",
            "tiers": {
                "local": local_tier(context_tokens=512),
                **{name: self.provider.tier(model=name, **remote) for name in ("cheap", "strong")},
            },
            "budgets": [
                {"per": "day", "usd": 1000},
                {"tenant": CAPPED_TENANT, "per": "day", "usd": str(self.cap_usd)},
            ],
            "runner": {"lease": size.lease_s, "step_timeout": size.step_timeout_s},
        }
        steady = {"workflows": ["flows"], "runner": {"lease": size.lease_s, "step_timeout": 60}}
        files = {path.name: path for path in Path(__file__).with_name("project").glob("*.py")}
        files["steady.yaml"] = config | steady
        return Cluster(self.servers, self._folder, config, _RULES, files)

    def run(self):
        """Gives the evidence. Past `give_up_s` it stops, and the checks say what was left."""
        size = self.size
        self.rig = Rig(self.cluster, self.servers, size.runners, self._steady_port)
        limit = threading.Timer(size.give_up_s, self._stopping.set)
        with self.rig, ThreadPoolExecutor() as pool:
            try:
                limit.start()
                self.wait_for(self._is_healthy)
                self.started_s = time.time()
                examining = pool.submit(self._examine_under_load)
                striking = pool.submit(self._strike)
                per_s = size.tasks / size.duration_s
                self.load.run(size.tasks, per_s, lambda: self.provider.due or not striking.done())
                striking.result()
                self.load_ended_s = time.time()
                self.wait_for(lambda: not self.rig.frozen_since_s and not self.sql(_UNFINISHED))
                self.wait_for(self._is_healthy)
            finally:
                self._stopping.set()
                limit.cancel()
            examining.result()
            self.doctor = self.cluster.cli("doctor", "--all", timeout=120)
        return gather(self)

    def sql(self, query):
        return self.cluster.sql(query)

    def wait_for(self, look, patience_s=float("inf")):
        """The first true value that `look` gives, or None."""
        give_up_s = time.monotonic() + patience_s
        while time.monotonic() < give_up_s and not self._stopping.is_set():
            with suppress(psycopg.OperationalError, httpx2.TransportError, *BROKER_ERRORS):
                if value := look():
                    return value
            time.sleep(0.05)
        return None

    def _is_healthy(self):
        time.sleep(0.2)
        return self.cluster.http.get("/healthz", timeout=5).is_success

    def _strike(self):
        # One that waits for the model worker to come back must not hold up the rest.
        with ThreadPoolExecutor(1) as side_lane:
            aside = []
            for number, (name, strike) in enumerate(self.plan):
                due_s = self.started_s + self.size.duration_s * number / len(self.plan)
                if self._stopping.wait(max(due_s - time.time(), 0)):
                    break
                if "model worker" in name:
                    aside.append(side_lane.submit(self._strike_once, name, strike))
                else:
                    self._strike_once(name, strike)
        for striking in aside:
            striking.result()

    def _strike_once(self, name, strike):
        self._say(f"{time.time() - self.started_s:4.0f} s  {name}")
        self.faults.append((name, strike(self)))

    def _examine_under_load(self):
        with closing(Database(self.cluster.database_url)) as database:
            while not self._stopping.wait(self.size.doctor_every_s):
                started_s = time.monotonic()
                with suppress(Unavailable):
                    verdicts = list(check_invariants(database, self.size.lease_s))
                    alarms = [verdict.detail for verdict in verdicts if not verdict.ok]
                    took_s = time.monotonic() - started_s
                    skipped = sum(v.detail.startswith("not checked") for v in verdicts)
                    self.examinations.append(
                        {"alarms": alarms, "skipped": skipped, "took_s": took_s}
                    )

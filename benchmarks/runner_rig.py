"""One runner with everything on, fed by Celery messages, for the engine's benchmarks."""

import time
from uuid import uuid4

import psutil
import psycopg

from tests.support.cluster import Cluster
from tests.support.model_server import PRICE
from tierline.db.broker import SUBMIT, Broker

PROMPT = (
    "A customer writes that the parcel for order 4417 has not come, although tracking has shown it "
    "as out for delivery since Tuesday, and asks for a refund or a new parcel. Take the next step."
)
WORKFLOWS = """
import time

from tierline import Run, workflow


def follow(run: Run, job: dict) -> dict:
    times_ms = []
    for number in range(job["steps"]):
        started_s = time.perf_counter()
        answer = run.ask("step", f"{job['prompt']} {number}", max_output_tokens=50, check=bool)
        times_ms.append((time.perf_counter() - started_s) * 1000)
    run.resolve()
    return {"answer": answer, "times_ms": times_ms}


task = workflow(name="task", budget_usd="10")(follow)
hurried = workflow(name="hurried", budget_usd="10", latency_budget={"total": "1h"})(follow)
"""
RULES = [
    {"when": {"step": "classify"}, "route": ["other"]},
    {"when": {"input_tokens": {"max": 8000}}, "route": ["first", "other"]},
    {"route": ["other"]},
]


class Rig(Cluster):
    """Tasks of the tenant `capped` are held against a monthly cap as well as their own budget."""

    def __init__(self, servers, folder, base_url, threads, model="instant"):
        tier = {"engine": "openai", "model": model, "base_url": base_url, "price": PRICE}
        config = {
            "workflows": ["flows"],
            "tiers": {"first": tier, "other": dict(tier)},
            "budgets": [{"tenant": "capped", "per": "month", "usd": 500}],
            "runner": {"threads": threads},
        }
        folder.mkdir()
        super().__init__(servers, folder, config, RULES, {"flows.py": WORKFLOWS})

    def __enter__(self):
        super().__enter__()
        self.kill("api")
        self.pids = [self.processes["runner"].pid]
        self._producer = Broker(self.broker_url).app
        self.connection = psycopg.connect(
            self.database_url, autocommit=True, prepare_threshold=None
        )
        return self

    def __exit__(self, *exception):
        if hasattr(self, "connection"):
            self.connection.close()
        super().__exit__()

    def one(self, query, *parameters):
        return self.connection.execute(query, parameters or None).fetchone()[0]

    def run(self, tasks, steps, prompt=PROMPT, threads=None, workflow="task", tenant="capped"):
        """Each task's output, once the finance sums hold them all. `threads=1` is one at a time."""
        since = self.one("SELECT now()")
        message = {"workflow": workflow, "input": {"steps": steps, "prompt": prompt}}
        for number in range(1, tasks + 1):
            submission = message | {"key": uuid4().hex, "tenant": tenant}
            self._producer.send_task(SUBMIT, kwargs=submission, queue=SUBMIT, ignore_result=True)
            if threads == 1 or number == tasks:
                self.await_finished(since, number)
        while self.one("SELECT tierline.fold(5000) > 0 OR EXISTS (SELECT FROM tierline.changes)"):
            time.sleep(0.005)
        return self.one("SELECT json_agg(output) FROM tierline.tasks WHERE finished_at > %s", since)

    def steps_per_s(self, tasks, steps, **options):
        started_s = time.perf_counter()
        self.run(tasks, steps, **options)
        return tasks * steps / (time.perf_counter() - started_s)

    def rss_mib(self):
        return psutil.Process(self.pids[0]).memory_info().rss / 2**20

    def await_finished(self, since, tasks):
        query = """
            SELECT count(*) FROM tierline.tasks WHERE finished_at > %s AND output_gone_at IS NULL
        """
        give_up_s = time.monotonic() + 300
        while self.one(query, since) < tasks:
            assert time.monotonic() < give_up_s, self.log("runner")
            time.sleep(0.025 if tasks > 10 else 0.005)

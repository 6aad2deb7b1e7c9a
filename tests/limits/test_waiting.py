"""The limits that waiting lifts: the backlog, and the rate of requests."""

import subprocess
import time
from contextlib import closing
from pathlib import Path

import httpx2
import pytest
from celery import Celery

from tests.support.cluster import KEY, TIERLINE, Cluster, eventually
from tierline import Client, Unavailable
from tierline.auth.keys import create_key
from tierline.db.database import Database
from tierline.server import throttle
from tierline.tasks.submissions import Backlog

pytestmark = pytest.mark.timeout(120)

MOST_QUEUED = 3
PER_S = 10


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory, model):
    config = {
        "workflows": ["flows"],
        "tiers": {"frontier": model.tier()},
        "limits": {"queued_tasks": MOST_QUEUED, "requests_per_second": PER_S},
    }
    files = {"flows.py": Path(__file__).with_name("flows.py")}
    folder = tmp_path_factory.mktemp("waiting")
    with Cluster(shared_servers, folder, config, [{"route": ["frontier"]}], files) as cluster:
        yield cluster


def new_key(cluster, name):
    with closing(Database(cluster.database_url)) as database:
        return create_key(database, name, "admin")


def first_refusal(ask, most):
    for count in range(most):
        if (answer := ask()).status_code == 429:
            assert int(answer.headers["Retry-After"]) >= 1
            return count, answer
    raise AssertionError(f"none of {most} was refused")


def test_a_full_backlog_asks_to_wait_answers_repeats_and_loses_nothing(cluster):
    def post(key, value=1):
        body = {"workflow": "echo", "input": value, "key": key}
        return cluster.http.post("/v1/tasks", json=body)

    cluster.kill("runner")
    accepted = [post(f"k{number}") for number in range(MOST_QUEUED)]
    assert [answer.status_code for answer in accepted] == [202] * MOST_QUEUED
    for key in ("new", None):
        assert "limits.queued_tasks" in first_refusal(lambda key=key: post(key), 1)[1].text
    assert (post("k0").status_code, post("k0").json()) == (200, accepted[0].json())
    assert post("k0", 2).status_code == 409
    with Client(cluster.url, KEY, patience=0) as client, pytest.raises(Unavailable, match="full"):
        client.submit("echo", 1)

    with Celery(broker=cluster.broker_url, set_as_current=False) as producer:
        for number in range(2 * MOST_QUEUED):
            message = {"workflow": "echo", "input": 1, "key": f"message-{number}"}
            producer.send_task("tierline.submit", kwargs=message, queue="tierline.submit")
    cluster.write("rows.jsonl", '{"row": 1}\n{"row": 2}\n')
    with subprocess.Popen(
        [*TIERLINE, "submit", "echo", "--file", "rows.jsonl"],
        cwd=cluster.folder,
        env=cluster.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as batch:
        try:
            assert "waiting, since the queue is full" in batch.stderr.readline()
            cluster.start("runner", "worker")
            assert batch.communicate(timeout=60)[0].startswith("2 submitted")
        finally:
            batch.kill()
    completed = "SELECT count(*) FROM tierline.tasks WHERE state = 'completed'"
    eventually(lambda: cluster.value(completed) == 3 * MOST_QUEUED + 2)
    assert cluster.client.refused_messages() == []


def test_the_backlog_is_not_counted_for_each_submission():
    class Counting:
        queries = 0

        def value(self, query):
            self.queries += 1
            return 5

    backlog, started_s = Backlog(database := Counting(), 1005), time.monotonic()
    for _ in range(1000):
        assert not backlog.is_full()
        backlog.note_accepted()
    assert database.queries <= 1 + (time.monotonic() - started_s)


def test_a_key_past_its_rate_is_asked_to_wait_and_no_other_is(cluster):
    key = new_key(cluster, "hasty")
    headers = {"Authorization": f"Bearer {key}"}
    with httpx2.Client(base_url=cluster.url, headers=headers) as http:
        count, refusal = first_refusal(lambda: http.get("/v1/workflows/echo"), 2000)
        assert count >= PER_S * throttle.BURST_S
        assert "limits.requests_per_second" in refusal.json()["error"]
        first_refusal(lambda: http.get("/nowhere"), 200)
        _, export = first_refusal(lambda: http.post("/v1/traces", json={}), 200)
        assert export.json()["code"] == 8
        assert http.get("/openapi.json").status_code == 200
    assert cluster.http.get("/v1/workflows/echo").status_code == 200
    with Client(cluster.url, key) as client:
        for _ in range(PER_S):
            assert client.input_schema("echo") == {}


def test_wrong_keys_are_slowed_while_a_key_at_work_goes_on(cluster):
    assert cluster.http.get("/v1/workflows/echo").status_code == 200
    wrong = {"Authorization": "Bearer wrong"}
    # An address of its own, as a proxy on this machine would name it.
    proxied = {"X-Forwarded-For": "127.0.0.2"}
    with httpx2.Client(base_url=cluster.url, headers=proxied) as http:
        count, _ = first_refusal(lambda: http.get("/v1/tasks"), 10_000)
        assert count >= throttle.WRONG_KEYS_AT_ONCE
        first_refusal(lambda: http.get("/v1/tasks", headers=wrong), 200)
        first_refusal(lambda: http.post("/static/x", headers=wrong), 200)
        _, refusal = first_refusal(lambda: http.post("/sign-in", data={"key": "wrong"}), 200)
        assert "too many wrong keys" in refusal.text
    for _ in range(5):
        assert cluster.http.get("/v1/workflows/echo", headers=proxied).status_code == 200

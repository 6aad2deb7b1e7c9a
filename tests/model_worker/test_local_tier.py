"""A real llama.cpp model in a real model worker."""

import signal
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.cluster import eventually, local_tier
from tests.support.model_server import last_text


@pytest.fixture(scope="module")
def cluster(start_cluster, module_model_server):
    tiers = {"local": local_tier(context_tokens=1024), "strong": module_model_server.tier()}
    return start_cluster(rules=[{"route": ["local", "strong"]}], tiers=tiers)


@pytest.fixture(autouse=True)
def strong_answers(server):
    server.respond = lambda request: '{"value": "login"}'


def is_generating(cluster):
    return any(
        cluster.redis.get(key) not in (None, b"queued") for key in cluster.redis.keys("*ticket*")
    )


def test_an_answer_fits_its_schema_and_is_charged_for_busy_time(cluster, server):
    task = cluster.run("classify", {"text": "My parcel has not been delivered."})
    assert task["output"] in ("billing", "delivery", "login")
    assert not server.requests
    [attempt] = task["steps"][0]["attempts"]
    [charge] = cluster.charges(task["id"])
    assert (charge["kind"], charge["basis"], charge["tier"]) == ("hardware", "computed", "local")
    busy_hours = attempt["inference_ms"] / 3_600_000
    assert float(charge["cost_usd"]) == pytest.approx(0.08 * busy_hours, rel=1e-4)
    assert charge["input_tokens"] > charge["output_tokens"] > 0
    assert task["latency"]["hops"] == 0
    assert attempt["prefill_tokens_per_s"] > 0 < attempt["between_tokens_ms"]
    spans = "SELECT name FROM tierline.spans WHERE parent_span_id = %s AND kind = 'SERVER'"
    assert cluster.value(spans, charge["span_id"]) == f"generate {charge['model']}"
    [row] = cluster.sql("SELECT * FROM finance.cost_per_resolved_task")
    assert row["idle_pending"]
    cluster.cli("hardware", "post")
    [day] = cluster.sql("SELECT * FROM finance.utilisation ORDER BY day DESC LIMIT 1")
    assert 0 < day["busy_hours"] <= day["instance_hours"] < 0.1
    assert cluster.value("SELECT count(*) FROM tierline.machine_workers") == 1
    assert cluster.value("SELECT sum(cost_usd) FROM finance.chargeback") == cluster.value(
        "SELECT sum(bill_usd) FROM finance.utilisation"
    )


def test_a_prompt_that_does_not_fit_goes_to_the_next_tier(cluster, server):
    too_long = ["word " * 2000, "7 " * 900]
    tiers = [
        [
            attempt["tier"]
            for attempt in cluster.run("classify", {"text": text})["steps"][0]["attempts"]
        ]
        for text in too_long
    ]
    # The first is seen to be too long beforehand; only the model's own tokeniser shows the second.
    assert tiers == [["strong"], ["local", "strong"]]
    assert [last_text(request) for request in server.requests] == too_long


def read_warm(cluster, text):
    """The task, and the tokens of its prompt that the worker still had."""
    task = cluster.run("classify", {"text": text})
    return task["id"], cluster.charges(task["id"])[0]["cached_input_tokens"]


@pytest.mark.parametrize("how", ["erased", "erased while away", "expired"])
def test_a_worker_forgets_a_prompt_whose_content_is_gone(cluster, how):
    secret, other = f"{how}: Zebediah " + "pays late, " * 8, f"Not {how}: " + "a lost box, " * 8
    ids, warm = zip(*(read_warm(cluster, text) for text in (secret, other, secret)), strict=True)
    assert warm[2] > warm[0] + 20
    if how == "erased":
        cluster.client.task(ids[0]).erase()
        assert cluster.cli("erase", "--task", ids[2], "--yes").stderr == ""
    elif how == "erased while away":
        cluster.processes["local"].send_signal(signal.SIGSTOP)
        try:
            for task_id in ids[::2]:
                cluster.client.task(task_id).erase()
        finally:
            cluster.processes["local"].send_signal(signal.SIGCONT)
    else:
        attempts = "SELECT id::text FROM tierline.attempts WHERE task_id IN (%s, %s)"
        gone = [row["id"] for row in cluster.sql(attempts, *ids[::2])]
        cluster.sql("SELECT tierline.drop_content(%s), tierline.drop_content(%s)", *ids[::2])
        eventually(lambda: not any(cluster.redis.zmscore("tierline:warm", gone)))
    assert read_warm(cluster, secret)[1] < warm[0] + 5
    assert read_warm(cluster, other)[1] > warm[1] + 20


def test_no_prompt_or_answer_stays_in_redis_or_its_files(cluster):
    folder = Path(cluster.redis.config_get("dir")["dir"])

    def on_disk():
        return b"".join(file.read_bytes() for file in folder.rglob("*.aof"))

    task = cluster.run("classify", {"text": "Wombat"})
    attempt_id = cluster.value(
        "SELECT id::text FROM tierline.attempts WHERE task_id = %s", task["id"]
    )
    written = on_disk().partition(attempt_id.encode())[2]
    assert written and b"finish_reason" not in written and b"Wombat" not in written
    # Celery encodes a message's body, but not the `kwargsrepr` in its headers.
    assert b"kwargsrepr" in written and b"'request'" not in written
    assert not cluster.redis.keys("tierline:re[qp]*")
    assert cluster.cli("retention", "run", "--compact").stderr == ""
    eventually(lambda: not cluster.redis.info()["aof_rewrite_in_progress"])
    assert b"kwargsrepr" not in on_disk()


def test_a_killed_model_workers_step_is_tried_again(cluster, server):
    handle = cluster.client.submit("ramble", {"text": "Count."})
    eventually(lambda: is_generating(cluster))
    cluster.kill("local")
    cluster.start("local", "worker", "--tier", "local")
    assert len(handle.result(120)) == 60
    charges = cluster.charges(handle.id)
    assert [(c["tier"], c["basis"]) for c in charges] == [
        ("local", "estimated"),
        ("local", "computed"),
    ]
    assert charges[0]["cost_usd"] > Decimal(0)


def test_requests_outlast_an_emptied_redis(cluster, server):
    busy = cluster.client.submit("ramble", {"text": "Count again."})
    eventually(lambda: is_generating(cluster))
    queued = cluster.client.submit("classify", {"text": "I was charged twice."})
    eventually(lambda: len(cluster.redis.keys("*ticket*")) == 2)
    cluster.redis.flushdb()
    assert [handle.wait(120)["steps"][0]["tier"] for handle in (busy, queued)] == ["local"] * 2
    cluster.assert_books_balance()


def test_a_tier_with_no_worker_is_passed_for_the_next(cluster, server):
    worker = cluster.processes.pop("local")
    worker.terminate()
    assert worker.wait(30) == 0
    assert "tier 'local' has no model worker" in cluster.http.get("/healthz").text
    task = cluster.run("classify", {"text": "Hi"})
    assert [(a["tier"], a["state"]) for a in task["steps"][0]["attempts"]] == [
        ("local", "failed"),
        ("strong", "accepted"),
    ]

"""Full, limited and failing tiers, across two runners; and the order of the queue."""

import threading
import time
from collections import Counter
from decimal import Decimal
from itertools import pairwise

import pytest

from tests.support.cluster import eventually
from tests.support.model_server import Answer, last_text, refusal

RULES = [
    {"when": {"step": "spill"}, "route": ["small", "strong"], "fallback": {"small": ["spare"]}},
    {"when": {"step": "queue"}, "route": ["small", "strong"], "out_of_money": "wait"},
    {"when": {"step": "strict"}, "route": ["small"]},
    {"when": {"step": "narrow"}, "route": ["narrow"]},
    {"when": {"step": "paced"}, "route": ["paced"]},
    {"when": {"step": "wordy"}, "route": ["wordy", "strong"], "fallback": {"wordy": ["spare"]}},
    {"when": {"step": "shaky"}, "route": ["shaky", "strong"]},
    {"when": {"step": "deep", "queue_depth": {"spare": {"max": 1}}}, "route": ["spare"]},
    {"route": ["strong"]},
]
# One overflow call is held at $0.000596 and costs $0.000416, so this covers two.
OVERFLOW_CAP_USD = Decimal("0.0012")


@pytest.fixture(scope="module")
def cluster(start_cluster, module_model_server):
    limits = {
        "small": {"max_queue_depth": 2},
        "narrow": {"max_concurrency": 3},
        "paced": {"max_requests_per_minute": 120},
        "wordy": {"max_tokens_per_minute": 130},
        "shaky": {"retries": 0},
        "spare": {},
        "strong": {},
    }
    tiers = {name: module_model_server.tier(model=name, **own) for name, own in limits.items()}
    budgets = [{"overflow": True, "tenant": "capped", "per": "day", "usd": str(OVERFLOW_CAP_USD)}]
    budgets.append(budgets[0] | {"tenant": "no-overflow", "usd": 0})
    cluster = start_cluster(rules=RULES, tiers=tiers, budgets=budgets, runner={"threads": 6})
    cluster.start("second", "worker")
    eventually(lambda: cluster.value("SELECT count(*) FROM tierline.runners") == 2)
    return cluster


@pytest.fixture
def stall(server):
    """Makes one model's calls wait until the test ends."""
    released = threading.Event()

    def stall(model):
        def respond(request):
            if request["model"] == model:
                released.wait(60)
            return Answer(request["model"], input_tokens=8, output_tokens=50)

        server.respond = respond

    yield stall
    released.set()


def fill(cluster, server, step, count):
    cluster.assert_books_balance()
    for number in range(count):
        cluster.client.submit("ask", {"step": step})
        eventually(lambda number=number: len(server.requests) > number)


def test_a_full_tier_overflows_to_its_fallback_under_a_cap_or_refuses(cluster, server, stall):
    stall("small")
    fill(cluster, server, "spill", 2)
    tasks = [cluster.run("ask", {"step": "spill"}, tenant="capped") for _ in range(3)]
    assert [task["output"] for task in tasks] == ["spare", "spare", None]
    assert "small could not serve: it is full" in tasks[0]["steps"][0]["attempts"][0]["reason"]
    assert "the daily overflow cap of $0.0012" in tasks[2]["error"]
    assert (
        0
        < cluster.value("SELECT sum(cost_usd) FROM finance.charges WHERE overflow")
        <= OVERFLOW_CAP_USD
    )
    # The cap is on overflow alone.
    assert cluster.run("ask", {"step": "other"}, tenant="capped")["output"] == "strong"
    assert "small could not serve: it is full" in cluster.run("ask", {"step": "strict"})["error"]


def test_with_no_money_for_overflow_a_patient_step_queues_at_its_own_tier(cluster, server, stall):
    stall("small")
    fill(cluster, server, "spill", 2)
    cluster.client.submit("ask", {"step": "queue"}, tenant="no-overflow")
    eventually(lambda: len(server.requests) == 3)
    assert {request["model"] for request in server.requests} == {"small"}


def test_a_rule_can_match_on_queue_depth(cluster, server, stall):
    stall("spare")
    fill(cluster, server, "deep", 2)
    # Another runner's calls are seen within a fifth of a second.
    time.sleep(0.3)
    assert cluster.run("ask", {"step": "deep"})["output"] == "strong"
    assert "overflow cap" in cluster.run("ask", {"step": "deep"}, tenant="no-overflow")["error"]


def test_a_concurrency_limit_holds_across_runners(cluster, server):
    in_flight, most = [], []

    def respond(request):
        in_flight.append(1)
        most.append(len(in_flight))
        time.sleep(0.25)
        in_flight.pop()
        return "Hello."

    server.respond = respond
    handles = [cluster.client.submit("ask", {"step": "narrow"}) for _ in range(18)]
    assert [handle.result(60) for handle in handles] == ["Hello."] * 18
    assert max(most) <= 3
    runners = "SELECT count(DISTINCT runner_id) FROM tierline.attempts WHERE tier = 'narrow'"
    assert cluster.value(runners) == 2


def test_a_rate_limit_spreads_calls_out(cluster, server):
    handles = [cluster.client.submit("ask", {"step": "paced"}) for _ in range(8)]
    for handle in handles:
        handle.result(60)
    rows = cluster.sql("SELECT started_at FROM tierline.attempts WHERE tier = 'paced' ORDER BY 1")
    every_second = [row["started_at"] for row in rows][::2]
    assert all((later - earlier).total_seconds() >= 1 for earlier, later in pairwise(every_second))


def test_a_tier_at_its_token_limit_hands_over_to_its_fallback(cluster, server):
    server.respond = lambda request: request["model"]
    outputs = [cluster.run("ask", {"step": "wordy"})["output"] for _ in range(3)]
    assert outputs == ["wordy", "wordy", "spare"]


def test_a_failing_tier_is_passed_over_and_probed_until_it_is_back(cluster, server):
    def run():
        return cluster.run("ask", {"step": "shaky"})

    server.respond = lambda r: refusal(500) if r["model"] == "shaky" else r["model"]
    tasks = [run() for _ in range(5)]
    # So that a slow machine does not reach the first probe too soon.
    cluster.sql("UPDATE tierline.tier_health SET probe_at = probe_at + interval '1 hour'")
    tasks += [run() for _ in range(3)]
    assert [task["output"] for task in tasks] == ["strong"] * 8
    assert Counter(request["model"] for request in server.requests)["shaky"] == 5
    assert "failed 5 times in a row" in tasks[-1]["steps"][0]["attempts"][0]["reason"]

    cluster.sql("UPDATE tierline.tier_health SET probe_at = probe_at - interval '1 hour'")
    server.respond = lambda request: request["model"]
    eventually(lambda: run()["output"] == "shaky")
    assert run()["output"] == "shaky"


def test_priority_orders_a_tenants_tasks_and_starves_no_other_tenant(start_cluster, server):
    cluster = start_cluster(runner={"threads": 1})
    cluster.kill("runner")
    jobs = [("a", 0)] * 3 + [("a", 9)] * 4 + [("b", 0)]
    handles = [
        cluster.client.submit(
            "answer", {"text": f"{tenant}{priority}"}, tenant=tenant, priority=priority
        )
        for tenant, priority in jobs
    ]
    cluster.start("runner", "worker")
    for handle in handles:
        handle.result(60)
    order = [last_text(request) for request in server.requests]
    assert [job for job in order if job != "b0"] == ["a9"] * 4 + ["a0"] * 3
    assert order.index("b0") <= 2

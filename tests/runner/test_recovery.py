"""Runners die, freeze, hang and are redeployed; tasks go on, and nothing is paid for twice."""

import signal
import threading
import time
from decimal import Decimal

import pytest

from tests.support.cluster import eventually, throwaway_servers
from tests.support.model_server import Answer

RUNNER = {"lease": "2s", "threads": 4}


@pytest.fixture(scope="module")
def cluster(start_cluster):
    return start_cluster(runner=RUNNER, budgets=[{"per": "day", "usd": 100}])


def reach_latch(cluster, name, workflow="latched"):
    handle = cluster.client.submit(workflow, {"text": name})
    eventually(lambda: latch_runs(cluster, name))
    return handle


def latch_runs(cluster, name):
    path = cluster.folder / f"{name}.runs"
    return path.read_text().split() if path.exists() else []


def hold_back(server, model):
    """Makes the first request to `model` wait until the event is set."""
    release, seen = threading.Event(), []

    def respond(request):
        if request["model"] == model and not seen:
            seen.append(request)
            release.wait(60)
        return Answer("rude" if request["model"] == "cheap" else "Kind.")

    server.respond = respond
    return release, seen


def test_a_killed_runners_task_goes_on_elsewhere(cluster, server):
    handle = reach_latch(cluster, "killed")
    cluster.restart_runner()
    cluster.write("killed.open", "")
    assert handle.result(60)[1] == "find_order raised KeyError: 'missing'"
    assert len(server.asked("first killed")) == 1
    first_key, second_key = latch_runs(cluster, "killed")
    assert first_key == second_key
    cluster.assert_books_balance()
    assert sorted((c["step"], c["basis"]) for c in cluster.charges(handle.id)) == [
        ("find_order", "computed"),
        ("first", "computed"),
        ("latch", "computed"),
        ("latch", "estimated"),
        ("second", "computed"),
    ]
    assert handle.get()["latency"]["controller_ms"] >= 0


def test_an_answer_rejected_before_a_crash_is_not_bought_again(cluster, server):
    release, seen = hold_back(server, "strong")
    handle = cluster.client.submit("answer", {"text": "Hi"})
    eventually(lambda: seen)
    cluster.restart_runner()
    assert handle.result(60) == "Kind."
    billed_usd = server.tally_usd
    release.set()
    assert [request["model"] for request in server.requests] == ["cheap", "strong", "strong"]
    # Or the released call could land on the next test's bill.
    eventually(lambda: server.tally_usd > billed_usd)


def test_a_frozen_runner_wakes_to_post_a_correction_and_nothing_else(cluster, server):
    release, seen = hold_back(server, "strong")
    handle = cluster.client.submit("answer", {"text": "Hi"})
    eventually(lambda: seen)
    cluster.processes["runner"].send_signal(signal.SIGSTOP)
    cluster.start("other", "worker")
    finished = handle.wait(60)
    eventually(lambda: "estimated" in [charge["basis"] for charge in cluster.charges(handle.id)])
    release.set()
    cluster.processes["runner"].send_signal(signal.SIGCONT)
    [correction] = eventually(
        lambda: [c for c in cluster.charges(handle.id) if c["kind"] == "correction"]
    )
    cluster.kill("other")
    [estimate] = [c for c in cluster.charges(handle.id) if c["basis"] == "estimated"]
    assert correction["corrects_charge_id"] == estimate["charge_id"]
    assert Decimal(handle.get()["cost_usd"]) == server.tally_usd
    assert handle.get()["finished_at"] == finished["finished_at"]
    cluster.assert_books_balance()


def test_a_stopping_runner_finishes_its_step_and_hands_the_task_back(cluster, server):
    handle = reach_latch(cluster, "drained")
    runner = cluster.processes.pop("runner")
    runner.terminate()
    eventually(lambda: "runner is stopping" in cluster.log("runner"))
    cluster.write("drained.open", "")
    assert runner.wait(60) == 0
    assert handle.get()["state"] == "queued"
    eventually(lambda: cluster.http.get("/healthz").status_code == 503)
    cluster.start("runner", "worker")
    handle.result(60)
    assert len(latch_runs(cluster, "drained")) == 1
    assert {charge["basis"] for charge in cluster.charges(handle.id)} == {"computed"}


def keep_restarting(cluster, handle):
    def has_ended():
        if cluster.processes["runner"].poll() is not None:
            cluster.restart_runner()
        return handle.get(steps=False)["finished_at"]

    eventually(has_ended, timeout_s=150)
    return handle.get()


def test_a_task_that_kills_its_runner_is_set_aside_and_others_go_on(cluster, server):
    innocent = reach_latch(cluster, "innocent")
    poison = cluster.client.submit("poison", {})
    cluster.processes["runner"].wait(60)
    cluster.write("innocent.open", "")
    assert keep_restarting(cluster, poison)["error"].startswith("RunnerCrashed")
    assert keep_restarting(cluster, innocent)["state"] == "completed"
    cluster.assert_books_balance()


def configure_next_runner(cluster, **settings):
    cluster.write("tierline.yaml", cluster.config | {"runner": RUNNER | settings})


def test_an_emptied_redis_loses_no_task_and_tenants_take_turns(cluster, server):
    configure_next_runner(cluster, threads=1)
    cluster.kill("runner")
    handles = [
        cluster.client.submit("answer", {"text": tenant}, tenant=tenant) for tenant in "aaaaabb"
    ]
    cluster.redis.flushdb()
    cluster.start("runner", "worker")
    for handle in handles:
        handle.result(60)
    order = "".join(request["messages"][-1]["content"] for request in server.requests)
    assert sorted(order) == list("aaaaabb")
    assert order.endswith("aa")


def test_a_hung_step_recycles_its_runner(cluster, server):
    configure_next_runner(cluster, step_timeout="1s")
    cluster.restart_runner()
    handle = reach_latch(cluster, "hung")
    assert cluster.processes["runner"].wait(60) != 0
    cluster.write("hung.open", "")
    assert keep_restarting(cluster, handle)["state"] == "completed"
    assert len(server.asked("first hung")) == 1


def test_tasks_outlast_restarts_of_postgres_and_redis(start_cluster, server, tmp_path):
    with throwaway_servers(tmp_path / ".tierline") as servers:
        cluster = start_cluster(servers=servers, runner={"lease": "4s"})
        handle = reach_latch(cluster, "outage")
        servers.postgres.stop()
        stopped_s = time.monotonic()
        servers.redis.stop()
        assert cluster.http.get(f"/v1/tasks/{handle.id}").status_code == 503
        cluster.write("outage.open", "")
        eventually(lambda: "db.database: cannot reach Postgres" in cluster.log("runner"))
        time.sleep(max(stopped_s + 4.5 - time.monotonic(), 0))  # past the lease
        servers.postgres.start()
        later = cluster.client.submit("echo", {"sent": "with no broker"})
        servers.redis.start()
        handle.result(60)
        assert later.result(60) == {"sent": "with no broker"}
        assert {charge["basis"] for charge in cluster.charges(handle.id)} == {"computed"}
        assert "requeued" not in [event["type"] for event in handle.events()]
        cluster.__exit__()

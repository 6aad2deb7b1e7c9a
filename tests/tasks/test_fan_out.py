"""run.map, and an agent's parallel tool calls."""

import threading
from collections import Counter
from decimal import Decimal

import pytest

from tests.support.cluster import eventually
from tests.support.model_server import Answer, last_text, refusal


@pytest.fixture(scope="module")
def cluster(start_cluster):
    rules = [{"when": {"step": "risk"}, "route": ["cheap"]}, {"route": ["strong"]}]
    return start_cluster(rules=rules, runner={"lease": "2s"})


@pytest.fixture(autouse=True)
def answers(server):
    server.respond = lambda r: refusal(400) if last_text(r) == "bad" else f"on {last_text(r)}"


def test_branches_run_side_by_side_up_to_their_bound(cluster, server):
    four_at_once, in_flight, most = threading.Barrier(4), [], []

    def respond(request):
        in_flight.append(1)
        four_at_once.wait(20)
        most.append(len(in_flight))
        four_at_once.wait(20)
        in_flight.pop()
        return Answer(f"on {last_text(request)}", work_s=0.2)

    server.respond = respond
    clauses = [str(number) for number in range(12)]
    task = cluster.run("review", {"clauses": clauses, "at_once": 4})
    assert task["output"] == [f"on {clause}" for clause in clauses]
    assert max(most) == 4
    assert Decimal(task["cost_usd"]) == server.tally_usd
    # Three rounds lie on the critical path, not twelve calls.
    assert task["latency"]["hops"] == 3
    assert task["latency"]["controller_ms"] >= 0


def test_rules_and_charges_see_a_steps_name_and_show_sees_its_path(cluster, server):
    task = cluster.run("review", {"clauses": ["a", "b"]})
    assert {(c["step"], c["tier"]) for c in cluster.charges(task["id"])} == {("risk", "cheap")}
    assert "clauses[1]/risk" in cluster.cli("show", task["id"]).stdout
    cluster.client.record_outcome(task["id"], step="clauses[1]/risk", label="low", human_minutes=1)
    assert cluster.charges(task["id"])[-1]["step"] == "risk"
    assert cluster.run("review", {"clauses": []})["output"] == []


def test_an_error_belongs_to_its_item_and_a_retry_repeats_only_that(cluster, server):
    lenient = cluster.run("review", {"clauses": ["a", "bad", "c"], "lenient": True})
    assert lenient["output"] == ["on a", "TierUnavailable", "on c"]

    handle = cluster.client.submit("review", {"clauses": ["file-1", "x", "y"], "at_once": 1})
    error = handle.wait(60)["error"]
    assert "1 of 3 items of 'clauses' failed; the first, clauses[0], with ToolError" in error
    cluster.write("file-1", "")
    handle.retry()
    assert handle.result(60) == ["on file-1", "on x", "on y"]
    assert [len(server.asked(clause)) for clause in ("file-1", "x", "y")] == [1, 1, 1]


def test_a_crash_repeats_only_unfinished_steps(cluster, server):
    clauses = ["a", "b", "latch-1", "latch-2", "e", "f"]
    handle = cluster.client.submit("review", {"clauses": clauses, "at_once": 2})
    eventually(lambda: len(list(cluster.folder.glob("latch-*.runs"))) == 2)
    cluster.restart_runner()
    cluster.write("latch-1.open", "")
    cluster.write("latch-2.open", "")
    assert handle.result(60) == [f"on {clause}" for clause in clauses]
    assert Counter(map(last_text, server.requests)) == Counter(clauses)
    cluster.assert_books_balance()


def test_a_branch_waits_while_the_others_finish(cluster, server):
    handle = cluster.client.submit("review", {"clauses": ["ask-1", "b", "ask-2"], "at_once": 1})
    eventually(lambda: handle.get()["state"] == "waiting")
    assert len(server.requests) == 3
    steps = [question["step"] for question in cluster.client.questions(task_id=handle.id)]
    assert steps == ["clauses[0]/approve", "clauses[2]/approve"]
    handle.signal("clauses[2]/approve", "second")
    eventually(lambda: handle.get()["waiting_for"] == "clauses[0]/approve")
    handle.signal("approve", "first")
    assert handle.result(60) == ["first", "on b", "second"]
    assert len(server.requests) == 3
    assert [event["type"] for event in handle.events()].count("question") == 2


def test_branches_share_the_tasks_budget(cluster):
    task = cluster.run("spend_widely", {})
    assert (task["output"], task["cost_usd"]) == (5, "0.005")


def test_an_agents_parallel_calls_run_in_parallel_and_answer_in_order(cluster, server):
    calls = Answer(calls=[("meet", {"name": name}) for name in "abc"])
    server.respond = lambda request: calls if len(request["messages"]) == 1 else "Done."
    task = cluster.run("gather", {})
    told = [(m["tool_call_id"], m["content"]) for m in server.requests[1]["messages"][2:]]
    assert told == [("call_0", "met a"), ("call_1", "met b"), ("call_2", "met c")]
    tool_ms = [s["attempts"][0]["tool_ms"] for s in task["steps"] if s["kind"] == "tool"]
    assert task["latency"]["tool_ms"] in [pytest.approx(ms, abs=0.01) for ms in tool_ms]


def test_a_signal_by_name_answers_one_question_and_leaves_the_others_open(cluster, server):
    handle = cluster.client.submit("review", {"clauses": ["ask-1", "ask-2", "latch-3"]})
    eventually(lambda: len(cluster.client.questions(task_id=handle.id)) == 2)
    handle.signal("approve", "one")
    [other] = cluster.client.questions(task_id=handle.id)
    cluster.client.answer(other["id"], "two")
    cluster.write("latch-3.open", "")
    assert sorted(handle.result(60)) == ["on latch-3", "one", "two"]


def test_a_branch_that_no_longer_reaches_its_wait_fails_the_task(cluster):
    for name in "pq":
        cluster.write(name, "A draft.")
    handle = cluster.client.submit("read_then_wait", {"files": ["p", "q"]})
    eventually(lambda: handle.get()["state"] == "waiting")
    (cluster.folder / "p").unlink()
    handle.signal("files[0]/approve", "A draft.")
    assert "ended with FileNotFoundError" in handle.wait(60)["error"]

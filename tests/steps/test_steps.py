"""Steps through Celery, Redis and Postgres, against a server that keeps its own bill."""

from decimal import Decimal

import pytest

from tests.support.model_server import Answer, refusal

EXITS = """
import sys

from tierline import tool, workflow


@tool(cost_usd="0.5", max_cost_usd=1)
def interrupted():
    raise KeyboardInterrupt


@workflow
def exits(run, where: str):
    return run.call(interrupted) if where == "tool" else run.ask("reply", "Hi", check=sys.exit)
"""


@pytest.fixture(scope="module")
def cluster(start_cluster):
    return start_cluster(workflows=["flows", "long_flows", "exits"], files={"exits.py": EXITS})


def by_model(**replies):
    return lambda request: replies[request["model"]]


@pytest.mark.parametrize("where", ["tool", "check"])
def test_a_call_is_settled_though_its_tool_or_its_check_ends_the_task(cluster, server, where):
    task = cluster.run("exits", where)
    assert task["state"] == "failed"
    assert Decimal(task["cost_usd"]) == (Decimal("0.5") if where == "tool" else server.tally_usd)
    assert [charge["basis"] for charge in cluster.charges(task["id"])] == ["computed"]


def test_a_task_costs_what_the_server_billed(cluster, server):
    server.respond = lambda request: Answer(
        "Hello.", input_tokens=1234, cached_tokens=1000, output_tokens=7
    )
    task = cluster.run("answer", {"text": "Hi"})
    assert (task["state"], task["outcome"], task["output"]) == ("completed", "resolved", "Hello.")
    assert Decimal(task["cost_usd"]) == server.tally_usd == Decimal("0.001024")
    [charge] = cluster.charges(task["id"])
    assert (charge["kind"], charge["basis"], charge["purpose"]) == ("model", "computed", "serve")
    assert (charge["step"], charge["tier"], charge["region"]) == ("reply", "cheap", "eu")
    assert (charge["input_tokens"], charge["cached_input_tokens"]) == (1234, 1000)
    cluster.assert_books_balance()


def test_a_rejected_answer_escalates_and_is_charged(cluster, server):
    server.respond = by_model(cheap="A rude answer.", strong="A kind answer.")
    task = cluster.run("answer", {"text": "Hi"})
    [step] = task["steps"]
    assert task["output"] == "A kind answer."
    assert [(a["tier"], a["state"]) for a in step["attempts"]] == [
        ("cheap", "rejected"),
        ("strong", "accepted"),
    ]
    assert step["escalated"]
    assert Decimal(task["cost_usd"]) == server.tally_usd
    shown = cluster.cli("show", task["id"]).stdout
    assert "rule 2: step is reply" in shown
    assert "cheap was rejected: it failed its check" in shown


def test_the_evidence_for_a_decision_is_kept(cluster, server):
    server.respond = by_model(cheap="A rude answer.", strong="A kind answer.")
    task = cluster.run("answer", {"text": "Hi"}, tenant="acme")
    [step] = cluster.sql("SELECT * FROM tierline.steps WHERE task_id = %s", task["id"])
    assert step["facts"]["tenant"] == "acme"
    assert step["facts"]["max_output_tokens"] == 50
    assert step["decision"]["call_probability"] == {"cheap": 1, "strong": 0}
    assert step["prompt_fingerprint"]
    attempts = cluster.sql(
        "SELECT answer, check_passed, identity FROM tierline.attempts "
        "JOIN tierline.tier_fingerprints ON fingerprint = tier_fingerprint "
        "WHERE task_id = %s ORDER BY started_at",
        task["id"],
    )
    assert [(a["answer"]["text"], a["check_passed"], a["identity"]["model"]) for a in attempts] == [
        ("A rude answer.", False, "cheap"),
        ("A kind answer.", True, "strong"),
    ]


def test_when_every_answer_is_rejected_the_task_fails_with_each_reason(cluster, server):
    server.respond = by_model(cheap=Answer("Long", finish_reason="length"), strong="rude")
    task = cluster.run("answer", {"text": "Hi"})
    assert (task["state"], task["outcome"]) == ("failed", "unresolved")
    assert task["error"] == (
        "AnswerRejected: step 'reply': cheap was rejected: it was cut off at max_output_tokens; "
        "strong was rejected: it failed its check"
    )
    assert Decimal(task["cost_usd"]) == server.tally_usd > 0


def test_a_transport_retry_is_free_and_no_escalation(cluster, server):
    replies = iter([refusal(429, retry_after_ms=10), "Hello."])
    server.respond = lambda request: next(replies)
    task = cluster.run("answer", {"text": "Hi"})
    [step] = task["steps"]
    assert [(a["tier"], a["state"]) for a in step["attempts"]] == [
        ("cheap", "failed"),
        ("cheap", "accepted"),
    ]
    assert not step["escalated"]
    assert len(cluster.charges(task["id"])) == 1


def test_a_cut_stream_is_an_estimated_charge_and_never_an_answer(cluster, server):
    server.respond = by_model(cheap=Answer("Half an ans", is_cut=True), strong="Whole.")
    task = cluster.run("answer", {"text": "Hi"})
    assert task["output"] == "Whole."
    assert [c["basis"] for c in cluster.charges(task["id"])] == ["estimated"] * 2 + ["computed"]
    cluster.assert_books_balance()


def test_each_turn_of_an_agent_is_tiered_by_itself(cluster, server):
    server.respond = by_model(
        cheap=Answer(calls=[("find_order", {"order_id": "A1"})]), strong="It has shipped."
    )
    task = cluster.run("assist", {"text": "Where is A1?"})
    assert task["output"] == "It has shipped."
    assert [(s["path"], s["turn"], s["tier"]) for s in task["steps"]] == [
        ("assist", 1, "cheap"),
        ("assist/find_order", None, None),
        ("assist", 2, "strong"),
    ]
    assert (
        server.requests[0]["tools"][0]["function"]["description"] == "Look an order up by its id."
    )
    assert server.requests[1]["messages"][-1] == {
        "role": "tool",
        "tool_call_id": "call_0",
        "content": '{"id": "A1", "status": "shipped"}',
    }
    assert Decimal(task["cost_usd"]) == server.tally_usd + Decimal("0.001")


def test_data_stays_in_the_regions_that_its_class_allows(cluster, server):
    server.respond = by_model(cheap=refusal(400), strong="Hello.")
    task = cluster.run("private", {"text": "Hi"}, data_class="public")
    assert task["state"] == "failed"
    assert "strong was passed over: public and pii data may not go to region us" in task["error"]
    assert [request["model"] for request in server.requests] == ["cheap"]

    assert cluster.run("answer", {"text": "Hi"}, data_class="export")["output"] == "Hello."
    assert [request["model"] for request in server.requests] == ["cheap", "strong"]


def test_a_tasks_times_add_up_and_a_slow_network_breaches_its_budget(cluster, server):
    server.respond = lambda request: Answer("Hello.", work_s=0.3, delay_s=0.25)
    task = cluster.run("hurry", {"text": "Hi"})
    [times] = cluster.sql("SELECT * FROM finance.task_latency WHERE task_id = %s", task["id"])
    parts = [times[f"{p}_ms"] for p in ("queue", "network", "inference", "tool", "controller")]
    assert sum(parts) == times["total_ms"]
    assert min(parts) >= 0
    assert times["network_ms"] >= 250
    assert times["inference_ms"] >= 300
    assert (times["hops"], times["breached"], times["network_estimated"]) == (1, True, False)


def test_a_workflows_own_error_is_shown_with_its_traceback(cluster):
    task = cluster.run("echo", {"raise": "no \x00 good"})
    assert task["error"] == "ValueError: no \ufffd good"
    assert "flows.py" in task["traceback"]


def test_a_result_that_json_cannot_hold_says_what_to_change(cluster):
    assert "return plain data or a pydantic" in cluster.run("echo", {"unwritable": True})["error"]


def test_awkward_text_survives_the_database(cluster, server):
    text = "nul \x00, separator \u2028, emoji \U0001f600, escape \\u0000"
    server.respond = lambda request: text
    assert cluster.run("answer", {"text": text})["output"] == text
    payload = {"z": 1, "a": [1.10, 10**30], "text": text}
    assert list(cluster.run("echo", payload)["output"].items()) == list(payload.items())

"""Confidence thresholds, judges and repairs."""

import json
import math
import threading
from decimal import Decimal

import pytest

from tests.support.cluster import eventually
from tests.support.model_server import Answer, last_text, refusal

RULES = [
    {"when": {"kind": "risky"}, "route": ["cheap", "strong"], "min_confidence": 0.8},
    {
        "when": {"step": "judged"},
        "route": ["cheap", "strong"],
        "judge": {"tier": "strong", "criteria": "It names a date."},
    },
    {"when": {"step": "chat"}, "route": ["cheap"], "judge": {"tier": "strong"}},
    {"when": {"step": "stubborn"}, "route": ["cheap", "strong"], "repairs": 2},
    {"when": {"kind": "classify"}, "route": ["cheap"]},
    {"route": ["strong"]},
]


@pytest.fixture(scope="module")
def cluster(start_cluster):
    return start_cluster(
        rules=RULES, runner={"lease": "2s"}, tenants={"small": {"tiers": ["cheap"]}}
    )


def attempts(task):
    return [(a["tier"], a["role"], a["state"]) for a in task["steps"][0]["attempts"]]


def with_judge(ruling):
    def respond(request):
        if "response_format" in request:
            return ruling(request) if callable(ruling) else ruling
        return f"From {request['model']}."

    return respond


def test_a_steps_kind_is_inferred_from_its_output(cluster, server):
    server.respond = lambda request: '{"value": "login"}'
    assert cluster.run("classify", {"text": "Hi"})["steps"][0]["tier"] == "cheap"


@pytest.mark.parametrize(("chance", "tier"), [(0.95, "cheap"), (0.4, "strong"), (None, "strong")])
def test_an_unsure_answer_escalates(cluster, server, chance, tier):
    server.respond = lambda r: Answer(r["model"], logprob=chance and math.log(chance))
    task = cluster.run("ask", {"step": "s", "kind": "risky"})
    assert task["output"] == tier
    assert task["steps"][0]["attempts"][0]["confidence"] == pytest.approx(chance)
    assert [bool(r.get("logprobs")) for r in server.requests] == [True, False][
        : len(server.requests)
    ]


def test_a_judge_that_accepts_is_charged_and_is_no_escalation(cluster, server):
    server.respond = with_judge('{"accept": true, "reason": "It does."}')
    task = cluster.run("ask", {"step": "judged", "text": "When?"})
    assert (task["output"], task["steps"][0]["tier"]) == ("From cheap.", "cheap")
    assert attempts(task) == [("cheap", "answer", "accepted"), ("strong", "judge", "accepted")]
    assert not task["steps"][0]["escalated"]
    assert Decimal(task["cost_usd"]) == server.tally_usd
    assert "It names a date." in server.requests[1]["messages"][0]["content"]
    assert json.loads(last_text(server.requests[1]))["answer"] == "From cheap."


@pytest.mark.parametrize(
    ("ruling", "why"),
    [
        ('{"accept": false, "reason": "No date."}', "said: No date."),
        ("Looks fine to me!", "gave no clear ruling"),
        (refusal(400), "could not serve"),
    ],
)
def test_an_answer_that_the_judge_does_not_accept_escalates(cluster, server, ruling, why):
    server.respond = with_judge(ruling)
    task = cluster.run("ask", {"step": "judged"})
    assert task["output"] == "From strong."
    assert task["steps"][0]["escalated"]
    assert why in task["steps"][0]["attempts"][0]["problem"]
    assert Decimal(task["cost_usd"]) == server.tally_usd


def test_an_answer_that_awaits_its_judge_outlasts_a_crash(cluster, server):
    released = threading.Event()
    server.respond = with_judge(lambda r: released.wait(60) and '{"accept": true, "reason": ""}')
    handle = cluster.client.submit("ask", {"step": "judged"})
    eventually(lambda: len(server.requests) == 2)
    cluster.restart_runner()
    released.set()
    assert handle.result(60) == "From cheap."
    assert [request["model"] for request in server.requests] == ["cheap", "strong", "strong"]


def test_with_its_judge_out_of_reach_a_step_fails_closed(cluster, server):
    error = cluster.run("ask", {"step": "judged"}, tenant="small")["error"]
    assert "its answer needs strong as judge, and tenant small may not use it" in error
    assert not server.requests


def test_the_last_tier_is_told_what_was_wrong_and_may_repair_it(cluster, server):
    server.respond = lambda request: "Kind." if len(request["messages"]) > 1 else "rude"
    task = cluster.run("ask", {"step": "stubborn"})
    assert task["output"] == "Kind."
    assert [role for _, role, _ in attempts(task)] == ["answer", "answer", "repair"]
    assert server.requests[-1]["messages"][1:] == [
        {"role": "assistant", "content": "rude"},
        {
            "role": "user",
            "content": "That answer was rejected: it failed its check. Give a corrected one.",
        },
    ]


def test_repairs_are_bounded_and_then_the_workflow_can_catch_the_failure(cluster, server):
    server.respond = lambda request: "rude"
    task = cluster.run("ask", {"step": "stubborn"})
    assert task["output"].startswith("caught: step 'stubborn'")
    assert [request["model"] for request in server.requests] == ["cheap"] + ["strong"] * 3
    assert Decimal(task["cost_usd"]) == server.tally_usd


def test_an_outside_agent_gets_no_answer_that_its_judge_has_not_seen(cluster, server):
    server.respond = lambda request: Answer("We promise a refund and", finish_reason="length")
    assert "AnswerRejected" in cluster.run("own_client", {})["error"]

"""Replay's estimates and tune's choices, on simulated histories whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from benchmarks.replay import CASES, Case, World, policy_at
from tierline_policies.lint.analysis import analyse
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.replay.candidate import replay
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import Tokens
from tierline_policies.replay.search import Goal
from tierline_policies.replay.tuning import tune
from tierline_policies.routing.facts import TierFacts
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.quality import Floor

LABELLED, AUDITED, EARLY = CASES.values()
AROUND = Surroundings({"cheap": 1, "strong": 1}, {"desk": None}, {}, {}, {})
BOTH_ASKED = Case(2, 1.0, 1.0, audit_share=0, label_share=1)


def world(case, tasks=1000):
    return World(tasks, case, np.random.default_rng(0))


def with_floor(**floor):
    body = policy_at(LABELLED, 0.5).body()
    body["rules"][0] = {"when": {"step": "answer"}, "route": ["cheap", "strong"], "floor": floor}
    return Policy.model_validate(body)


def tuned(history, policy=None, *, p95_ms=None, rework_usd=None, **floor):
    goal = Goal(Floor(**floor), "strong", p95_ms, rework_usd, step="answer")
    return tune(history, policy or policy_at(BOTH_ASKED, 1.0), goal, AROUND)


def chosen(tuning):
    [point] = [point for point in tuning.steps[0]["curve"] if point["is_chosen"]]
    return point


def ran_under(policy, history):
    """As if the policy's floor had set the thresholds and the audits that were recorded."""
    for task in history.tasks:
        task.steps[2].rule = policy.rules[0]
    return history


@pytest.fixture(scope="module")
def both_asked():
    return world(BOTH_ASKED, 600).history()


@pytest.mark.parametrize("case", [LABELLED, replace(AUDITED, audit_share=0.3)])
def test_labels_and_audits_give_an_estimate_near_the_truth(case):
    tasks = world(case, 2000)
    result = replay(tasks.history(), policy_at(case, case.candidate_at))
    ran = tasks.run(case.candidate_at, with_audits=False)
    figures = result["figures"]
    true_usd = ran["cost_usd"].sum() / ran["is_resolved"].sum()
    assert figures["cost_per_resolved_usd"]["candidate"]["value"] == approx(true_usd, rel=0.05)
    assert figures["rework_rate"]["candidate"]["value"] == approx(
        ran["is_reworked"].mean(), abs=0.02
    )
    assert result["tier_mix"]["cheap"]["candidate"]["value"] == approx(ran["is_cheap"].mean() / 3)
    assert not result["gaps"]


def test_calls_that_were_not_random_stand_for_no_others():
    history = world(AUDITED).history()
    for step in history.steps():
        step.decision = step.decision.model_copy(update={"call_probability": {}})
    result = replay(history, policy_at(AUDITED, 0.8))
    assert result["figures"]["cost_per_resolved_usd"]["candidate"]["value"] is None
    assert result["gaps"][0]["lacks"] == "call"


def test_audits_count_by_their_chance():
    """The dear steps were audited eight times as often."""
    case = replace(AUDITED, recorded_at=0.01, audit_share=0.1)
    tasks = world(case, 2000)
    is_long = tasks.score > 0.8
    tasks.outputs["strong"][2] = np.where(is_long, 300, 1)
    tasks.is_audited = np.random.default_rng(1).random(2000) < np.where(is_long, 0.8, 0.1)
    history = tasks.history()
    for task, chance in zip(history.tasks, np.where(is_long, 0.8, 0.1), strict=True):
        step = task.steps[2]
        step.decision = step.decision.model_copy(update={"call_probability": {"strong": chance}})
    result = replay(history, policy_at(case, 1.0), rework_usd=0)
    was, now = tasks.run(0.01, with_audits=True), tasks.run(1.0, with_audits=False)
    true_usd = (now["cost_usd"] - now["rework_usd"] + was["rework_usd"]).mean()
    assert result["figures"]["cost_per_task_usd"]["candidate"]["value"] == approx(
        true_usd, rel=0.02
    )


def test_a_step_that_only_a_learned_tier_saw_is_sized_as_the_strong_tier_billed_its_like():
    history = world(BOTH_ASKED, 5).history()
    *billed, unbilled = (task.steps[2] for task in history.tasks)
    for step in billed:
        step.tokens = Tokens(3 * step.facts.input_tokens, 0)
    tiers = {"cheap": TierFacts(is_learned=True), "strong": TierFacts()}
    unbilled.facts = unbilled.facts.model_copy(update={"tiers": tiers})
    unbilled.calls, unbilled.tokens = unbilled.calls[:1], Tokens(unbilled.facts.input_tokens, 0)
    guesses = Guesses(history)
    assert guesses.call(unbilled, "strong") == guesses.call(billed[0], "strong")


def test_rounding_of_charges_is_no_difference():
    history = world(LABELLED, 20).history()
    history.tasks[0].steps[0].charged_usd -= 1e-10
    figures = replay(history, policy_at(LABELLED, LABELLED.recorded_at))["figures"]
    assert figures["cost_per_task_usd"]["difference"]["interval"] == [0, 0]


def test_a_floor_is_replayed_at_its_cheapest_threshold_with_audits(both_asked):
    free = replay(both_asked, with_floor(min_accuracy=0.9, audit={"share": 0}))
    audited = replay(both_asked, with_floor(min_accuracy=0.9, audit={"share": 0.5}))
    [floor] = free["floors"]
    assert 0.9 <= floor["quality"] < 0.915 and "only once certified" in floor["message"]

    ran = world(BOTH_ASKED, 600).run(floor["threshold"], with_audits=False)
    usd = [r["figures"]["cost_per_task_usd"]["candidate"]["value"] for r in (free, audited)]
    assert usd[1] - usd[0] == approx(0.5 * (ran["usd"]["strong"][2] * ran["is_cheap"]).mean())
    capped = with_floor(min_accuracy=0.9, audit={"share": 0.5, "max_per_day": 10})
    [limited] = replay(replace(both_asked, tasks_per_day=1000), capped)["floors"]
    assert limited["audit_share"] == approx(0.01 / floor["cheap_share"])
    assert replay(both_asked, with_floor(min_accuracy=0.999))["floors"][0]["threshold"] is None


def test_the_floor_in_force_keeps_its_certificates_and_audits():
    policy = with_floor(min_accuracy=0.7)
    history = ran_under(policy, world(replace(AUDITED, recorded_at=0.8), 100).history())
    same, unaudited = (
        replay(history, each)["figures"]["cost_per_task_usd"]["difference"]
        for each in (policy, with_floor(min_accuracy=0.7, audit={"share": 0}))
    )
    assert same["interval"] == [0, 0]
    audits_usd = sum(call.usd for step in history.steps() for call in step.calls if call.is_audit)
    assert unaudited["value"] == approx(-audits_usd / 100)


def test_an_unmet_floor_serves_no_answer_of_a_tier_that_was_never_asked():
    history = world(BOTH_ASKED, 40).history()
    for task in history.tasks:
        del task.steps[2].calls[0]
        task.steps[2].decision = task.steps[0].decision
    result = replay(history, with_floor(min_accuracy=0.7))
    assert result["tier_mix"]["strong"]["candidate"]["value"] == 1
    assert result["figures"]["rework_rate"]["difference"]["value"] == 0


def test_tune_raises_a_low_floor_and_removes_none():
    history = world(BOTH_ASKED, 120).history()
    for task in history.tasks:
        task.steps[2].calls[0].answer = "right"
    low = with_floor(min_accuracy=0.5, confidence_level=0.99, audit={"share": 0})
    for step in (task.steps[2] for task in history.tasks):
        step.decision = step.decision.model_copy(update={"certificate": 1})
    tuning = tuned(history, low, rework_usd=0, min_accuracy=0.8)
    assert any("has served under a certificate" in note for note in tuning.notes)
    assert tuning.policy.rules[0].floor == low.rules[0].floor.model_copy(
        update={"min_accuracy": 0.8}
    )
    assert all(p["has_floor"] or p["route"] == ["strong"] for p in tuning.steps[0]["curve"])
    # The curve starts from what ran, which paid both tiers, and not from today's rule.
    half = [history.tasks[i] for i in np.random.default_rng(0).permutation(120)[::2]]
    usd = sum(task.cost_usd - task.steps[2].calls[1].usd for task in half)
    resolved = sum(task.outcome == "resolved" for task in half)
    assert chosen(tuning)["cost_per_resolved_usd"] == approx(usd / resolved)


@pytest.mark.parametrize(
    "floor", [{"min_accuracy": 0.85}, {"max_loss": 0.1}, {"min_agreement": 0.85}]
)
def test_tune_writes_a_floor_that_holds_on_the_other_half(both_asked, floor):
    tuning = tuned(both_asked, rework_usd=0, **floor)
    assert tuning.verdict == "changed" and not analyse(tuning.policy, AROUND)
    rule = tuning.policy.rules[0]
    assert len(tuning.policy.rules) == 2 and rule.floor.measure in floor
    assert chosen(tuning)["meets_floor"] and chosen(tuning)["cheap_share"] > 0.4
    assert tuning.held_out["tasks"] == 300
    assert tuning.held_out["figures"]["cost_per_task_usd"]["difference"]["bounds"][1] < 0


@pytest.mark.parametrize("is_checked", [False, True])
def test_tune_offers_a_cheap_tier_only_under_a_floor_or_a_check(is_checked):
    history = world(BOTH_ASKED, 120).history()
    for step in (task.steps[2] for task in history.tasks):
        step.calls[0].answer, step.calls[0].score = "right", None
        step.facts = step.facts.model_copy(update={"checked": is_checked})
    new, _ = tuned(history, rework_usd=0, min_accuracy=0.5).policy.rules[:2]
    assert (new.route[0], new.when.checked) == (("cheap", True) if is_checked else ("strong", None))


def test_dear_rework_buys_more_quality_than_the_floor_asks(both_asked):
    free, dear = (tuned(both_asked, rework_usd=usd, min_accuracy=0.7) for usd in (0, 0.02))
    assert chosen(dear)["quality"] > chosen(free)["quality"]
    assert dear.policy.rules[0].floor.min_accuracy > 0.85
    assert any("a stricter floor" in note for note in dear.notes)


def test_a_latency_budget_changes_the_choice_or_is_refused(both_asked):
    free = tuned(both_asked, rework_usd=1, min_accuracy=0.7)
    p95_ms = free.held_out["figures"]["latency_p95_ms"]["candidate"]["value"]
    hurried = tuned(both_asked, rework_usd=1, min_accuracy=0.7, p95_ms=0.9 * p95_ms)
    assert chosen(hurried)["cheap_share"] > chosen(free)["cheap_share"]
    assert tuned(both_asked, min_accuracy=0.7, p95_ms=100).verdict == "too_slow"


def test_tune_says_when_it_has_nothing_to_offer(both_asked):
    assert tuned(both_asked, min_accuracy=0.999).verdict == "floor_unmet"
    assert tuned(world(EARLY, 100).history(), min_accuracy=0.9).verdict == "no_evidence"
    best = with_floor(min_accuracy=0.85)
    again = tuned(both_asked, best, rework_usd=0, min_accuracy=0.85)
    assert (again.verdict, again.policy) == ("already_best", None)


def test_a_choice_that_fails_on_the_other_half_is_not_offered():
    history = world(BOTH_ASKED, 200).history()
    for number in np.random.default_rng(0).permutation(200)[1::2]:
        history.tasks[number].steps[2].calls[0].answer = "wrong"
    tuning = tuned(history, rework_usd=0, min_accuracy=0.85)
    assert (tuning.verdict, tuning.policy) == ("unconfirmed", None)

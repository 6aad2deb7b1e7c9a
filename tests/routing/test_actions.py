"""What a step does next, which live steps and replays share."""

import pytest

from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import (
    Call,
    History,
    PastStep,
    StepKey,
    TierCard,
    Tokens,
)
from tierline_policies.replay.plans import Plan
from tierline_policies.replay.walk import follow
from tierline_policies.routing.actions import Ask, Miss, Route, next_action
from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import Facts, TierFacts
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.reasons import OUT_OF_MONEY, Reason

FACTS = Facts(
    **dict.fromkeys(("workflow", "step", "tenant", "feature"), "any"),
    input_tokens=1,
    max_output_tokens=1,
    has_choices=True,
    tiers=dict.fromkeys("abc", TierFacts())
    | {"own": TierFacts(is_hardware=True), "learned": TierFacts(is_learned=True)},
)


def route_of(**rule):
    policy = Policy.model_validate({"name": "p", "rules": [rule]})
    return Route(policy.rules[0], FACTS, decide(policy, FACTS))


@pytest.mark.parametrize(
    ("rule", "reasons", "asked"),
    [
        ({"route": ["a", "b"], "repairs": 2}, "check schema judge check", "a b b+ b+"),
        ({"route": ["a", "b"]}, "check unsure", "a b"),
        ({"route": ["a", "b"], "fallback": {"a": "c"}}, "down skipped refusal", "a c b"),
        ({"route": ["a"], "fallback": {"a": "c"}}, "check down", "a a+"),
        ({"route": ["learned"], "min_confidence": 0.5}, "check", "learned"),
        ({"route": ["a", "b"]}, "cap", "a"),
        ({"route": ["a", "b"]}, "overflow_cap down", "a b"),
        ({"route": ["a", "b"], "out_of_money": "wait"}, "overflow_cap", "a"),
        ({"route": ["a", "b"], "out_of_money": "local"}, "task_budget down", "a own"),
        (
            {"route": ["own", "b"], "out_of_money": "wait"},
            "full overflow_cap down cap",
            "own b own b",
        ),
    ],
)
def test_a_route_escalates_falls_back_repairs_and_stops(rule, reasons, asked):
    route, misses, asks = route_of(**rule), [], []
    for reason in map(Reason, reasons.split()):
        ask = next_action(route, misses)
        asks.append(ask.tier + "+" * bool(ask.repair))
        misses.append(Miss(ask.tier, reason, "", "no money" if reason in OUT_OF_MONEY else None))
    assert asks == asked.split()
    assert not isinstance(next_action(route, misses), Ask)


def test_a_replay_expects_no_repair_of_a_learned_tier():
    then = route_of(route=["learned", "a"], min_confidence=0.5)
    calls = [Call("learned", "rejected", 1, 1, "", 0, is_valid=False), Call("a", "accepted", 5, 1)]
    step = PastStep(
        StepKey("any", "any"), FACTS, then.rule, then.decision, calls, calls[1], Tokens(1, 1), 6
    )
    guesses = Guesses(History([], {"learned": TierCard(lambda tokens, ms: 1, 1)}))
    now = route_of(route=["learned"], min_confidence=0.5)
    walk = follow(step, Plan(now.rule, now.decision), guesses)
    assert (walk.endings, walk.high_usd, walk.lack) == ([None], 1, None)

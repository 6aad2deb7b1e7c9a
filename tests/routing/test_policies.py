import pytest

from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import Facts, TierFacts
from tierline_policies.routing.policy import Policy

POLICY = Policy.model_validate(
    {
        "name": "support",
        "fallback": {"local": ["gpu"]},
        "rules": [
            {"when": {"step": "classify", "tenant": ["a", "b"]}, "route": ["gpu"]},
            {
                "when": {"input_tokens": {"max": 8000}, "max_output_tokens": {"max": 150}},
                "route": ["local", "frontier"],
            },
            {"when": {"tools": False}, "route": ["frontier"]},
        ],
    }
)
OPEN = dict.fromkeys(["local", "gpu", "frontier"], TierFacts())


def facts(**changes):
    usual = {"workflow": "w", "step": "s", "tenant": "a", "feature": "f", "tiers": OPEN}
    return Facts(**usual | {"input_tokens": 10, "max_output_tokens": 10} | changes)


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"step": "classify"}, 1),
        ({"step": "classify", "tenant": "c"}, 2),
        ({"input_tokens": 8000, "max_output_tokens": 150}, 2),
        ({"input_tokens": 8001}, 3),
        ({"max_output_tokens": 151, "tools": True}, None),
    ],
)
def test_the_first_rule_that_matches_wins(changes, rule):
    assert decide(POLICY, facts(**changes)).rule == rule


def test_a_barred_tier_leaves_the_route_and_the_fallbacks():
    barred = {"gpu": TierFacts(bar="too far"), "frontier": TierFacts(bar="abroad")}
    decision = decide(POLICY, facts(tiers=OPEN | barred))
    assert (decision.route, decision.fallback) == (["local"], {"local": []})
    assert decision.passed_over == {"gpu": "too far", "frontier": "abroad"}
    assert decision.call_probability == {"local": 1}


def test_a_version_follows_the_rules_and_not_their_spelling():
    def version(route):
        return Policy.model_validate({"name": "p", "rules": [{"route": route}]}).version

    assert version("local") == version(["local"]) != version(["gpu"])
    assert Policy.model_validate(POLICY.body()).version == POLICY.version


def test_a_blank_condition_is_refused():
    with pytest.raises(ValueError, match="would always hold"):
        Policy.model_validate({"name": "p", "rules": [{"when": {"step": None}, "route": "a"}]})


def test_a_floor_in_percent_is_the_same_policy():
    def version(share):
        rule = {"route": ["cheap", "strong"], "floor": {"min_accuracy": share}}
        return Policy.model_validate({"name": "p", "rules": [rule]}).version

    assert version("85%") == version(0.85)

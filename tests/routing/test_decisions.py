"""What a decision makes of fallbacks, judges and a task's two data classes."""

from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import Facts, Path, TierFacts
from tierline_policies.routing.policy import Policy


def decision(*rules, tiers=None, **facts):
    usual = {"workflow": "w", "step": "s", "tenant": "t", "feature": "f"}
    known = dict.fromkeys("abcd", TierFacts()) | (tiers or {})
    return decide(
        Policy.model_validate({"name": "p", "rules": rules}),
        Facts(**usual, input_tokens=1, max_output_tokens=1, tiers=known, **facts),
    )


def test_a_fallback_for_an_earlier_tier_must_be_confident_too():
    rule = {"route": ["a", "b"], "fallback": {"a": ["c"], "b": ["c", "d"]}, "min_confidence": 0.9}
    assert set(decision(rule).min_confidence) == {"a", "c"}


def test_a_submitters_class_does_not_hide_the_workflows():
    rules = [{"when": {"data_class": "pii"}, "route": "b"}, {"route": "a"}]
    assert decision(*rules, data_class="public", other_data_class="pii").route == ["b"]


def test_a_judges_hop_counts_towards_the_budget():
    remote = TierFacts(path=Path(hops=1), own_step=Path(hops=1))
    rule = {"route": ["a", "b"], "judge": {"tier": "b"}}
    assert decision(rule, tiers={"a": remote, "b": remote}, left=Path(hops=1)).route == ["b", "a"]


def test_hardware_is_no_way_out_when_its_judge_costs_money():
    rule = {"route": ["a"], "out_of_money": "local"}
    tiers = {"c": TierFacts(is_hardware=True)}
    assert decision(rule, tiers=tiers).hardware == ["c"]
    assert decision(rule | {"judge": {"tier": "b"}}, tiers=tiers).hardware == []

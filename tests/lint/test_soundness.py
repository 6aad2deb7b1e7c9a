"""The analysis against `decide`, on seeded random policies."""

import random
from collections import Counter
from itertools import product

from tierline_policies.lint import space
from tierline_policies.lint.analysis import analyse
from tierline_policies.lint.given_facts import facts_from
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import TierFacts
from tierline_policies.routing.policy import Policy

TIERS = ["a", "b", "c"]
NAMES = {
    "workflow": ["w1", "w2"],
    "step": ["s1", "s2"],
    "tenant": ["t1", "t2"],
    "data_class": ["pii", "open"],
}
# For each fact, values at, between and beyond every end that a rule may have.
VALUES = {
    "workflow": ["w1", "w2"],
    "step": ["s1", "s2", "s3"],
    "tenant": ["t1", "t2", "t3"],
    "data_class": [None, "pii", "open"],
    "images": [False, True],
    "tools": [False, True],
    "input_tokens": [0, 1, 2, 3],
    "turn": [None, 1, 2, 3],
    "priority": [-1, 0, 1, 2, 3],
    "budget_left_usd": [None, -1, 0, 0.5, 1, 1.5, 2, 3],
    "queue_depth.a": [0, 0.5, 1, 1.5, 2, 3],
    "kv_cache_use.b": [None, 0, 0.5, 1],
}


def random_when(rng, facts):
    when = {}
    for name in facts:
        fact, _, tier = name.partition(".")
        if fact in NAMES:
            test = rng.sample(NAMES[fact], rng.randint(1, 2))
        elif fact in ("images", "tools"):
            test = rng.random() < 0.5
        else:
            low, high = sorted(rng.choices(range(3), k=2))
            test = rng.choice([{"min": low}, {"max": high}, {"min": low, "max": high}])
        when[fact] = {tier: test} if tier else test
    return when


def random_case(rng):
    def bars():
        return dict.fromkeys(rng.sample(TIERS, rng.randint(0, 2)), "barred")

    facts = rng.sample(list(VALUES), 3)
    rules = [
        {
            "when": random_when(rng, rng.sample(facts, rng.choice([0, 1, 1, 1, 1, 2, 2, 2, 3]))),
            "route": rng.sample(TIERS, rng.randint(1, 2)),
            "judge": rng.choice([None, None, {"tier": rng.choice(TIERS)}]),
        }
        for _ in range(rng.randint(1, 6))
    ]
    around = Surroundings(
        tier_instances=dict.fromkeys(TIERS, 2),
        workflows={"w1": None, "w2": None},
        data_class_bars={"pii": bars(), "open": {}},
        tenant_bars={rng.choice(["t1", "*"]): bars()},
        image_bars=bars(),
    )
    return facts, Policy.model_validate({"name": "p", "rules": rules}), around


def decision_for(policy, around, given):
    tenants = around.tenant_bars
    bars = {
        **around.data_class_bars.get(given.get("data_class"), {}),
        **tenants.get(given.get("tenant"), tenants.get("*", {})),
        **(around.image_bars if given.get("images") else {}),
    }
    tiers = {tier: TierFacts(bar=bars.get(tier)) for tier in TIERS}
    return decide(policy, facts_from(given, tiers))


def test_findings_agree_with_what_decide_does():
    seen = Counter()
    for seed in range(400):
        facts, policy, around = random_case(random.Random(seed))
        values = [VALUES[name] + (["w3"] if name == "workflow" else []) for name in facts]
        grid = [dict(zip(facts, point, strict=True)) for point in product(*values)]
        fired = [(given, decision_for(policy, around, given).rule) for given in grid]
        findings = analyse(policy, around)
        seen.update(finding.kind for finding in findings)
        seen.update("together" for finding in findings if "together" in finding.message)

        dead = {f.location[1] + 1 for f in findings if f.kind == "never_matches"}
        assert dead == set(range(1, len(policy.rules) + 1)) - {rule for _, rule in fired}, seed

        has_gap = any(
            rule is None and given.get("workflow") != "w3" and given.get("budget_left_usd") != -1
            for given, rule in fired
        )
        assert has_gap == any(finding.kind == "uncovered" for finding in findings), seed

        for finding in findings:
            if finding.example is not None:
                decision = decision_for(policy, around, {"workflow": "w1"} | finding.example)
                rule = None if finding.kind == "uncovered" else finding.location[1] + 1
                assert (decision.rule, decision.route) == (rule, []), seed

        pii = {"workflow": "w1", "tenant": "t1", "data_class": "pii", "images": False}
        residency_only = Surroundings(around.tier_instances, {}, around.data_class_bars)
        points = [pii | given for given in grid if given.get("budget_left_usd") != -1]
        decisions = [
            decision_for(policy, residency_only, point)
            for point in points
            if point["data_class"] == "pii" and point["workflow"] != "w3" and not point["images"]
        ]
        is_stranded = any(decision.rule and not decision.route for decision in decisions)
        assert is_stranded == any(f.message.startswith("data class pii has") for f in findings), (
            seed
        )
    assert min(seen[kind] for kind in ("never_matches", "uncovered", "no_route", "together")) > 10


def test_two_hundred_rules_are_worked_out_in_full(monkeypatch):
    rng = random.Random(0)
    rules = [
        {
            "when": {"step": f"step{rng.randrange(20)}"}
            | random_when(rng, rng.sample(list(VALUES)[2:], 3)),
            "route": ["a"],
        }
        for _ in range(200)
    ]
    searches = []
    search = space.Space.search
    monkeypatch.setattr(
        space.Space, "search", lambda *given: searches.append(search(*given)) or searches[-1]
    )
    policy = Policy.model_validate({"name": "p", "rules": rules})
    around = Surroundings({"a": 1, "b": 1}, {"w": None}, {"pii": {"a": "barred"}, "open": {}})
    kinds = {finding.kind for finding in analyse(policy, around)}
    assert kinds == {"never_matches", "uncovered", "no_route"}
    assert space.Search() not in searches


def test_a_search_that_gives_up_claims_nothing(monkeypatch):
    rules = [{"when": {"tools": tools}, "route": "a"} for tools in (True, False)] + [{"route": "a"}]
    policy = Policy.model_validate({"name": "p", "rules": rules})
    around = Surroundings({"a": 1}, {"w": None})
    assert len(analyse(policy, around)) == 1
    monkeypatch.setattr(space, "_MOST_COMPARISONS", 1)
    assert analyse(policy, around) == []

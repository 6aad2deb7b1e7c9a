"""Finds routes on which nothing could reject a cheap tier's answer."""

from collections.abc import Iterator

from tierline_policies.lint.findings import Finding, name_rules
from tierline_policies.lint.given_facts import write_pairs
from tierline_policies.lint.reach import Reach
from tierline_policies.lint.space import Value
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.lint.usage import Usage
from tierline_policies.routing.policy import Policy, Rule

_FIX = "add `checked: true` to the rule's `when`, or give it a `floor` or a `judge`"


def unguarded_routes(policy: Policy, around: Surroundings, usage: Usage) -> Iterator[Finding]:
    """At most one for each rule. A schema is no guard: constrained sampling always fits it."""
    reach = Reach(policy, around, [step.name for step in usage.steps])
    for index, rule in enumerate(policy.rules):
        at = ("rules", index, "route")
        if learned := [t for t in rule.route if t in around.learned and not _is_scored(rule)]:
            message = (
                f"{name_rules([index])} never serves {learned[0]}'s answer, since nothing says "
                "which will do; give it a `floor`, or a `min_confidence`"
            )
            yield Finding("unguarded", at, message)
            continue
        steps = usage.steps_of(rule.when.workflow)
        checked = {s.name for s in steps if s.is_checked}
        checked -= {s.name for s in steps if s.is_checked is False}
        named = {s.name for s in steps}.union(rule.when.step or [])
        unchecked = [name for name in reach.steps if name not in checked]
        todays = reach.example(index, {"checked": [False], "step": sorted(named - checked)})
        example = todays or reach.example(index, {"checked": [False], "step": unchecked})
        if example is None:
            continue
        cheap = _cheap_tiers(policy, rule, around, example)
        # Where the code shows every step, and each has a check, only a step yet to come is at risk.
        is_at_risk = todays is not None or not steps or usage.computes_names
        escalating = [tier for tier in cheap if cheap[tier]] if is_at_risk else []
        if tier := next(iter([*escalating, *cheap]), None):
            step = f"{tier}'s answer to a step with {write_pairs(example)}"
            message = f"nothing in {name_rules([index])} could reject {step}; {_FIX}"
            yield Finding("unguarded", at, message, example, is_note=not escalating)


def _is_scored(rule: Rule) -> bool:
    return bool(rule.floor or rule.min_confidence)


def _cheap_tiers(
    policy: Policy, rule: Rule, around: Surroundings, example: dict[str, Value]
) -> dict[str, bool]:
    """Those with no guard, and whether the route goes on from each to a stronger tier."""
    tenants = around.tenant_bars
    barred = {
        *around.learned,
        *(around.image_bars if example.get("images") else ()),
        *around.data_class_bars.get(str(example.get("data_class")), ()),
        *tenants.get(str(example.get("tenant")), tenants.get("*", ())),
    }
    ranks = {tier: rank for tier, rank in around.tier_ranks.items() if tier not in barred}
    fallback = policy.fallback | rule.fallback
    cheap: dict[str, bool] = {}
    for place, first in enumerate(rule.route):
        later = [ranks[tier] for tier in rule.route[place + 1 :] if tier in ranks]
        if _is_scored(rule) and place < max(len(rule.route) - 1, 1):
            continue
        for tier in (first, *fallback.get(first, [])):
            if tier in ranks and tier != around.baseline:
                if any(rank >= ranks[tier] for rank in later):
                    cheap[tier] = True
                elif ranks[tier] < max(ranks.values()):
                    cheap.setdefault(tier, False)
    if (rule.out_of_money or policy.out_of_money) == "local" and not _is_scored(rule):
        for tier in around.hardware:
            if tier in ranks and ranks[tier] < max(ranks.values()):
                cheap.setdefault(tier, False)
    return {tier: on for tier, on in cheap.items() if not rule.judge or rule.judge.tier == tier}

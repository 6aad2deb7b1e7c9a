"""A decision in full: every rule that was tried, and every tier's part in it."""

from typing import Any

from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.quality import NEVER


def explain(policy: Policy, facts: Facts, decision: Decision) -> dict[str, Any]:
    """As `policy explain` gives it. `tiers` has each one's part, or why it has none."""
    earlier = policy.rules[: decision.rule - 1] if decision.rule else policy.rules
    misses = []
    for number, missed in enumerate(earlier, start=1):
        why_not = "; ".join(words for holds, words in missed.when.check(facts) if not holds)
        misses.append({"rule": number, "reason": why_not})
    tiers = dict.fromkeys([*decision.route, *decision.passed_over, *facts.tiers])
    parts = {tier: _part(tier, facts, decision) for tier in tiers}
    rule = policy.rules[decision.rule - 1] if decision.rule else None
    if rule and rule.route[0] in decision.route:
        if rule.gate:
            parts[rule.route[0]] += f"; skipped if its gate gives under {rule.gate.skip_below:g}"
            parts[rule.gate.tier] = f"embeds the prompt for the gate of {rule.route[0]}"
        if rule.floor:
            parts[rule.route[0]] += f"; serves only while certified for {rule.floor}"
    return {
        "rule": decision.rule,
        "reason": decision.reason,
        "earlier_rules": misses,
        "route": decision.route,
        "tiers": parts,
    }


def _part(tier: str, facts: Facts, decision: Decision) -> str:
    why = decision.passed_over.get(tier)
    parts = []
    if tier in decision.route:
        place = decision.route.index(tier)
        order = f"tried after {decision.route[place - 1]}" if place else "tried first"
        parts.append(f"{order}, as a last resort: {why}" if why else order)
    if principals := [name for name, others in decision.fallback.items() if tier in others]:
        parts.append(f"is a fallback for {' and '.join(principals)}")
    if parts and decision.min_confidence.get(tier) == NEVER:
        parts.append("only learns, since the rule has no `floor` or `min_confidence`")
    elif parts and tier in decision.min_confidence:
        parts.append(f"needs a confidence of {decision.min_confidence[tier]}")
    if decision.route and decision.judge and decision.judge.tier == tier:
        parts.append("judges the other tiers' answers")
    if tier in decision.hardware:
        parts.append("serves when the money is gone")
    if parts:
        return "; ".join(parts)
    if not why:
        why = f"it is not on rule {decision.rule}'s route" if decision.rule else "no rule matches"
        why += f", and {bar}" if (bar := facts.tiers[tier].bar) else ""
    return f"passed over: {why}"

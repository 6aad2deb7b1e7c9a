"""Chooses a step's route."""

from pydantic import BaseModel

from tierline_policies.routing.facts import Facts, Path
from tierline_policies.routing.policy import Judge, OutOfMoney, Policy, Rule
from tierline_policies.routing.quality import NEVER

_LOAD_FACTS = ("queue_depth", "server_queue_depth", "kv_cache_use")


class Decision(BaseModel, frozen=True):
    """Every tier in it is one that the step may go to."""

    version: str | None = None
    """The policy's, since a task may change version between steps. Older steps have none."""
    rule: int | None
    """Counts from 1; None when no rule matched."""
    reason: str
    route: list[str]
    fallback: dict[str, list[str]] = {}
    passed_over: dict[str, str] = {}
    """Tiers that the rule names but that are barred, or moved to the route's end, and why."""
    call_probability: dict[str, float] = {}
    """For every eligible tier, the chance that it is called whatever the others answer."""
    min_confidence: dict[str, float] = {}
    """For each tier that must reach one."""
    certificate: int | None = None
    """Of the rule's floor, where it set the first tier's `min_confidence`."""
    judge: Judge | None = None
    repairs: int = 0
    out_of_money: OutOfMoney = "fail"
    is_overflow: bool = False
    """Another rule would have had the step, were the tiers idle."""
    hardware: list[str] = []
    """Where the step goes if the money is gone and `out_of_money` is local."""

    def is_judged(self, tier: str) -> bool:
        return self.judge is not None and self.judge.tier != tier


def decide(policy: Policy, facts: Facts) -> Decision:
    for number, rule in enumerate(policy.rules, start=1):
        checks = list(rule.when.check(facts))
        if all(holds for holds, _ in checks):
            reason = ", ".join(words for _, words in checks) or "every other step"
            return _follow(policy, rule, number, f"rule {number}: {reason}", facts)
    reason = f"no rule of policy '{policy.name}' matches"
    return Decision(version=policy.version, rule=None, reason=reason, route=[])


def _is_overflow(policy: Policy, rule: Rule, facts: Facts) -> bool:
    if policy.facts_tested.isdisjoint(_LOAD_FACTS):
        return False
    idle_tiers = {
        name: tier.model_copy(update={fact: 0 for fact in _LOAD_FACTS if getattr(tier, fact)})
        for name, tier in facts.tiers.items()
    }
    idle = facts.model_copy(update={"tiers": idle_tiers})
    usual = next((r for r in policy.rules if all(holds for holds, _ in r.when.check(idle))), rule)
    return usual.route[0] != rule.route[0]


def _follow(policy: Policy, rule: Rule, number: int, reason: str, facts: Facts) -> Decision:
    passed_over: dict[str, str] = {}

    def allowed(tiers: list[str]) -> list[str]:
        passed_over.update({tier: bar for tier in tiers if (bar := _bar(rule, facts, tier))})
        return [tier for tier in dict.fromkeys(tiers) if tier not in passed_over]

    route = allowed(rule.route)
    fallback = {
        tier: allowed(fallbacks)
        for tier, fallbacks in (policy.fallback | rule.fallback).items()
        # A gate or a floor knows only the tier that it has watched.
        if tier in route and not ((rule.floor or rule.gate) and tier == rule.route[0])
    }
    late = {tier: why for tier in route if (why := _breach(_path(rule, facts, tier), facts.left))}
    if len(late) < len(route):
        # They stay as a last resort: a late answer is better than none.
        route.sort(key=lambda tier: tier in late)
        passed_over |= late
    eligible = [tier for tier in facts.tiers if not _bar(rule, facts, tier)]
    out_of_money = rule.out_of_money or policy.out_of_money
    learned = [tier for tier in eligible if facts.tiers[tier].is_learned]
    hardware = [
        t for t in eligible if facts.tiers[t].is_hardware and (t in route or t not in learned)
    ]
    # With no money for the judge, none of their answers could be accepted.
    if out_of_money != "local" or rule.floor or (rule.judge and rule.judge.tier not in hardware):
        hardware = []
    # The tier that a route escalates to has no better one to hand an unsure answer to.
    trusted = rule.route[-1] if len(rule.route) > 1 else None
    trusted_tiers = [trusted, *fallback.get(trusted, [])] if trusted else []
    earlier = [name for tier in rule.route[:-1] for name in (tier, *fallback.get(tier, []))]
    earlier = [name for name in earlier if name != trusted]
    return Decision(
        version=policy.version,
        rule=number,
        reason=reason,
        route=route,
        fallback=fallback,
        passed_over=passed_over,
        call_probability={tier: float(tier in route[:1]) for tier in eligible},
        min_confidence={
            tier: rule.min_confidence
            for tier in eligible
            if rule.min_confidence and (tier not in trusted_tiers or tier in earlier)
        }
        # Wherever it stands, a learned tier serves only from a threshold that someone chose.
        | {
            tier: rule.min_confidence or NEVER
            for tier in learned
            if tier in route and not rule.floor
        },
        judge=rule.judge,
        repairs=policy.repairs if rule.repairs is None else rule.repairs,
        out_of_money=out_of_money,
        is_overflow=_is_overflow(policy, rule, facts),
        hardware=sorted(hardware, key=lambda t: t not in route),
    )


def _bar(rule: Rule, facts: Facts, tier: str) -> str | None:
    if bar := _config_bar(facts, tier):
        return bar
    if facts.tiers[tier].is_learned and not facts.has_choices:
        return "it answers only steps whose output is a fixed set of choices"
    if rule.gate and tier == rule.route[0] and (bar := _config_bar(facts, rule.gate.tier)):
        return f"it needs {rule.gate.tier} for its gate, and {bar}"
    if rule.judge and rule.judge.tier != tier and (bar := _bar(rule, facts, rule.judge.tier)):
        return f"its answer needs {rule.judge.tier} as judge, and {bar}"
    return None


def _config_bar(facts: Facts, tier: str) -> str | None:
    # A task keeps its policy version, which may outlive a tier.
    return facts.tiers[tier].bar if tier in facts.tiers else "it is not in the config"


def _path(rule: Rule, facts: Facts, tier: str) -> Path:
    path = facts.tiers[tier].path
    if rule.judge is None or rule.judge.tier == tier:
        return path
    judging = facts.tiers[rule.judge.tier].own_step
    parts = {part: own + (getattr(judging, part) or 0) for part, own in path if own is not None}
    return Path(**parts)


def _breach(path: Path, left: Path) -> str | None:
    """A tier that has not been measured is given its chance."""
    for needed, spare, what in (
        (path.total_ms, left.total_ms, "ms"),
        (path.network_ms, left.network_ms, "ms of network time"),
        (path.hops, left.hops, "hops"),
    ):
        if needed is not None and spare is not None and needed > max(spare, 0):
            return f"the task would need {needed:.0f} {what} and has {max(spare, 0):.0f} left"
    return None

"""Finds steps that reach a rule and may use no tier of its route."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

from tierline_policies.lint.findings import Finding, name_rules
from tierline_policies.lint.given_facts import facts_from, write_pairs
from tierline_policies.lint.reach import Reach
from tierline_policies.lint.space import Value
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.routing.conditions import When
from tierline_policies.routing.decision import Decision, decide
from tierline_policies.routing.facts import TierFacts
from tierline_policies.routing.policy import Policy, Rule

_MOST_RULES_NAMED = 4


@dataclass(frozen=True)
class _Limits:
    """The things about a step that bar tiers."""

    data_class: str | None
    tenant: str | None
    images: bool

    def bars(self, around: Surroundings) -> dict[str, str]:
        return {
            **(around.image_bars if self.images else {}),
            **(around.data_class_bars[self.data_class] if self.data_class else {}),
            **(around.tenant_bars[self.tenant] if self.tenant else {}),
        }

    def with_one_fewer(self) -> set["_Limits"]:
        lifted = {replace(self, data_class=None), replace(self, tenant=None)}
        return {*lifted, replace(self, images=False)} - {self}

    def __str__(self) -> str:
        tenant = "an unlisted tenant" if self.tenant == "*" else f"tenant {self.tenant}"
        parts = [f"data class {self.data_class}"] if self.data_class else []
        parts += [tenant] if self.tenant else []
        if not parts:
            return "a step with images"
        return " of ".join(parts) + (", with images," if self.images else "")


def stranded_steps(policy: Policy, around: Surroundings, reach: Reach) -> Iterator[Finding]:
    routes = _Routes(policy, around)
    # A project with no tier for images is taken to send none.
    has_images = len(around.image_bars) < len(around.tier_instances)
    for data_class, tenant, images in product(
        [None, *around.data_class_bars], [None, *around.tenant_bars], sorted({False, has_images})
    ):
        limits = _Limits(data_class, tenant, images)
        among = _values_of(limits, around, reach)
        found = (
            (index, example)
            for index, rule in enumerate(policy.rules)
            if routes.is_at_fault(rule, limits)
            and (example := reach.example(index, among)) is not None
        )
        if examples := dict(islice(found, _MOST_RULES_NAMED)):
            first, *others = examples
            passed_over = routes.follow(policy.rules[first], limits).passed_over
            causes = "; ".join(f"{tier}: {why}" for tier, why in passed_over.items())
            also = f", nor in {name_rules(others)}" if others else ""
            also += ", among others" if next(found, None) else ""
            yield Finding(
                "no_route",
                ("rules", first, "route"),
                f"{limits} has no usable route in {name_rules([first])} ({causes}){also}; "
                f"give a tier that it may use to steps such as {write_pairs(examples[first])}",
                examples[first],
            )


def _values_of(limits: _Limits, around: Surroundings, reach: Reach) -> dict[str, Sequence[Value]]:
    among: dict[str, Sequence[Value]] = {"images": [limits.images]}
    if limits.data_class:
        among["data_class"] = [limits.data_class]
    if limits.tenant == "*":
        among["tenant"] = [tenant for tenant in reach.tenants if tenant not in around.tenant_bars]
    elif limits.tenant:
        among["tenant"] = [limits.tenant]
    return among


class _Routes:
    """Asks `decide`, so that the check cannot differ from what a runner does."""

    def __init__(self, policy: Policy, around: Surroundings) -> None:
        self._policy = policy
        self._around = around
        self._decisions: dict[object, Decision] = {}

    def follow(self, rule: Rule, limits: _Limits) -> Decision:
        helpers = (rule.judge and rule.judge.tier, rule.gate and rule.gate.tier, bool(rule.floor))
        key = (tuple(rule.route), repr(rule.fallback), helpers, limits)
        if key not in self._decisions:
            bars = limits.bars(self._around)
            tiers = {tier: TierFacts(bar=bars.get(tier)) for tier in self._around.tier_instances}
            always = rule.model_copy(update={"when": When()})
            policy = self._policy.model_copy(update={"rules": [always]})
            decision = decide(policy, facts_from({}, tiers))
            if rule.floor and rule.route[-1] not in decision.route:
                # The cheap tier serves only once certified, and until then nothing does.
                decision = decision.model_copy(update={"route": []})
            self._decisions[key] = decision
        return self._decisions[key]

    def is_at_fault(self, rule: Rule, limits: _Limits) -> bool:
        """Whether the route fails these steps, for a cause that is worth a finding of its own."""
        if self.follow(rule, limits).route:
            return False
        if limits == _Limits(None, None, images=True):
            # Most rules are for steps that never have images.
            return bool(rule.when.images)
        fewer = limits.with_one_fewer()
        if limits.images and rule.when.images:
            # The same steps without images do not come here, so nothing else reports these.
            fewer.remove(replace(limits, images=False))
        if not all(self.follow(rule, lesser).route for lesser in fewer):
            return False
        # Limits that together bar every tier are the config's choice, which no policy can mend.
        is_mendable = len(limits.bars(self._around)) < len(self._around.tier_instances)
        return len(fewer) == 1 or is_mendable

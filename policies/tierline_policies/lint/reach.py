"""Finds steps that a project can really take, and that get as far as a given rule."""

from collections.abc import Mapping, Sequence

from tierline_policies.lint.space import Box, Scale, Space, Value, unused_name
from tierline_policies.lint.surroundings import Surroundings
from tierline_policies.routing.policy import Policy


class Reach:
    def __init__(self, policy: Policy, around: Surroundings, steps: Sequence[str] = ()) -> None:
        whens = [rule.when for rule in policy.rules]
        named = dict.fromkeys([*around.tenant_bars, *(t for w in whens for t in w.tenant or [])])
        self.tenants = [unused_name(named), *(tenant for tenant in named if tenant != "*")]
        ruled = [step for when in whens for step in when.step or []]
        self.steps = list(dict.fromkeys([*ruled, unused_name([*ruled, *steps]), *sorted(steps)]))
        choices: dict[str, Sequence[Value]] = {
            "step": self.steps,
            "checked": [False, True],
            "workflow": list(around.workflows),
            "tenant": self.tenants,
            "data_class": [None, *around.data_class_bars],
            "images": [False, True],
        }
        scales = {"budget_left_usd": Scale(0, may_be_unknown=True)}
        for tier, instances in around.tier_instances.items():
            scales[f"queue_depth.{tier}"] = Scale(0, steps_per_unit=instances)
            scales[f"server_queue_depth.{tier}"] = Scale(0, steps_per_unit=1, may_be_unknown=True)
        self._space = Space(whens, choices, scales)
        self._rules = [self._space.box(when) for when in whens]
        classed = [name for name, data_class in around.workflows.items() if data_class]
        self._impossible = self._box({"workflow": classed, "data_class": [None]})

    def example(
        self, rule_index: int | None, among: Mapping[str, Sequence[Value]] = {}
    ) -> dict[str, Value] | None:
        """Facts for which that rule fires, or (for None) no rule does."""
        inside = [self._box(among)] + ([] if rule_index is None else [self._rules[rule_index]])
        gap = self._space.search(inside, [self._impossible, *self._rules[:rule_index]]).gap
        return None if gap is None else self._space.example(gap)

    def _box(self, among: Mapping[str, Sequence[Value]]) -> Box:
        return {name: self._space.mask(name, values) for name, values in among.items()}

"""What a candidate policy decides for stored steps."""

from collections import defaultdict
from dataclasses import dataclass

from tierline_policies.replay.history import History, PastStep, StepKey
from tierline_policies.routing.decision import Decision, decide
from tierline_policies.routing.policy import Policy, Rule

Cell = tuple[int, StepKey]
"""A rule's number, and one of the steps that it takes."""


@dataclass(frozen=True, slots=True)
class Plan:
    rule: Rule | None
    decision: Decision
    threshold: float | None = None
    """In place of the decision's own, for the tiers that must reach one."""

    @property
    def compare(self) -> str | None:
        return self.rule.compare if self.rule else None

    def has_the_floor_of(self, step: PastStep) -> bool:
        """Then it would have had the same certificates at the same times, whatever its `audit`."""
        then, now = step.rule, self.rule
        if not (then and then.floor and now and now.floor):
            return False
        return (
            then.floor.model_copy(update={"audit": now.floor.audit}) == now.floor
            and (then.route, then.gate, then.compare) == (now.route, now.gate, now.compare)
            and self.goes_the_way_of(step)
        )

    def goes_the_way_of(self, step: PastStep) -> bool:
        """Apart from thresholds and gates."""
        names = ("route", "fallback", "judge", "repairs", "out_of_money")
        return all(getattr(step.decision, name) == getattr(self.decision, name) for name in names)


class Planner:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._plans: dict[int, Plan] = {}

    def plan(self, step: PastStep) -> Plan:
        # Steps with equal facts may share one object.
        if (plan := self._plans.get(id(step.facts))) is None:
            decision = decide(self._policy, step.facts)
            rule = self._policy.rules[decision.rule - 1] if decision.rule else None
            if rule and rule.floor:
                # A certificate would set the threshold; here the plan's will.
                decision = decision.model_copy(update={"min_confidence": {rule.route[0]: 1.0}})
            plan = self._plans[id(step.facts)] = Plan(rule, decision)
        return plan

    def cells(self, history: History) -> dict[Cell, list[PastStep]]:
        cells = defaultdict(list)
        for step in history.steps():
            if number := self.plan(step).decision.rule:
                cells[number, step.key].append(step)
        return dict(sorted(cells.items()))

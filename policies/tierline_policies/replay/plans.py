"""What a candidate policy decides for stored steps."""

from dataclasses import dataclass

from tierline_policies.decision import Decision, decide
from tierline_policies.policy import Policy, Rule
from tierline_policies.replay.history import PastStep


@dataclass(frozen=True, slots=True)
class Plan:
    rule: Rule | None
    decision: Decision
    threshold: float | None = None
    """In place of the decision's own, for the tiers that must reach one."""

    @property
    def compare(self) -> str | None:
        return self.rule.compare if self.rule else None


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

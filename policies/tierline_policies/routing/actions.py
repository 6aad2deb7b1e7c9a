"""What a step does next: escalate, fall back, repair or stop. Live steps and replays both ask."""

from collections.abc import Sequence
from typing import NamedTuple

from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts
from tierline_policies.routing.policy import Rule
from tierline_policies.routing.reasons import (
    OUT_OF_MONEY,
    REJECTED,
    REPAIRABLE,
    UNAVAILABLE,
    Reason,
)


class Route(NamedTuple):
    """A decision, with what it was made from."""

    rule: Rule | None
    facts: Facts
    decision: Decision


class Miss(NamedTuple):
    """An attempt that did not end its step."""

    tier: str
    reason: Reason
    problem: str = ""
    shortfall: str | None = None
    """Why there was no money for it, or for its judge."""

    def __str__(self) -> str:
        if self.reason in REJECTED:
            return f"{self.tier} was rejected: {self.problem}"
        fate = "could not serve" if self.reason in UNAVAILABLE else "was not asked"
        return f"{self.tier} {fate}: {self.problem}"


class Ask(NamedTuple):
    tier: str
    after: Miss | None = None
    is_last: bool = True
    """No other tier of the route is left."""
    has_fallback: bool = False
    is_overflow: bool = False
    may_queue: bool = False
    """Past the tier's `max_queue_depth`."""
    repair: int = 0
    """Counts from 1; zero asks for a first answer."""
    repairs_left: int = 0


class Stop(NamedTuple):
    misses: list[Miss]
    """Each tier's last."""
    shortfall: str | None


def next_action(route: Route, misses: Sequence[Miss]) -> Ask | Stop:
    """`misses` are what came of the earlier actions, one for each."""
    progress = _Progress(route)
    action = progress.next_tier(None)
    for miss in misses:
        assert isinstance(action, Ask)
        action = progress.after(action, miss)
    return action


class _Progress:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._remaining = list(route.decision.route)
        self._missed: dict[str, Miss] = {}
        self._full_tiers: list[str] = []
        self._is_overflow = route.decision.is_overflow
        self._may_queue = False
        self._shortfall: str | None = None

    def next_tier(self, after: Miss | None) -> Ask | Stop:
        decision, missed = self._route.decision, self._missed
        while self._remaining:
            if (tier := self._remaining.pop(0)) not in missed:
                is_last = not set(self._remaining).difference(missed, [tier])
                has_fallback = bool(set(decision.fallback.get(tier, ())).difference(missed))
                return Ask(
                    tier,
                    after,
                    is_last,
                    has_fallback,
                    self._is_overflow,
                    self._may_queue,
                    repairs_left=decision.repairs if is_last and self._can_repair(tier) else 0,
                )
        return Stop(list(missed.values()), self._shortfall)

    def after(self, ask: Ask, miss: Miss) -> Ask | Stop:
        if miss.reason in OUT_OF_MONEY:
            self._go_on_without_money(miss)
            return self.next_tier(miss)
        if ask.repair and miss.reason in UNAVAILABLE:
            # The rejection is the cause that the workflow needs to hear of.
            return self.next_tier(ask.after)
        self._missed[ask.tier] = miss
        self._shortfall = self._shortfall or miss.shortfall
        if miss.reason in REPAIRABLE and ask.repairs_left:
            return Ask(
                ask.tier,
                miss,
                is_overflow=ask.is_overflow,
                may_queue=True,
                repair=ask.repair + 1,
                repairs_left=ask.repairs_left - 1,
            )
        if miss.reason in UNAVAILABLE:
            self._remaining[:0] = self._route.decision.fallback.get(ask.tier, [])
            if miss.reason is not Reason.DOWN:
                self._is_overflow = True
                self._full_tiers.append(ask.tier)
        return self.next_tier(miss)

    def _can_repair(self, tier: str) -> bool:
        """A certificate covers first answers only, and a learned tier takes no instructions."""
        rule, facts, _ = self._route
        return not ((rule and rule.floor and tier == rule.route[0]) or facts.tiers[tier].is_learned)

    def _go_on_without_money(self, miss: Miss) -> None:
        decision, tier = self._route.decision, miss.tier
        choice, is_overflow_cap = decision.out_of_money, miss.reason is Reason.OVERFLOW_CAP
        if is_overflow_cap and self._full_tiers and not self._may_queue and choice != "fail":
            # Only overflow is out of money, so the step queues where it was meant to run.
            self._remaining[:0] = [*self._full_tiers, *([tier] if tier in decision.route else [])]
            self._missed.pop(tier, None)
            self._is_overflow = False
            self._reopen_full_tiers()
            return
        self._missed[tier] = miss
        if choice == "local" and self._shortfall is None:
            self._remaining = list(decision.hardware)
            self._reopen_full_tiers()
        elif choice == "wait" or (choice == "fail" and not is_overflow_cap):
            self._remaining = []
        self._shortfall = miss.shortfall

    def _reopen_full_tiers(self) -> None:
        for tier in self._full_tiers:
            del self._missed[tier]
        self._full_tiers = []
        self._may_queue = True

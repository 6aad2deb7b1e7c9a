"""The rules that one step could have, each with its cost and quality."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from tierline_policies.replay.curve import FEWEST_RESULTS, Curve, Floats, Quality
from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import PastStep, agree
from tierline_policies.replay.plans import Planner
from tierline_policies.routing.facts import TierFacts
from tierline_policies.routing.policy import Policy, Rule
from tierline_policies.routing.quality import NEVER, Floor

# Standard errors: one-sided 95%. The cheapest of many that only just pass would fail on new tasks.
_MARGIN = 1.645


@dataclass(frozen=True, eq=False)
class Choice:
    rule: Rule
    threshold: float | None
    curve: Curve
    calls_usd: float
    """For each step, with audits."""
    quality: Quality
    wrong_share: float
    is_todays: bool = False

    @property
    def sure_quality(self) -> float:
        return self.quality.mean - _MARGIN * self.quality.error

    @property
    def ms(self) -> Floats:
        return self.curve.ms(self.threshold or NEVER)


@dataclass(frozen=True)
class Menu:
    """For the steps that one rule takes, of one name."""

    policy: Policy
    rule: Rule
    steps: Sequence[PastStep]
    steps_per_day: float
    floor: Floor
    strong: str
    guesses: Guesses

    def curve(self, rule: Rule) -> Curve:
        planner = Planner(self.policy.model_copy(update={"rules": [rule]}))
        return Curve(self.steps, planner, self.strong, self.guesses)

    def todays(self) -> Choice | None:
        """None if there is too little evidence to weigh any choice."""
        rule, curve = self.rule, self.curve(self.rule)
        threshold = curve.cheapest_threshold(rule.floor) if rule.floor else curve.own_threshold
        choice = self._choice(rule, threshold, curve)
        return choice and replace(choice, is_todays=True)

    @cached_property
    def recorded_usd(self) -> float:
        """What a step's calls really cost."""
        return fmean(step.charged_usd for step in self.steps)

    @cached_property
    def recorded_wrong_share(self) -> float | None:
        """None with too few labels."""
        are_wrong = [
            not (step.served and agree(step.served.answer, step.label, self.rule.compare))
            for step in self.steps
            if step.label is not None
        ]
        return fmean(are_wrong) if len(are_wrong) >= FEWEST_RESULTS else None

    def others(self) -> Iterator[Choice]:
        answered = {c.tier for step in self.steps for c in step.calls if c.state != "failed"}
        tiers = sorted(answered.intersection(self.steps[0].facts.tiers) - {self.strong})
        routes = [[self.strong], *([tier, self.strong] for tier in tiers), *([t] for t in tiers)]
        for route in routes:
            kept: dict[str, Any] = {"route": route, "floor": None, "min_confidence": None}
            if route != self.rule.route or not self.rule.gate:
                kept |= {"gate": None}
            plain = self.rule.model_copy(update=kept)
            # No cheap answer loses its floor, and a learned tier serves only from a threshold.
            is_learned = self.steps[0].facts.tiers.get(route[0], TierFacts()).is_learned
            guarded = None if self.rule.floor or is_learned else self._guarded(plain)
            if rule := plain if route == [self.strong] else guarded:
                yield from filter(None, [self._choice(rule, None, self.curve(rule))])
            if len(route) == 2:
                yield from self._with_thresholds(plain)

    def _guarded(self, rule: Rule) -> Rule | None:
        """The rule, held to steps whose cheap answer a judge or a check could reject."""
        if rule.judge and rule.judge.tier != rule.route[0]:
            return rule
        if all(step.facts.checked for step in self.steps):
            return rule.model_copy(update={"when": rule.when.model_copy(update={"checked": True})})
        return None

    def _with_thresholds(self, plain: Rule) -> Iterator[Choice]:
        # Steps that may not go to the strong tier would fail until the floor is certified.
        is_barred = any(step.facts.tiers[self.strong].bar for step in self.steps)
        takes_floor = bool(self.rule.floor) or not (plain.judge or is_barred)
        if not takes_floor:
            if (checked := self._guarded(plain)) is None:
                return
            plain = checked
        floor = self.floor
        if old := self.rule.floor:
            floor = floor.model_copy(update={"confidence_level": old.confidence_level})
            if not floor.min_agreement or (old.audit.share and old.audit.max_per_day):
                floor = floor.model_copy(update={"audit": old.audit})
        guard = {"floor": floor} if takes_floor else {"min_confidence": 1.0}
        guarded = plain.model_copy(update=guard)
        curve, is_cheapest = self.curve(guarded), True
        for threshold in curve.thresholds:
            fixed = {} if takes_floor else {"min_confidence": threshold}
            rule = guarded.model_copy(update=fixed)
            if (choice := self._choice(rule, threshold, curve)) is None:
                return
            if takes_floor and choice.sure_quality >= floor.level:
                if not is_cheapest:
                    # A floor serves at its cheapest threshold, so this takes a higher floor.
                    stricter = _at_level(floor, choice.sure_quality)
                    choice = replace(choice, rule=rule.model_copy(update={"floor": stricter}))
                is_cheapest = False
            yield choice

    def _choice(self, rule: Rule, threshold: float | None, curve: Curve) -> Choice | None:
        at = threshold or NEVER
        if (quality := curve.quality(self.floor.measure, at)) is None:
            return None
        right = curve.quality("min_accuracy", at) or curve.quality("min_agreement", at) or quality
        share = curve.audit_share(at, rule.floor.audit, self.steps_per_day) if rule.floor else 0
        return Choice(rule, threshold, curve, curve.usd(at, share), quality, 1 - right.mean)


def _at_level(floor: Floor, result: float) -> Floor:
    level = min(math.floor(result * 1000) / 1000, -0.001 if floor.max_loss else 0.999)
    return floor.model_copy(update={floor.measure: abs(max(level, floor.level))})

"""A step's cost and quality at each threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import Call, PastStep, Spent, agree
from tierline_policies.replay.plans import Plan, Planner
from tierline_policies.replay.walk import Walk, follow, score_of
from tierline_policies.routing.quality import MEASURES, NEVER, Audit, Floor, Measure

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

FEWEST_AUDITS = 10
FEWEST_RESULTS = 30
_THRESHOLDS = 50


class Quality(NamedTuple):
    """The mean result, as a floor counts it: for `max_loss`, zero or less is a loss."""

    mean: float
    error: float
    """Its standard error."""
    unknown_share: float
    """Of steps with no evidence, which count as the worst result."""


@dataclass(frozen=True)
class _Side:
    """Each step's figures if its cheap answer is accepted, or each one's if it is not."""

    usd: Floats
    ms: Floats
    is_cheap: Flags
    is_strong: Flags
    results: dict[Measure, Floats]
    """NaN where history cannot tell."""


class Curve:
    """The steps are of one rule. Unknown costs and times count at their upper bounds."""

    def __init__(
        self, steps: Sequence[PastStep], planner: Planner, strong: str, guesses: Guesses
    ) -> None:
        plans = [planner.plan(step) for step in steps]
        self._steps, self._plans, self._strong, self._guesses = steps, plans, strong, guesses
        self._chances = np.array([s.decision.call_probability.get(strong, 0) for s in steps])
        self._is_random = np.array([_is_left_to_chance(s, strong) for s in steps], dtype=bool)
        self._is_labelled = np.array([step.label is not None for step in steps], dtype=bool)
        self._is_kept = np.array([not step.is_erased for step in steps], dtype=bool)
        asked = (p.decision.min_confidence.get(tier) for p in plans for tier in p.decision.route)
        self.own_threshold = next(filter(None, asked), None)
        self._scores = np.array([_first_score(*pair) for pair in zip(steps, plans, strict=True)])

    @cached_property
    def thresholds(self) -> list[float]:
        """From the lowest, about evenly spaced among the scores."""
        scores = self._scores[self._scores > 0]
        if not len(scores):
            return []
        spaced = np.quantile(scores, np.linspace(0, 1, _THRESHOLDS + 1), method="lower")
        return sorted({min(max(math.floor(t * 10**4 + 1e-6), 1) / 10**4, 1) for t in spaced})

    def quality(self, measure: Measure, threshold: float) -> Quality | None:
        """None with too few results."""
        accepted, rejected = self._sides
        results = self._pick(
            threshold, accepted.results[measure], rejected.results[measure], np.minimum
        )
        is_strong = np.where(self._scores >= threshold, accepted.is_strong, rejected.is_strong)
        # Only an audit tells if the strong answer is right, or how a cheap one compares with it.
        by_audit = self._is_random & (is_strong if measure == "min_accuracy" else ~is_strong)
        counted = self._is_kept if measure == "min_agreement" else self._is_labelled
        if (count := int(counted.sum())) < FEWEST_RESULTS:
            return None
        results, by_audit, chances = results[counted], by_audit[counted], self._chances[counted]
        is_known, worst = ~np.isnan(results), -1.0 if measure == "max_loss" else 0.0
        audits, missed = by_audit & is_known, by_audit & ~is_known
        variance = 0.0
        if missed.any() and audits.sum() >= FEWEST_AUDITS:
            weights = 1 / chances[audits] - 1
            results[missed] = np.average(results[audits], weights=weights)
            effective = weights.sum() ** 2 / (weights**2).sum()
            variance = _variance(results[audits]) / effective * by_audit.mean() ** 2
        is_unknown = np.isnan(results)
        results[is_unknown] = worst
        variance += _variance(results) / count
        return Quality(float(results.mean()), math.sqrt(variance), float(is_unknown.mean()))

    def cheapest_threshold(self, floor: Floor) -> float:
        def is_met(threshold: float) -> bool:
            quality = self.quality(floor.measure, threshold)
            return quality is not None and quality.mean >= floor.level

        return min(filter(is_met, self.thresholds), key=self.usd, default=NEVER)

    def cheap_share(self, threshold: float) -> float:
        accepted, rejected = self._sides
        is_cheap = np.where(self._scores >= threshold, accepted.is_cheap, rejected.is_cheap)
        return float(is_cheap.mean())

    def audit_share(self, threshold: float, audit: Audit, steps_per_day: float) -> float:
        """Of the steps that the cheap tier serves, once the daily cap is allowed for."""
        served_per_day = steps_per_day * self.cheap_share(threshold)
        return min(audit.share, audit.max_per_day / max(served_per_day, 1e-9))

    def usd(self, threshold: float, audit_share: float = 0) -> float:
        """The mean for a step."""
        accepted, rejected = self._sides
        audits_usd = audit_share * self._audit_usd * accepted.is_cheap if audit_share else 0
        usd = self._pick(threshold, accepted.usd + audits_usd, rejected.usd, np.maximum)
        return float(usd.mean())

    def ms(self, threshold: float) -> Floats:
        accepted, rejected = self._sides
        return self._pick(threshold, accepted.ms, rejected.ms, np.maximum)

    def _pick(
        self, threshold: float, accepted: Floats, rejected: Floats, worse: np.ufunc
    ) -> Floats:
        picked = np.where(self._scores >= threshold, accepted, rejected)
        is_unscored = np.isnan(self._scores) & (threshold <= 1)
        return np.where(is_unscored, worse(accepted, rejected), picked)

    @cached_property
    def _audit_usd(self) -> Floats:
        return np.array([audit_of(step, self._strong, self._guesses).usd for step in self._steps])

    @cached_property
    def _sides(self) -> tuple[_Side, _Side]:
        if self.own_threshold is None:
            return (side := self._side(None)), side
        return self._side(0), self._side(NEVER)

    def _side(self, threshold: float | None) -> _Side:
        walks, rows = [], []
        for step, plan in zip(self._steps, self._plans, strict=True):
            walks.append(follow(step, replace(plan, threshold=threshold), self._guesses))
            rows.append(_results(step, plan, walks[-1], _answer_of(step, self._strong)))
        ends = [walk.last_tiers for walk in walks]
        is_strong = np.array([tiers == {self._strong} for tiers in ends], dtype=bool)
        right, loss, agreement = np.array(rows, dtype=float).reshape(-1, 3).T
        # The strong tier agrees with itself, whatever it would have said.
        loss[is_strong], agreement[is_strong] = 0, 1
        is_cheap = np.array([bool(tiers) and self._strong not in tiers for tiers in ends])
        results = dict(zip(MEASURES, (right, loss, agreement), strict=True))
        return _Side(*_spending(walks), is_cheap, is_strong, results)


def audit_of(step: PastStep, strong: str, guesses: Guesses) -> Spent:
    tier = step.facts.tiers.get(strong)
    if tier is None or tier.bar:
        return Spent(0, 0)
    if answer := _answer_of(step, strong):
        return Spent(answer.usd, answer.ms)
    return guesses.call(step, strong).likely


def _spending(walks: Sequence[Walk]) -> tuple[Floats, Floats]:
    usd, ms = np.array([w.high_usd for w in walks]), np.array([w.high_ms for w in walks])
    missed = np.array([walk.missed_its_audit for walk in walks], dtype=bool)
    audits = np.array([walk.audited_tier is not None for walk in walks], dtype=bool) & ~missed
    likely = np.array([walk.likely_usd for walk in walks])
    if audits.sum() >= FEWEST_AUDITS:
        usd[missed] = likely[missed] * usd[audits].sum() / (likely[audits].sum() or 1)
        ms[missed] = np.resize(ms[audits], missed.sum())
    return usd, ms


def _results(
    step: PastStep, plan: Plan, walk: Walk, reference: Call | None
) -> tuple[bool | None, int | None, bool | None]:
    is_right = walk.is_right(step.label, plan.compare)
    if reference is None:
        return is_right, None, None
    strong_is_right = agree(reference.answer, step.label, plan.compare)
    loss = None if is_right is None or strong_is_right is None else is_right - strong_is_right
    return is_right, loss, walk.ends_on(reference, plan.compare)


def _answer_of(step: PastStep, tier: str) -> Call | None:
    return next((c for c in reversed(step.calls) if c.tier == tier and c.state != "failed"), None)


def _is_left_to_chance(step: PastStep, tier: str) -> bool:
    return 0 < step.decision.call_probability.get(tier, 0) < 1 and all(
        call.is_audit for call in step.calls if call.tier == tier
    )


def _first_score(step: PastStep, plan: Plan) -> float:
    for tier in plan.decision.route:
        for call in step.calls if tier in plan.decision.min_confidence else ():
            if call.tier == tier and call.state != "failed":
                return math.nan if (score := score_of(step, call, plan)) is None else score
    return math.nan


def _variance(results: Floats) -> float:
    """Never zero: a run of equal results does not rule out another."""
    return float(results.var()) + 1 / len(results)

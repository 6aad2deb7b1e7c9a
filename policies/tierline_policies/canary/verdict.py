"""A canary's verdict: worse, no worse within the tolerances, or too early to say."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel

from tierline_policies.canary.bets import Bounds
from tierline_policies.canary.evidence import FASTEST_MS, Age, Arms, Evidence, Tally

Verdict = Literal["worse", "no_worse", "too_early"]
Unit = Literal["rate", "usd", "ms"]

RISK = 0.05
"""Of ever calling a canary worse that is within every tolerance; and likewise of the reverse."""
# `worse` can come of any of twelve bounds: six rates, latency, and five more for cost. `no_worse`
# is wrong only if the very measure that is worse is misjudged, so they need not share its risk.
_RISK_OF_HARM = RISK / 12
_RISK_OF_COST_BOUND = RISK / 4
_TASKS_TO_SEEM_FREE = 100
# Before outcomes are in, a dearer task may yet prove to resolve more, so it has this much room.
_EARLY_COST_FACTOR = 2
# So large a part of the canary's tasks may be merely late to be resolved.
_MOST_LATE = 0.1


class Tolerances(BaseModel):
    """How much worse the canary may be. None leaves a measure out of the verdict."""

    resolution: float | None = 0.02
    failure: float | None = 0.02
    rework: float | None = 0.02
    cost: float | None = 0.1
    latency: float | None = 0.25


@dataclass(frozen=True)
class Measure:
    name: str
    age: Age
    unit: Unit
    baseline: float | None
    canary: float | None
    low: float | None
    high: float | None
    """Bounds on the canary's change: a difference for a rate, else a part of the baseline."""
    tolerance: float | None
    verdict: Verdict | None
    note: str | None = None


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    measures: list[Measure]
    tasks_read: dict[Age, dict[str, int]]


def compare(evidence: Evidence, tolerances: Tolerances) -> Comparison:
    early, late = evidence.deadline, evidence.wait
    early_cost = None if tolerances.cost is None else _EARLY_COST_FACTOR * (1 + tolerances.cost) - 1
    measures = [
        _rate("failed or stuck", "deadline", early, "failed", tolerances.failure),
        _rate("unresolved or stuck", "deadline", early, "unresolved", tolerances.resolution),
        _latency(early, tolerances.latency),
        _cost("deadline", early, early_cost),
        _rate("failed or stuck", "wait", late, "failed", tolerances.failure),
        _resolved(late, tolerances.resolution),
        _rate("unresolved", "wait", late, "unresolved", tolerances.resolution),
        _rate("reworked", "wait", late, "reworked", tolerances.rework),
        _cost("wait", late, tolerances.cost),
    ]
    verdicts = {measure.verdict for measure in measures} - {None}
    return Comparison(
        "worse" if "worse" in verdicts else "no_worse" if verdicts == {"no_worse"} else "too_early",
        measures,
        {"deadline": _tasks(early), "wait": _tasks(late)},
    )


def _rate(name: str, age: Age, tally: Tally, series: str, tolerance: float | None) -> Measure:
    low, high = _harm(tally, series)
    means = _ratios(tally.sum(series), tally.sum("tasks"))
    return _measure(name, age, "rate", means, max(low, -1), min(high, 1), tolerance)


def _resolved(tally: Tally, tolerance: float | None) -> Measure:
    """Fewer resolved may be more pending, so only a far larger fall condemns."""
    bounds = _difference(tally, "resolved")
    low, high = max(bounds.low(RISK), -1), min(bounds.high(_RISK_OF_HARM), 1)
    means = _ratios(tally.sum("resolved"), tally.sum("tasks"))
    measure = _measure("resolved", "wait", "rate", means, low, high, None)
    if tolerance is None:
        return measure
    verdict: Verdict = "no_worse" if low >= -tolerance else "too_early"
    note = None
    if tally.sum("tasks").both and not tally.sum("resolved").both:
        verdict, note = "too_early", "no task was resolved when read; do outcomes take longer?"
    elif high < -tolerance - _MOST_LATE:
        verdict = "worse"
    elif high < -tolerance and _harm(tally, "unresolved")[0] <= tolerance:
        note = "the canary resolves fewer, but the rest may only be pending"
    return replace(measure, tolerance=tolerance, verdict=verdict, note=note)


def _latency(tally: Tally, tolerance: float | None) -> Measure:
    baseline, canary = (
        None if mean is None else FASTEST_MS * math.exp(mean)
        for mean in _ratios(tally.sum("log_time"), tally.sum("tasks"))
    )
    low, high = (
        math.expm1(bound) if bound < 10 else math.inf for bound in _harm(tally, "log_time")
    )
    return _measure("latency", "deadline", "ms", (baseline, canary), low, high, tolerance)


def _cost(age: Age, tally: Tally, tolerance: float | None) -> Measure:
    spent, resolved, tasks = tally.sum("cost_usd"), tally.sum("resolved"), tally.sum("tasks")
    bounds, risk = _difference(tally, "capped_usd"), _RISK_OF_COST_BOUND
    low = _factor(tally, "capped_usd", bounds.low(_RISK_OF_HARM), _RISK_OF_HARM, is_low=True)
    high = _factor(tally, "capped_usd", bounds.high(risk), risk, is_low=False)
    if not spent.both and min(tasks.baseline, tasks.canary) >= _TASKS_TO_SEEM_FREE:
        low = high = 1
    if age == "wait" and (resolved.both or not tasks.both):
        name, means = "cost per resolved task", _ratios(spent, resolved)
        bounds = _difference(tally, "resolved")
        # The canary's extra pending tasks may yet be resolved.
        more = max(bounds.high(_RISK_OF_HARM), -_harm(tally, "unresolved")[0])
        most = _factor(tally, "resolved", more, _RISK_OF_HARM, is_low=False)
        fewest = _factor(tally, "resolved", bounds.low(risk), risk, is_low=True)
        low, high = low / most if most else low, high / fewest if fewest else math.inf
    else:
        name, means = "cost per task", _ratios(spent, tasks)
    note = None
    if (unpriced := tally.sum("unpriced")).both:
        # Unknown is never zero: an arm with an unpriced call may have cost anything more.
        low, high = 0 if unpriced.baseline else low, math.inf if unpriced.canary else high
        note = f"tasks with a call that has no price: {unpriced.both:,.0f}"
    elif (over := tally.sum("over_cap")).both:
        note = (
            f"the interval caps the cost of {over.baseline:,.0f} of the baseline's tasks "
            f"and {over.canary:,.0f} of the canary's"
        )
    return replace(_measure(name, age, "usd", means, low - 1, high - 1, tolerance), note=note)


def _difference(tally: Tally, series: str) -> Bounds:
    return tally.series[series].difference if series in tally.series else Bounds()


def _harm(tally: Tally, series: str) -> tuple[float, float]:
    """For a value of which more is worse."""
    bounds = _difference(tally, series)
    return bounds.low(_RISK_OF_HARM), bounds.high(RISK)


def _factor(tally: Tally, series: str, difference: float, risk: float, *, is_low: bool) -> float:
    """A bound on the canary's mean over the baseline's, from one on their difference."""
    if not math.isfinite(difference):
        return 0 if is_low else math.inf
    baseline = tally.series[series].baseline
    assert baseline is not None
    # Either end of the baseline's interval may be the one used, so they share the risk.
    mean = baseline.high(risk / 2) if is_low == (difference > 0) else baseline.low(risk / 2)
    if mean <= 0:
        return math.inf if difference > 0 and not is_low else 0 if is_low else 1
    return max(1 + difference / mean, 0)


def _ratios(sums: Arms, counts: Arms) -> tuple[float | None, float | None]:
    return (
        sums.baseline / counts.baseline if counts.baseline else None,
        sums.canary / counts.canary if counts.canary else None,
    )


def _tasks(tally: Tally) -> dict[str, int]:
    return {arm: int(count) for arm, count in tally.sum("tasks")}


def _measure(
    name: str,
    age: Age,
    unit: Unit,
    means: tuple[float | None, float | None],
    low: float,
    high: float,
    tolerance: float | None,
) -> Measure:
    verdict: Verdict | None = None
    if tolerance is not None:
        verdict = "worse" if low > tolerance else "no_worse" if high <= tolerance else "too_early"
    finite_low, finite_high = (bound if math.isfinite(bound) else None for bound in (low, high))
    return Measure(name, age, unit, *means, finite_low, finite_high, tolerance, verdict)

"""A run's figures, their paired change since another run, and the gate. Intervals are 95%."""

import math
from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean, stdev
from typing import Annotated, Any

from pydantic import BaseModel, Field

from tierline.base.validation import Usd
from tierline.config.evals import EvalGate
from tierline.reports.intervals import Z, share_interval, student_t

Figures = dict[str, Any]

# So that a change of exactly the limit passes, whatever floats make of it.
_SLACK = 1e-9


class Result(BaseModel):
    key: str
    name: str
    right: bool
    cost_usd: Usd
    latency_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)]


def figures_of(results: Sequence[Result]) -> Figures:
    right, count = sum(result.right for result in results), len(results)
    times_ms = sorted(result.latency_ms for result in results)
    cost_usd = _mean([float(result.cost_usd) for result in results], at_least=0)
    return {
        "right": right,
        "accuracy": _estimate(right / count, *share_interval(right, count)),
        "cost_usd": f"{sum((result.cost_usd for result in results), Decimal(0)).normalize():f}",
        "cost_per_case_usd": _as_money(cost_usd),
        "latency_ms": _mean(times_ms, at_least=0),
        **{f"latency_p{p}_ms": times_ms[math.ceil(count * p / 100) - 1] for p in (50, 95)},
    }


def change_of(before: Sequence[Result], after: Sequence[Result]) -> Figures:
    """Case by case, which is far more exact than two runs' own intervals."""
    earlier = {result.key: result for result in before}
    pairs = [(earlier[result.key], result) for result in after]
    broke = [now.name for was, now in pairs if was.right and not now.right]
    mended = [now.name for was, now in pairs if now.right and not was.right]
    cost_usd = _mean([float(now.cost_usd - was.cost_usd) for was, now in pairs])
    latency_ms = _mean([now.latency_ms - was.latency_ms for was, now in pairs])
    return {
        "accuracy": _paired_shares(len(broke), len(mended), len(pairs)),
        "cost_per_case_usd": _as_money(cost_usd),
        "cost_rise": _rise(cost_usd["value"], fmean(float(was.cost_usd) for was, _ in pairs)),
        "latency_ms": latency_ms,
        "latency_rise": _rise(latency_ms["value"], fmean(was.latency_ms for was, _ in pairs)),
        "broke": broke,
        "mended": mended,
    }


def gate_failures(gate: EvalGate, figures: Figures, change: Figures | None) -> list[str]:
    failures = []
    accuracy = figures["accuracy"]["value"]
    if gate.min_accuracy is not None and accuracy < gate.min_accuracy - _SLACK:
        failures.append(f"accuracy is {accuracy:.1%}, below {gate.min_accuracy:.1%}")
    if change is None:
        return failures
    drop = -change["accuracy"]["value"]
    if gate.max_drop is not None and drop > gate.max_drop + _SLACK:
        failures.append(
            f"accuracy fell {drop * 100:.1f} points, more than {gate.max_drop * 100:.1f}"
        )
    # Times differ from run to run by themselves, so a rise counts only beyond that noise.
    is_slower = (change["latency_ms"]["low"] or 0) > 0
    for what, most in (("cost", gate.max_cost_rise), ("latency", gate.max_latency_rise)):
        rise = change[f"{what}_rise"]
        if most is None or (what == "latency" and not is_slower):
            continue
        if rise is None:
            failures.append(f"{what} rose from nothing")
        elif rise > most + _SLACK:
            failures.append(f"{what} rose {rise:.1%}, more than {most:.1%}")
    return failures


def _paired_shares(broke: int, mended: int, count: int) -> Figures:
    """Bonett and Price's interval: Wald's, with one more case that broke and one more mended."""
    down, up = (broke + 1) / (count + 2), (mended + 1) / (count + 2)
    half = Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return _estimate((mended - broke) / count, max(up - down - half, -1), min(up - down + half, 1))


def _mean(values: Sequence[float], at_least: float = -math.inf) -> Figures:
    mean = fmean(values)
    if len(values) < 2:
        return _estimate(mean, None, None)
    half = student_t(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return _estimate(mean, max(mean - half, at_least), mean + half)


def _rise(change: float, base: float) -> float | None:
    """None for a rise from nothing."""
    return round(change / base, 12) if base else (None if change else 0)


def _estimate(value: float, low: float | None, high: float | None) -> Figures:
    ends = {"value": value, "low": low, "high": high}
    return {name: None if end is None else round(end, 12) for name, end in ends.items()}


def _as_money(estimate: Figures) -> Figures:
    return {
        name: None if usd is None else f"{Decimal(str(usd)).normalize():f}"
        for name, usd in estimate.items()
    }

"""Cost per resolved task, quality and utilisation side by side, and what their moves mean."""

import math
from dataclasses import replace
from itertools import pairwise

from tierline.base.errors import InvalidRequest
from tierline.db.queries import Queries, Row
from tierline.reports.intervals import FEWEST_TASKS, share_interval
from tierline.reports.kinds import UTILISATION
from tierline.reports.notes import warnings_on
from tierline.reports.report import unit_costs
from tierline.reports.selection import PERIODS, Selection
from tierline.reports.summary import Summary, summarise

# Smaller moves are not worth a word, however sure they are.
_LEAST_COST_MOVE = 0.02
_LEAST_QUALITY_MOVE = 0.005
# Good news and bad come at different speeds, so a period with more pending gets no verdict.
_MOST_PENDING = 0.2

BAD_VERDICTS = ("cost fell with quality", "cost rose for nothing", "quality fell")
GOOD_VERDICTS = ("cost fell, quality rose", "cost fell, quality held", "quality rose")


def review(database: Queries, selection: Selection, *, with_utilisation: bool = True) -> Row:
    """Utilisation is of all machines and all tenants, whatever the selection keeps."""
    by = tuple(selection.by) or ("month",)
    if len(by) != 1 or by[0] not in PERIODS:
        raise InvalidRequest(
            f"a review goes by one of {', '.join(PERIODS)}; narrow it with --tenant or --feature"
        )
    [period] = by
    costs = unit_costs(database, replace(selection, by=by))
    machines: Summary = {"total": {"utilisation": None}, "rows": []}
    if with_utilisation:
        machines = summarise(database, UTILISATION, Selection(by, selection.since, selection.until))
    utilisation = {row[period]: row["utilisation"] for row in machines["rows"]}
    total = _curves(costs["total"], machines["total"]["utilisation"])
    rows = [_curves(row, utilisation.get(row[period])) for row in costs["rows"]]
    findings = []
    for before, after in pairwise(row for row in rows if row["tasks"]):
        after["verdict"], why = _verdict(before, after)
        if why:
            findings.append(f"{after[period]}: {why}")
    warnings = warnings_on(database, selection, total)
    return {"total": total, "rows": rows, "findings": findings, "warnings": warnings}


def _curves(row: Row, utilisation: float | None) -> Row:
    known = row["tasks"] - row["pending"]
    quality = round(row["resolved_first_time"] / known, 12) if known else None
    return row | {"quality": quality, "utilisation": utilisation, "verdict": None}


def _verdict(before: Row, after: Row) -> tuple[str, str | None]:
    """A verdict, and a sentence where it calls for action."""
    for row in (before, after):
        if row["pending"] > _MOST_PENDING * row["tasks"]:
            return "too early to say", None
        if row["tasks"] < FEWEST_TASKS:
            return "too few tasks", None
    quality = _move(
        after["quality"] - before["quality"],
        _quality_reach(before),
        _quality_reach(after),
        _LEAST_QUALITY_MOVE,
    )
    qualities = f"{before['quality']:.1%} to {after['quality']:.1%}"
    # A period that resolved nothing, or cost nothing, has no cost to compare.
    if None in (before["cost_per_resolved_low_usd"], after["cost_per_resolved_low_usd"]):
        if quality < 0:
            return "quality fell", f"quality fell from {qualities}."
        return "quality rose" if quality else "no cost to compare", None
    was_usd, is_usd = _settled_cost_usd(before), _settled_cost_usd(after)
    cost = _move(
        math.log(is_usd / was_usd), _log_reach(before), _log_reach(after), _LEAST_COST_MOVE
    )
    moved = (
        f"cost per resolved task {'rose' if cost > 0 else 'fell'} {abs(is_usd / was_usd - 1):.0%}"
    )
    if cost < 0 and quality < 0:
        return "cost fell with quality", f"{moved}, but quality fell too, from {qualities}."
    if cost > 0 and quality <= 0:
        why = f"{moved} for nothing: quality went from {qualities}."
        if None not in (before["utilisation"], after["utilisation"]):
            why += (
                f" Utilisation went from {before['utilisation']:.0%} to {after['utilisation']:.0%}."
            )
        return "cost rose for nothing", why
    if quality < 0:
        return "quality fell", f"quality fell from {qualities}, and cost did not."
    if cost > 0:
        return "cost rose with quality", None
    if cost < 0:
        return "cost fell, quality rose" if quality else "cost fell, quality held", None
    return "quality rose" if quality else "no clear change", None


def _settled_cost_usd(row: Row) -> float:
    """Loaded, and without pending tasks, which cost already and may yet be resolved."""
    settled_share = 1 - row["pending_cost_usd"] / row["cost_usd"]
    return max(float(row["loaded_cost_per_resolved_usd"] * settled_share), 1e-15)


def _move(
    change: float, before: tuple[float, float], after: tuple[float, float], least: float
) -> int:
    """-1, 0 or 1. Each pair is how far that period's interval reaches down and up."""
    chance = math.hypot(before[1], after[0]) if change > 0 else math.hypot(before[0], after[1])
    return 0 if abs(change) <= max(chance, least) else int(math.copysign(1, change))


def _log_reach(row: Row) -> tuple[float, float]:
    low, middle, high = (row[f"cost_per_resolved{end}_usd"] for end in ("_low", "", "_high"))
    return (math.log(middle / low), math.log(high / middle)) if low else (0, 0)


def _quality_reach(row: Row) -> tuple[float, float]:
    low, high = share_interval(row["resolved_first_time"], row["tasks"] - row["pending"])
    return row["quality"] - low, high - row["quality"]

"""Where the money goes, what is wasted, and what routing saves."""

from dataclasses import replace
from decimal import Decimal

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Notes, Tiles
from tierline.dashboard.page import DAYS, GROUPS, PER, Filter, Visit, page
from tierline.dashboard.pages.finance.common import (
    NO_CHARGE,
    dimension,
    dimensions,
    findings,
    largest_first,
    of_the_cost,
    recent,
    signed,
)
from tierline.dashboard.words import NO_NAME
from tierline.reports.columns import Column, Row, Table
from tierline.reports.kinds import SAVINGS, SPEND
from tierline.reports.notes import losses_in, savings_caveat
from tierline.reports.report import build_report
from tierline.reports.selection import GROUP
from tierline.reports.summary import Summary, configured_baseline, summarise

_SPLIT = Filter(
    "split", "Split by", ("tier", "model", "step", "kind", *GROUP, "provider", "machine", "purpose")
)
_WASTED = "wasted_cost_usd"
_KINDS_OF_WASTE = (_WASTED, "rejected_cost_usd", "failed_cost_usd")
_SAVED = "estimated_savings_usd"
_COSTS = replace(SPEND, counts=("unpriced_charges",), amounts=("cost_usd",))
_WASTE = replace(SPEND, counts=("unpriced_charges",))


@page("/spend", "Spend", Right.READ_COSTS, (*DAYS, *GROUPS, PER, _SPLIT))
def show(visit: Visit) -> list[Block]:
    """Where the money goes: every charge, idle hardware and evals too."""
    per, split = visit.chosen(PER), visit.chosen(_SPLIT)
    with visit.database.snapshot() as database:
        visit, days = recent(visit, database)
        by_step = visit.selection(*SAVINGS.usual_by)
        spend = build_report(database, SPEND, visit.selection(split))
        over_time = summarise(database, _COSTS, visit.selection(per, split))
        waste = summarise(database, _WASTE, by_step)
        baseline = configured_baseline(database)
        savings = summarise(database, SAVINGS, by_step) if baseline else None
    if not spend["rows"]:
        return [NO_CHARGE]
    total, name = spend["total"], split.replace("_", " ")
    rows = largest_first(spend["rows"])
    rows = [{**row, "cost_share": _share(row["cost_usd"], total["cost_usd"])} for row in rows]
    blocks: list[Block] = [
        days,
        _tiles(total, savings, baseline),
        Notes(spend["warnings"], "warning"),
        Chart(
            "spend-over-time",
            "Spend over time",
            over_time["rows"],
            (per, dimension(visit, split), "cost_usd"),
            y=["cost_usd"],
            style="stack",
            split=split,
        ),
        Table(
            "spend",
            f"By {name}",
            rows,
            (
                dimension(visit, split),
                Column("cost_usd", blank="Unpriced"),
                Column("cost_share", "Share", bar=True),
                *("calls", "input_tokens", "output_tokens", _WASTED),
            ),
            total=total,
            about=f"{NO_NAME} is what has no {name}, such as people's time; split by kind."
            if any(row[split] is None for row in spend["rows"])
            else "",
            most_rows=20,
        ),
        Table(
            "waste",
            "Waste",
            [row for row in largest_first(waste["rows"], _WASTED) if row[_WASTED]],
            (*dimensions(visit, *SAVINGS.usual_by), *_KINDS_OF_WASTE),
            total=waste["total"],
            about="A rejected answer of a task that then failed is wasted only once.",
            when_empty="Nothing was spent on a rejected answer or a failed task.",
            most_rows=10,
        ),
    ]
    if savings and baseline:
        losses = losses_in(savings["rows"], baseline)
        return [*blocks, findings(losses, "tierline report"), _savings(visit, savings, baseline)]
    advice = "To see what routing saves, name a tier priced by the token as `baseline_tier`."
    return [*blocks, Notes([advice])]


def _share(part: Decimal | None, whole: Decimal | None) -> float | None:
    return round(float(part / whole), 12) if part is not None and whole else None


def _tiles(total: Row, savings: Summary | None, baseline: str | None) -> Tiles:
    abouts: dict[Column | str, str] = {Column("cost_usd", "Spend"): f"Calls: {total['calls']:,}"}
    abouts |= {Column(key): of_the_cost(total[key], total["cost_usd"]) for key in _KINDS_OF_WASTE}
    if savings:
        abouts[_SAVED] = f"Against using only {baseline}"
    return Tiles({**total, _SAVED: savings and savings["total"][_SAVED]}, abouts)


def _savings(visit: Visit, savings: Summary, baseline: str) -> Table:
    return Table(
        "savings",
        f"Savings against {baseline}",
        largest_first(savings["rows"], _SAVED),
        (
            dimension(visit, "workflow"),
            Column("step", blank="Idle"),
            dimension(visit, "tier"),
            signed(_SAVED, "Saved"),
            *("accepted", "cost_usd", "rework_cost_usd"),
            Column("estimated_baseline_usd", f"On {baseline}"),
        ),
        total=savings["total"],
        about=savings_caveat(baseline),
        when_empty="No model was called.",
        most_rows=20,
    )

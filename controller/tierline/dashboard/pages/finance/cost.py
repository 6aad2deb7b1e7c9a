"""Cost per resolved task, over time and by group."""

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Notes, Tiles
from tierline.dashboard.page import DAYS, GROUPS, PER, Visit, page
from tierline.dashboard.pages.finance.common import (
    DIRECT,
    LOADED,
    NO_TASK,
    dimension,
    dimensions,
    groups_of,
    largest_first,
    recent,
)
from tierline.reports.columns import Column, Row, Table
from tierline.reports.figures import usd
from tierline.reports.kinds import COST
from tierline.reports.notes import warnings_on
from tierline.reports.report import unit_costs

_LOW, _HIGH = _INTERVAL = "cost_per_resolved_low_usd", "cost_per_resolved_high_usd"
_COUNTS = ("tasks", "resolved", "pending", "cost_usd")
_FIGURES = (*_COUNTS, DIRECT, _LOW, _HIGH, LOADED)


@page("/cost", "Cost", Right.READ_COSTS, (*DAYS, *GROUPS, PER))
def show(visit: Visit) -> list[Block]:
    """Every charge of a day's tasks, failed ones too, over the number that were resolved."""
    per = visit.chosen(PER)
    with visit.database.snapshot() as database:
        visit, days = recent(visit, database)
        over_time = unit_costs(database, visit.selection(per))
        by_workflow = unit_costs(database, visit.selection(*COST.usual_by))
        by_group = {name: unit_costs(database, visit.selection(name)) for name in groups_of(visit)}
        warnings = warnings_on(database, visit.selection(), over_time["total"])
    rows, total = _with_cost(over_time), over_time["total"]
    if not rows:
        return [NO_TASK]
    about = "Whiskers are the direct figure's 95% interval. Loaded adds idle hardware."
    return [
        days,
        _tiles(total),
        Notes(warnings, "warning"),
        Chart(
            "cost-over-time",
            "Cost per resolved task",
            rows,
            (per, *_COUNTS, Column(DIRECT, "Direct"), _LOW, _HIGH, LOADED),
            total=total,
            about=about,
            y=[DIRECT, LOADED],
            interval=_INTERVAL,
        ),
        _outcomes(rows, per),
        Chart(
            "whole-cost",
            "Direct and idle cost",
            rows,
            (per, Column("cost_usd", "Direct"), Column("idle_cost_usd", "Idle hardware")),
            half=True,
            y=["cost_usd", "idle_cost_usd"],
            style="stack",
        ),
        Table(
            "cost-by-workflow",
            "By workflow and policy",
            largest_first(_with_cost(by_workflow)),
            (*dimensions(visit, *COST.usual_by), *_FIGURES, "rework_rate"),
            total=total,
        ),
        *(
            Table(
                f"cost-by-{name}",
                f"By {name}",
                largest_first(_with_cost(report)),
                (dimension(visit, name), "resolved", "cost_usd", DIRECT, LOADED),
                total=total,
                most_rows=10,
                half=len(by_group) > 1,
            )
            for name, report in by_group.items()
        ),
    ]


def _with_cost(report: Row) -> list[Row]:
    """A row that has only evals, or a bill's difference, would show nothing but zeros here."""
    return [row for row in report["rows"] if row["tasks"] or row["idle_cost_usd"]]


def _tiles(total: Row) -> Tiles:
    sureness = "Too few tasks for an interval" if total["resolved"] else "None is resolved yet"
    if total[_LOW] is not None:
        sureness = f"95%: {usd(total[_LOW])} to {usd(total[_HIGH])}"
    elif total["resolved"] and total["cost_usd"] <= 0:
        sureness = ""
    return Tiles(
        total,
        {
            DIRECT: sureness,
            Column(LOADED): f"With {usd(total['idle_cost_usd'])} of idle hardware",
            "cost_usd": "With failures and rework",
            "resolved": f"Of {total['tasks']:,} submitted",
            "pending": f"{usd(total['pending_cost_usd'])} so far",
        },
    )


def _outcomes(rows: list[Row], per: str) -> Chart:
    counts = [
        {name: row[name] for name in (per, "tasks", "resolved", "pending")}
        | {"unresolved": row["tasks"] - row["resolved"] - row["pending"]}
        for row in rows
    ]
    parts = ("resolved", "unresolved", "pending")
    columns = (per, "tasks", *parts)
    return Chart("outcomes", "Tasks by outcome", counts, columns, half=True, y=parts, style="stack")

"""How often people had to mend a task, what that cost, and which step caused it."""

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Notes, Tiles
from tierline.dashboard.page import DAYS, GROUPS, PER, Visit, page
from tierline.dashboard.pages.finance.common import (
    NO_TASK,
    dimensions,
    findings,
    largest_first,
    of_the_cost,
    recent,
)
from tierline.reports.columns import Row, Table
from tierline.reports.kinds import REWORK
from tierline.reports.report import build_report, unit_costs

_COST = "rework_cost_usd"
_LOW, _HIGH = _INTERVAL = "rework_rate_low", "rework_rate_high"
_HOW_TO_RECORD = (
    "No rework is recorded. Send `corrected` or `reopened` outcomes with their `human_minutes`, "
    "or load a help desk's export with `tierline outcomes import`."
)


@page("/rework", "Rework", Right.READ_COSTS, (*DAYS, *GROUPS, PER))
def show(visit: Visit) -> list[Block]:
    """Finished tasks that a person corrected, reopened or edited, or that were redone."""
    per = visit.chosen(PER)
    with visit.database.snapshot() as database:
        visit, days = recent(visit, database)
        over_time = unit_costs(database, visit.selection(per))
        causes = build_report(database, REWORK, visit.selection(*REWORK.usual_by))
    rows, total = over_time["rows"], over_time["total"]
    if not rows:
        return [NO_TASK]
    rates = (per, "finished", "reworked", "rework_rate", _LOW, _HIGH)
    return [
        days,
        _tiles(total),
        Notes([] if total["reworked"] else [_HOW_TO_RECORD]),
        findings(causes["findings"], "tierline report --of rework"),
        Notes(causes["warnings"], "warning"),
        Chart(
            "rework-rate",
            "Rework rate",
            rows,
            rates,
            total=total,
            half=True,
            y=["rework_rate"],
            interval=_INTERVAL,
        ),
        Chart(
            "rework-cost",
            "Rework cost",
            rows,
            (per, _COST),
            total=total,
            half=True,
            y=[_COST],
            style="bars",
        ),
        Table(
            "causes",
            "By the step and tier that caused it",
            largest_first(causes["rows"], _COST),
            (*dimensions(visit, *REWORK.usual_by), *REWORK.shown),
            total=causes["total"],
            about="A cheap tier is cheap only if it stays so with its rework. "
            "Per accepted counts both its calls' cost and that. "
            "A row with no step is idle hardware, or rework whose cause is not known. "
            "The reworked share is of accepted answers, not of tasks.",
            when_empty="No model was called.",
        ),
    ]


def _tiles(total: Row) -> Tiles:
    low, high = total[_LOW], total[_HIGH]
    sureness = "No task has finished" if low is None else f"95%: {low:.1%} to {high:.1%}"
    return Tiles(
        total,
        {
            "rework_rate": sureness,
            "reworked": f"Of {total['finished']:,} finished",
            _COST: of_the_cost(total[_COST], total["cost_usd"]),
            "redos": "Tasks that redid another",
            "escalation_rate": "First answers rejected",
        },
    )

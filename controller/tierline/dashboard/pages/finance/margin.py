"""What resolved tasks were worth, less what all tasks cost."""

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Notes, Tiles
from tierline.dashboard.page import DAYS, GROUPS, PER, Visit, page
from tierline.dashboard.pages.finance.common import (
    NO_TASK,
    dimension,
    groups_of,
    largest_first,
    recent,
    signed,
)
from tierline.reports.columns import Column, Row, Table
from tierline.reports.kinds import MARGIN
from tierline.reports.report import build_report
from tierline.reports.summary import summarise

_FIGURES = (
    signed("margin_usd", "Margin"),
    *("margin_rate", "value_usd", "cost_usd", "tasks", "valued_tasks"),
)
_HOW_TO_VALUE = (
    "No task has a value, so there is no margin yet. "
    "Give `value_usd` to `run.resolve`, or send it with an outcome."
)


@page("/margin", "Margin", Right.READ_COSTS, (*DAYS, *GROUPS, PER))
def show(visit: Visit) -> list[Block]:
    """The value of resolved tasks, less the whole cost of all of them."""
    per = visit.chosen(PER)
    with visit.database.snapshot() as database:
        visit, days = recent(visit, database)
        over_time = build_report(database, MARGIN, visit.selection(per))
        by_group = {
            name: summarise(database, MARGIN, visit.selection(name))["rows"]
            for name in groups_of(visit)
        }
    rows, total = over_time["rows"], over_time["total"]
    if not rows:
        return [NO_TASK]
    by_feature, *others = (
        Table(
            f"margin-by-{name}",
            f"By {name}",
            largest_first(groups),
            (dimension(visit, name), *_FIGURES),
            total=total,
            most_rows=20 if name == "feature" else 10,
        )
        for name, groups in by_group.items()
    )
    features = [row for row in by_group["feature"] if row["feature"]]
    losing = [row for row in features if (row["margin_usd"] or 0) < 0]
    return [
        days,
        _tiles(total, len(losing), len(features)),
        Notes([] if total["valued_tasks"] else [_HOW_TO_VALUE]),
        Notes(over_time["warnings"], "warning"),
        by_feature,
        Chart(
            "margin-over-time",
            "Value and cost",
            rows,
            (per, *_FIGURES),
            total=total,
            y=["value_usd", "cost_usd"],
        ),
        *others,
    ]


def _tiles(total: Row, losing_features: int, features: int) -> Tiles:
    return Tiles(
        {**total, "losing_features": losing_features if total["valued_tasks"] else None},
        {
            "margin_usd": "Value less cost",
            "margin_rate": "Margin over value",
            "value_usd": "Of resolved tasks",
            "cost_usd": "With idle time, evals and bills' differences",
            Column("losing_features", "Features at a loss"): f"Of {features:,}",
        },
    )

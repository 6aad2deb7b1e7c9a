"""Cost per resolved task, over time and by workflow."""

from tierline.access import Right
from tierline.dashboard.blocks import Block, Chart, Column, Empty, Notes, Table, Tile, Tiles
from tierline.dashboard.page import DAYS, GROUPS, PER, Page, Visit
from tierline.reports.notes import warnings_on
from tierline.reports.report import unit_costs

DIRECT = Column("cost_per_resolved_usd", "Direct")
LOADED = Column("loaded_cost_per_resolved_usd", "Loaded")


def show(visit: Visit) -> list[Block]:
    per = visit.chosen(PER)
    with visit.snapshot() as database:
        over_time = unit_costs(database, visit.selection(per))
        by_workflow = unit_costs(database, visit.selection("workflow", "policy_version"))
    total = over_time["total"]
    if not over_time["rows"]:
        return [Empty("No task matches", "Submit one with `tierline submit`.")]
    figures = ("tasks", "resolved", "cost_usd", DIRECT, LOADED, "rework_rate")
    return [
        Tiles(
            [
                Tile(Column(DIRECT.key, "Cost per resolved task"), total[DIRECT.key]),
                Tile(LOADED, total[LOADED.key], "With idle hardware"),
                Tile(Column("cost_usd"), total["cost_usd"]),
                Tile(Column("resolved"), total["resolved"], f"Of {total['tasks']:,} tasks"),
                Tile(Column("rework_rate"), total["rework_rate"]),
            ]
        ),
        Notes(warnings_on(total), "warning"),
        Chart(
            Table("cost-over-time", "Cost per resolved task", over_time["rows"], (per, *figures)),
            per,
            (DIRECT.key, LOADED.key),
        ),
        Table(
            "cost-by-workflow",
            "By workflow and policy",
            by_workflow["rows"],
            ("workflow", Column("policy_version", "Policy", "code"), *figures),
            total=by_workflow["total"],
        ),
    ]


PAGE = Page(
    "/cost",
    "Cost",
    Right.READ_COSTS,
    show,
    about="Every charge of a day's tasks, failed ones too, over the number that were resolved.",
    filters=(*DAYS, *GROUPS, PER),
)

"""Which tier answers each step, and how often an answer is rejected."""

from collections import Counter
from dataclasses import replace
from typing import Any

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Empty, Tiles
from tierline.dashboard.page import DAYS, GROUPS, PER, Visit, page
from tierline.db.queries import Row
from tierline.reports.columns import Column, Table
from tierline.reports.figures import counted
from tierline.reports.kinds import COST, REWORK
from tierline.reports.summary import summarise

_ESCALATIONS = replace(
    COST,
    counts=("model_steps", "escalated_steps"),
    amounts=(),
    derived={"escalation_rate": COST.derived["escalation_rate"]},
)
_ACCEPTED = Column("accepted", "Steps served")
_SHARE = Column("served_share", "Share", bar=True)
_REJECTED = Column("rejected_share", "Share rejected", bar=True)
_MOST_TILES = 4


@page("/routing", "Routing", Right.READ_ROUTING, (*DAYS, *GROUPS, PER))
def show(visit: Visit) -> list[Block]:
    """Which tier serves each step, and how often a step escalates."""
    per = visit.chosen(PER)
    with visit.database.snapshot() as database:
        by_step = summarise(database, REWORK, visit.selection("workflow", "step", "tier"))
        mix = summarise(database, REWORK, visit.selection(per, "tier"))
        escalations = summarise(database, _ESCALATIONS, visit.selection(per))
    steps, total = _with_shares(by_step["rows"], "workflow", "step"), escalations["total"]
    if not steps:
        next_step = "Submit a task with `tierline submit`; each model step will show here."
        return [Empty("No model has answered a step", next_step)]
    served: Counter[str] = Counter()
    for row in steps:
        served[row["tier"]] += row["accepted"]
    rejected = f"{total['escalated_steps']:,} had their first answer rejected"
    abouts: dict[Column | str, str] = {"model_steps": "", "escalation_rate": rejected}
    for tier, count in (+served).most_common(_MOST_TILES):
        total[f"served_by_{tier}"] = count / served.total()
        abouts[Column(f"served_by_{tier}", f"Served by {tier}", "percent")] = counted(count, "step")
    return [
        Tiles(total, abouts),
        Chart(
            "tier-mix",
            "Tier mix",
            _with_shares(mix["rows"], per),
            (per, "tier", _ACCEPTED, _SHARE, "rejected"),
            about="The tier whose answer was accepted.",
            half=True,
            y=[_SHARE.key],
            style="stack",
            split="tier",
        ),
        Chart(
            "escalations",
            "Escalation rate",
            [row for row in escalations["rows"] if row["model_steps"]],
            (per, "model_steps", "escalated_steps", "escalation_rate"),
            about="Model steps whose first answer was rejected.",
            half=True,
            y=["escalation_rate"],
        ),
        Table(
            "routing-by-step",
            "By step and tier",
            steps,
            (
                *("workflow", "step", "tier", _ACCEPTED, replace(_SHARE, header="Share of step")),
                *("rejected", _REJECTED, Column("reworked", "Reworked later")),
                Column("cost_per_accepted_usd", "Cost per step served"),
            ),
            about="A rejected answer is repaired, or escalates to the route's next tier. "
            "The cost counts rejected answers and rework. `tierline policy explain` says why a "
            "step goes where it does.",
            most_rows=200,
        ),
    ]


def _with_shares(rows: list[Row], *whole: str) -> list[Row]:
    answered = [row for row in rows if row["accepted"] or row["rejected"]]
    wholes: Counter[tuple[Any, ...]] = Counter()
    for row in answered:
        wholes[tuple(row[name] for name in whole)] += row["accepted"]
    return [
        row
        | {
            "served_share": row["accepted"] / (wholes[tuple(row[name] for name in whole)] or 1),
            "rejected_share": row["rejected"] / (row["accepted"] + row["rejected"]),
        }
        for row in answered
    ]

"""Who pays, by the month of posting, and the months that are closed."""

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Notes
from tierline.dashboard.page import DAYS, GROUPS, Visit, page
from tierline.dashboard.pages.finance.common import (
    DIRECT,
    LOADED,
    NO_CHARGE,
    dimension,
    dimensions,
    largest_first,
    newest_first,
)
from tierline.reports.columns import Column, Table
from tierline.reports.kinds import CHARGEBACK, CLOSED
from tierline.reports.report import build_report
from tierline.reports.summary import summarise

_COST = Column("cost_usd", blank="Unpriced")
_FILTERS = (*DAYS, *(each for each in GROUPS if each.name in CHARGEBACK.dimensions))


@page("/chargeback", "Chargeback", Right.READ_COSTS, _FILTERS)
def show(visit: Visit) -> list[Block]:
    """Who pays, by the month in which each charge was posted. Dates pick whole months."""
    payer = "feature" if visit.tenant else "tenant"
    with visit.database.snapshot() as database:
        lines = build_report(database, CHARGEBACK, visit.selection(*CHARGEBACK.usual_by))
        by_payer = summarise(database, CHARGEBACK, visit.selection(payer))
        by_kind = summarise(database, CHARGEBACK, visit.selection("month", "kind"))
        closed = summarise(database, CLOSED, visit.selection(*CLOSED.usual_by))
    if not lines["rows"]:
        return [NO_CHARGE]
    total = lines["total"]
    return [
        Notes(lines["warnings"], "warning"),
        Chart(
            "chargeback-by-payer",
            f"By {payer}",
            largest_first(by_payer["rows"]),
            (dimension(visit, payer), _COST),
            about="The chart has the ten that pay most." if len(by_payer["rows"]) > 10 else "",
            total=total,
            half=True,
            y=["cost_usd"],
            style="ranked",
        ),
        Chart(
            "chargeback-by-kind",
            "By month and kind",
            by_kind["rows"],
            ("month", "kind", _COST),
            total=total,
            half=True,
            y=["cost_usd"],
            style="stack",
            split="kind",
        ),
        Table(
            "chargeback",
            "Chargeback",
            newest_first(largest_first(lines["rows"]), "month"),
            (*dimensions(visit, *CHARGEBACK.usual_by), _COST, "late_cost_usd"),
            total=total,
            about="With no filter, it adds up to the ledger. "
            "Idle time or a bill's difference that no task caused has no tenant.",
            most_rows=20,
        ),
        Table(
            "closed",
            "Closed months",
            newest_first(closed["rows"], "month"),
            ("month", dimension(visit, "feature"), "tasks", "resolved", "cost_usd", DIRECT, LOADED),
            about="Cost per resolved task as it stood at the close. Late news does not change it.",
            when_empty=CLOSED.when_empty,
            most_rows=20,
        ),
    ]

"""Each cap against what is spent, and where this month is heading."""

from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Empty, Notes, Part, Tiles, badge
from tierline.dashboard.page import DAYS, GROUPS, Visit, page
from tierline.dashboard.pages.finance.common import newest_first, recent
from tierline.reports.columns import Column, Row, Table
from tierline.reports.kinds import BUDGETS
from tierline.reports.notes import scope_of
from tierline.reports.report import build_report

_SCOPE = ("tenant", "feature", "workflow")
_STATUSES = ("Used up", "Will run out", "Within budget")
_COLUMNS = (
    Column("scope", "Cap on"),
    "budget_usd",
    Column("actual_usd", "Spent"),
    "doubtful_usd",
    Column("used_share", bar=True),
    "remaining_usd",
    "forecast_usd",
    Column("whole_cost_usd", "With people and hardware"),
    badge("status"),
)
_NO_CAP = Empty(
    "No cap matches", "Add `budgets` to the config, and put them in force: `tierline budget apply`."
)
_FILTERS = (*DAYS, *(each for each in GROUPS if each.name in _SCOPE))


@page("/budgets", "Budgets", Right.READ_COSTS, _FILTERS)
def show(visit: Visit) -> list[Block]:
    """Each cap against the model and tool charges that it governs. Dates pick whole months."""
    with visit.database.snapshot() as database:
        visit, days = recent(visit, database)
        selection = visit.selection(*BUDGETS.usual_by)
        report = build_report(database, BUDGETS, selection)
    wider = "Only caps that name this {} are shown. Wider ones may apply to it too."
    narrowed = Notes([wider.format(" and ".join(selection.only))] if selection.only else [])
    if not report["rows"]:
        return [narrowed, _NO_CAP]
    rows = [row | {"scope": _scope(row), "status": _status(row)} for row in report["rows"]]
    rows.sort(key=lambda cap: (_STATUSES.index(cap["status"]), -(cap["used_share"] or 0)))
    this_month = f"{datetime.now(ZoneInfo(visit.project.config.timezone)):%Y-%m}"
    current = [row for row in rows if row["month"] == this_month]
    earlier = newest_first([row for row in rows if row["month"] != this_month], "month")
    blocks: list[Block] = [narrowed, Notes(report["warnings"], "warning")]
    if current:
        blocks = [_tiles(current), *blocks, _meters(current)]
    if earlier:
        columns = ("month", *(column for column in _COLUMNS if column != "forecast_usd"))
        blocks.append(Table("earlier-budgets", "Earlier months", earlier, columns))
    return [*blocks, days]


def _scope(cap: Row) -> str:
    words = scope_of(cap)
    return words[0].upper() + words[1:]


def _status(cap: Row) -> str:
    if cap["reached"] or cap["remaining_usd"] <= 0:
        return "Used up"
    will_run_out = cap["forecast_usd"] + cap["doubtful_usd"] > cap["budget_usd"]
    return "Will run out" if will_run_out else "Within budget"


def _tiles(caps: list[Row]) -> Tiles:
    return Tiles(
        Counter(cap["status"].lower().replace(" ", "_") for cap in caps),
        {
            Column("within_budget", form="count"): "Caps, this month",
            Column("will_run_out", form="count"): "At the last week's pace",
            Column("used_up", form="count"): "Spent, or refusing calls",
        },
    )


def _meters(caps: list[Row]) -> Part:
    about = (
        "The forecast is for the month's end, at the pace of today and the 7 days before. "
        "Doubtful is what calls of unknown cost may have cost beyond their estimates. "
        "A daily cap counts once for each day of the month; `tierline budget list` has today's."
    )
    table = Table("budgets", "This month", caps, _COLUMNS, about=about)
    meters = [{"cap": cap, "widths": _widths(cap)} for cap in caps[: table.most_rows]]
    return Part("finance/meters.html", {"table": table, "meters": meters})


def _widths(cap: Row) -> dict[str, str]:
    amounts_usd = {name: cap[f"{name}_usd"] for name in ("actual", "forecast", "budget")}
    longest_usd = max(amounts_usd.values()) or 1
    return {name: f"{max(usd, 0) / longest_usd:.1%}" for name, usd in amounts_usd.items()}

"""Cost per resolved task, quality and utilisation side by side, with a verdict on each move."""

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Chart, Notes, Part
from tierline.dashboard.page import DAYS, GROUPS, Filter, Visit, page
from tierline.dashboard.pages.finance.common import LOADED, NO_TASK, findings, newest_first
from tierline.reports.columns import Column, Row, Table, Tone
from tierline.reports.kinds import UTILISATION
from tierline.reports.review import BAD_VERDICTS, GOOD_VERDICTS, review
from tierline.reports.selection import Selection
from tierline.reports.summary import summarise

_PER = Filter("per", "By", ("week", "month", "quarter", "day"))


@page("/review", "Review", Right.READ_COSTS, (*DAYS, *GROUPS, _PER))
def show(visit: Visit) -> list[Block]:
    """A saving is real only if quality held. These are the curves to read together."""
    per = visit.chosen(_PER)
    selection = visit.selection(per)
    # How busy a machine is tells of other tenants' work.
    sees_machines = visit.caller.tenant is None
    with visit.database.snapshot() as database:
        report = review(database, selection, with_utilisation=sees_machines)
        by_machine = Selection(UTILISATION.usual_by, selection.since, selection.until)
        machines = summarise(database, UTILISATION, by_machine) if sees_machines else None
    if not (rows := report["rows"]):
        return [NO_TASK]
    curves = [
        _curve(rows, per, LOADED, "Cost per resolved task", "Loaded: with idle hardware."),
        _curve(rows, per, "quality", "Quality", "Resolved with no rework."),
    ]
    columns: list[Column | str] = [per, Column("verdict", tone=_tone), LOADED, "quality"]
    if machines:
        posted = rows if machines["rows"] else []
        curves.append(_curve(posted, per, "utilisation", "Utilisation", "Of all own machines."))
        columns.append("utilisation")
    blocks: list[Block] = [
        Part("finance/style.html"),
        *curves,
        findings(report["findings"][::-1], f"tierline report --review --by {per}"),
        Table(
            "review",
            "Verdicts",
            newest_first(rows, per),
            (*columns, "tasks", "pending"),
            total=report["total"],
            about=f"Each {per} against the one before, where the move is more than chance. "
            "The mix of work moves the figures too, so try one feature at a time.",
        ),
    ]
    if machines and machines["rows"]:
        about = "For all tenants and features, whatever the filters say but the dates."
        shown, total = ("machine", *UTILISATION.shown), machines["total"]
        blocks.append(
            Table("machines", "Own hardware", machines["rows"], shown, total=total, about=about)
        )
    return [*blocks, Notes(report["warnings"], "warning")]


def _curve(rows: list[Row], per: str, key: str, title: str, about: str) -> Chart:
    return Chart(
        f"curve-{title.split()[0].lower()}",
        title,
        [{name: row[name] for name in (per, key)} for row in rows],
        (per, key),
        about=about,
        when_empty=UTILISATION.when_empty,
        half=True,
        y=[key],
    )


def _tone(row: Row) -> Tone | None:
    verdict = row["verdict"]
    return "bad" if verdict in BAD_VERDICTS else "good" if verdict in GOOD_VERDICTS else None

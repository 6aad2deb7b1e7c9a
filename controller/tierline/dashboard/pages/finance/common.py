"""What the finance pages share."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

from tierline.dashboard.blocks import Empty, Notes
from tierline.dashboard.page import Visit
from tierline.dashboard.words import NO_NAME
from tierline.db.queries import Queries
from tierline.reports.columns import Column, Row, Tone
from tierline.reports.figures import at_most
from tierline.reports.names import days_in_use
from tierline.reports.selection import GROUP

NO_TASK = Empty("No task matches", "Submit one with `tierline submit`.")
NO_CHARGE = Empty("No charge matches", "Submit a task with `tierline submit`.")

DIRECT, LOADED = "cost_per_resolved_usd", "loaded_cost_per_resolved_usd"

_MOST_FINDINGS = 5
_USUAL_DAYS = 60


def recent(visit: Visit, database: Queries) -> tuple[Visit, Notes]:
    """With a first day, if it had none and the history is long: a report's time grows with it."""
    selection = visit.selection()
    if selection.since is None and (days := days_in_use(database, selection)):
        first, since = days[0], days[1] - timedelta(days=_USUAL_DAYS - 1)
        if first < since:
            note = f"Shown from {since}. Tasks go back to {first}: set From to see more."
            return replace(visit, query={**visit.query, "since": str(since)}), Notes([note])
    return visit, Notes([])


def dimension(visit: Visit, name: str) -> Column:
    """A column of names. Where the page can be narrowed to one, it links there."""

    def narrowed(row: Row) -> str | None:
        is_chosen = row[name] == (visit.tenant if name == "tenant" else visit.query.get(name))
        return visit.url(**{name: row[name]}) if row[name] and not is_chosen else None

    is_filter = name in GROUP and any(each.name == name for each in visit.page.filters)
    link = narrowed if is_filter else None
    if name == "policy_version":
        return Column(name, "Policy", "code", link=link, blank=NO_NAME)
    return Column(name, form="text", link=link, blank=NO_NAME)


def dimensions(visit: Visit, *names: str) -> list[Column]:
    return [dimension(visit, name) for name in names]


def groups_of(visit: Visit) -> tuple[str, ...]:
    """What a page's smaller tables go by. One tenant would be a table of one row."""
    return ("feature",) if visit.tenant else ("feature", "tenant")


def largest_first(rows: Sequence[Row], key: str = "cost_usd") -> list[Row]:
    return sorted(rows, key=lambda row: -(row[key] or 0))


def newest_first(rows: Sequence[Row], period: str) -> list[Row]:
    return sorted(rows, key=lambda row: row[period], reverse=True)


def of_the_cost(part_usd: Decimal, cost_usd: Decimal | None) -> str:
    return f"{part_usd / cost_usd:.1%} of the cost" if cost_usd else ""


def signed(key: str, header: str) -> Column:
    """An amount that is good above zero and bad below."""

    def tone(row: Row) -> Tone | None:
        return "bad" if row[key] < 0 else "good" if row[key] else None

    return Column(key, header, tone=tone)


def findings(texts: Sequence[str], command: str) -> Notes:
    rest = f"And {{}} more; `{command} --json` has them all."
    return Notes(at_most(_MOST_FINDINGS, texts, rest), "bad")

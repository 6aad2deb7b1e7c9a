"""The names and the days that a report can be narrowed to."""

from datetime import date

from tierline.db.queries import Queries
from tierline.reports.selection import GROUP, Selection

_MOST_NAMES = 200


def names_in_use(database: Queries, tenant: str | None) -> dict[str, list[str]]:
    """By dimension, some of those of the last 90 days that have a task."""
    lists = ", ".join(f"(array_agg(DISTINCT {n}))[1:{_MOST_NAMES}] AS {n}" for n in GROUP)
    [row] = database.rows(
        f"""
        SELECT {lists} FROM (
            SELECT DISTINCT {", ".join(GROUP)} FROM tierline.task_sums
            WHERE day > (SELECT max(day) FROM tierline.task_sums) - 90 AND lines > 0
              AND tenant = coalesce(:tenant, tenant)) groups
        """,
        tenant=tenant,
    )
    return {name: names or [] for name, names in row.items()}


def days_in_use(database: Queries, selection: Selection) -> tuple[date, date] | None:
    """The first and the last of the selection that have a task."""
    [row] = database.rows(
        "SELECT min(day) AS first, max(day) AS last FROM tierline.task_sums_now "
        f"WHERE {selection.within(GROUP).condition()}",
        **selection.parameters,
    )
    return (row["first"], row["last"]) if row["first"] else None

"""Picks the tasks to read where running sums cannot answer, however many there are."""

from dataclasses import dataclass
from uuid import UUID

from tierline.db.queries import Queries
from tierline.reports.selection import GROUP, PERIODS, Selection

MOST_TASKS = 1500
FEWEST_FOR_A_ROW = 100


@dataclass(frozen=True)
class Recent:
    ids: list[UUID]
    weights: list[float]
    """How many of its row's tasks each stands for."""


def recent_tasks(database: Queries, selection: Selection) -> Recent:
    """The newest finished tasks of each row, so that a small row is not crowded out.

    The sums say which days and groups have them, and so each look-up is one range of an index.
    """
    group = ", ".join(GROUP)
    row = ", ".join(PERIODS.get(name, name).format("day") for name in selection.by)
    rows = database.rows(
        f"""
        WITH cells AS (
            SELECT day, {group}, sum(lines) AS tasks, dense_rank() OVER (ORDER BY {row}) AS place
            FROM tierline.time_sums_now WHERE {selection.within(GROUP).condition()}
            GROUP BY day, {group} HAVING sum(lines) > 0),
        shares AS (
            SELECT *, sum(tasks) OVER (PARTITION BY place) AS in_row,
                   sum(tasks) OVER (PARTITION BY place, day) AS in_day,
                   sum(tasks) OVER (PARTITION BY place ORDER BY day DESC) AS from_day,
                   (SELECT CASE WHEN sum(tasks) <= :most THEN :most
                           ELSE greatest(:most / max(place), :fewest) END FROM cells) AS wanted
            FROM cells)
        SELECT id, (in_row / count(*) OVER (PARTITION BY place))::float AS weight
        FROM (SELECT * FROM shares WHERE from_day - in_day < wanted OFFSET 0) c, LATERAL (
            SELECT id FROM tierline.tasks
            WHERE {" AND ".join(f"{name} = c.{name}" for name in GROUP)}
              AND finished_at IS NOT NULL AND purpose = 'serve'
              AND submitted_at >= day::timestamp AT TIME ZONE (SELECT tierline.timezone())
              AND submitted_at < (day + 1)::timestamp AT TIME ZONE (SELECT tierline.timezone())
            ORDER BY submitted_at DESC
            LIMIT ceil(tasks * least(wanted - from_day + in_day, in_day) / in_day)) newest
        """,
        most=MOST_TASKS,
        fewest=FEWEST_FOR_A_ROW,
        **selection.parameters,
    )
    return Recent([row["id"] for row in rows], [row["weight"] for row in rows])

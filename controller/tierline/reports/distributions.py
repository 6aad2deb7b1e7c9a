"""Percentiles of tasks' and calls' times, from histograms that are merged by adding counts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tierline.db.queries import Queries, Row
from tierline.reports.selection import GROUP, PERIODS, Selection

PERCENTILES = (50, 95, 99)
# That are read one by one where running sums cannot answer, however many there are.
MOST_TASKS = 1500
FEWEST_FOR_A_ROW = 100
CALL_DIMENSIONS = ("step", "tier", "hop")
CALL_MEASURES = ("call", "first_token", "between_tokens", "hop")
_SUMS = (
    *("input_tokens", "cached_input_tokens", "prefill_tokens", "prefill_ms"),
    *("decode_tokens", "decode_ms", "bytes_sent"),
)
# The running sums have no tenant or feature, which would multiply their buckets.
# Without OFFSET 0, Postgres 15 fails to plan it.
_TASK_BY_TASK = """(
    SELECT t.tenant, t.feature, weight, lines.*
    FROM unnest(CAST(:ids AS uuid[]), CAST(:weights AS float[])) recent (id, weight),
    LATERAL (SELECT tenant, feature, tasks AS task FROM tierline.tasks
             WHERE id = recent.id OFFSET 0) t,
    LATERAL (SELECT * FROM tierline.distribution_lines(t.task, :zone) OFFSET 0) lines)
"""


def read_histograms(
    database: Queries, of_tasks: Selection, of_calls: Selection | None = None
) -> tuple[list[Row], list[str]]:
    """The buckets of tasks and, if asked, of their calls (by CALL_DIMENSIONS too); and warnings."""
    selection = of_calls or of_tasks
    by = tuple(dict.fromkeys((*selection.by, *of_tasks.by)))
    given = selection.parameters
    source, weighed, warnings = "tierline.distribution_sums_now", "", []
    if {"tenant", "feature"} & {*by, *selection.only}:
        recent = _recent_tasks(database, of_tasks)
        ids, weights = [task["id"] for task in recent], [task["weight"] for task in recent]
        zone = database.value("SELECT tierline.timezone()")
        source, weighed = _TASK_BY_TASK, " * weight"
        given |= {"ids": ids, "weights": weights, "zone": zone}
        if (tasks := round(sum(weights))) > len(ids):
            warnings.append(
                "With a tenant or a feature, percentiles and the figures of calls are estimated "
                f"from each row's newest tasks: {len(ids):,} of {tasks:,} in all."
            )
    calls = [f"{name} = :{name}" for name in selection.only if name in CALL_DIMENSIONS]
    wanted = " AND ".join(["true" if of_calls else "false", *calls])
    groups = [PERIODS.get(name, name).format("day") for name in by]
    named = "".join(f"{sql} AS {name}, " for sql, name in zip(groups, by, strict=True))
    keys = ", ".join([*groups, "measure", "bucket"])
    sums = ", ".join(f"sum({name}{weighed})::float AS {name}" for name in ("lines", "ms"))
    for name in _SUMS:
        sums += f", sum({name}{weighed}) FILTER (WHERE measure = 'call')::float AS {name}"
    buckets = database.rows(
        f"""
        SELECT {named} measure, bucket, {sums} FROM {source} source
        WHERE (measure = 'task' OR {wanted}) AND {selection.within(GROUP).condition()}
        GROUP BY {keys} HAVING sum(lines) > 0 ORDER BY {keys}
        """,
        **given,
    )
    return buckets, warnings


def _recent_tasks(database: Queries, selection: Selection) -> list[Row]:
    """The newest finished tasks of each row, so that a small row is not crowded out.

    Each has an `id`, and as its `weight` how many of its row's tasks it stands for.
    The sums say which days and groups have them, and so each look-up is one range of an index.
    """
    group = ", ".join(GROUP)
    row = ", ".join(PERIODS.get(name, name).format("day") for name in selection.by)
    return database.rows(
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


def task_percentiles(buckets: list[Row], by: Sequence[str]) -> dict[tuple[Any, ...], Row]:
    """By group: how long a task took, without its waits."""
    merged = _merge(buckets, by, ["task"])
    return {group: _percentiles("", by_measure["task"]) for group, by_measure in merged.items()}


def call_rows(buckets: list[Row], by: Sequence[str]) -> list[Row]:
    rows = []
    for group, by_measure in _merge(buckets, by, CALL_MEASURES).items():
        calls = round(sum(bucket["lines"] for bucket in by_measure["call"]))
        sums = {name: sum(bucket[name] or 0 for bucket in by_measure["call"]) for name in _SUMS}
        row = dict(zip(by, group, strict=True)) | {"calls": calls}
        for measure in CALL_MEASURES:
            row |= _percentiles("" if measure == "call" else f"{measure}_", by_measure[measure])
        rates = {
            "prefill_tokens_per_s": (sums["prefill_tokens"] * 1000, sums["prefill_ms"]),
            "decode_tokens_per_s": (sums["decode_tokens"] * 1000, sums["decode_ms"]),
            "cache_hit_rate": (sums["cached_input_tokens"], sums["input_tokens"]),
            "mean_bytes_sent": (sums["bytes_sent"], sums["bytes_sent"] and calls),
        }
        rows.append(row | {n: round(a / b, 4) if b else None for n, (a, b) in rates.items()})
    return rows


def _merge(
    buckets: list[Row], by: Sequence[str], measures: Sequence[str]
) -> dict[tuple[Any, ...], dict[str, list[Any]]]:
    """The buckets by group and measure."""
    merged: dict[tuple[Any, ...], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in buckets:
        if row["measure"] in measures:
            merged[tuple(row[name] for name in by)][row["measure"]].append(row)
    return merged


def _percentiles(prefix: str, buckets: list[Any]) -> Row:
    """Each is the mean of the bucket that holds its rank, so within 4% of the value itself."""
    counts: dict[int, float] = defaultdict(float)
    sums_ms: dict[int, float] = defaultdict(float)
    for row in buckets:
        counts[row["bucket"]] += row["lines"]
        sums_ms[row["bucket"]] += row["ms"]

    def at(percent: int) -> float | None:
        rank = sum(counts.values()) * percent / 100
        for bucket in sorted(counts):
            if (rank := rank - counts[bucket]) <= 0:
                return round(sums_ms[bucket] / counts[bucket], 3)
        return None

    return {f"{prefix}p{percent}_ms": at(percent) for percent in PERCENTILES}

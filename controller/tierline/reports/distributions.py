"""Percentiles of tasks' and calls' times, from histograms that are merged by adding counts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tierline.db.queries import Queries, Row
from tierline.reports.recent_tasks import recent_tasks
from tierline.reports.selection import GROUP, PERIODS, Selection

PERCENTILES = (50, 95, 99)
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


@dataclass(frozen=True)
class Histograms:
    buckets: Sequence[Mapping[str, Any]]
    warnings: list[str]


def read_histograms(
    database: Queries, of_tasks: Selection, of_calls: Selection | None = None
) -> Histograms:
    """Those of tasks and, if asked, of their calls. They differ only in CALL_DIMENSIONS."""
    selection = of_calls or of_tasks
    by = tuple(dict.fromkeys((*selection.by, *of_tasks.by)))
    given = selection.parameters
    source, weighed, warnings = "tierline.distribution_sums_now", "", []
    if {"tenant", "feature"} & {*by, *selection.only}:
        recent = recent_tasks(database, of_tasks)
        zone = database.value("SELECT tierline.timezone()")
        source, weighed = _TASK_BY_TASK, " * weight"
        given |= {"ids": recent.ids, "weights": recent.weights, "zone": zone}
        if (tasks := round(sum(recent.weights))) > len(recent.ids):
            warnings.append(
                "With a tenant or a feature, percentiles and the figures of calls are estimated "
                f"from each row's newest tasks: {len(recent.ids):,} of {tasks:,} in all."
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
    return Histograms(buckets, warnings)


def task_percentiles(histograms: Histograms, by: Sequence[str]) -> dict[tuple[Any, ...], Row]:
    """By group: how long a task took, without its waits."""
    merged = _merge(histograms, by, ["task"])
    return {group: _percentiles("", by_measure["task"]) for group, by_measure in merged.items()}


def call_rows(histograms: Histograms, by: Sequence[str]) -> list[Row]:
    rows = []
    for group, by_measure in _merge(histograms, by, CALL_MEASURES).items():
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
    histograms: Histograms, by: Sequence[str], measures: Sequence[str]
) -> dict[tuple[Any, ...], dict[str, list[Any]]]:
    """The buckets by group and measure."""
    merged: dict[tuple[Any, ...], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in histograms.buckets:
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

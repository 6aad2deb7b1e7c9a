"""Where tasks' time went, whether they kept to their budgets, and what would help most."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from tierline.base.errors import InvalidRequest, suggest
from tierline.base.json_output import LATENCY_PARTS
from tierline.db.queries import Queries, Row
from tierline.reports.columns import Column
from tierline.reports.distributions import (
    CALL_DIMENSIONS,
    PERCENTILES,
    call_rows,
    read_histograms,
    task_percentiles,
)
from tierline.reports.figures import duration
from tierline.reports.kinds import MEAN_TIMES
from tierline.reports.selection import GROUP, PERIODS, Selection
from tierline.reports.summary import summarise

PERCENTILE_KEYS = tuple(f"p{n}_ms" for n in PERCENTILES)
FINISHED = Column("finished", "Tasks")
WITHIN_BUDGET = Column("attainment", "Within budget", "percent")
_WITH_BREACHES = replace(MEAN_TIMES, dimensions=(*GROUP, "target", "breaches"))
_OTHER_CURES = {
    "queue": "Add runners or instances",
    "tool": "Speed up the tools",
    "controller": "Look at the workflow's own code and at pauses between retries",
}


def latency_report(database: Queries, selection: Selection) -> Row:
    """`total` and `rows` are about finished tasks; `calls` and `breaches`, about their calls."""
    of_tasks, of_calls = _split(selection)
    report = summarise(database, MEAN_TIMES, of_tasks)
    budgets = summarise(
        database, _WITH_BREACHES, replace(of_tasks, by=(*of_tasks.by, "target", "breaches"))
    )["rows"]
    buckets, warnings = read_histograms(database, of_tasks, of_calls)
    percentiles = task_percentiles(buckets, of_tasks.by) | task_percentiles(buckets, ())
    targets: dict[tuple[Any, ...], set[float]] = defaultdict(set)
    faults: Counter[tuple[Any, ...]] = Counter()
    for row in budgets:
        group = tuple(row[name] for name in of_tasks.by)
        for key in (group, ()) if row["target"] else ():
            targets[key].add(row["target"])
        for breach in row["breaches"] or []:
            fault = (breach[name] for name in ("budget", "part", "step", "tier"))
            faults[*group, *fault] += row["finished"]

    findings = []
    for row in (*report["rows"], report["total"]):
        group = tuple(row[name] for name in of_tasks.by if name in row)
        row |= percentiles.get(group, {}) | _attainment(row, targets[group]) | _diagnosis(row)
        if group and row["dominant_part"]:
            findings.append(f"{' '.join(map(str, group))}: {_advice(row)}")
    columns = (*of_tasks.by, "budget", "part", "step", "tier")
    if report["total"]["network_estimated"]:
        estimate = "Network time is partly an estimate: a server did not say how long it worked."
        warnings.insert(0, estimate)
    return report | {
        "calls": call_rows(buckets, of_calls.by),
        "breaches": [
            dict(zip(columns, fault, strict=True)) | {"tasks": count}
            for fault, count in faults.most_common()
        ],
        "findings": findings,
        "warnings": warnings,
    }


def _split(selection: Selection) -> tuple[Selection, Selection]:
    known = (*PERIODS, *GROUP, *CALL_DIMENSIONS)
    for name in (*selection.by, *selection.only):
        if name not in known:
            raise InvalidRequest(f"the latency report has no '{name}'; {suggest(name, known)}")
    if selection.currency or selection.baseline:
        raise InvalidRequest("the latency report has no money; leave out --currency and --baseline")
    by = tuple(name for name in selection.by if name not in CALL_DIMENSIONS) or ("workflow",)
    names_calls = any(name in CALL_DIMENSIONS for name in selection.by)
    return (
        replace(selection.within(GROUP), by=by),
        selection if names_calls else replace(selection, by=(*by, *CALL_DIMENSIONS)),
    )


def _attainment(row: Row, targets: set[float]) -> Row:
    """Where the target differs between tasks, the highest counts."""
    if not row["budgeted"] or not targets:
        return dict.fromkeys(("attainment", "target", "target_met"))
    attainment = (row["budgeted"] - row["breached"]) / row["budgeted"]
    return {
        "attainment": round(attainment, 12),
        "target": max(targets),
        "target_met": attainment >= max(targets),
    }


def _diagnosis(row: Row) -> Row:
    parts = {part: row[f"{part}_ms"] or 0 for part in LATENCY_PARTS if part != "waiting"}
    largest = max(parts, key=lambda part: parts[part])
    if parts[largest] <= 0:
        return dict.fromkeys(("dominant_part", "dominant_share", "helps_more"))
    cure = "fewer trips" if parts["network"] > parts["inference"] else "a faster model"
    return {
        "dominant_part": largest,
        "dominant_share": round(parts[largest] / sum(parts.values()), 4),
        "helps_more": cure if parts["network"] or parts["inference"] else None,
    }


def _advice(row: Row) -> str:
    part = row["dominant_part"]
    text = f"{part} dominates, with {row['dominant_share']:.0%} of the time."
    if row["helps_more"]:
        text += (
            f" Half as many trips would save {duration(row['network_ms'] / 2)} a task, and a model "
            f"twice as fast {duration(row['inference_ms'] / 2)}: "
            f"{row['helps_more']} would help more."
        )
    if part in _OTHER_CURES:
        text += f" {_OTHER_CURES[part]}{' before either' if row['helps_more'] else ''}."
    return text

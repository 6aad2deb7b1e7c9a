"""Queues now, and where finished tasks' time went."""

from typing import Any

from tierline.auth.rights import Right
from tierline.base.json_output import LATENCY_PARTS
from tierline.dashboard.blocks import Block, Chart, Empty, Notes, Part, Tiles, badge
from tierline.dashboard.page import DAYS, GROUPS, PER, Visit, page
from tierline.reports.columns import Column, Row, Table, header_of
from tierline.reports.kinds import MEAN_TIMES
from tierline.reports.latency import FINISHED, PERCENTILE_KEYS, WITHIN_BUDGET, latency_report
from tierline.reports.queues import MOST_QUEUED, task_queues, tier_queues
from tierline.reports.summary import summarise
from tierline.tasks.leases import count_live_runners

_BUDGETS = {"first_token": "first token", "hop": "one hop", "hops": "number of hops"}
_MOST_FINDINGS = 5


@page("/latency", "Latency", Right.READ_ROUTING, (*DAYS, *GROUPS, PER))
def show(visit: Visit) -> list[Block]:
    """What is queued now, and where the time of finished tasks went."""
    per = visit.chosen(PER)
    with visit.database.snapshot() as database:
        report = latency_report(database, visit.selection("workflow"))
        over_time = summarise(database, MEAN_TIMES, visit.selection(per))["rows"]
        queued = task_queues(database, visit.tenant)
    now = _queues(visit, queued)
    if not report["rows"]:
        return [*now, Empty("No finished task", "Submit one with `tierline submit`.")]
    total = report["total"]
    broke = f"{total['breached']:,} of {total['budgeted']:,} broke theirs"
    parts = [f"{part}_ms" for part in LATENCY_PARTS if part != "waiting"]
    return [
        Tiles(
            total,
            {
                **{Column(key, f"Task time, {header_of(key)}"): "" for key in PERCENTILE_KEYS},
                WITHIN_BUDGET: broke if total["budgeted"] else "No task has a latency budget",
                Column("hops", "Hops a task"): "The mean",
            },
        ),
        Notes(report["warnings"], "warning"),
        *now,
        Chart(
            "time-by-part",
            "Where the mean task's time goes",
            over_time,
            (per, FINISHED, *parts, "waiting_ms", "total_ms"),
            about="Waits for a person, a signal or a timer are left out of the chart.",
            y=[part for part in parts if total[part]] or parts,
            style="stack",
        ),
        Notes(report["findings"][:_MOST_FINDINGS]),
        Table(
            "latency-by-workflow",
            "By workflow",
            report["rows"],
            (
                "workflow",
                FINISHED,
                *PERCENTILE_KEYS,
                "hops",
                WITHIN_BUDGET,
                Column("target", form="percent"),
                Column("target_met", tone=lambda row: "good" if row["target_met"] else "bad"),
            ),
            total=total,
            about="A task's time, without its waits.",
        ),
        Table(
            "calls",
            "Calls and time to first token",
            report["calls"],
            (
                *("workflow", "step", "tier", "hop", "calls"),
                *("p50_ms", "p95_ms", "first_token_p50_ms", "first_token_p95_ms", "hop_p95_ms"),
                *("decode_tokens_per_s", "cache_hit_rate"),
            ),
            when_empty="These tasks called no model and no tool.",
            most_rows=100,
        ),
        _breaches(report),
        Part("engineering/style.html"),
    ]


def _queues(visit: Visit, queued: list[dict[str, Any]]) -> list[Block]:
    about = "Only the tenant filter applies." if not visit.caller.tenant else ""
    if sum(row["queued"] for row in queued) >= MOST_QUEUED:
        about += f" Only the first {MOST_QUEUED:,} of the queue are counted."
    tasks = Table(
        "task-queues",
        "Tasks now",
        queued,
        ("workflow", "queued", "running", "longest_wait_ms"),
        about=about,
        when_empty="No task is queued or running.",
        half=not visit.caller.tenant,
    )
    if visit.caller.tenant:
        return [tasks]
    runners = count_live_runners(visit.database)
    tiers = Table(
        "tier-queues",
        "Tiers now",
        tier_queues(visit.database, visit.broker, visit.project.config),
        (
            "tier",
            badge("state"),
            Column("depth", "Calls"),
            Column("tokens_in_flight", "Tokens"),
            Column("workers", form="count"),
        ),
        about=f"Calls that wait or run, of all tenants. Live runners: {runners}.",
        half=True,
    )
    stalled = ["No runner is alive, so no task will run. Start one with `tierline worker`."]
    return [Notes([] if runners else stalled, "bad"), tasks, tiers]


def _breaches(report: Row) -> Table:
    """A step and tier name a hop, and its calls say between which regions it runs."""
    hops: dict[tuple[Any, ...], list[str]] = {}
    for call in report["calls"]:
        if call["hop"]:
            hops.setdefault((call["workflow"], call["step"], call["tier"]), []).append(call["hop"])
    rows = [
        row
        | {
            "budget": _BUDGETS.get(row["budget"], row["budget"]),
            "hop": ", ".join(hops.get((row["workflow"], row["step"], row["tier"]), [])),
        }
        for row in report["breaches"]
    ]
    return Table(
        "breaches",
        "Breaches by hop",
        rows,
        (
            *("workflow", Column("budget", "Budget broken"), Column("part", "At fault")),
            *("step", "tier", "hop", Column("tasks", bar=True)),
        ),
        about="A task counts once for each budget that it broke.",
        when_empty="No task broke its budget."
        if report["total"]["budgeted"]
        else "Give a workflow a `latency_budget` to see which hop breaks it.",
    )

"""Policy versions compared, the latest canary, and the history of changes."""

from dataclasses import replace
from typing import Any

from tierline.auth.rights import Right
from tierline.canary.canaries import Canary, read_canary
from tierline.canary.text import comparison_table, conclusions
from tierline.dashboard.blocks import TONES, Block, Empty, Notes, Part, badge
from tierline.dashboard.page import DAYS, GROUPS, Action, Page, Visit
from tierline.dashboard.pages.engineering.versions import link_to, roll_back_as_confirmed
from tierline.project.policies import history, undoable_to
from tierline.reports.columns import Column, Row, Table
from tierline.reports.distributions import read_histograms, task_percentiles
from tierline.reports.figures import usd
from tierline.reports.report import unit_costs

_VERSION = Column("version", form="code", link=lambda row: link_to(row["version"]))


def show(visit: Visit) -> list[Block]:
    selection = visit.selection("policy_version")
    changes = history(visit.database)
    if not changes:
        return [Empty("No policy has been in force", "Run `tierline policy apply`.")]
    in_force = next(change for change in changes if change["in_force"])
    canary = read_canary(visit.database)
    running = canary if canary and not canary.ended_at else None
    with visit.database.snapshot() as database:
        costs = {row["policy_version"]: row for row in unit_costs(database, selection)["rows"]}
        buckets, warnings = read_histograms(database, selection)
    times = task_percentiles(buckets, selection.by)
    states = {in_force["version"]: "in force"} | ({running.version: "canary"} if running else {})
    versions = [
        _version(name, states.get(name), costs.get(name, {}), times.get((name,), {}))
        for name in dict.fromkeys(change["version"] for change in changes)
    ]
    context = {
        "in_force": in_force,
        "link": link_to(in_force["version"]),
        "running": running,
        "target": undoable_to(visit.database) if visit.caller.may(Right.CHANGE_POLICIES) else None,
    }
    blocks: list[Block] = [Part("engineering/in_force.html", context)]
    blocks += [_canary(running)] if running else []
    blocks += [_compared(versions), Notes(warnings, "warning")]
    blocks += [_canary(canary)] if canary and not running else []
    return [*blocks, _history(changes)]


def _version(version: str, state: str | None, cost: Row, times: Row) -> dict[str, Any]:
    low, high = (cost.get(f"cost_per_resolved_{end}_usd") for end in ("low", "high"))
    return {
        "version": version,
        "state": state,
        "tasks": cost.get("tasks", 0),
        "resolved": cost.get("resolved", 0),
        "cost_per_resolved_usd": cost.get("cost_per_resolved_usd"),
        "interval": f"{usd(low)} to {usd(high)}" if high else None,
        **{name: cost.get(name) for name in ("rework_rate", "escalation_rate")},
        **{name: times.get(name) for name in ("p50_ms", "p95_ms")},
    }


def _compared(versions: list[dict[str, Any]]) -> Table:
    return Table(
        "versions",
        "Versions compared",
        versions,
        (
            _VERSION,
            badge(Column("state", blank="")),
            *("tasks", "resolved"),
            Column("cost_per_resolved_usd", bar=True),
            Column("interval", "95% interval"),
            *("rework_rate", "escalation_rate", "p50_ms", "p95_ms"),
        ),
        about="The filters apply here alone. Versions that ran at different times met different "
        "tasks, so only a canary compares them fairly.",
    )


def _canary(canary: Canary) -> Part:
    table = comparison_table(canary)
    *figures, verdict = table.columns
    arms = replace(table, columns=[*figures, badge(verdict)])
    tone = TONES.get(canary.comparison.verdict.replace("_", " "), "info")
    context = {
        "canary": canary,
        "arms": arms,
        "link_to": link_to,
        "verdict": Notes(conclusions(canary), tone),
    }
    return Part("engineering/canary.html", context, [arms])


def _history(changes: list[dict[str, Any]]) -> Table:
    columns = ("activated_at", _VERSION, Column("source", "By"), "note")
    return Table("history", "History", changes, columns, most_rows=20)


PAGE = Page(
    "/policies",
    "Policies",
    Right.READ_POLICIES,
    show,
    about="Policies are edited as files, and put into force with `tierline policy apply`.",
    filters=(*DAYS, *GROUPS[:3]),
    actions={"roll_back": Action(Right.CHANGE_POLICIES, roll_back_as_confirmed)},
)

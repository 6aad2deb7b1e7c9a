"""Policy versions compared, the latest canary, each version's text and diff, and rolling back."""

from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from tierline.auth.rights import Right
from tierline.base.errors import ConfigError, InvalidRequest, NotFound
from tierline.canary.canaries import Canary, read_canary
from tierline.canary.text import comparison_table, conclusions
from tierline.dashboard.blocks import TONES, Block, Empty, Notes, Part, badge
from tierline.dashboard.page import DAYS, GROUPS, Visit, page
from tierline.project import policies as stored
from tierline.project.configs import is_deployed
from tierline.project.policy_text import as_yaml, diff_lines
from tierline.project.project import Project
from tierline.reports.columns import Column, Row, Table
from tierline.reports.distributions import read_histograms, task_percentiles
from tierline.reports.figures import usd
from tierline.reports.report import unit_costs
from tierline_policies.routing.policy import Policy

_MOST_REASON_CHARACTERS = 500
_VERSION = Column("version", form="code", link=lambda row: _link_to(row["version"]))


@page("/policies", "Policies", Right.READ_POLICIES, (*DAYS, *GROUPS[:3]))
def show(visit: Visit) -> list[Block]:
    """Policies are edited as files, and put into force with `tierline policy apply`."""
    selection = visit.selection("policy_version")
    history = stored.history(visit.database)
    if not history:
        return [Empty("No policy has been in force", "Run `tierline policy apply`.")]
    in_force = next(change for change in history if change["in_force"])
    canary = read_canary(visit.database)
    running = canary if canary and not canary.ended_at else None
    with visit.database.snapshot() as database:
        costs = {row["policy_version"]: row for row in unit_costs(database, selection)["rows"]}
        buckets, warnings = read_histograms(database, selection)
    times = task_percentiles(buckets, selection.by)
    states = {in_force["version"]: "in force"} | ({running.version: "canary"} if running else {})
    versions = [
        _version(name, states.get(name), costs.get(name, {}), times.get((name,), {}))
        for name in dict.fromkeys(change["version"] for change in history)
    ]
    may_change = visit.caller.may(Right.CHANGE_POLICIES)
    context = {
        "in_force": in_force,
        "link": _link_to(in_force["version"]),
        "running": running,
        "target": stored.undoable_to(visit.database) if may_change else None,
    }
    blocks: list[Block] = [Part("engineering/in_force.html", context)]
    blocks += [_canary(running)] if running else []
    blocks += [_compared(versions), Notes(warnings, "warning")]
    blocks += [_canary(canary)] if canary and not running else []
    columns = ("activated_at", _VERSION, Column("source", "By"), "note")
    return [*blocks, Table("history", "History", history, columns, most_rows=20)]


def _version(version: str, state: str | None, cost: Row, times: Row) -> Row:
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


def _compared(versions: list[Row]) -> Table:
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
        "link_to": _link_to,
        "verdict": Notes(conclusions(canary), tone),
    }
    return Part("engineering/canary.html", context)


def _link_to(version: str) -> str:
    return f"/policies/{quote(version, safe='@')}"


@page("/policies/{version:path}", "Policy version", Right.READ_POLICIES)
def show_version(visit: Visit) -> list[Block]:
    database, version = visit.database, visit.path_params["version"]
    policy, in_force = _load(visit, version), stored.current_version(database)
    trail = [change.version for change in stored.changes(stored.activations(database))]
    usual = in_force if version != in_force else trail[-2] if len(trail) > 1 else None
    other = visit.query.get("against", usual)
    context = {
        "version": version,
        "text": as_yaml(policy),
        "is_in_force": version == in_force,
        "may_roll_back": visit.caller.may(Right.CHANGE_POLICIES) and version in trail,
        "other": other,
        "others": sorted(set(stored.stored_versions(database)) - {version}),
    }
    blocks: list[Block] = [Part("engineering/version.html", context)]
    if other:
        lines = diff_lines(_load(visit, other), policy, other, version)
        diff = {"title": f"What differs from {other}", "about": "", "lines": lines}
        blocks.append(Part("engineering/diff.html", diff))
    return blocks


@page("/policies/roll-back", "Roll back", Right.CHANGE_POLICIES)
def ask_to_confirm(visit: Visit) -> list[Block]:
    database = visit.database
    # Read first, so that a change while this page is being made leaves it stale.
    seen = stored.state_mark(database)
    in_force, canary_id = stored.current_version(database), stored.running_canary(database)
    version = visit.query.get("to") or stored.undoable_to(database)
    if not (version and in_force) or (version == in_force and not canary_id):
        next_step = "Open an earlier version from Policies, and roll back to it there."
        return [Empty("There is nothing to roll back", next_step)]
    policy = _target(visit, version)
    canary = read_canary(database, canary_id) if version == in_force else None
    old = canary.version if canary else in_force
    lines = diff_lines(stored.load_policy(database, old), policy, old, version)
    context = {
        "version": version,
        "in_force": in_force,
        "canary_id": canary_id,
        "seen": seen,
        "most_characters": _MOST_REASON_CHARACTERS,
    }
    return [
        Part("engineering/confirm.html", context),
        Part("engineering/diff.html", {"title": "What will change", "about": "", "lines": lines}),
    ]


@show.action("roll_back", Right.CHANGE_POLICIES)
def _roll_back(visit: Visit) -> str:
    version, seen = visit.form.get("to"), visit.form.get("seen")
    if not (version and seen):
        raise InvalidRequest("a rollback must be confirmed; use the button on this page")
    _target(visit, version)
    note = f"by the key '{visit.caller.name}', in the dashboard"
    if reason := " ".join(visit.form.get("reason", "").split()):
        note += f": {reason[:_MOST_REASON_CHARACTERS]}"
    moved = stored.roll_back(visit.database, version, _configs_policy(visit), note, seen=seen)
    begun = stored.count_begun_on_withdrawn(visit.database)
    return f"Rolled back. New tasks get {version}. {stored.describe_moves(moved, begun)}"


def _load(visit: Visit, version: str) -> Policy:
    if version not in stored.stored_versions(visit.database):
        raise NotFound(f"there is no version '{version}'; choose one from Policies")
    return stored.load_policy(visit.database, version)


def _target(visit: Visit, version: str) -> Policy:
    policy = _load(visit, version)
    if all(entry.version != version for entry in stored.activations(visit.database)):
        raise InvalidRequest(f"{version} was never in force; use `tierline policy apply`")
    try:
        visit.project.require_tiers(policy, version)
    except ConfigError as error:
        raise InvalidRequest(str(error)) from None
    return policy


def _configs_policy(visit: Visit) -> Policy | None:
    """As the file is now, which may not be as this process read it. It may also be broken."""
    with suppress(ConfigError):
        project = Project(visit.project.path)
        return project.policy if is_deployed(visit.database, project) else None
    return None

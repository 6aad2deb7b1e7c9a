"""One version's text and diff, and rolling back to it."""

from contextlib import suppress
from urllib.parse import quote

from tierline.auth.rights import Right
from tierline.base.errors import ConfigError, InvalidRequest, NotFound
from tierline.canary.canaries import read_canary
from tierline.dashboard.blocks import Block, Empty, Part
from tierline.dashboard.page import Page, Visit
from tierline.project import policies as stored
from tierline.project.configs import is_deployed
from tierline.project.policies import changes
from tierline.project.policy_text import as_yaml, diff_lines
from tierline.project.project import Project
from tierline_policies.routing.policy import Policy

_MOST_REASON_CHARACTERS = 500


def link_to(version: str) -> str:
    return f"/policies/{quote(version, safe='@')}"


def show_version(visit: Visit) -> list[Block]:
    database, version = visit.database, visit.path_params["version"]
    policy, in_force = _load(visit, version), stored.current_version(database)
    trail = [change.version for change in changes(stored.activations(database))]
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


def roll_back_as_confirmed(visit: Visit) -> str:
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


CONFIRM = Page(
    "/policies/roll-back", "Roll back", Right.CHANGE_POLICIES, ask_to_confirm, under="/policies"
)
VERSION = Page(
    "/policies/{version:path}",
    "Policy version",
    Right.READ_POLICIES,
    show_version,
    under="/policies",
)

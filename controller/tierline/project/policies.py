"""Policy versions, and which one is in force."""

import logging
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from tierline.base.errors import Conflict, InvalidRequest, NotFound
from tierline.base.text import storable
from tierline.db.database import Database, record
from tierline.db.queries import Queries
from tierline_policies.routing.policy import Policy

log = logging.getLogger(__name__)
Source = Literal["start", "apply", "rollback"]

_CANARIES_AS_CHANGES = """
    SELECT version, 'canary' AS source, started_at AS activated_at, false AS in_force,
           concat_ws(': ', format('Canary %s on %s%% of tasks, %s', id,
               trim_scale(round(share::numeric * 100, 2)), replace(state, '_', ' ')), note)
           || CASE WHEN state = 'stopped' THEN format(' (%s)', ended_because) ELSE '' END AS note
    FROM tierline.canaries
"""
# As a report counts them: without evals and redos.
_TASKS_BY_VERSION = """
    SELECT policy_version AS version, sum(lines - evals)::bigint AS tasks
    FROM tierline.task_sums_now GROUP BY 1
"""
_LAST_CHANGE_IF_ROLLED_BACK = """
    SELECT id FROM (SELECT * FROM tierline.canaries ORDER BY id DESC LIMIT 1) c
    WHERE state = 'rolled_back' AND NOT EXISTS (
        SELECT FROM tierline.policy_activations
        WHERE activated_at > c.started_at AND version <> c.baseline_version)
"""


@dataclass(frozen=True)
class Activation:
    version: str
    source: Source
    """`start` also says that this is what the config's file then held."""
    activated_at: datetime
    note: str | None


def adopt_file(database: Queries, policy: Policy, *, is_shipped: bool = False) -> None:
    """Only a changed file is put into force, so that a restart undoes no apply or rollback."""
    last = file_version(activations(database))
    if policy.version == last:
        return
    is_new_release = is_shipped and last and last.partition("@")[0] == policy.name
    if is_new_release and last != current_version(database):
        # Nobody edited it, so it replaces only its old self.
        return
    if _went_to_a_canary(database, policy):
        log.warning(
            "the config's policy, %s, was given to a canary, so a restart does not put it into "
            "force; to do that, run `tierline policy apply`",
            policy.version,
        )
    else:
        activate_policy(database, policy)


def activate_policy(database: Queries, policy: Policy) -> None:
    """Put a policy into force as though the config's file had changed to it."""
    store_policy(database, policy)
    _record(database, policy.version, "start")


def apply_policy(database: Queries, policy: Policy, file: Policy | None, note: str | None) -> None:
    """`file` is the policy that the deployed config names, if it can be read."""
    canary_id = running_canary(database)
    if file and file_version(activations(database)) is None:
        # Or else the first start would take the file for a change.
        activate_policy(database, file)
    notice_file(database, file)
    if policy.version != current_version(database):
        store_policy(database, policy)
        _record(database, policy.version, "apply", note)
        notice_file(database, file)
    _end_canary(database, canary_id, note or "by `tierline policy apply`")


def roll_back(
    database: Database,
    version: str,
    file: Policy | None,
    note: str | None,
    *,
    seen: str | None = None,
) -> int:
    """Returns how many queued tasks it moved.

    Raises Conflict if `seen` is given and is no longer the `state_mark`.
    """
    with database.transaction() as locked:
        locked.rows("LOCK tierline.policy_activations IN SHARE ROW EXCLUSIVE MODE")
        canary_id = locked.value(
            "SELECT id FROM tierline.canaries WHERE state = 'running' FOR NO KEY UPDATE"
        )
        if seen is not None and seen != state_mark(locked):
            raise Conflict(
                "this request changed nothing, since the policy or its canary had changed "
                f"already; {current_version(locked)} is in force"
            )
        queued = _count_unstarted(locked, version)
        notice_file(locked, file)
        if version != current_version(locked):
            _record(locked, version, "rollback", note)
            notice_file(locked, file)
        _end_canary(locked, canary_id, note or "by `tierline policy rollback`")
        locked.call("move_tasks", begun_too=False)
        return max(queued - _count_unstarted(locked, version), 0)


def _count_unstarted(database: Queries, but_for_version: str) -> int:
    query = """
        SELECT count(*) FROM tierline.tasks
        WHERE state = 'queued' AND NOT is_version_pinned AND policy_version <> :version
    """
    return int(database.value(query, version=but_for_version))


def count_begun_on_withdrawn(database: Queries) -> int:
    """Unfinished tasks that go on under a version that was rolled back."""
    query = """
        SELECT count(*) FROM tierline.tasks
        WHERE (state = 'queued' OR state = 'running' OR state = 'waiting') AND is_version_pinned
          AND purpose = 'serve' AND policy_version IN (SELECT * FROM tierline.withdrawn_versions)
    """
    return int(database.value(query))


def describe_moves(moved_tasks: int, begun_tasks: int) -> str:
    moved = f"Queued tasks moved to it: {moved_tasks:,}."
    if not begun_tasks:
        return moved
    return (
        f"{moved} Tasks that have begun keep their version: {begun_tasks:,}; "
        "`tierline policy move-tasks` moves them too."
    )


def state_mark(database: Queries) -> str:
    """Differs after each change of policy, and whenever a canary starts or ends."""
    canaries = database.value("SELECT count(*) + count(ended_at) FROM tierline.canaries")
    return f"{len(changes(activations(database)))}.{canaries}"


def rollback_target(database: Queries) -> str | None:
    """A running canary is the latest change, and so the one that a rollback undoes.

    Raises Conflict if it has undone itself: whoever answers its alert means to go no further back.
    """
    if canary_id := database.value(_LAST_CHANGE_IF_ROLLED_BACK):
        raise Conflict(
            f"canary {canary_id} has already rolled back by itself, and "
            f"{current_version(database)} is in force; to go further back, name a version from "
            "`tierline policy history`"
        )
    version: str | None = database.value(
        "SELECT baseline_version FROM tierline.canaries WHERE state = 'running'"
    )
    return version or _version_before(activations(database))


def undoable_to(database: Queries) -> str | None:
    """As `rollback_target`, but None where that refuses."""
    return None if database.value(_LAST_CHANGE_IF_ROLLED_BACK) else rollback_target(database)


def history(database: Queries) -> list[dict[str, Any]]:
    """Each change of the policy in force, and each canary, newest first."""
    tasks = {row["version"]: row["tasks"] for row in database.rows(_TASKS_BY_VERSION)}
    rows: list[dict[str, Any]] = [
        asdict(change) | {"in_force": age == 0}
        for age, change in enumerate(reversed(changes(activations(database))))
    ]
    rows += database.rows(_CANARIES_AS_CHANGES)
    rows.sort(key=lambda row: row["activated_at"], reverse=True)
    return [row | {"tasks": tasks.get(row["version"], 0)} for row in rows]


def current_version(database: Queries) -> str | None:
    """The one that new tasks get."""
    version: str | None = database.value(
        "SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1"
    )
    return version


def running_canary(database: Queries) -> int | None:
    canary_id: int | None = database.value(
        "SELECT id FROM tierline.canaries WHERE state = 'running'"
    )
    return canary_id


def activations(database: Queries) -> list[Activation]:
    """Oldest first."""
    rows = database.rows(
        "SELECT version, source, activated_at, note FROM tierline.policy_activations ORDER BY id"
    )
    return [Activation(**row) for row in rows]


def changes(entries: Sequence[Activation]) -> list[Activation]:
    """Without the entries that repeat the version in force."""
    return [next(run) for _, run in groupby(entries, key=lambda entry: entry.version)]


def _version_before(entries: Sequence[Activation]) -> str | None:
    """A rollback forgets the versions that it passes, so the next one goes further back."""
    trail: list[str] = []
    for change in changes(entries):
        if change.source == "rollback" and change.version in trail:
            while trail[-1] != change.version:
                trail.pop()
        else:
            trail.append(change.version)
    return trail[-2] if len(trail) > 1 else None


def stored_versions(database: Queries) -> list[str]:
    rows = database.rows("SELECT version FROM tierline.policies WHERE version <> 'outside'")
    return [row["version"] for row in rows]


def find_version(database: Queries, name: str) -> str:
    """It may be given by its name or its digest alone."""
    matches = sorted(v for v in stored_versions(database) if name in (v, *v.split("@")))
    if not matches:
        raise NotFound(f"there is no version '{name}'; `tierline policy history` lists them")
    if len(matches) > 1:
        raise InvalidRequest(f"'{name}' is ambiguous; use one of: {', '.join(matches)}")
    return matches[0]


def load_policy(database: Queries, version: str) -> Policy:
    body = database.value("SELECT body FROM tierline.policies WHERE version = :v", v=version)
    return Policy.model_validate(body)


def file_version(entries: list[Activation]) -> str | None:
    """What the config's file last was."""
    return next((entry.version for entry in reversed(entries) if entry.source == "start"), None)


def notice_file(database: Queries, file: Policy | None) -> None:
    """A file that has been in force is no longer a change for the next start to act on."""
    if file and file.version == current_version(database):
        adopt_file(database, file)
        parts = record({"policy": file.version})
        database.call("note_applied", host=socket.gethostname(), parts=parts)


def _went_to_a_canary(database: Queries, file: Policy) -> bool:
    """Whether the file, since it last changed, was tried as a canary and is not in force."""
    return file.version != current_version(database) and database.value(
        """
        SELECT EXISTS (
            SELECT FROM tierline.canaries WHERE version = :version
            AND (was_in_file OR state = 'rolled_back') AND started_at > ALL (
                SELECT activated_at FROM tierline.policy_activations WHERE source = 'start'))
        """,
        version=file.version,
    )


def _end_canary(database: Queries, canary_id: int | None, because: str) -> None:
    """For when the version in force stays. A change of it has ended the canary already."""
    if canary_id is not None:
        database.call("end_canary", canary_id=canary_id, state="stopped", because=storable(because))
        log.warning("canary %s has ended; see `tierline policy canary status`", canary_id)


def store_policy(database: Queries, policy: Policy) -> None:
    database.rows(
        "INSERT INTO tierline.policies (version, body) VALUES (:v, :body) ON CONFLICT DO NOTHING",
        v=policy.version,
        body=record(policy.body()),
    )


def _record(database: Queries, version: str, source: Source, note: str | None = None) -> None:
    database.rows(
        "INSERT INTO tierline.policy_activations (version, source, note) "
        "VALUES (:version, :source, :note)",
        version=version,
        source=source,
        note=note and storable(note),
    )

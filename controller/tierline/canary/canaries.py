"""Starts, watches and ends a canary. Tasks are given their side in SQL, as they are submitted."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timedelta

import numpy as np

from tierline.base.errors import Conflict, InvalidRequest, NotFound
from tierline.base.text import storable
from tierline.db.database import Database, record
from tierline.db.queries import Row
from tierline.project.policies import notice_file, running_canary, store_policy
from tierline_policies.canary.evidence import COLUMNS, Evidence
from tierline_policies.canary.verdict import Comparison, Measure, Tolerances, compare
from tierline_policies.routing.policy import Policy

log = logging.getLogger(__name__)

TASKS_PER_LOOK = 2000
_IS_DUE = """
    SELECT (SELECT min(read_at) FROM tierline.canary_tasks WHERE canary_id = c.id) <= now()
    FROM tierline.canaries c WHERE state = 'running'
"""
_TAKE = "SELECT * FROM tierline.canaries WHERE state = 'running' FOR UPDATE SKIP LOCKED"
_READ = "SELECT * FROM tierline.read_canary_tasks(:id, :most)"
_KEEP = "UPDATE tierline.canaries SET evidence = :evidence WHERE id = :id"
_ROLL_BACK = """
    SELECT tierline.raise_quality_alert('canary', :message, :details)
    WHERE tierline.end_canary(:id, 'rolled_back', :because)
"""


@dataclass(frozen=True)
class Canary:
    id: int
    version: str
    baseline_version: str
    share: float
    deadline_s: float
    wait_s: float
    note: str | None
    started_at: datetime
    state: str
    ended_at: datetime | None
    ended_because: str | None
    tasks: dict[str, int]
    """How many each arm was given."""
    comparison: Comparison


def start_canary(
    database: Database,
    policy: Policy,
    share: float,
    *,
    deadline_s: float,
    wait_s: float,
    tolerances: Tolerances,
    file: Policy | None = None,
    note: str | None = None,
) -> None:
    """`file` is the policy that the deployed config names. Raises InvalidRequest or Conflict."""
    if wait_s < deadline_s:
        raise InvalidRequest("the wait is shorter than the deadline; raise --wait")
    if all(tolerance is None for _, tolerance in tolerances):
        raise InvalidRequest("every measure is off, so nothing could be compared; leave one on")
    store_policy(database, policy)
    result = database.call(
        "start_canary",
        version=policy.version,
        share=share,
        deadline=timedelta(seconds=deadline_s),
        wait=timedelta(seconds=wait_s),
        tolerances=record(tolerances.model_dump()),
        was_in_file=file is not None and file.version == policy.version,
        note=note and storable(note),
    )
    if result == "running":
        raise Conflict("a canary is running already; end it with `tierline policy canary stop`")
    if result == "no_policy":
        raise InvalidRequest("no policy is in force to compare with; run `tierline policy apply`")
    if result == "in_force":
        raise InvalidRequest(f"{policy.version} is already in force; name another policy")


def running_id(database: Database) -> int:
    if (canary_id := running_canary(database)) is None:
        raise NotFound("no canary is running; `tierline policy canary status` shows the last one")
    return canary_id


def set_share(database: Database, canary_id: int, share: float) -> None:
    query = "UPDATE tierline.canaries SET share = :share WHERE id = :id AND state = 'running'"
    database.rows(query, id=canary_id, share=share)


def stop_canary(database: Database, canary_id: int, note: str | None) -> None:
    because = storable(note or "by `tierline policy canary stop`")
    if not database.call("end_canary", canary_id=canary_id, state="stopped", because=because):
        raise _has_ended(canary_id)


def promote_canary(
    database: Database, canary_id: int, file: Policy | None, note: str | None
) -> None:
    notice_file(database, file)
    if not database.call("promote_canary", canary_id=canary_id, note=note and storable(note)):
        raise _has_ended(canary_id)
    notice_file(database, file)


def read_canary(database: Database, canary_id: int | None = None) -> Canary | None:
    """The latest, unless one is named. An ended canary's comparison stays as it was then."""
    row = database.row(
        """
        SELECT c.*, given.* FROM (
            SELECT * FROM tierline.canaries WHERE id = coalesce(CAST(:id AS numeric), id)
            ORDER BY id DESC LIMIT 1) c,
        LATERAL (SELECT counted_in_canary + count(*) FILTER (WHERE is_canary) AS in_canary,
                        counted_in_baseline + count(*) FILTER (WHERE NOT is_canary) AS in_baseline
                 FROM tierline.canary_tasks WHERE canary_id = c.id AND NOT is_counted) given
        """,
        id=canary_id,
    )
    if not row:
        return None
    return Canary(
        **{field.name: row[field.name] for field in fields(Canary) if field.name in row},
        deadline_s=row["deadline"].total_seconds(),
        wait_s=row["wait"].total_seconds(),
        tasks={"baseline": row["in_baseline"], "canary": row["in_canary"]},
        comparison=compare(_evidence(row), Tolerances(**row["tolerances"])),
    )


def watch_canary(database: Database, most: int = TASKS_PER_LOOK) -> bool:
    """Read the tasks that have come of age, and roll back if worse. True if more may be due.

    Any number of runners may call it: one does the work, and the others pass.
    """
    if not database.value(_IS_DUE):
        return False
    with database.transaction() as session:
        if not (canary := session.row(_TAKE)):
            return False
        rows = session.rows(_READ, id=canary["id"], most=most)
        evidence = _evidence(canary)
        _add_readings(evidence, rows, canary["deadline"].total_seconds() * 1000)
        session.rows(_KEEP, id=canary["id"], evidence=record(evidence.model_dump()))
        measures = compare(evidence, Tolerances(**canary["tolerances"])).measures
        if not (worse := [measure for measure in measures if measure.verdict == "worse"]):
            return len(rows) == most
        because = ", ".join(dict.fromkeys(map(_harm, worse)))
        message = (
            f"canary {canary['id']}, {canary['version']}, was rolled back: {because}; "
            "see `tierline policy canary status`"
        )
        details = {
            "canary": canary["id"],
            "version": canary["version"],
            "baseline_version": canary["baseline_version"],
            "measures": list(dict.fromkeys(measure.name for measure in worse)),
        }
        session.rows(
            _ROLL_BACK, id=canary["id"], because=because, message=message, details=record(details)
        )
    log.warning("%s", message)
    return False


def _evidence(canary: Row) -> Evidence:
    return Evidence.model_validate(canary["evidence"] or {})


def _add_readings(evidence: Evidence, rows: Sequence[Row], deadline_ms: float) -> None:
    for age in ("deadline", "wait"):
        of_age = [row for row in rows if row["age"] == age]
        readings = {name: np.array([row[name] for row in of_age], float) for name in COLUMNS}
        evidence.add(age, readings, deadline_ms)


def _harm(measure: Measure) -> str:
    way, bound = ("down", measure.high) if measure.name == "resolved" else ("up", measure.low)
    assert bound is not None
    amount = f"{abs(bound) * 100:,.1f}{' points' if measure.unit == 'rate' else '%'}"
    return f"{measure.name} at the {measure.age} is {way} by at least {amount}"


def _has_ended(canary_id: int) -> Conflict:
    return Conflict(f"canary {canary_id} has just ended; see `tierline policy canary status`")

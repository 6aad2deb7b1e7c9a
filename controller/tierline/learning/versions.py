"""Lists a learner's frozen versions, and goes back to one."""

from dataclasses import dataclass
from datetime import datetime

from tierline.base.errors import InvalidRequest, NotFound, suggest
from tierline.db.database import Database
from tierline.learning.examples import newest_id
from tierline.learning.learners import Learner

_MOST_LISTED = 30


@dataclass(frozen=True)
class VersionEntry:
    number: int
    state: str
    trained_at: datetime
    taught_by: dict[str, int]
    size_bytes: int | None
    is_certified: bool
    serves_a_floor: bool


@dataclass(frozen=True)
class LearnerEntry:
    learner: Learner
    is_paused: bool
    problem: str | None
    versions: list[VersionEntry]
    """Newest first. Pruned ones are left out."""


def learners(database: Database, name: str | None, tenant: str | None) -> list[LearnerEntry]:
    """`name` is STEP or WORKFLOW/STEP. Raises NotFound if a filter leaves none."""
    query = "SELECT * FROM tierline.learners WHERE kind <> 'confidence' ORDER BY 2, 3, 4"
    rows = everyone = database.rows(query)
    if name:
        rows = [row for row in rows if name in (row["step"], f"{row['workflow']}/{row['step']}")]
        if not rows:
            known = {f"{row['workflow']}/{row['step']}" for row in everyone}
            fix = suggest(name, known) if known else "route a step to a learned tier first"
            raise NotFound(f"nothing has been learned for step '{name}'; {fix}")
    if tenant and not (rows := [row for row in rows if tenant in (row["tenants"] or [tenant])]):
        raise NotFound(f"nothing has been learned for tenant '{tenant}'; leave out --tenant")
    return [
        LearnerEntry(
            Learner.model_validate(row),
            row["is_paused"],
            row["problem"],
            _versions(database, row["id"]),
        )
        for row in rows
    ]


def one_learner(database: Database, name: str, tenant: str | None) -> LearnerEntry:
    """Of those that differ only in tier or in sharing, the one that had a step last."""
    found = learners(database, name, tenant)
    whose = {(e.learner.workflow, () if tenant else e.learner.tenants) for e in found}
    if len(whose) > 1:
        names = "; ".join(str(entry.learner) for entry in found[:5])
        raise InvalidRequest(f"several match ({names}); give WORKFLOW/STEP and --tenant")
    return max(found, key=lambda entry: newest_id(database, entry.learner.id))


def roll_back(database: Database, entry: LearnerEntry, number: int | None) -> int:
    """Sets later versions aside, and pauses training. By default it goes one version back."""
    kept = [v for v in entry.versions if v.size_bytes is not None]
    if number is None:
        ready = [v for v in kept if v.state == "ready"]
        serving = next((v for v in ready if v.serves_a_floor), ready[0] if ready else None)
        earlier = [v for v in ready if serving and v.number < serving.number]
        if serving and serving.serves_a_floor:
            earlier = [v for v in earlier if v.is_certified] or earlier
        if not earlier:
            raise InvalidRequest(
                f"{entry.learner} has no earlier version; see `tierline learned list`"
            )
        number = earlier[0].number
    elif number not in [v.number for v in kept]:
        numbers = ", ".join(str(v.number) for v in kept) or "none"
        raise NotFound(f"version {number} is not kept; those that are: {numbers}")
    database.call("roll_back_learner", learner_id=entry.learner.id, number=number)
    return number


def resume(database: Database, learner: Learner) -> None:
    database.rows(
        """
        WITH stale AS (UPDATE tierline.setups SET fit_inputs = NULL WHERE learner_id = :id)
        UPDATE tierline.learners SET is_paused = false, seen_change = 0 WHERE id = :id
        """,
        id=learner.id,
    )


def _versions(database: Database, learner_id: str) -> list[VersionEntry]:
    rows = database.rows(
        """
        SELECT v.number, v.state, trained_at, taught_by, octet_length(weights) AS size_bytes,
               count(t.id) > 0 AS is_certified,
               bool_or(t.id = s.certificate_id AND v.state = 'ready') IS TRUE AS serves_a_floor
        FROM tierline.learned_versions v
        LEFT JOIN (tierline.trials t JOIN tierline.setups s ON s.id = setup_id)
            ON s.learner_id = :id AND version_id = v.id AND t.state = 'certified'
        WHERE v.learner_id = :id AND v.state <> 'pruned'
        GROUP BY v.id ORDER BY weights IS NULL, v.number DESC LIMIT :most
        """,
        id=learner_id,
        most=_MOST_LISTED,
    )
    return sorted((VersionEntry(**row) for row in rows), key=lambda entry: -entry.number)

"""Lists a learner's frozen versions, and goes back to one."""

from dataclasses import dataclass

from tierline.base.errors import InvalidRequest, NotFound, suggest
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.learning.examples import newest_id
from tierline.learning.learners import Learner

_MOST_LISTED = 30


@dataclass(frozen=True)
class LearnerEntry:
    learner: Learner
    is_paused: bool
    problem: str | None
    versions: list[Row]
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
        LearnerEntry(Learner(**r), r["is_paused"], r["problem"], _versions(database, r["id"]))
        for r in rows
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
    kept = {v["number"]: v for v in entry.versions if v["size_bytes"] is not None}
    if number is None:
        ready = [n for n in kept if kept[n]["state"] == "ready"]
        under_floor = next((n for n in ready if kept[n]["serves_a_floor"]), None)
        earlier = [n for n in ready if n < (under_floor or ready[0])]
        if under_floor:
            earlier = [n for n in earlier if kept[n]["is_certified"]] or earlier
        if not earlier:
            raise InvalidRequest(
                f"{entry.learner} has no earlier version; see `tierline learned list`"
            )
        number = earlier[0]
    elif number not in kept:
        numbers = ", ".join(map(str, kept)) or "none"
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


def _versions(database: Database, learner_id: str) -> list[Row]:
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
    return sorted(rows, key=lambda row: -row["number"])

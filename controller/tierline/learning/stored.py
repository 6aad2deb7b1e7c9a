"""A runner's side of learning: reads what has been learned now and then, and keeps examples."""

import logging
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from tierline.base.errors import Unavailable
from tierline.db.database import Database, record
from tierline.learning.learners import Certificate, Example, Learner, Setup, Standing, Version

log = logging.getLogger(__name__)

_MOST_BYTES_IN_MEMORY = 2**30
_MOST_STANDINGS = 4096
_STANDING = """
    SELECT s.id IS NOT NULL AS is_known, t.id, t.threshold, t.cheap_fingerprint,
           s.audits * (s.audit_day = tierline.today())::integer AS audits_today,
           coalesce(t.version_id, (
               SELECT id FROM tierline.learned_versions
               WHERE learner_id = :learner AND prompt_fingerprint = :prompt AND state = 'ready'
                 AND weights IS NOT NULL ORDER BY number DESC LIMIT 1)) AS version_id
    FROM (SELECT) one LEFT JOIN tierline.setups s ON s.id = :setup
    LEFT JOIN tierline.trials t ON t.id = s.certificate_id AND (t.version_id IS NULL OR EXISTS (
        SELECT FROM tierline.learned_versions WHERE id = t.version_id AND state = 'ready'))
"""
_COUNT_AUDIT = """
    UPDATE tierline.setups SET audit_day = tierline.today(),
        audits = CASE WHEN audit_day = tierline.today() THEN audits + 1 ELSE 1 END
    WHERE id = :id AND (audit_day IS DISTINCT FROM tierline.today() OR audits < :most)
    RETURNING true
"""


def load_version(database: Database, version_id: int) -> Version | None:
    """None for one that has been withdrawn or pruned."""
    from tierline_policies.learned.gate import GateModel
    from tierline_policies.learned.head import Head

    for row in database.rows(
        "SELECT kind, embedder, weights FROM tierline.learned_versions v "
        "JOIN tierline.learners l ON l.id = learner_id WHERE v.id = :id AND weights IS NOT NULL",
        id=version_id,
    ):
        model = Head if row["kind"] == "head" else GateModel
        try:
            return Version(row["embedder"], model.from_bytes(row["weights"]), len(row["weights"]))
        except ValueError as error:
            log.error("a learned version is withdrawn: %s", error)
            database.call("withdraw_version", version_id=version_id)
    return None


def learner_record(learner: Learner) -> Any:
    return record(learner.model_dump() | {"id": learner.id})


class LearnerStore:
    def __init__(self, database: Database, fresh_for_s: float = 1) -> None:
        self._database = database
        self._fresh_for_s = fresh_for_s
        self._standings: dict[str, tuple[float, Any]] = {}
        self._versions: dict[int, Version] = {}
        self._loading = threading.Lock()

    def standing(self, learner: Learner, setup: Setup) -> Standing:
        """Recent, and quick. Never raises."""
        with _unless_away():
            stale_at_s, row = self._standings.get(setup.id, (0, None))
            if time.monotonic() >= stale_at_s:
                [row] = self._database.rows(
                    _STANDING, learner=learner.id, setup=setup.id, prompt=setup.prompt_fingerprint
                )
                if len(self._standings) >= _MOST_STANDINGS:
                    self._standings.clear()
                self._standings[setup.id] = time.monotonic() + self._fresh_for_s, row
            version = row["version_id"] and self._version(row["version_id"])
            if row["id"] is None or (row["version_id"] and not version):
                return Standing(version)
            certificate = Certificate(row["id"], row["threshold"], row["cheap_fingerprint"])
            return Standing(version, certificate, row["audits_today"] or 0)
        return Standing()

    def count_audit(self, setup: Setup, most_per_day: int) -> bool:
        """False if today's are used up."""
        with _unless_away():
            return bool(self._database.value(_COUNT_AUDIT, id=setup.id, most=most_per_day))
        return False

    def keep(self, learner: Learner, setup: Setup, example: Example) -> None:
        """Keeps the first that it is given for a step."""
        columns = vars(example) | {
            "embedding": None,
            "setup_id": setup.id,
            "population": setup.population,
            "prompt_fingerprint": setup.prompt_fingerprint,
        }
        _, row = self._standings.get(setup.id, (0, None))
        is_known = row and row["is_known"]
        with _unless_away():
            self._database.call(
                "add_example",
                learner=learner_record(learner),
                setup=None if is_known else record(setup.model_dump(mode="json")),
                example=record(columns),
                embedding=example.embedding,
            )

    def keep_strong_answer(self, step_id: UUID, text: str, tier_fingerprint: str) -> None:
        with _unless_away():
            self._database.rows(
                "UPDATE tierline.examples SET strong_answer = :text, strong_fingerprint = :tier, "
                "change = nextval('tierline.example_changes') WHERE source_id = :step_id",
                step_id=step_id,
                text=text,
                tier=tier_fingerprint,
            )

    def forget_withdrawn_versions(self) -> None:
        """A version holds its examples' embeddings, and is withdrawn when one of them is erased."""
        if self._versions:
            with self._loading:
                kept = self._database.rows(
                    "SELECT id FROM tierline.learned_versions "
                    "WHERE id = ANY (:ids) AND weights IS NOT NULL",
                    ids=list(self._versions),
                )
                self._versions = {row["id"]: self._versions[row["id"]] for row in kept}

    def _version(self, version_id: int) -> Version | None:
        if version := self._versions.get(version_id):
            return version
        with self._loading:
            version = self._versions.get(version_id) or load_version(self._database, version_id)
            if version is None:
                return None
            in_use = {row["version_id"] for _, row in list(self._standings.values())}
            kept = {key: other for key, other in self._versions.items() if key in in_use}
            while kept and sum(v.size_bytes for v in kept.values()) > _MOST_BYTES_IN_MEMORY:
                # Not the oldest: with tenants taking turns, that is always the next one needed.
                del kept[random.choice(list(kept))]
            self._versions = kept | {version_id: version}
            return version


@contextmanager
def _unless_away() -> Iterator[None]:
    """A task never fails for the sake of learning, and what is unknown certifies nothing."""
    try:
        yield
    except Unavailable as error:
        log.warning("%s", error)

"""Reads a learner's examples, and says what each one shows."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.learning.learners import Learner, Setup
from tierline_policies.floors.evidence import Evidence, Floats
from tierline_policies.routing.answers import comparable

Scored = tuple[str | None, float]
"""A comparable answer, None if it is unknown, and its score."""

# Two longer texts are hardly ever equal, however well they agree.
LONGEST_TO_COMPARE = 80
_COLUMNS = """
    id, change, setup_id, certificate_id, embedder, cheap_answer, cheap_confidence,
    cheap_fingerprint, is_cut_off, cheap_passed, is_served, is_sampled, strong_answer,
    strong_fingerprint, label, label_source
"""
_TRIALS = """
    SELECT t.*, v.number AS version, v.state AS version_state,
           opened_at < now() - (SELECT keep_content FROM tierline.settings) AS is_expiring
    FROM tierline.trials t LEFT JOIN tierline.learned_versions v ON v.id = version_id
    WHERE setup_id = :setup ORDER BY t.id
"""
# A trial reads the same few short answers again at each look.
_comparable = lru_cache(maxsize=4096)(comparable)
IS_LABELLED = "label IS NOT NULL AND label_source <> 'complaint'"


def examples_of(learner_id: str, where: str = "true", *, oldest: bool = False) -> str:
    """SQL for a learner's newest `:most` examples, or its oldest. Both arguments are SQL.

    Put so that only the learner's own indexes have the order. Postgres would otherwise walk
    through the primary key, past the examples of every other learner.
    """
    way = "" if oldest else "DESC"
    return f"""(
        SELECT * FROM tierline.examples e
        WHERE learner_id = ANY (ARRAY[CAST({learner_id} AS text)]) AND {where}
        ORDER BY learner_id {way}, id {way} LIMIT :most)"""


def newest_id(database: Database, learner_id: str) -> int:
    """Zero for a learner with no example."""
    return database.value(f"SELECT id FROM {examples_of(':id')} e", id=learner_id, most=1) or 0


class StoredSetup:
    """A setup, with its learner and its row of `tierline.setups`."""

    def __init__(self, database: Database, learner: Learner, state: Row) -> None:
        self.database, self.learner, self.state = database, learner, state
        self.setup = setup = Setup.model_validate(state["definition"])
        self._keys = {
            "learner": learner.id,
            "setup": setup.id,
            "population": setup.population,
            "prompt": setup.prompt_fingerprint,
            "drifted_after": state["drifted_after"],
        }

    def rows(self, query: str, **values: Any) -> list[Row]:
        return self.database.rows(query, **self._keys, **values)

    def value(self, query: str, **values: Any) -> Any:
        return self.database.value(query, **self._keys, **values)

    def examples(
        self, where: str, *, most: int, oldest: bool = False, more: str = "", **values: Any
    ) -> list[Row]:
        """The newest that match, or the oldest. They come oldest first."""
        chosen = examples_of(":learner", where, oldest=oldest)
        rows = self.rows(f"SELECT {_COLUMNS} {more} FROM {chosen} e", most=most, **values)
        return sorted(rows, key=lambda row: row["id"])

    def trials(self) -> list[Row]:
        return self.rows(_TRIALS)

    @property
    def speaks_to_floor(self) -> str:
        """A condition on examples."""
        floor = self.setup.floor
        if floor and floor.min_agreement:
            return "population = :population AND is_sampled"
        sampled = " AND is_sampled" if floor and floor.max_loss else ""
        return f"population = :population AND {IS_LABELLED}{sampled}"


def vectors_of(rows: Sequence[Row]) -> Floats:
    packed = np.frombuffer(b"".join(row["embedding"] for row in rows), "<f2")
    return packed.astype(np.float32).reshape(len(rows), -1)


def said(setup: Setup, text: str | None) -> str | None:
    if not text:
        return None
    return (_comparable if len(text) < 200 else comparable)(text, setup.compare)


def right_answer(setup: Setup, row: Row) -> str | None:
    label = row["label"]
    if isinstance(label, bool) and setup.is_free_text:
        # A verdict on the answer that was given.
        return _given(setup, row) if label else "\0"
    if isinstance(label, str) and label:
        return said(setup, label)
    return None if label is None else comparable(label, setup.compare)


def would_do(setup: Setup, row: Row) -> bool | None:
    """Whether the cheap answer was good enough, by the best that is known; None if nothing is."""
    if row["cheap_passed"] is False:
        return False
    answer = said(setup, row["cheap_answer"])
    if isinstance(row["label"], bool) and setup.is_free_text and row["is_served"]:
        return bool(row["label"])
    if _can_be_compared(setup, label := right_answer(setup, row)) and label != "\0":
        return answer == label
    if row["is_served"] and row["has_helped"] is not None:
        return bool(row["has_helped"])
    if _can_be_compared(setup, strong := said(setup, row["strong_answer"])):
        return answer == strong
    return True if row["cheap_passed"] else None


def evidence_from(
    setup: Setup, rows: Sequence[Row], scored: Iterable[Scored], strong_fingerprint: str | None
) -> Evidence:
    """`scored` is what one version says of these rows."""
    columns = []
    for row, (answer, score) in zip(rows, scored, strict=True):
        is_current = row["strong_fingerprint"] in (None, strong_fingerprint)
        strong = said(setup, row["strong_answer"]) if is_current else None
        is_labelled = row["label_source"] in ("census", "sample")
        label = right_answer(setup, row) if is_labelled else None
        is_verdict = setup.is_free_text and isinstance(row["label"], bool)
        # Another answer's check is unknown. Taken as passed, a wrong answer counts as wrong.
        was_refused = row["cheap_passed"] is False and answer == said(setup, row["cheap_answer"])
        columns.append(
            (
                0 if was_refused else score,
                label is not None and answer == label,
                label is not None and strong == label,
                strong is None or strong == label or (is_verdict and strong != _given(setup, row)),
                strong is not None and answer == strong,
                strong is not None,
                row["is_sampled"],
                is_labelled,
                row["label_source"] == "census",
                row["change"],
            )
        )
    table = np.array(columns, dtype=float).reshape(len(rows), 10).T
    flags: Any = table[1:9].astype(bool)
    return Evidence(table[0], *flags, table[9].astype(int))  # type: ignore[call-arg]


def _given(setup: Setup, row: Row) -> str | None:
    return said(setup, row["cheap_answer"] if row["is_served"] else row["strong_answer"])


def _can_be_compared(setup: Setup, reference: str | None) -> bool:
    is_long = len(reference or "") > LONGEST_TO_COMPARE
    return reference is not None and not (is_long and setup.is_free_text)

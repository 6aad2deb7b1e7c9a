"""What one frozen version says of stored examples. No model is called."""

from collections.abc import Sequence

import numpy as np

from tierline.db.queries import Row
from tierline.learning.examples import Scored, StoredSetup, said, vectors_of
from tierline.learning.learners import Setup, Version
from tierline_policies.floors.evidence import Floats
from tierline_policies.learned.gate_features import CheapAnswer
from tierline_policies.learned.head import Head

UNKNOWN: Scored = (None, 1)
"""Served, and wrong."""
_ROWS_AT_ONCE = 1000


def score(stored: StoredSetup, version: Version | None, rows: Sequence[Row]) -> dict[int, Scored]:
    """By example id. One that the version cannot read is left out."""
    setup = stored.setup
    if version is None:
        return {r["id"]: (said(setup, r["cheap_answer"]), r["cheap_confidence"] or 0) for r in rows}
    scored: dict[int, Scored] = {}
    ids = [row["id"] for row in rows if row["embedder"] == version.embedder]
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        few = ids[start : start + _ROWS_AT_ONCE]
        batch = stored.examples("id = ANY (:ids)", most=len(few), more=", embedding, text", ids=few)
        if not batch:
            continue
        model, vectors = version.model, vectors_of(batch)
        if isinstance(model, Head):
            guesses = model.guess(vectors, setup.choices)
            for row, answer, number in zip(batch, guesses.answers, guesses.scores, strict=True):
                scored[row["id"]] = answer, float(number) * bool(row["text"].strip())
        else:
            prompts = [row["text"] for row in batch]
            after = model.after(vectors, prompts, cheap_answers(batch))
            scored |= gated(setup, batch, model.before(vectors, prompts), after)
    return scored


def cheap_answers(rows: Sequence[Row]) -> list[CheapAnswer]:
    return [
        CheapAnswer(r["cheap_answer"] or "", r["cheap_confidence"], r["is_cut_off"]) for r in rows
    ]


def gated(setup: Setup, rows: Sequence[Row], before: Floats, after: Floats) -> dict[int, Scored]:
    was_asked = np.array([row["cheap_answer"] is not None for row in rows])
    scores = np.where(before < setup.skip_below, 0, np.where(was_asked, after, UNKNOWN[1]))
    return {
        row["id"]: (said(setup, row["cheap_answer"]), float(chance))
        for row, chance in zip(rows, scores, strict=True)
    }

"""Looks for drift in what a floor's certificates have served."""

import numpy as np

from tierline.db.database import record
from tierline.db.queries import Row
from tierline.learning.examples import IS_LABELLED, said
from tierline.learning.floor_records import FloorRecords
from tierline_policies.floors import drift


def watch(records: FloorRecords) -> bool:
    """True if it found drift."""
    stored, known = records.stored, records.trials()
    trial = next((t for t in known if t["id"] == stored.state["certificate_id"]), None)
    if trial is None:
        return False
    first = min((t["starts_after"] for t in known if t["state"] == "certified"), default=0)
    served: dict[int, Row] = {}
    for condition in ("is_sampled", IS_LABELLED):
        rows = stored.examples(
            f"{condition} AND id > :after AND setup_id = :setup AND certificate_id IS NOT NULL",
            most=drift.WINDOW,
            after=max(stored.state["drifted_after"], first),
        )
        served |= {row["id"]: row for row in rows}
    rows = [served[key] for key in sorted(served)]
    given = {r["id"]: (said(stored.setup, r["cheap_answer"]), r["is_served"]) for r in rows}
    evidence = records.evidence(rows, given)
    # A certificate's baselines say nothing of what an earlier one served.
    own = evidence[np.array([row["certificate_id"] == trial["id"] for row in rows], dtype=bool)]
    levels = drift.baselines(records.floor, own, 1) | trial["baselines"]
    if levels != trial["baselines"]:
        records.update(trial, baselines=record(levels))
    what = drift.find_drift(records.floor, evidence, 1, {})
    if not (what := what or drift.find_drift(records.floor, own, 1, levels)):
        return False
    until = f"{stored.setup.strong_tier} answers until the floor is certified again"
    message = f"{stored.learner}: {what}; {until}"
    details = stored.learner.model_dump(include={"workflow", "step", "tenants"})
    stored.database.call(
        "note_drift",
        setup_id=stored.setup.id,
        why=what,
        message=message,
        details=record(details),
    )
    return True

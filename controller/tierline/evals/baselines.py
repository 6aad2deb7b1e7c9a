"""The run that a new one is compared with: from the database, or from a saved report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tierline.base.errors import InvalidRequest
from tierline.base.validation import describe
from tierline.db.database import Database
from tierline.evals.scores import Result
from tierline.evals.sets import FrozenSet
from tierline.evals.targets import IN_FORCE, Target


class SavedRun(BaseModel):
    run: int
    set: str
    digest: str
    target: str
    policy_version: str
    started_at: datetime
    state: str
    accepted: bool = False
    results: list[Result]


class _SavedReport(BaseModel):
    runs: list[SavedRun]


@dataclass(frozen=True)
class Baseline:
    run_id: int | None = None
    saved: SavedRun | None = None
    note: str | None = None


def read_saved(path: Path) -> list[SavedRun]:
    fix = "write it with `tierline eval --save`"
    try:
        return _SavedReport.model_validate(json.loads(path.read_bytes())).runs
    except OSError as error:
        raise InvalidRequest(f"cannot read {path} ({error.strerror}); {fix}") from None
    except ValidationError as error:
        raise InvalidRequest(f"{path} is no eval's report ({describe(error)}); {fix}") from None
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{path} is not JSON; {fix}") from None


def save(path: Path, reports: Sequence[dict[str, Any]]) -> None:
    """Only what a comparison needs, so the file holds no text of any case but its id."""
    saved = _SavedReport.model_validate({"runs": reports})
    try:
        path.write_text(saved.model_dump_json(indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise InvalidRequest(f"cannot write {path} ({error.strerror}); name another") from None


def stored_baseline(database: Database, frozen: FrozenSet, target: Target) -> Baseline:
    """Of a named policy, the same version's run comes before a later one of another."""
    rows = database.rows(
        """
        SELECT id, digest FROM tierline.eval_runs
        WHERE set_name = :name AND target = :target AND is_baseline
        ORDER BY digest = :digest DESC, policy_version = :version DESC, id DESC LIMIT 1
        """,
        name=frozen.name,
        target=target.name,
        digest=frozen.digest,
        version="" if target.name == IN_FORCE else target.policy_version,
    )
    if not rows:
        return Baseline(note="There is no earlier run to compare with.")
    if rows[0]["digest"] != frozen.digest:
        changed = f"The set has changed since run {rows[0]['id']}, when it was {rows[0]['digest']}"
        return Baseline(note=f"{changed}, so the two are not compared.")
    return Baseline(run_id=rows[0]["id"])


def saved_baseline(runs: Sequence[SavedRun], frozen: FrozenSet, target: Target) -> Baseline:
    """A file that does not fit is refused, or else a gate would pass by checking nothing."""
    fix = "run without --baseline, and with --save to write it anew"
    own = [run for run in runs if (run.set, run.target) == (frozen.name, target.name)]
    own = [run for run in own if run.state == "passed" or (run.state == "failed" and run.accepted)]
    if not own:
        raise InvalidRequest(
            f"the baseline has no passed run of {frozen.name} on {target.name}; {fix}"
        )
    run = max(own, key=lambda run: run.policy_version == target.policy_version)
    keys = {result.key for result in run.results}
    if run.digest != frozen.digest or keys != {case.key for case in frozen.cases}:
        raise InvalidRequest(
            f"set {frozen.name} has changed since the baseline, from {run.digest} "
            f"to {frozen.digest}; {fix}"
        )
    return Baseline(saved=run)

"""What is known of a run, as `tierline eval --json` prints it."""

from typing import Any

from tierline.base.errors import NotFound
from tierline.config.evals import EvalGate
from tierline.db.database import Database
from tierline.evals.baselines import SavedRun
from tierline.evals.scores import Result, change_of, figures_of, gate_failures

Report = dict[str, Any]

_RUN = """
    id AS run, set_name AS set, digest, target, policy_version, state, problem,
    is_scheduled AS scheduled, is_accepted AS accepted, is_baseline AS baseline,
    to_json(started_at) AS started_at,
    (SELECT count(*) FROM tierline.eval_cases c JOIN tierline.charges USING (task_id)
     WHERE c.run_id = r.id AND basis IN ('estimated', 'unpriced')) AS inexact_charges
"""
# Why a case was wrong is content, so it is read from its task for as long as that keeps it.
_RESULTS = """
    SELECT c.key, c.name, c.is_right AS right, c.cost_usd::text, task_id::text, error_type,
           CAST(round(CAST(latency_ms AS numeric), 3) AS float) AS latency_ms, t.error,
           (SELECT result FROM tierline.steps
            WHERE task_id = t.id AND kind = 'value' AND path = 'verdict' AND NOT superseded
            ORDER BY position DESC LIMIT 1) AS verdict
    FROM tierline.eval_cases c JOIN tierline.tasks t ON t.id = c.task_id
    WHERE run_id = :id AND c.state = 'ended' ORDER BY c.position
"""


def report_of(database: Database, run_id: int) -> Report:
    rows = database.rows(
        f"""
        SELECT {_RUN}, gate, notes, baseline_id, given_baseline,
               (SELECT count(*) FROM tierline.eval_cases WHERE run_id = r.id) AS cases
        FROM tierline.eval_runs r WHERE id = :id
        """,
        id=run_id,
    )
    if not rows:
        raise NotFound(f"there is no run {run_id}; `tierline eval --history` lists them")
    [report] = rows
    baseline = _baseline(database, report.pop("baseline_id"), report.pop("given_baseline"))
    listed = _results(database, run_id)
    report |= {"figures": None, "change": None, "failures": [], "results": listed}
    if report["problem"] or len(listed) < report["cases"]:
        return report
    results = [Result.model_validate(result) for result in listed]
    figures, change = figures_of(results), None
    if count := report["inexact_charges"]:
        report["notes"].append(
            f"Its cost is not exact: {count:,} of its charges are estimated or unpriced."
        )
    if baseline:
        since = baseline.model_dump(mode="json", include={"run", "policy_version", "started_at"})
        change = {"since": since} | change_of(baseline.results, results)
    elif unchecked := [name for name in report["gate"] if name != "min_accuracy"]:
        report["notes"].append(f"Not checked, for want of a baseline: {', '.join(unchecked)}.")
    failures = gate_failures(EvalGate(**report["gate"]), figures, change)
    return report | {"figures": figures, "change": change, "failures": failures}


def history(database: Database, set_names: list[str], limit: int) -> list[Report]:
    """Newest first. With no names, of every set."""
    return database.rows(
        f"""
        SELECT * FROM (
            SELECT {_RUN} FROM tierline.eval_runs r
            WHERE cardinality(CAST(:names AS text[])) = 0 OR set_name = ANY (:names)
            ORDER BY id DESC LIMIT :limit) r,
        LATERAL (
            SELECT count(*) AS cases, count(*) FILTER (WHERE is_right) AS right,
                   trim_scale(coalesce(sum(cost_usd), 0))::text AS cost_usd
            FROM tierline.eval_cases WHERE run_id = r.run) c
        ORDER BY run DESC
        """,
        names=set_names,
        limit=limit,
    )


def _baseline(database: Database, run_id: int | None, given: Report | None) -> SavedRun | None:
    if run_id is None:
        return SavedRun.model_validate(given) if given else None
    [run] = database.rows(f"SELECT {_RUN} FROM tierline.eval_runs r WHERE id = :id", id=run_id)
    return SavedRun.model_validate({**run, "results": _results(database, run_id)})


def _results(database: Database, run_id: int) -> list[Report]:
    results = database.rows(_RESULTS, id=run_id)
    for result in results:
        error_type, error, verdict = map(result.pop, ("error_type", "error", "verdict"))
        why = (error or error_type) if error_type else verdict
        result["why"] = None if result["right"] else why or "(its content is gone)"
    return results

"""Starts runs, and brings them to their end. Any process may do either, at any time."""

from datetime import timedelta
from typing import Any

from tierline.db.broker import Broker
from tierline.db.database import Database, payload, record
from tierline.evals.baselines import Baseline
from tierline.evals.report import report_of
from tierline.evals.sets import FrozenSet
from tierline.evals.targets import Target
from tierline.project.project import Project
from tierline.tasks.submissions import Submission, prepare

_LOWEST_PRIORITY = -100
# Long enough for a deploy to replace every runner.
_RUNNER_PATIENCE_S = 60

_PROGRESS = """
    SELECT r.state, r.problem, r.deadline_at < now() AS is_late,
           (SELECT count(*) FROM tierline.eval_cases WHERE run_id = r.id AND state <> 'ended')
               AS cases_left,
           -- A wait for an overflow cap is over in seconds.
           bool_or(t.state = 'waiting' AND t.due_at > now() + interval '10 s') AS awaits_money,
           bool_or(t.state = 'queued' AND t.due_at < now() - :patience AND NOT EXISTS (
               SELECT FROM tierline.runners WHERE expires_at > now()
                 AND purpose IS DISTINCT FROM 'serve'
                 AND tierline.runnable_version(t, workflow_versions) IS NOT NULL)
               OR t.state = 'running' AND t.lease_expires_at < now() - :patience) AS is_stranded
    FROM tierline.eval_runs r
    LEFT JOIN tierline.eval_cases c ON c.run_id = r.id AND c.state = 'begun'
    LEFT JOIN tierline.tasks t ON t.id = c.task_id
    WHERE r.id = :id GROUP BY r.id
"""
_PROBLEMS = {
    "awaits_money": "a case waits for room under a cap; see `tierline budget list`",
    "is_stranded": "no runner is left for its cases; start one or see its log, and try again",
    "is_late": "it did not end in time; raise `timeout` or `concurrency`",
}


def start_run(
    database: Database,
    broker: Broker,
    project: Project,
    frozen: FrozenSet,
    target: Target,
    baseline: Baseline,
    *,
    is_scheduled: bool = False,
    is_accepted: bool = False,
) -> int:
    settings = frozen.settings
    shared: dict[str, Any] = settings.model_dump(
        include={"workflow", "tenant", "feature", "data_class"}
    )
    tasks, inputs = [], []
    for case in frozen.cases:
        submission = Submission(input=case.input, priority=_LOWEST_PRIORITY, **shared)
        task, stored_input = prepare(database, project, submission)
        tasks.append(task | {"case_key": case.key, "case_name": case.name})
        inputs.append(stored_input)
    run = {
        "set_name": frozen.name,
        "digest": frozen.digest,
        "target": target.name,
        "policy_version": target.policy_version,
        "gate": settings.gate.model_dump(exclude_none=True),
        "budget_usd": settings.budget_usd,
        "concurrency": settings.concurrency,
        "is_scheduled": is_scheduled,
        "is_accepted": is_accepted,
        "baseline_id": baseline.run_id,
        "given_baseline": baseline.saved and baseline.saved.model_dump(mode="json"),
        "notes": [baseline.note] if baseline.note else [],
    }
    run_id: int = database.call(
        "start_eval",
        run=record(run),
        timeout=timedelta(seconds=settings.timeout),
        tasks=record(tasks),
        inputs=payload(inputs),
        cases=payload([case.case for case in frozen.cases]),
    )
    broker.wake_runners(min(settings.concurrency, len(tasks)))
    return run_id


def tend_run(database: Database, run_id: int) -> int:
    """Concludes it if it is over, or cannot go on. Returns how many cases are left."""
    [run] = database.rows(_PROGRESS, id=run_id, patience=timedelta(seconds=_RUNNER_PATIENCE_S))
    if run["state"] != "running":
        return 0
    stuck = (text for name, text in _PROBLEMS.items() if run[name] and run["cases_left"])
    if problem := run["problem"] or next(stuck, None):
        abort_run(database, run_id, problem)
        return 0
    if not run["cases_left"]:
        _conclude(database, run_id)
    return int(run["cases_left"])


def abort_run(database: Database, run_id: int, problem: str) -> None:
    """The problem is set first, so that no case's end lets another begin."""
    rows = database.rows(
        """
        WITH run AS (
            UPDATE tierline.eval_runs SET problem = coalesce(problem, :problem)
            WHERE id = :id AND state = 'running' RETURNING id)
        SELECT task_id FROM tierline.eval_cases JOIN run ON id = run_id WHERE state <> 'ended'
        ORDER BY position
        """,
        id=run_id,
        problem=problem,
    )
    for row in rows:
        # A transaction each, since a task is locked before its run.
        database.call("cancel_task", task_id=row["task_id"])
    _conclude(database, run_id)


def _conclude(database: Database, run_id: int) -> None:
    # Where no case got as far as an answer, the setup is at fault, and 0% would be no baseline.
    database.rows(
        """
        UPDATE tierline.eval_runs r SET problem = (
            SELECT format('no case completed (%s); see `tierline show %s`', error_type, task_id)
            FROM tierline.eval_cases WHERE run_id = r.id ORDER BY position LIMIT 1)
        WHERE id = :id AND state = 'running' AND problem IS NULL AND NOT EXISTS (
            SELECT FROM tierline.eval_cases
            WHERE run_id = r.id
              AND (error_type IS NULL OR error_type IN ('AnswerRejected', 'AgentStopped')))
        """,
        id=run_id,
    )
    report = report_of(database, run_id)
    what = f"Eval {report['set']} on {report['target']}"
    if report["problem"]:
        state, alert = "aborted", f"{what} could not run: {report['problem']}"
    else:
        state = "failed" if report["failures"] else "passed"
        alert = f"{what} failed: {'; '.join(report['failures'])}"
    alert += f". See `tierline eval --show {run_id}`"
    database.call("conclude_eval", run_id=run_id, state=state, alert=alert)

"""A runner's share of the evals. Every runner does it, and none depends on another."""

import logging
from datetime import timedelta

from tierline.base.errors import TierlineError, Unavailable
from tierline.db.broker import Broker
from tierline.db.database import Database, record
from tierline.project.project import Project

log = logging.getLogger(__name__)

_NEWS = """
    SELECT ARRAY(SELECT id FROM tierline.eval_runs WHERE state = 'running') AS running,
           ARRAY(SELECT key FROM jsonb_each_text(:periods) WHERE NOT EXISTS (
               SELECT FROM tierline.eval_schedules WHERE set_name = key
                 AND last_at + CAST(value AS float) * interval '1 s' > now())) AS due
"""
# The first period starts when a set is first seen, so that a fresh database, as in CI, runs none.
_CLAIM = """
    WITH first AS (
        INSERT INTO tierline.eval_schedules VALUES (:name, now()) ON CONFLICT DO NOTHING)
    UPDATE tierline.eval_schedules SET last_at = now()
    WHERE set_name = :name AND last_at + :every <= now() AND NOT EXISTS (
        SELECT FROM tierline.eval_runs
        WHERE set_name = :name AND is_scheduled AND state = 'running')
    RETURNING true
"""


def keep_evals(database: Database, broker: Broker, project: Project) -> None:
    """Concludes runs and starts those that are due. With nothing to do, it is one small read."""
    periods = {name: each.every for name, each in project.config.evals.items() if each.every}
    [news] = database.rows(_NEWS, periods=record(periods))
    for run_id in news["running"]:
        from tierline.evals.runs import tend_run

        tend_run(database, run_id)
    for name in news["due"]:
        if not database.value(_CLAIM, name=name, every=timedelta(seconds=periods[name])):
            continue
        try:
            _start(database, broker, project, name)
        except Unavailable:
            raise
        except TierlineError as error:
            # The cause may quote a case, so it goes to the log and not to webhooks.
            log.warning("eval %s could not start: %s", name, error)
            database.call(
                "raise_quality_alert",
                cause="eval",
                message=f"Eval {name} could not start; `tierline eval {name}` says why",
                details=record({"set": name, "state": "aborted"}),
            )


def _start(database: Database, broker: Broker, project: Project, name: str) -> None:
    from tierline.evals.baselines import stored_baseline
    from tierline.evals.runs import start_run
    from tierline.evals.sets import read_set
    from tierline.evals.targets import find_targets

    settings = project.config.evals[name]
    frozen = read_set(project, name, settings)
    targets = find_targets(database, project, settings.tiers, settings.policies, project.folder)
    for target in targets:
        baseline = stored_baseline(database, frozen, target)
        start_run(database, broker, project, frozen, target, baseline, is_scheduled=True)

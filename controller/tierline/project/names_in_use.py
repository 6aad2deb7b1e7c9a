"""The names that stored tasks have used."""

from dataclasses import replace

from tierline.db.database import Database
from tierline_policies.lint.usage import KnownStep, Usage

# The running sums have every name, but not a step's facts, for which the latest tasks must do.
_SPENDERS = """
    SELECT DISTINCT workflow, step FROM tierline.spend_sums_now
    WHERE policy_version <> 'outside' AND tier IS NOT NULL AND step IS NOT NULL
"""
_LATEST_STEPS = """
    SELECT DISTINCT workflow, name AS step, facts ->> 'kind' AS kind,
           (facts ->> 'checked')::boolean AS is_checked
    FROM (SELECT id, workflow FROM tierline.tasks WHERE policy_version <> 'outside'
          ORDER BY submitted_at DESC LIMIT 5000) t,
         LATERAL (SELECT * FROM tierline.steps WHERE task_id = t.id AND kind = 'model' OFFSET 0) s
"""
_SUBMITTERS = "SELECT DISTINCT tenant, feature FROM tierline.task_sums_now"


def with_stored_names(usage: Usage, database: Database) -> Usage:
    latest, submitters = database.rows(_LATEST_STEPS), database.rows(_SUBMITTERS)
    steps = {
        KnownStep(row["step"], row["workflow"], row.get("is_checked"))
        for row in latest + database.rows(_SPENDERS)
    }
    return replace(
        usage,
        steps=steps.union(usage.steps),
        has_run=bool(steps),
        kinds={*usage.kinds, *(row["kind"] for row in latest if row["kind"])},
        tenants={*usage.tenants, *(row["tenant"] for row in submitters)},
        features={*usage.features, *(row["feature"] for row in submitters)},
    )

"""What must always be true of tasks and money, as queries for the rows of which it is not.

Each query reads one snapshot, and each rule holds between any two transactions, so load raises no
false alarm. They take no lock.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from psycopg.errors import QueryCanceled

from tierline.db.database import Database

_NEWEST_TASKS = 10_000
_PATIENCE_S = 3
_MOST_NAMED = 5
# On top of a lease, which is how long sweeps hold off after a start or an outage.
_SWEEP_SLACK_S = 10

_SCOPES = """
    WITH newest AS NOT MATERIALIZED (
        SELECT * FROM (
            SELECT id, state, finished_at, budget_usd, held_usd, spent_usd, policy_version
            FROM tierline.tasks ORDER BY submitted_at DESC, id DESC LIMIT :newest) t
        WHERE policy_version <> 'outside'),
    accounts AS NOT MATERIALIZED (
        SELECT a AS account, a.*, format('account %s (%s, from %s)', id, coalesce(nullif(
            concat_ws(' ', nullif(tenant, ''), nullif(feature, ''), nullif(workflow, '')), ''),
            'everything'), (starts_at AT TIME ZONE tierline.timezone())::date) AS name
        FROM tierline.budget_accounts a WHERE ends_at > now() OR CAST(:newest AS bigint) IS NULL),
    -- Null until some runner has had time to sweep.
    swept AS (
        SELECT now() - :grace AS until FROM tierline.runners
        WHERE expires_at > now()
          AND greatest(started_at, pg_postmaster_start_time()) < now() - :grace LIMIT 1)
"""
_CHARGES_OF_ACCOUNT = """
    tierline.charges c WHERE incurred_at >= a.starts_at AND incurred_at < a.ends_at
    AND a.tenant IN ('', c.tenant) AND a.feature IN ('', c.feature)
    AND a.workflow IN ('', c.workflow) AND (c.is_overflow OR NOT a.is_overflow)
"""
# A correction is what a bill came to beyond the estimate, which caps counted as the whole hold.
_ABOVE_HOLDS = """
    coalesce(sum(c.capped_usd - CASE WHEN c.corrects_id IS NOT NULL THEN 0 ELSE (
        SELECT hold_usd FROM tierline.attempts WHERE id = c.attempt_id) END), 0)
"""
_RESTORE = "if rows were changed by hand, restore them from a backup; if not, report this as a bug"
_RESTART = "see why the runners' logs say `_sweep failed`, and restart them"


@dataclass(frozen=True)
class _Invariant:
    name: str
    promise: str
    fix: str
    query: str
    """Gives a line of text for each row that breaks the promise."""


_INVARIANTS = (
    _Invariant(
        "endings",
        "each task has ended at most once",
        _RESTORE,
        """
        SELECT format('task %s is %s, with %s endings and %s retries', id, state, endings, retries)
        FROM newest t, LATERAL (
            SELECT count(*) FILTER (WHERE type IN ('completed', 'failed', 'cancelled')) AS endings,
                   count(*) FILTER (WHERE type = 'retried') AS retries
            FROM tierline.events WHERE task_id = t.id) e
        WHERE endings - retries <> (finished_at IS NOT NULL)::integer
           OR (finished_at IS NOT NULL) <> (state IN ('completed', 'failed', 'cancelled'))
        """,
    ),
    _Invariant(
        "leases",
        "no task is left with a lost runner",
        _RESTART,
        """
        SELECT format('the lease on task %s lapsed at %s', id, lease_expires_at::timestamptz(0))
        FROM tierline.tasks WHERE state = 'running' AND lease_expires_at < (SELECT until FROM swept)
        """,
    ),
    _Invariant(
        "waits",
        "each waiting task has something that will wake it",
        "`tierline cancel` and then `tierline retry` it; if it was due, " + _RESTART,
        """
        SELECT format('task %s was due at %s', id, due_at::timestamptz(0))
        FROM tierline.tasks WHERE state = 'waiting' AND due_at < (SELECT until FROM swept)
          AND NOT EXISTS (SELECT FROM tierline.attempts WHERE task_id = tasks.id AND (
              state = 'open' OR finished_at > (SELECT until FROM swept)))
        UNION ALL
        SELECT format('task %s waits for nothing', id)
        FROM tierline.tasks t WHERE state = 'waiting' AND due_at IS NULL AND fence > 0 AND (
            NOT EXISTS (SELECT FROM tierline.open_waits WHERE task_id = t.id)
            OR EXISTS (SELECT FROM tierline.offered_signals WHERE task_id = t.id))
        """,
    ),
    _Invariant(
        "steps",
        "no finished step ran again",
        f"look for what the step did twice; {_RESTORE}",
        """
        SELECT format('step %s of task %s ran after it had finished', path, t.id)
        FROM newest t, LATERAL (
            SELECT s.path FROM tierline.attempts a, LATERAL (
                SELECT path, finished_at FROM tierline.steps WHERE id = a.step_id OFFSET 0) s
            WHERE a.task_id = t.id AND a.purpose <> 'audit' AND a.started_at > s.finished_at
            LIMIT 1) again
        """,
    ),
    _Invariant(
        "calls",
        "no hold has outlived its call",
        _RESTART,
        """
        SELECT format('attempt %s of task %s still holds $%s', id, task_id, trim_scale(hold_usd))
        FROM tierline.attempts WHERE state = 'open' AND deadline_at < (SELECT until FROM swept)
        """,
    ),
    _Invariant(
        "holds",
        "what is held is what calls in flight hold",
        "add the difference to `held_usd` in tierline.tasks, or in one of tierline.account_parts",
        """
        SELECT format('%s holds $%s, and its calls $%s', name, held_usd, usd)
        FROM (
            SELECT 'task ' || id AS name, held_usd, coalesce(usd, 0) AS usd
            FROM newest LEFT JOIN (
                SELECT task_id AS id, sum(hold_usd) AS usd FROM tierline.attempts
                WHERE state = 'open' GROUP BY 1) calls USING (id)
            UNION ALL
            SELECT name, held_usd, coalesce(usd, 0)
            FROM accounts LEFT JOIN (
                SELECT held_id AS id, sum(hold_usd) AS usd
                FROM tierline.attempts, unnest(held_account_ids) held_id
                WHERE state = 'open' GROUP BY 1) calls USING (id)) holders
        WHERE held_usd <> usd
        """,
    ),
    _Invariant(
        "charges",
        "each call has one charge, plus any corrections",
        f"`tierline reconcile` compares the ledger with the provider's bill; {_RESTORE}",
        """
        SELECT format('attempt %s of task %s is %s, with %s charges', a.id, t.id, a.state, charges)
        FROM newest t, LATERAL (
            SELECT a.id, a.state, count(c.id) AS charges,
                   a.state = 'lost' AND a.charge_if_lost IS NOT NULL
                   OR a.tier IS NOT NULL AND a.state IN ('judging', 'accepted', 'rejected')
                   AS is_due
            FROM tierline.attempts a LEFT JOIN tierline.charges c
              ON c.task_id = t.id AND c.attempt_id = a.id AND c.corrects_id IS NULL
            WHERE a.task_id = t.id AND NOT a.is_outside GROUP BY a.id) a
        WHERE charges NOT BETWEEN is_due::integer AND (a.state <> 'open')::integer
        """,
    ),
    _Invariant(
        "tasks' spending",
        "what each task has spent is what the ledger says",
        "the ledger is right; add the difference to `spent_usd` in tierline.tasks",
        """
        SELECT format('task %s counts $%s, and the ledger $%s', id, spent_usd, usd)
        FROM newest t, LATERAL (
            SELECT coalesce(sum(capped_usd), 0) AS usd FROM tierline.charges WHERE task_id = t.id) c
        WHERE spent_usd <> usd
        """,
    ),
    _Invariant(
        "caps' spending",
        "what each cap has counted is what the ledger says",
        "the ledger is right; add the difference to `spent_usd` in one of tierline.account_parts",
        f"""
        SELECT format('%s counts $%s, and the ledger $%s', name, spent_usd, usd)
        FROM accounts a, LATERAL (
            SELECT coalesce(sum(capped_usd), 0) AS usd FROM {_CHARGES_OF_ACCOUNT}) c
        WHERE spent_usd <> usd
        """,
    ),
    # A cap may be set below what is already spent, and a provider may bill above a hold. So a cap
    # was passed only if it let a call through as it stands, and by more than such bills explain.
    _Invariant(
        "caps",
        "no cap was passed",
        f"`tierline budget list` shows what is spent; {_RESTORE}",
        f"""
        SELECT format('task %s has used $%s of $%s', id, spent_usd + held_usd, budget_usd)
        FROM newest t
        WHERE CASE WHEN spent_usd + held_usd > budget_usd THEN
            EXISTS (SELECT FROM tierline.attempts WHERE task_id = t.id AND hold_usd > 0
                    AND started_at > ALL (
                        SELECT at FROM tierline.events WHERE task_id = t.id AND type = 'retried'))
            AND spent_usd + held_usd - budget_usd > (
                SELECT {_ABOVE_HOLDS} FROM tierline.charges c WHERE task_id = t.id AND over_hold)
        END
        UNION ALL
        SELECT format('%s has used $%s of $%s', name, spent_usd + held_usd, cap.usd)
        FROM accounts a, tierline.caps_of(account) cap, tierline.settings
        WHERE CASE WHEN spent_usd + held_usd > cap.usd AND ends_at > now()
                    AND (starts_at AT TIME ZONE timezone)::time = '00:00' THEN
            EXISTS (SELECT FROM newest t JOIN tierline.attempts ON task_id = t.id
                    WHERE a.id = ANY (held_account_ids)
                      AND started_at > caps_changed_at + interval '1 second')
            AND spent_usd + held_usd - cap.usd > (
                SELECT {_ABOVE_HOLDS} FROM {_CHARGES_OF_ACCOUNT} AND over_hold)
        END
        """,
    ),
)


class Verdict(NamedTuple):
    name: str
    ok: bool
    detail: str


def check_invariants(
    database: Database, lease_s: float, *, is_thorough: bool = False
) -> Iterator[Verdict]:
    """Unless thorough: the newest tasks and this period's caps, in bounded time."""
    for invariant in _INVARIANTS:
        broken = _find_broken(database, invariant, lease_s, is_thorough)
        if broken is None:
            detail = f"not checked, as it takes over {_PATIENCE_S} s; run `tierline doctor --all`"
        elif broken:
            more = "; and more" if len(broken) > _MOST_NAMED else ""
            detail = f"{'; '.join(broken[:_MOST_NAMED])}{more}. To mend it: {invariant.fix}"
        else:
            detail = invariant.promise
        yield Verdict(invariant.name, not broken, detail)


def _find_broken(
    database: Database, invariant: _Invariant, lease_s: float, is_thorough: bool
) -> list[str] | None:
    """None if time ran out."""
    with database.snapshot() as reader:
        patience = "0" if is_thorough else f"{_PATIENCE_S}s"
        reader.value("SELECT set_config('statement_timeout', :patience, true)", patience=patience)
        try:
            rows = reader.rows(
                f"{_SCOPES} SELECT * FROM ({invariant.query}) broken (line) LIMIT :most",
                most=_MOST_NAMED + 1,
                newest=None if is_thorough else _NEWEST_TASKS,
                grace=timedelta(seconds=lease_s + _SWEEP_SLACK_S),
            )
        except QueryCanceled:
            return None
    return [row["line"] for row in rows]

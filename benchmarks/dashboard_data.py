"""The synthetic month on which `benchmarks.dashboard` times the pages.

One task goes through the real step loop, and the rest are copies of its rows with other numbers.
They are loaded in bulk and summed by the product's own fold. They have no spans and no events.
"""

from datetime import UTC, datetime

from benchmarks.finance import load_history
from tests.support.books import Books, ask
from tierline.ledger.bookkeeping import fold_changes

TENANT = "tenant-7"
_CONFIG = {
    "baseline_tier": "frontier",
    "machines": {"gpu": {"price": {"usd_per_hour": 2}}},
    "budgets": [{"per": "day", "usd": 100}]
    + [{"tenant": f"tenant-{n}", "per": "month", "usd": 40 + 4 * n} for n in range(20)],
}
_TASK_COLUMNS = """
    id, key, tenant, feature, workflow, workflow_version, policy_version, request_fingerprint,
    priority, trace_id, span_id, input"""
_TASK_VALUES = """
    lpad(to_hex(n), 32, '0')::uuid, 'old-' || n, 'tenant-' || n %% 20, 'feature-' || n / 20 %% 5,
    'scripted', 1, (SELECT version FROM tierline.policies), '', 0, md5(n::text),
    left(md5(n::text), 16), json_build_object('text', 'Where is order ' || n || '?')"""
# 1 task in 47 fails, 1 in 23 is reworked, and the cheap tier is rejected on 1 step in 10.
_FINISHED = f"""
    WITH tasks AS (
        INSERT INTO tierline.tasks ({_TASK_COLUMNS}, state, error, outcome, reworked, value_usd,
            queue_rank, due_at, submitted_at, finished_at, total_budget_ms, latency_target)
        SELECT {_TASK_VALUES}, CASE WHEN n %% 47 = 0 THEN 'failed' ELSE 'completed' END,
               CASE WHEN n %% 47 = 0 THEN 'ValueError: no such order' END,
               CASE WHEN n %% 47 = 0 OR n %% 7 = 0 THEN 'unresolved' ELSE 'resolved' END,
               n %% 23 = 0, 0.2, 0, NULL, at, at + interval '2 s' + n %% 101 * interval '41 ms',
               6000, 0.95
        FROM generate_series(%(first)s::integer, %(last)s) n,
             LATERAL (SELECT %(until)s - interval '30 days' * (%(all)s - n) / %(all)s AS at) times
        RETURNING *, date_trunc('month', submitted_at)::date AS period),
    asked AS MATERIALIZED (
        SELECT overlay(id::text PLACING position::text FROM 15)::uuid AS step_id, id AS task_id,
               tenant, feature, workflow, submitted_at, period, position,
               'step-' || position AS step, 200 + (random() * 2000)::integer AS tokens,
               random() AS luck
        FROM tasks, generate_series(1, 1 + ascii(span_id) %% 2) position),
    calls AS MATERIALIZED (
        SELECT asked.*, overlay(step_id::text PLACING try::text FROM 16)::uuid AS call_id, verdict,
               like_it.tier, tier_fingerprint, provider, model, reason, answer, usd_per_token,
               submitted_at + (2 * position + try) * interval '200 ms' AS at
        FROM asked, LATERAL (VALUES
            (1, 'cheap', CASE WHEN luck < 0.1 THEN 'rejected' ELSE 'accepted' END, 0.0000001),
            (2, 'frontier', 'accepted', 0.000002)) tries (try, tier, verdict, usd_per_token)
        JOIN (SELECT tier, tier_fingerprint, provider, model, reason, answer
              FROM tierline.attempts WHERE task_id = %(sample)s) like_it USING (tier)
        WHERE try = 1 OR luck < 0.1),
    steps AS (
        INSERT INTO tierline.steps (id, task_id, scope, position, name, path, kind, fingerprint,
                                    facts, decision, result, escalated, started_at, finished_at)
        SELECT step_id, task_id, '', position, step, step, 'model', '', facts, decision, result,
               luck < 0.1, submitted_at, submitted_at + interval '1 s'
        FROM asked, (SELECT facts, decision, result FROM tierline.steps
                     WHERE task_id = %(sample)s AND kind = 'model') like_it),
    attempts AS (
        INSERT INTO tierline.attempts (
            id, task_id, step_id, runner_id, state, role, is_overflow, reason, tier,
            tier_fingerprint, provider, model, answer, input_tokens, output_tokens, first_token_ms,
            hold_usd, held_account_ids, queue_ms, network_ms, inference_ms, tool_ms, hops,
            on_critical_path, span_id, span_name, started_at, deadline_at, finished_at)
        SELECT call_id, task_id, step_id, task_id, verdict, 'answer', false, reason, tier,
               tier_fingerprint, provider, model, answer, tokens, 50, 41 + tokens / 19.0, 0, '{{}}',
               1, 40, tokens / 6.0, 0, 1, true, '', '', at, at,
               at + (41 + tokens / 6) * interval '1 ms'
        FROM calls),
    charges AS (
        INSERT INTO tierline.charges (
            task_id, step_id, attempt_id, tenant, feature, workflow, step, tier, tier_fingerprint,
            provider, model, kind, basis, input_tokens, cached_input_tokens, output_tokens,
            cost_usd, capped_usd, incurred_at, period, incurred_period)
        SELECT task_id, step_id, call_id, tenant, feature, workflow, step, tier, tier_fingerprint,
               provider, model, 'model', 'computed', tokens, 0, 50, (tokens + 200) * usd_per_token,
               (tokens + 200) * usd_per_token, at, period, period
        FROM calls
        UNION ALL
        SELECT id, NULL, NULL, tenant, feature, workflow, NULL, NULL, NULL, NULL, NULL, 'human',
               'computed', NULL, NULL, NULL, 0.5, NULL, finished_at, period, period
        FROM tasks WHERE reworked
        RETURNING task_id, id)
    INSERT INTO tierline.changes SELECT * FROM charges ORDER BY task_id
"""
_UNFINISHED = f"""
    WITH tasks AS (
        INSERT INTO tierline.tasks (
            {_TASK_COLUMNS}, state, queue_rank, submitted_at, due_at, parked_at)
        SELECT {_TASK_VALUES}, %(state)s::text, 1 + (n - %(first)s) / 20, at,
               CASE WHEN %(state)s = 'queued' THEN at END,
               CASE WHEN %(state)s = 'waiting' THEN at END
        FROM generate_series(%(first)s::integer, %(last)s) n,
             LATERAL (SELECT now() - (%(last)s - n) * interval '30 ms' AS at) times
        RETURNING id, parked_at),
    questions AS (
        INSERT INTO tierline.steps (
            id, task_id, scope, position, name, path, kind, fingerprint, request, started_at)
        SELECT tasks.id, tasks.id, '', 1, name, path, kind, '', request, parked_at
        FROM tasks, tierline.steps
        WHERE task_id = %(sample)s AND kind = 'human' AND parked_at IS NOT NULL)
    INSERT INTO tierline.changes SELECT id FROM tasks
"""
_IDLE_HARDWARE = """
    WITH days AS (
        INSERT INTO tierline.machine_days
        SELECT 'gpu', current_date - ago, 2, 24, 0, 48, 48, true FROM generate_series(1, 30) ago
        RETURNING day)
    INSERT INTO tierline.charges (tenant, feature, workflow, policy_version, tier, machine, kind,
                                  basis, cost_usd, incurred_at, period)
    SELECT 'tenant-' || n % 20, 'feature-' || n / 20, 'scripted', version, 'cheap', 'gpu', 'idle',
           'computed', 0.48, day, day
    FROM days, generate_series(0, 99) n, tierline.policies
"""


def load_month(servers, folder, tasks):
    """That many finished tasks, a tenth as many queued, and 3 open questions for each 1,000.

    Returns the database's name, and the id of the task that really ran.
    """
    with Books(servers, folder, **_CONFIG) as books:
        script = (ask("step-1", rejected_by=["cheap"]), {"approve": "step-1"})
        sample = books.run(*script, tenant=TENANT, feature="feature-0")
        load_history(books, tasks, _FINISHED, sample=sample, until=datetime.now(UTC))
        books.sql(_IDLE_HARDWARE)
        books.sql("SET session_replication_role = replica")
        last = tasks
        for state, count in (("waiting", tasks * 3 // 1000), ("queued", tasks // 10)):
            span = {"first": last + 1, "last": (last := last + count)}
            books._connection.execute(_UNFINISHED, span | {"state": state, "sample": sample})
        books.sql("RESET session_replication_role")
        fold_changes(books.database)
        books.sql("VACUUM ANALYZE")
        return books.database_url.rpartition("/")[2], str(sample)

-- An outside call's charge keeps its doubt.
-- p_tasks and p_calls are all that these tasks should have; the other lists are differences.
CREATE OR REPLACE FUNCTION tierline.book_outside(
    p_tasks jsonb, p_calls jsonb, p_stale_charge_ids jsonb, p_traces jsonb, p_spans jsonb,
    p_moved_spans jsonb, p_merged jsonb, p_spans_task_ids jsonb
) RETURNS void LANGUAGE plpgsql
-- Its plans are kept, and must still suit tables that have grown since.
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off SET work_mem = '32MB' AS $$
DECLARE
    settings tierline.settings := (SELECT s FROM tierline.settings s);
    old_ids uuid[] := ARRAY(
        SELECT id FROM tierline.tasks WHERE id = ANY (ARRAY(
            SELECT (value ->> 'id')::uuid FROM jsonb_array_elements(p_tasks || p_merged))));
    call_ids uuid[];
    bare_ids uuid[];
BEGIN
    INSERT INTO tierline.policies (version, body) VALUES ('outside', '{}') ON CONFLICT DO NOTHING;
    INSERT INTO tierline.tasks AS t (
        id, key, tenant, feature, workflow, submitted_at, finished_at, waited_ms, trace_id, span_id,
        workflow_version, policy_version, request_fingerprint, state, priority, queue_rank, due_at,
        content_gone_at, output_gone_at, spans_gone_at)
    SELECT *, 1, 'outside', 'outside', 'completed', 0, 0, NULL,
           CASE WHEN settings.keep_content = '0' THEN now() END,
           CASE WHEN settings.keep_output = '0' THEN now() END,
           CASE WHEN settings.keep_spans = '0' THEN now() END
    FROM jsonb_to_recordset(p_tasks) given (
        id uuid, key text, tenant text, feature text, workflow text, submitted_at timestamptz,
        finished_at timestamptz, waited_ms float, trace_id text, span_id text)
    ON CONFLICT (id) DO UPDATE SET
        key = excluded.key, tenant = excluded.tenant, feature = excluded.feature,
        workflow = excluded.workflow, submitted_at = excluded.submitted_at,
        finished_at = excluded.finished_at, waited_ms = excluded.waited_ms,
        trace_id = excluded.trace_id, span_id = excluded.span_id
    WHERE (t.key, t.tenant, t.feature, t.workflow, t.submitted_at, t.finished_at, t.waited_ms, t.span_id)
       <> (excluded.key, excluded.tenant, excluded.feature, excluded.workflow, excluded.submitted_at,
           excluded.finished_at, excluded.waited_ms, excluded.span_id);

    IF p_stale_charge_ids <> '[]' THEN
        PERFORM tierline.withdraw_charges(
            ARRAY(SELECT value::bigint FROM jsonb_array_elements_text(p_stale_charge_ids)));
    END IF;
    WITH given AS MATERIALIZED (
        SELECT *, tierline.moment(start_us) AS started_at, tierline.moment(end_us) AS finished_at,
               task_id = ANY (old_ids)
                   AND (SELECT true FROM tierline.attempts WHERE id = given.id) IS NOT NULL AS is_known
        FROM jsonb_to_recordset(p_calls) given (
            id uuid, task_id uuid, trace_id text, span_id text, step text, is_critical boolean,
            start_us bigint, end_us bigint, error_code text, tool_us float, inference_us float,
            network_us float, first_token_us float, tier text, provider text, model text, region text,
            machine text, input_tokens bigint, cached_input_tokens bigint, cache_write_tokens bigint,
            output_tokens bigint, reasoning_tokens bigint, kind text, basis text, cost_usd numeric,
            price jsonb, busy_ms numeric, doubt text, is_booked boolean)),
    charges AS (
        INSERT INTO tierline.charges (
            step_id, attempt_id, task_id, tenant, feature, workflow, step, tier, provider, model, region,
            machine, busy_ms, busy_until, kind, basis, input_tokens, cached_input_tokens,
            cache_write_tokens, output_tokens, reasoning_tokens, price, cost_usd, incurred_at, trace_id,
            span_id, doubt)
        SELECT id, id, task_id, tenant, feature, workflow, step, tier, provider, model, region, machine,
               busy_ms, CASE WHEN busy_ms IS NOT NULL THEN finished_at END, kind, basis, input_tokens,
               cached_input_tokens, cache_write_tokens, output_tokens, reasoning_tokens, price,
               trim_scale(cost_usd), started_at, trace_id, span_id, doubt
        FROM given, LATERAL (
            SELECT tenant, feature, workflow FROM tierline.tasks WHERE id = given.task_id OFFSET 0) t
        WHERE basis IS NOT NULL AND is_booked IS NULL),
    -- Inserting and updating apart is quicker than ON CONFLICT.
    steps_due AS (
        SELECT id, task_id, trace_id || span_id AS scope, step, started_at, finished_at, is_known,
               CASE WHEN tool_us IS NULL THEN 'model' ELSE 'tool' END AS kind,
               CASE WHEN error_code IS NOT NULL THEN jsonb_build_object('type', error_code) END AS error
        FROM given),
    new_steps AS (
        INSERT INTO tierline.steps (
            id, task_id, scope, position, name, path, kind, fingerprint, error, started_at, finished_at)
        SELECT id, task_id, scope, 0, step, step, kind, 'outside', error, started_at, finished_at
        FROM steps_due WHERE NOT is_known),
    old_steps AS (
        UPDATE tierline.steps s SET name = step, path = step, kind = d.kind, error = d.error, superseded = false
        FROM steps_due d WHERE is_known AND s.id = d.id
          AND (s.name, s.kind, s.error) IS DISTINCT FROM (d.step, d.kind, d.error)),
    attempts_due AS (
        SELECT *, CASE WHEN error_code IS NULL THEN 'accepted' ELSE 'failed' END AS state,
               error_code AS problem, 0 AS queue_ms, coalesce(network_us / 1000, 0) AS network_ms,
               coalesce(tool_us, network_us) IS NULL AS network_estimated,
               coalesce(inference_us / 1000, 0) AS inference_ms, coalesce(tool_us / 1000, 0) AS tool_ms,
               first_token_us / 1000 AS first_token_ms, is_critical AS on_critical_path
        FROM given),
    new_attempts AS (
        INSERT INTO tierline.attempts (
            id, task_id, step_id, span_id, span_name, started_at, deadline_at, finished_at, runner_id,
            role, is_overflow, reason, hold_usd, held_account_ids, is_outside, hops,
            state, error_code, problem, tier, provider, model, region, machine, input_tokens,
            cached_input_tokens, output_tokens, queue_ms, network_ms, network_estimated, inference_ms,
            tool_ms, first_token_ms, on_critical_path)
        SELECT id, task_id, id, span_id, step, started_at, finished_at, finished_at,
            '00000000-0000-0000-0000-000000000000', 'answer', false, 'ran outside', 0, '{}', true,
            (tool_us IS NULL)::integer,
            state, error_code, problem, tier, provider, model, region, machine, input_tokens,
            cached_input_tokens, output_tokens, queue_ms, network_ms, network_estimated, inference_ms,
            tool_ms, first_token_ms, on_critical_path
        FROM attempts_due WHERE NOT is_known),
    old_attempts AS (
        UPDATE tierline.attempts a SET (
            state, error_code, problem, tier, provider, model, region, machine, input_tokens,
            cached_input_tokens, output_tokens, queue_ms, network_ms, network_estimated, inference_ms,
            tool_ms, first_token_ms, on_critical_path) = (
            d.state, d.error_code, d.problem, d.tier, d.provider, d.model, d.region, d.machine,
            d.input_tokens, d.cached_input_tokens, d.output_tokens, d.queue_ms, d.network_ms,
            d.network_estimated, d.inference_ms, d.tool_ms, d.first_token_ms, d.on_critical_path)
        FROM attempts_due d WHERE is_known AND a.id = d.id AND (
            a.state, a.error_code, a.problem, a.tier, a.provider, a.model, a.region, a.machine,
            a.input_tokens, a.cached_input_tokens, a.output_tokens, a.queue_ms, a.network_ms,
            a.network_estimated, a.inference_ms, a.tool_ms, a.first_token_ms, a.on_critical_path) IS DISTINCT FROM (
            d.state, d.error_code, d.problem, d.tier, d.provider, d.model, d.region, d.machine,
            d.input_tokens, d.cached_input_tokens, d.output_tokens, d.queue_ms, d.network_ms,
            d.network_estimated, d.inference_ms, d.tool_ms, d.first_token_ms, d.on_critical_path))
    SELECT coalesce(array_agg(id), '{}') INTO call_ids FROM given;

    IF old_ids <> '{}' THEN
        -- Set aside and not deleted, since charges may point at them.
        WITH gone AS (
            UPDATE tierline.attempts SET state = 'withdrawn', queue_ms = NULL, on_critical_path = false
            WHERE id = ANY (ARRAY(
                SELECT id FROM tierline.attempts WHERE task_id = ANY (old_ids) AND state <> 'withdrawn'
                EXCEPT SELECT unnest(call_ids))) RETURNING step_id)
        UPDATE tierline.steps SET kind = 'withdrawn', superseded = true
        WHERE id = ANY (ARRAY(SELECT step_id FROM gone));
        PERFORM tierline.void_task(id, heir) FROM jsonb_to_recordset(p_merged) merged (id uuid, heir uuid);
        PERFORM tierline.move_human_charges(task_id, task_id) FROM (
            SELECT DISTINCT task_id FROM tierline.outcome_records WHERE task_id = ANY (old_ids)) told;
        -- No trigger notes an outside step that is new.
        INSERT INTO tierline.changes (task_id) SELECT unnest(old_ids) WHERE p_traces <> '[]';
    END IF;

    INSERT INTO tierline.outside_traces
    SELECT * FROM jsonb_populate_recordset(NULL::tierline.outside_traces, p_traces)
    ON CONFLICT (trace_id) DO UPDATE SET task_id = excluded.task_id, outline = excluded.outline;

    -- Nothing would ever take away a span that joined a task whose spans are gone.
    bare_ids := ARRAY(
        SELECT id FROM tierline.tasks WHERE spans_gone_at IS NOT NULL AND id = ANY (ARRAY(
            SELECT value::uuid FROM jsonb_array_elements_text(p_spans_task_ids))));
    INSERT INTO tierline.spans (trace_id, span_id, parent_span_id, name, kind, status, started_at, ended_at,
                                attributes, content, task_id, is_own)
    SELECT span ->> 0, span ->> 1, span ->> 2, span ->> 3, span ->> 4, span ->> 5,
           tierline.moment((span -> 6)::bigint), tierline.moment((span -> 7)::bigint),
           -- No erasing could find the text of a span that has no task.
           span -> 8, CASE WHEN task_id IS NOT NULL THEN nullif(span -> 9, 'null') END, task_id, false
    FROM (SELECT span, (span ->> 10)::uuid AS task_id
          FROM (SELECT jsonb_array_elements(p_spans) AS span) listed OFFSET 0) spans
    WHERE CASE WHEN task_id IS NULL THEN settings.keep_spans IS DISTINCT FROM '0'
               ELSE task_id <> ALL (bare_ids) END;
    IF p_moved_spans <> '[]' THEN
        UPDATE tierline.spans s SET task_id = moved.task_id,
            content = CASE WHEN moved.task_id IS NOT NULL THEN content END
        FROM jsonb_to_recordset(p_moved_spans) moved (trace_id text, span_id text, task_id uuid)
        WHERE (s.trace_id, s.span_id) = (moved.trace_id, moved.span_id) AND NOT s.is_own
          AND s.task_id IS DISTINCT FROM moved.task_id;
        DELETE FROM tierline.spans WHERE task_id = ANY (bare_ids);
    END IF;
END $$;

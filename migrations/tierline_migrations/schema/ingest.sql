-- Tasks that ran elsewhere and are known by their spans. Their policy_version is `outside`.
-- Locks are taken in one order: traces, then tasks' keys, then tasks' rows.
-- Ids are passed as JSON lists. OFFSET 0 keeps a join an index lookup for each of them.

-- {span id: task id} for the spans that Tierline made in a trace, or null.
CREATE OR REPLACE FUNCTION tierline.own_spans(p_trace_id text) RETURNS TABLE (own_spans jsonb)
LANGUAGE sql STABLE AS $$
    SELECT jsonb_object_agg(own.span_id, t.id) FROM tierline.tasks t, LATERAL (
        SELECT t.span_id
        UNION ALL SELECT span_id FROM tierline.attempts WHERE task_id = t.id
        UNION ALL SELECT span_id FROM tierline.spans WHERE task_id = t.id AND is_own) own
    WHERE t.trace_id = p_trace_id AND t.policy_version <> 'outside'
$$;

CREATE OR REPLACE FUNCTION tierline.bare_id(id uuid) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT encode(uuid_send(id), 'hex')
$$;

CREATE OR REPLACE FUNCTION tierline.lock_traces(p_trace_ids jsonb)
RETURNS TABLE (trace_id text, task_id text, outline text, own_spans jsonb)
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1, hash) FROM (
        SELECT hashtext(value) AS hash FROM jsonb_array_elements_text(p_trace_ids) ORDER BY 1) hashes;
    RETURN QUERY
    SELECT value, tierline.bare_id(known.task_id), known.outline, own.own_spans
    FROM jsonb_array_elements_text(p_trace_ids)
    LEFT JOIN LATERAL (SELECT * FROM tierline.outside_traces o WHERE o.trace_id = value OFFSET 0) known ON true,
    LATERAL tierline.own_spans(value) own;
END $$;

-- One of Tierline's own tasks keeps its key, and an ingested one gives way.
CREATE OR REPLACE FUNCTION tierline.free_key(p_tenant text, p_key text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    WHILE EXISTS (SELECT FROM tierline.tasks
                  WHERE key = p_key AND tenant = p_tenant AND policy_version <> 'outside') LOOP
        p_key := p_key || ' (outside)';
    END LOOP;
    RETURN p_key;
END $$;

-- p_wanted is [{tenant, key}]. Returns those of them that are taken, and the tasks in p_task_ids.
CREATE OR REPLACE FUNCTION tierline.lock_ingested_tasks(p_wanted jsonb, p_task_ids jsonb)
RETURNS TABLE (id text, tenant text, key text, wanted_key text)
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off AS $$
DECLARE
    task_ids uuid[] := ARRAY(SELECT value::uuid FROM jsonb_array_elements_text(p_task_ids));
BEGIN
    -- A task is renamed only by whoever holds all of its traces, so these names stand.
    PERFORM pg_advisory_xact_lock(2, hash) FROM (
        SELECT hashtext(regexp_replace(named.key, '( \(outside\))+$', '')) AS hash FROM (
            SELECT value ->> 'key' FROM jsonb_array_elements(p_wanted)
            UNION ALL SELECT t.key FROM tierline.tasks t WHERE t.id = ANY (task_ids)) named (key)
        ORDER BY 1) hashes;
    RETURN QUERY
    WITH taken AS MATERIALIZED (
        SELECT w.tenant, w.key AS wanted_key, tierline.free_key(w.tenant, w.key) AS key
        FROM jsonb_to_recordset(p_wanted) w (tenant text, key text),
             LATERAL (SELECT FROM tierline.tasks t WHERE t.key = w.key AND t.tenant = w.tenant OFFSET 0) t)
    SELECT NULL, taken.tenant, taken.key, taken.wanted_key FROM taken
    UNION ALL
    SELECT tierline.bare_id(locked.id), locked.tenant, locked.key, NULL FROM (
        SELECT t.id, t.tenant, t.key FROM tierline.tasks t
        WHERE t.id = ANY (task_ids || ARRAY(
            SELECT (SELECT k.id FROM tierline.tasks k WHERE k.key = taken.key AND k.tenant = taken.tenant)
            FROM taken)) AND t.policy_version = 'outside'
        ORDER BY t.submitted_at DESC FOR NO KEY UPDATE) locked;
END $$;

CREATE OR REPLACE FUNCTION tierline.other_traces(p_task_ids jsonb, p_but jsonb)
RETURNS TABLE (trace_id text, task_id text, outline text, own_spans jsonb)
LANGUAGE plpgsql STABLE SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
    SELECT o.trace_id, value, o.outline, own.own_spans FROM jsonb_array_elements_text(p_task_ids),
    LATERAL (SELECT * FROM tierline.outside_traces t
             WHERE t.task_id = value::uuid AND NOT p_but ? t.trace_id OFFSET 0) o,
    LATERAL tierline.own_spans(o.trace_id) own;
END $$;

-- The charges for these tasks' calls that have not been withdrawn, as they were first posted.
CREATE OR REPLACE FUNCTION tierline.standing_charges(p_task_ids jsonb) RETURNS SETOF tierline.charges
LANGUAGE plpgsql STABLE SET jit = off SET enable_seqscan = off AS $$
BEGIN
    RETURN QUERY
    SELECT (charge).* FROM jsonb_array_elements_text(p_task_ids), LATERAL (
        SELECT c AS charge, bool_or(is_withdrawal) OVER (PARTITION BY coalesce(corrects_id, id)) AS is_gone
        FROM tierline.charges c WHERE task_id = value::uuid AND attempt_id IS NOT NULL) calls
    WHERE (charge).corrects_id IS NULL AND NOT is_gone;
END $$;

-- Reverses each charge whole, and first any share of a machine that has been posted to it since.
CREATE OR REPLACE FUNCTION tierline.withdraw_charges(p_charge_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.charges (
        corrects_id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier, provider, model,
        region, machine, incurred_at, trace_id, span_id, price, kind, basis, cost_usd, is_withdrawal,
        input_tokens, cached_input_tokens, cache_write_tokens, output_tokens, reasoning_tokens, busy_ms)
    SELECT id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier, provider, model,
           region, machine, incurred_at, trace_id, span_id, price,
           CASE WHEN basis = 'unpriced' THEN kind ELSE 'correction' END, 'computed', -usd, sign IS NOT NULL,
           sign * input_tokens, sign * cached_input_tokens, sign * cache_write_tokens,
           sign * output_tokens, sign * reasoning_tokens, sign * busy_ms * 0
    FROM tierline.charges c, LATERAL (
        SELECT sum(cost_usd), NULL::integer FROM tierline.charges
        WHERE c.machine IS NOT NULL AND task_id = c.task_id AND corrects_id = c.id HAVING sum(cost_usd) <> 0
        UNION ALL SELECT coalesce(c.cost_usd, 0), -1) reversal (usd, sign)
    WHERE c.id = ANY (p_charge_ids) ORDER BY c.id, sign NULLS FIRST;
END $$;

-- Books people's time on p_from again, under the names that p_to has now. They may be one task.
CREATE OR REPLACE FUNCTION tierline.move_human_charges(p_from uuid, p_to uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old record;
BEGIN
    FOR old IN
        SELECT c.id, c.outcome_record_id, c.step, c.price, c.incurred_at, usd, t.tenant, t.feature,
               t.workflow, t.trace_id
        FROM tierline.charges c JOIN tierline.tasks t ON t.id = p_to, LATERAL (
            SELECT sum(cost_usd) AS usd FROM tierline.charges
            WHERE task_id = p_from AND coalesce(corrects_id, id) = c.id) standing
        WHERE c.task_id = p_from AND kind = 'human' AND corrects_id IS NULL AND usd IS DISTINCT FROM 0
          AND (c.task_id, c.tenant, c.feature, c.workflow) <> (t.id, t.tenant, t.feature, t.workflow)
    LOOP
        PERFORM tierline.amend_human_charge(old.id, -coalesce(old.usd, 0), NULL);
        INSERT INTO tierline.charges (task_id, outcome_record_id, tenant, feature, workflow, step, kind,
                                      basis, price, cost_usd, incurred_at, trace_id)
        SELECT p_to, old.outcome_record_id, old.tenant, old.feature, old.workflow, old.step, 'human',
               CASE WHEN old.usd IS NULL THEN 'unpriced' ELSE 'computed' END, old.price, old.usd,
               old.incurred_at, old.trace_id
        -- Unless the heir had that record already, and so its charge.
        WHERE p_from = p_to OR NOT EXISTS (
            SELECT FROM tierline.outcome_records WHERE task_id = p_to AND record_id = old.outcome_record_id);
    END LOOP;
END $$;

-- A task whose traces have all turned out to be another's. Its row stays, since charges point at it.
CREATE OR REPLACE FUNCTION tierline.void_task(p_task_id uuid, p_heir uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task tierline.tasks;
    link record;
    links jsonb;
BEGIN
    SELECT * INTO STRICT task FROM tierline.tasks WHERE id = p_task_id;
    -- Its chain of redos is undone, and made again with the heir in its place.
    WITH chain AS (
        SELECT id, redo_of FROM tierline.tasks WHERE original_id = coalesce(task.original_id, task.id)),
    undone AS (UPDATE tierline.tasks SET redo_of = NULL, original_id = NULL WHERE id IN (SELECT id FROM chain))
    SELECT jsonb_agg(chain) INTO links FROM chain;
    -- With no tenant, key or end, nothing that looks for tasks finds it.
    UPDATE tierline.tasks SET is_void = true, merged_into = p_heir, tenant = '', key = NULL,
        finished_at = NULL, outcome = 'pending', reworked = false
    WHERE id = task.id;
    IF p_heir IS NOT NULL THEN
        PERFORM tierline.move_human_charges(task.id, p_heir);
        UPDATE tierline.outcome_records r SET task_id = p_heir WHERE task_id = task.id AND NOT EXISTS (
            SELECT FROM tierline.outcome_records WHERE task_id = p_heir AND record_id = r.record_id);
        IF task.erased_at IS NOT NULL THEN
            PERFORM tierline.erase_task(p_heir, false);
        END IF;
    END IF;
    DELETE FROM tierline.outcome_records WHERE task_id = task.id;
    FOR link IN
        SELECT redo.id AS redo, first.id AS first FROM jsonb_to_recordset(links) l (id uuid, redo_of uuid)
        JOIN tierline.tasks redo ON redo.id = CASE WHEN l.id = task.id THEN p_heir ELSE l.id END
        JOIN tierline.tasks first ON first.id = CASE WHEN l.redo_of = task.id THEN p_heir ELSE l.redo_of END
        WHERE (first.submitted_at, first.id) < (redo.submitted_at, redo.id) ORDER BY redo.submitted_at
    LOOP
        PERFORM tierline.mark_redo(link.redo, link.first);
    END LOOP;
    PERFORM tierline.refresh_outcome(id) FROM unnest(ARRAY[p_heir, task.original_id]) id WHERE id IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION tierline.moment(epoch_us bigint) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT timestamptz 'epoch' + epoch_us * interval '1 us'
$$;

-- p_tasks and p_calls are all that these tasks should have; the other lists are differences.
CREATE OR REPLACE FUNCTION tierline.book_ingested(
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
        -- No trigger notes an ingested step that is new.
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

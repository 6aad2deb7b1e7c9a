-- A task's life. Each function is one transaction in one round trip.
-- Locks are always taken in one order: the task's row, the tier's, then budget accounts by id.
-- Those that run for every task or step plan their statements once on a connection, and by index:
-- statistics lag, and a plan made while a table was tiny or the queue was empty would read all of
-- either until the next ANALYZE.

-- Fair queuing: a task ranks one behind its own tenant's backlog, or one behind the head of the
-- queue. A task that has started has rank 0, so work in progress goes on first.
CREATE OR REPLACE FUNCTION tierline.next_queue_rank(p_tenant text) RETURNS bigint LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET enable_sort = off AS $$
BEGIN
    RETURN 1 + greatest(
        0,
        -- Put so that only one index can answer it, whatever the statistics say.
        (SELECT CASE WHEN tenant = p_tenant THEN queue_rank END FROM tierline.tasks
         WHERE state = 'queued' AND tenant <= p_tenant ORDER BY tenant DESC, queue_rank DESC LIMIT 1),
        (SELECT queue_rank FROM tierline.tasks
         WHERE state = 'queued' AND queue_rank > 0 ORDER BY queue_rank LIMIT 1));
END $$;

-- Returns {id, state, request_fingerprint} of the new task, or of the one that already has this key.
CREATE OR REPLACE FUNCTION tierline.submit_task(p_task jsonb, p_input json)
RETURNS json LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
DECLARE
    given tierline.tasks := jsonb_populate_record(NULL::tierline.tasks, p_task);
    canary record;
BEGIN
    -- A redo stays on its original's side of a canary, and is in neither arm itself.
    SELECT id, version, share, deadline,
           tierline.canary_place(id, given.tenant, coalesce(given.key, given.id::text)) < share AS takes_it
    INTO canary FROM tierline.canaries
    WHERE state = 'running' AND given.redo_of IS NULL AND given.purpose IS DISTINCT FROM 'eval';
    INSERT INTO tierline.tasks (
        id, key, tenant, feature, workflow, workflow_version, data_class, request_fingerprint,
        input, budget_usd, total_budget_ms, network_budget_ms, hop_budget, trace_id, span_id,
        parent_span_id, trace_state, first_token_budget_ms, single_hop_budget_ms, latency_target,
        resolved_after, priority, queue_rank, policy_version)
    VALUES (
        given.id, given.key, given.tenant, given.feature, given.workflow, given.workflow_version,
        given.data_class, given.request_fingerprint, p_input, given.budget_usd,
        given.total_budget_ms, given.network_budget_ms, given.hop_budget, given.trace_id,
        given.span_id, given.parent_span_id, given.trace_state, given.first_token_budget_ms,
        given.single_hop_budget_ms, given.latency_target, given.resolved_after, given.priority,
        tierline.next_queue_rank(given.tenant),
        CASE WHEN given.redo_of IS NOT NULL THEN tierline.version_for_another_try(given.redo_of)
             WHEN canary.takes_it THEN canary.version
             ELSE (SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1) END)
    ON CONFLICT DO NOTHING;
    IF FOUND THEN
        PERFORM tierline.add_event(given.id, 'submitted');
        IF canary.id IS NOT NULL THEN
            INSERT INTO tierline.canary_tasks (task_id, canary_id, is_canary, share, read_at)
            VALUES (given.id, canary.id, canary.takes_it, canary.share, now() + canary.deadline);
        END IF;
        IF given.redo_of IS NOT NULL THEN
            PERFORM tierline.mark_redo(given.id, given.redo_of);
        END IF;
    END IF;
    RETURN (SELECT json_build_object('id', id, 'state', state, 'request_fingerprint', request_fingerprint)
            FROM (SELECT * FROM tierline.tasks WHERE id = given.id UNION ALL
                  SELECT * FROM tierline.tasks WHERE tenant = given.tenant AND key = given.key) t LIMIT 1);
END $$;

-- The version that a runner with p_versions, {name: [ascending versions]}, would run, or null.
-- A task that has not started may move up to a newer version; one that has started may not.
CREATE OR REPLACE FUNCTION tierline.runnable_version(task tierline.tasks, p_versions jsonb)
RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN p_versions -> task.workflow @> to_jsonb(task.workflow_version)
            THEN task.workflow_version
        WHEN NOT task.is_version_pinned
             AND (p_versions -> task.workflow ->> -1)::integer > task.workflow_version
            THEN (p_versions -> task.workflow ->> -1)::integer
    END
$$;

-- Returns the task, or null. If the answer is lost, the runner's renewals find it and hand it back.
CREATE OR REPLACE FUNCTION tierline.claim_task(
    p_runner_id uuid, p_versions jsonb, p_lease interval, p_purpose text DEFAULT NULL
) RETURNS json LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET enable_sort = off AS $$
DECLARE
    task tierline.tasks;
    urgent tierline.tasks;
BEGIN
    IF p_purpose = 'eval' THEN
        -- Apart, so that its index spares it production's backlog.
        SELECT * INTO task FROM tierline.tasks t
        WHERE state = 'queued' AND purpose = 'eval' AND tierline.runnable_version(t, p_versions) IS NOT NULL
          AND (SELECT true FROM tierline.tasks u
               WHERE u.state = 'queued' AND u.tenant = t.tenant AND u.priority > t.priority
                 AND u.purpose = 'serve' AND tierline.runnable_version(u, p_versions) IS NOT NULL
               ORDER BY u.priority DESC LIMIT 1) IS NULL
        ORDER BY queue_rank LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    ELSE
        SELECT * INTO task FROM tierline.tasks t
        WHERE state = 'queued' AND (purpose = p_purpose) IS NOT FALSE
          AND tierline.runnable_version(t, p_versions) IS NOT NULL
        ORDER BY queue_rank, priority DESC LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    -- The turn is the tenant's, and goes to its most urgent task; the two swap places.
    SELECT * INTO urgent FROM tierline.tasks t
    WHERE state = 'queued' AND tenant = task.tenant AND priority > task.priority
      AND task.queue_rank > 0 AND (purpose = p_purpose) IS NOT FALSE
      AND tierline.runnable_version(t, p_versions) IS NOT NULL
    ORDER BY priority DESC, queue_rank LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE tierline.tasks SET queue_rank = urgent.queue_rank WHERE id = task.id;
        task := urgent;
    END IF;
    PERFORM tierline.add_span(task, 'queue', task.due_at, jsonb_build_object('tierline.run', task.fence + 1));
    UPDATE tierline.tasks SET
        state = 'running', runner_id = p_runner_id, fence = fence + 1,
        lease_expires_at = now() + p_lease,
        workflow_version = tierline.runnable_version(task, p_versions), is_version_pinned = true,
        queued_ms = queued_ms + tierline.elapsed_ms(due_at, now()), due_at = NULL, queue_rank = 0
    WHERE id = task.id RETURNING * INTO task;
    PERFORM tierline.add_event(task.id, 'started');
    RETURN row_to_json(task);
END $$;

-- Locks the task, and says whether the run with this fence still owns it.
CREATE OR REPLACE FUNCTION tierline.lock_owned_task(p_task_id uuid, p_fence integer)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT fence = p_fence AND state = 'running'
            FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE);
END $$;

-- The caller holds the task's lock.
CREATE OR REPLACE FUNCTION tierline.end_task(p_task_id uuid, p_state text, p_error text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task tierline.tasks;
BEGIN
    UPDATE tierline.tasks SET
        queued_ms = queued_ms
            + CASE WHEN state = 'queued' THEN tierline.elapsed_ms(due_at, now()) ELSE 0 END,
        waited_ms = waited_ms + tierline.elapsed_ms(parked_at, now()), parked_at = NULL,
        state = p_state, error = p_error, finished_at = clock_timestamp(),
        due_at = NULL, runner_id = NULL, lease_expires_at = NULL
    WHERE id = p_task_id RETURNING * INTO task;
    INSERT INTO tierline.spans
        (trace_id, span_id, parent_span_id, task_id, name, kind, status, started_at, ended_at, attributes)
    VALUES (task.trace_id, task.span_id, task.parent_span_id, task.id,
            'invoke_workflow ' || task.workflow, 'INTERNAL',
            CASE WHEN p_state = 'completed' THEN 'OK' ELSE 'ERROR' END,
            task.submitted_at, task.finished_at,
            jsonb_build_object('gen_ai.operation.name', 'invoke_workflow',
                               'gen_ai.workflow.name', task.workflow, 'tierline.task.id', task.id,
                               'tierline.tenant', task.tenant, 'tierline.feature', task.feature,
                               'tierline.policy.version', task.policy_version))
    ON CONFLICT (trace_id, span_id) DO UPDATE
        SET status = excluded.status, ended_at = excluded.ended_at;
    PERFORM tierline.refresh_outcome(task.id);
    IF tierline.has_latency_budget(task) THEN
        PERFORM tierline.add_event(task.id, 'breach', value)
        FROM jsonb_array_elements(tierline.breaches_of(task.id));
    END IF;
    PERFORM tierline.announce(
        task.id, p_state, json_build_object('output', task.output, 'error', p_error),
        jsonb_build_object('error', p_error,
                           'outcome', (SELECT outcome FROM tierline.tasks WHERE id = task.id)));
END $$;

CREATE OR REPLACE FUNCTION tierline.finish_task(
    p_task_id uuid, p_fence integer, p_output json DEFAULT NULL, p_resolved boolean DEFAULT NULL,
    p_value_usd numeric DEFAULT NULL, p_error text DEFAULT NULL, p_traceback text DEFAULT NULL,
    p_steps_at_fault uuid[] DEFAULT NULL, p_answer_step_id uuid DEFAULT NULL
) RETURNS void LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    IF tierline.lock_owned_task(p_task_id, p_fence) THEN
        UPDATE tierline.tasks SET output = p_output, own_resolved = p_resolved,
            own_value_usd = p_value_usd, traceback = p_traceback, steps_at_fault = p_steps_at_fault,
            answer_step_id = p_answer_step_id
        WHERE id = p_task_id;
        PERFORM tierline.end_task(
            p_task_id, CASE WHEN p_error IS NULL THEN 'completed' ELSE 'failed' END, p_error);
    END IF;
END $$;

-- The caller holds the task's lock. Time since the task's last event counts as queue time.
CREATE OR REPLACE FUNCTION tierline.requeue_task(p_task_id uuid, p_why text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.tasks SET state = 'queued', runner_id = NULL, lease_expires_at = NULL,
        due_at = (SELECT max(at) FROM tierline.events WHERE task_id = p_task_id)
    WHERE id = p_task_id;
    PERFORM tierline.add_event(p_task_id, 'requeued', jsonb_build_object('reason', p_why));
END $$;

CREATE OR REPLACE FUNCTION tierline.release_task(p_task_id uuid, p_fence integer, p_why text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF tierline.lock_owned_task(p_task_id, p_fence) THEN
        PERFORM tierline.requeue_task(p_task_id, p_why);
    END IF;
END $$;

-- `crashes` counts lapses since the task last finished a step. Past half of the most, a lapse counts
-- only if that run had its runner to itself: a task that awaits its turn has done nothing.
CREATE OR REPLACE FUNCTION tierline.requeue_lapsed_tasks(p_most_crashes integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task record;
BEGIN
    FOR task IN SELECT id, crashes FROM tierline.tasks
                WHERE state = 'running' AND lease_expires_at < now()
                FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        IF task.crashes < p_most_crashes / 2 OR (
            SELECT type = 'alone' FROM tierline.events
            WHERE task_id = task.id AND type IN ('started', 'alone') ORDER BY id DESC LIMIT 1)
        THEN
            UPDATE tierline.tasks SET crashes = crashes + 1 WHERE id = task.id
            RETURNING crashes INTO task.crashes;
        END IF;
        IF task.crashes >= p_most_crashes THEN
            PERFORM tierline.end_task(task.id, 'failed', format(
                'RunnerCrashed: this task killed or hung its runner %s times at the same point, '
                'also when run alone; see the runner''s log, mend the cause and run `tierline retry`',
                task.crashes));
        ELSE
            PERFORM tierline.requeue_task(task.id, 'its runner was lost');
        END IF;
    END LOOP;
END $$;

-- Returns the state that the task was in, or null if there is no such task.
CREATE OR REPLACE FUNCTION tierline.cancel_task(p_task_id uuid) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    was text;
BEGIN
    SELECT state INTO was FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    IF was IN ('queued', 'running', 'waiting') THEN
        PERFORM tierline.end_task(p_task_id, 'cancelled', NULL);
    END IF;
    RETURN was;
END $$;

-- Whether two scopes, such as 3[17]/ and 3[4]/1[0]/, lie in different branches of one map.
CREATE OR REPLACE FUNCTION tierline.run_side_by_side(one text, other text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce((
        SELECT split_part(a, '[', 1) = split_part(b, '[', 1)
        FROM unnest(string_to_array(one, '/'), string_to_array(other, '/')) WITH ORDINALITY part(a, b, depth)
        WHERE a <> b ORDER BY depth LIMIT 1), false)
$$;

-- A cancelled task's call goes on to its end. A retry waits for it, and so keeps its result where it
-- would otherwise make the same call beside it.
CREATE OR REPLACE FUNCTION tierline.has_call_in_flight(p_task_id uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tierline.attempts WHERE task_id = p_task_id AND state = 'open'
                   AND purpose <> 'audit');
END $$;

-- With p_fresh_version, every step is set aside and the task starts again on that version.
-- Returns as cancel_task does, or `gone` for a task that has no content left to run on.
CREATE OR REPLACE FUNCTION tierline.retry_task(p_task_id uuid, p_fresh_version integer, p_budget_usd numeric)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    task tierline.tasks;
BEGIN
    SELECT * INTO task FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    IF NOT FOUND OR task.state NOT IN ('failed', 'cancelled') THEN
        RETURN task.state;
    ELSIF task.content_gone_at IS NOT NULL THEN
        RETURN 'gone';
    END IF;
    -- A failure that a successful step followed was caught, and stands, unless the task ended on it.
    -- The others are forgotten, with whatever began after them and so may follow from them.
    WITH forgotten AS (
        SELECT id, scope, finished_at FROM tierline.steps failed
        WHERE task_id = task.id AND NOT superseded AND error IS NOT NULL
          AND (id = ANY (task.steps_at_fault) OR NOT EXISTS (
            SELECT FROM tierline.steps later
            WHERE later.task_id = task.id AND NOT later.superseded AND later.error IS NULL
              AND later.kind <> 'map' AND later.finished_at IS NOT NULL
              AND later.started_at >= failed.finished_at
              AND NOT tierline.run_side_by_side(later.scope, failed.scope))))
    UPDATE tierline.steps s SET superseded = true
    WHERE task_id = task.id AND NOT superseded AND (p_fresh_version IS NOT NULL OR EXISTS (
        SELECT FROM forgotten WHERE id = s.id OR s.started_at >= forgotten.finished_at
            AND NOT tierline.run_side_by_side(s.scope, forgotten.scope)));
    -- A fresh start reads the task's signals again. A person's answer was to the old draft.
    UPDATE tierline.signals SET taken_by = NULL WHERE task_id = task.id AND taken_by IN (
        SELECT id FROM tierline.steps WHERE task_id = task.id AND superseded AND kind = 'wait');
    UPDATE tierline.tasks SET
        state = 'queued', due_at = now(), queue_rank = tierline.next_queue_rank(tenant),
        waited_ms = waited_ms + tierline.elapsed_ms(finished_at, now()), finished_at = NULL,
        error = NULL, traceback = NULL, steps_at_fault = NULL, crashes = 0,
        output_gone_at = NULL, spans_gone_at = NULL,
        budget_usd = coalesce(p_budget_usd, budget_usd),
        workflow_version = coalesce(p_fresh_version, workflow_version),
        is_version_pinned = is_version_pinned AND p_fresh_version IS NULL,
        -- What a bad canary failed would only fail again under it.
        policy_version = CASE
            WHEN purpose = 'serve' AND (p_fresh_version IS NOT NULL OR tierline.has_withdrawn_version(task))
            THEN tierline.version_for_another_try(task.id) ELSE policy_version END
    WHERE id = task.id;
    UPDATE tierline.tasks SET state = 'waiting', parked_at = clock_timestamp()
    WHERE id = task.id AND tierline.has_call_in_flight(id);
    PERFORM tierline.refresh_outcome(task.id);
    PERFORM tierline.add_event(task.id, 'retried');
    RETURN task.state;
END $$;

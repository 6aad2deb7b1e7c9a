-- Steps and their attempts. Each function may be repeated after a lost reply, to the same effect.
-- tasks.sql says why some have planner settings.

-- Returns whether the step is new.
CREATE OR REPLACE FUNCTION tierline.begin_step(
    p_task_id uuid, p_step jsonb, p_request json, p_wake_at timestamptz DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    is_new boolean;
BEGIN
    INSERT INTO tierline.steps (id, task_id, scope, position, name, path, kind, fingerprint,
                                prompt_fingerprint, facts, decision, request, wake_at)
    SELECT id, p_task_id, scope, position, name, path, kind, fingerprint,
           prompt_fingerprint, facts, decision, p_request, p_wake_at
    FROM jsonb_populate_record(NULL::tierline.steps, p_step)
    ON CONFLICT (id) DO NOTHING;
    is_new := FOUND;
    IF is_new AND p_step #> '{facts,redacted_from}' <> '[]' THEN
        PERFORM tierline.add_event(p_task_id, 'redacted', jsonb_build_object(
            'step', p_step -> 'path', 'of', p_step #> '{facts,redacted_from}',
            'to', p_step #> '{facts,data_class}'));
    END IF;
    RETURN is_new;
END $$;

-- Whether a task has got past whatever lost it its last runner. Where steps run side by side, the
-- end of one shows little: another may still be about to kill this runner too.
CREATE OR REPLACE FUNCTION tierline.is_past_its_crash(p_task_id uuid, p_finished_scope text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    run_began_at timestamptz := (
        SELECT at FROM tierline.events WHERE task_id = p_task_id AND type = 'started'
        ORDER BY id DESC LIMIT 1);
BEGIN
    -- A branch's own code leaves no record, so it is given time to strike again.
    IF p_finished_scope <> '' AND run_began_at > now() - interval '1 minute' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM tierline.attempts a, LATERAL (
            SELECT finished_at, superseded FROM tierline.steps WHERE id = a.step_id OFFSET 0) s
        WHERE a.task_id = p_task_id AND a.state IN ('open', 'lost') AND a.started_at < run_began_at
          AND s.finished_at IS NULL AND NOT s.superseded);
END $$;

CREATE OR REPLACE FUNCTION tierline.finish_step(p_task_id uuid, p_step_id uuid, p_result json, p_error jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    step record;
BEGIN
    UPDATE tierline.steps SET result = p_result, error = p_error, finished_at = now()
    WHERE id = p_step_id AND finished_at IS NULL RETURNING path, scope INTO step;
    IF FOUND THEN
        UPDATE tierline.tasks SET crashes = 0
        WHERE id = p_task_id AND CASE WHEN crashes > 0 THEN tierline.is_past_its_crash(id, step.scope) END;
        IF p_error IS NOT NULL THEN
            PERFORM tierline.add_event(p_task_id, 'step_failed',
                jsonb_build_object('step', step.path, 'error', p_error ->> 'message'));
        END IF;
    END IF;
END $$;

-- Writes a step that has no attempt to write it, finished if it has a result. False when
-- the run no longer owns the task.
CREATE OR REPLACE FUNCTION tierline.write_step(
    p_task_id uuid, p_fence integer, p_step jsonb, p_request json, p_result json, p_error jsonb
) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
BEGIN
    IF NOT tierline.lock_owned_task(p_task_id, p_fence) THEN
        RETURN false;
    END IF;
    PERFORM tierline.begin_step(p_task_id, p_step, p_request);
    IF p_result IS NOT NULL THEN
        PERFORM tierline.finish_step(p_task_id, (p_step ->> 'id')::uuid, p_result, p_error);
    END IF;
    RETURN true;
END $$;

-- Returns what `admit` or `hold` does, a refusal with its `hold_usd`, or {status: fenced}.
CREATE OR REPLACE FUNCTION tierline.open_attempt(
    p_task_id uuid, p_fence integer, p_step jsonb, p_request json, p_attempt jsonb,
    p_lifetime interval
) RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
DECLARE
    task tierline.tasks;
    given tierline.attempts := jsonb_populate_record(NULL::tierline.attempts, p_attempt);
    answer jsonb;
    fee_usd numeric;
BEGIN
    SELECT * INTO STRICT task FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    IF task.fence <> p_fence OR task.state <> 'running' THEN
        RETURN '{"status": "fenced"}';
    END IF;
    IF EXISTS (SELECT FROM tierline.attempts WHERE id = given.id) THEN
        RETURN '{"status": "held"}';
    END IF;
    IF given.tier IS NOT NULL THEN
        answer := tierline.admit(given.tier, p_attempt -> 'admission');
    ELSIF given.tool IS NOT NULL THEN
        given.declared_usd := given.hold_usd;
        fee_usd := tierline.highest_fee(task, given);
        given.hold_usd := greatest(given.hold_usd, fee_usd);
        IF given.hold_usd = 0 THEN
            given.charge_if_lost := NULL;
            IF fee_usd IS NULL AND tierline.awaits_first_fee(task, given) THEN
                RETURN '{"status": "busy"}';
            END IF;
        END IF;
    END IF;
    answer := coalesce(answer, tierline.hold(task, given.hold_usd, given.is_overflow));
    IF answer ->> 'status' <> 'held' THEN
        IF task.purpose = 'eval' THEN
            PERFORM tierline.note_eval_refusal(task.id, answer);
        END IF;
        RETURN answer || jsonb_build_object('hold_usd', given.hold_usd::text);
    END IF;
    PERFORM tierline.begin_step(task.id, p_step, p_request);
    INSERT INTO tierline.attempts (
        id, task_id, step_id, runner_id, reason, tier, provider, model, region, hold_usd,
        held_account_ids, charge_if_lost, span_id, span_name, on_critical_path, role, is_overflow,
        machine, from_region, estimated_tokens, admitted_tokens, deadline_at, purpose, tool, declared_usd)
    VALUES (
        given.id, task.id, (p_step ->> 'id')::uuid, task.runner_id, given.reason, given.tier,
        given.provider, given.model, given.region, given.hold_usd,
        ARRAY(SELECT jsonb_array_elements_text(answer -> 'account_ids')::bigint),
        given.charge_if_lost, given.span_id, given.span_name, given.on_critical_path,
        given.role, given.is_overflow, given.machine, given.from_region, given.estimated_tokens,
        (p_attempt #>> '{admission,tokens}')::bigint, now() + p_lifetime,
        CASE WHEN (p_attempt -> 'is_audit')::boolean THEN 'audit' ELSE task.purpose END,
        given.tool, given.declared_usd);
    PERFORM tierline.add_event(task.id, 'attempt_started', jsonb_build_object(
        'attempt_id', given.id, 'step', p_step ->> 'path', 'tier', given.tier, 'reason', given.reason,
        'role', nullif(given.role, 'answer'),
        'purpose', CASE WHEN (p_attempt -> 'is_audit')::boolean THEN 'audit' END));
    RETURN answer;
END $$;

-- Charges an attempt and writes its span. The caller holds the task's lock.
CREATE OR REPLACE FUNCTION tierline.close_attempt(
    task tierline.tasks, attempt tierline.attempts, p_charge jsonb, p_span jsonb, p_event jsonb
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cost_usd numeric := tierline.charge_attempt(
        task, attempt, p_charge, p_event ->> 'state' NOT IN ('failed', 'lost'));
BEGIN
    INSERT INTO tierline.spans (trace_id, span_id, parent_span_id, task_id, name, kind, status,
                                started_at, ended_at, attributes, content)
    SELECT task.trace_id, attempt.span_id, task.span_id, task.id, attempt.span_name, kind, status,
           started_at, ended_at, attributes || jsonb_build_object('tierline.cost_usd', cost_usd::text),
           content
    FROM jsonb_populate_record(NULL::tierline.spans, p_span)
    UNION ALL
    SELECT task.trace_id, span_id, parent_span_id, task.id, name, kind, status, started_at, ended_at,
           attributes, content
    FROM jsonb_populate_recordset(NULL::tierline.spans, p_span -> 'inner')
    ON CONFLICT (trace_id, span_id) DO UPDATE SET
        kind = excluded.kind, status = excluded.status, started_at = excluded.started_at,
        ended_at = excluded.ended_at, attributes = excluded.attributes, content = excluded.content,
        task_id = excluded.task_id, is_own = true;
    PERFORM tierline.add_event(task.id, 'attempt_finished', p_event || jsonb_build_object(
        'attempt_id', attempt.id, 'step', (SELECT path FROM tierline.steps WHERE id = attempt.step_id),
        'tier', attempt.tier, 'cost_usd', cost_usd::text));
END $$;

-- So that a step's plan costs the same however many came before it.
CREATE OR REPLACE FUNCTION tierline.lengthen_path(task tierline.tasks, p_network_ms double precision, p_hops bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(task.network_budget_ms, task.hop_budget) IS NOT NULL THEN
        UPDATE tierline.tasks SET path_network_ms = path_network_ms + coalesce(p_network_ms, 0),
            path_hops = path_hops + coalesce(p_hops, 0)
        WHERE id = task.id;
    END IF;
END $$;

-- The fence guards the journal, never the money: a run that another has replaced is still charged,
-- and only its step's result is dropped. Returns whether the run still owns the task.
CREATE OR REPLACE FUNCTION tierline.settle_attempt(
    p_task_id uuid, p_fence integer, p_settled jsonb, p_answer json, p_charge jsonb, p_span jsonb,
    p_tier_identity jsonb, p_ends_step boolean, p_result json, p_error jsonb
) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
DECLARE
    task tierline.tasks;
    attempt tierline.attempts;
    given tierline.attempts := jsonb_populate_record(NULL::tierline.attempts, p_settled);
    is_owner boolean;
BEGIN
    SELECT * INTO STRICT task FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    is_owner := task.fence = p_fence AND task.state = 'running';
    SELECT * INTO STRICT attempt FROM tierline.attempts WHERE id = given.id;
    IF attempt.state NOT IN ('open', 'lost') THEN
        RETURN is_owner;
    END IF;
    UPDATE tierline.attempts SET
        state = given.state, tier_fingerprint = given.tier_fingerprint, answer = p_answer,
        score = given.score, check_passed = given.check_passed, problem = given.problem,
        rejection = given.rejection,
        error_code = given.error_code, input_tokens = given.input_tokens,
        cached_input_tokens = given.cached_input_tokens, output_tokens = given.output_tokens,
        queue_ms = given.queue_ms, network_ms = given.network_ms,
        network_estimated = given.network_estimated, inference_ms = given.inference_ms,
        tool_ms = given.tool_ms, first_token_ms = given.first_token_ms, hops = given.hops,
        bytes_sent = given.bytes_sent,
        on_critical_path = on_critical_path AND is_owner,
        charge_if_lost = NULL, finished_at = now()
    WHERE id = attempt.id;
    IF attempt.on_critical_path AND is_owner THEN
        PERFORM tierline.lengthen_path(task, given.network_ms, given.hops);
    END IF;
    attempt.tier_fingerprint := given.tier_fingerprint;
    -- Not the time of this settle, which a slow check or a frozen runner puts off.
    attempt.finished_at := least(now(), attempt.started_at
        + (given.queue_ms + given.network_ms + given.inference_ms) * interval '1 ms');
    IF p_tier_identity IS NOT NULL THEN
        INSERT INTO tierline.tier_fingerprints (fingerprint, identity)
        VALUES (given.tier_fingerprint, p_tier_identity) ON CONFLICT DO NOTHING;
    END IF;
    -- A call that was given up for lost says more of its runner's link than of the tier.
    IF attempt.state = 'open' AND (given.state <> 'failed' AND attempt.tier IS NOT NULL
                                   OR (p_settled -> 'is_tiers_fault')::boolean) THEN
        PERFORM tierline.note_health(attempt.tier, given.state = 'failed');
    END IF;
    IF task.fence = p_fence AND given.state = 'rejected' AND attempt.purpose <> 'audit' THEN
        UPDATE tierline.steps SET escalated = true WHERE id = attempt.step_id;
    END IF;
    PERFORM tierline.close_attempt(task, attempt, p_charge, p_span,
        jsonb_build_object('state', given.state, 'problem', given.problem));
    -- Until another run has claimed the task, as after a cancel, the result is safe to keep.
    IF task.fence = p_fence AND p_ends_step THEN
        PERFORM tierline.finish_step(task.id, attempt.step_id, p_result, p_error);
    END IF;
    RETURN is_owner;
END $$;

-- A judge's ruling on an answer that was settled as `judging`. With no problem, it ends the step.
CREATE OR REPLACE FUNCTION tierline.conclude_attempt(
    p_task_id uuid, p_fence integer, p_attempt_id uuid, p_rejection text, p_problem text,
    p_result json
) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
DECLARE
    attempt tierline.attempts;
BEGIN
    IF NOT tierline.lock_owned_task(p_task_id, p_fence) THEN
        RETURN false;
    END IF;
    UPDATE tierline.attempts SET rejection = p_rejection, problem = p_problem,
        state = CASE WHEN p_problem IS NULL THEN 'accepted' ELSE 'rejected' END
    WHERE id = p_attempt_id AND state = 'judging' RETURNING * INTO attempt;
    IF NOT FOUND THEN
        RETURN true;
    END IF;
    PERFORM tierline.add_event(p_task_id, 'attempt_judged', jsonb_build_object(
        'attempt_id', attempt.id, 'step', (SELECT path FROM tierline.steps WHERE id = attempt.step_id),
        'state', attempt.state, 'problem', p_problem));
    IF p_problem IS NULL THEN
        PERFORM tierline.finish_step(p_task_id, attempt.step_id, p_result, NULL);
    ELSE
        UPDATE tierline.steps SET escalated = true WHERE id = attempt.step_id;
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION tierline.mark_critical(p_task_id uuid, p_fence integer, p_attempt_ids uuid[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    added record;
BEGIN
    IF tierline.lock_owned_task(p_task_id, p_fence) THEN
        WITH marked AS (
            UPDATE tierline.attempts SET on_critical_path = true
            WHERE id = ANY (p_attempt_ids) AND NOT on_critical_path RETURNING network_ms, hops)
        SELECT sum(network_ms) AS network_ms, sum(hops) AS hops INTO added FROM marked;
        PERFORM tierline.lengthen_path(t, added.network_ms, added.hops)
        FROM tierline.tasks t WHERE id = p_task_id;
    END IF;
END $$;

-- Turns an orphaned hold into an estimated charge.
CREATE OR REPLACE FUNCTION tierline.abandon_attempt(p_attempt_id uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task tierline.tasks;
    attempt tierline.attempts;
    why constant text := 'its runner was lost before the answer came';
BEGIN
    SELECT * INTO STRICT task FROM tierline.tasks
    WHERE id = (SELECT task_id FROM tierline.attempts WHERE id = p_attempt_id) FOR NO KEY UPDATE;
    SELECT * INTO attempt FROM tierline.attempts WHERE id = p_attempt_id AND state = 'open';
    IF NOT FOUND THEN
        RETURN;
    END IF;
    UPDATE tierline.attempts SET state = 'lost', problem = why, finished_at = now()
    WHERE id = attempt.id;
    PERFORM tierline.close_attempt(task, attempt, attempt.charge_if_lost,
        jsonb_build_object('kind', 'INTERNAL', 'status', 'ERROR', 'started_at', attempt.started_at,
                           'ended_at', now(), 'attributes', '{"error.type": "lost"}'::jsonb),
        jsonb_build_object('state', 'lost', 'problem', why));
END $$;

-- A tool that names its own fee does so only once it has run. So each call holds the highest fee that
-- the tool has reported, where that is more than it declares. A new declaration starts afresh.

ALTER TABLE tierline.attempts ADD tool text, ADD declared_usd numeric;

CREATE TABLE tierline.tool_fees (
    tool text NOT NULL,
    declared_usd numeric NOT NULL,
    -- So that one tenant's dear call does not stop another's cheap ones.
    tenant text NOT NULL,
    highest_usd numeric NOT NULL,
    PRIMARY KEY (tool, declared_usd, tenant)
);

CREATE FUNCTION tierline.note_fee(task tierline.tasks, attempt tierline.attempts, p_usd numeric)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Looks first, since an upsert locks its row even when it changes nothing.
    INSERT INTO tierline.tool_fees AS known
    SELECT attempt.tool, attempt.declared_usd, task.tenant, p_usd WHERE NOT EXISTS (
        SELECT FROM tierline.tool_fees
        WHERE (tool, declared_usd, tenant) = (attempt.tool, attempt.declared_usd, task.tenant)
          AND highest_usd >= p_usd)
    ON CONFLICT (tool, declared_usd, tenant)
    DO UPDATE SET highest_usd = greatest(known.highest_usd, excluded.highest_usd);
END $$;

-- For a tenant's first call, the lowest of the others'. Null if no call has ended yet.
CREATE FUNCTION tierline.highest_fee(task tierline.tasks, attempt tierline.attempts)
RETURNS numeric LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(
        (SELECT highest_usd FROM tierline.tool_fees
         WHERE (tool, declared_usd, tenant) = (attempt.tool, attempt.declared_usd, task.tenant)),
        (SELECT min(highest_usd) FROM tierline.tool_fees
         WHERE (tool, declared_usd) = (attempt.tool, attempt.declared_usd)));
END $$;

-- Under a cap, a new tool's calls let one go ahead. Not for long: it may be waiting for them.
CREATE FUNCTION tierline.awaits_first_fee(task tierline.tasks, attempt tierline.attempts)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF task.budget_usd IS NULL AND NOT EXISTS (SELECT FROM tierline.caps_on(task, false)) THEN
        RETURN false;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtextextended('tierline.tool ' || attempt.tool, 0));
    RETURN tierline.highest_fee(task, attempt) IS NOT NULL OR (
        SELECT min(started_at) > now() - interval '10 seconds' FROM tierline.attempts
        WHERE state = 'open' AND tool = attempt.tool) IS TRUE;
END $$;

-- Returns what `admit` or `hold` does, a refusal with its `hold_usd`, or {status: fenced}.
CREATE OR REPLACE FUNCTION tierline.open_attempt(
    p_task_id uuid, p_fence integer, p_step jsonb, p_request json, p_attempt jsonb,
    p_lifetime interval
) RETURNS jsonb LANGUAGE plpgsql AS $$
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

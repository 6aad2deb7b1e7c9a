-- Holds and charges. Callers hold the task's lock.
-- tasks.sql says why `allowance` has planner settings.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON tierline.charges
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.refuse_change();

-- What a task has left: {usd, total_ms, network_ms, hops}, each null where it has no limit.
-- p_trail is the attempts of the asking branch, which are not yet known to be critical.
CREATE OR REPLACE FUNCTION tierline.allowance(p_task_id uuid, p_trail uuid[])
RETURNS jsonb LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off AS $$
DECLARE
    task tierline.tasks;
BEGIN
    SELECT * INTO STRICT task FROM tierline.tasks WHERE id = p_task_id;
    RETURN (
        SELECT jsonb_build_object(
            'usd', least(task.budget_usd - task.spent_usd, (
                SELECT min(usd - (tierline.read_account((tierline.account_for(cap)).id)).spent_usd)
                FROM tierline.caps_on(task, false)))::text,
            'total_ms', task.total_budget_ms + task.waited_ms
                - tierline.elapsed_ms(task.submitted_at, now()),
            'network_ms', task.network_budget_ms - task.path_network_ms - coalesce(sum(network_ms), 0),
            'hops', task.hop_budget - task.path_hops - coalesce(sum(hops), 0))
        FROM tierline.attempts WHERE id = ANY (p_trail) AND NOT on_critical_path);
END $$;

-- Holds p_usd against the task's budget and every cap, or against none.
-- Returns {status: held, account_ids}, {status: busy} or
-- {status: exceeded, cap, left_usd}, with caps_version unless it is the task's own budget.
CREATE OR REPLACE FUNCTION tierline.hold(task tierline.tasks, p_usd numeric, p_is_overflow boolean)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    left_usd numeric := task.budget_usd - task.spent_usd;
    refusal jsonb := CASE WHEN p_usd > left_usd - task.held_usd THEN '{"status": "busy"}'::jsonb END;
    own_part integer := tierline.own_part();
    account_ids bigint[] := '{}';
    due record;
    fits boolean;
    answer jsonb;
BEGIN
    IF p_usd = 0 THEN
        RETURN '{"status": "held", "account_ids": []}';
    END IF;
    IF p_usd > left_usd THEN
        RETURN jsonb_build_object('status', 'exceeded', 'left_usd', left_usd::text,
            'cap', format('the task''s budget of $%s', task.budget_usd));
    END IF;
    -- Of two caps that share an account, the lower one binds.
    FOR due IN SELECT DISTINCT ON (a.id) a.id, a.lent_under, cap, caps_version
               FROM tierline.caps_on(task, p_is_overflow), tierline.account_for(cap) a,
                    (SELECT caps_version FROM tierline.settings) s
               ORDER BY a.id, usd
    LOOP
        -- The condition is on a copy. Postgres keeps the lock of a row that fails a recheck, and to
        -- go on from there to every part could deadlock.
        UPDATE tierline.account_parts p SET held_usd = p.held_usd + p_usd
        FROM tierline.account_parts seen
        WHERE (p.account_id, p.part, seen.account_id, seen.part) = (due.id, own_part, due.id, own_part)
          AND seen.held_usd + seen.spent_usd + p_usd < seen.lent_usd AND due.lent_under = due.caps_version
        RETURNING p.held_usd + p.spent_usd < p.lent_usd INTO fits;
        answer := CASE WHEN fits IS NULL
                       THEN tierline.hold_exactly(task, due.id, due.cap, p_usd, due.caps_version)
                       WHEN NOT fits THEN '{"status": "busy"}' END;
        IF fits IS NOT NULL OR answer IS NULL THEN
            account_ids := account_ids || due.id;
        END IF;
        refusal := coalesce(answer, refusal);
        EXIT WHEN answer ->> 'status' = 'exceeded';
    END LOOP;
    IF refusal IS NOT NULL THEN
        UPDATE tierline.account_parts SET held_usd = held_usd - p_usd
        WHERE account_id = ANY (account_ids) AND part = own_part;
        RETURN refusal;
    END IF;
    UPDATE tierline.tasks SET held_usd = held_usd + p_usd WHERE id = task.id;
    RETURN jsonb_build_object('status', 'held', 'account_ids', account_ids);
END $$;

-- Releases an open attempt's hold and posts p_charge, which is null for a free attempt.
-- For an attempt already charged as lost, posts the difference as a correction.
-- Returns the cost that the attempt now stands at.
CREATE OR REPLACE FUNCTION tierline.charge_attempt(
    task tierline.tasks, attempt tierline.attempts, p_charge jsonb, p_was_answered boolean
) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    charge tierline.charges := jsonb_populate_record(NULL::tierline.charges, p_charge);
    posted record;
    cost_usd numeric;
    freed_usd numeric := CASE WHEN attempt.state = 'open' THEN attempt.hold_usd ELSE 0 END;
    capped_usd numeric;
BEGIN
    IF charge.kind = 'hardware' AND charge.basis = 'estimated' THEN
        charge.cost_usd := round(charge.cost_usd * tierline.likely_share(attempt, charge.busy_ms), 12);
    END IF;
    IF attempt.tool IS NOT NULL AND (p_was_answered OR charge.basis = 'reported') THEN
        PERFORM tierline.note_fee(task, attempt, CASE WHEN charge.basis = 'reported' THEN charge.cost_usd ELSE 0 END);
    END IF;
    -- A tool whose fee was not heard is taken to have cost the most that it has.
    IF charge.kind = 'tool' AND charge.basis IN ('estimated', 'unpriced') THEN
        IF greatest(charge.cost_usd, attempt.hold_usd) > 0 THEN
            charge.basis := 'estimated';
            charge.cost_usd := greatest(charge.cost_usd, attempt.hold_usd);
        ELSIF charge.basis = 'estimated' THEN
            charge := NULL;
        END IF;
    END IF;
    cost_usd := trim_scale(coalesce(charge.cost_usd, 0));
    IF charge.kind IN ('model', 'tool') THEN
        charge.capped_usd := CASE
            WHEN charge.basis IN ('estimated', 'unpriced') AND (p_charge -> 'is_metered')::boolean IS NOT TRUE
            THEN greatest(cost_usd, attempt.hold_usd) ELSE cost_usd END;
    END IF;
    charge.over_hold := charge.capped_usd IS NOT NULL AND cost_usd > attempt.hold_usd;
    IF attempt.state = 'lost' THEN
        -- With any share of a machine, or release, that has been posted since.
        SELECT min(id) AS id, sum(c.cost_usd) AS cost_usd, sum(c.capped_usd) AS capped_usd,
               sum(busy_ms) AS busy_ms, sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens
        INTO posted FROM tierline.charges c WHERE task_id = task.id AND attempt_id = attempt.id;
        charge.corrects_id := posted.id;
    END IF;
    IF charge.corrects_id IS NOT NULL THEN
        charge.kind := 'correction';
        charge.basis := coalesce(nullif(charge.basis, 'unpriced'), 'computed');
        charge.capped_usd := coalesce(charge.capped_usd, 0) - posted.capped_usd;
        charge.cost_usd := cost_usd - posted.cost_usd;
        charge.busy_ms := coalesce(charge.busy_ms, posted.busy_ms * 0);
        charge.input_tokens := coalesce(charge.input_tokens, 0) - posted.input_tokens;
        charge.output_tokens := coalesce(charge.output_tokens, 0) - posted.output_tokens;
    END IF;
    IF charge.over_hold THEN
        PERFORM tierline.add_event(task.id, 'over_hold', jsonb_build_object(
            'tier', attempt.tier, 'hold_usd', attempt.hold_usd::text, 'cost_usd', cost_usd::text));
    END IF;
    IF charge.kind IS NOT NULL THEN
        INSERT INTO tierline.charges (
            corrects_id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier,
            provider, model, region, kind, basis, purpose, capped_usd, input_tokens, cached_input_tokens,
            cache_write_tokens, output_tokens, reasoning_tokens, price, cost_usd, incurred_at,
            trace_id, span_id, tier_fingerprint, is_overflow, over_hold, machine, busy_ms, busy_until,
            doubt)
        VALUES (
            charge.corrects_id, task.id, attempt.step_id, attempt.id, task.tenant, task.feature,
            task.workflow,
            (SELECT name FROM tierline.steps WHERE id = attempt.step_id), attempt.tier,
            attempt.provider, attempt.model, attempt.region, charge.kind, charge.basis,
            attempt.purpose, charge.capped_usd, charge.input_tokens, charge.cached_input_tokens,
            charge.cache_write_tokens, charge.output_tokens, charge.reasoning_tokens, charge.price,
            trim_scale(charge.cost_usd), attempt.started_at, task.trace_id, attempt.span_id,
            attempt.tier_fingerprint, attempt.is_overflow, charge.over_hold, attempt.machine,
            charge.busy_ms, CASE WHEN charge.busy_ms IS NOT NULL THEN attempt.finished_at END,
            CASE WHEN charge.basis IN ('estimated', 'unpriced') THEN charge.doubt END);
    END IF;

    capped_usd := coalesce(charge.capped_usd, 0);
    IF freed_usd = 0 AND capped_usd = 0 THEN
        RETURN cost_usd;
    END IF;
    UPDATE tierline.tasks SET held_usd = held_usd - freed_usd, spent_usd = spent_usd + capped_usd
    WHERE id = task.id;
    PERFORM tierline.settle_accounts(task, attempt, freed_usd, capped_usd);
    RETURN cost_usd;
END $$;

-- A tool that names its own fee does so only once it has run. So each call holds the highest fee that
-- the tool has reported, where that is more than it declares. A new declaration starts afresh.
CREATE OR REPLACE FUNCTION tierline.note_fee(task tierline.tasks, attempt tierline.attempts, p_usd numeric)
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
CREATE OR REPLACE FUNCTION tierline.highest_fee(task tierline.tasks, attempt tierline.attempts)
RETURNS numeric LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(
        (SELECT highest_usd FROM tierline.tool_fees
         WHERE (tool, declared_usd, tenant) = (attempt.tool, attempt.declared_usd, task.tenant)),
        (SELECT min(highest_usd) FROM tierline.tool_fees
         WHERE (tool, declared_usd) = (attempt.tool, attempt.declared_usd)));
END $$;

-- Under a cap, a new tool's calls let one go ahead. Not for long: it may be waiting for them.
CREATE OR REPLACE FUNCTION tierline.awaits_first_fee(task tierline.tasks, attempt tierline.attempts)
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

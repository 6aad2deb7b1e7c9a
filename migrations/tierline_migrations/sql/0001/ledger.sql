-- Holds and charges. Callers hold the task's lock.

-- What a task has left: {usd, total_ms, network_ms, hops}, each null where it has no limit.
-- p_trail is the attempts of the asking branch, which are not yet known to be critical.
CREATE FUNCTION tierline.allowance(p_task_id uuid, p_trail uuid[])
RETURNS jsonb LANGUAGE plpgsql AS $$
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
CREATE FUNCTION tierline.hold(task tierline.tasks, p_usd numeric, p_is_overflow boolean)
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
CREATE FUNCTION tierline.charge_attempt(
    task tierline.tasks, attempt tierline.attempts, p_charge jsonb, p_was_answered boolean
) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    charge tierline.charges := jsonb_populate_record(NULL::tierline.charges, p_charge);
    estimate tierline.charges;
    cost_usd numeric;
    freed_usd numeric := CASE WHEN attempt.state = 'open' THEN attempt.hold_usd ELSE 0 END;
    capped_usd numeric;
BEGIN
    IF charge.kind = 'hardware' AND charge.basis = 'estimated' THEN
        charge.cost_usd := round(charge.cost_usd * tierline.likely_share(attempt, charge.busy_ms), 12);
    END IF;
    cost_usd := trim_scale(coalesce(charge.cost_usd, 0));
    -- What an unfinished call was billed is unknown, so caps go on counting its worst case.
    IF charge.kind IN ('model', 'tool') THEN
        charge.capped_usd := CASE WHEN charge.basis = 'estimated' AND NOT p_was_answered
            THEN greatest(cost_usd, attempt.hold_usd) ELSE cost_usd END;
    END IF;
    charge.over_hold := charge.capped_usd IS NOT NULL AND cost_usd > attempt.hold_usd;
    IF attempt.state = 'lost' THEN
        SELECT * INTO estimate FROM tierline.charges
        WHERE task_id = task.id AND attempt_id = attempt.id AND corrects_id IS NULL;
    END IF;
    IF estimate.id IS NOT NULL THEN
        charge.kind := 'correction';
        charge.basis := coalesce(charge.basis, 'computed');
        charge.capped_usd := coalesce(charge.capped_usd, 0) - estimate.capped_usd;
        -- With any share of a machine that has been posted since.
        charge.cost_usd := cost_usd - (SELECT sum(c.cost_usd) FROM tierline.charges c
                                       WHERE task_id = task.id AND attempt_id = attempt.id);
        charge.busy_ms := coalesce(charge.busy_ms, estimate.busy_ms * 0);
        charge.input_tokens := coalesce(charge.input_tokens, 0) - estimate.input_tokens;
        charge.output_tokens := coalesce(charge.output_tokens, 0) - estimate.output_tokens;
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
            trace_id, span_id, tier_fingerprint, is_overflow, over_hold, machine, busy_ms, busy_until)
        VALUES (
            estimate.id, task.id, attempt.step_id, attempt.id, task.tenant, task.feature,
            task.workflow,
            (SELECT name FROM tierline.steps WHERE id = attempt.step_id), attempt.tier,
            attempt.provider, attempt.model, attempt.region, charge.kind, charge.basis,
            attempt.purpose, charge.capped_usd, charge.input_tokens, charge.cached_input_tokens,
            charge.cache_write_tokens, charge.output_tokens, charge.reasoning_tokens, charge.price,
            trim_scale(charge.cost_usd), attempt.started_at, task.trace_id, attempt.span_id,
            attempt.tier_fingerprint, attempt.is_overflow, charge.over_hold, attempt.machine,
            charge.busy_ms, CASE WHEN charge.busy_ms IS NOT NULL THEN attempt.finished_at END);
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

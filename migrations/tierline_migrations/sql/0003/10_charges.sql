-- A charge keeps its doubt, and caps count a call of unknown cost at its worst.

-- For the charges that SQL makes by itself.
CREATE FUNCTION tierline.give_doubt() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.doubt := CASE
        WHEN NEW.kind = 'human' AND NEW.basis = 'estimated' THEN 'the minutes are the step''s usual ones'
        WHEN NEW.kind = 'human' AND NEW.price ->> 'minutes' IS NULL THEN 'no minutes were given'
        WHEN NEW.kind = 'human' THEN 'the config had no `human_usd_per_hour`'
        WHEN NEW.machine IS NOT NULL THEN 'how long the machine worked on the call is not known'
        WHEN NEW.basis = 'unpriced' THEN 'no price is known for the call'
        ELSE 'what the call was billed is not known' END;
    RETURN NEW;
END $$;
CREATE TRIGGER give_doubt BEFORE INSERT ON tierline.charges FOR EACH ROW
    WHEN (NEW.basis IN ('estimated', 'unpriced') AND NEW.doubt IS NULL)
    EXECUTE FUNCTION tierline.give_doubt();

CREATE INDEX charges_doubtful ON tierline.charges (incurred_at) WHERE basis IN ('estimated', 'unpriced');
CREATE INDEX charges_corrections ON tierline.charges (corrects_id, id) WHERE corrects_id IS NOT NULL;

-- One row for each call or piece of work whose last charge is in doubt, with the sums of them all.
CREATE VIEW tierline.doubts AS
SELECT first_id AS charge_id, c.id AS row_id, task_id, attempt_id, tenant, feature, workflow, step, tier,
       basis, coalesce(doubt, 'no reason is on record') AS doubt, incurred_at,
       (SELECT trim_scale(sum(cost_usd)) FROM tierline.charges WHERE first_id IN (id, corrects_id)) AS cost_usd,
       (SELECT sum(capped_usd) FROM tierline.charges WHERE first_id IN (id, corrects_id)) AS capped_usd
FROM (SELECT *, coalesce(corrects_id, id) AS first_id FROM tierline.charges) c
WHERE basis IN ('estimated', 'unpriced')
  AND NOT EXISTS (SELECT FROM tierline.charges WHERE corrects_id = c.first_id AND id > c.id OFFSET 0);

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

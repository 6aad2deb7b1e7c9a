-- Charges that are estimated or unpriced. Caps count such a call at its worst, until it is released.

-- Why a charge is estimated or unpriced, for the charges that SQL makes by itself.
CREATE OR REPLACE FUNCTION tierline.give_doubt() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE OR REPLACE TRIGGER give_doubt BEFORE INSERT ON tierline.charges FOR EACH ROW
    WHEN (NEW.basis IN ('estimated', 'unpriced') AND NEW.doubt IS NULL)
    EXECUTE FUNCTION tierline.give_doubt();

-- One row for each call or piece of work whose last charge is in doubt, with the sums of them all.
CREATE OR REPLACE VIEW tierline.doubts AS
SELECT first_id AS charge_id, c.id AS row_id, task_id, attempt_id, tenant, feature, workflow, step, tier,
       basis, coalesce(doubt, 'no reason is on record') AS doubt, incurred_at,
       (SELECT trim_scale(sum(cost_usd)) FROM tierline.charges WHERE first_id IN (id, corrects_id)) AS cost_usd,
       (SELECT sum(capped_usd) FROM tierline.charges WHERE first_id IN (id, corrects_id)) AS capped_usd
FROM (SELECT *, coalesce(corrects_id, id) AS first_id FROM tierline.charges) c
WHERE basis IN ('estimated', 'unpriced')
  AND NOT EXISTS (SELECT FROM tierline.charges WHERE corrects_id = c.first_id AND id > c.id OFFSET 0);

-- A cap is spent + doubtful + left. Spent is the ledger's, some of it estimated. Doubtful is what caps
-- keep of holds beyond those estimates, so an account's `spent_usd` is the first two together.
-- Of each cap that has any, in its present period.
CREATE OR REPLACE VIEW tierline.cap_doubts AS
WITH sums AS MATERIALIZED (
    SELECT * FROM tierline.ledger_sums_now
    WHERE day >= current_date - 32 AND (estimated_usd <> 0 OR doubtful_usd <> 0))
SELECT description, trim_scale(sum(estimated_usd)) AS estimated_usd,
       trim_scale(sum(doubtful_usd)) AS doubtful_usd
FROM (SELECT DISTINCT cap ->> 'description' AS description, tenant, feature, workflow, is_overflow,
             date_trunc(cap ->> 'per', now() AT TIME ZONE tierline.timezone()) AS first_day
      FROM tierline.caps) c
JOIN sums s ON s.day >= c.first_day AND c.tenant IN ('', s.tenant) AND c.feature IN ('', s.feature)
           AND c.workflow IN ('', s.workflow) AND (s.is_overflow OR NOT c.is_overflow)
GROUP BY description;

-- Our own calls of which caps count an estimate or more. Unheard, if not one token came back.
CREATE OR REPLACE VIEW tierline.releasable AS
SELECT d.*, a.state IN ('failed', 'lost') AND a.first_token_ms IS NULL AS is_unheard
FROM tierline.doubts d JOIN tierline.attempts a ON a.id = d.attempt_id
WHERE d.basis = 'estimated' AND d.capped_usd > 0;

-- Makes caps count each of these calls at its estimate, and no longer at its worst. With p_is_unbilled,
-- one that gave no word of an answer is corrected to nothing. Returns {calls, freed_usd, credited_usd}.
CREATE OR REPLACE FUNCTION tierline.release_doubts(p_task_ids uuid[], p_charge_ids bigint[], p_is_unbilled boolean, p_note text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    due record;
    released bigint[] := '{}';
    freed_usd numeric := 0;
    credited_usd numeric := 0;
    account_ids bigint[];
    answer jsonb;
BEGIN
    -- Every lock first, in the order that calls take them.
    PERFORM FROM tierline.tasks WHERE id = ANY (p_task_ids) ORDER BY submitted_at DESC FOR NO KEY UPDATE;
    PERFORM pg_advisory_xact_lock_shared('tierline.caps'::regclass::bigint);
    account_ids := ARRAY(
        SELECT DISTINCT a.id FROM tierline.charges c JOIN tierline.accounts a
          ON a.tenant IN ('', c.tenant) AND a.feature IN ('', c.feature) AND a.workflow IN ('', c.workflow)
         AND a.ends_at > c.incurred_at AND a.starts_at <= c.incurred_at AND (c.is_overflow OR NOT a.is_overflow)
        WHERE c.id = ANY (p_charge_ids));
    PERFORM FROM tierline.account_parts WHERE account_id = ANY (account_ids)
    ORDER BY account_id, part FOR NO KEY UPDATE;

    FOR due IN
        SELECT r.charge_id, t AS task, a AS attempt, r.doubt, r.cost_usd,
               CASE WHEN p_is_unbilled AND is_unheard THEN r.capped_usd ELSE r.capped_usd - r.cost_usd END
                   AS freed_usd,
               -- A provider's bill that was posted since has already taken the estimate back.
               p_is_unbilled AND is_unheard AND NOT EXISTS (
                   SELECT FROM tierline.charges bill
                   WHERE task_id IS NULL AND kind = 'correction' AND provider = a.provider AND model = a.model
                     AND id > r.charge_id AND (incurred_at AT TIME ZONE tierline.timezone())::date
                                            = (r.incurred_at AT TIME ZONE tierline.timezone())::date)
                   AS is_credited
        FROM tierline.releasable r JOIN tierline.tasks t ON t.id = r.task_id
        JOIN tierline.attempts a ON a.id = r.attempt_id
        WHERE r.task_id = ANY (p_task_ids) AND r.charge_id = ANY (p_charge_ids) ORDER BY r.charge_id
    LOOP
        CONTINUE WHEN due.freed_usd = 0;
        INSERT INTO tierline.charges (
            corrects_id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier, tier_fingerprint,
            provider, model, region, purpose, is_overflow, incurred_at, trace_id, span_id, kind, capped_usd,
            basis, doubt, cost_usd, input_tokens, cached_input_tokens, output_tokens)
        SELECT id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier, tier_fingerprint,
               provider, model, region, purpose, is_overflow, incurred_at, trace_id, span_id, 'correction',
               -due.freed_usd, CASE WHEN due.is_credited THEN 'reported' ELSE 'estimated' END,
               CASE WHEN NOT due.is_credited THEN due.doubt END, trim_scale(sign * due.cost_usd),
               sign * input_tokens, sign * cached_input_tokens, sign * output_tokens
        FROM tierline.charges, (SELECT -due.is_credited::integer) taken_back (sign) WHERE id = due.charge_id;
        UPDATE tierline.tasks SET spent_usd = spent_usd - due.freed_usd WHERE id = (due.task).id;
        PERFORM tierline.settle_accounts(due.task, due.attempt, 0, -due.freed_usd);
        released := released || due.charge_id;
        freed_usd := freed_usd + due.freed_usd;
        credited_usd := credited_usd + due.cost_usd * due.is_credited::integer;
    END LOOP;

    answer := jsonb_build_object('calls', cardinality(released),
        'freed_usd', trim_scale(freed_usd)::text, 'credited_usd', trim_scale(credited_usd)::text);
    IF released <> '{}' THEN
        -- So that a share which is reached again is announced again.
        UPDATE tierline.accounts SET alerted_usd = ARRAY(
            SELECT usd FROM unnest(alerted_usd) usd WHERE usd <= (tierline.read_account(id)).spent_usd)
        WHERE id = ANY (account_ids);
        -- Wakes the tasks that wait for money.
        UPDATE tierline.settings SET caps_version = caps_version + 1;
        PERFORM tierline.log_change('budgets', 'release',
            concat(format('$%s freed of %s calls in doubt, and $%s taken off the ledger', answer ->> 'freed_usd',
                          answer ->> 'calls', answer ->> 'credited_usd'), ': ' || p_note),
            answer || jsonb_build_object('charge_ids', released, 'note', p_note));
    END IF;
    RETURN answer;
END $$;

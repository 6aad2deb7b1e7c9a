-- A cap is spent + doubtful + left. Spent is the ledger's, some of it estimated. Doubtful is what caps
-- keep of holds beyond those estimates, so an account's `spent_usd` is the first two together.

ALTER TABLE tierline.ledger_sums
    ADD estimated_usd numeric NOT NULL DEFAULT 0, ADD doubtful_usd numeric NOT NULL DEFAULT 0;

-- A correction replaces the whole of its call's standing, with an estimate or with an exact cost.
CREATE FUNCTION tierline.change_of_estimates(p_correction_id bigint) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN c.basis = 'estimated' THEN before.usd + c.cost_usd ELSE 0 END
             - CASE WHEN before.basis = 'estimated' THEN before.usd ELSE 0 END
        FROM tierline.charges c, LATERAL (
            SELECT sum(cost_usd) AS usd, (array_agg(basis ORDER BY id DESC))[1] AS basis
            FROM tierline.charges
            WHERE c.corrects_id IN (id, corrects_id) AND id < c.id) before
        WHERE c.id = p_correction_id);
END $$;

CREATE OR REPLACE FUNCTION tierline.ledger_lines(p_charge_ids bigint[], p_zone text)
RETURNS SETOF tierline.ledger_sums LANGUAGE sql STABLE AS $$
    SELECT md5(json_build_array(period, day, tenant, feature, workflow, policy_version, tier, provider,
                                model, machine, kind, has_task, is_overflow, is_late, purpose)::text)::uuid, *
    FROM (
        SELECT period, (incurred_at AT TIME ZONE p_zone)::date AS day, tenant, feature, workflow,
               policy_version, tier, provider, model, machine, coalesce(undone_kind, kind) AS kind,
               task_id IS NOT NULL AS has_task, is_overflow, incurred_period < period AS is_late, purpose,
               count(*) - 2 * count(undone_kind) AS charges,
               -- One that is priced in a later month stays unpriced in its own.
               count(*) - count(cost_usd) - count(*) FILTER (WHERE kind <> 'correction' AND period = (
                   SELECT period FROM tierline.charges WHERE id = c.corrects_id)) AS unpriced_charges,
               coalesce(sum(cost_usd), 0) AS cost_usd,
               coalesce(sum(cost_usd) FILTER (WHERE capped_usd IS NOT NULL), 0) AS governed_usd,
               coalesce(sum(CASE WHEN corrects_id IS NOT NULL THEN tierline.change_of_estimates(c.id)
                                 WHEN basis = 'estimated' THEN cost_usd END)
                   FILTER (WHERE capped_usd IS NOT NULL), 0) AS estimated_usd,
               coalesce(sum(capped_usd - coalesce(cost_usd, 0)), 0) AS doubtful_usd
        FROM unnest(p_charge_ids) noted (id),
             -- A charge that is withdrawn in its own month leaves nothing in that month's sums.
             LATERAL (SELECT *, CASE WHEN is_withdrawal THEN (
                          SELECT kind FROM tierline.charges WHERE id = w.corrects_id AND period = w.period)
                      END AS undone_kind
                      FROM tierline.charges w WHERE id = noted.id OFFSET 0) c
        GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) sums
$$;

CREATE OR REPLACE VIEW tierline.ledger_sums_now AS
SELECT * FROM tierline.ledger_sums UNION ALL SELECT * FROM tierline.ledger_unfolded();

-- Returns by how much it shortened the queue; 0 also while another process is folding.
CREATE OR REPLACE FUNCTION tierline.fold(p_most integer) RETURNS integer LANGUAGE plpgsql
SET jit = off SET work_mem = '64MB' SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    task_ids uuid[];
    charge_ids bigint[];
    taken integer;
    zone text;
    kind text;
BEGIN
    IF NOT pg_try_advisory_xact_lock('tierline.changes'::regclass::bigint) THEN
        RETURN 0;
    END IF;
    WITH gone AS (
        DELETE FROM tierline.changes
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM tierline.changes LIMIT p_most)) RETURNING *)
    SELECT count(*), array_agg(task_id), array_agg(charge_id) FILTER (WHERE charge_id IS NOT NULL)
    INTO taken, task_ids, charge_ids FROM gone;
    IF taken = 0 THEN
        RETURN 0;
    END IF;
    zone := tierline.timezone();
    task_ids := tierline.with_originals(task_ids);
    -- A fold reads a whole task, so a long one is left noted until it stops running.
    WITH put_off AS (
        INSERT INTO tierline.changes (task_id)
        SELECT id FROM unnest(task_ids) noted (id)
        WHERE (SELECT state FROM tierline.tasks WHERE id = noted.id) = 'running'
          AND EXISTS (SELECT FROM tierline.steps WHERE task_id = noted.id OFFSET 16)
        RETURNING task_id)
    SELECT taken - count(*), ARRAY(SELECT unnest(task_ids) EXCEPT SELECT task_id FROM put_off)
    INTO taken, task_ids FROM put_off;
    FOR kind IN SELECT name FROM tierline.kinds_of_sums LOOP
        EXECUTE format('SELECT tierline.fold_%s($1, $2)', kind) USING task_ids, zone;
    END LOOP;
    INSERT INTO tierline.ledger_sums AS s SELECT * FROM tierline.ledger_lines(charge_ids, zone)
    ON CONFLICT (key) DO UPDATE SET
        charges = s.charges + excluded.charges,
        unpriced_charges = s.unpriced_charges + excluded.unpriced_charges,
        cost_usd = s.cost_usd + excluded.cost_usd, governed_usd = s.governed_usd + excluded.governed_usd,
        estimated_usd = s.estimated_usd + excluded.estimated_usd,
        doubtful_usd = s.doubtful_usd + excluded.doubtful_usd;
    RETURN taken;
END $$;

UPDATE tierline.ledger_sums s SET estimated_usd = l.estimated_usd, doubtful_usd = l.doubtful_usd
FROM tierline.ledger_lines(ARRAY(
    SELECT id FROM tierline.charges WHERE capped_usd IS NOT NULL AND (basis = 'estimated' OR kind = 'correction')
    EXCEPT SELECT charge_id FROM tierline.changes), tierline.timezone()) l
WHERE s.key = l.key;

-- Of each cap that has any, in its present period.
CREATE VIEW tierline.cap_doubts AS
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

-- Each month has the caps that were in force at its end, or are now.
CREATE OR REPLACE VIEW finance.budgets AS
SELECT period, cap.tenant, cap.feature, cap.workflow, cap.per, cap.overflow, cap.usd AS cap_usd,
       budget_usd, trim_scale(actual_usd) AS actual_usd,
       trim_scale(budget_usd - actual_usd - doubtful_usd) AS remaining_usd,
       tierline.ratio(actual_usd + doubtful_usd, budget_usd) AS used_share,
       trim_scale(round(actual_usd + recent_usd * days_left / recent_days, 12)) AS forecast_usd,
       trim_scale(whole_cost_usd) AS whole_cost_usd, trim_scale(estimated_usd) AS estimated_usd,
       trim_scale(doubtful_usd) AS doubtful_usd,
       CASE WHEN cap.per = 'day' AND today < next_period THEN trim_scale(cap.usd - today_usd) END
           AS remaining_today_usd
FROM (SELECT timezone, now() AT TIME ZONE timezone AS now, (now() AT TIME ZONE timezone)::date AS today
      FROM tierline.settings) local,
LATERAL (
    SELECT first::date AS period, (first + interval '1 month')::date AS next_period
    FROM generate_series(
        date_trunc('month', (SELECT min(since) FROM tierline.cap_history) AT TIME ZONE timezone),
        local.now, '1 month') first) months,
jsonb_to_recordset((
    SELECT caps FROM tierline.cap_history WHERE since < next_period::timestamp AT TIME ZONE timezone
    ORDER BY since DESC LIMIT 1))
    AS cap (tenant text, feature text, workflow text, per text, overflow boolean, usd numeric),
LATERAL (
    SELECT coalesce(sum(governed_usd) FILTER (WHERE day >= period), 0) AS actual_usd,
           coalesce(sum(cost_usd) FILTER (WHERE day >= period), 0) AS whole_cost_usd,
           coalesce(sum(estimated_usd) FILTER (WHERE day >= period), 0) AS estimated_usd,
           coalesce(sum(doubtful_usd) FILTER (WHERE day >= period), 0) AS doubtful_usd,
           coalesce(sum(governed_usd + doubtful_usd) FILTER (WHERE day = today), 0) AS today_usd,
           -- The pace of today and the 7 days before it, from the first of them with any spend.
           coalesce(sum(governed_usd) FILTER (WHERE day >= today - 7), 0) AS recent_usd,
           greatest(1, extract(epoch FROM local.now - min(day) FILTER (
               WHERE day >= today - 7 AND governed_usd > 0)) / 86400) AS recent_days
    FROM (SELECT day, tenant, feature, workflow, is_overflow, governed_usd, cost_usd, estimated_usd,
                 doubtful_usd
          FROM tierline.ledger_sums_now) spent
    WHERE day >= period - 7 AND day < next_period AND (is_overflow OR NOT cap.overflow)
      AND (cap.tenant IS NULL OR spent.tenant = cap.tenant)
      AND (cap.feature IS NULL OR spent.feature = cap.feature)
      AND (cap.workflow IS NULL OR spent.workflow = cap.workflow)) sums,
LATERAL (
    SELECT cap.usd * CASE WHEN cap.per = 'day' THEN next_period - period ELSE 1 END AS budget_usd,
           greatest(0, extract(epoch FROM next_period - local.now) / 86400) AS days_left) month;

COMMENT ON COLUMN finance.budgets.remaining_usd IS 'What is left: budget_usd less actual_usd and doubtful_usd.';
COMMENT ON COLUMN finance.budgets.used_share IS '(actual_usd + doubtful_usd) / budget_usd, as a fraction.';
COMMENT ON COLUMN finance.budgets.estimated_usd IS 'The part of actual_usd that is an estimate.';
COMMENT ON COLUMN finance.budgets.doubtful_usd IS
    'What those calls may have cost beyond their estimates. The cap counts it until it is released.';
COMMENT ON COLUMN finance.budgets.remaining_today_usd IS 'What is left today of a daily cap; NULL in a past month.';

-- Announces each share of a cap that p_reached_usd has passed, once.
CREATE OR REPLACE FUNCTION tierline.alert(
    task tierline.tasks, account tierline.budget_accounts, p_cap jsonb, p_reached_usd numeric
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cap_usd numeric := p_cap ->> 'usd';
    share numeric;
    doubtful_usd numeric;
BEGIN
    FOR share IN SELECT DISTINCT value::numeric FROM jsonb_array_elements(p_cap -> 'alert_at') ORDER BY 1
    LOOP
        CONTINUE WHEN p_reached_usd < share * cap_usd OR share * cap_usd = ANY (account.alerted_usd);
        UPDATE tierline.accounts SET alerted_usd = alerted_usd || share * cap_usd WHERE id = account.id;
        doubtful_usd := coalesce((SELECT d.doubtful_usd FROM tierline.cap_doubts d
                                  WHERE description = p_cap ->> 'description'), 0);
        PERFORM tierline.announce(task.id, 'budget_alert', NULL, jsonb_build_object(
            'cap', p_cap -> 'description', 'share', share, 'cap_usd', cap_usd::text,
            'spent_usd', trim_scale(account.spent_usd - doubtful_usd)::text,
            'doubtful_usd', doubtful_usd::text, 'ends_at', account.ends_at, 'shared', account.tenant = ''));
    END LOOP;
END $$;

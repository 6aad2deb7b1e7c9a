-- Own hardware: instance-hours, each call's share of them, and what is left over as idle.

CREATE OR REPLACE FUNCTION tierline.scale_machine(p_machine text, p_instances integer, p_since timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.machines SET known_since = least(known_since, p_since) WHERE name = p_machine;
    DELETE FROM tierline.machine_scale WHERE machine = p_machine AND is_assumed AND since >= p_since;
    INSERT INTO tierline.machine_scale VALUES (p_machine, p_since, p_instances)
    ON CONFLICT (machine, since) DO UPDATE SET instances = excluded.instances;
    UPDATE tierline.machine_days SET is_stale = true
    WHERE machine = p_machine AND day >= (p_since AT TIME ZONE tierline.timezone())::date;
END $$;

-- p_machines is [{name, rates, is_shared, configured_instances}]. Any other machine is given up.
CREATE OR REPLACE FUNCTION tierline.adopt_machines(p_machines jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    machine record;
BEGIN
    PERFORM pg_advisory_xact_lock('tierline.machines'::regclass::bigint);
    FOR machine IN
        SELECT name, coalesce(given.rates, known.rates) AS rates,
               coalesce(given.is_shared, known.is_shared) AS is_shared,
               coalesce(given.configured_instances, -1) AS instances, known.configured_instances AS was
        FROM jsonb_populate_recordset(NULL::tierline.machines, p_machines) given
        FULL JOIN tierline.machines known USING (name) ORDER BY name
    LOOP
        INSERT INTO tierline.machines VALUES (machine.name, machine.rates, machine.is_shared, machine.instances)
        ON CONFLICT (name) DO UPDATE SET rates = excluded.rates, is_shared = excluded.is_shared,
                                         configured_instances = excluded.configured_instances;
        IF machine.was IS NULL THEN
            INSERT INTO tierline.machine_scale VALUES (machine.name, now(), machine.instances, true);
        ELSIF machine.instances <> machine.was THEN
            PERFORM tierline.scale_machine(machine.name, greatest(machine.instances, 0), now());
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION tierline.scale_at(p_machine text, p_at timestamptz) RETURNS integer
LANGUAGE sql STABLE AS $$
    SELECT instances FROM tierline.machine_scale WHERE machine = p_machine AND since <= p_at
    ORDER BY since DESC LIMIT 1
$$;

CREATE OR REPLACE FUNCTION tierline.rate_on(p_rates jsonb, p_day date) RETURNS numeric LANGUAGE sql STABLE AS $$
    SELECT (rate ->> 'usd_per_hour')::numeric
    FROM jsonb_array_elements(p_rates) WITH ORDINALITY listed (rate, place)
    WHERE place = 1 OR (rate ->> 'from')::date <= p_day ORDER BY place DESC LIMIT 1
$$;

-- The part of an instance that a call which has just ended probably had, from 0 to 1.
CREATE OR REPLACE FUNCTION tierline.likely_share(attempt tierline.attempts, p_busy_ms numeric)
RETURNS numeric LANGUAGE plpgsql STABLE AS $$
DECLARE
    until timestamptz := attempt.finished_at;
    since timestamptz := until - p_busy_ms * interval '1 ms';
    others_ms double precision;
BEGIN
    IF (since < until AND (SELECT is_shared FROM tierline.machines WHERE name = attempt.machine))
        IS NOT TRUE THEN
        RETURN 1;
    END IF;
    SELECT coalesce(sum(tierline.elapsed_ms(greatest(began, since), least(ended, until))), 0)
    INTO others_ms FROM (
        SELECT busy_until - busy_ms * interval '1 ms', busy_until FROM tierline.charges
        WHERE machine = attempt.machine AND busy_until > since
        UNION ALL
        -- An open call to a model worker may only be queued.
        SELECT started_at, until FROM tierline.attempts
        WHERE state = 'open' AND machine = attempt.machine AND provider <> 'llama.cpp'
    ) others (began, ended);
    RETURN least(1, greatest(tierline.scale_at(attempt.machine, until), 1)
                    / (1 + others_ms::numeric / p_busy_ms));
END $$;

-- Each call's instance-seconds between two times, and with a null charge_id the machine's own.
-- While k calls share n instances, each has min(1, n / k) of one. A call proves that there was one.
CREATE OR REPLACE FUNCTION tierline.instance_seconds(
    machine tierline.machines, p_since timestamptz, p_until timestamptz
) RETURNS TABLE (charge_id bigint, seconds numeric, is_guess boolean) LANGUAGE sql STABLE AS $$
    WITH calls AS (
        SELECT DISTINCT ON (1) coalesce(corrects_id, id) AS id, incurred_at, busy_ms,
               coalesce(busy_until, incurred_at + busy_ms * interval '1 ms') AS until,
               busy_until IS NULL AS is_guess
        FROM tierline.charges c
        WHERE c.machine = instance_seconds.machine.name AND busy_ms IS NOT NULL
          AND incurred_at >= p_since - interval '1 day' AND incurred_at < p_until
        ORDER BY 1, c.id DESC),
    edges (at, call_id, calls, instances) AS (
        SELECT edge.at, id, edge.calls, 0
        FROM calls, LATERAL (VALUES (until - busy_ms * interval '1 ms', 1), (until, -1)) edge (at, calls)
        WHERE machine.is_shared AND until > p_since
        UNION ALL
        SELECT since, NULL, 0, instances - lag(instances, 1, 0) OVER (ORDER BY since)
        FROM tierline.machine_scale s WHERE s.machine = instance_seconds.machine.name
        UNION ALL
        SELECT edge.at, NULL, 0, edge.instances
        FROM tierline.machine_workers w,
             LATERAL (VALUES (first_seen_at, 1), (last_seen_at, -1)) edge (at, instances)
        WHERE w.machine = instance_seconds.machine.name AND last_seen_at > p_since
        UNION ALL
        SELECT p_until, NULL, 0, 0),
    stretches AS (
        SELECT row_number() OVER in_order AS place, call_id, calls AS sign,
               extract(epoch FROM lead(at, 1, at) OVER in_order - at) AS seconds,
               sum(calls) OVER in_order AS calls, sum(instances) OVER in_order AS instances
        FROM (SELECT least(greatest(at, p_since), p_until) AS at, call_id, calls, instances FROM edges) e
        WINDOW in_order AS (ORDER BY at ROWS UNBOUNDED PRECEDING)),
    -- What a call that had run from the start would have had by each edge.
    accrued AS (
        SELECT call_id, sign,
               coalesce(sum(seconds * least(1, greatest(instances, 1)::numeric / greatest(calls, 1)))
                   OVER (ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS seconds
        FROM stretches),
    shares AS (
        SELECT call_id AS id, sum(-sign * seconds) AS seconds
        FROM accrued WHERE call_id IS NOT NULL GROUP BY call_id
        UNION ALL
        SELECT id, busy_ms / 1000 FROM calls WHERE NOT machine.is_shared AND incurred_at >= p_since)
    SELECT id, seconds, is_guess FROM shares JOIN calls USING (id)
    UNION ALL
    SELECT NULL, greatest(sum(seconds * greatest(instances, least(calls, 1))),
                          (SELECT sum(seconds) FROM shares)), false
    FROM stretches
$$;

-- Idle time goes to the groups and tiers that kept the machine busy that day, in proportion; after a day with
-- no call, as on the last day within 31 that had one; else to nobody. Posts only the difference.
CREATE OR REPLACE FUNCTION tierline.post_idle(p_machine text, p_day date, p_idle_usd numeric, p_price jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    zone text := tierline.timezone();
    since timestamptz := p_day::timestamp AT TIME ZONE zone;
    until timestamptz := (p_day + 1)::timestamp AT TIME ZONE zone;
    busy_day date := (
        SELECT (max(incurred_at) AT TIME ZONE zone)::date FROM tierline.charges
        WHERE machine = p_machine AND kind = 'hardware' AND incurred_at < until
          AND incurred_at >= (p_day - 31)::timestamp AT TIME ZONE zone);
BEGIN
    WITH users AS (
        SELECT c.tenant, c.feature, c.workflow, t.policy_version, tier, t.purpose, sum(cost_usd) AS busy_usd
        FROM tierline.charges c JOIN tierline.tasks t ON t.id = c.task_id
        WHERE machine = p_machine AND incurred_at >= busy_day::timestamp AT TIME ZONE zone
          AND incurred_at < (busy_day + 1)::timestamp AT TIME ZONE zone
        GROUP BY 1, 2, 3, 4, 5, 6 HAVING sum(cost_usd) > 0),
    owed AS (
        -- Rounding the running total makes the parts add up exactly.
        SELECT tenant, feature, workflow, policy_version, tier, purpose,
               round(p_idle_usd * running_usd / all_usd, 12)
                   - round(p_idle_usd * (running_usd - busy_usd) / all_usd, 12) AS usd
        FROM (SELECT *, sum(busy_usd) OVER (ORDER BY tenant, feature, workflow, policy_version, tier, purpose)
                     AS running_usd, sum(busy_usd) OVER () AS all_usd FROM users) shares
        UNION ALL
        SELECT NULL, NULL, NULL, NULL, NULL, 'serve', p_idle_usd WHERE NOT EXISTS (SELECT FROM users)
        UNION ALL
        SELECT tenant, feature, workflow, policy_version, tier, purpose, -cost_usd FROM tierline.charges
        WHERE machine = p_machine AND kind = 'idle' AND incurred_at >= since AND incurred_at < until)
    INSERT INTO tierline.charges (tenant, feature, workflow, policy_version, tier, purpose, machine, kind,
                                  basis, price, cost_usd, incurred_at, period)
    SELECT tenant, feature, workflow, policy_version, tier, purpose, p_machine, 'idle', 'computed', p_price,
           trim_scale(sum(usd)), since + (least(until, now()) - since) / 2, p_day
    FROM owed GROUP BY 1, 2, 3, 4, 5, 6 HAVING sum(usd) <> 0 ORDER BY 1, 2, 3, 4, 5, 6;
END $$;

-- Brings the ledger for one machine and day to its bill. Repeating it posts only what has changed.
CREATE OR REPLACE FUNCTION tierline.post_machine_day(p_machine text, p_day date)
RETURNS void LANGUAGE plpgsql SET jit = off SET enable_nestloop = off AS $$
DECLARE
    zone text := tierline.timezone();
    since timestamptz := p_day::timestamp AT TIME ZONE zone;
    day_end timestamptz := (p_day + 1)::timestamp AT TIME ZONE zone;
    known tierline.machines;
    posting tierline.machine_days;
    days_price jsonb;
BEGIN
    SELECT * INTO STRICT known FROM tierline.machines WHERE name = p_machine FOR NO KEY UPDATE;
    posting.usd_per_hour := coalesce(
        (SELECT usd_per_hour FROM tierline.machine_days
         WHERE machine = p_machine AND day = p_day AND is_complete),
        tierline.rate_on(known.rates, p_day));
    days_price := jsonb_build_object('usd_per_hour', posting.usd_per_hour::text);

    WITH shares AS MATERIALIZED (
        SELECT * FROM tierline.instance_seconds(known, since, least(day_end, now()))),
    posted AS (
        SELECT coalesce(corrects_id, id) AS charge_id, sum(cost_usd) AS usd,
               (array_agg(basis ORDER BY id DESC))[1] = 'estimated' AS is_estimate
        FROM tierline.charges
        WHERE machine = p_machine AND kind <> 'idle' AND incurred_at >= since AND incurred_at < day_end
        GROUP BY 1),
    calls AS (
        SELECT charge_id, is_guess, is_estimate, coalesce(posted.usd, 0) AS posted_usd,
               round(coalesce(seconds, 0) * posting.usd_per_hour / 3600, 12) - coalesce(posted.usd, 0) AS usd
        FROM (SELECT * FROM shares WHERE charge_id IS NOT NULL) timed FULL JOIN posted USING (charge_id)),
    corrections AS (
        INSERT INTO tierline.charges (
            corrects_id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier,
            tier_fingerprint, provider, model, region, machine, kind, basis, purpose, is_overflow,
            price, cost_usd, incurred_at, period, trace_id)
        SELECT c.id, task_id, step_id, attempt_id, tenant, feature, workflow, step, tier,
               tier_fingerprint, provider, model, region, machine, 'correction',
               CASE WHEN is_guess THEN 'estimated' ELSE 'computed' END, purpose, is_overflow,
               days_price, trim_scale(usd), greatest(incurred_at, since), p_day, trace_id
        FROM calls JOIN tierline.charges c ON c.id = charge_id
        -- A correction of nothing still says that an estimate was right.
        WHERE machine = p_machine AND incurred_at >= since - interval '1 day' AND incurred_at < day_end
          AND (abs(usd) > 1e-12 OR is_estimate AND NOT is_guess)
        ORDER BY c.id RETURNING cost_usd)
    SELECT round(sum(seconds) FILTER (WHERE charge_id IS NULL) / 3600, 12),
           round(coalesce(sum(seconds) FILTER (WHERE charge_id IS NOT NULL), 0) / 3600, 12),
           round(sum(seconds) FILTER (WHERE charge_id IS NULL) * posting.usd_per_hour / 3600, 12),
           coalesce((SELECT sum(posted_usd) FROM calls), 0)
               + coalesce((SELECT sum(cost_usd) FROM corrections), 0)
    INTO posting.instance_hours, posting.busy_hours, posting.bill_usd, posting.idle_usd FROM shares;
    posting.idle_usd := posting.bill_usd - posting.idle_usd;

    PERFORM tierline.post_idle(p_machine, p_day, posting.idle_usd, days_price);
    INSERT INTO tierline.machine_days
    VALUES (p_machine, p_day, posting.usd_per_hour, posting.instance_hours, posting.busy_hours,
            posting.bill_usd, posting.idle_usd, day_end <= now())
    ON CONFLICT (machine, day) DO UPDATE SET
        instance_hours = excluded.instance_hours, busy_hours = excluded.busy_hours,
        bill_usd = excluded.bill_usd, idle_usd = excluded.idle_usd, is_complete = excluded.is_complete,
        usd_per_hour = excluded.usd_per_hour, is_stale = false;
END $$;

-- Days up to p_last_day that are not posted in full, or whose ledger has moved since: a charge
-- came late. That is looked for from p_recheck_day on.
CREATE OR REPLACE FUNCTION tierline.machine_days_due(p_recheck_day date, p_last_day date)
RETURNS TABLE (machine text, day date) LANGUAGE sql STABLE SET jit = off AS $$
    SELECT name, day::date FROM tierline.machines, generate_series(
        (known_since AT TIME ZONE tierline.timezone())::date::timestamp, p_last_day, '1 day') day
    EXCEPT SELECT machine, day FROM tierline.machine_days WHERE is_complete AND NOT is_stale
    UNION
    SELECT machine, day FROM (
        SELECT machine, day, sum(cost_usd) AS cost_usd FROM tierline.ledger_sums_now
        WHERE machine IN (SELECT name FROM tierline.machines) AND day BETWEEN p_recheck_day AND p_last_day
        GROUP BY 1, 2) ledger
    LEFT JOIN tierline.machine_days USING (machine, day) WHERE cost_usd IS DISTINCT FROM bill_usd
    ORDER BY 2, 1
$$;

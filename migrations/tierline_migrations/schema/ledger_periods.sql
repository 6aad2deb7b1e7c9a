-- Months: which one a charge is posted in, closing them, and what holds for each.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON tierline.closed_periods
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.refuse_change();

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON tierline.closed_unit_costs
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.refuse_change();

CREATE OR REPLACE FUNCTION tierline.keep_caps() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.cap_history VALUES (clock_timestamp(), NEW.caps);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER keep_caps AFTER UPDATE OF caps ON tierline.settings
    FOR EACH ROW EXECUTE FUNCTION tierline.keep_caps();

-- A charge is posted in the current month, unless it names the period that it trues up. Either way
-- a closed month passes it on to the first open one.
CREATE OR REPLACE FUNCTION tierline.post_charge() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- A close waits for the charges being posted, and those that follow see it.
    PERFORM pg_advisory_xact_lock_shared('tierline.closed_periods'::regclass::bigint);
    SELECT greatest(date_trunc('month', coalesce(NEW.period, now() AT TIME ZONE timezone)),
                    closed_through + interval '1 month'),
           date_trunc('month', NEW.incurred_at AT TIME ZONE timezone)
    INTO NEW.period, NEW.incurred_period FROM tierline.settings;
    INSERT INTO tierline.changes VALUES (NEW.task_id, NEW.id);
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER post_charge BEFORE INSERT ON tierline.charges
    FOR EACH ROW EXECUTE FUNCTION tierline.post_charge();

-- Returns null, or the month that stands in the way: this one if it is closed, or an earlier open one.
CREATE OR REPLACE FUNCTION tierline.close_period(p_period date) RETURNS date LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    closed date;
    earlier date;
BEGIN
    PERFORM pg_advisory_xact_lock('tierline.closed_periods'::regclass::bigint);
    closed := (SELECT coalesce(closed_through, '-infinity') FROM tierline.settings);
    IF p_period <= closed THEN
        RETURN p_period;
    END IF;
    earlier := (SELECT min(period) FROM tierline.ledger_sums_now WHERE period > closed);
    IF earlier < p_period THEN
        RETURN earlier;
    END IF;
    WITH period AS (
        INSERT INTO tierline.closed_periods (period, charges, unpriced_charges, cost_usd)
        SELECT p_period, coalesce(sum(charges), 0), coalesce(sum(unpriced_charges), 0),
               trim_scale(coalesce(sum(cost_usd), 0))
        FROM tierline.ledger_sums_now WHERE period = p_period)
    INSERT INTO tierline.closed_unit_costs
    SELECT p_period, tenant, feature, workflow, policy_version, sum(tasks), sum(finished),
           sum(resolved), sum(pending), sum(reworked), sum(unpriced_charges), sum(estimated_charges),
           trim_scale(sum(cost_usd)), trim_scale(sum(idle_cost_usd)),
           trim_scale(sum(rework_cost_usd)), trim_scale(sum(value_usd))
    FROM finance.cost_per_resolved_task
    WHERE day >= p_period AND day < (p_period + interval '1 month')::date
    GROUP BY tenant, feature, workflow, policy_version;
    UPDATE tierline.settings SET closed_through = p_period;
    RETURN NULL;
END $$;

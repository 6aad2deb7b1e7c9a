-- Running sums behind the finance relations. A change notes its task in `changes`. A fold takes
-- back what each noted task last added, and adds what it stands at now. Readers add that same
-- difference for what is not yet folded, so they are exact at any moment, and a fold only keeps
-- them quick.

CREATE OR REPLACE FUNCTION tierline.note_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.changes (task_id) VALUES (NEW.id);
    RETURN NULL;
END $$;
CREATE OR REPLACE FUNCTION tierline.note_part_of_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.changes (task_id) VALUES (NEW.task_id);
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER note_change
    AFTER INSERT OR UPDATE OF outcome, original_id, submitted_at, policy_version ON tierline.tasks
    FOR EACH ROW EXECUTE FUNCTION tierline.note_task();
CREATE OR REPLACE TRIGGER note_change AFTER INSERT OR UPDATE OF escalated ON tierline.steps
    FOR EACH ROW WHEN (NEW.kind = 'model' AND NEW.fingerprint <> 'outside')
    EXECUTE FUNCTION tierline.note_part_of_task();
CREATE OR REPLACE TRIGGER note_change AFTER UPDATE OF state, on_critical_path ON tierline.attempts
    FOR EACH ROW EXECUTE FUNCTION tierline.note_part_of_task();

CREATE OR REPLACE FUNCTION tierline.with_originals(p_task_ids uuid[]) RETURNS uuid[] LANGUAGE sql STABLE AS $$
    SELECT array_agg(DISTINCT id) FILTER (WHERE id IS NOT NULL)
    FROM (SELECT DISTINCT unnest(p_task_ids)) noted (task_id),
         unnest(ARRAY[task_id, (SELECT original_id FROM tierline.tasks WHERE id = task_id)]) id
$$;

-- Given the tables NAME_sums (key, dimensions, lines, other measures) and NAME_folded, and a function
-- NAME_lines(task, zone) that has the first one's columns but the key, makes the function fold_NAME and
-- the view NAME_sums_now. `lines` counts contributions, so a row whose `lines` is 0 is no row.
CREATE OR REPLACE PROCEDURE tierline.declare_sums(p_name text) LANGUAGE plpgsql AS $declare$
DECLARE
    sums text := format('tierline.%s_sums', p_name);
    table_id oid := sums::regclass;
    first_measure integer := (
        SELECT attnum FROM pg_attribute WHERE attrelid = table_id AND attname = 'lines');
    dimensions text;
    blanks text;
    measures text;
    totals text;
    negated text;
    additions text;
    typed text;
BEGIN
    SELECT string_agg(attname, ', ' ORDER BY attnum), string_agg('NULL', ', ')
    INTO dimensions, blanks
    FROM pg_attribute WHERE attrelid = table_id AND attnum > 1 AND attnum < first_measure;
    SELECT string_agg(attname, ', ' ORDER BY attnum),
           string_agg(format('coalesce(sum(%s), 0)::%s AS %1$s', attname, atttypid::regtype), ', ' ORDER BY attnum),
           string_agg(format('-old.%s', attname), ', ' ORDER BY attnum),
           string_agg(format('%s = s.%1$s + excluded.%1$s', attname), ', '),
           string_agg(format('coalesce(%s, 0)::%s', attname, atttypid::regtype), ', ' ORDER BY attnum)
    INTO measures, totals, negated, additions, typed
    FROM pg_attribute WHERE attrelid = table_id AND attnum >= first_measure;

    EXECUTE format($$
        -- OFFSET 0 keeps each task's rows an index lookup, whatever the planner makes of the array.
        CREATE OR REPLACE FUNCTION tierline.%1$s_added(p_task_ids uuid[], p_zone text)
        RETURNS TABLE (task_id uuid, line %2$s) LANGUAGE sql STABLE AS $body$
            SELECT t.id, ROW(md5(json_build_array(%3$s)::text)::uuid, %3$s, %9$s)::%2$s
            FROM unnest(p_task_ids) noted (id),
                 LATERAL (SELECT id, tasks AS task FROM tierline.tasks WHERE id = noted.id OFFSET 0) t,
                 LATERAL (SELECT * FROM tierline.%1$s_lines(t.task, p_zone) OFFSET 0) l
        $body$;

        CREATE OR REPLACE FUNCTION tierline.%1$s_taken_back(p_task_ids uuid[])
        RETURNS SETOF %2$s LANGUAGE sql STABLE AS $body$
            SELECT old.key, %3$s, %7$s
            FROM (SELECT key, %6$s
                  FROM unnest(p_task_ids) noted (id), unnest(
                      (SELECT added FROM tierline.%1$s_folded WHERE task_id = noted.id))
                  GROUP BY key) old,
                 LATERAL (SELECT %3$s FROM %2$s WHERE key = old.key OFFSET 0) known
        $body$;

        CREATE OR REPLACE FUNCTION tierline.fold_%1$s(p_task_ids uuid[], p_zone text)
        RETURNS void LANGUAGE plpgsql AS $body$
        BEGIN
            WITH added AS MATERIALIZED (
                SELECT task_id, (line).* FROM (
                    SELECT * FROM tierline.%1$s_added(p_task_ids, p_zone) OFFSET 0) a),
            kept AS (
                INSERT INTO tierline.%1$s_folded
                SELECT id, coalesce(lines, '{}') FROM unnest(p_task_ids) noted (id) LEFT JOIN (
                    SELECT task_id AS id, array_agg(ROW(key, %4$s, %5$s)::%2$s) AS lines
                    FROM added GROUP BY task_id) by_task USING (id)
                ON CONFLICT (task_id) DO UPDATE SET added = excluded.added)
            INSERT INTO %2$s AS s
            SELECT key, %3$s, %6$s FROM (
                SELECT key, %3$s, %5$s FROM added
                UNION ALL SELECT * FROM tierline.%1$s_taken_back(p_task_ids)) difference
            GROUP BY key, %3$s
            ON CONFLICT (key) DO UPDATE SET %8$s;
        END $body$;

        CREATE OR REPLACE FUNCTION tierline.%1$s_unfolded() RETURNS SETOF %2$s
        LANGUAGE plpgsql STABLE ROWS 100 SECURITY DEFINER
        SET search_path = pg_catalog, pg_temp SET jit = off AS $body$
        DECLARE
            noted uuid[] := tierline.with_originals(ARRAY(SELECT task_id FROM tierline.changes));
            zone text := tierline.timezone();
        BEGIN
            RETURN QUERY SELECT (line).* FROM (
                SELECT line FROM tierline.%1$s_added(noted, zone) OFFSET 0) a;
            RETURN QUERY SELECT * FROM tierline.%1$s_taken_back(noted);
        END $body$;

        CREATE OR REPLACE VIEW %2$s_now AS
        SELECT * FROM %2$s WHERE lines <> 0 UNION ALL SELECT * FROM tierline.%1$s_unfolded();
        $$, p_name, sums, dimensions, blanks, measures, totals, negated, additions, typed);
END $declare$;

-- A correction replaces the whole of its call's standing, with an estimate or with an exact cost.
CREATE OR REPLACE FUNCTION tierline.change_of_estimates(p_correction_id bigint) RETURNS numeric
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

-- The ledger is append-only, so its sums need nothing taken back.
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

CREATE OR REPLACE FUNCTION tierline.ledger_unfolded() RETURNS SETOF tierline.ledger_sums
LANGUAGE plpgsql STABLE ROWS 100 SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT * FROM tierline.ledger_lines(
        ARRAY(SELECT charge_id FROM tierline.changes WHERE charge_id IS NOT NULL), tierline.timezone());
END $$;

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

-- Days move with the zone, so everything is folded again. Periods stay as they were posted.
CREATE OR REPLACE FUNCTION tierline.set_timezone(p_zone text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_zone = tierline.timezone() THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock('tierline.changes'::regclass::bigint);
    UPDATE tierline.settings SET timezone = p_zone;
    DELETE FROM tierline.ledger_sums;
    -- One statement, so that a charge which commits meanwhile is noted exactly once.
    WITH gone AS (DELETE FROM tierline.changes)
    INSERT INTO tierline.changes
    SELECT t.id, c.id FROM tierline.tasks t FULL JOIN tierline.charges c ON c.task_id = t.id ORDER BY t.id;
END $$;

-- AT TIME ZONE takes a name that is also an abbreviation for a fixed offset. These four are zones
-- with summer time, and the tz database links each to a city.
CREATE OR REPLACE FUNCTION tierline.unabbreviated(p_zone text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE upper(p_zone) WHEN 'CET' THEN 'Europe/Brussels' WHEN 'MET' THEN 'Europe/Brussels'
                WHEN 'EET' THEN 'Europe/Athens' WHEN 'WET' THEN 'Europe/Lisbon' ELSE p_zone END
$$;

-- Null if this server has no such zone.
CREATE OR REPLACE FUNCTION tierline.local_times(p_zone text, p_moments timestamptz[])
RETURNS timestamp[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(p_moments) AT TIME ZONE p_zone);
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN NULL;
END $$;

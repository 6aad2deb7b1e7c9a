-- Running sums behind the finance relations. A change notes its task in `changes`. A fold takes
-- back what each noted task last added, and adds what it stands at now. Readers add that same
-- difference for what is not yet folded, so they are exact at any moment, and a fold only keeps
-- them quick.

-- No key and no index: a writer never waits here, and a fold cannot miss a later change.
CREATE TABLE tierline.changes (task_id uuid, charge_id bigint)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

CREATE FUNCTION tierline.note_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.changes (task_id) VALUES (NEW.id);
    RETURN NULL;
END $$;
CREATE FUNCTION tierline.note_part_of_task() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.changes (task_id) VALUES (NEW.task_id);
    RETURN NULL;
END $$;

CREATE TRIGGER note_change
    AFTER INSERT OR UPDATE OF outcome, original_id, submitted_at, policy_version ON tierline.tasks
    FOR EACH ROW EXECUTE FUNCTION tierline.note_task();
CREATE TRIGGER note_change AFTER INSERT OR UPDATE OF escalated ON tierline.steps
    FOR EACH ROW WHEN (NEW.kind = 'model' AND NEW.fingerprint <> 'outside')
    EXECUTE FUNCTION tierline.note_part_of_task();
CREATE TRIGGER note_change AFTER UPDATE OF state, on_critical_path ON tierline.attempts
    FOR EACH ROW EXECUTE FUNCTION tierline.note_part_of_task();

CREATE FUNCTION tierline.with_originals(p_task_ids uuid[]) RETURNS uuid[] LANGUAGE sql STABLE AS $$
    SELECT array_agg(DISTINCT id) FILTER (WHERE id IS NOT NULL)
    FROM (SELECT DISTINCT unnest(p_task_ids)) noted (task_id),
         unnest(ARRAY[task_id, (SELECT original_id FROM tierline.tasks WHERE id = task_id)]) id
$$;

CREATE TABLE tierline.kinds_of_sums (name text PRIMARY KEY);

-- Given a table NAME_sums (key, dimensions, lines, other measures) and a function
-- NAME_lines(task, zone) that has its columns but the key, makes the function fold_NAME and the
-- view NAME_sums_now. `lines` counts contributions, so a row whose `lines` is 0 is no row.
CREATE PROCEDURE tierline.declare_sums(p_name text) LANGUAGE plpgsql AS $declare$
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
        -- What each task last added: keys and measures, with the dimensions left null.
        CREATE TABLE tierline.%1$s_folded (task_id uuid PRIMARY KEY, added %2$s[] NOT NULL);

        -- OFFSET 0 keeps each task's rows an index lookup, whatever the planner makes of the array.
        CREATE FUNCTION tierline.%1$s_added(p_task_ids uuid[], p_zone text)
        RETURNS TABLE (task_id uuid, line %2$s) LANGUAGE sql STABLE AS $body$
            SELECT t.id, ROW(md5(json_build_array(%3$s)::text)::uuid, %3$s, %9$s)::%2$s
            FROM unnest(p_task_ids) noted (id),
                 LATERAL (SELECT id, tasks AS task FROM tierline.tasks WHERE id = noted.id OFFSET 0) t,
                 LATERAL (SELECT * FROM tierline.%1$s_lines(t.task, p_zone) OFFSET 0) l
        $body$;

        CREATE FUNCTION tierline.%1$s_taken_back(p_task_ids uuid[])
        RETURNS SETOF %2$s LANGUAGE sql STABLE AS $body$
            SELECT old.key, %3$s, %7$s
            FROM (SELECT key, %6$s
                  FROM unnest(p_task_ids) noted (id), unnest(
                      (SELECT added FROM tierline.%1$s_folded WHERE task_id = noted.id))
                  GROUP BY key) old,
                 LATERAL (SELECT %3$s FROM %2$s WHERE key = old.key OFFSET 0) known
        $body$;

        CREATE FUNCTION tierline.fold_%1$s(p_task_ids uuid[], p_zone text)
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

        CREATE FUNCTION tierline.%1$s_unfolded() RETURNS SETOF %2$s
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

        CREATE VIEW %2$s_now AS
        SELECT * FROM %2$s WHERE lines <> 0 UNION ALL SELECT * FROM tierline.%1$s_unfolded();
        CREATE INDEX ON %2$s (day);
        $$, p_name, sums, dimensions, blanks, measures, totals, negated, additions, typed);
    INSERT INTO tierline.kinds_of_sums VALUES (p_name);
END $declare$;

-- The ledger is append-only, so its sums need nothing taken back. `day` is the day incurred.
CREATE TABLE tierline.ledger_sums (
    key uuid PRIMARY KEY,
    period date NOT NULL,
    day date NOT NULL,
    tenant text,
    feature text,
    workflow text,
    policy_version text,
    tier text,
    provider text,
    model text,
    machine text,
    kind text NOT NULL,
    has_task boolean NOT NULL,
    is_overflow boolean NOT NULL,
    is_late boolean NOT NULL,
    purpose text NOT NULL,
    charges bigint NOT NULL,
    unpriced_charges bigint NOT NULL,
    cost_usd numeric NOT NULL,
    -- The part that caps govern: model and tool charges, and corrections to them.
    governed_usd numeric NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX ledger_sums_day ON tierline.ledger_sums (day);
CREATE INDEX ledger_sums_period ON tierline.ledger_sums (period);

CREATE FUNCTION tierline.ledger_lines(p_charge_ids bigint[], p_zone text)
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
               coalesce(sum(cost_usd) FILTER (WHERE capped_usd IS NOT NULL), 0) AS governed_usd
        FROM unnest(p_charge_ids) noted (id),
             -- A charge that is withdrawn in its own month leaves nothing in that month's sums.
             LATERAL (SELECT *, CASE WHEN is_withdrawal THEN (
                          SELECT kind FROM tierline.charges WHERE id = w.corrects_id AND period = w.period)
                      END AS undone_kind
                      FROM tierline.charges w WHERE id = noted.id OFFSET 0) c
        GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) sums
$$;

CREATE FUNCTION tierline.ledger_unfolded() RETURNS SETOF tierline.ledger_sums
LANGUAGE plpgsql STABLE ROWS 100 SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT * FROM tierline.ledger_lines(
        ARRAY(SELECT charge_id FROM tierline.changes WHERE charge_id IS NOT NULL), tierline.timezone());
END $$;

CREATE VIEW tierline.ledger_sums_now AS
SELECT * FROM tierline.ledger_sums UNION ALL SELECT * FROM tierline.ledger_unfolded();

-- Returns by how much it shortened the queue; 0 also while another process is folding.
CREATE FUNCTION tierline.fold(p_most integer) RETURNS integer LANGUAGE plpgsql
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
        cost_usd = s.cost_usd + excluded.cost_usd, governed_usd = s.governed_usd + excluded.governed_usd;
    RETURN taken;
END $$;

-- Days move with the zone, so everything is folded again. Periods stay as they were posted.
CREATE FUNCTION tierline.set_timezone(p_zone text) RETURNS void LANGUAGE plpgsql AS $$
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

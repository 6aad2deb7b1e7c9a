-- Whether a task helped: the records that say so, redos, and people's time.

-- A task and its redos. A task that is itself a redo has only itself.
CREATE OR REPLACE FUNCTION tierline.with_redos(p_task_id uuid) RETURNS SETOF tierline.tasks
LANGUAGE sql STABLE AS $$
    SELECT * FROM tierline.tasks WHERE id = p_task_id
    UNION ALL
    SELECT * FROM tierline.tasks WHERE original_id = p_task_id
$$;

-- Recomputed from every record, so that the order in which they arrive cannot matter.
-- The caller holds the task's lock. A redo's lock is taken before its original's.
CREATE OR REPLACE FUNCTION tierline.refresh_outcome(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    original uuid;
BEGIN
    WITH tries AS (
        SELECT id, state, own_resolved, own_value_usd, submitted_at, finished_at, resolved_after, redo_of
        FROM tierline.with_redos(p_task_id)),
    said AS (
        -- A complaint that has only a date, and so that day's end, came before a redo of that day.
        SELECT event, value_usd, coalesce((
                   SELECT min(redo.submitted_at) - interval '1 us' FROM tries redo
                   WHERE event IN ('reopened', 'unresolved') AND extract(microseconds FROM at) = 59999999
                     AND redo.redo_of = task_id AND redo.submitted_at BETWEEN at - interval '1 day' AND at
               ), at) AS at, true AS is_a_record
        FROM tries JOIN tierline.outcome_records ON task_id = tries.id
        UNION ALL
        SELECT CASE WHEN state <> 'completed' OR NOT own_resolved THEN 'unresolved'
                    WHEN own_resolved THEN 'resolved' END,
               own_value_usd, finished_at, false
        FROM tries WHERE finished_at IS NOT NULL
        UNION ALL
        SELECT 'redone', NULL, submitted_at, false FROM tries WHERE id <> p_task_id),
    latest AS (
        SELECT nullif((
            SELECT event FROM said WHERE event IS NOT NULL
            ORDER BY at DESC, is_a_record DESC,
                     array_position(ARRAY['reopened', 'unresolved', 'corrected', 'resolved'], event)
            LIMIT 1), 'redone') AS event,
            (SELECT finished_at + resolved_after FROM tries ORDER BY submitted_at DESC LIMIT 1)
                AS silent_at)
    UPDATE tierline.tasks SET
        outcome = CASE WHEN latest.event IN ('resolved', 'corrected') THEN 'resolved'
                       WHEN latest.event IS NOT NULL THEN 'unresolved'
                       WHEN silent_at <= now() THEN 'resolved' ELSE 'pending' END,
        resolves_at = CASE WHEN latest.event IS NULL THEN silent_at END,
        value_usd = (
            SELECT said.value_usd FROM said WHERE said.value_usd IS NOT NULL
            ORDER BY at DESC, is_a_record DESC, said.value_usd LIMIT 1),
        reworked = EXISTS (SELECT FROM said WHERE event IN ('corrected', 'reopened', 'redone'))
            OR EXISTS (SELECT FROM tierline.steps s WHERE s.task_id = p_task_id AND s.reworked)
    FROM latest WHERE id = p_task_id RETURNING original_id INTO original;
    IF original IS NOT NULL THEN
        PERFORM FROM tierline.tasks WHERE id = original FOR NO KEY UPDATE;
        PERFORM tierline.refresh_outcome(original);
    END IF;
END $$;

-- Returns how many it resolved, so that the caller knows whether to go on.
CREATE OR REPLACE FUNCTION tierline.resolve_silent_tasks(p_most integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    task_id uuid;
    resolved integer := 0;
BEGIN
    FOR task_id IN SELECT id FROM tierline.tasks WHERE outcome = 'pending' AND resolves_at <= now()
                   ORDER BY resolves_at LIMIT p_most FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        PERFORM tierline.refresh_outcome(task_id);
        PERFORM tierline.add_event(task_id, 'outcome', '{"event": "silence", "outcome": "resolved"}');
        resolved := resolved + 1;
    END LOOP;
    RETURN resolved;
END $$;

-- Newest first, like a redo before its original.
CREATE OR REPLACE FUNCTION tierline.lock_for_redo(p_redo uuid, p_first uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM tierline.tasks WHERE id IN (p_redo, p_first) OR original_id = p_redo
    ORDER BY submitted_at DESC FOR NO KEY UPDATE;
END $$;

-- p_first was submitted before p_redo, which rules out a cycle. False if it is a redo of another.
CREATE OR REPLACE FUNCTION tierline.mark_redo(p_redo uuid, p_first uuid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    marked uuid;
    original uuid;
BEGIN
    PERFORM tierline.lock_for_redo(p_redo, p_first);
    SELECT redo_of INTO marked FROM tierline.tasks WHERE id = p_redo;
    IF marked IS NOT NULL THEN
        RETURN marked = p_first;
    END IF;
    SELECT coalesce(original_id, id) INTO original FROM tierline.tasks WHERE id = p_first;
    UPDATE tierline.tasks SET original_id = original, redo_of = coalesce(redo_of, p_first)
    WHERE id = p_redo OR original_id = p_redo;
    PERFORM tierline.refresh_outcome(p_redo);
    PERFORM tierline.add_event(p_first, 'redone', jsonb_build_object('by', p_redo));
    RETURN true;
END $$;

-- Adds to a charge for people's time. An unpriced one thereby gets its price.
CREATE OR REPLACE FUNCTION tierline.amend_human_charge(p_charge_id bigint, p_usd numeric, p_price jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.charges (corrects_id, task_id, step_id, outcome_record_id, tenant, feature,
                                  workflow, step, kind, basis, price, cost_usd, incurred_at, trace_id)
    SELECT id, task_id, step_id, outcome_record_id, tenant, feature, workflow, step,
           CASE WHEN basis = 'unpriced' AND p_usd >= 0 THEN 'human' ELSE 'correction' END, 'computed',
           p_price, trim_scale(p_usd), incurred_at, trace_id
    FROM tierline.charges WHERE id = p_charge_id
    ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION tierline.withdraw_outcomes(p_task_id uuid, p_record_ids text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tierline.outcome_records WHERE task_id = p_task_id AND record_id = ANY (p_record_ids);
    PERFORM tierline.amend_human_charge(id, -coalesce(usd, 0), NULL) FROM (
        SELECT coalesce(corrects_id, id) AS id, sum(cost_usd) AS usd FROM tierline.charges
        WHERE task_id = p_task_id AND outcome_record_id = ANY (p_record_ids) GROUP BY 1) standing
    WHERE usd IS DISTINCT FROM 0;
END $$;

-- The steps that an outcome means by a path or a name.
CREATE OR REPLACE FUNCTION tierline.steps_named(p_task_id uuid, p_named text)
RETURNS SETOF tierline.steps LANGUAGE sql STABLE AS $$
    SELECT * FROM tierline.steps WHERE task_id = p_task_id AND p_named IN (path, name) AND kind <> 'withdrawn'
$$;

-- The ids of the records that `given` replaces: none if it is news, and null if that is unclear.
-- p_others, [{id, at}], are the other rows of its file, whose records it cannot mean.
CREATE OR REPLACE FUNCTION tierline.records_to_replace(given tierline.outcome_records, p_others jsonb)
RETURNS text[] LANGUAGE sql STABLE AS $$
    WITH records AS (
        SELECT *, starts_with(record_id, 'id:') AS has_id, starts_with(given.record_id, 'id:') AS is_by_id,
               NOT EXISTS (
                   SELECT FROM jsonb_to_recordset(p_others) other (id text, at timestamptz)
                   WHERE coalesce(r.record_id = 'id:' || other.id, r.at = other.at)) AS is_free
        FROM tierline.outcome_records r WHERE task_id = given.task_id)
    SELECT coalesce(
        (SELECT array_agg(record_id) FROM records
         WHERE CASE WHEN is_by_id THEN record_id = given.record_id
                    ELSE NOT has_id AND (at = given.at OR fingerprints && given.fingerprints) END),
        -- People write a time as it is shown to them: to the second, the minute or the day.
        (SELECT array_agg(record_id) FROM records
         WHERE is_free AND NOT (has_id AND is_by_id) AND (
             given.at IN (at, date_trunc('second', at), date_trunc('minute', at))
             OR extract(microseconds FROM given.at) = 59999999
                AND (at AT TIME ZONE tierline.timezone())::date = (given.at AT TIME ZONE tierline.timezone())::date)
         HAVING count(*) = 1),
        -- A new id is news, unless its minutes would add to some that it may have been meant for.
        (SELECT '{}'::text[] WHERE NOT EXISTS (
            SELECT FROM records WHERE is_free AND (NOT is_by_id OR human_minutes > 0 AND given.human_minutes > 0))))
$$;

-- Whether other news has come since this record, so that saying it again changes something.
CREATE OR REPLACE FUNCTION tierline.is_overtaken(earlier tierline.outcome_records)
RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM tierline.outcome_records
        WHERE task_id = earlier.task_id AND at > earlier.at AND at <= clock_timestamp()
          AND (event <> earlier.event OR value_usd <> earlier.value_usd
               OR step = earlier.step AND label::text <> earlier.label::text))
$$;

-- Returns recorded, repeat, differs (the id is taken by other content), unclear (what to replace)
-- or redo_of_another. A null p_human_usd leaves the minutes unpriced. p_others is null unless it is
-- a file's row, which may be old however late it comes.
CREATE OR REPLACE FUNCTION tierline.record_outcome(
    p_task_id uuid, p_record jsonb, p_label json, p_human_usd numeric, p_price jsonb, p_redo_of uuid,
    p_replace boolean, p_others jsonb
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    task tierline.tasks;
    given tierline.outcome_records := jsonb_populate_record(NULL::tierline.outcome_records, p_record);
    has_id boolean := starts_with(given.record_id, 'id:');
    is_news_of_now boolean := given.at IS NULL AND p_others IS NULL;
    rivals text[] := '{}';
    rival tierline.outcome_records;
BEGIN
    given.task_id := coalesce((SELECT merged_into FROM tierline.tasks WHERE id = p_task_id), p_task_id);
    given.replaced := '{}';
    IF p_redo_of IS NOT NULL THEN
        PERFORM tierline.lock_for_redo(given.task_id, p_redo_of);
    END IF;
    SELECT * INTO STRICT task FROM tierline.tasks WHERE id = given.task_id FOR NO KEY UPDATE;
    IF p_replace THEN
        rivals := tierline.records_to_replace(given, p_others);
    END IF;
    IF rivals IS NULL THEN
        RETURN 'unclear';
    ELSIF EXISTS (
        SELECT FROM tierline.outcome_records r WHERE task_id = task.id AND CASE
            WHEN p_replace THEN rivals = ARRAY[record_id] AND fingerprints && given.fingerprints
            WHEN has_id THEN record_id = given.record_id AND fingerprints && given.fingerprints
            ELSE replaced && given.fingerprints
                 OR NOT starts_with(record_id, 'id:') AND fingerprints && given.fingerprints
                    AND NOT (is_news_of_now AND tierline.is_overtaken(r)) END) THEN
        RETURN 'repeat';
    ELSIF NOT p_replace AND has_id AND EXISTS (
        SELECT FROM tierline.outcome_records WHERE task_id = task.id AND record_id = given.record_id) THEN
        RETURN 'differs';
    ELSIF p_redo_of IS NOT NULL AND NOT tierline.mark_redo(task.id, p_redo_of) THEN
        RETURN 'redo_of_another';
    ELSIF rivals <> '{}' THEN
        FOR rival IN SELECT * FROM tierline.outcome_records WHERE task_id = task.id AND record_id = ANY (rivals) LOOP
            given.replaced := given.replaced || rival.replaced || rival.fingerprints;
            -- Its time only pointed at the record, which keeps its own time and id.
            IF NOT has_id THEN
                given.at := rival.at;
                IF starts_with(rival.record_id, 'id:') THEN
                    given.record_id := rival.record_id;
                END IF;
            END IF;
        END LOOP;
        PERFORM tierline.withdraw_outcomes(task.id, rivals);
    END IF;
    given.at := coalesce(given.at, clock_timestamp());
    IF EXISTS (SELECT FROM tierline.outcome_records WHERE task_id = task.id AND record_id = given.record_id) THEN
        given.record_id := given.record_id || '@' || extract(epoch FROM given.at);
    END IF;
    INSERT INTO tierline.outcome_records (task_id, record_id, fingerprints, replaced, event, at,
                                          human_minutes, value_usd, step, label, source)
    VALUES (task.id, given.record_id, given.fingerprints, given.replaced, given.event, given.at,
            given.human_minutes, given.value_usd, given.step, p_label, given.source);
    IF given.human_minutes > 0 THEN
        INSERT INTO tierline.charges (task_id, outcome_record_id, tenant, feature, workflow, step,
                                      kind, basis, price, cost_usd, incurred_at, trace_id)
        VALUES (task.id, given.record_id, task.tenant, task.feature, task.workflow,
                regexp_replace(given.step, '^.*/', ''), 'human',
                CASE WHEN p_human_usd IS NULL THEN 'unpriced' ELSE 'computed' END,
                p_price, trim_scale(p_human_usd), given.at, task.trace_id);
    END IF;
    PERFORM tierline.refresh_outcome(task.id);
    PERFORM tierline.add_event(task.id, 'outcome', jsonb_build_object(
        'event', given.event, 'outcome', (SELECT outcome FROM tierline.tasks WHERE id = task.id)));
    RETURN 'recorded';
END $$;

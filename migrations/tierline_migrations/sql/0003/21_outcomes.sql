-- The steps that an outcome means by a path or a name.
CREATE FUNCTION tierline.steps_named(p_task_id uuid, p_named text)
RETURNS SETOF tierline.steps LANGUAGE sql STABLE AS $$
    SELECT * FROM tierline.steps WHERE task_id = p_task_id AND p_named IN (path, name) AND kind <> 'withdrawn'
$$;

-- The step and tier that a task's rework is put down to. p_named, a path or a name, comes first.
-- An outcome can arrive before its step, so a name counts only once the task has such a step.
CREATE OR REPLACE FUNCTION tierline.cause_of_rework(p_task_id uuid, p_named text)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN tierline.source_of_step(coalesce(
        (SELECT id FROM tierline.steps_named(p_task_id, p_named) WHERE p_named IS NOT NULL
         ORDER BY path = p_named DESC, started_at DESC LIMIT 1),
        (SELECT s.id FROM tierline.outcome_records r, tierline.steps_named(p_task_id, r.step) s
         WHERE r.task_id = p_task_id AND (event IN ('corrected', 'reopened') OR source = 'complaint')
         ORDER BY r.at DESC, r.step, s.path = r.step DESC, s.started_at DESC LIMIT 1),
        (SELECT s.id FROM tierline.steps s JOIN tierline.tasks t ON t.id = s.task_id
         WHERE t.id = p_task_id AND (s.reworked OR s.kind = 'model')
         ORDER BY s.reworked DESC, (s.id = t.answer_step_id) IS TRUE DESC, s.started_at DESC LIMIT 1)));
END $$;

INSERT INTO tierline.changes (task_id)
SELECT DISTINCT task_id FROM tierline.outcome_records r
WHERE step IS NOT NULL AND NOT EXISTS (SELECT FROM tierline.steps_named(r.task_id, r.step));

-- The fingerprints of the records that this one replaced, so that an old export cannot bring them back.
ALTER TABLE tierline.outcome_records ADD replaced text[] NOT NULL DEFAULT '{}';

-- The ids of the records that `given` replaces: none if it is news, and null if that is unclear.
-- p_others, [{id, at}], are the other rows of its file, whose records it cannot mean.
CREATE FUNCTION tierline.records_to_replace(given tierline.outcome_records, p_others jsonb)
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
CREATE FUNCTION tierline.is_overtaken(earlier tierline.outcome_records)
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
DROP FUNCTION tierline.record_outcome;
CREATE FUNCTION tierline.record_outcome(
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

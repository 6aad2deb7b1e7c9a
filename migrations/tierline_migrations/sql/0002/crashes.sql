-- Whether a task has got past whatever lost it its last runner. Where steps run side by side, the
-- end of one shows little: another may still be about to kill this runner too.
CREATE FUNCTION tierline.is_past_its_crash(p_task_id uuid, p_finished_scope text)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    run_began_at timestamptz := (
        SELECT at FROM tierline.events WHERE task_id = p_task_id AND type = 'started'
        ORDER BY id DESC LIMIT 1);
BEGIN
    -- A branch's own code leaves no record, so it is given time to strike again.
    IF p_finished_scope <> '' AND run_began_at > now() - interval '1 minute' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM tierline.attempts a, LATERAL (
            SELECT finished_at, superseded FROM tierline.steps WHERE id = a.step_id OFFSET 0) s
        WHERE a.task_id = p_task_id AND a.state IN ('open', 'lost') AND a.started_at < run_began_at
          AND s.finished_at IS NULL AND NOT s.superseded);
END $$;

CREATE OR REPLACE FUNCTION tierline.finish_step(p_task_id uuid, p_step_id uuid, p_result json, p_error jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    step record;
BEGIN
    UPDATE tierline.steps SET result = p_result, error = p_error, finished_at = now()
    WHERE id = p_step_id AND finished_at IS NULL RETURNING path, scope INTO step;
    IF FOUND THEN
        UPDATE tierline.tasks SET crashes = 0
        WHERE id = p_task_id AND CASE WHEN crashes > 0 THEN tierline.is_past_its_crash(id, step.scope) END;
        IF p_error IS NOT NULL THEN
            PERFORM tierline.add_event(p_task_id, 'step_failed',
                jsonb_build_object('step', step.path, 'error', p_error ->> 'message'));
        END IF;
    END IF;
END $$;

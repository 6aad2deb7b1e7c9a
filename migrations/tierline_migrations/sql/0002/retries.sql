-- A cancelled task's call goes on to its end. A retry waits for it, and so keeps its result where it
-- would otherwise make the same call beside it.

CREATE FUNCTION tierline.has_call_in_flight(p_task_id uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tierline.attempts WHERE task_id = p_task_id AND state = 'open'
                   AND purpose <> 'audit');
END $$;

-- They queue like new tasks, so that many timers firing at once starve no other tenant.
CREATE OR REPLACE FUNCTION tierline.unpark_due_tasks() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task record;
BEGIN
    FOR task IN SELECT id, tenant, least(due_at, now()) AS due_at FROM tierline.tasks
                WHERE state = 'waiting' AND (due_at <= now()
                    OR awaited_caps_version < (SELECT caps_version FROM tierline.settings))
                  AND NOT tierline.has_call_in_flight(id)
                ORDER BY priority DESC, submitted_at LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        PERFORM tierline.unpark_task(task.id, task.due_at, tierline.next_queue_rank(task.tenant));
    END LOOP;
END $$;

-- With p_fresh_version, every step is set aside and the task starts again on that version.
-- Returns `gone` for a task that has no content left to run on.
CREATE OR REPLACE FUNCTION tierline.retry_task(p_task_id uuid, p_fresh_version integer, p_budget_usd numeric)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    task tierline.tasks;
BEGIN
    SELECT * INTO task FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    IF NOT FOUND OR task.state NOT IN ('failed', 'cancelled') THEN
        RETURN task.state;
    ELSIF task.content_gone_at IS NOT NULL THEN
        RETURN 'gone';
    END IF;
    -- A failure that a successful step followed was caught, and stands, unless the task ended on it.
    -- The others are forgotten, with whatever began after them and so may follow from them.
    WITH forgotten AS (
        SELECT id, scope, finished_at FROM tierline.steps failed
        WHERE task_id = task.id AND NOT superseded AND error IS NOT NULL
          AND (id = ANY (task.steps_at_fault) OR NOT EXISTS (
            SELECT FROM tierline.steps later
            WHERE later.task_id = task.id AND NOT later.superseded AND later.error IS NULL
              AND later.kind <> 'map' AND later.finished_at IS NOT NULL
              AND later.started_at >= failed.finished_at
              AND NOT tierline.run_side_by_side(later.scope, failed.scope))))
    UPDATE tierline.steps s SET superseded = true
    WHERE task_id = task.id AND NOT superseded AND (p_fresh_version IS NOT NULL OR EXISTS (
        SELECT FROM forgotten WHERE id = s.id OR s.started_at >= forgotten.finished_at
            AND NOT tierline.run_side_by_side(s.scope, forgotten.scope)));
    -- A fresh start reads the task's signals again. A person's answer was to the old draft.
    UPDATE tierline.signals SET taken_by = NULL WHERE task_id = task.id AND taken_by IN (
        SELECT id FROM tierline.steps WHERE task_id = task.id AND superseded AND kind = 'wait');
    UPDATE tierline.tasks SET
        state = 'queued', due_at = now(), queue_rank = tierline.next_queue_rank(tenant),
        waited_ms = waited_ms + tierline.elapsed_ms(finished_at, now()), finished_at = NULL,
        error = NULL, traceback = NULL, steps_at_fault = NULL, crashes = 0,
        output_gone_at = NULL, spans_gone_at = NULL,
        budget_usd = coalesce(p_budget_usd, budget_usd),
        workflow_version = coalesce(p_fresh_version, workflow_version),
        is_version_pinned = is_version_pinned AND p_fresh_version IS NULL,
        -- What a bad canary failed would only fail again under it.
        policy_version = CASE
            WHEN purpose = 'serve' AND (p_fresh_version IS NOT NULL OR tierline.has_withdrawn_version(task))
            THEN tierline.version_for_another_try(task.id) ELSE policy_version END
    WHERE id = task.id;
    UPDATE tierline.tasks SET state = 'waiting', parked_at = clock_timestamp()
    WHERE id = task.id AND tierline.has_call_in_flight(id);
    PERFORM tierline.refresh_outcome(task.id);
    PERFORM tierline.add_event(task.id, 'retried');
    RETURN task.state;
END $$;

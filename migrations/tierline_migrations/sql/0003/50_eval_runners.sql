-- An eval's tasks run in a process of their own, in which no tool acts however it is reached.

-- The purpose of the tasks that it claims; null for any.
ALTER TABLE tierline.runners ADD COLUMN purpose text CHECK (purpose IN ('serve', 'eval'));

CREATE INDEX tasks_eval_queue ON tierline.tasks (queue_rank) WHERE state = 'queued' AND purpose = 'eval';

DROP FUNCTION tierline.claim_task;
-- Returns the task, or null. If the answer is lost, the runner's renewals find it and hand it back.
CREATE FUNCTION tierline.claim_task(
    p_runner_id uuid, p_versions jsonb, p_lease interval, p_purpose text DEFAULT NULL
) RETURNS json LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET enable_sort = off AS $$
DECLARE
    task tierline.tasks;
    urgent tierline.tasks;
BEGIN
    IF p_purpose = 'eval' THEN
        -- Apart, so that its index spares it production's backlog.
        SELECT * INTO task FROM tierline.tasks t
        WHERE state = 'queued' AND purpose = 'eval' AND tierline.runnable_version(t, p_versions) IS NOT NULL
          AND (SELECT true FROM tierline.tasks u
               WHERE u.state = 'queued' AND u.tenant = t.tenant AND u.priority > t.priority
                 AND u.purpose = 'serve' AND tierline.runnable_version(u, p_versions) IS NOT NULL
               ORDER BY u.priority DESC LIMIT 1) IS NULL
        ORDER BY queue_rank LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    ELSE
        SELECT * INTO task FROM tierline.tasks t
        WHERE state = 'queued' AND (purpose = p_purpose) IS NOT FALSE
          AND tierline.runnable_version(t, p_versions) IS NOT NULL
        ORDER BY queue_rank, priority DESC LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    END IF;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    -- The turn is the tenant's, and goes to its most urgent task; the two swap places.
    SELECT * INTO urgent FROM tierline.tasks t
    WHERE state = 'queued' AND tenant = task.tenant AND priority > task.priority
      AND task.queue_rank > 0 AND (purpose = p_purpose) IS NOT FALSE
      AND tierline.runnable_version(t, p_versions) IS NOT NULL
    ORDER BY priority DESC, queue_rank LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE tierline.tasks SET queue_rank = urgent.queue_rank WHERE id = task.id;
        task := urgent;
    END IF;
    PERFORM tierline.add_span(task, 'queue', task.due_at, jsonb_build_object('tierline.run', task.fence + 1));
    UPDATE tierline.tasks SET
        state = 'running', runner_id = p_runner_id, fence = fence + 1,
        lease_expires_at = now() + p_lease,
        workflow_version = tierline.runnable_version(task, p_versions), is_version_pinned = true,
        queued_ms = queued_ms + tierline.elapsed_ms(due_at, now()), due_at = NULL, queue_rank = 0
    WHERE id = task.id RETURNING * INTO task;
    PERFORM tierline.add_event(task.id, 'started');
    RETURN row_to_json(task);
END $$;

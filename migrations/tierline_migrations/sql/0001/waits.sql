-- Parked tasks, and the signals and times that wake them.

-- Waits, questions and sleeps that have begun and not ended.
CREATE VIEW tierline.open_waits AS
SELECT id, task_id, name, path, kind, request, wake_at, started_at FROM tierline.steps
WHERE finished_at IS NULL AND NOT superseded AND kind IN ('wait', 'human', 'sleep');

-- Signals that an open wait could take. One that came too late stays for a later wait.
CREATE VIEW tierline.offered_signals AS
SELECT w.task_id, w.id AS step_id, s.id, s.value, s.human_minutes
FROM tierline.open_waits w JOIN tierline.signals s ON s.task_id = w.task_id
WHERE w.kind <> 'sleep' AND s.taken_by IS NULL AND s.rejection IS NULL
  AND coalesce(s.for_step_id = w.id, s.name IN (w.name, w.path))
  AND s.received_at <= coalesce(w.wake_at, 'infinity');

-- Returns {status: fenced | timed_out | waiting} or {status: signal, id, value, human_minutes}.
CREATE FUNCTION tierline.poll_wait(
    p_task_id uuid, p_fence integer, p_step jsonb, p_request json, p_timeout interval
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    step tierline.steps;
    signal record;
    is_new boolean;
BEGIN
    IF NOT tierline.lock_owned_task(p_task_id, p_fence) THEN
        RETURN '{"status": "fenced"}';
    END IF;
    is_new := tierline.begin_step(p_task_id, p_step, p_request, clock_timestamp() + p_timeout);
    SELECT * INTO STRICT step FROM tierline.steps WHERE id = (p_step ->> 'id')::uuid;
    SELECT * INTO signal FROM tierline.offered_signals
    WHERE task_id = p_task_id AND step_id = step.id ORDER BY id LIMIT 1;
    IF FOUND THEN
        RETURN json_build_object('status', 'signal', 'id', signal.id, 'value', signal.value,
                                 'human_minutes', signal.human_minutes::text);
    END IF;
    IF step.wake_at <= clock_timestamp() THEN
        PERFORM tierline.finish_step(p_task_id, step.id, 'null', NULL);
        RETURN '{"status": "timed_out"}';
    END IF;
    IF step.kind = 'human' AND NOT EXISTS (
        SELECT FROM tierline.events WHERE NOT is_new AND task_id = p_task_id AND type = 'question'
          AND details ->> 'question_id' = step.id::text)
    THEN
        PERFORM tierline.announce(p_task_id, 'question', p_request, jsonb_build_object(
            'question_id', step.id, 'step', step.path, 'expires_at', step.wake_at));
    END IF;
    RETURN '{"status": "waiting"}';
END $$;

-- Returns taken, gone (another branch has it) or fenced.
-- p_work is {basis, cost_usd, price, is_rework, draft_step_id}.
CREATE FUNCTION tierline.take_signal(
    p_task_id uuid, p_fence integer, p_step_id uuid, p_signal_id bigint, p_result json, p_work jsonb
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    signal tierline.signals;
BEGIN
    IF NOT tierline.lock_owned_task(p_task_id, p_fence) THEN
        RETURN 'fenced';
    END IF;
    SELECT * INTO STRICT signal FROM tierline.signals WHERE id = p_signal_id;
    IF signal.taken_by IS NOT NULL THEN
        RETURN CASE WHEN signal.taken_by = p_step_id THEN 'taken' ELSE 'gone' END;
    END IF;
    UPDATE tierline.signals SET taken_by = p_step_id, rejection = NULL WHERE id = signal.id;
    PERFORM tierline.finish_step(p_task_id, p_step_id, p_result, NULL);
    IF p_work IS NOT NULL THEN
        INSERT INTO tierline.charges (task_id, step_id, tenant, feature, workflow, step, kind, basis,
                                      price, cost_usd, incurred_at, trace_id)
        SELECT t.id, s.id, t.tenant, t.feature, t.workflow, s.name, 'human', work.basis, work.price,
               trim_scale(work.cost_usd), signal.received_at, t.trace_id
        FROM tierline.tasks t, tierline.steps s,
             jsonb_populate_record(NULL::tierline.charges, p_work) work
        WHERE t.id = p_task_id AND s.id = p_step_id;
    END IF;
    IF (p_work ->> 'is_rework')::boolean THEN
        UPDATE tierline.steps SET reworked = true, draft_step_id = (p_work ->> 'draft_step_id')::uuid
        WHERE id = p_step_id;
        PERFORM tierline.refresh_outcome(p_task_id);
    END IF;
    RETURN 'taken';
END $$;

CREATE FUNCTION tierline.reject_signal(
    p_task_id uuid, p_fence integer, p_signal_id bigint, p_problem text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    signal_name text;
BEGIN
    IF NOT tierline.lock_owned_task(p_task_id, p_fence) THEN
        RETURN false;
    END IF;
    UPDATE tierline.signals SET rejection = p_problem
    WHERE id = p_signal_id AND rejection IS NULL AND taken_by IS NULL RETURNING name INTO signal_name;
    IF FOUND THEN
        PERFORM tierline.add_event(p_task_id, 'signal_rejected',
            jsonb_build_object('name', signal_name, 'problem', p_problem));
    END IF;
    RETURN true;
END $$;

-- A task that waits for money also looks again now and then: a period ends, or a correction frees some.
CREATE FUNCTION tierline.park_task(
    p_task_id uuid, p_fence integer, p_awaited_caps_version integer, p_recheck interval
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT tierline.lock_owned_task(p_task_id, p_fence) THEN
        RETURN;
    END IF;
    UPDATE tierline.tasks SET
        state = 'waiting', parked_at = clock_timestamp(), runner_id = NULL, lease_expires_at = NULL,
        crashes = 0, awaited_caps_version = p_awaited_caps_version,
        due_at = least(
            (SELECT min(wake_at) FROM tierline.open_waits WHERE task_id = p_task_id),
            CASE WHEN p_awaited_caps_version IS NOT NULL THEN least(
                now() + p_recheck,
                (SELECT min(ends_at) FROM tierline.accounts WHERE ends_at > now())) END)
    WHERE id = p_task_id;
    PERFORM tierline.add_event(p_task_id, 'waiting', jsonb_build_object('steps',
        ARRAY(SELECT path FROM tierline.open_waits WHERE task_id = p_task_id ORDER BY started_at)));
    -- A signal may have come while the workflow was unwinding, or its other branches were running.
    PERFORM tierline.unpark_if_signalled(p_task_id);
END $$;

-- The caller holds the task's lock, for this and the next.
CREATE FUNCTION tierline.unpark_task(p_task_id uuid, p_since timestamptz, p_queue_rank bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.add_span(t, 'wait', parked_at) FROM tierline.tasks t
    WHERE id = p_task_id AND state = 'waiting';
    UPDATE tierline.tasks SET
        state = 'queued', queue_rank = p_queue_rank, due_at = greatest(p_since, parked_at),
        waited_ms = waited_ms + tierline.elapsed_ms(parked_at, p_since), parked_at = NULL
    WHERE id = p_task_id AND state = 'waiting';
END $$;

CREATE FUNCTION tierline.unpark_if_signalled(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM tierline.offered_signals WHERE task_id = p_task_id) THEN
        PERFORM tierline.unpark_task(p_task_id, clock_timestamp(), 0);
    END IF;
END $$;

-- They queue like new tasks, so that many timers firing at once starve no other tenant.
CREATE FUNCTION tierline.unpark_due_tasks() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    task record;
BEGIN
    FOR task IN SELECT id, tenant, least(due_at, now()) AS due_at FROM tierline.tasks
                WHERE state = 'waiting' AND (due_at <= now()
                    OR awaited_caps_version < (SELECT caps_version FROM tierline.settings))
                ORDER BY priority DESC, submitted_at LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        PERFORM tierline.unpark_task(task.id, task.due_at, tierline.next_queue_rank(task.tenant));
    END LOOP;
END $$;

-- Returns {state, status: recorded | repeat | closed}; closed if nothing can take it now.
CREATE FUNCTION tierline.send_signal(p_task_id uuid, p_signal jsonb, p_value json)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    given tierline.signals := jsonb_populate_record(NULL::tierline.signals, p_signal);
    status text := 'recorded';
BEGIN
    PERFORM FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    -- An answer to a question that a retry has set aside may be given again.
    ELSIF EXISTS (SELECT FROM tierline.signals s
                  LEFT JOIN tierline.steps asked ON asked.id = coalesce(taken_by, for_step_id)
                  WHERE s.task_id = p_task_id AND s.name = given.name AND once_key = given.once_key
                    AND rejection IS NULL AND asked.superseded IS NOT TRUE) THEN
        status := 'repeat';
    ELSIF EXISTS (SELECT FROM tierline.tasks WHERE id = p_task_id AND state = 'completed')
          OR given.for_step_id IS NOT NULL
          AND NOT EXISTS (SELECT FROM tierline.open_questions WHERE id = given.for_step_id) THEN
        status := 'closed';
    ELSE
        -- It answers one question, and leaves open the others of that name.
        given.for_step_id := coalesce(given.for_step_id, (
            SELECT q.id FROM tierline.open_questions q JOIN tierline.steps s USING (id)
            WHERE q.task_id = p_task_id AND given.name IN (s.name, s.path) ORDER BY asked_at LIMIT 1));
        INSERT INTO tierline.signals (task_id, name, once_key, for_step_id, value, human_minutes)
        VALUES (p_task_id, given.name, given.once_key, given.for_step_id, p_value, given.human_minutes);
        PERFORM tierline.add_event(p_task_id, 'signal', jsonb_build_object('name', given.name));
        PERFORM tierline.unpark_if_signalled(p_task_id);
    END IF;
    RETURN jsonb_build_object(
        'status', status, 'state', (SELECT state FROM tierline.tasks WHERE id = p_task_id));
END $$;

CREATE VIEW tierline.open_questions AS
SELECT w.id, w.task_id, t.key, t.tenant, t.workflow, w.path AS step, w.request,
       w.started_at AS asked_at, w.wake_at AS expires_at
FROM tierline.open_waits w JOIN tierline.tasks t ON t.id = w.task_id
WHERE w.kind = 'human' AND t.finished_at IS NULL AND coalesce(w.wake_at > now(), true)
  AND NOT EXISTS (
      SELECT FROM tierline.offered_signals o WHERE o.task_id = w.task_id AND o.step_id = w.id);

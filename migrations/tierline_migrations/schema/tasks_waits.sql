-- Parked tasks, and the signals and times that wake them.

-- Waits, questions and sleeps that have begun and not ended.
CREATE OR REPLACE VIEW tierline.open_waits AS
SELECT id, task_id, name, path, kind, request, wake_at, started_at FROM tierline.steps
WHERE finished_at IS NULL AND NOT superseded AND kind IN ('wait', 'human', 'sleep');

-- Signals that an open wait could take. One that came too late stays for a later wait.
CREATE OR REPLACE VIEW tierline.offered_signals AS
SELECT w.task_id, w.id AS step_id, s.id, s.value, s.human_minutes
FROM tierline.open_waits w JOIN tierline.signals s ON s.task_id = w.task_id
WHERE w.kind <> 'sleep' AND s.taken_by IS NULL AND s.rejection IS NULL
  AND coalesce(s.for_step_id = w.id, s.name IN (w.name, w.path))
  AND s.received_at <= coalesce(w.wake_at, 'infinity');

CREATE OR REPLACE VIEW tierline.open_questions AS
SELECT w.id, w.task_id, t.key, t.tenant, t.workflow, w.path AS step, w.request,
       w.started_at AS asked_at, w.wake_at AS expires_at
FROM tierline.open_waits w JOIN tierline.tasks t ON t.id = w.task_id
WHERE w.kind = 'human' AND t.finished_at IS NULL AND coalesce(w.wake_at > now(), true)
  AND NOT EXISTS (
      SELECT FROM tierline.offered_signals o WHERE o.task_id = w.task_id AND o.step_id = w.id);

-- Returns {status: fenced | timed_out | waiting} or {status: signal, id, value}.
CREATE OR REPLACE FUNCTION tierline.poll_wait(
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
    UPDATE tierline.steps SET usual_minutes = (p_step ->> 'usual_minutes')::numeric
    WHERE id = (p_step ->> 'id')::uuid AND usual_minutes IS NULL AND p_step ->> 'usual_minutes' IS NOT NULL;
    SELECT * INTO STRICT step FROM tierline.steps WHERE id = (p_step ->> 'id')::uuid;
    SELECT * INTO signal FROM tierline.offered_signals
    WHERE task_id = p_task_id AND step_id = step.id ORDER BY id LIMIT 1;
    IF FOUND THEN
        RETURN json_build_object('status', 'signal', 'id', signal.id, 'value', signal.value);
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

-- Returns taken, gone (another branch has it) or fenced. p_work is {is_rework, draft_step_id}.
CREATE OR REPLACE FUNCTION tierline.take_signal(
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
    PERFORM tierline.charge_signal(signal.id, p_step_id);
    IF (p_work ->> 'is_rework')::boolean THEN
        UPDATE tierline.steps SET reworked = true, draft_step_id = (p_work ->> 'draft_step_id')::uuid
        WHERE id = p_step_id;
        PERFORM tierline.refresh_outcome(p_task_id);
    END IF;
    RETURN 'taken';
END $$;

CREATE OR REPLACE FUNCTION tierline.reject_signal(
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
CREATE OR REPLACE FUNCTION tierline.park_task(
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
CREATE OR REPLACE FUNCTION tierline.unpark_task(p_task_id uuid, p_since timestamptz, p_queue_rank bigint)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.add_span(t, 'wait', parked_at) FROM tierline.tasks t
    WHERE id = p_task_id AND state = 'waiting';
    UPDATE tierline.tasks SET
        state = 'queued', queue_rank = p_queue_rank, due_at = greatest(p_since, parked_at),
        waited_ms = waited_ms + tierline.elapsed_ms(parked_at, p_since), parked_at = NULL
    WHERE id = p_task_id AND state = 'waiting';
END $$;

CREATE OR REPLACE FUNCTION tierline.unpark_if_signalled(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM tierline.offered_signals WHERE task_id = p_task_id) THEN
        PERFORM tierline.unpark_task(p_task_id, clock_timestamp(), 0);
    END IF;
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

-- p_signal has `rejection` if its value does not fit.
-- Returns {state, status: recorded | repeat | misfit | closed}; closed if nothing can take it now.
CREATE OR REPLACE FUNCTION tierline.send_signal(p_task_id uuid, p_signal jsonb, p_value json)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    given tierline.signals := jsonb_populate_record(NULL::tierline.signals, p_signal);
    task tierline.tasks;
    step tierline.steps;
    same_work tierline.signals;
    status text;
BEGIN
    SELECT * INTO task FROM tierline.tasks WHERE id = p_task_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    status := CASE
        -- An answer to a question that a retry has set aside may be given again.
        WHEN EXISTS (SELECT FROM tierline.signals s
                     LEFT JOIN tierline.steps asked ON asked.id = coalesce(taken_by, for_step_id)
                     WHERE s.task_id = task.id AND s.name = given.name AND once_key = given.once_key
                       AND rejection IS NULL AND asked.superseded IS NOT TRUE) THEN 'repeat'
        WHEN given.rejection IS NOT NULL THEN 'misfit'
        WHEN task.state = 'completed' OR given.for_step_id IS NOT NULL
             AND NOT EXISTS (SELECT FROM tierline.open_questions WHERE id = given.for_step_id) THEN 'closed'
        ELSE 'recorded' END;
    SELECT * INTO same_work FROM tierline.signals
    WHERE task_id = task.id AND name = given.name AND (once_key = given.once_key OR awaits_mending)
      AND human_minutes IS NOT DISTINCT FROM given.human_minutes ORDER BY is_charged DESC, id DESC LIMIT 1;
    -- It answers one question, and leaves open the others of that name.
    SELECT * INTO step FROM tierline.steps WHERE id = coalesce(given.for_step_id, (
        SELECT id FROM tierline.open_waits w
        WHERE task_id = task.id AND kind <> 'sleep' AND given.name IN (name, path)
          AND coalesce(wake_at > now(), true)
          AND NOT EXISTS (SELECT FROM tierline.offered_signals WHERE task_id = task.id AND step_id = w.id)
        ORDER BY kind <> 'human', started_at LIMIT 1));

    IF status = 'recorded' THEN
        UPDATE tierline.signals SET awaits_mending = false WHERE id = same_work.id;
        given.for_step_id := CASE WHEN step.kind = 'human' AND task.finished_at IS NULL THEN step.id END;
    -- One that is not taken in is kept for its minutes alone. The same answer with other minutes is
    -- another person's.
    ELSIF same_work.id IS NULL AND (CASE status
        WHEN 'repeat' THEN given.human_minutes > 0 AND given.for_step_id IS NOT NULL
        WHEN 'misfit' THEN given.human_minutes > 0
        ELSE given.human_minutes > 0 OR given.for_step_id IS NOT NULL
             AND NOT EXISTS (SELECT FROM tierline.charges WHERE task_id = task.id AND step_id = step.id)
             AND NOT EXISTS (SELECT FROM tierline.signals WHERE task_id = task.id AND for_step_id = step.id) END)
    THEN
        given.rejection := coalesce(given.rejection, 'it came too late');
        given.for_step_id := NULL;
        p_value := 'null';
    ELSE
        RETURN jsonb_build_object('status', status, 'state', task.state);
    END IF;

    INSERT INTO tierline.signals (task_id, name, once_key, for_step_id, value, human_minutes, rejection,
                                  is_charged, awaits_mending)
    VALUES (task.id, given.name, given.once_key, given.for_step_id, p_value, given.human_minutes,
            CASE WHEN status <> 'recorded' THEN given.rejection END,
            same_work.id IS NOT NULL AND given.human_minutes IS NOT NULL, status = 'misfit')
    RETURNING id INTO given.id;
    -- Without minutes it is left for the step, which may have been asked by code that did not store its usual ones.
    IF status <> 'recorded' OR step.usual_minutes IS NOT NULL
       OR given.human_minutes IS NOT NULL AND (step.id IS NOT NULL OR task.finished_at IS NOT NULL) THEN
        PERFORM tierline.charge_signal(given.id, step.id);
    END IF;
    PERFORM tierline.add_event(task.id, 'signal', jsonb_build_object('name', given.name));
    IF status = 'recorded' THEN
        PERFORM tierline.unpark_if_signalled(task.id);
    ELSE
        PERFORM tierline.add_event(task.id, 'signal_rejected',
            jsonb_build_object('name', given.name, 'problem', given.rejection));
    END IF;
    RETURN jsonb_build_object('status', status, 'state', (SELECT state FROM tierline.tasks WHERE id = task.id));
END $$;

-- A person's minutes are charged whatever becomes of their answer: as it comes or, if it is not yet
-- known which step they belong to, once a step takes it or the task ends.
-- With no minutes given, a question is charged its usual ones, once.
CREATE OR REPLACE FUNCTION tierline.charge_signal(p_signal_id bigint, p_step_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH signal AS (
        UPDATE tierline.signals SET is_charged = true WHERE id = p_signal_id AND NOT is_charged RETURNING *)
    INSERT INTO tierline.charges (task_id, step_id, tenant, feature, workflow, step, kind, basis, price,
                                  cost_usd, incurred_at, trace_id)
    SELECT t.id, s.id, t.tenant, t.feature, t.workflow, s.name, 'human',
           CASE WHEN minutes * rate IS NULL THEN 'unpriced'
                WHEN signal.human_minutes IS NULL THEN 'estimated' ELSE 'computed' END,
           jsonb_build_object('usd_per_hour', rate::text, 'minutes', minutes::text),
           trim_scale(round(minutes * rate / 60, 12)), signal.received_at, t.trace_id
    FROM signal JOIN tierline.tasks t ON t.id = signal.task_id LEFT JOIN tierline.steps s ON s.id = p_step_id,
         LATERAL (SELECT coalesce(signal.human_minutes, s.usual_minutes) AS minutes,
                         tierline.rate_on(human_rates, (signal.received_at AT TIME ZONE timezone)::date) AS rate
                  FROM tierline.settings) work
    WHERE signal.human_minutes > 0 OR s.kind = 'human'
          AND NOT EXISTS (SELECT FROM tierline.charges WHERE task_id = t.id AND step_id = s.id);
END $$;

CREATE OR REPLACE FUNCTION tierline.charge_untaken_signals() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.charge_signal(id, for_step_id) FROM tierline.signals
    WHERE task_id = NEW.id AND NOT is_charged AND (human_minutes > 0 OR for_step_id IS NOT NULL) ORDER BY id;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER charge_untaken_signals AFTER UPDATE OF finished_at ON tierline.tasks FOR EACH ROW
    WHEN (NEW.finished_at IS NOT NULL AND NEW.policy_version <> 'outside')
    EXECUTE FUNCTION tierline.charge_untaken_signals();

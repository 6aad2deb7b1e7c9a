-- Evals. A run is one set on one target. Its cases are tasks that wait for their turn: each one's
-- end records its result and lets the next go, so a run needs no process to watch over it.
-- Locks are taken in one order: an ending task's row, then the run's.

CREATE OR REPLACE FUNCTION tierline.drop_eval_case() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.eval_case := NULL;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER drop_eval_case BEFORE UPDATE OF content_gone_at ON tierline.tasks
    FOR EACH ROW WHEN (NEW.content_gone_at IS NOT NULL AND NEW.purpose = 'eval')
    EXECUTE FUNCTION tierline.drop_eval_case();

-- The caller holds the run's lock. The budgets of the cases in flight never add up to more than
-- is left of the run's, so the ledger's holds keep that cap too.
CREATE OR REPLACE FUNCTION tierline.begin_eval_cases(run tierline.eval_runs) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    in_flight record;
    next record;
    part_usd numeric;
BEGIN
    LOOP
        SELECT count(*), coalesce(sum(t.budget_usd), 0) AS usd INTO in_flight
        FROM tierline.eval_cases c JOIN tierline.tasks t ON t.id = c.task_id
        WHERE c.run_id = run.id AND c.state = 'begun';
        EXIT WHEN in_flight.count >= run.concurrency;
        SELECT t.id, t.tenant, t.budget_usd INTO next
        FROM tierline.eval_cases c JOIN tierline.tasks t ON t.id = c.task_id
        WHERE c.run_id = run.id AND c.state = 'held'
        ORDER BY c.position LIMIT 1 FOR NO KEY UPDATE OF t SKIP LOCKED;
        EXIT WHEN NOT FOUND;
        IF run.budget_usd IS NOT NULL THEN
            part_usd := trim_scale(greatest(0, least(
                trunc((run.budget_usd - run.spent_usd) / run.concurrency, 12),
                run.budget_usd - run.spent_usd - in_flight.usd)));
            UPDATE tierline.tasks SET budget_usd = least(budget_usd, part_usd) WHERE id = next.id;
        END IF;
        UPDATE tierline.eval_cases SET state = 'begun',
            is_capped_by_run = part_usd IS NOT NULL AND coalesce(part_usd < next.budget_usd, true)
        WHERE task_id = next.id;
        PERFORM tierline.unpark_task(next.id, now(), tierline.next_queue_rank(next.tenant));
    END LOOP;
END $$;

-- The three arrays go side by side. Each of p_tasks is what submit_task takes, with `case_key`
-- and `case_name`. No runner sees a task before it is marked, since this is one transaction.
CREATE OR REPLACE FUNCTION tierline.start_eval(
    p_run jsonb, p_timeout interval, p_tasks jsonb, p_inputs json, p_cases json
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    run tierline.eval_runs := jsonb_populate_record(NULL::tierline.eval_runs, p_run);
BEGIN
    INSERT INTO tierline.eval_runs (
        set_name, digest, target, policy_version, gate, budget_usd, concurrency, is_scheduled,
        is_accepted, baseline_id, given_baseline, notes, deadline_at)
    VALUES (
        run.set_name, run.digest, run.target, run.policy_version, run.gate, run.budget_usd,
        least(run.concurrency, jsonb_array_length(p_tasks)), run.is_scheduled, run.is_accepted,
        run.baseline_id, run.given_baseline, run.notes, now() + p_timeout)
    RETURNING * INTO run;
    PERFORM tierline.submit_task(task || '{"purpose": "eval"}', input)
    FROM ROWS FROM (jsonb_array_elements(p_tasks), json_array_elements(p_inputs)) given (task, input);
    UPDATE tierline.tasks SET
        purpose = 'eval', policy_version = run.policy_version, eval_case = given.eval_case,
        resolved_after = NULL, state = 'waiting', parked_at = now(), due_at = NULL
    FROM ROWS FROM (jsonb_array_elements(p_tasks), json_array_elements(p_cases)) given (task, eval_case)
    WHERE id = (given.task ->> 'id')::uuid;
    INSERT INTO tierline.eval_cases (task_id, run_id, position, key, name)
    SELECT (task ->> 'id')::uuid, run.id, position, task ->> 'case_key', task ->> 'case_name'
    FROM jsonb_array_elements(p_tasks) WITH ORDINALITY given (task, position);
    PERFORM tierline.begin_eval_cases(run);
    RETURN run.id;
END $$;

-- A call that was not let through leaves no attempt. `p_refusal` is what `open_attempt` answers.
CREATE OR REPLACE FUNCTION tierline.note_eval_refusal(p_task_id uuid, p_refusal jsonb)
RETURNS void LANGUAGE sql AS $$
    UPDATE tierline.eval_cases SET refusal = CASE
        WHEN p_refusal ->> 'status' = 'failing' THEN 'down'
        WHEN p_refusal ->> 'status' <> 'exceeded' OR (p_refusal -> 'is_overflow_cap')::boolean THEN NULL
        WHEN p_refusal ? 'caps_version' THEN 'cap'
        WHEN is_capped_by_run THEN 'task_budget' END
    WHERE task_id = p_task_id AND refusal IS NULL
$$;

-- Why a case's end says nothing of the target's quality, or null. It quotes no text of the case.
-- A fault counts even if another tier then answered, which is not the target that was asked for.
CREATE OR REPLACE FUNCTION tierline.why_unscored(task tierline.tasks, ended tierline.eval_cases)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF task.state = 'cancelled' THEN
        RETURN format('%s was cancelled; run the eval again', ended.name);
    END IF;
    IF ended.refusal = 'cap' THEN
        RETURN format('%s met a cap; see `tierline budget list`, and raise it', ended.name);
    ELSIF ended.refusal = 'task_budget' THEN
        RETURN format('%s did not fit its part, $%s, of what was left of the run''s cap; '
                      'raise `budget_usd`, or lower `concurrency`', ended.name, round(task.budget_usd, 6));
    END IF;
    IF ended.refusal = 'down' OR EXISTS (
        SELECT FROM (SELECT DISTINCT ON (step_id, tier) state, error_code FROM tierline.attempts
                     WHERE task_id = task.id AND tier IS NOT NULL
                     ORDER BY step_id, tier, started_at DESC) last
        -- These three are about the request, and would come again.
        WHERE state = 'failed' AND error_code NOT IN ('bad_request', 'context_overflow', 'unsupported'))
    THEN
        RETURN format('a tier was down for %s; see `tierline show %s`', ended.name, task.id);
    END IF;
    RETURN NULL;
END $$;

-- Runs before retention's trigger, which is deferred. A later `tierline retry` changes no result.
CREATE OR REPLACE FUNCTION tierline.end_eval_case() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    ended tierline.eval_cases;
    run tierline.eval_runs;
BEGIN
    SELECT * INTO run FROM tierline.eval_runs WHERE id = (
        SELECT run_id FROM tierline.eval_cases WHERE task_id = NEW.id AND state <> 'ended')
    FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    UPDATE tierline.eval_cases SET
        state = 'ended',
        error_type = coalesce(split_part(NEW.error, ':', 1), nullif(NEW.state, 'completed')),
        is_right = NEW.state = 'completed' AND EXISTS (
            SELECT FROM tierline.steps WHERE task_id = NEW.id AND kind = 'value' AND path = 'verdict'
              AND NOT superseded AND result::text = '"right"'),
        cost_usd = (SELECT trim_scale(coalesce(sum(cost_usd), 0)) FROM tierline.charges WHERE task_id = NEW.id),
        latency_ms = greatest(
            tierline.elapsed_ms(NEW.submitted_at, NEW.finished_at) - NEW.waited_ms - NEW.queued_ms, 0)
    WHERE task_id = NEW.id RETURNING * INTO ended;
    UPDATE tierline.eval_runs SET spent_usd = spent_usd + NEW.spent_usd + NEW.held_usd,
        problem = coalesce(problem, tierline.why_unscored(NEW, ended))
    WHERE id = run.id RETURNING * INTO run;
    IF run.problem IS NULL THEN
        PERFORM tierline.begin_eval_cases(run);
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER end_eval_case AFTER UPDATE OF finished_at ON tierline.tasks
    FOR EACH ROW WHEN (NEW.purpose = 'eval' AND NEW.finished_at IS NOT NULL)
    EXECUTE FUNCTION tierline.end_eval_case();

-- Once, whoever asks. After a failed gate, a run that has no gate does not become the baseline.
CREATE OR REPLACE FUNCTION tierline.conclude_eval(p_run_id integer, p_state text, p_alert text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    run tierline.eval_runs;
BEGIN
    UPDATE tierline.eval_runs r SET state = p_state, finished_at = now(),
        is_baseline = p_state <> 'aborted' AND (is_accepted OR p_state = 'passed' AND (
            gate <> '{}' OR NOT EXISTS (
                SELECT FROM tierline.eval_runs earlier
                WHERE (set_name, target, digest) = (r.set_name, r.target, r.digest)
                  AND state = 'failed' AND id > coalesce(r.baseline_id, 0))))
    WHERE id = p_run_id AND state = 'running' RETURNING * INTO run;
    IF run.is_scheduled AND p_state <> 'passed' THEN
        PERFORM tierline.raise_quality_alert('eval', p_alert, jsonb_build_object(
            'set', run.set_name, 'target', run.target, 'run', run.id, 'state', p_state));
    END IF;
END $$;

-- A cap's alert is about real money, so it still goes out.
CREATE OR REPLACE FUNCTION tierline.screen_delivery() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN (SELECT purpose FROM tierline.tasks WHERE id = NEW.task_id) = 'serve' THEN NEW END;
END $$;
CREATE OR REPLACE TRIGGER no_news_of_evals BEFORE INSERT ON tierline.deliveries
    FOR EACH ROW WHEN (NEW.task_id IS NOT NULL AND NEW.type <> 'budget_alert')
    EXECUTE FUNCTION tierline.screen_delivery();

-- Minutes that an outcome reports have no attempt to take their purpose from.
CREATE OR REPLACE FUNCTION tierline.inherit_purpose() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.purpose := (SELECT purpose FROM tierline.tasks WHERE id = NEW.task_id);
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER inherit_purpose BEFORE INSERT ON tierline.charges
    FOR EACH ROW WHEN (NEW.outcome_record_id IS NOT NULL) EXECUTE FUNCTION tierline.inherit_purpose();

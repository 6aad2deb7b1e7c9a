-- A canary gives a second policy a share of new tasks, beside the policy in force.
-- Locks are taken in one order: the activations, the canary's row, then tasks.

-- A task may be marked as an eval's just after it is submitted.
CREATE OR REPLACE FUNCTION tierline.leave_canary() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tierline.canary_tasks WHERE task_id = NEW.id;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER leave_canary AFTER UPDATE OF purpose ON tierline.tasks
    FOR EACH ROW WHEN (NEW.purpose <> 'serve') EXECUTE FUNCTION tierline.leave_canary();

-- A place from 0 to 1. Those below the share go to the canary, so a larger share keeps them all.
CREATE OR REPLACE FUNCTION tierline.canary_place(p_canary_id integer, p_tenant text, p_key text)
RETURNS double precision LANGUAGE sql IMMUTABLE AS $$
    SELECT ('x' || left(md5(p_canary_id::text || ':' || length(p_tenant)::text || ':' || p_tenant || p_key), 8))
        ::bit(32)::bigint / 4294967296::double precision
$$;

-- The version for a redo or a fresh start of a task: that of the side which its first try is on.
CREATE OR REPLACE FUNCTION tierline.version_for_another_try(p_task_id uuid) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce((
        SELECT c.version
        FROM tierline.canaries c, tierline.tasks first
        WHERE c.state = 'running' AND first.purpose = 'serve' AND first.policy_version <> 'outside'
          AND first.id = (SELECT coalesce(original_id, id) FROM tierline.tasks WHERE id = p_task_id)
          AND coalesce(
              (SELECT is_canary FROM tierline.canary_tasks WHERE task_id = first.id AND canary_id = c.id),
              tierline.canary_place(c.id, first.tenant, coalesce(first.key, first.id::text)) < c.share)),
        (SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1));
END $$;

-- Returns started, running (another is), no_policy or in_force (this version already is).
CREATE OR REPLACE FUNCTION tierline.start_canary(
    p_version text, p_share double precision, p_deadline interval, p_wait interval,
    p_tolerances jsonb, p_was_in_file boolean, p_note text
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    in_force text;
BEGIN
    LOCK tierline.policy_activations IN SHARE ROW EXCLUSIVE MODE;
    SELECT version INTO in_force FROM tierline.policy_activations ORDER BY id DESC LIMIT 1;
    IF EXISTS (SELECT FROM tierline.canaries WHERE state = 'running') THEN
        RETURN 'running';
    ELSIF in_force IS NULL THEN
        RETURN 'no_policy';
    ELSIF in_force = p_version THEN
        RETURN 'in_force';
    END IF;
    INSERT INTO tierline.canaries
        (version, baseline_version, share, deadline, wait, tolerances, was_in_file, note)
    VALUES (p_version, in_force, p_share, p_deadline, p_wait, p_tolerances, p_was_in_file, p_note);
    RETURN 'started';
END $$;

-- False if it had ended already.
CREATE OR REPLACE FUNCTION tierline.end_canary(p_canary_id integer, p_state text, p_because text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.canaries SET state = p_state, ended_at = clock_timestamp(), ended_because = p_because
    WHERE id = p_canary_id AND state = 'running';
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM tierline.move_tasks(false);
    RETURN true;
END $$;

-- False if it had ended already, as it may have since the caller looked at it.
CREATE OR REPLACE FUNCTION tierline.promote_canary(p_canary_id integer, p_note text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    LOCK tierline.policy_activations IN SHARE ROW EXCLUSIVE MODE;
    INSERT INTO tierline.policy_activations (version, source, note)
    SELECT version, 'apply', concat_ws(': ', 'Promoted canary ' || id, p_note)
    FROM tierline.canaries WHERE id = p_canary_id AND state = 'running' FOR NO KEY UPDATE;
    RETURN FOUND;
END $$;

-- However the policy in force changes, there is then nothing left to compare with.
CREATE OR REPLACE FUNCTION tierline.end_outdated_canary() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.end_canary(
        id, CASE WHEN version = NEW.version THEN 'promoted' ELSE 'superseded' END,
        NEW.version || ' was put into force')
    FROM tierline.canaries WHERE state = 'running' AND baseline_version <> NEW.version;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER end_canary AFTER INSERT ON tierline.policy_activations
    FOR EACH ROW EXECUTE FUNCTION tierline.end_outdated_canary();

-- Takes up to p_most tasks that are due, and gives a reading of those that are of age. The others
-- come back with a null `age`. When a task is read never depends on its arm or on how it went.
-- The caller holds the canary's lock, and stores what the readings come to in the same transaction.
CREATE OR REPLACE FUNCTION tierline.read_canary_tasks(p_canary_id integer, p_most integer) RETURNS TABLE (
    age text, is_canary boolean, share double precision, failed boolean, stuck boolean,
    resolved boolean, unresolved boolean, reworked boolean, working_ms double precision,
    cost_usd double precision, unpriced boolean
) LANGUAGE plpgsql SET jit = off SET enable_seqscan = off SET enable_bitmapscan = off AS $$
#variable_conflict use_column
DECLARE
    canary tierline.canaries;
BEGIN
    SELECT * INTO canary FROM tierline.canaries WHERE id = p_canary_id;
    RETURN QUERY
    WITH due AS MATERIALIZED (
        SELECT e.task_id, e.is_canary, e.share, e.is_counted, e.was_read, e.read_at, t.*,
               t.ran_at + CASE WHEN e.was_read THEN canary.wait ELSE canary.deadline END AS of_age_at
        FROM (SELECT * FROM tierline.canary_tasks WHERE canary_id = p_canary_id AND read_at <= now()
              ORDER BY read_at LIMIT p_most) e,
        LATERAL (
            SELECT state, outcome, reworked, submitted_at,
                   -- A redo counts through its original, and a task that never ran met no policy.
                   original_id IS NULL AND (fence > 0 OR finished_at IS NULL) AS counts,
                   CASE WHEN fence > 0 THEN coalesce((
                       SELECT at FROM tierline.events WHERE task_id = tasks.id AND type = 'started'
                       ORDER BY id LIMIT 1), submitted_at) END AS ran_at,
                   -- Waiting for a person, a signal or a timer is the workflow's doing.
                   finished_at IS NULL AND (state <> 'waiting' OR awaited_caps_version IS NOT NULL)
                       AS stuck,
                   tierline.elapsed_ms(submitted_at, coalesce(
                       finished_at, parked_at, CASE WHEN state = 'queued' THEN due_at END, now()))
                       - queued_ms - waited_ms AS working_ms
            FROM tierline.tasks WHERE id = e.task_id OFFSET 0) t),
    moved AS (
        UPDATE tierline.canary_tasks e SET
            is_counted = true,
            was_read = due.was_read OR (of_age_at <= now()) IS TRUE,
            read_at = CASE
                WHEN NOT counts THEN NULL
                -- Less and less often, so that a long queue does not crowd out the readings.
                WHEN ran_at IS NULL THEN now() + greatest(canary.deadline, (now() - submitted_at) / 4)
                WHEN of_age_at > now() THEN of_age_at
                WHEN NOT due.was_read THEN ran_at + canary.wait END
        FROM due WHERE e.task_id = due.task_id
        RETURNING due.is_canary, due.is_counted),
    counted AS (
        UPDATE tierline.canaries SET
            counted_in_canary = counted_in_canary + in_canary,
            counted_in_baseline = counted_in_baseline + in_baseline
        FROM (SELECT count(*) FILTER (WHERE is_canary) AS in_canary,
                     count(*) FILTER (WHERE NOT is_canary) AS in_baseline
              FROM moved WHERE NOT is_counted) newly
        WHERE id = p_canary_id)
    SELECT CASE WHEN counts AND of_age_at <= now()
                THEN CASE WHEN was_read THEN 'wait' ELSE 'deadline' END END,
           is_canary, share, state IN ('failed', 'cancelled'), stuck, outcome = 'resolved',
           outcome = 'unresolved', reworked, working_ms, coalesce(spent.usd, 0)::double precision,
           spent.unpriced IS TRUE
    FROM due, LATERAL (
        SELECT sum(c.cost_usd) AS usd,
               bool_or(c.basis = 'unpriced' AND c.kind <> 'human' AND NOT EXISTS (
                   SELECT FROM tierline.charges later
                   WHERE later.task_id = c.task_id AND later.corrects_id = c.id)) AS unpriced
        FROM tierline.with_redos(due.task_id) try,
             LATERAL (SELECT * FROM tierline.charges WHERE task_id = try.id OFFSET 0) c
        WHERE of_age_at <= now()) spent
    ORDER BY read_at, task_id;
END $$;

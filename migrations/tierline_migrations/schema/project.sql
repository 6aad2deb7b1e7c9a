-- Policies' versions, and the configs that have been in force.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON tierline.policies
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.refuse_change();

-- A version is withdrawn when a rollback passes over it, or its canary ends without a promotion, and
-- until it is put to use again. No task starts on it.
CREATE OR REPLACE VIEW tierline.withdrawn_versions AS
SELECT version FROM (SELECT version, max(id) AS id FROM tierline.policy_activations GROUP BY version) last_use
WHERE EXISTS (
    SELECT FROM tierline.policy_activations back
    WHERE source = 'rollback' AND back.id > last_use.id AND NOT EXISTS (
        SELECT FROM tierline.policy_activations
        WHERE version = back.version AND id > last_use.id AND id < back.id))
UNION
SELECT version FROM tierline.canaries c WHERE NOT EXISTS (
    SELECT FROM tierline.policy_activations WHERE version = c.version AND activated_at >= c.started_at)
EXCEPT SELECT version FROM tierline.canaries WHERE state = 'running'
EXCEPT (SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1);

CREATE OR REPLACE FUNCTION tierline.has_withdrawn_version(task tierline.tasks) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- Every claim asks, and nearly always of the version in force.
    IF task.purpose <> 'serve' OR task.policy_version = (
        SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1)
    THEN
        RETURN false;
    END IF;
    RETURN task.policy_version IN (SELECT version FROM tierline.withdrawn_versions);
END $$;

-- Gives the version in force to the unfinished tasks of withdrawn ones, and returns how many.
CREATE OR REPLACE FUNCTION tierline.move_tasks(p_begun_too boolean) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    in_force text := (SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1);
    withdrawn text[] := ARRAY(SELECT version FROM tierline.withdrawn_versions);
    moved bigint;
BEGIN
    IF p_begun_too THEN
        UPDATE tierline.tasks SET policy_version = in_force WHERE id IN (
            SELECT id FROM tierline.tasks
            WHERE (state = 'queued' OR state = 'running' OR state = 'waiting')
              AND policy_version = ANY (withdrawn) AND purpose = 'serve'
            ORDER BY id FOR NO KEY UPDATE);
    ELSE
        -- A locked task moves as it is claimed.
        UPDATE tierline.tasks SET policy_version = in_force WHERE id IN (
            SELECT id FROM tierline.tasks
            WHERE state = 'queued' AND NOT is_version_pinned
              AND policy_version = ANY (withdrawn) AND purpose = 'serve'
            FOR NO KEY UPDATE SKIP LOCKED);
    END IF;
    GET DIAGNOSTICS moved = ROW_COUNT;
    RETURN moved;
END $$;

CREATE OR REPLACE FUNCTION tierline.leave_withdrawn_version() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF tierline.has_withdrawn_version(NEW) THEN
        NEW.policy_version := (SELECT version FROM tierline.policy_activations ORDER BY id DESC LIMIT 1);
        -- The sums' own trigger sees only the columns that a statement names.
        INSERT INTO tierline.changes (task_id) VALUES (NEW.id);
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER leave_withdrawn_version BEFORE UPDATE OF is_version_pinned ON tierline.tasks
    FOR EACH ROW WHEN (NEW.is_version_pinned AND NOT OLD.is_version_pinned)
    EXECUTE FUNCTION tierline.leave_withdrawn_version();

-- A command has put one part of the deployed files into force, ahead of a restart.
CREATE OR REPLACE FUNCTION tierline.note_applied(p_host text, p_parts jsonb) RETURNS void LANGUAGE sql AS $$
    INSERT INTO tierline.configs (parts, edited_at, adopted_at)
    SELECT parts || p_parts, edited_at, adopted_at
    FROM (SELECT * FROM tierline.configs ORDER BY id DESC LIMIT 1) latest
    WHERE parts <> parts || p_parts;
    UPDATE tierline.config_folders SET parts = parts || p_parts
    WHERE host = p_host AND path = (SELECT config_path FROM tierline.settings);
$$;

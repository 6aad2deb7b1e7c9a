-- The log of who changed what.

CREATE OR REPLACE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON tierline.change_log
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.refuse_change();

-- Triggers call it, so that no way of making a change can forget to.
CREATE OR REPLACE FUNCTION tierline.log_change(
    p_subject text, p_action text, p_summary text, p_details jsonb, p_actor text DEFAULT NULL
) RETURNS void LANGUAGE sql AS $$
    INSERT INTO tierline.change_log (subject, action, summary, details, actor)
    VALUES (p_subject, p_action, p_summary, p_details,
            coalesce(p_actor, nullif(current_setting('tierline.actor', true), '')))
$$;

CREATE OR REPLACE FUNCTION tierline.log_key() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    key tierline.keys := coalesce(NEW, OLD);
BEGIN
    PERFORM tierline.log_change(
        'key',
        CASE WHEN TG_OP = 'INSERT' THEN 'create'
             WHEN TG_OP = 'DELETE' THEN 'delete'
             WHEN OLD.revoked_at IS NULL AND NEW.revoked_at IS NOT NULL THEN 'revoke'
             ELSE 'edit' END,
        format('%s: %s, for %s', key.name, key.role, coalesce('tenant ' || key.tenant, 'all tenants')),
        jsonb_build_object('name', key.name, 'role', key.role, 'tenant', key.tenant));
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER change_log AFTER INSERT OR UPDATE OR DELETE ON tierline.keys
    FOR EACH ROW EXECUTE FUNCTION tierline.log_key();

CREATE OR REPLACE FUNCTION tierline.log_policy() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was text := (SELECT version FROM tierline.policy_activations WHERE id < NEW.id ORDER BY id DESC LIMIT 1);
BEGIN
    -- A row that repeats the version only notes what the config's file holds.
    IF NEW.version IS DISTINCT FROM was THEN
        PERFORM tierline.log_change(
            'policy', NEW.source, concat(NEW.version, ', in place of ' || was, ': ' || NEW.note),
            jsonb_build_object('before', was, 'after', NEW.version, 'note', NEW.note));
    END IF;
    RETURN NULL;
END $$;
-- Triggers fire in the order of their names, so this comes before the end of a canary that it causes.
CREATE OR REPLACE TRIGGER change_log AFTER INSERT ON tierline.policy_activations
    FOR EACH ROW EXECUTE FUNCTION tierline.log_policy();

CREATE OR REPLACE FUNCTION tierline.log_canary() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    note text := CASE WHEN TG_OP = 'INSERT' THEN NEW.note ELSE NEW.ended_because END;
BEGIN
    IF (NEW.state, NEW.share) IS DISTINCT FROM (OLD.state, OLD.share) THEN
        PERFORM tierline.log_change(
            'canary',
            CASE WHEN TG_OP = 'INSERT' THEN 'start' WHEN NEW.state = OLD.state THEN 'share' ELSE NEW.state END,
            format('canary %s, %s on %s%% of tasks%s', NEW.id, NEW.version,
                   trim_scale(round(NEW.share::numeric * 100, 2)), ': ' || note),
            jsonb_build_object('canary', NEW.id, 'version', NEW.version, 'share', NEW.share, 'note', note),
            -- Only its own evidence rolls one back. People stop it.
            CASE WHEN NEW.state = 'rolled_back' AND OLD.state = 'running' THEN 'canary' END);
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER change_log AFTER INSERT OR UPDATE OF state, share ON tierline.canaries
    FOR EACH ROW EXECUTE FUNCTION tierline.log_canary();

CREATE OR REPLACE FUNCTION tierline.caps_not_in(p_caps jsonb, p_others jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT string_agg(cap ->> 'description', ', ') FROM jsonb_array_elements(p_caps) cap
    WHERE cap NOT IN (SELECT jsonb_array_elements(p_others))
$$;

CREATE OR REPLACE FUNCTION tierline.log_caps() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.log_change(
        'budgets', 'apply',
        coalesce(nullif(concat_ws('; ', 'added ' || tierline.caps_not_in(NEW.caps, OLD.caps),
                                  'removed ' || tierline.caps_not_in(OLD.caps, NEW.caps)), ''),
                 'the same caps, listed anew'),
        jsonb_build_object('before', OLD.caps, 'after', NEW.caps));
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER change_log AFTER UPDATE OF caps ON tierline.settings
    FOR EACH ROW WHEN (NEW.caps <> OLD.caps) EXECUTE FUNCTION tierline.log_caps();

-- A retry is the only way to change a task's budget.
CREATE OR REPLACE FUNCTION tierline.log_task_budget() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.log_change(
        'budgets', 'retry',
        concat('task ', NEW.id, ': $', NEW.budget_usd, ', in place of $' || OLD.budget_usd),
        jsonb_build_object('task_id', NEW.id, 'before', OLD.budget_usd::text, 'after', NEW.budget_usd::text));
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER change_log AFTER UPDATE OF budget_usd ON tierline.tasks
    FOR EACH ROW WHEN (NEW.budget_usd IS DISTINCT FROM OLD.budget_usd)
    EXECUTE FUNCTION tierline.log_task_budget();

-- Keys, sign-ins, and the log of who changed what.
-- Only SHA-256 digests are kept, which is enough for secrets that are random.

CREATE TABLE tierline.keys (
    digest bytea PRIMARY KEY,
    name text NOT NULL,
    role text NOT NULL CHECK (role IN ('submit', 'finance', 'engineer', 'admin')),
    tenant text CHECK (tenant <> ''),
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked_at timestamptz
);
CREATE UNIQUE INDEX keys_name ON tierline.keys (name) WHERE revoked_at IS NULL;

-- A browser's session, or a link that can be exchanged once for one. Neither outlives its key.
CREATE TABLE tierline.sign_ins (
    digest bytea PRIMARY KEY,
    key_digest bytea NOT NULL,
    is_link boolean NOT NULL,
    expires_at timestamptz NOT NULL
);

-- Triggers write it, so that no way of making a change can forget to.
CREATE TABLE tierline.change_log (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    subject text NOT NULL,
    action text NOT NULL,
    summary text NOT NULL,
    details jsonb NOT NULL,
    -- A key's name, user@host or `canary`, as the connection says. Null for SQL that is not ours.
    actor text,
    database_role text NOT NULL DEFAULT session_user
);
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON tierline.change_log
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.refuse_change();

CREATE FUNCTION tierline.log_change(
    p_subject text, p_action text, p_summary text, p_details jsonb, p_actor text DEFAULT NULL
) RETURNS void LANGUAGE sql AS $$
    INSERT INTO tierline.change_log (subject, action, summary, details, actor)
    VALUES (p_subject, p_action, p_summary, p_details,
            coalesce(p_actor, nullif(current_setting('tierline.actor', true), '')))
$$;

CREATE FUNCTION tierline.log_key() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE TRIGGER change_log AFTER INSERT OR UPDATE OR DELETE ON tierline.keys
    FOR EACH ROW EXECUTE FUNCTION tierline.log_key();

CREATE FUNCTION tierline.log_policy() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE TRIGGER change_log AFTER INSERT ON tierline.policy_activations
    FOR EACH ROW EXECUTE FUNCTION tierline.log_policy();

CREATE FUNCTION tierline.log_canary() RETURNS trigger LANGUAGE plpgsql AS $$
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
CREATE TRIGGER change_log AFTER INSERT OR UPDATE OF state, share ON tierline.canaries
    FOR EACH ROW EXECUTE FUNCTION tierline.log_canary();

CREATE FUNCTION tierline.caps_not_in(p_caps jsonb, p_others jsonb) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT string_agg(cap ->> 'description', ', ') FROM jsonb_array_elements(p_caps) cap
    WHERE cap NOT IN (SELECT jsonb_array_elements(p_others))
$$;

CREATE FUNCTION tierline.log_caps() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.log_change(
        'budgets', 'apply',
        coalesce(nullif(concat_ws('; ', 'added ' || tierline.caps_not_in(NEW.caps, OLD.caps),
                                  'removed ' || tierline.caps_not_in(OLD.caps, NEW.caps)), ''),
                 'the same caps, listed anew'),
        jsonb_build_object('before', OLD.caps, 'after', NEW.caps));
    RETURN NULL;
END $$;
CREATE TRIGGER change_log AFTER UPDATE OF caps ON tierline.settings
    FOR EACH ROW WHEN (NEW.caps <> OLD.caps) EXECUTE FUNCTION tierline.log_caps();

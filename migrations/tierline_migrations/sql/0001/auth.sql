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

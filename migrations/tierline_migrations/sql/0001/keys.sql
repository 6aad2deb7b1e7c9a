-- Keys and sign-ins. Only SHA-256 digests are kept, which is enough for secrets that are random.

CREATE TABLE tierline.keys (
    digest bytea PRIMARY KEY,
    name text NOT NULL,
    role text NOT NULL CHECK (role IN ('submit', 'finance', 'engineer', 'admin')),
    tenant text,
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

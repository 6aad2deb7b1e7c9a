-- Each config that has been in force, so that a start can tell an edit from an old folder.
CREATE TABLE tierline.configs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- What all hosts must agree on. It has no address, since one may hold a secret.
    parts jsonb NOT NULL,
    -- By its files' times.
    edited_at timestamptz NOT NULL,
    adopted_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- What each folder held when a process last started in it.
CREATE TABLE tierline.config_folders (
    host text NOT NULL,
    path text NOT NULL,
    parts jsonb NOT NULL,
    edited_at timestamptz NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (host, path)
);

-- A command has put one part of the deployed files into force, ahead of a restart.
CREATE FUNCTION tierline.note_applied(p_host text, p_parts jsonb) RETURNS void LANGUAGE sql AS $$
    INSERT INTO tierline.configs (parts, edited_at, adopted_at)
    SELECT parts || p_parts, edited_at, adopted_at
    FROM (SELECT * FROM tierline.configs ORDER BY id DESC LIMIT 1) latest
    WHERE parts <> parts || p_parts;
    UPDATE tierline.config_folders SET parts = parts || p_parts
    WHERE host = p_host AND path = (SELECT config_path FROM tierline.settings);
$$;

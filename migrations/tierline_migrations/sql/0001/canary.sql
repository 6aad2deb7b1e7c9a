-- A canary gives a second policy a share of new tasks, beside the policy in force.

CREATE TABLE tierline.canaries (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    version text NOT NULL REFERENCES tierline.policies,
    baseline_version text NOT NULL REFERENCES tierline.policies,
    share double precision NOT NULL CHECK (share > 0 AND share < 1),
    -- The two ages at which a task is read, counted from when it first ran.
    deadline interval NOT NULL,
    wait interval NOT NULL,
    tolerances jsonb NOT NULL,
    -- The config's file held this version at the start, so a restart must not take it for a change.
    was_in_file boolean NOT NULL,
    -- All that the readings so far come to. Its size does not grow with them.
    evidence jsonb,
    -- Of its tasks, those that are marked is_counted.
    counted_in_canary bigint NOT NULL DEFAULT 0,
    counted_in_baseline bigint NOT NULL DEFAULT 0,
    note text,
    started_at timestamptz NOT NULL DEFAULT now(),
    state text NOT NULL DEFAULT 'running'
        CHECK (state IN ('running', 'promoted', 'stopped', 'rolled_back', 'superseded')),
    ended_at timestamptz,
    ended_because text
);
CREATE UNIQUE INDEX canaries_one_at_a_time ON tierline.canaries (state) WHERE state = 'running';

-- The tasks of both arms. No foreign keys: every submission would lock the canary's one row.
CREATE TABLE tierline.canary_tasks (
    task_id uuid PRIMARY KEY,
    canary_id integer NOT NULL,
    is_canary boolean NOT NULL,
    -- The chance that it had of going to the canary.
    share double precision NOT NULL,
    -- Set when it first comes due, so that a status counts only the newest tasks one by one.
    is_counted boolean NOT NULL DEFAULT false,
    was_read boolean NOT NULL DEFAULT false,
    -- Null once it has been read at both ages.
    read_at timestamptz
);
CREATE INDEX canary_tasks_due ON tierline.canary_tasks (canary_id, read_at);
CREATE INDEX canary_tasks_uncounted ON tierline.canary_tasks (canary_id) WHERE NOT is_counted;

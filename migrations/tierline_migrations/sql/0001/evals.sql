-- An eval's run is one set on one target, and its cases are tasks.

-- The expected answers, tools' results and signals. It is content, and goes with the input.
ALTER TABLE tierline.tasks ADD eval_case json;

-- Neither this nor eval_cases holds any text of a case but its id, so both outlive retention.
CREATE TABLE tierline.eval_runs (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    set_name text NOT NULL,
    digest text NOT NULL,
    target text NOT NULL,
    policy_version text NOT NULL REFERENCES tierline.policies,
    gate jsonb NOT NULL,
    budget_usd numeric,
    spent_usd numeric NOT NULL DEFAULT 0,
    concurrency integer NOT NULL,
    is_scheduled boolean NOT NULL,
    is_accepted boolean NOT NULL,
    -- The run to compare with: one of these, or one from a file.
    baseline_id integer REFERENCES tierline.eval_runs,
    given_baseline jsonb,
    notes jsonb NOT NULL,
    state text NOT NULL DEFAULT 'running' CHECK (state IN ('running', 'passed', 'failed', 'aborted')),
    -- Why it could not run to its end.
    problem text,
    is_baseline boolean NOT NULL DEFAULT false,
    started_at timestamptz NOT NULL DEFAULT now(),
    deadline_at timestamptz NOT NULL,
    finished_at timestamptz
);
CREATE INDEX eval_runs_running ON tierline.eval_runs (id) WHERE state = 'running';
CREATE INDEX eval_runs_set ON tierline.eval_runs (set_name, target, id);

CREATE TABLE tierline.eval_cases (
    task_id uuid PRIMARY KEY REFERENCES tierline.tasks,
    run_id integer NOT NULL REFERENCES tierline.eval_runs,
    position integer NOT NULL,
    -- Of its content, which pairs it with the same case in another run.
    key text NOT NULL,
    name text NOT NULL,
    state text NOT NULL DEFAULT 'held' CHECK (state IN ('held', 'begun', 'ended')),
    -- Its part of the run's cap, where that is less than the workflow's own budget.
    is_capped_by_run boolean NOT NULL DEFAULT false,
    is_right boolean,
    error_type text,
    cost_usd numeric,
    latency_ms double precision
);
CREATE INDEX eval_cases_run ON tierline.eval_cases (run_id, state, position);

CREATE TABLE tierline.eval_schedules (set_name text PRIMARY KEY, last_at timestamptz NOT NULL);

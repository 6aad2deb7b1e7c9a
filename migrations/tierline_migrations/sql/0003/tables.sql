-- Why a charge is estimated or unpriced. Null on an exact one, and on any from before this revision.
ALTER TABLE tierline.charges ADD doubt text;

CREATE INDEX charges_doubtful ON tierline.charges (incurred_at) WHERE basis IN ('estimated', 'unpriced');

CREATE INDEX charges_corrections ON tierline.charges (corrects_id, id) WHERE corrects_id IS NOT NULL;

-- A tool's name and declared fee, and the highest fee that it has reported.
ALTER TABLE tierline.attempts ADD tool text, ADD declared_usd numeric;

CREATE TABLE tierline.tool_fees (
    tool text NOT NULL,
    declared_usd numeric NOT NULL,
    -- So that one tenant's dear call does not stop another's cheap ones.
    tenant text NOT NULL,
    highest_usd numeric NOT NULL,
    PRIMARY KEY (tool, declared_usd, tenant)
);

-- Of `governed_usd`, what is estimated; and what caps keep of holds beyond those estimates.
ALTER TABLE tierline.ledger_sums
    ADD estimated_usd numeric NOT NULL DEFAULT 0, ADD doubtful_usd numeric NOT NULL DEFAULT 0;

-- For charging a person's minutes whatever becomes of their answer.
ALTER TABLE tierline.settings ADD human_rates jsonb NOT NULL DEFAULT '[]';
ALTER TABLE tierline.steps ADD usual_minutes numeric;
ALTER TABLE tierline.signals
    ADD is_charged boolean NOT NULL DEFAULT true,
    -- It did not fit, so the next of its name with the same minutes is the same work, mended.
    ADD awaits_mending boolean NOT NULL DEFAULT false;
ALTER TABLE tierline.signals ALTER is_charged SET DEFAULT false;
UPDATE tierline.signals SET is_charged = false
WHERE taken_by IS NULL AND (rejection IS NULL OR task_id IN (SELECT id FROM tierline.tasks WHERE finished_at IS NULL));

-- The fingerprints of the records that this one replaced, so that an old export cannot bring them back.
ALTER TABLE tierline.outcome_records ADD replaced text[] NOT NULL DEFAULT '{}';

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

-- The purpose of the tasks that it claims; null for any.
ALTER TABLE tierline.runners ADD COLUMN purpose text CHECK (purpose IN ('serve', 'eval'));

CREATE INDEX tasks_eval_queue ON tierline.tasks (queue_rank) WHERE state = 'queued' AND purpose = 'eval';

-- Why an answer was rejected, as a `Reason`. Null on most that were before this revision.
ALTER TABLE tierline.attempts ADD rejection text;
UPDATE tierline.attempts SET rejection = CASE
    WHEN is_schema_error THEN 'schema' WHEN problem = 'it was empty' THEN 'empty' ELSE 'no_tool_call' END
WHERE state = 'rejected'
  AND (is_schema_error OR problem IN ('it was empty', 'it called no tool, and one was required'));
ALTER TABLE tierline.attempts DROP is_schema_error;

-- The `Reason` of the first call that was not let through, for a cause that is not the target's.
ALTER TABLE tierline.eval_cases ADD refusal text;

-- Running sums of tasks' money and time; see schema/ledger_sums.sql. Each NAME_folded holds what
-- each task last added to NAME_sums: keys and measures, with the dimensions left null.

CREATE TABLE tierline.task_sums (
    key uuid PRIMARY KEY,
    day date NOT NULL,
    tenant text NOT NULL,
    feature text NOT NULL,
    workflow text NOT NULL,
    policy_version text NOT NULL,
    lines bigint,
    finished bigint,
    resolved bigint,
    resolved_by_silence bigint,
    resolved_first_time bigint,
    pending bigint,
    failed bigint,
    reworked bigint,
    redos bigint,
    valued bigint,
    model_steps bigint,
    escalated_steps bigint,
    unpriced_charges bigint,
    estimated_charges bigint,
    hardware_charges bigint,
    over_hold_charges bigint,
    cost_usd numeric,
    pending_cost_usd numeric,
    estimated_cost_usd numeric,
    rejected_cost_usd numeric,
    failed_cost_usd numeric,
    rework_cost_usd numeric,
    value_usd numeric,
    resolved_value_usd numeric,
    -- For the interval around cost per resolved task.
    resolved_cost numeric,
    squared_cost numeric,
    -- An eval's task adds to `lines` and to these, and to nothing else.
    evals bigint,
    eval_cost_usd numeric
) WITH (fillfactor = 70);
CREATE INDEX task_sums_day_idx ON tierline.task_sums (day);
CREATE TABLE tierline.task_folded (task_id uuid PRIMARY KEY, added tierline.task_sums[] NOT NULL);
INSERT INTO tierline.kinds_of_sums VALUES ('task');

CREATE TABLE tierline.spend_sums (
    key uuid PRIMARY KEY,
    day date NOT NULL,
    tenant text NOT NULL,
    feature text NOT NULL,
    workflow text NOT NULL,
    policy_version text NOT NULL,
    step text,
    tier text,
    tier_fingerprint text,
    provider text,
    model text,
    machine text,
    -- Null on the line that counts a reworked task.
    kind text,
    purpose text,
    task_failed boolean,
    -- accepted or rejected, for a model's answer to a step.
    answer text,
    -- The step's last answer, which a baseline tier would have had to give.
    is_final boolean,
    is_rework boolean,
    -- {step, tier}
    cause text[],
    lines bigint,
    calls bigint,
    input_tokens bigint,
    cached_input_tokens bigint,
    output_tokens bigint,
    unpriced_charges bigint,
    estimated_charges bigint,
    cost_usd numeric
) WITH (fillfactor = 70);
CREATE INDEX spend_sums_day_idx ON tierline.spend_sums (day);
CREATE TABLE tierline.spend_folded (task_id uuid PRIMARY KEY, added tierline.spend_sums[] NOT NULL);
INSERT INTO tierline.kinds_of_sums VALUES ('spend');

CREATE TABLE tierline.time_sums (
    key uuid PRIMARY KEY,
    day date NOT NULL,
    tenant text NOT NULL,
    feature text NOT NULL,
    workflow text NOT NULL,
    policy_version text NOT NULL,
    target double precision,
    -- [{budget, part, step, tier}], or null for tasks that broke none.
    breaches jsonb,
    lines bigint,
    total_ms numeric,
    queue_ms numeric,
    network_ms numeric,
    inference_ms numeric,
    tool_ms numeric,
    waiting_ms numeric,
    controller_ms numeric,
    hops bigint,
    network_estimated bigint,
    budgeted bigint,
    breached bigint
) WITH (fillfactor = 70);
CREATE INDEX time_sums_day_idx ON tierline.time_sums (day);
CREATE TABLE tierline.time_folded (task_id uuid PRIMARY KEY, added tierline.time_sums[] NOT NULL);
INSERT INTO tierline.kinds_of_sums VALUES ('time');

-- Histograms, which merge by adding their counts. Each bucket is 4% wider than the one below.
CREATE TABLE tierline.distribution_sums (
    key uuid PRIMARY KEY,
    day date NOT NULL,
    workflow text NOT NULL,
    policy_version text NOT NULL,
    step text,
    tier text,
    -- The regions of a round trip, as `eu > us`.
    hop text,
    -- Of a task: `task`, without its waits. Of a call: `call`, `first_token`, `between_tokens`, `hop`.
    measure text NOT NULL,
    bucket integer NOT NULL,
    lines bigint,
    ms numeric,
    -- The rest are on the lines of `call` alone.
    input_tokens bigint,
    cached_input_tokens bigint,
    prefill_tokens bigint,
    prefill_ms numeric,
    decode_tokens bigint,
    decode_ms numeric,
    bytes_sent bigint
) WITH (fillfactor = 70);
CREATE INDEX distribution_sums_day_idx ON tierline.distribution_sums (day);
CREATE TABLE tierline.distribution_folded (task_id uuid PRIMARY KEY, added tierline.distribution_sums[] NOT NULL);
INSERT INTO tierline.kinds_of_sums VALUES ('distribution');

-- For percentiles by tenant or feature. A task enters it only when it ends.
CREATE INDEX tasks_finished_in_group
    ON tierline.tasks (tenant, feature, workflow, policy_version, submitted_at)
    WHERE finished_at IS NOT NULL;

CREATE SCHEMA IF NOT EXISTS finance;

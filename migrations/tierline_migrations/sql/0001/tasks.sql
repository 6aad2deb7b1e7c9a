-- Users' payloads are `json`, not `jsonb`: a replay must get back the same key order and digits.

CREATE TABLE tierline.settings (
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    timezone text NOT NULL,
    -- The config's `budgets`, each with a description.
    caps jsonb NOT NULL DEFAULT '[]',
    caps_version integer NOT NULL DEFAULT 0,
    caps_changed_at timestamptz NOT NULL DEFAULT now(),
    -- The config that processes last started with: its path, and its caps as last seen.
    config_path text,
    config_caps jsonb,
    baseline_tier text,
    -- The first day of the last closed month.
    closed_through date
);
INSERT INTO tierline.settings (timezone) VALUES ('UTC');

CREATE TABLE tierline.policies (
    version text PRIMARY KEY,
    body jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE tierline.policy_activations (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    version text NOT NULL REFERENCES tierline.policies,
    activated_at timestamptz NOT NULL DEFAULT now(),
    source text NOT NULL DEFAULT 'start' CHECK (source IN ('start', 'apply', 'rollback')),
    note text
);

CREATE TABLE tierline.tier_fingerprints (
    fingerprint text PRIMARY KEY,
    identity jsonb NOT NULL,
    first_seen_at timestamptz NOT NULL DEFAULT now()
);

-- `probe_at` is set while the tier is passed over as failing.
CREATE TABLE tierline.tier_health (
    tier text PRIMARY KEY,
    failures integer NOT NULL DEFAULT 0,
    probe_at timestamptz
);

CREATE TABLE tierline.runners (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    workflow_versions jsonb NOT NULL,
    threads integer NOT NULL DEFAULT 1,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);

CREATE TABLE tierline.tasks (
    id uuid PRIMARY KEY,
    -- In byte order, so that its index also finds the keys with a prefix.
    key text COLLATE "C",
    tenant text NOT NULL,
    feature text NOT NULL,
    workflow text NOT NULL,
    workflow_version integer NOT NULL,
    is_version_pinned boolean NOT NULL DEFAULT false,
    policy_version text NOT NULL REFERENCES tierline.policies,
    data_class text,
    purpose text NOT NULL DEFAULT 'serve' CHECK (purpose IN ('serve', 'eval')),
    request_fingerprint text NOT NULL,
    input json,
    output json,
    error text,
    traceback text,
    steps_at_fault uuid[],
    state text NOT NULL DEFAULT 'queued'
        CHECK (state IN ('queued', 'running', 'waiting', 'completed', 'failed', 'cancelled')),
    outcome text NOT NULL DEFAULT 'pending'
        CHECK (outcome IN ('pending', 'resolved', 'unresolved')),
    reworked boolean NOT NULL DEFAULT false,
    value_usd numeric,
    own_resolved boolean,
    own_value_usd numeric,
    -- The model step that the output came from, which rework is put down to unless one is named.
    answer_step_id uuid,
    redo_of uuid REFERENCES tierline.tasks,
    -- The first task of a chain of redos. It carries the outcome of them all.
    original_id uuid REFERENCES tierline.tasks,
    resolved_after interval,
    -- Set while nothing but silence speaks for the task.
    resolves_at timestamptz,
    budget_usd numeric,
    held_usd numeric NOT NULL DEFAULT 0 CHECK (held_usd >= 0),
    spent_usd numeric NOT NULL DEFAULT 0,
    total_budget_ms double precision,
    network_budget_ms double precision,
    hop_budget integer,
    first_token_budget_ms double precision,
    single_hop_budget_ms double precision,
    latency_target double precision,
    -- Sums over its critical attempts, kept only if it has a budget for either.
    path_network_ms double precision NOT NULL DEFAULT 0,
    path_hops integer NOT NULL DEFAULT 0,
    priority integer NOT NULL,
    queue_rank bigint NOT NULL,
    -- Since when a queued task has waited, or when a parked one wakes.
    due_at timestamptz DEFAULT now(),
    parked_at timestamptz,
    awaited_caps_version integer,
    runner_id uuid,
    lease_expires_at timestamptz,
    fence integer NOT NULL DEFAULT 0,
    crashes integer NOT NULL DEFAULT 0,
    submitted_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    queued_ms double precision NOT NULL DEFAULT 0,
    waited_ms double precision NOT NULL DEFAULT 0,
    trace_id text NOT NULL,
    span_id text NOT NULL,
    parent_span_id text,
    trace_state text,
    -- An ingested task whose spans turned out to be another's, and so is no task at all.
    is_void boolean NOT NULL DEFAULT false,
    merged_into uuid,
    CONSTRAINT tasks_key UNIQUE (key, tenant)
);
CREATE INDEX tasks_queue ON tierline.tasks (queue_rank, priority DESC) WHERE state = 'queued';
CREATE INDEX tasks_tenant_queue ON tierline.tasks (tenant, queue_rank) WHERE state = 'queued';
CREATE INDEX tasks_urgent ON tierline.tasks (tenant, priority DESC, queue_rank) WHERE state = 'queued';
CREATE INDEX tasks_awaiting_money ON tierline.tasks (awaited_caps_version)
    WHERE state = 'waiting' AND awaited_caps_version IS NOT NULL;
CREATE INDEX tasks_completed ON tierline.tasks (workflow, finished_at) WHERE state = 'completed';
CREATE INDEX tasks_timers ON tierline.tasks (due_at) WHERE state = 'waiting';
CREATE INDEX tasks_leases ON tierline.tasks (runner_id) WHERE state = 'running';
CREATE INDEX tasks_submitted ON tierline.tasks (submitted_at, id);
CREATE INDEX tasks_of_tenant ON tierline.tasks (tenant, submitted_at, id);
CREATE INDEX tasks_stopped ON tierline.tasks (state, submitted_at, id)
    WHERE state IN ('waiting', 'failed', 'cancelled');
CREATE INDEX tasks_redos ON tierline.tasks (original_id) WHERE original_id IS NOT NULL;
CREATE INDEX tasks_silent ON tierline.tasks (resolves_at)
    WHERE outcome = 'pending' AND resolves_at IS NOT NULL;

CREATE TABLE tierline.steps (
    id uuid PRIMARY KEY,
    task_id uuid NOT NULL REFERENCES tierline.tasks,
    scope text NOT NULL,
    position bigint NOT NULL,
    name text NOT NULL,
    path text NOT NULL,
    kind text NOT NULL,
    fingerprint text NOT NULL,
    prompt_fingerprint text,
    facts jsonb,
    decision jsonb,
    request json,
    result json,
    error jsonb,
    escalated boolean NOT NULL DEFAULT false,
    reworked boolean NOT NULL DEFAULT false,
    -- For a question that a person edited: the model step that wrote the draft.
    draft_step_id uuid,
    wake_at timestamptz,
    -- A retry sets steps aside and never deletes them: charges and evidence point here.
    superseded boolean NOT NULL DEFAULT false,
    started_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
);
CREATE INDEX steps_task ON tierline.steps (task_id);
CREATE INDEX steps_questions ON tierline.steps (started_at, id)
    WHERE kind = 'human' AND finished_at IS NULL AND NOT superseded;
CREATE UNIQUE INDEX steps_place ON tierline.steps (task_id, scope, position) WHERE NOT superseded;

CREATE TABLE tierline.attempts (
    id uuid PRIMARY KEY,
    -- Its step's.
    task_id uuid NOT NULL,
    step_id uuid NOT NULL REFERENCES tierline.steps,
    runner_id uuid NOT NULL,
    state text NOT NULL DEFAULT 'open'
        CHECK (state IN ('open', 'judging', 'accepted', 'rejected', 'failed', 'lost', 'withdrawn')),
    -- Known only from its span. It is withdrawn if that turns out to be no call of this task.
    is_outside boolean NOT NULL DEFAULT false,
    role text NOT NULL CHECK (role IN ('answer', 'repair', 'judge')),
    is_overflow boolean NOT NULL,
    purpose text NOT NULL DEFAULT 'serve' CHECK (purpose IN ('serve', 'audit', 'eval')),
    reason text NOT NULL,
    tier text,
    tier_fingerprint text,
    provider text,
    model text,
    region text,
    machine text,
    hold_usd numeric NOT NULL CHECK (hold_usd >= 0),
    held_account_ids bigint[] NOT NULL,
    charge_if_lost jsonb,
    answer json,
    score double precision,
    check_passed boolean,
    is_schema_error boolean,
    problem text,
    error_code text,
    estimated_tokens bigint,
    admitted_tokens bigint,
    input_tokens bigint,
    cached_input_tokens bigint,
    output_tokens bigint,
    queue_ms double precision,
    network_ms double precision,
    network_estimated boolean,
    inference_ms double precision,
    tool_ms double precision,
    first_token_ms double precision,
    hops integer,
    bytes_sent bigint,
    -- The runner's region; `region` is the tier's or the tool's.
    from_region text,
    on_critical_path boolean NOT NULL,
    span_id text NOT NULL,
    span_name text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    deadline_at timestamptz NOT NULL,
    finished_at timestamptz
);
CREATE INDEX attempts_task ON tierline.attempts (task_id);
CREATE INDEX attempts_recent ON tierline.attempts (tier, started_at) WHERE tier IS NOT NULL;
CREATE INDEX attempts_open_since ON tierline.attempts (started_at) WHERE state = 'open';
CREATE INDEX attempts_open ON tierline.attempts (tier) WHERE state = 'open';

CREATE TABLE tierline.charges (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    corrects_id bigint REFERENCES tierline.charges,
    task_id uuid REFERENCES tierline.tasks,
    -- Its attempt's, or a question.
    step_id uuid,
    attempt_id uuid REFERENCES tierline.attempts,
    outcome_record_id text,
    tenant text,
    feature text,
    workflow text,
    -- Only on a charge that has no task.
    policy_version text,
    step text,
    tier text,
    tier_fingerprint text,
    provider text,
    model text,
    region text,
    machine text,
    -- How long the machine worked on the call, and until when; a lost call has no known end.
    busy_ms numeric,
    busy_until timestamptz,
    kind text NOT NULL CHECK (kind IN ('model', 'hardware', 'tool', 'human', 'idle', 'correction')),
    basis text NOT NULL CHECK (basis IN ('reported', 'computed', 'estimated', 'unpriced')),
    purpose text NOT NULL DEFAULT 'serve' CHECK (purpose IN ('serve', 'audit', 'eval')),
    -- What counts against caps; null for a kind of charge that no cap governs.
    capped_usd numeric,
    is_overflow boolean NOT NULL DEFAULT false,
    over_hold boolean NOT NULL DEFAULT false,
    -- Takes back the whole of the charge that it corrects, which then counts as no call.
    is_withdrawal boolean NOT NULL DEFAULT false,
    input_tokens bigint,
    cached_input_tokens bigint,
    cache_write_tokens bigint,
    output_tokens bigint,
    reasoning_tokens bigint,
    price jsonb,
    cost_usd numeric,
    incurred_at timestamptz NOT NULL,
    posted_at timestamptz NOT NULL DEFAULT now(),
    period date NOT NULL,
    incurred_period date NOT NULL,
    trace_id text,
    span_id text,
    CONSTRAINT unknown_is_never_zero CHECK ((cost_usd IS NULL) = (basis = 'unpriced'))
);
CREATE INDEX charges_task ON tierline.charges (task_id);
CREATE INDEX charges_incurred ON tierline.charges (incurred_at);
-- An unpriced charge is priced, once, by a later one of its own kind that points at it.
CREATE UNIQUE INDEX charges_priced_late ON tierline.charges (corrects_id)
    WHERE corrects_id IS NOT NULL AND kind <> 'correction';
CREATE INDEX charges_unpriced ON tierline.charges (kind) WHERE basis = 'unpriced';
CREATE INDEX charges_machine ON tierline.charges (machine, incurred_at) WHERE machine IS NOT NULL;
CREATE INDEX charges_busy ON tierline.charges (machine, busy_until) WHERE busy_until IS NOT NULL;

CREATE TABLE tierline.spans (
    trace_id text NOT NULL,
    span_id text NOT NULL,
    parent_span_id text,
    -- No foreign key: tasks are never deleted, and the check would be a third of a bulk insert.
    task_id uuid,
    name text NOT NULL,
    kind text NOT NULL,
    status text NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at timestamptz NOT NULL,
    attributes jsonb NOT NULL,
    -- Attributes that may hold prompts or answers. Null unless the config asks for them.
    content jsonb,
    -- False for one that was sent to Tierline.
    is_own boolean NOT NULL DEFAULT true,
    PRIMARY KEY (trace_id, span_id)
);

CREATE TABLE tierline.outcome_records (
    task_id uuid NOT NULL REFERENCES tierline.tasks,
    record_id text NOT NULL,
    -- Of its content: with `at` as an instant and, if it had no offset, as it was written.
    fingerprints text[] NOT NULL,
    event text CHECK (event IN ('resolved', 'unresolved', 'corrected', 'reopened')),
    at timestamptz NOT NULL,
    human_minutes numeric,
    value_usd numeric,
    step text,
    label json,
    source text NOT NULL CHECK (source IN ('census', 'sample', 'complaint')),
    received_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (task_id, record_id)
);

-- Written under the task's row lock, so that one task's ids rise in commit order.
CREATE TABLE tierline.events (
    task_id uuid NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    type text NOT NULL,
    details jsonb NOT NULL,
    at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (task_id, id)
);

CREATE TABLE tierline.signals (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task_id uuid NOT NULL REFERENCES tierline.tasks,
    name text NOT NULL,
    once_key text NOT NULL,
    for_step_id uuid REFERENCES tierline.steps,
    value json NOT NULL,
    human_minutes numeric,
    taken_by uuid REFERENCES tierline.steps,
    rejection text,
    received_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX signals_task ON tierline.signals (task_id, name);

-- `events` is a list of types, or JSON null for all.
CREATE TABLE tierline.webhooks (
    name text PRIMARY KEY,
    events jsonb NOT NULL
);

CREATE TABLE tierline.deliveries (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    webhook text NOT NULL,
    task_id uuid REFERENCES tierline.tasks,
    type text NOT NULL,
    details jsonb NOT NULL,
    content json,
    at timestamptz NOT NULL DEFAULT now(),
    tries integer NOT NULL DEFAULT 0,
    next_try_at timestamptz NOT NULL DEFAULT now(),
    problem text
);
CREATE INDEX deliveries_due ON tierline.deliveries (webhook, next_try_at);

-- A producer that has only the broker gets no reply, so what was refused is kept here.
CREATE TABLE tierline.refused_messages (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    key text,
    reason text NOT NULL,
    message text NOT NULL,
    refused_at timestamptz NOT NULL DEFAULT now()
);

-- News of quality that belongs to no task: drift, a canary rolled back, a failed eval.
CREATE TABLE tierline.quality_alerts (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    cause text NOT NULL CHECK (cause IN ('drift', 'canary', 'eval')),
    message text NOT NULL,
    at timestamptz NOT NULL DEFAULT now()
);

-- Caps and their accounts, months, own hardware, and the ledger's running sums.

-- settings.caps as rows. Here and below, an empty tenant, feature or workflow stands for all.
CREATE TABLE tierline.caps (
    tenant text NOT NULL,
    feature text NOT NULL,
    workflow text NOT NULL,
    is_overflow boolean NOT NULL,
    is_daily boolean NOT NULL,
    usd numeric NOT NULL,
    cap jsonb NOT NULL
);
CREATE INDEX caps_tenant ON tierline.caps (tenant);

-- One row for each cap's scope and period.
CREATE TABLE tierline.accounts (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant text NOT NULL,
    ends_at timestamptz NOT NULL,
    starts_at timestamptz NOT NULL,
    feature text NOT NULL,
    workflow text NOT NULL,
    is_overflow boolean NOT NULL,
    -- The amounts whose alerts have been sent. A changed cap has new amounts, and so new alerts.
    alerted_usd numeric[] NOT NULL DEFAULT '{}',
    -- The caps_version under which its room was lent. Under any other, no loan stands.
    lent_under integer,
    CONSTRAINT accounts_scope UNIQUE (tenant, ends_at, starts_at, feature, workflow, is_overflow)
);

CREATE TABLE tierline.account_parts (
    account_id bigint NOT NULL REFERENCES tierline.accounts,
    part integer NOT NULL,
    held_usd numeric NOT NULL DEFAULT 0,
    spent_usd numeric NOT NULL,
    -- While held and spent together stay below this, no other part need be looked at.
    lent_usd numeric NOT NULL DEFAULT '-Infinity',
    PRIMARY KEY (account_id, part)
) WITH (fillfactor = 50);

CREATE TABLE tierline.closed_periods (
    period date PRIMARY KEY,
    closed_at timestamptz NOT NULL DEFAULT now(),
    charges bigint NOT NULL,
    unpriced_charges bigint NOT NULL,
    cost_usd numeric NOT NULL
);

CREATE TABLE tierline.closed_unit_costs (
    period date NOT NULL REFERENCES tierline.closed_periods,
    tenant text,
    feature text,
    workflow text,
    policy_version text,
    tasks bigint NOT NULL,
    finished bigint NOT NULL,
    resolved bigint NOT NULL,
    pending bigint NOT NULL,
    reworked bigint NOT NULL,
    unpriced_charges bigint NOT NULL,
    estimated_charges bigint NOT NULL,
    cost_usd numeric NOT NULL,
    idle_cost_usd numeric NOT NULL,
    rework_cost_usd numeric NOT NULL,
    value_usd numeric
);

CREATE TABLE tierline.exchange_rates (
    month date NOT NULL,
    currency text NOT NULL,
    per_usd numeric NOT NULL CHECK (per_usd > 0),
    PRIMARY KEY (month, currency)
);

-- Each tier's prices by the token, for estimates of what it would have cost.
CREATE TABLE tierline.token_prices (
    tier text NOT NULL,
    days daterange NOT NULL,
    input_usd_per_mtok numeric NOT NULL,
    cached_input_usd_per_mtok numeric NOT NULL,
    output_usd_per_mtok numeric NOT NULL,
    PRIMARY KEY (tier, days)
);

CREATE TABLE tierline.cap_history (since timestamptz PRIMARY KEY, caps jsonb NOT NULL);

CREATE TABLE tierline.machines (
    name text PRIMARY KEY,
    -- [{from, usd_per_hour}] by date; the first also holds for any earlier day.
    rates jsonb NOT NULL,
    -- Whether an instance works on several calls at once.
    is_shared boolean NOT NULL,
    -- As the config last had it, so that a restart undoes no `tierline hardware scale`.
    configured_instances integer NOT NULL,
    known_since timestamptz NOT NULL DEFAULT now()
);

-- Instances that are billed around the clock, from each time on.
CREATE TABLE tierline.machine_scale (
    machine text NOT NULL REFERENCES tierline.machines,
    since timestamptz NOT NULL,
    instances integer NOT NULL CHECK (instances >= 0),
    -- From the config when the machine was first seen. News of an earlier time replaces it.
    is_assumed boolean NOT NULL DEFAULT false,
    PRIMARY KEY (machine, since)
);

-- Model workers that are billed while they are alive.
CREATE TABLE tierline.machine_workers (
    machine text NOT NULL REFERENCES tierline.machines,
    worker_id text NOT NULL,
    first_seen_at timestamptz NOT NULL DEFAULT now(),
    last_seen_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (machine, worker_id)
) WITH (fillfactor = 50);

CREATE TABLE tierline.machine_days (
    machine text NOT NULL REFERENCES tierline.machines,
    day date NOT NULL,
    -- Kept once the day is complete, so that editing a price restates no past day by surprise.
    usd_per_hour numeric NOT NULL,
    instance_hours numeric NOT NULL,
    busy_hours numeric NOT NULL,
    bill_usd numeric NOT NULL,
    idle_usd numeric NOT NULL,
    is_complete boolean NOT NULL,
    is_stale boolean NOT NULL DEFAULT false,
    PRIMARY KEY (machine, day)
);

-- No key and no index: a writer never waits here, and a fold cannot miss a later change.
CREATE TABLE tierline.changes (task_id uuid, charge_id bigint)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

CREATE TABLE tierline.kinds_of_sums (name text PRIMARY KEY);

-- The ledger is append-only, so its sums need nothing taken back. `day` is the day incurred.
CREATE TABLE tierline.ledger_sums (
    key uuid PRIMARY KEY,
    period date NOT NULL,
    day date NOT NULL,
    tenant text,
    feature text,
    workflow text,
    policy_version text,
    tier text,
    provider text,
    model text,
    machine text,
    kind text NOT NULL,
    has_task boolean NOT NULL,
    is_overflow boolean NOT NULL,
    is_late boolean NOT NULL,
    purpose text NOT NULL,
    charges bigint NOT NULL,
    unpriced_charges bigint NOT NULL,
    cost_usd numeric NOT NULL,
    -- The part that caps govern: model and tool charges, and corrections to them.
    governed_usd numeric NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX ledger_sums_day ON tierline.ledger_sums (day);
CREATE INDEX ledger_sums_period ON tierline.ledger_sums (period);

-- What the learned tier, gates and floors learn from, and what they have learned and proved.

-- One for each step and group of tenants. Ids here are digests that a runner can work out alone.
CREATE TABLE tierline.learners (
    id text PRIMARY KEY,
    workflow text NOT NULL,
    step text NOT NULL,
    -- Empty for all of them.
    tenants text[] NOT NULL,
    -- What scores an answer: a learned head, a gate, or the cheap tier's own confidence.
    kind text NOT NULL CHECK (kind IN ('head', 'gate', 'confidence')),
    cheap_tier text NOT NULL,
    embedding_tier text,
    is_paused boolean NOT NULL DEFAULT false,
    seen_change bigint NOT NULL DEFAULT 0,
    busy_until timestamptz NOT NULL DEFAULT 'epoch',
    problem text
);

-- A learner under one rule, prompt and pair of tiers. A floor's bank and certificates belong to it.
CREATE TABLE tierline.setups (
    id text PRIMARY KEY,
    learner_id text NOT NULL REFERENCES tierline.learners,
    definition jsonb NOT NULL,
    certificate_id bigint,
    audit_day date,
    audits integer NOT NULL DEFAULT 0,
    -- As of the last training.
    fit_change bigint NOT NULL DEFAULT 0,
    fit_size integer NOT NULL DEFAULT 0,
    fit_inputs text,
    -- Ids of examples: the newest result that the floor has read, and the last before a drift.
    read_through bigint NOT NULL DEFAULT 0,
    drifted_after bigint NOT NULL DEFAULT 0,
    -- The best that the last survey of thresholds promised.
    outlook jsonb,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX setups_learner ON tierline.setups (learner_id);

CREATE SEQUENCE tierline.example_changes;

CREATE TABLE tierline.examples (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    learner_id text NOT NULL REFERENCES tierline.learners,
    -- A step's id, or the digest of an imported text.
    source_id uuid NOT NULL,
    tenant text NOT NULL,
    data_classes text[] NOT NULL,
    task_id uuid,
    -- Null for an import.
    setup_id text,
    -- For a file's row, these two come from the first setup of the rule that it is meant for.
    population text,
    prompt_fingerprint text,
    for_rule text,
    text text NOT NULL,
    -- Little-endian float16.
    embedding bytea,
    embedder text,
    cheap_answer text,
    cheap_confidence double precision,
    cheap_fingerprint text,
    is_cut_off boolean NOT NULL DEFAULT false,
    -- By its schema, check or judge. Null where only its score spoke.
    cheap_passed boolean,
    is_served boolean NOT NULL DEFAULT false,
    certificate_id bigint,
    is_sampled boolean NOT NULL,
    strong_answer text,
    strong_fingerprint text,
    label json,
    label_source text,
    is_trained_on boolean NOT NULL DEFAULT false,
    change bigint NOT NULL DEFAULT nextval('tierline.example_changes'),
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (source_id, learner_id)
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX examples_in_order ON tierline.examples (learner_id, id);
CREATE INDEX examples_changed ON tierline.examples (learner_id, change);
CREATE INDEX examples_labelled ON tierline.examples (learner_id, id) WHERE label IS NOT NULL;
CREATE INDEX examples_answered ON tierline.examples (learner_id, id)
    WHERE strong_answer IS NOT NULL OR is_sampled;
CREATE INDEX examples_prompt ON tierline.examples (learner_id, prompt_fingerprint, id);
CREATE INDEX examples_task ON tierline.examples (task_id);
CREATE INDEX examples_setup ON tierline.examples (setup_id, id);
CREATE INDEX examples_not_taken_up ON tierline.examples (learner_id) WHERE population IS NULL;
CREATE INDEX examples_imported ON tierline.examples (created_at) WHERE task_id IS NULL;
ALTER TABLE tierline.examples
    ALTER text SET STATISTICS 0, ALTER embedding SET STATISTICS 0,
    ALTER cheap_answer SET STATISTICS 0, ALTER strong_answer SET STATISTICS 0;

-- Steps drawn for a floor's random sample. Labels leave for outcome_records in the order of `id`.
CREATE TABLE tierline.label_draws (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    population text NOT NULL,
    example_id bigint NOT NULL UNIQUE REFERENCES tierline.examples ON DELETE CASCADE,
    -- The name of the key that has it, or that passed it on.
    labeller text NOT NULL,
    is_passed_on boolean NOT NULL DEFAULT false,
    touched_at timestamptz NOT NULL DEFAULT now(),
    label json
);
CREATE INDEX label_draws_in_order ON tierline.label_draws (population, id);

CREATE TABLE tierline.learned_versions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    learner_id text NOT NULL REFERENCES tierline.learners,
    number integer NOT NULL,
    prompt_fingerprint text NOT NULL,
    embedder text NOT NULL,
    -- Arrays in NumPy's .npz format. Null once withdrawn or pruned.
    weights bytea,
    example_ids bigint[],
    -- Counts of examples, by origin.
    taught_by jsonb NOT NULL,
    state text NOT NULL DEFAULT 'ready'
        CHECK (state IN ('ready', 'rolled back', 'withdrawn', 'pruned')),
    trained_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (learner_id, number)
);
CREATE INDEX learned_versions_kept ON tierline.learned_versions (learner_id, number)
    WHERE weights IS NOT NULL;
-- Floats do not compress, and trying takes most of the time of a write.
ALTER TABLE tierline.learned_versions ALTER weights SET STORAGE EXTERNAL, ALTER weights SET STATISTICS 0;

-- A certified one is the certificate.
CREATE TABLE tierline.trials (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    setup_id text NOT NULL REFERENCES tierline.setups,
    -- Unique, so that two processes cannot both take the same stake.
    number integer NOT NULL,
    version_id bigint REFERENCES tierline.learned_versions,
    threshold double precision NOT NULL,
    bet double precision NOT NULL,
    stake double precision NOT NULL,
    cheap_fingerprint text NOT NULL,
    strong_fingerprint text,
    -- The id of the last example that its version and plan could see, and the results up to it.
    starts_after bigint NOT NULL,
    results_before integer NOT NULL,
    state text NOT NULL DEFAULT 'testing'
        CHECK (state IN ('testing', 'certified', 'failed', 'lapsed', 'drifted')),
    why text,
    progress jsonb NOT NULL,
    baselines jsonb NOT NULL DEFAULT '{}',
    opened_at timestamptz NOT NULL DEFAULT now(),
    certified_at timestamptz
);
CREATE UNIQUE INDEX trials_setup ON tierline.trials (setup_id, number);

-- Counters for Prometheus. The other running sums are restated by late news and grow by the day;
-- these only rise, and have a row for each configured name at most.

-- No key and no index, so that a writer never waits. `amounts` is {measure: number}, and a measure
-- is a name, or `name:kind`. The workflow or the tier is null where there is none.
CREATE TABLE tierline.observations (
    workflow text, tier text, amounts jsonb NOT NULL, first_token_s numeric
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

CREATE TABLE tierline.counters (
    workflow text,
    tier text,
    measure text,
    amount numeric NOT NULL,
    PRIMARY KEY (workflow, tier, measure)
) WITH (fillfactor = 30);

-- Charges are observed as their notes leave `changes`, which costs a step nothing. A new charge is
-- noted by its trigger; a change of time zone notes every charge again, but not from a trigger.
ALTER TABLE tierline.changes ADD is_news boolean NOT NULL DEFAULT (pg_trigger_depth() > 0);

-- Copied from Redis, where workers count their starts. An emptied Redis begins a new epoch.
-- The tier of a runner is ''.
CREATE TABLE tierline.worker_starts (
    epoch text,
    tier text,
    starts bigint NOT NULL,
    PRIMARY KEY (epoch, tier)
);

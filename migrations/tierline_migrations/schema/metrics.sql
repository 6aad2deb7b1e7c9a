-- Counters for Prometheus. The other running sums are restated by late news and grow by the day;
-- these only rise, and have a row for each configured name at most.

-- An answer that waits for its judge comes here twice: with its times, and then with its verdict.
CREATE OR REPLACE FUNCTION tierline.observe_attempt() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    has_times boolean := OLD.state <> 'judging';
    -- As in call_times.
    decode_ms double precision := NEW.inference_ms
        - greatest(NEW.first_token_ms - NEW.queue_ms - NEW.network_ms, 0);
    has_decoded boolean := has_times AND NEW.state <> 'failed' AND NEW.first_token_ms IS NOT NULL
        AND decode_ms >= 1 AND NEW.output_tokens > 1;
    -- A step is marked as escalated only after the attempt that it was marked for.
    is_first_answer boolean := NEW.state IN ('accepted', 'rejected') AND NEW.role <> 'judge'
        AND NEW.purpose <> 'audit' AND NOT (SELECT escalated FROM tierline.steps WHERE id = NEW.step_id);
BEGIN
    INSERT INTO tierline.observations VALUES (
        (SELECT workflow FROM tierline.tasks WHERE id = NEW.task_id),
        NEW.tier,
        jsonb_build_object(
            'calls:' || NEW.state, (NEW.state <> 'judging')::integer,
            'schema_errors', (NEW.rejection IS NOT DISTINCT FROM 'schema')::integer,
            'first_answers', is_first_answer::integer,
            'escalations', (is_first_answer AND NEW.state = 'rejected')::integer,
            'input_tokens', NEW.input_tokens * has_times::integer,
            'output_tokens', NEW.output_tokens * has_times::integer,
            'decode_tokens', (NEW.output_tokens - 1) * has_decoded::integer,
            'decode_seconds', round(decode_ms::numeric / 1000, 6) * has_decoded::integer),
        CASE WHEN has_times THEN round(NEW.first_token_ms::numeric / 1000, 6) END);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER observe AFTER UPDATE OF state ON tierline.attempts FOR EACH ROW
    WHEN (NEW.model IS NOT NULL AND NEW.state <> OLD.state AND OLD.state IN ('open', 'lost', 'judging')
          AND NEW.purpose <> 'eval')
    EXECUTE FUNCTION tierline.observe_attempt();

-- A call that is inserted as ended ran elsewhere, and says nothing of how a tier does now.
-- They come by the hundred, so they are added up first.
CREATE OR REPLACE FUNCTION tierline.observe_new_attempts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM added WHERE state <> 'open') THEN
        INSERT INTO tierline.observations (workflow, tier, amounts, first_token_s)
        SELECT workflow, '', jsonb_build_object(
                   'calls:' || state, count(*), 'first_answers', count(*) FILTER (WHERE state = 'accepted'),
                   'input_tokens', sum(input_tokens), 'output_tokens', sum(output_tokens),
                   'decode_tokens', sum(output_tokens - 1) FILTER (WHERE decode_ms >= 1),
                   'decode_seconds', round(sum(decode_ms) FILTER (WHERE decode_ms >= 1)::numeric / 1000, 6)),
               round(first_token_ms::numeric / 1000, 6)
        FROM added, LATERAL (SELECT workflow FROM tierline.tasks WHERE id = added.task_id OFFSET 0) t,
             LATERAL (SELECT CASE WHEN state <> 'failed' AND first_token_ms IS NOT NULL AND output_tokens > 1
                 THEN inference_ms - greatest(first_token_ms - queue_ms - network_ms, 0) END AS decode_ms) d
        WHERE model IS NOT NULL AND state <> 'open' GROUP BY workflow, state, first_token_ms;
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER observe_new AFTER INSERT ON tierline.attempts REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.observe_new_attempts();

CREATE OR REPLACE FUNCTION tierline.observe_task() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    amounts jsonb := '{}';
BEGIN
    IF NEW.finished_at IS NOT NULL AND OLD.finished_at IS NULL THEN
        amounts := jsonb_build_object('tasks_ended:' || NEW.state, 1);
        IF tierline.has_latency_budget(NEW) THEN
            amounts := amounts || jsonb_build_object(
                'latency_budgeted_tasks', 1,
                'latency_allowed_breaches', 1 - coalesce(NEW.latency_target, 0)::numeric);
            -- Far cheaper than asking which budgets, and most tasks break none.
            IF (SELECT breached FROM tierline.task_times WHERE task_id = NEW.id) THEN
                amounts := amounts || '{"latency_breached_tasks": 1}' || (
                    SELECT coalesce(jsonb_object_agg('latency_breaches:' || (value ->> 'budget'), 1), '{}')
                    FROM jsonb_array_elements(tierline.breaches_of(NEW.id)));
            END IF;
        END IF;
    END IF;
    -- A redo's outcome is its original's, and counts there.
    IF NEW.original_id IS NULL THEN
        amounts := amounts || jsonb_build_object(
            'outcomes:' || NEW.outcome,
            (NEW.outcome <> 'pending' AND NEW.outcome IS DISTINCT FROM OLD.outcome)::integer,
            'reworked_tasks', (NEW.reworked AND OLD.reworked IS NOT TRUE)::integer);
    END IF;
    INSERT INTO tierline.observations (workflow, amounts) VALUES (NEW.workflow, amounts);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER observe AFTER UPDATE OF finished_at, outcome, reworked ON tierline.tasks FOR EACH ROW
    WHEN (NEW.purpose = 'serve' AND (NEW.finished_at IS NOT NULL AND OLD.finished_at IS NULL
          OR NEW.outcome <> OLD.outcome OR NEW.reworked <> OLD.reworked))
    EXECUTE FUNCTION tierline.observe_task();
CREATE OR REPLACE TRIGGER observe_new AFTER INSERT ON tierline.tasks FOR EACH ROW
    WHEN (NEW.finished_at IS NOT NULL) EXECUTE FUNCTION tierline.observe_task();

-- Charges are observed as their notes leave `changes`, which costs a step nothing.
CREATE OR REPLACE FUNCTION tierline.observe_charges() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.observations (tier, amounts)
    SELECT coalesce(tier, CASE WHEN model IS NOT NULL THEN '' END), jsonb_build_object(
        'spend_usd:' || kind, sum(cost_usd) FILTER (WHERE cost_usd > 0),
        'credits_usd:' || kind, -sum(cost_usd) FILTER (WHERE cost_usd < 0),
        'unpriced_charges', count(*) - count(cost_usd))
    FROM gone, LATERAL (SELECT * FROM tierline.charges WHERE id = gone.charge_id OFFSET 0) c
    WHERE is_news AND charge_id IS NOT NULL GROUP BY 1, kind;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER observe AFTER DELETE ON tierline.changes REFERENCING OLD TABLE AS gone
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.observe_charges();

CREATE OR REPLACE FUNCTION tierline.bounded_label(p_name text, p_known text[]) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN p_name IS NULL THEN 'none' WHEN p_name = ANY (p_known) THEN p_name ELSE 'other' END
$$;

-- Returns how many observations it counted; 0 also while another process is counting.
-- A name is settled here and for good, so that a change of the config lowers no counter.
CREATE OR REPLACE FUNCTION tierline.count_observations(
    p_most integer, p_workflows text[], p_tiers text[], p_bounds_s double precision[]
) RETURNS integer LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    taken integer;
BEGIN
    IF NOT pg_try_advisory_xact_lock('tierline.observations'::regclass::bigint) THEN
        RETURN 0;
    END IF;
    WITH gone AS (
        DELETE FROM tierline.observations
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM tierline.observations LIMIT p_most)) RETURNING *),
    counted AS (
        INSERT INTO tierline.counters AS c
        SELECT tierline.bounded_label(workflow, p_workflows), tierline.bounded_label(tier, p_tiers),
               measure, sum(amount)
        FROM gone, LATERAL (
            SELECT key, value::numeric FROM jsonb_each_text(amounts)
            UNION ALL
            SELECT 'first_token_seconds', first_token_s
            UNION ALL
            SELECT 'first_token_bucket:' || coalesce(min(bound), 'Infinity'),
                   (first_token_s IS NOT NULL)::integer
            FROM unnest(p_bounds_s) bound WHERE bound >= first_token_s) m (measure, amount)
        WHERE amount > 0 GROUP BY 1, 2, 3
        ON CONFLICT (workflow, tier, measure) DO UPDATE SET amount = c.amount + excluded.amount)
    SELECT count(*) INTO taken FROM gone;
    RETURN taken;
END $$;

-- Limits on a tier that hold across every runner. Callers hold the task's lock, and no account's.

-- Null if the call may go ahead, else {status: failing | full | limited, why}.
CREATE OR REPLACE FUNCTION tierline.admit(p_tier text, p_limits jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    limits record;
    health tierline.tier_health;
    in_flight bigint;
    recent record;
BEGIN
    SELECT * INTO limits FROM jsonb_to_record(p_limits) AS given (
        may_pass_over boolean, most_queued bigint, most_at_once bigint,
        requests_per_minute bigint, tokens_per_minute bigint, tokens bigint);
    SELECT * INTO health FROM tierline.tier_health WHERE tier = p_tier;
    -- A healthy tier with no limits takes no lock.
    IF health.probe_at IS NULL AND coalesce(limits.most_queued, limits.most_at_once,
            limits.requests_per_minute, limits.tokens_per_minute) IS NULL THEN
        RETURN NULL;
    END IF;
    INSERT INTO tierline.tier_health (tier) VALUES (p_tier) ON CONFLICT DO NOTHING;
    SELECT * INTO STRICT health FROM tierline.tier_health WHERE tier = p_tier FOR NO KEY UPDATE;

    IF limits.may_pass_over AND health.probe_at > clock_timestamp() THEN
        RETURN jsonb_build_object('status', 'failing', 'why',
            format('it has failed %s times in a row, and is passed over until a probe succeeds',
                   health.failures));
    END IF;
    SELECT count(*) INTO in_flight FROM tierline.attempts WHERE tier = p_tier AND state = 'open';
    IF in_flight >= limits.most_queued THEN
        RETURN jsonb_build_object('status', 'full', 'why',
            format('it is full, with %s calls in flight (max_queue_depth)', in_flight));
    ELSIF in_flight >= limits.most_at_once THEN
        RETURN '{"status": "limited", "why": "it is at its max_concurrency"}';
    END IF;
    IF coalesce(limits.requests_per_minute, limits.tokens_per_minute) IS NOT NULL THEN
        SELECT count(*) AS requests, coalesce(sum(admitted_tokens), 0) AS tokens,
               count(*) FILTER (WHERE started_at > now() - interval '1 second') AS burst
        INTO recent FROM tierline.attempts
        WHERE tier = p_tier AND started_at > now() - interval '1 minute' AND NOT is_outside;
        -- Providers also enforce a minute's quota over shorter spans, so it is spread out.
        IF recent.requests >= limits.requests_per_minute
           OR recent.burst >= ceil(limits.requests_per_minute / 60.0) THEN
            RETURN '{"status": "limited", "why": "it is at its max_requests_per_minute"}';
        -- A request larger than the whole quota goes alone.
        ELSIF recent.tokens > 0 AND recent.tokens + limits.tokens > limits.tokens_per_minute THEN
            RETURN '{"status": "limited", "why": "it is at its max_tokens_per_minute"}';
        END IF;
    END IF;
    -- This call is the probe. The next is not due until it has had time to fail.
    UPDATE tierline.tier_health SET probe_at = tierline.next_probe_at(failures)
    WHERE tier = p_tier AND probe_at <= clock_timestamp();
    RETURN NULL;
END $$;

-- Null while the tier is not yet taken to be failing.
CREATE OR REPLACE FUNCTION tierline.next_probe_at(p_failures integer) RETURNS timestamptz LANGUAGE sql AS $$
    SELECT CASE WHEN p_failures >= 5
        THEN clock_timestamp() + least(p_failures - 3, 30) * interval '1 second' END
$$;

CREATE OR REPLACE FUNCTION tierline.note_health(p_tier text, p_has_failed boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF p_has_failed THEN
        INSERT INTO tierline.tier_health AS h (tier, failures) VALUES (p_tier, 1)
        ON CONFLICT (tier) DO UPDATE
            SET failures = h.failures + 1, probe_at = tierline.next_probe_at(h.failures + 1);
    ELSE
        UPDATE tierline.tier_health SET failures = 0, probe_at = NULL
        WHERE tier = p_tier AND failures > 0;
    END IF;
END $$;

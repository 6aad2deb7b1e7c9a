-- Where time went. Every figure is a length that one clock measured, or a sum of such lengths.

CREATE OR REPLACE VIEW tierline.call_times AS
SELECT task_id, attempt_id, step, path, tier, model, state, started_at, on_critical_path,
       CASE WHEN on_critical_path AND hops > 0 THEN
           sum(hops) FILTER (WHERE on_critical_path) OVER (PARTITION BY task_id ORDER BY started_at, span_id)
       END AS hop_number,
       hops, from_region, to_region, queue_ms + network_ms + inference_ms + tool_ms AS total_ms,
       queue_ms, network_ms, inference_ms, tool_ms, network_estimated, first_token_ms, prefill_ms,
       decode_ms, decode_ms / nullif(output_tokens - 1, 0) AS between_tokens_ms,
       (input_tokens - cached_input_tokens) * 1000 / prefill_ms AS prefill_tokens_per_s,
       nullif(output_tokens - 1, 0) * 1000 / decode_ms AS decode_tokens_per_s,
       cached_input_tokens::float / nullif(input_tokens, 0) AS cache_hit_rate,
       input_tokens, cached_input_tokens, output_tokens, bytes_sent, span_id
FROM (
    SELECT a.task_id, a.id AS attempt_id, s.name AS step, s.path, tier, model, state, a.started_at,
           on_critical_path, hops, from_region, region AS to_region, queue_ms, network_ms, inference_ms,
           tool_ms, network_estimated, first_token_ms,
           -- Under a millisecond is an answer that came whole, which tells nothing of either rate.
           CASE WHEN least(prefill_ms, inference_ms - prefill_ms) >= 1 THEN prefill_ms END AS prefill_ms,
           CASE WHEN inference_ms - prefill_ms >= 1 AND output_tokens > 0
                THEN inference_ms - prefill_ms END AS decode_ms,
           input_tokens, coalesce(cached_input_tokens, input_tokens * 0) AS cached_input_tokens,
           output_tokens, bytes_sent, span_id
    FROM tierline.attempts a,
         LATERAL (SELECT name, path FROM tierline.steps WHERE id = a.step_id OFFSET 0) s,
         LATERAL (SELECT CASE WHEN first_token_ms IS NOT NULL THEN
             least(greatest(first_token_ms - queue_ms - network_ms, 0), inference_ms) END AS prefill_ms) p
    WHERE queue_ms IS NOT NULL) calls;

CREATE OR REPLACE VIEW tierline.task_times AS
SELECT task_id, total_ms, queue_ms, network_ms, inference_ms, tool_ms, waiting_ms,
       total_ms - queue_ms - network_ms - inference_ms - tool_ms - waiting_ms AS controller_ms,
       hops, network_estimated,
       coalesce(total_ms - waiting_ms > total_budget_ms OR network_ms > network_budget_ms
                OR hops > hop_budget OR slowest_first_token_ms > first_token_budget_ms
                OR slowest_hop_ms > single_hop_budget_ms, false) AS breached,
       slowest_first_token_ms, slowest_hop_ms
FROM (
    SELECT t.id AS task_id, t.total_budget_ms, t.network_budget_ms, t.hop_budget,
           t.first_token_budget_ms, t.single_hop_budget_ms,
           round(tierline.elapsed_ms(t.submitted_at, coalesce(t.finished_at, now()))::numeric, 3)
               AS total_ms,
           round((t.queued_ms + coalesce(a.queue_ms, 0) + CASE WHEN t.state = 'queued'
                  THEN tierline.elapsed_ms(t.due_at, now()) ELSE 0 END)::numeric, 3) AS queue_ms,
           round(coalesce(a.network_ms, 0)::numeric, 3) AS network_ms,
           round(coalesce(a.inference_ms, 0)::numeric, 3) AS inference_ms,
           round(coalesce(a.tool_ms, 0)::numeric, 3) AS tool_ms,
           round((t.waited_ms + tierline.elapsed_ms(t.parked_at, now()))::numeric, 3) AS waiting_ms,
           coalesce(a.hops, 0) AS hops,
           coalesce(a.network_estimated, false) AS network_estimated,
           round(a.first_token_ms::numeric, 3) AS slowest_first_token_ms,
           round(a.hop_ms::numeric, 3) AS slowest_hop_ms
    FROM tierline.tasks t
    CROSS JOIN LATERAL (
        SELECT sum(queue_ms) AS queue_ms, sum(network_ms) AS network_ms,
               sum(inference_ms) AS inference_ms, sum(tool_ms) AS tool_ms, sum(hops) AS hops,
               bool_or(network_estimated) AS network_estimated, max(first_token_ms) AS first_token_ms,
               max(network_ms / nullif(hops, 0)) AS hop_ms
        FROM tierline.attempts WHERE task_id = t.id AND on_critical_path) a
) parts;

-- For each budget that a task broke: the part at fault, and the call that had the most of that part.
-- Time before a runner took the task, and the controller's, belongs to no call.
CREATE OR REPLACE VIEW tierline.breaches AS
SELECT t.id AS task_id, broken.budget, broken.allowed::numeric AS allowed, broken.actual,
       fault.part, round(fault.part_ms::numeric, 3) AS part_ms, fault.step, fault.path, fault.tier,
       fault.hop_number
FROM tierline.tasks t JOIN tierline.task_times times ON times.task_id = t.id,
LATERAL (VALUES
    ('total', t.total_budget_ms, times.total_ms - times.waiting_ms),
    ('first_token', t.first_token_budget_ms, times.slowest_first_token_ms),
    ('network', t.network_budget_ms, times.network_ms),
    ('hops', t.hop_budget, times.hops),
    ('hop', t.single_hop_budget_ms, times.slowest_hop_ms)) broken (budget, allowed, actual),
LATERAL (
    SELECT part, part_ms, step, path, tier, hop_number FROM (
        SELECT part, part_ms, step, path, tier, hop_number, started_at,
               CASE budget WHEN 'total' THEN sum(part_ms) OVER (PARTITION BY part)
                           WHEN 'first_token' THEN first_token_ms
                           WHEN 'hop' THEN part_ms / nullif(hops, 0)
                           WHEN 'hops' THEN -hop_number END AS weight
        FROM (
            SELECT p.*, step, path, tier, hop_number, hops, first_token_ms, started_at
            FROM tierline.call_times c, LATERAL (VALUES
                ('queue', c.queue_ms), ('network', c.network_ms), ('tool', c.tool_ms),
                ('inference', CASE WHEN budget = 'first_token'
                    THEN first_token_ms - c.queue_ms - c.network_ms ELSE c.inference_ms END)) p (part, part_ms)
            WHERE c.task_id = t.id AND on_critical_path AND (budget <> 'hops' OR hop_number > allowed)
            UNION ALL
            SELECT *, NULL, NULL, NULL, NULL, NULL, NULL, NULL
            FROM (VALUES ('queue', t.queued_ms + CASE WHEN t.state = 'queued'
                              THEN tierline.elapsed_ms(t.due_at, now()) ELSE 0 END),
                         ('controller', times.controller_ms)) own (part, part_ms)
        ) parts WHERE part = 'network' OR budget IN ('total', 'first_token')) weighed
    ORDER BY weight DESC NULLS LAST, part_ms DESC NULLS LAST, started_at LIMIT 1) fault
WHERE broken.actual > broken.allowed;

CREATE OR REPLACE FUNCTION tierline.breaches_of(p_task_id uuid) RETURNS jsonb
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN (SELECT jsonb_agg(to_jsonb(b) - 'task_id' ORDER BY budget DESC)
            FROM tierline.breaches b WHERE task_id = p_task_id);
END $$;

CREATE OR REPLACE FUNCTION tierline.has_latency_budget(task tierline.tasks) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT num_nonnulls(task.total_budget_ms, task.network_budget_ms, task.hop_budget,
                        task.first_token_budget_ms, task.single_hop_budget_ms) > 0
$$;

CREATE OR REPLACE FUNCTION tierline.time_lines(task tierline.tasks, p_zone text) RETURNS TABLE (
    day date, tenant text, feature text, workflow text, policy_version text, target double precision,
    breaches jsonb, lines integer, total_ms numeric, queue_ms numeric, network_ms numeric,
    inference_ms numeric, tool_ms numeric, waiting_ms numeric, controller_ms numeric, hops bigint,
    network_estimated integer, budgeted integer, breached integer
) LANGUAGE sql STABLE AS $$
    SELECT (task.submitted_at AT TIME ZONE p_zone)::date, task.tenant, task.feature, task.workflow,
           task.policy_version, task.latency_target,
           CASE WHEN breached THEN (
               SELECT jsonb_agg(value - '{allowed, actual, part_ms, path, hop_number}'::text[])
               FROM jsonb_array_elements(tierline.breaches_of(task.id))) END,
           1, total_ms, queue_ms, network_ms, inference_ms, tool_ms, waiting_ms, controller_ms, hops,
           network_estimated::integer, tierline.has_latency_budget(task)::integer, breached::integer
    FROM tierline.task_times
    WHERE task_id = task.id AND task.finished_at IS NOT NULL AND task.purpose = 'serve'
$$;
CALL tierline.declare_sums('time');

-- Histograms, which merge by adding their counts. Each bucket is 4% wider than the one below.
CREATE OR REPLACE FUNCTION tierline.distribution_lines(task tierline.tasks, p_zone text) RETURNS TABLE (
    day date, workflow text, policy_version text, step text, tier text, hop text, measure text,
    bucket integer, lines integer, ms numeric, input_tokens bigint, cached_input_tokens bigint,
    prefill_tokens bigint, prefill_ms numeric, decode_tokens bigint, decode_ms numeric, bytes_sent bigint
) LANGUAGE sql STABLE AS $$
    SELECT (task.submitted_at AT TIME ZONE p_zone)::date, task.workflow, task.policy_version, step, tier,
           hop, measure, ceil(ln(greatest(ms, 0.1)) / ln(1.04))::integer, 1, round(ms::numeric, 3),
           input_tokens, cached_input_tokens, prefill_tokens, round(prefill_ms::numeric, 3),
           decode_tokens, round(decode_ms::numeric, 3), bytes_sent
    FROM (
        SELECT step, coalesce(tier, model) AS tier,
               CASE WHEN hops > 0 THEN coalesce(from_region, '?') || ' > ' || coalesce(to_region, '?') END
                   AS hop, m.*
        FROM tierline.call_times c, LATERAL (VALUES
            ('call', total_ms, input_tokens, cached_input_tokens,
             CASE WHEN prefill_ms IS NOT NULL THEN input_tokens - cached_input_tokens END,
             CASE WHEN input_tokens IS NOT NULL THEN prefill_ms END,
             CASE WHEN decode_ms IS NOT NULL THEN output_tokens - 1 END, decode_ms, bytes_sent),
            ('first_token', first_token_ms, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
            ('between_tokens', between_tokens_ms, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
            ('hop', network_ms / nullif(hops, 0), NULL, NULL, NULL, NULL, NULL, NULL, NULL)
        ) m (measure, ms, input_tokens, cached_input_tokens, prefill_tokens, prefill_ms, decode_tokens,
             decode_ms, bytes_sent)
        WHERE task_id = task.id AND m.ms IS NOT NULL
        UNION ALL
        SELECT NULL, NULL, NULL, 'task',
               greatest(tierline.elapsed_ms(task.submitted_at, task.finished_at) - task.waited_ms, 0),
               NULL, NULL, NULL, NULL, NULL, NULL, NULL) measured
    WHERE task.finished_at IS NOT NULL AND task.purpose = 'serve'
$$;
CALL tierline.declare_sums('distribution');

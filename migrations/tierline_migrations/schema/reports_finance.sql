-- The relations that finance queries. Their names and columns are public: add, never remove.
-- A function that reads a table runs with the reader's rights, so these call none but definers'.

CREATE OR REPLACE FUNCTION tierline.ratio(part numeric, whole numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE AS $$
    SELECT trim_scale(round(part / nullif(whole, 0), 12))
$$;

CREATE OR REPLACE VIEW finance.charges AS
SELECT id AS charge_id, corrects_id AS corrects_charge_id, task_id, tenant, feature, workflow,
       step, tier, provider, model, region, kind, basis, purpose, input_tokens,
       cached_input_tokens, output_tokens, cost_usd, posted_at, period, trace_id, span_id,
       tier_fingerprint, is_overflow AS overflow, over_hold, machine, incurred_at, incurred_period,
       doubt
FROM tierline.charges;

CREATE OR REPLACE VIEW finance.tier_fingerprints AS
SELECT fingerprint AS tier_fingerprint, identity ->> 'provider' AS provider,
       identity ->> 'model' AS model, identity ->> 'weights' AS weights,
       identity -> 'params' AS params, first_seen_at
FROM tierline.tier_fingerprints;

-- Wherever a task's cost goes, so does the count of its charges that are not exact.
CREATE OR REPLACE VIEW finance.tasks AS
SELECT t.id AS task_id, t.key, t.tenant, t.feature, t.workflow, t.policy_version, t.submitted_at,
       t.finished_at, t.state, t.outcome, t.reworked,
       (SELECT trim_scale(coalesce(sum(c.cost_usd), 0))
        FROM tierline.charges c WHERE c.task_id = t.id) AS cost_usd,
       t.value_usd, t.outcome = 'resolved' AND t.resolves_at IS NOT NULL AS resolved_by_silence,
       t.redo_of, t.original_id AS original_task_id, t.purpose,
       (SELECT count(*) FROM tierline.doubts WHERE task_id = t.id AND basis = 'estimated') AS estimated_charges,
       (SELECT count(*) FROM tierline.doubts WHERE task_id = t.id AND basis = 'unpriced') AS unpriced_charges
FROM tierline.tasks t WHERE NOT t.is_void;

CREATE OR REPLACE VIEW finance.task_latency AS
SELECT * FROM tierline.task_times
WHERE NOT EXISTS (SELECT FROM tierline.tasks WHERE id = task_id AND (is_void OR purpose = 'eval'));

CREATE OR REPLACE VIEW finance.call_latency AS
SELECT task_id, step, path, tier, model, state, started_at, on_critical_path, hop_number, from_region,
       to_region, total_ms, queue_ms, network_ms, inference_ms, tool_ms, network_estimated,
       first_token_ms, between_tokens_ms, prefill_tokens_per_s, decode_tokens_per_s, cache_hit_rate,
       bytes_sent, span_id
FROM tierline.call_times
WHERE NOT EXISTS (SELECT FROM tierline.tasks WHERE id = task_id AND purpose = 'eval');

CREATE OR REPLACE VIEW finance.latency_breaches AS
SELECT * FROM tierline.breaches
WHERE NOT EXISTS (SELECT FROM tierline.tasks WHERE id = task_id AND purpose = 'eval');

-- Additive columns only, and not grouped: a reader groups them, and drops groups with no lines.
CREATE OR REPLACE VIEW tierline.cost_lines AS
SELECT day, tenant, feature, workflow, policy_version, lines, lines - evals AS tasks, finished, resolved,
       resolved_by_silence, pending, failed, reworked, redos, valued, model_steps, escalated_steps,
       unpriced_charges, estimated_charges, over_hold_charges, cost_usd, pending_cost_usd,
       estimated_cost_usd, rejected_cost_usd, failed_cost_usd, rework_cost_usd, value_usd,
       resolved_value_usd, resolved_first_time, resolved_cost, squared_cost,
       CASE WHEN day > (SELECT coalesce(max(day), '-infinity') FROM tierline.machine_days WHERE is_complete)
            THEN hardware_charges ELSE 0 END AS charges_awaiting_idle,
       0 AS idle_cost_usd, 0 AS adjustment_usd, eval_cost_usd
FROM tierline.task_sums_now
UNION ALL
SELECT day, tenant, feature, workflow, policy_version, charges, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
       0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
       CASE WHEN kind = 'idle' AND purpose <> 'eval' THEN cost_usd ELSE 0 END,
       CASE WHEN kind <> 'idle' AND purpose <> 'eval' THEN cost_usd ELSE 0 END,
       CASE WHEN purpose = 'eval' THEN cost_usd ELSE 0 END
FROM tierline.ledger_sums_now WHERE NOT has_task;

CREATE OR REPLACE VIEW finance.cost_per_resolved_task AS
SELECT day, tenant, feature, workflow, policy_version,
       sum(tasks)::bigint AS tasks, sum(finished)::bigint AS finished,
       sum(resolved)::bigint AS resolved, sum(pending)::bigint AS pending,
       sum(reworked)::bigint AS reworked, sum(model_steps)::bigint AS model_steps,
       sum(escalated_steps)::bigint AS escalated_steps,
       sum(unpriced_charges)::bigint AS unpriced_charges,
       sum(estimated_charges)::bigint AS estimated_charges,
       trim_scale(sum(cost_usd)) AS cost_usd, trim_scale(sum(idle_cost_usd)) AS idle_cost_usd,
       CASE WHEN sum(valued) > 0 THEN trim_scale(sum(value_usd)) END AS value_usd,
       tierline.ratio(sum(cost_usd), sum(resolved)) AS cost_per_resolved_usd,
       tierline.ratio(sum(cost_usd + idle_cost_usd), sum(resolved)) AS loaded_cost_per_resolved_usd,
       tierline.ratio(sum(reworked), sum(finished)) AS rework_rate,
       tierline.ratio(sum(escalated_steps), sum(model_steps)) AS escalation_rate,
       sum(resolved_by_silence)::bigint AS resolved_by_silence, sum(failed)::bigint AS failed,
       sum(redos)::bigint AS redos, trim_scale(sum(pending_cost_usd)) AS pending_cost_usd,
       trim_scale(sum(estimated_cost_usd)) AS estimated_cost_usd,
       trim_scale(sum(rejected_cost_usd)) AS rejected_cost_usd,
       trim_scale(sum(failed_cost_usd)) AS failed_cost_usd,
       trim_scale(sum(rework_cost_usd)) AS rework_cost_usd,
       trim_scale(sum(adjustment_usd)) AS adjustment_usd,
       sum(resolved_first_time)::bigint AS resolved_first_time,
       sum(over_hold_charges)::bigint AS over_hold_charges, sum(charges_awaiting_idle) > 0 AS idle_pending,
       trim_scale(sum(eval_cost_usd)) AS eval_cost_usd
FROM tierline.cost_lines GROUP BY 1, 2, 3, 4, 5 HAVING sum(lines) > 0;

CREATE OR REPLACE VIEW tierline.margin_lines AS
SELECT day, tenant, feature, workflow, policy_version, lines, tasks, valued AS valued_tasks,
       unpriced_charges, resolved_value_usd AS value_usd,
       value_usd - resolved_value_usd AS unearned_value_usd,
       cost_usd + idle_cost_usd + adjustment_usd + eval_cost_usd AS cost_usd
FROM tierline.cost_lines;

CREATE OR REPLACE VIEW finance.margin AS
SELECT *, trim_scale(value_usd - cost_usd) AS margin_usd,
       tierline.ratio(value_usd - cost_usd, value_usd) AS margin_rate
FROM (
    SELECT day, tenant, feature, sum(tasks)::bigint AS tasks, sum(valued_tasks)::bigint AS valued_tasks,
           CASE WHEN sum(valued_tasks) > 0 THEN trim_scale(sum(value_usd)) END AS value_usd,
           trim_scale(sum(unearned_value_usd)) AS unearned_value_usd, trim_scale(sum(cost_usd)) AS cost_usd
    FROM tierline.margin_lines GROUP BY 1, 2, 3 HAVING sum(lines) > 0) sums;

CREATE OR REPLACE VIEW tierline.chargeback_lines AS
SELECT period, tenant, feature, workflow, kind, charges AS lines, unpriced_charges, cost_usd,
       CASE WHEN is_late THEN cost_usd ELSE 0 END AS late_cost_usd, purpose,
       CASE WHEN purpose = 'eval' THEN cost_usd ELSE 0 END AS eval_cost_usd
FROM tierline.ledger_sums_now;

CREATE OR REPLACE VIEW finance.chargeback AS
SELECT period, tenant, feature, kind,
       CASE WHEN sum(lines) > sum(unpriced_charges) THEN trim_scale(sum(cost_usd)) END AS cost_usd,
       sum(unpriced_charges)::bigint AS unpriced_charges, trim_scale(sum(late_cost_usd)) AS late_cost_usd,
       coalesce(period <= (SELECT closed_through FROM tierline.settings), false) AS closed,
       trim_scale(sum(eval_cost_usd)) AS eval_cost_usd
FROM tierline.chargeback_lines GROUP BY 1, 2, 3, 4 HAVING sum(lines) > 0;

CREATE OR REPLACE VIEW tierline.all_spend_lines AS
SELECT day, tenant, feature, workflow, policy_version, step, tier, tier_fingerprint, provider, model,
       machine, kind, lines, calls, input_tokens, cached_input_tokens, output_tokens, unpriced_charges,
       estimated_charges, cost_usd,
       CASE WHEN answer = 'rejected' THEN cost_usd ELSE 0 END AS rejected_cost_usd,
       CASE WHEN task_failed THEN cost_usd ELSE 0 END AS failed_cost_usd,
       CASE WHEN answer = 'rejected' OR task_failed THEN cost_usd ELSE 0 END AS wasted_cost_usd, purpose
FROM tierline.spend_sums_now WHERE kind IS NOT NULL
UNION ALL
SELECT day, tenant, feature, workflow, policy_version, NULL, tier, NULL, provider, model,
       machine, kind, charges, 0, 0, 0, 0, 0, 0, cost_usd, 0, 0, 0, purpose
FROM tierline.ledger_sums_now WHERE NOT has_task;

CREATE OR REPLACE VIEW finance.spend AS
SELECT day, tenant, feature, workflow, policy_version, step, tier, tier_fingerprint, provider, model,
       machine, kind, sum(calls)::bigint AS calls, sum(input_tokens)::bigint AS input_tokens,
       sum(cached_input_tokens)::bigint AS cached_input_tokens,
       sum(output_tokens)::bigint AS output_tokens, sum(unpriced_charges)::bigint AS unpriced_charges,
       sum(estimated_charges)::bigint AS estimated_charges,
       CASE WHEN sum(lines) > sum(unpriced_charges) THEN trim_scale(sum(cost_usd)) END AS cost_usd,
       trim_scale(sum(rejected_cost_usd)) AS rejected_cost_usd,
       trim_scale(sum(failed_cost_usd)) AS failed_cost_usd,
       trim_scale(sum(wasted_cost_usd)) AS wasted_cost_usd, purpose
FROM tierline.all_spend_lines GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, purpose HAVING sum(lines) > 0;

-- Charges by the step and tier that caused them. Idle time is a tier's cost, at no step.
CREATE OR REPLACE VIEW tierline.cause_lines AS
SELECT day, tenant, feature, workflow, policy_version, cause[1] AS step, cause[2] AS tier, lines,
       CASE WHEN answer = 'accepted' AND NOT is_rework THEN calls ELSE 0 END AS accepted,
       CASE WHEN answer = 'rejected' AND NOT is_rework THEN calls ELSE 0 END AS rejected,
       CASE WHEN kind IS NULL THEN lines ELSE 0 END AS reworked, unpriced_charges,
       CASE WHEN is_rework THEN 0 ELSE cost_usd END AS cost_usd,
       CASE WHEN is_rework THEN cost_usd ELSE 0 END AS rework_cost_usd,
       is_final AND NOT is_rework AS is_final, input_tokens, cached_input_tokens, output_tokens,
       false AS is_idle
FROM tierline.spend_sums_now WHERE (cause IS NOT NULL OR is_rework) AND purpose <> 'eval'
UNION ALL
SELECT day, tenant, feature, workflow, policy_version, NULL, tier, charges, 0, 0, 0, 0, cost_usd, 0,
       false, 0, 0, 0, true
FROM tierline.ledger_sums_now WHERE kind = 'idle' AND purpose <> 'eval';

CREATE OR REPLACE VIEW finance.rework AS
SELECT day, tenant, feature, workflow, policy_version, step, tier, sum(accepted)::bigint AS accepted,
       sum(rejected)::bigint AS rejected, sum(reworked)::bigint AS reworked,
       sum(unpriced_charges)::bigint AS unpriced_charges, trim_scale(sum(cost_usd)) AS cost_usd,
       trim_scale(sum(rework_cost_usd)) AS rework_cost_usd
FROM tierline.cause_lines GROUP BY 1, 2, 3, 4, 5, 6, 7 HAVING sum(lines) > 0;

-- Once for each tier that could be the baseline. What that tier did itself saves and loses nothing.
-- A learned tier reads only the text to classify and writes nothing, so its own tokens say little of
-- what the baseline would have billed. Each answer takes the mean tokens of its tenant's written
-- answers to that step.
CREATE OR REPLACE VIEW tierline.savings_lines AS
WITH written AS MATERIALIZED (
    SELECT tenant, workflow, step, sum(input_tokens) / sum(calls) AS input_tokens,
           sum(cached_input_tokens) / sum(calls) AS cached_input_tokens,
           sum(output_tokens) / sum(calls) AS output_tokens
    FROM tierline.spend_sums_now WHERE answer IS NOT NULL AND output_tokens <> 0 AND purpose = 'serve'
    GROUP BY tenant, workflow, step HAVING sum(calls) > 0)
SELECT c.*, p.tier AS baseline_tier,
       CASE WHEN c.tier = p.tier THEN cost_usd + rework_cost_usd
            WHEN is_final THEN 0.000001 * coalesce(
                -- Only here, so that books with no learned tier never read `written`.
                CASE WHEN output_tokens = 0 AND input_tokens <> 0 THEN (accepted + rejected) * (
                    SELECT round((w.input_tokens - w.cached_input_tokens) * input_usd_per_mtok
                                 + w.cached_input_tokens * cached_input_usd_per_mtok
                                 + w.output_tokens * output_usd_per_mtok, 6)
                    FROM written w WHERE (w.tenant, w.workflow, w.step) = (c.tenant, c.workflow, c.step)) END,
                (input_tokens - cached_input_tokens) * input_usd_per_mtok
                    + cached_input_tokens * cached_input_usd_per_mtok + output_tokens * output_usd_per_mtok)
            ELSE 0 END AS estimated_baseline_usd
FROM tierline.cause_lines c JOIN tierline.token_prices p ON p.days @> c.day
WHERE c.tier IS NOT NULL OR is_idle;

CREATE OR REPLACE VIEW finance.savings AS
SELECT day, tenant, feature, workflow, policy_version, step, tier, baseline_tier,
       trim_scale(sum(cost_usd)) AS cost_usd, trim_scale(sum(rework_cost_usd)) AS rework_cost_usd,
       trim_scale(sum(estimated_baseline_usd)) AS estimated_baseline_usd,
       trim_scale(sum(estimated_baseline_usd - cost_usd - rework_cost_usd)) AS estimated_savings_usd
FROM tierline.savings_lines WHERE baseline_tier = (SELECT baseline_tier FROM tierline.settings)
GROUP BY 1, 2, 3, 4, 5, 6, 7, 8 HAVING sum(lines) > 0;

CREATE OR REPLACE VIEW finance.utilisation AS
SELECT day, machine, trim_scale(instance_hours) AS instance_hours, trim_scale(busy_hours) AS busy_hours,
       tierline.ratio(busy_hours, instance_hours) AS utilisation, usd_per_hour,
       trim_scale(bill_usd) AS bill_usd, trim_scale(bill_usd - idle_usd) AS busy_cost_usd,
       trim_scale(idle_usd) AS idle_cost_usd, is_complete AS complete
FROM tierline.machine_days WHERE instance_hours > 0;

-- Each month has the caps that were in force at its end, or are now.
CREATE OR REPLACE VIEW finance.budgets AS
SELECT period, cap.tenant, cap.feature, cap.workflow, cap.per, cap.overflow, cap.usd AS cap_usd,
       budget_usd, trim_scale(actual_usd) AS actual_usd,
       trim_scale(budget_usd - actual_usd - doubtful_usd) AS remaining_usd,
       tierline.ratio(actual_usd + doubtful_usd, budget_usd) AS used_share,
       trim_scale(round(actual_usd + recent_usd * days_left / recent_days, 12)) AS forecast_usd,
       trim_scale(whole_cost_usd) AS whole_cost_usd, trim_scale(estimated_usd) AS estimated_usd,
       trim_scale(doubtful_usd) AS doubtful_usd,
       CASE WHEN cap.per = 'day' AND today < next_period THEN trim_scale(cap.usd - today_usd) END
           AS remaining_today_usd
FROM (SELECT timezone, now() AT TIME ZONE timezone AS now, (now() AT TIME ZONE timezone)::date AS today
      FROM tierline.settings) local,
LATERAL (
    SELECT first::date AS period, (first + interval '1 month')::date AS next_period
    FROM generate_series(
        date_trunc('month', (SELECT min(since) FROM tierline.cap_history) AT TIME ZONE timezone),
        local.now, '1 month') first) months,
jsonb_to_recordset((
    SELECT caps FROM tierline.cap_history WHERE since < next_period::timestamp AT TIME ZONE timezone
    ORDER BY since DESC LIMIT 1))
    AS cap (tenant text, feature text, workflow text, per text, overflow boolean, usd numeric),
LATERAL (
    SELECT coalesce(sum(governed_usd) FILTER (WHERE day >= period), 0) AS actual_usd,
           coalesce(sum(cost_usd) FILTER (WHERE day >= period), 0) AS whole_cost_usd,
           coalesce(sum(estimated_usd) FILTER (WHERE day >= period), 0) AS estimated_usd,
           coalesce(sum(doubtful_usd) FILTER (WHERE day >= period), 0) AS doubtful_usd,
           coalesce(sum(governed_usd + doubtful_usd) FILTER (WHERE day = today), 0) AS today_usd,
           -- The pace of today and the 7 days before it, from the first of them with any spend.
           coalesce(sum(governed_usd) FILTER (WHERE day >= today - 7), 0) AS recent_usd,
           greatest(1, extract(epoch FROM local.now - min(day) FILTER (
               WHERE day >= today - 7 AND governed_usd > 0)) / 86400) AS recent_days
    FROM (SELECT day, tenant, feature, workflow, is_overflow, governed_usd, cost_usd, estimated_usd,
                 doubtful_usd
          FROM tierline.ledger_sums_now) spent
    WHERE day >= period - 7 AND day < next_period AND (is_overflow OR NOT cap.overflow)
      AND (cap.tenant IS NULL OR spent.tenant = cap.tenant)
      AND (cap.feature IS NULL OR spent.feature = cap.feature)
      AND (cap.workflow IS NULL OR spent.workflow = cap.workflow)) sums,
LATERAL (
    SELECT cap.usd * CASE WHEN cap.per = 'day' THEN next_period - period ELSE 1 END AS budget_usd,
           greatest(0, extract(epoch FROM next_period - local.now) / 86400) AS days_left) month;

CREATE OR REPLACE VIEW finance.closed_periods AS SELECT * FROM tierline.closed_periods;

CREATE OR REPLACE VIEW finance.closed_unit_costs AS
SELECT *, tierline.ratio(cost_usd, resolved) AS cost_per_resolved_usd,
       tierline.ratio(cost_usd + idle_cost_usd, resolved) AS loaded_cost_per_resolved_usd,
       tierline.ratio(reworked, finished) AS rework_rate
FROM tierline.closed_unit_costs;

CREATE OR REPLACE VIEW finance.exchange_rates AS SELECT * FROM tierline.exchange_rates;

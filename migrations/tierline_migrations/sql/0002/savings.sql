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

COMMENT ON COLUMN finance.savings.estimated_baseline_usd IS
    'Each step''s last answer, token for token, at the baseline''s price on that day, as if right the first time. A learned tier''s takes the mean tokens of its tenant''s written answers to the step. The baseline''s own rows stand at their real cost, with rework.';

-- Why a charge is estimated or unpriced. Null on an exact one, and on any from before this revision.
ALTER TABLE tierline.charges ADD doubt text;

CREATE OR REPLACE VIEW finance.charges AS
SELECT id AS charge_id, corrects_id AS corrects_charge_id, task_id, tenant, feature, workflow,
       step, tier, provider, model, region, kind, basis, purpose, input_tokens,
       cached_input_tokens, output_tokens, cost_usd, posted_at, period, trace_id, span_id,
       tier_fingerprint, is_overflow AS overflow, over_hold, machine, incurred_at, incurred_period,
       doubt
FROM tierline.charges;

COMMENT ON COLUMN finance.charges.doubt IS 'Why the charge is estimated or unpriced; NULL if it is exact.';

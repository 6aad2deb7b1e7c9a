-- What one task adds to the running sums of money. A redo adds its cost to its original's group.

-- The step and tier behind a step's answer. An edited question stands for the step that drafted it.
CREATE OR REPLACE FUNCTION tierline.source_of_step(p_step_id uuid) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT ARRAY[s.name, (
            SELECT tier FROM tierline.attempts
            WHERE task_id = s.task_id AND step_id = s.id AND role <> 'judge' AND purpose <> 'audit'
              AND state IN ('accepted', 'rejected')
            ORDER BY started_at DESC LIMIT 1)]
        FROM tierline.steps s
        WHERE id = (SELECT coalesce(draft_step_id, id) FROM tierline.steps WHERE id = p_step_id));
END $$;

-- The step and tier that a task's rework is put down to. p_named, a path or a name, comes first.
-- An outcome can arrive before its step, so a name counts only once the task has such a step.
CREATE OR REPLACE FUNCTION tierline.cause_of_rework(p_task_id uuid, p_named text)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN tierline.source_of_step(coalesce(
        (SELECT id FROM tierline.steps_named(p_task_id, p_named) WHERE p_named IS NOT NULL
         ORDER BY path = p_named DESC, started_at DESC LIMIT 1),
        (SELECT s.id FROM tierline.outcome_records r, tierline.steps_named(p_task_id, r.step) s
         WHERE r.task_id = p_task_id AND (event IN ('corrected', 'reopened') OR source = 'complaint')
         ORDER BY r.at DESC, r.step, s.path = r.step DESC, s.started_at DESC LIMIT 1),
        (SELECT s.id FROM tierline.steps s JOIN tierline.tasks t ON t.id = s.task_id
         WHERE t.id = p_task_id AND (s.reworked OR s.kind = 'model')
         ORDER BY s.reworked DESC, (s.id = t.answer_step_id) IS TRUE DESC, s.started_at DESC LIMIT 1)));
END $$;

-- Every charge of a task and its redos, with what became of the call and what caused the charge.
CREATE OR REPLACE FUNCTION tierline.explained_charges(p_task_id uuid, p_is_reworked boolean) RETURNS TABLE (
    charge tierline.charges, task_failed boolean, answer text, is_final boolean, is_estimate boolean,
    is_unpriced boolean, call_usd numeric, is_rework boolean, cause text[]
) LANGUAGE sql STABLE AS $$
    SELECT c.charge, t.state IN ('failed', 'cancelled'), c.answer,
           c.answer IS NOT NULL AND c.started_at = c.last_answered_at, c.is_estimate, c.is_unpriced,
           c.call_usd, r.is_rework,
           CASE WHEN t.id <> p_task_id THEN tierline.cause_of_rework(p_task_id, NULL)
                WHEN r.is_rework AND (charge).step_id IS NOT NULL
                    THEN tierline.source_of_step((charge).step_id)
                WHEN r.is_rework THEN tierline.cause_of_rework(p_task_id, (
                    SELECT step FROM tierline.outcome_records
                    WHERE task_id = t.id AND record_id = (charge).outcome_record_id))
                -- A judge is part of what it costs to use the tier that it judges.
                WHEN c.role = 'judge' THEN ARRAY[(charge).step, coalesce((
                    SELECT tier FROM tierline.attempts
                    WHERE task_id = t.id AND step_id = (charge).step_id AND role <> 'judge'
                      AND started_at <= c.started_at
                    ORDER BY started_at DESC LIMIT 1), (charge).tier)]
                WHEN (charge).tier IS NOT NULL OR (charge).model IS NOT NULL
                    THEN ARRAY[(charge).step, (charge).tier] END
    FROM tierline.with_redos(p_task_id) t,
    LATERAL (
        SELECT c AS charge, a.role, a.started_at, a.answer,
               max(a.started_at) FILTER (WHERE a.answer IS NOT NULL) OVER (PARTITION BY c.step_id)
                   AS last_answered_at,
               -- A correction replaces the estimate that it points at.
               c.basis = 'estimated' AND c.id = max(c.id) OVER same_call AS is_estimate,
               c.basis = 'unpriced' AND c.id = max(c.id) OVER same_call AS is_unpriced,
               sum(c.cost_usd) OVER same_call AS call_usd,
               bool_or(c.is_withdrawal) OVER same_call AS is_withdrawn
        FROM tierline.charges c LEFT JOIN LATERAL (
            SELECT role, started_at,
                   CASE WHEN role <> 'judge' AND purpose = 'serve' AND model IS NOT NULL
                         AND state IN ('accepted', 'rejected') THEN state END AS answer
            FROM tierline.attempts WHERE id = c.attempt_id OFFSET 0) a ON true
        WHERE c.task_id = t.id
        WINDOW same_call AS (PARTITION BY coalesce(c.corrects_id, c.id))) c,
    LATERAL (
        SELECT t.id <> p_task_id OR p_is_reworked
               AND ((charge).kind = 'human' OR (charge).outcome_record_id IS NOT NULL)
               AND coalesce((SELECT reworked FROM tierline.steps WHERE id = (charge).step_id), true)
                   AS is_rework) r
    WHERE NOT c.is_withdrawn
$$;

CREATE OR REPLACE FUNCTION tierline.task_lines(task tierline.tasks, p_zone text) RETURNS TABLE (
    day date, tenant text, feature text, workflow text, policy_version text, lines integer,
    finished integer, resolved integer, resolved_by_silence integer, resolved_first_time integer,
    pending integer, failed integer,
    reworked integer, redos bigint, valued integer, model_steps numeric, escalated_steps numeric,
    unpriced_charges bigint, estimated_charges bigint, hardware_charges bigint,
    over_hold_charges bigint, cost_usd numeric, pending_cost_usd numeric, estimated_cost_usd numeric,
    rejected_cost_usd numeric, failed_cost_usd numeric, rework_cost_usd numeric, value_usd numeric,
    resolved_value_usd numeric, resolved_cost numeric, squared_cost numeric, evals integer,
    eval_cost_usd numeric
) LANGUAGE sql STABLE AS $$
    SELECT (task.submitted_at AT TIME ZONE p_zone)::date, task.tenant, task.feature, task.workflow,
           task.policy_version, 1, (task.finished_at IS NOT NULL)::integer,
           (task.outcome = 'resolved')::integer,
           (task.outcome = 'resolved' AND task.resolves_at IS NOT NULL)::integer,
           (task.outcome = 'resolved' AND NOT task.reworked)::integer,
           (task.outcome = 'pending')::integer, (task.state IN ('failed', 'cancelled'))::integer,
           (task.reworked AND task.finished_at IS NOT NULL)::integer, s.redos,
           (task.value_usd IS NOT NULL)::integer, s.model_steps, s.escalated_steps, c.unpriced,
           c.estimated, c.hardware, c.over_hold, c.usd, c.usd * (task.outcome = 'pending')::integer,
           c.estimated_usd, c.rejected_usd, c.failed_usd, c.rework_usd, task.value_usd,
           task.value_usd * (task.outcome = 'resolved')::integer,
           c.usd * (task.outcome = 'resolved')::integer, c.usd * c.usd, 0, 0
    FROM (SELECT count(*) - 1 AS redos, sum(model_steps) AS model_steps,
                 sum(escalated_steps) AS escalated_steps
          FROM tierline.with_redos(task.id) t, LATERAL (
              SELECT count(*) AS model_steps, count(*) FILTER (WHERE escalated) AS escalated_steps
              FROM tierline.steps WHERE task_id = t.id AND kind = 'model') steps) s,
         (SELECT count(*) FILTER (WHERE is_unpriced) AS unpriced,
                 count(*) FILTER (WHERE is_estimate) AS estimated,
                 count(*) FILTER (WHERE (charge).kind = 'hardware') AS hardware,
                 count(*) FILTER (WHERE (charge).over_hold) AS over_hold,
                 sum((charge).cost_usd) AS usd,
                 sum(call_usd) FILTER (WHERE is_estimate) AS estimated_usd,
                 sum((charge).cost_usd) FILTER (WHERE answer = 'rejected') AS rejected_usd,
                 sum((charge).cost_usd) FILTER (WHERE task_failed) AS failed_usd,
                 sum((charge).cost_usd) FILTER (WHERE is_rework) AS rework_usd
          FROM tierline.explained_charges(task.id, task.reworked)) c
    WHERE task.original_id IS NULL AND NOT task.is_void AND task.purpose = 'serve'
    UNION ALL
    SELECT (task.submitted_at AT TIME ZONE p_zone)::date, task.tenant, task.feature, task.workflow,
           task.policy_version, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
           1, (SELECT sum(cost_usd) FROM tierline.charges WHERE task_id = task.id)
    WHERE task.original_id IS NULL AND task.purpose = 'eval'
$$;
CALL tierline.declare_sums('task');

CREATE OR REPLACE FUNCTION tierline.spend_lines(task tierline.tasks, p_zone text) RETURNS TABLE (
    day date, tenant text, feature text, workflow text, policy_version text, step text, tier text,
    tier_fingerprint text, provider text, model text, machine text, kind text, purpose text,
    task_failed boolean, answer text,
    is_final boolean, is_rework boolean, cause text[], lines integer, calls integer,
    input_tokens bigint, cached_input_tokens bigint, output_tokens bigint, unpriced_charges integer,
    estimated_charges integer, cost_usd numeric
) LANGUAGE sql STABLE AS $$
    SELECT (task.submitted_at AT TIME ZONE p_zone)::date, task.tenant, task.feature, task.workflow,
           task.policy_version, (charge).step, (charge).tier, (charge).tier_fingerprint,
           (charge).provider, (charge).model, (charge).machine, (charge).kind,
           coalesce((charge).purpose, task.purpose),
           task_failed, answer, is_final, is_rework,
           cause, 1, ((charge).kind IN ('model', 'hardware', 'tool') AND (charge).corrects_id IS NULL)::integer,
           (charge).input_tokens,
           (charge).cached_input_tokens, (charge).output_tokens,
           is_unpriced::integer, is_estimate::integer, (charge).cost_usd
    FROM (SELECT charge, task_failed, answer, is_final, is_estimate, is_unpriced, is_rework, cause
          FROM tierline.explained_charges(task.id, task.reworked)
          UNION ALL
          SELECT NULL, false, NULL, false, false, false, true, tierline.cause_of_rework(task.id, NULL)
          WHERE task.reworked AND task.finished_at IS NOT NULL) explained
    WHERE task.original_id IS NULL
$$;
CALL tierline.declare_sums('spend');

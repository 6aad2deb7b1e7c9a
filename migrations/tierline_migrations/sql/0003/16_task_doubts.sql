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
COMMENT ON COLUMN finance.tasks.estimated_charges IS 'Charges in cost_usd that are estimates.';
COMMENT ON COLUMN finance.tasks.unpriced_charges IS 'Charges of unknown cost, which cost_usd leaves out.';

-- An event that webhooks get too, queued in the same transaction. p_content is the task's own
-- text, which a webhook gets only where residency allows.
CREATE OR REPLACE FUNCTION tierline.announce(p_task_id uuid, p_type text, p_content json, p_details jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.add_event(p_task_id, p_type, p_details);
    INSERT INTO tierline.deliveries (webhook, task_id, type, content, details)
    SELECT w.name, t.task_id, p_type, p_content, p_details - 'error' || jsonb_build_object(
        'task_id', t.task_id, 'key', t.key, 'tenant', t.tenant, 'workflow', t.workflow, 'cost_usd', cost_usd::text,
        'estimated_charges', estimated_charges, 'unpriced_charges', unpriced_charges)
    FROM tierline.webhooks w, finance.tasks t
    WHERE t.task_id = p_task_id AND (w.events = 'null' OR w.events ? p_type);
END $$;

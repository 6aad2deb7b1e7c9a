-- A task's events, and the webhook deliveries that are queued with them.

CREATE OR REPLACE FUNCTION tierline.add_event(p_task_id uuid, p_type text, p_details jsonb DEFAULT '{}')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.events (task_id, type, details)
    VALUES (p_task_id, p_type, jsonb_strip_nulls(p_details));
END $$;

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

CREATE OR REPLACE FUNCTION tierline.raise_quality_alert(p_cause text, p_message text, p_details jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.quality_alerts (cause, message) VALUES (p_cause, p_message);
    INSERT INTO tierline.deliveries (webhook, type, details)
    SELECT name, 'quality_alert', p_details || jsonb_build_object('cause', p_cause, 'message', p_message)
    FROM tierline.webhooks WHERE events = 'null' OR events ? 'quality_alert';
END $$;

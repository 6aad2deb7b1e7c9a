-- A label names a step by its path, or by a name that only one step of the task has. The newest from
-- a census or a sample counts, or else the newest complaint: complaints re-examine only the answers
-- that were given, so one that changed a sample would bias it. The caller holds the task's lock.
CREATE OR REPLACE FUNCTION tierline.label_examples(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH named AS (
        SELECT r.label, r.source, r.at, r.record_id, s.id AS step_id,
               count(*) OVER (PARTITION BY r.record_id) AS steps
        FROM tierline.outcome_records r JOIN tierline.steps s ON s.task_id = r.task_id
        WHERE r.task_id = p_task_id AND r.label IS NOT NULL AND r.step IN (s.path, s.name)
          AND s.kind = 'model' AND NOT s.superseded),
    latest AS (
        SELECT e.id, (array_agg(n.label ORDER BY source = 'complaint', at DESC, record_id))[1] AS label,
               (array_agg(source ORDER BY source = 'complaint', source))[1] AS source
        FROM tierline.examples e LEFT JOIN named n ON n.step_id = e.source_id AND steps = 1
        WHERE e.task_id = p_task_id GROUP BY e.id)
    UPDATE tierline.examples e
    SET label = latest.label, label_source = source, change = nextval('tierline.example_changes')
    FROM latest WHERE e.id = latest.id
      AND (e.label::text, label_source) IS DISTINCT FROM (latest.label::text, source);
END $$;

SELECT tierline.label_examples(task_id) FROM tierline.outcome_records WHERE label IS NOT NULL
GROUP BY task_id HAVING bool_or(source = 'complaint') AND bool_or(source <> 'complaint');

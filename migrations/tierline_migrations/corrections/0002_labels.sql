-- Restores each label from a census or a sample that a complaint had replaced.
SELECT tierline.label_examples(task_id) FROM tierline.outcome_records WHERE label IS NOT NULL
GROUP BY task_id HAVING bool_or(source = 'complaint') AND bool_or(source <> 'complaint');

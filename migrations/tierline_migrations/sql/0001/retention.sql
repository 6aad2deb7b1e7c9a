-- How long the text of ended tasks is kept, and when each task's went.

-- Counted from a task's end. Null is for ever, and zero is the transaction that ends it.
ALTER TABLE tierline.settings
    ADD keep_content interval, ADD keep_output interval, ADD keep_spans interval;

ALTER TABLE tierline.tasks
    ADD content_gone_at timestamptz, ADD output_gone_at timestamptz, ADD spans_gone_at timestamptz,
    ADD erased_at timestamptz;

-- An empty `message` is one that is gone.
ALTER TABLE tierline.refused_messages ADD tenant text;

-- A row leaves each of these as it is dealt with, so a batch never reads history.
CREATE INDEX tasks_with_content ON tierline.tasks (finished_at)
    WHERE finished_at IS NOT NULL AND content_gone_at IS NULL;
CREATE INDEX tasks_with_output ON tierline.tasks (finished_at)
    WHERE finished_at IS NOT NULL AND output_gone_at IS NULL;
CREATE INDEX tasks_with_spans ON tierline.tasks (finished_at)
    WHERE finished_at IS NOT NULL AND spans_gone_at IS NULL;
CREATE INDEX spans_task ON tierline.spans (task_id) WHERE task_id IS NOT NULL;
CREATE INDEX spans_of_no_task ON tierline.spans (ended_at) WHERE task_id IS NULL;
CREATE INDEX spans_of_no_task_with_content ON tierline.spans (ended_at)
    WHERE task_id IS NULL AND content IS NOT NULL;
CREATE INDEX deliveries_task ON tierline.deliveries (task_id) WHERE content IS NOT NULL;
CREATE INDEX refused_with_content ON tierline.refused_messages (refused_at) WHERE message <> '';
CREATE INDEX refused_by_key ON tierline.refused_messages (tenant, md5(key)) WHERE message <> '';

DO $$
DECLARE
    name text;
BEGIN
    -- By default autovacuum waits until a fifth of a table is dead, which grows with history.
    FOREACH name IN ARRAY '{tasks, steps, attempts, events, signals, spans}'::text[] LOOP
        EXECUTE format('ALTER TABLE tierline.%I SET (autovacuum_vacuum_scale_factor = 0.02, '
                       'toast.autovacuum_vacuum_scale_factor = 0.02)', name);
    END LOOP;
    -- Or else ANALYZE would copy samples of the text into pg_statistic.
    FOREACH name IN ARRAY '{tasks.error, tasks.traceback, steps.error, attempts.reason,
                            attempts.problem, events.details, signals.rejection, spans.content,
                            span_outbox.content, refused_messages.reason, refused_messages.message}'::text[] LOOP
        EXECUTE format('ALTER TABLE tierline.%I ALTER %I SET STATISTICS 0',
                       split_part(name, '.', 1), split_part(name, '.', 2));
    END LOOP;
END $$;

-- Tasks that ran elsewhere and are known by their spans. Their policy_version is `outside`.

CREATE TABLE tierline.outside_traces (
    trace_id text PRIMARY KEY,
    -- Null while all of it belongs to Tierline's own tasks, or only submits them.
    task_id uuid,
    -- Ids, times, labels and usage of every span so far, and no other text. It outlives the spans.
    outline text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
-- Compressing it would cost more than the rest of a trace's booking.
ALTER TABLE tierline.outside_traces ALTER outline SET STORAGE EXTERNAL, SET (toast_tuple_target = 8160);
CREATE INDEX outside_traces_task ON tierline.outside_traces (task_id);
CREATE INDEX tasks_own_traces ON tierline.tasks (trace_id) WHERE policy_version <> 'outside';

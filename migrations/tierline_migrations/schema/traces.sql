-- Spans that SQL makes, on the database's clock, and the outbox of those that are sent on.

CREATE OR REPLACE FUNCTION tierline.add_span(
    task tierline.tasks, p_name text, p_since timestamptz, p_attributes jsonb DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.spans
        (trace_id, span_id, parent_span_id, task_id, name, kind, status, started_at, ended_at, attributes)
    VALUES (task.trace_id, left(md5(gen_random_uuid()::text), 16), task.span_id, task.id, p_name,
            'INTERNAL', 'UNSET', p_since, greatest(p_since, now()), p_attributes);
END $$;

CREATE OR REPLACE FUNCTION tierline.queue_span() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.span_outbox (exporter, task_id, span, content)
    SELECT name, NEW.task_id, to_jsonb(NEW) - 'content', NEW.content FROM tierline.exporters;
    RETURN NULL;
END $$;
-- An ingested span is never sent on: it may have come from that very endpoint.
CREATE OR REPLACE TRIGGER queue_span AFTER INSERT OR UPDATE OF ended_at ON tierline.spans
    FOR EACH ROW WHEN (NEW.is_own) EXECUTE FUNCTION tierline.queue_span();

-- The outbox of spans that are sent on.

CREATE TABLE tierline.exporters (name text PRIMARY KEY, problem text);

-- A copy, so that a span is sent even if it is not kept.
CREATE TABLE tierline.span_outbox (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    exporter text NOT NULL,
    task_id uuid,
    span jsonb NOT NULL,
    content jsonb,
    queued_at timestamptz NOT NULL DEFAULT now(),
    next_try_at timestamptz NOT NULL DEFAULT now()
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX span_outbox_due ON tierline.span_outbox (exporter, next_try_at);
CREATE INDEX span_outbox_old ON tierline.span_outbox (exporter, queued_at);
CREATE INDEX span_outbox_content ON tierline.span_outbox (task_id) WHERE content IS NOT NULL;

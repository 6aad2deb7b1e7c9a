-- A queued webhook delivery loses its text when its task does, and is then sent with `withheld`.

-- The text is replaced whole, since SQL cannot edit JSON that has a NUL. Only `completed` has an
-- output, and `cancelled` has no text.
CREATE FUNCTION tierline.withhold_expired(delivery tierline.deliveries) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN delivery.content IS NULL OR delivery.type = 'cancelled' OR erased_at IS NOT NULL
            OR CASE delivery.type WHEN 'completed' THEN output_gone_at ELSE content_gone_at END IS NULL
            THEN delivery.content
        WHEN delivery.type = 'completed' THEN '{"withheld": "the task''s output has expired"}'
        WHEN delivery.type = 'failed' THEN json_build_object(
            'output', NULL, 'error', error, 'withheld', 'the text of the error has expired')
        ELSE '{"withheld": "the task''s content has expired"}' END
    FROM tierline.tasks WHERE id = delivery.task_id
$$;

-- An output that goes at the task's end stays for a delivery's first try: that is how a webhook
-- takes it. The sender withholds it if that try fails.
CREATE FUNCTION tierline.awaits_first_try(delivery tierline.deliveries) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT delivery.type = 'completed' AND delivery.tries = 0 AND keep_output IS NOT DISTINCT FROM '0'
    FROM tierline.settings
$$;

CREATE FUNCTION tierline.expire_deliveries() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.deliveries d SET content = tierline.withhold_expired(d)
    WHERE task_id = NEW.id AND content IS NOT NULL AND NOT tierline.awaits_first_try(d);
    RETURN NULL;
END $$;
CREATE TRIGGER expire_deliveries AFTER UPDATE OF content_gone_at, output_gone_at ON tierline.tasks
    FOR EACH ROW WHEN (coalesce(NEW.content_gone_at, NEW.output_gone_at) IS NOT NULL)
    EXECUTE FUNCTION tierline.expire_deliveries();

UPDATE tierline.deliveries d SET content = tierline.withhold_expired(d)
WHERE task_id IS NOT NULL AND content IS NOT NULL AND NOT tierline.awaits_first_try(d);

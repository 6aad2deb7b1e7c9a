-- Drops the text of ended tasks. Their rows stay, since charges point at them and the sums read
-- their states and times. A new column that can hold users' or models' text belongs in drop_content.

-- An attempt's reason may quote the problem with the one before. Only known wording is kept.
CREATE OR REPLACE FUNCTION tierline.bare_reason(reason text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(substring(reason FROM
        '^(rule \d+: .*|tool call|audit|gate of \S+|ran outside|retry \d+ of \d+|retry after \w+|judge of \S+ answer'
        '|repair \d+ of \d+|\S+ was rejected|\S+ could not serve|\S+ was not asked)'), '(gone)')
$$;

CREATE OR REPLACE FUNCTION tierline.bare_details(type text, details jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT details - '{error, problem}'::text[] || CASE type
        WHEN 'attempt_started'
            THEN jsonb_build_object('reason', tierline.bare_reason(details ->> 'reason'))
        WHEN 'failed' THEN jsonb_build_object('error', split_part(details ->> 'error', ':', 1))
        ELSE '{}' END
$$;

-- A wait keeps the shape of its request, so that a late answer is refused like any other.
CREATE OR REPLACE FUNCTION tierline.bare_request(kind text) RETURNS json LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN kind IN ('wait', 'human')
        THEN '{"draft": "(gone)", "schema": {}, "takes_draft": false}'::json END
$$;

-- The caller holds the task's lock. Writes only rows that still hold text, so it is cheap to repeat.
CREATE OR REPLACE FUNCTION tierline.drop_content(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.tasks SET input = NULL, error = split_part(error, ':', 1), traceback = NULL,
        content_gone_at = now()
    WHERE id = p_task_id AND content_gone_at IS NULL;
    UPDATE tierline.steps
    SET request = tierline.bare_request(kind), result = NULL, error = error - 'message'
    WHERE task_id = p_task_id AND (result IS NOT NULL OR error ? 'message'
        OR request::text IS DISTINCT FROM tierline.bare_request(kind)::text);
    UPDATE tierline.attempts SET answer = NULL, problem = error_code, reason = tierline.bare_reason(reason)
    WHERE task_id = p_task_id AND (answer IS NOT NULL OR problem IS DISTINCT FROM error_code
        OR reason <> tierline.bare_reason(reason));
    UPDATE tierline.events SET details = tierline.bare_details(type, details)
    WHERE task_id = p_task_id AND details <> tierline.bare_details(type, details);
    UPDATE tierline.signals
    SET value = 'null', rejection = CASE WHEN rejection IS NOT NULL THEN '(gone)' END
    WHERE task_id = p_task_id AND (value::text <> 'null' OR rejection <> '(gone)');
    UPDATE tierline.outcome_records SET label = NULL WHERE task_id = p_task_id AND label IS NOT NULL;
    DELETE FROM tierline.examples WHERE task_id = p_task_id;
    UPDATE tierline.spans SET content = NULL WHERE task_id = p_task_id AND content IS NOT NULL;
    UPDATE tierline.span_outbox SET content = NULL WHERE task_id = p_task_id AND content IS NOT NULL;
END $$;

CREATE OR REPLACE FUNCTION tierline.drop_output(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.tasks SET output = NULL, output_gone_at = now()
    WHERE id = p_task_id AND output_gone_at IS NULL;
END $$;

CREATE OR REPLACE FUNCTION tierline.drop_spans(p_task_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.tasks SET spans_gone_at = now() WHERE id = p_task_id AND spans_gone_at IS NULL;
    DELETE FROM tierline.spans WHERE task_id = p_task_id;
END $$;

-- {why, at} for one of a task's gone_at columns, or null.
CREATE OR REPLACE FUNCTION tierline.gone(gone_at timestamptz, erased_at timestamptz) RETURNS jsonb
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN gone_at IS NOT NULL THEN jsonb_build_object(
        'why', CASE WHEN erased_at = gone_at THEN 'erased' ELSE 'expired' END, 'at', gone_at) END
$$;

CREATE OR REPLACE FUNCTION tierline.drop_what_is_not_kept() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    due record;
BEGIN
    SELECT content_gone_at IS NOT NULL OR keep_content = '0' AS content, keep_output = '0' AS output,
           spans_gone_at IS NOT NULL OR keep_spans = '0' AS spans
    INTO due FROM tierline.tasks, tierline.settings WHERE id = NEW.task_id AND finished_at IS NOT NULL;
    IF due.spans THEN
        PERFORM tierline.drop_spans(NEW.task_id);
    END IF;
    IF due.content THEN
        PERFORM tierline.drop_content(NEW.task_id);
    END IF;
    IF due.output THEN
        PERFORM tierline.drop_output(NEW.task_id);
    END IF;
    RETURN NULL;
END $$;
-- A task's end, and all that can be written to it afterwards, adds one of these events under the
-- task's lock. Deferred, so that it runs after the last write of that transaction.
-- Postgres cannot replace a constraint trigger.
DROP TRIGGER IF EXISTS retention ON tierline.events;
CREATE CONSTRAINT TRIGGER retention AFTER INSERT ON tierline.events DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW
    WHEN (NEW.type IN ('completed', 'failed', 'cancelled', 'attempt_finished', 'signal', 'outcome'))
    EXECUTE FUNCTION tierline.drop_what_is_not_kept();

-- A span may come by itself, with no event and no lock, or with no task.
CREATE OR REPLACE FUNCTION tierline.screen_span() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce((SELECT content_gone_at IS NOT NULL FROM tierline.tasks
                 WHERE id = NEW.task_id FOR NO KEY UPDATE),
                (SELECT keep_content = '0' FROM tierline.settings)) THEN
        NEW.content := NULL;
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER retention BEFORE INSERT OR UPDATE ON tierline.spans
    FOR EACH ROW WHEN (NEW.content IS NOT NULL)
    EXECUTE FUNCTION tierline.screen_span();

CREATE OR REPLACE FUNCTION tierline.screen_refused_message() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    BEGIN
        -- Python writes numbers and escapes that Postgres refuses, and no tenant's name has them.
        NEW.tenant := left(coalesce(nullif(regexp_replace(regexp_replace(
            NEW.message, '\\u0000|\\ud[89a-f]..(?!\\ud[c-f])(?<!\\ud[89ab]..\\ud[c-f]..)', '\\ufffd', 'g'),
            '(?<=: |, |\[)(NaN|-?Infinity)(?=[],}])', '0', 'g')::json ->> 'tenant', ''), 'default'), 256);
    EXCEPTION WHEN data_exception OR statement_too_complex THEN
        -- Nobody can tell whose it is, so it could never be erased.
        NEW.message := '';
    END;
    IF NEW.message = '' OR (SELECT keep_content = '0' FROM tierline.settings) THEN
        NEW.message := '';
        NEW.reason := '(gone)';
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER retention BEFORE INSERT ON tierline.refused_messages
    FOR EACH ROW EXECUTE FUNCTION tierline.screen_refused_message();

-- One batch of one part: content, output or spans. Returns how many tasks it took.
CREATE OR REPLACE FUNCTION tierline.expire_tasks(p_part text, p_most integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    ended_by timestamptz;
    task_ids uuid[];
BEGIN
    EXECUTE format('SELECT now() - keep_%s FROM tierline.settings', p_part) INTO ended_by;
    EXECUTE format('SELECT ARRAY(SELECT id FROM tierline.tasks WHERE finished_at <= $1 AND %s_gone_at IS NULL '
                   'ORDER BY finished_at LIMIT $2 FOR NO KEY UPDATE SKIP LOCKED)', p_part)
    INTO task_ids USING ended_by, p_most;
    EXECUTE format('SELECT tierline.drop_%s(id) FROM unnest($1) id', p_part) USING task_ids;
    RETURN cardinality(task_ids);
END $$;

-- One batch of what no task's end will take along, counted from its own time. Returns the rows.
CREATE OR REPLACE FUNCTION tierline.expire_strays(p_most integer) RETURNS integer
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    content_by timestamptz := now() - (SELECT keep_content FROM tierline.settings);
    spans_by timestamptz := now() - (SELECT keep_spans FROM tierline.settings);
    taken integer;
    deleted integer;
BEGIN
    DELETE FROM tierline.spans WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM tierline.spans WHERE task_id IS NULL AND ended_at <= spans_by
        ORDER BY ended_at LIMIT p_most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    WITH spans AS (
        UPDATE tierline.spans SET content = NULL
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM tierline.spans
            WHERE task_id IS NULL AND content IS NOT NULL AND ended_at <= content_by
            ORDER BY ended_at LIMIT p_most FOR UPDATE SKIP LOCKED)) RETURNING 1),
    messages AS (
        UPDATE tierline.refused_messages SET message = '', reason = '(gone)' WHERE id = ANY (ARRAY(
            SELECT id FROM tierline.refused_messages WHERE message <> '' AND refused_at <= content_by
            ORDER BY refused_at LIMIT p_most FOR UPDATE SKIP LOCKED)) RETURNING 1),
    imported AS (
        DELETE FROM tierline.examples WHERE id = ANY (ARRAY(
            SELECT id FROM tierline.examples WHERE task_id IS NULL AND created_at <= content_by
            ORDER BY created_at LIMIT p_most FOR UPDATE SKIP LOCKED)) RETURNING 1),
    -- A webhook that has left the config will never be delivered to.
    deliveries AS (
        DELETE FROM tierline.deliveries WHERE id = ANY (ARRAY(
            SELECT id FROM tierline.deliveries
            WHERE content IS NOT NULL AND webhook NOT IN (SELECT name FROM tierline.webhooks)
              AND (SELECT coalesce(content_gone_at, output_gone_at) IS NOT NULL
                   FROM tierline.tasks t WHERE t.id = task_id)
            LIMIT p_most FOR UPDATE SKIP LOCKED)) RETURNING 1)
    SELECT count(*) INTO taken FROM (
        TABLE spans UNION ALL TABLE messages UNION ALL TABLE imported UNION ALL TABLE deliveries) rows;
    RETURN deleted + taken;
END $$;

-- All of a tenant's with a null p_key. Returns how many.
CREATE OR REPLACE FUNCTION tierline.erase_refused_messages(p_tenant text, p_key text) RETURNS integer
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    erased integer;
BEGIN
    UPDATE tierline.refused_messages SET message = '', reason = '(gone)'
    WHERE message <> '' AND tenant = p_tenant AND (p_key IS NULL OR md5(key) = md5(p_key));
    GET DIAGNOSTICS erased = ROW_COUNT;
    RETURN erased;
END $$;

-- Returns erased, cancelled (and erased), unfinished (and left as it is), or null for no such task.
CREATE OR REPLACE FUNCTION tierline.erase_task(p_task_id uuid, p_cancel boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    has_ended boolean;
BEGIN
    SELECT finished_at IS NOT NULL INTO has_ended FROM tierline.tasks
    WHERE id = p_task_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF NOT has_ended AND NOT p_cancel THEN
        RETURN 'unfinished';
    ELSIF NOT has_ended THEN
        PERFORM tierline.cancel_task(p_task_id);
    END IF;
    PERFORM tierline.drop_content(p_task_id), tierline.drop_output(p_task_id);
    UPDATE tierline.tasks SET erased_at = now() WHERE id = p_task_id AND erased_at IS NULL;
    UPDATE tierline.deliveries SET content = '{"withheld": "the task''s content was erased"}'
    WHERE task_id = p_task_id AND content IS NOT NULL;
    RETURN CASE WHEN has_ended THEN 'erased' ELSE 'cancelled' END;
END $$;

-- A queued webhook delivery loses its text when its task does, and is then sent with `withheld`.
-- The text is replaced whole, since SQL cannot edit JSON that has a NUL. Only `completed` has an
-- output, and `cancelled` has no text.
CREATE OR REPLACE FUNCTION tierline.withhold_expired(delivery tierline.deliveries) RETURNS json LANGUAGE sql STABLE AS $$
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
CREATE OR REPLACE FUNCTION tierline.awaits_first_try(delivery tierline.deliveries) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT delivery.type = 'completed' AND delivery.tries = 0 AND keep_output IS NOT DISTINCT FROM '0'
    FROM tierline.settings
$$;

CREATE OR REPLACE FUNCTION tierline.expire_deliveries() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.deliveries d SET content = tierline.withhold_expired(d)
    WHERE task_id = NEW.id AND content IS NOT NULL AND NOT tierline.awaits_first_try(d);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER expire_deliveries AFTER UPDATE OF content_gone_at, output_gone_at ON tierline.tasks
    FOR EACH ROW WHEN (coalesce(NEW.content_gone_at, NEW.output_gone_at) IS NOT NULL)
    EXECUTE FUNCTION tierline.expire_deliveries();

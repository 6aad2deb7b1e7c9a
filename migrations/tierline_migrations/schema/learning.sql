-- What the learned tier, gates and floors learn from, and what they have learned and proved.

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

CREATE OR REPLACE FUNCTION tierline.relabel_examples() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM tierline.examples WHERE task_id = coalesce(NEW.task_id, OLD.task_id)) THEN
        PERFORM tierline.label_examples(coalesce(NEW.task_id, OLD.task_id));
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER label_added AFTER INSERT ON tierline.outcome_records
    FOR EACH ROW WHEN (NEW.label IS NOT NULL) EXECUTE FUNCTION tierline.relabel_examples();
CREATE OR REPLACE TRIGGER label_withdrawn AFTER DELETE ON tierline.outcome_records
    FOR EACH ROW WHEN (OLD.label IS NOT NULL) EXECUTE FUNCTION tierline.relabel_examples();

CREATE OR REPLACE FUNCTION tierline.add_learner(p_learner jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO tierline.learners (id, workflow, step, tenants, kind, cheap_tier, embedding_tier)
    SELECT id, workflow, step, tenants, kind, cheap_tier, embedding_tier
    FROM jsonb_populate_record(NULL::tierline.learners, p_learner) ON CONFLICT DO NOTHING;
END $$;

-- A task's example. p_setup is null if it is known to be there, or if no setup served the step.
CREATE OR REPLACE FUNCTION tierline.add_example(p_learner jsonb, p_setup jsonb, p_example jsonb, p_embedding bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    given tierline.examples := jsonb_populate_record(NULL::tierline.examples, p_example);
    is_new boolean;
BEGIN
    SELECT tenant INTO given.tenant FROM tierline.tasks
    WHERE id = given.task_id AND content_gone_at IS NULL FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    IF NOT EXISTS (SELECT FROM tierline.setups WHERE id = given.setup_id) THEN
        PERFORM tierline.add_learner(p_learner);
        INSERT INTO tierline.setups (id, learner_id, definition)
        SELECT given.setup_id, p_learner ->> 'id', p_setup WHERE p_setup IS NOT NULL
        ON CONFLICT DO NOTHING;
    END IF;
    INSERT INTO tierline.examples (
        learner_id, source_id, tenant, data_classes, task_id, setup_id, population,
        prompt_fingerprint, text,
        embedding, embedder, cheap_answer, cheap_confidence, cheap_fingerprint, is_cut_off,
        cheap_passed, is_served, certificate_id, is_sampled, strong_answer, strong_fingerprint)
    VALUES (
        p_learner ->> 'id', given.source_id, given.tenant, given.data_classes, given.task_id,
        given.setup_id, given.population, given.prompt_fingerprint, given.text, p_embedding, given.embedder,
        given.cheap_answer, given.cheap_confidence, given.cheap_fingerprint,
        given.is_cut_off IS TRUE, given.cheap_passed, given.is_served IS TRUE, given.certificate_id,
        given.is_sampled, given.strong_answer, given.strong_fingerprint)
    ON CONFLICT DO NOTHING;
    is_new := FOUND;
    IF EXISTS (SELECT FROM tierline.outcome_records WHERE task_id = given.task_id) THEN
        PERFORM tierline.label_examples(given.task_id);
    END IF;
    RETURN is_new;
END $$;

-- Returns its id, or null if an example was erased while it was trained.
CREATE OR REPLACE FUNCTION tierline.add_learned_version(
    p_learner_id text, p_prompt_fingerprint text, p_embedder text, p_weights bytea,
    p_example_ids bigint[], p_taught_by jsonb
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    version_id bigint;
BEGIN
    IF cardinality(p_example_ids) > (SELECT count(*) FROM (
        SELECT FROM tierline.examples WHERE id = ANY (p_example_ids) FOR KEY SHARE) kept)
    THEN
        RETURN NULL;
    END IF;
    UPDATE tierline.examples SET is_trained_on = true WHERE id = ANY (p_example_ids) AND NOT is_trained_on;
    -- A rollback may have come in the meantime.
    PERFORM FROM tierline.learners WHERE id = p_learner_id AND NOT is_paused FOR NO KEY UPDATE;
    IF FOUND THEN
        INSERT INTO tierline.learned_versions
            (learner_id, number, prompt_fingerprint, embedder, weights, example_ids, taught_by)
        SELECT p_learner_id, coalesce(max(number), 0) + 1, p_prompt_fingerprint, p_embedder,
               p_weights, p_example_ids, p_taught_by
        FROM tierline.learned_versions WHERE learner_id = p_learner_id RETURNING id INTO version_id;
    END IF;
    RETURN version_id;
END $$;

CREATE OR REPLACE FUNCTION tierline.withdraw_version(p_version_id bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    learner text;
BEGIN
    UPDATE tierline.learned_versions SET weights = NULL, example_ids = NULL, state = 'withdrawn'
    WHERE id = p_version_id RETURNING learner_id INTO learner;
    UPDATE tierline.learners SET seen_change = 0 WHERE id = learner;
    UPDATE tierline.setups SET fit_inputs = NULL WHERE learner_id = learner;
END $$;

-- A version holds its examples' embeddings, so it goes with any of them.
CREATE OR REPLACE FUNCTION tierline.withdraw_versions() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.withdraw_version(id) FROM tierline.learned_versions
    WHERE learner_id = OLD.learner_id AND weights IS NOT NULL AND OLD.id = ANY (example_ids);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER withdraw_versions AFTER DELETE ON tierline.examples
    FOR EACH ROW WHEN (OLD.is_trained_on) EXECUTE FUNCTION tierline.withdraw_versions();

-- Its choices may be a task's own text. One with trials stays, or its bank would be full again.
CREATE OR REPLACE FUNCTION tierline.drop_unused_setup() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM tierline.examples WHERE setup_id = OLD.setup_id) THEN
        DELETE FROM tierline.setups s WHERE id = OLD.setup_id
            AND NOT EXISTS (SELECT FROM tierline.trials WHERE setup_id = s.id);
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER drop_unused_setup AFTER DELETE ON tierline.examples
    FOR EACH ROW WHEN (OLD.setup_id IS NOT NULL) EXECUTE FUNCTION tierline.drop_unused_setup();

-- A file's rows are taken to be of this setup. One whose text a version may already have been
-- trained on would pass any test, so it only teaches.
CREATE OR REPLACE FUNCTION tierline.take_up_imports(p_setup_id text, p_seed_texts text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    setup tierline.setups := (SELECT s FROM tierline.setups s WHERE id = p_setup_id);
BEGIN
    IF NOT EXISTS (SELECT FROM tierline.examples WHERE learner_id = setup.learner_id
                   AND population IS NULL AND for_rule = setup.definition ->> 'when') THEN
        RETURN;
    END IF;
    WITH firsts AS (
        SELECT digest, min(id) AS id FROM (
            SELECT md5(text) AS digest, id FROM tierline.examples WHERE learner_id = setup.learner_id
            UNION ALL SELECT md5(text), 0 FROM unnest(p_seed_texts) text) texts GROUP BY digest)
    UPDATE tierline.examples e SET population = setup.definition ->> 'population',
        prompt_fingerprint = setup.definition ->> 'prompt_fingerprint',
        is_sampled = is_sampled AND e.id = firsts.id,
        label_source = CASE WHEN e.id = firsts.id OR label IS NULL THEN label_source ELSE 'complaint' END
    FROM firsts WHERE learner_id = setup.learner_id AND population IS NULL
      AND for_rule = setup.definition ->> 'when' AND digest = md5(e.text);
END $$;

-- Every certificate and trial rests on steps from before the drift, so all of them end.
CREATE OR REPLACE FUNCTION tierline.note_drift(p_setup_id text, p_why text, p_message text, p_details jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tierline.setups s SET certificate_id = NULL, outlook = NULL,
        drifted_after = (SELECT max(id) FROM tierline.examples WHERE learner_id = s.learner_id)
    WHERE id = p_setup_id AND certificate_id IS NOT NULL;
    IF FOUND THEN
        UPDATE tierline.trials SET state = 'drifted', why = p_why
        WHERE setup_id = p_setup_id AND state IN ('testing', 'certified');
        PERFORM tierline.raise_quality_alert('drift', p_message, p_details);
    END IF;
END $$;

-- To roll back to, it keeps the newest ten, and the last of each day for a week. It also keeps
-- those on trial, and each setup's serving certificate and its newest three.
CREATE OR REPLACE FUNCTION tierline.prune_versions(p_learner_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH ranked AS (
        SELECT id, trained_at, row_number() OVER (ORDER BY state <> 'ready', number DESC) AS age,
               row_number() OVER (PARTITION BY trained_at::date ORDER BY number DESC) AS age_in_day
        FROM tierline.learned_versions WHERE learner_id = p_learner_id AND weights IS NOT NULL),
    tried AS (
        SELECT version_id, t.state, t.id = s.certificate_id AS is_serving,
               row_number() OVER (PARTITION BY s.id, t.state ORDER BY t.id DESC) AS age
        FROM tierline.setups s JOIN tierline.trials t ON t.setup_id = s.id
        WHERE s.learner_id = p_learner_id AND t.state IN ('testing', 'certified'))
    UPDATE tierline.learned_versions v SET weights = NULL, example_ids = NULL, state = 'pruned'
    FROM ranked WHERE v.id = ranked.id AND age > 10
      AND (age_in_day > 1 OR ranked.trained_at < now() - interval '7 days')
      AND NOT EXISTS (SELECT FROM tried WHERE version_id = v.id
                      AND (state = 'testing' OR is_serving OR tried.age <= 3));
END $$;

CREATE OR REPLACE FUNCTION tierline.roll_back_learner(p_learner_id text, p_number integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- First, so that a version which is being saved is either seen below or refused.
    UPDATE tierline.learners SET is_paused = true, seen_change = 0 WHERE id = p_learner_id;
    UPDATE tierline.learned_versions SET state = 'rolled back'
    WHERE learner_id = p_learner_id AND weights IS NOT NULL AND number > p_number;
    UPDATE tierline.learned_versions SET state = 'ready'
    WHERE learner_id = p_learner_id AND weights IS NOT NULL AND number = p_number;
END $$;

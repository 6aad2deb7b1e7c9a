-- A task's tenant reads its errors and events, so those that are stored lose the figures of caps
-- that tenants share. Such a cap's description does not begin its scope with a tenant.

UPDATE tierline.events SET details = details || '{"shared": true}'
WHERE type = 'budget_alert' AND details ->> 'cap' !~ '^the [a-z ]+ cap of \$[0-9.]+ on tenant ';

-- It also takes the text of JSON, so it goes past no closing quote.
CREATE FUNCTION pg_temp.screened(words text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT regexp_replace(words,
        '\$[0-9.]+ is left of (the [a-z ]+ cap) of \$[0-9.]+ on (?!tenant )([^;"\\]|\\.)*',
        'less is left of \1 that tenants share', 'g')
$$;

UPDATE tierline.tasks SET error = pg_temp.screened(error), traceback = pg_temp.screened(traceback)
WHERE concat(error, traceback) LIKE '% is left of the %';
UPDATE tierline.attempts SET reason = pg_temp.screened(reason), problem = pg_temp.screened(problem)
WHERE concat(reason, problem) LIKE '% is left of the %';
UPDATE tierline.events SET details = pg_temp.screened(details::text)::jsonb
WHERE details::text LIKE '% is left of the %';
-- Not where the workflow put the message in a later step, whose replay needs it word for word.
UPDATE tierline.steps s SET error = pg_temp.screened(error::text)::jsonb
WHERE error::text LIKE '% is left of the %' AND NOT EXISTS (
    SELECT FROM tierline.steps quoting JOIN tierline.tasks t ON t.id = quoting.task_id
    WHERE t.id = s.task_id AND t.state <> 'completed' AND quoting.request::text LIKE '% is left of the %');

DROP FUNCTION pg_temp.screened;

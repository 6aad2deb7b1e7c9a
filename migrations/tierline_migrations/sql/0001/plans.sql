-- How the functions that run for every task and step are planned. Each plans its statements once on
-- a connection, and by index: statistics lag, and a plan made while a table was tiny or the queue was
-- empty would read all of either until the next ANALYZE. CREATE OR REPLACE drops these settings.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{submit_task, next_queue_rank, claim_task, open_attempt, settle_attempt,
                            conclude_attempt, write_step, allowance, finish_task}'::text[] LOOP
        EXECUTE format('ALTER FUNCTION tierline.%I SET plan_cache_mode = force_generic_plan '
                       'SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off', name);
    END LOOP;
END $$;
ALTER FUNCTION tierline.next_queue_rank SET enable_sort = off;
ALTER FUNCTION tierline.claim_task SET enable_sort = off;

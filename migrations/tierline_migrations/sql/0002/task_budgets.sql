-- A retry is the only way to change a task's budget.
CREATE FUNCTION tierline.log_task_budget() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tierline.log_change(
        'budgets', 'retry',
        concat('task ', NEW.id, ': $', NEW.budget_usd, ', in place of $' || OLD.budget_usd),
        jsonb_build_object('task_id', NEW.id, 'before', OLD.budget_usd::text, 'after', NEW.budget_usd::text));
    RETURN NULL;
END $$;
CREATE TRIGGER change_log AFTER UPDATE OF budget_usd ON tierline.tasks
    FOR EACH ROW WHEN (NEW.budget_usd IS DISTINCT FROM OLD.budget_usd)
    EXECUTE FUNCTION tierline.log_task_budget();

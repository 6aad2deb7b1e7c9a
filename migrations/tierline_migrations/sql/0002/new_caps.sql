-- A new account starts from the charges that have committed, and a charge is counted in the accounts
-- that have. So that the two cannot pass each other, a charge first makes, or waits for, the account
-- of every cap on it, and caps change only between charges.

CREATE FUNCTION tierline.await_accounts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared('tierline.caps'::regclass::bigint);
    PERFORM tierline.account_for(cap) FROM tierline.caps
    WHERE tenant IN ('', NEW.tenant) AND feature IN ('', NEW.feature)
      AND workflow IN ('', NEW.workflow) AND (NEW.is_overflow OR NOT is_overflow);
    RETURN NEW;
END $$;
CREATE TRIGGER await_accounts BEFORE INSERT ON tierline.charges
    FOR EACH ROW WHEN (NEW.capped_usd <> 0) EXECUTE FUNCTION tierline.await_accounts();

CREATE FUNCTION tierline.await_charges() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('tierline.caps'::regclass::bigint);
    RETURN NULL;
END $$;
CREATE TRIGGER await_charges BEFORE UPDATE OF caps ON tierline.settings
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.await_charges();

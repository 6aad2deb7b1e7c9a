-- What is spent and held of each cap. A row's lock lasts until its commit is on disk, so one row for
-- a cap would make all of its calls wait in line. An account is therefore kept in 16 parts, and the
-- room up to the cap, or to its next alert, is lent out among them. A call that fits its connection's
-- part locks only that. One that does not locks them all, decides exactly, and lends the room anew.
-- Locks go by account, then by part, then the account's own row.

CREATE OR REPLACE FUNCTION tierline.list_caps() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM tierline.caps;
    INSERT INTO tierline.caps
    SELECT coalesce(cap ->> 'tenant', ''), coalesce(cap ->> 'feature', ''),
           coalesce(cap ->> 'workflow', ''), (cap ->> 'overflow')::boolean, cap ->> 'per' = 'day',
           (cap ->> 'usd')::numeric, cap
    FROM jsonb_array_elements(NEW.caps) cap;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER list_caps AFTER UPDATE OF caps ON tierline.settings
    FOR EACH ROW EXECUTE FUNCTION tierline.list_caps();

-- An empty tenant, feature or workflow stands for all.
CREATE OR REPLACE FUNCTION tierline.caps_on(task tierline.tasks, p_is_overflow boolean)
RETURNS SETOF tierline.caps LANGUAGE sql STABLE AS $$
    SELECT * FROM tierline.caps
    WHERE tenant IN ('', task.tenant) AND feature IN ('', task.feature)
      AND workflow IN ('', task.workflow) AND (p_is_overflow OR NOT is_overflow)
$$;

CREATE OR REPLACE VIEW tierline.budget_accounts AS
SELECT * FROM tierline.accounts a, LATERAL (
    SELECT sum(held_usd) AS held_usd, sum(spent_usd) AS spent_usd
    FROM tierline.account_parts WHERE account_id = a.id) totals;

-- A call may be settled on another connection than it was held on, so a part's `held_usd` can be
-- negative. Only the sum means anything.
CREATE OR REPLACE FUNCTION tierline.own_part() RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT pg_backend_pid() % 16
$$;

-- This period's account for a cap, {tenant, feature, workflow, per, overflow}.
CREATE OR REPLACE FUNCTION tierline.account_for(p_cap jsonb) RETURNS tierline.accounts LANGUAGE plpgsql AS $$
DECLARE
    zone text := tierline.timezone();
    local_start timestamp := date_trunc(p_cap ->> 'per', now() AT TIME ZONE zone);
    want tierline.accounts;
    account tierline.accounts;
BEGIN
    want.starts_at := local_start AT TIME ZONE zone;
    want.ends_at := (local_start + ('1 ' || (p_cap ->> 'per'))::interval) AT TIME ZONE zone;
    want.tenant := coalesce(p_cap ->> 'tenant', '');
    want.feature := coalesce(p_cap ->> 'feature', '');
    want.workflow := coalesce(p_cap ->> 'workflow', '');
    want.is_overflow := (p_cap ->> 'overflow')::boolean;
    LOOP
        SELECT * INTO account FROM tierline.accounts
        WHERE (ends_at, starts_at, tenant, feature, workflow, is_overflow) = (want.ends_at,
               want.starts_at, want.tenant, want.feature, want.workflow, want.is_overflow);
        IF FOUND THEN
            RETURN account;
        END IF;
        -- A cap added in mid-period counts what the period has already spent.
        WITH made AS (
            INSERT INTO tierline.accounts (ends_at, starts_at, tenant, feature, workflow, is_overflow)
            VALUES (want.ends_at, want.starts_at, want.tenant, want.feature, want.workflow,
                    want.is_overflow)
            ON CONFLICT DO NOTHING RETURNING id)
        INSERT INTO tierline.account_parts (account_id, part, spent_usd)
        SELECT id, part, CASE WHEN part > 0 THEN 0 ELSE (
            SELECT coalesce(sum(capped_usd), 0) FROM tierline.charges
            WHERE incurred_at >= want.starts_at AND incurred_at < want.ends_at
              AND want.tenant IN ('', tenant) AND want.feature IN ('', feature)
              AND want.workflow IN ('', workflow) AND (is_overflow OR NOT want.is_overflow)) END
        FROM made, generate_series(0, 15) part;
    END LOOP;
END $$;

-- Volatile, so that it sees an account which the calling statement has just made.
CREATE OR REPLACE FUNCTION tierline.read_account(p_id bigint) RETURNS tierline.budget_accounts
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT a FROM tierline.budget_accounts a WHERE id = p_id);
END $$;

-- The caps that count against an account. Two on one scope and period share it.
CREATE OR REPLACE FUNCTION tierline.caps_of(account tierline.budget_accounts)
RETURNS SETOF tierline.caps LANGUAGE sql STABLE AS $$
    SELECT * FROM tierline.caps
    WHERE (tenant, feature, workflow, is_overflow, is_daily) = (account.tenant, account.feature,
           account.workflow, account.is_overflow, account.ends_at - account.starts_at < interval '2 days')
$$;

-- The caller has locked every part, and `account` is as they now stand. p_free_usd is what may still
-- be held. A call that could reach an alert gets no loan, so its charge looks at the whole account.
CREATE OR REPLACE FUNCTION tierline.lend_room(
    account tierline.budget_accounts, p_free_usd numeric, p_caps_version integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    room_usd numeric := least(p_free_usd, (
        SELECT min(share::numeric * usd) - account.spent_usd - account.held_usd
        FROM tierline.caps_of(account), jsonb_array_elements(cap -> 'alert_at') share
        WHERE share::numeric * usd <> ALL (account.alerted_usd)));
BEGIN
    UPDATE tierline.account_parts SET lent_usd = CASE
        WHEN room_usd > 0 THEN held_usd + spent_usd + trunc(room_usd / 16, 12) ELSE '-Infinity' END
    WHERE account_id = account.id;
    UPDATE tierline.accounts SET lent_under = p_caps_version
    WHERE id = account.id AND lent_under IS DISTINCT FROM p_caps_version;
END $$;

-- Announces each share of a cap that p_reached_usd has passed, once.
CREATE OR REPLACE FUNCTION tierline.alert(
    task tierline.tasks, account tierline.budget_accounts, p_cap jsonb, p_reached_usd numeric
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cap_usd numeric := p_cap ->> 'usd';
    share numeric;
    doubtful_usd numeric;
BEGIN
    FOR share IN SELECT DISTINCT value::numeric FROM jsonb_array_elements(p_cap -> 'alert_at') ORDER BY 1
    LOOP
        CONTINUE WHEN p_reached_usd < share * cap_usd OR share * cap_usd = ANY (account.alerted_usd);
        UPDATE tierline.accounts SET alerted_usd = alerted_usd || share * cap_usd WHERE id = account.id;
        doubtful_usd := coalesce((SELECT d.doubtful_usd FROM tierline.cap_doubts d
                                  WHERE description = p_cap ->> 'description'), 0);
        PERFORM tierline.announce(task.id, 'budget_alert', NULL, jsonb_build_object(
            'cap', p_cap -> 'description', 'share', share, 'cap_usd', cap_usd::text,
            'spent_usd', trim_scale(account.spent_usd - doubtful_usd)::text,
            'doubtful_usd', doubtful_usd::text, 'ends_at', account.ends_at, 'shared', account.tenant = ''));
    END LOOP;
END $$;

-- Holds p_usd of one cap by looking at its whole account. Null if it did, else as `hold` answers.
CREATE OR REPLACE FUNCTION tierline.hold_exactly(
    task tierline.tasks, p_account_id bigint, p_cap jsonb, p_usd numeric, p_caps_version integer
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    account tierline.budget_accounts;
    left_usd numeric;
    free_usd numeric;
    caps_known_at timestamptz := (SELECT caps_changed_at + interval '1 second' FROM tierline.settings);
BEGIN
    PERFORM FROM tierline.account_parts WHERE account_id = p_account_id ORDER BY part FOR NO KEY UPDATE;
    account := tierline.read_account(p_account_id);
    left_usd := (p_cap ->> 'usd')::numeric - account.spent_usd;
    IF p_usd > left_usd THEN
        -- Spending stops short of a cap, so a refusal past its half stands for reaching it.
        IF account.spent_usd >= left_usd THEN
            PERFORM tierline.alert(task, account, p_cap || jsonb_build_object('alert_at',
                jsonb_path_query_array(p_cap, '$.alert_at[*] ? (@ == 1)')), (p_cap ->> 'usd')::numeric);
        END IF;
        RETURN jsonb_build_object('status', 'exceeded', 'left_usd', left_usd::text,
            'cap', p_cap ->> 'description', 'caps_version', p_caps_version,
            'is_overflow_cap', account.is_overflow);
    END IF;
    -- Calls that began before this cap came into force hold nothing in its account.
    SELECT left_usd - account.held_usd - p_usd - coalesce(sum(a.hold_usd), 0) INTO free_usd
    FROM tierline.attempts a, LATERAL (SELECT * FROM tierline.tasks WHERE id = a.task_id OFFSET 0) t
    WHERE a.state = 'open' AND a.started_at < caps_known_at
      AND account.id <> ALL (a.held_account_ids) AND (a.is_overflow OR NOT account.is_overflow)
      AND account.tenant IN ('', t.tenant) AND account.feature IN ('', t.feature)
      AND account.workflow IN ('', t.workflow);
    IF free_usd < 0 THEN
        RETURN '{"status": "busy"}';
    END IF;
    UPDATE tierline.account_parts SET held_usd = held_usd + p_usd
    WHERE account_id = account.id AND part = tierline.own_part();
    account.held_usd := account.held_usd + p_usd;
    PERFORM tierline.lend_room(
        account, CASE WHEN now() > caps_known_at THEN free_usd ELSE 0 END, p_caps_version);
    RETURN NULL;
END $$;

-- Frees an attempt's hold, and counts its charge, in every account in scope. That may be more than
-- it held: a cap may have been added since.
CREATE OR REPLACE FUNCTION tierline.settle_accounts(
    task tierline.tasks, attempt tierline.attempts, p_freed_usd numeric, p_capped_usd numeric
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    due record;
    is_within_loan boolean;
    account tierline.budget_accounts;
BEGIN
    FOR due IN
        SELECT id, lent_under = (SELECT caps_version FROM tierline.settings) AS is_lent
        FROM tierline.accounts
        WHERE ends_at > attempt.started_at AND starts_at <= attempt.started_at
          AND tenant IN ('', task.tenant) AND feature IN ('', task.feature)
          AND workflow IN ('', task.workflow) AND (attempt.is_overflow OR NOT is_overflow)
        ORDER BY id
    LOOP
        UPDATE tierline.account_parts SET spent_usd = spent_usd + p_capped_usd, held_usd = held_usd
            - CASE WHEN due.id = ANY (attempt.held_account_ids) THEN p_freed_usd ELSE 0 END
        WHERE account_id = due.id AND part = tierline.own_part()
        RETURNING held_usd + spent_usd < lent_usd INTO is_within_loan;
        CONTINUE WHEN is_within_loan AND due.is_lent;
        -- It may have taken room that was lent to other parts. Such charges take turns here.
        UPDATE tierline.accounts SET lent_under = NULL WHERE id = due.id;
        account := tierline.read_account(due.id);
        PERFORM tierline.alert(task, account, cap, account.spent_usd) FROM tierline.caps_of(account);
    END LOOP;
END $$;

-- A new account starts from the charges that have committed, and a charge is counted in the accounts
-- that have. So that the two cannot pass each other, a charge first makes, or waits for, the account
-- of every cap on it, and caps change only between charges.
CREATE OR REPLACE FUNCTION tierline.await_accounts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared('tierline.caps'::regclass::bigint);
    PERFORM tierline.account_for(cap) FROM tierline.caps
    WHERE tenant IN ('', NEW.tenant) AND feature IN ('', NEW.feature)
      AND workflow IN ('', NEW.workflow) AND (NEW.is_overflow OR NOT is_overflow);
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER await_accounts BEFORE INSERT ON tierline.charges
    FOR EACH ROW WHEN (NEW.capped_usd <> 0) EXECUTE FUNCTION tierline.await_accounts();

CREATE OR REPLACE FUNCTION tierline.await_charges() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('tierline.caps'::regclass::bigint);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER await_charges BEFORE UPDATE OF caps ON tierline.settings
    FOR EACH STATEMENT EXECUTE FUNCTION tierline.await_charges();

-- Fills the new columns for the charges that were folded already.
UPDATE tierline.ledger_sums s SET estimated_usd = l.estimated_usd, doubtful_usd = l.doubtful_usd
FROM tierline.ledger_lines(ARRAY(
    SELECT id FROM tierline.charges WHERE capped_usd IS NOT NULL AND (basis = 'estimated' OR kind = 'correction')
    EXCEPT SELECT charge_id FROM tierline.changes), tierline.timezone()) l
WHERE s.key = l.key;

-- A zone named as an abbreviation had been read as a fixed offset.
SELECT tierline.set_timezone(tierline.unabbreviated(tierline.timezone()));

-- Rework had been put down to steps that outcomes named and their tasks did not have.
INSERT INTO tierline.changes (task_id)
SELECT DISTINCT task_id FROM tierline.outcome_records r
WHERE step IS NOT NULL AND NOT EXISTS (SELECT FROM tierline.steps_named(r.task_id, r.step));

-- Queued deliveries had kept text that their tasks had lost.
UPDATE tierline.deliveries d SET content = tierline.withhold_expired(d)
WHERE task_id IS NOT NULL AND content IS NOT NULL AND NOT tierline.awaits_first_try(d);

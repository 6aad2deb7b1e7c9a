"""Silence, redos, and which step and tier rework is put down to."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.support.books import ask
from tierline import Conflict, InvalidRequest
from tierline.ledger.bookkeeping import resolve_silent_tasks
from tierline.steps.pricing import charge_for
from tierline.tasks.signals import SignalBody, send_signal


def rework(books):
    query = "SELECT * FROM finance.rework WHERE reworked > 0 OR rework_cost_usd > 0"
    return {(r["step"], r["tier"]): (r["reworked"], r["rework_cost_usd"]) for r in books.sql(query)}


def test_silence_resolves_a_task_until_late_news_says_otherwise(books):
    task, recent = (books.run(workflow="quiet", resolved=None) for _ in range(2))
    earlier = (
        "finished_at = finished_at - '73h'::interval, resolves_at = resolves_at - '73h'::interval"
    )
    books.sql(f"UPDATE tierline.tasks SET {earlier} WHERE id = %s", task)
    resolve_silent_tasks(books.database)
    assert [books.task(t)["outcome"] for t in (task, recent)] == ["resolved", "pending"]
    assert "nothing was heard in time: 1" in books.cli("report").stdout
    books.outcome(task, event="reopened", at=datetime.now(UTC) - timedelta(days=2))
    assert (books.task(task)["outcome"], books.task(task)["resolved_by_silence"]) == (
        "unresolved",
        False,
    )


def test_a_task_and_its_redo_resolve_once_and_the_redo_is_rework(books):
    first = books.run(ask("reply"), key="first")
    redo = books.submit(ask("hard"), script={"resolved": True}, redo_of="first", feature="other")
    assert books.task(first)["outcome"] == "pending"
    books.run_queued()
    [row] = books.report()["rows"]
    assert [row[n] for n in ("tasks", "resolved", "reworked", "redos")] == [1, 1, 1, 1]
    assert (row["cost_usd"], row["rework_cost_usd"]) == ("0.00294", "0.0028")
    assert rework(books) == {("reply", "cheap"): (1, Decimal("0.0028"))}
    books.outcome(redo, event="reopened")
    assert books.task(first)["outcome"] == "unresolved"


def test_a_redo_names_one_earlier_task_of_its_own_tenant(books):
    a, b, c = (books.run(key=key) for key in "abc")
    books.run(key="theirs", tenant="other")
    for redo_of, message in (("theirs", "has no task"), ("b", "not the earlier"), ("c", "earlier")):
        with pytest.raises(InvalidRequest, match=message):
            books.outcome(b, redo_of=redo_of)
    books.outcome(c, redo_of=str(b))
    with pytest.raises(Conflict, match="already the redo of another"):
        books.outcome(c, redo_of="a", event="unresolved")
    books.outcome(b, redo_of="a")
    assert [books.task(t)["original_task_id"] for t in (a, b, c)] == [None, a, a]


def test_an_edit_is_put_down_to_the_step_that_wrote_the_draft(books):
    task = books.run(ask("reply"), ask("hard"), {"approve": "reply"})
    send_signal(books.database, task, "approve", SignalBody(value="Mine.", human_minutes=2))
    books.run_queued()
    assert rework(books) == {("reply", "cheap"): (1, 1)}


def test_an_approval_that_changes_nothing_is_cost_and_not_rework(books):
    task = books.run(ask("reply"), {"approve": "reply"})
    approval = SignalBody(value="The answer to reply.", human_minutes=2)
    send_signal(books.database, task, "approve", approval)
    books.run_queued()
    assert (rework(books), books.task(task)["cost_usd"]) == ({}, Decimal("1.00014"))


def test_the_report_says_where_a_tier_loses_money(books):
    steps = [ask("classify"), ask("reply"), ask("check", rejected_by=["cheap"])]
    tasks = [books.run(*steps, returns="reply") for _ in range(3)]
    books.outcome(tasks[0], event="corrected", human_minutes=1)
    assert books.report()["findings"] == [
        "The cheap tier loses money on step 'reply' of scripted: $0.00042 in calls and $0.50 in "
        "rework, against an estimated $0.0084 on frontier.",
        "The cheap tier loses money on step 'check' of scripted: $0.00042 in calls and $0.00 in "
        "rework, against an estimated $0.00 on frontier.",
    ]
    # Where the baseline needs as much mending, the cheap tier is not at fault.
    theirs = books.run(ask("reply", rejected_by=["cheap"]))
    books.outcome(theirs, event="corrected", human_minutes=1)
    assert "'reply'" not in str(books.report()["findings"])
    assert "Savings are an estimate" in books.cli("report", "--of", "savings").stdout


def test_a_judge_is_a_cost_of_the_tier_that_it_judges(open_books):
    judged = {"route": ["cheap", "frontier"], "judge": {"tier": "frontier"}, "repairs": 0}
    books = open_books(rules=[judged])
    books.run(ask("reply"))
    [row] = books.sql("SELECT * FROM finance.savings")
    assert (row["tier"], row["cost_usd"]) == ("cheap", Decimal("0.00014") + Decimal("0.00028"))
    spend = books.report("--by", "tier")["rows"]
    assert [(row["tier"], row["cost_usd"]) for row in spend] == [
        ("cheap", "0.00014"),
        ("frontier", "0.00028"),
    ]


def test_a_complaint_with_only_a_date_comes_before_that_days_redo(books):
    first = books.run(key="first")
    books.run(redo_of="first")
    books.outcome(first, event="reopened", at=datetime.now(UTC).date().isoformat())
    assert books.task(first)["outcome"] == "resolved"
    with pytest.raises(ValueError, match="in the future"):
        books.outcome(first, event="resolved", at="2962-12-01")


def test_minutes_are_priced_once_there_is_a_rate_and_can_be_replaced(open_books):
    books = open_books(human_usd_per_hour=None)
    task = books.run(ask("reply"))
    record = {"event": "corrected", "at": datetime.now(UTC).date().isoformat()}
    books.outcome(task, human_minutes=600, **record)
    books.outcome(task, human_minutes=1, id="slip")
    books.outcome(task, event="resolved", id="slip", replace=True)
    assert books.report()["total"]["unpriced_charges"] == 1
    for _ in range(2):
        books.configure(human_usd_per_hour=30)
    assert rework(books) == {("reply", "cheap"): (1, 300)}
    statuses = [books.outcome(task, human_minutes=60, replace=True, **record).status for _ in "ab"]
    assert (statuses, rework(books)) == (["recorded", "repeat"], {("reply", "cheap"): (1, 30)})
    for kind in ("cost", "spend", "chargeback"):
        total = books.report("--of", kind)["total"]
        assert (total["cost_usd"], total["unpriced_charges"]) == ("30.00014", 0)


def test_a_step_that_a_task_does_not_have_never_takes_its_rework(books):
    news = {"event": "corrected", "human_minutes": 2}
    early = books.submit(ask("sort"), ask("hard"), ask("reply"), script={"returns": "reply"})
    books.outcome(early, step="hard", **news)
    books.outcome(early, step="replly", id="slip", at="2026-01-01", **news)
    books.run_queued()
    # The first had not run yet, and the second never did.
    assert rework(books) == {("hard", "frontier"): (1, 2)}

    with pytest.raises(InvalidRequest, match="has no step 'replly'; did you mean 'reply'"):
        books.outcome(early, step="replly", **news)
    with pytest.raises(InvalidRequest, match="has no step 'zzz'; use one of: hard, reply, sort"):
        books.outcome(early, step="zzz", label="a")
    waiting = books.submit(ask("reply"))
    with pytest.raises(InvalidRequest, match="did you mean 'reply'"):
        books.outcome(waiting, step="replly", **news)
    books.outcome(waiting, step="polish", **news)
    books.run_queued()
    assert rework(books) == {("hard", "frontier"): (1, 2), ("reply", "cheap"): (1, 1)}


def test_replace_never_adds_to_the_minutes_that_it_should_replace(books):
    def add(task, flags):
        done = books.cli("outcomes", "add", task, "--human-minutes", *flags.split())
        return done.stderr or books.task(task)["cost_usd"] * 2

    for first, at in [
        ("--at 2026-03-02T09:30:15.250", "2026-03-02T09:30:15"),
        ("--at 2026-03-02T09:30:15", "2026-03-02T09:30"),
        ("--at 2026-03-02T09:30", "2026-03-02"),
        ("--at 2026-03-02T09:30 --id 7", "2026-03-02T09:30"),
    ]:
        task = books.run()
        assert add(task, f"60 {first}") == 60
        assert [add(task, f"{n} --replace --at {at}") for n in (6, 6, 60, 5)] == [6, 6, 60, 5]
        # The help desk's next export still has the mistake.
        add(task, f"60 {first}")
        assert books.task(task)["cost_usd"] == Decimal("2.5")

    task = books.run()
    assert [add(task, f"{n} --at 2026-03-02T09:30") for n in (60, 6)] == [60, 66]
    assert add(task, "6 --replace --at 2026-03-02T09:30") == 6
    assert add(task, "1 --at 2026-03-02T11:00") == 7
    for flags in ("--at 2026-03-03", "--at 2026-03-02", "--id other"):
        said = add(task, f"2 --replace {flags}")
        assert "2026-03-02T09:30:00+00:00 (6 minutes), 2026-03-02T11:00:00+00:00 (1 m" in said
    assert books.task(task)["cost_usd"] == Decimal("3.5")


def test_a_change_of_zone_does_not_make_an_old_record_new(books):
    task = books.run()
    record = {"human_minutes": 2, "at": "2026-12-01T01:00"}
    books.outcome(task, **record)
    assert books.outcome(task, **record | {"at": "2026-12-01T02:00+01:00"}).status == "repeat"
    books.configure(timezone="Europe/Berlin")
    assert books.outcome(task, **record).status == "repeat"


def test_an_answer_with_no_tokens_written_saves_what_the_steps_other_answers_cost(
    books, monkeypatch
):
    def as_if_learned(tier, size, answer, cap):
        """A count of 0 beside text would be an estimate."""
        return charge_for(tier, size, answer.model_copy(update={"text": ""}), cap)

    monkeypatch.setattr("tierline.steps.pricing.charge_for", as_if_learned)
    for _ in range(3):
        books.run(ask("classify", (8, 0)), ask("unseen", (500, 0)))
    books.run(ask("classify", (1000, 100), rejected_by=["cheap"]))
    books.run(ask("classify", (3000, 900)), tenant="another")
    flags = ("--by", "step,tier", "--tier", "cheap", "--tenant", "default")
    rows = books.report("--of", "savings", *flags)["rows"]
    assert {row["step"]: row["estimated_baseline_usd"] for row in rows} == {
        "classify": "0.0084",
        "unseen": "0.003",
    }


def test_the_same_news_counts_again_once_other_news_has_overtaken_it(books):
    task = books.run()
    mended = {"event": "corrected", "human_minutes": 2}
    sent = [mended, mended, {"event": "reopened"}, mended, mended]
    statuses = [books.outcome(task, **news).status for news in sent]
    assert statuses == ["recorded", "repeat", "recorded", "recorded", "repeat"]
    assert (books.task(task)["outcome"], books.task(task)["cost_usd"]) == ("resolved", 2)

    for value_usd in (5, 7, 5):
        books.outcome(task, value_usd=value_usd)
    assert books.report("--of", "margin")["total"]["value_usd"] == "5"


def test_an_old_export_does_not_undo_later_news(books, tmp_path):
    task = books.run()
    (export := tmp_path / "desk.csv").write_text(f"task_id,event\n{task},resolved\n")
    books.cli("outcomes", "import", str(export))
    books.outcome(task, event="reopened")
    assert books.cli("outcomes", "import", str(export)).exit_code == 0
    assert books.task(task)["outcome"] == "unresolved"

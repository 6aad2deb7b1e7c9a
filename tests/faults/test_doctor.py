"""Doctor's invariants name the rows that break them, and pass what only looks broken."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import psycopg
import pytest

from tests.support.books import Books, ask
from tierline.db.queries import Session
from tierline.ledger import invariants

CAP = {"per": "month", "usd": 100}
SWEEPING = """
    INSERT INTO tierline.runners (id, name, workflow_versions, started_at, expires_at)
    VALUES (gen_random_uuid(), 'old', '{}', '2000-01-01', 'infinity')
"""
ANOTHER_CHARGE = """
    INSERT INTO tierline.charges (task_id, attempt_id, kind, basis, cost_usd, incurred_at)
    SELECT task_id, attempt_id, kind, basis, cost_usd, incurred_at FROM tierline.charges
"""
NO_CHARGE = "SET session_replication_role = replica; DELETE FROM tierline.charges"
A_HAIR_OVER_ITS_HOLD = """
    SET session_replication_role = replica; UPDATE tierline.charges SET over_hold = true;
    UPDATE tierline.attempts SET hold_usd = (SELECT capped_usd - 1e-9 FROM tierline.charges)
"""
RETRIED_BEFORE = """
    INSERT INTO tierline.events (task_id, type, details, at)
    SELECT id, 'retried', '{}', submitted_at FROM tierline.tasks
"""
DAMAGE = [
    ("endings", "SELECT tierline.add_event(id, 'completed') FROM tierline.tasks"),
    ("endings", "UPDATE tierline.tasks SET state = 'queued'"),
    ("leases", "UPDATE tierline.tasks SET state = 'running', lease_expires_at = '2000-01-01'"),
    ("waits", "UPDATE tierline.tasks SET state = 'waiting', due_at = '2000-01-01'"),
    ("waits", "UPDATE tierline.tasks SET state = 'waiting'"),
    ("steps", "UPDATE tierline.attempts SET started_at = now()"),
    ("calls", "UPDATE tierline.attempts SET state = 'open', deadline_at = '2000-01-01'"),
    ("holds", "UPDATE tierline.tasks SET held_usd = 0.01"),
    ("holds", "UPDATE tierline.account_parts SET held_usd = held_usd + 0.01"),
    ("charges", ANOTHER_CHARGE),
    ("charges", NO_CHARGE),
    ("tasks' spending", "UPDATE tierline.tasks SET spent_usd = 0"),
    ("caps' spending", "UPDATE tierline.account_parts SET spent_usd = 0"),
    ("caps", "UPDATE tierline.tasks SET budget_usd = 0.00001"),
    ("caps", "UPDATE tierline.caps SET usd = 0.00001"),
    ("caps", f"{A_HAIR_OVER_ITS_HOLD}; UPDATE tierline.caps SET usd = 0.00001"),
    ("caps", f"{A_HAIR_OVER_ITS_HOLD}; UPDATE tierline.tasks SET budget_usd = 0.00001"),
    ("caps", f"{RETRIED_BEFORE}; UPDATE tierline.tasks SET budget_usd = 0.00001"),
]


@contextmanager
def swept_books(servers, folder):
    with Books(servers, folder, budgets=[CAP]) as books:
        books.sql("UPDATE tierline.settings SET caps_changed_at = '2000-01-01'")
        books.sql(SWEEPING)
        yield books


@pytest.fixture
def books(shared_servers, tmp_path):
    with swept_books(shared_servers, tmp_path) as books:
        yield books


@pytest.fixture(scope="module")
def one_task(shared_servers, tmp_path_factory):
    with swept_books(shared_servers, tmp_path_factory.mktemp("books")) as books:
        yield books, books.run(ask("reply"))


def alarms(books, **options):
    verdicts = invariants.check_invariants(books.database, 0, **options)
    return {verdict.name: verdict.detail for verdict in verdicts if not verdict.ok}


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_damage_is_named_with_its_fix(one_task, monkeypatch, name, damage):
    # The server may have only just started.
    monkeypatch.setattr(invariants, "_SWEEP_SLACK_S", 0)
    books, task_id = one_task
    assert alarms(books) == {}
    with psycopg.connect(books.database_url) as connection:
        connection.execute(damage)
        uncommitted = SimpleNamespace(snapshot=lambda: nullcontext(Session(connection)))
        detail = alarms(SimpleNamespace(database=uncommitted))[name]
        connection.rollback()
    assert str(task_id) in detail or "account 1 (everything" in detail
    assert "To mend it: " in detail


def test_what_only_looks_wrong_raises_no_alarm(books):
    seen = []
    books.during_calls = lambda: seen.append(alarms(books))
    books.run(ask("reply", rejected_by=["cheap"]), {"tool": 1})
    retried_id = books.run(ask("first"), ask("hard", rejected_by=["frontier"]))
    books.sql("SELECT tierline.retry_task(%s, NULL, 0.00001)", retried_id)
    books.run_queued()
    books.run(ask("draft"), {"approve": "draft"})
    books.configure(budgets=[CAP | {"usd": "0.00001"}])
    assert alarms(books) == {}
    books.configure(budgets=[CAP])
    books.sql("UPDATE tierline.settings SET caps_changed_at = '2000-01-01'")
    books.run(ask("dear", reported_usd="200"), budget_usd="1")
    assert alarms(books) == {} and seen and not any(seen)


def test_it_looks_at_the_newest_tasks_and_for_a_bounded_time_unless_told(books, monkeypatch):
    monkeypatch.setattr(invariants, "_NEWEST_TASKS", 1)
    old_id, _ = books.run(), books.run()
    books.sql("UPDATE tierline.tasks SET held_usd = 1 WHERE id = %s", old_id)
    assert alarms(books) == {} and list(alarms(books, is_thorough=True)) == ["holds"]
    monkeypatch.setattr(invariants, "_PATIENCE_S", 0.1)
    books.sql("BEGIN; LOCK tierline.steps")
    details = {each.name: each.detail for each in invariants.check_invariants(books.database, 0)}
    assert "not checked" in details["steps"] and "doctor --all" in details["steps"]

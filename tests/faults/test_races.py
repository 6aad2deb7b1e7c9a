"""Transactions that are held open at the worst moment, while others go on."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psycopg
import pytest

from tests.support.books import Books, ask
from tests.support.cluster import eventually
from tierline.base.errors import Unavailable
from tierline.ledger.budgets import list_caps
from tierline.steps.step import LeaseLost
from tierline.tasks.control import RetryOptions, cancel_task, retry_task
from tierline.tasks.reading import read_task

_PAUSE_KEY = 7
_PAUSE_AFTER_THE_CHARGE = f"""
    CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM pg_advisory_xact_lock({_PAUSE_KEY}); RETURN NULL; END $$;
    CREATE TRIGGER pause AFTER INSERT ON tierline.spans FOR EACH ROW
        WHEN (NEW.attributes ? 'tierline.cost_usd') EXECUTE FUNCTION pause()
"""
# Longer than a group waits before it breaks up.
_WAITING = """
    SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
    AND wait_event_type = 'Lock' AND query_start < clock_timestamp() - interval '200 ms'
"""
CAPS = [{"per": "month", "usd": 10}]


@pytest.fixture
def books(shared_servers, tmp_path):
    with Books(shared_servers, tmp_path) as books:
        yield books


def assert_the_cap_counts_the_ledger(books):
    [cap] = list_caps(books.database)
    assert cap["spent_usd"] == books.value("SELECT sum(cost_usd) FROM finance.charges") > 0


def test_a_charge_that_commits_while_a_new_caps_account_is_made_is_counted(books):
    with ThreadPoolExecutor() as threads, psycopg.connect(books.database_url) as maker:

        def add_the_cap():
            books.configure(budgets=CAPS)
            maker.execute("SELECT tierline.account_for(cap) FROM tierline.caps")

        books.during_calls = add_the_cap
        running = threads.submit(books.run, ask("reply"))
        eventually(lambda: running.done() or books.value(_WAITING))
        maker.commit()
        running.result()
    assert_the_cap_counts_the_ledger(books)


def test_a_charge_that_is_about_to_commit_when_a_cap_is_added_is_counted(books):
    def add_the_cap():
        books.configure(budgets=CAPS)
        list_caps(books.database)

    books.sql(_PAUSE_AFTER_THE_CHARGE)
    with ThreadPoolExecutor() as threads, psycopg.connect(books.database_url) as pauser:
        pauser.execute(f"SELECT pg_advisory_xact_lock({_PAUSE_KEY})")
        running = threads.submit(books.run, ask("reply"))
        eventually(lambda: books.value(_WAITING))
        adding = threads.submit(add_the_cap)
        eventually(lambda: adding.done() or books.value(_WAITING) == 2)
        pauser.commit()
        running.result()
        adding.result()
    assert_the_cap_counts_the_ledger(books)


def test_a_retry_waits_for_the_cancelled_runs_call_and_keeps_its_result(books):
    def cancel_and_retry():
        books.during_calls = made_again
        cancel_task(books.database, task_id)
        retry_task(books.database, books.project.catalog, task_id, RetryOptions())
        books.database.call("unpark_due_tasks")
        seen.extend([books.leases.claim(), read_task(books.database, task_id)["waiting_for"]])

    task_id, seen, made_again = books.submit(ask("reply")), [], Mock()
    books.during_calls = cancel_and_retry
    with pytest.raises(LeaseLost):
        books.run_queued()
    books.database.call("unpark_due_tasks")
    books.run_queued()
    assert seen == [None, "a call in flight"]
    assert books.task(task_id)["state"] == "completed" and not made_again.called


def test_a_process_that_freezes_in_a_transaction_loses_its_locks(books, monkeypatch):
    monkeypatch.setattr("tierline.db.database._MOST_IDLE", "100ms")
    with (
        pytest.raises(Unavailable, match="run the command again"),
        books.database.transaction() as frozen,
    ):
        frozen.rows("UPDATE tierline.settings SET baseline_tier = 'frozen'")
        books.sql("SET lock_timeout = '30s'; UPDATE tierline.settings SET baseline_tier = 'next'")
        frozen.rows("SELECT")
    assert books.database.value("SELECT baseline_tier FROM tierline.settings") == "next"

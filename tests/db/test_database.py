import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.books import ask
from tests.support.cluster import eventually
from tierline.base.errors import Unavailable
from tierline.db.database import Database
from tierline.tasks.leases import Leases


def test_a_call_in_a_group_answers_and_fails_as_a_plain_one_does(books):
    left = {"task_id": books.submit(budget_usd="2"), "trail": []}
    answer = books.database.call_in_group("allowance", **left)
    assert answer == books.database.call("allowance", **left) and answer["usd"] == "2"
    with pytest.raises(psycopg.ProgrammingError, match="does not exist"):
        books.database.call_in_group("no_such_function")
    with pytest.raises(Unavailable, match="cannot reach Postgres"):
        Database("postgresql://127.0.0.1:1/none").call_in_group("timezone")


def test_a_call_in_a_group_outlives_its_connection(books):
    books.sql(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    assert books.database.call_in_group("timezone") == "UTC"


def test_one_lost_connection_has_the_whole_pool_renewed(books):
    database = books.database
    with database.session(), database.session(), database.session():
        books.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
    with pytest.raises(Unavailable):
        database.value("SELECT 1")
    with database.session() as one, database.session() as two, database.session() as three:
        assert [session.value("SELECT 1") for session in (one, two, three)] == [1, 1, 1]


@pytest.fixture
def note(books):
    """Stores a number, slowly enough for groups to form, and gives it back. 0 fails."""
    books.sql(
        """
        CREATE TABLE notes (number integer PRIMARY KEY CHECK (number > 0), made_in bigint);
        CREATE FUNCTION tierline.note(p_number integer) RETURNS integer LANGUAGE sql AS $$
            SELECT pg_sleep(0.002);
            INSERT INTO notes VALUES (p_number, txid_current()) RETURNING number $$
        """
    )
    return lambda number: books.database.call_in_group("note", number=number)


def test_calls_share_commits_and_each_gets_its_own_answer(books, note):
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(note, range(1, 101))) == list(range(1, 101))
    assert books.value("SELECT count(DISTINCT made_in) FROM notes") < 80


def test_a_call_that_fails_takes_no_other_with_it(books, note):
    with ThreadPoolExecutor(20) as pool:
        calls = [pool.submit(note, number if number % 10 else 0) for number in range(40)]
    assert [number for number, call in enumerate(calls) if call.exception()] == [0, 10, 20, 30]
    assert books.value("SELECT count(*) FROM notes") == 36


def test_a_call_that_waits_for_a_lock_holds_up_no_other(books, note):
    with ThreadPoolExecutor(4) as pool, psycopg.connect(books.database_url) as blocker:
        blocker.execute("INSERT INTO notes VALUES (1)")
        blocked = pool.submit(note, 1)
        assert list(pool.map(note, range(2, 20), timeout=30)) == list(range(2, 20))
        assert not blocked.done()
        blocker.rollback()
    assert blocked.result() == 1


def test_no_step_reads_a_whole_table_that_grows(open_books):
    books = open_books(budgets=[{"per": "month", "usd": 5}])
    for key in ("a", "b", "b", None):
        books.run(ask("a", rejected_by=["cheap"]), {"tool": 1}, workflow="hurried", key=key)
    books.database.close()
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    # A connection reports its reads as it ends.
    eventually(lambda: books.value(f"{others} AND backend_type = 'client backend'") == 1)
    read = books.sql(
        "SELECT relname, seq_tup_read FROM pg_stat_user_tables WHERE n_tup_ins > 0 "
        "AND relname IN ('tasks', 'steps', 'attempts', 'charges', 'spans', 'events')"
    )
    assert len(read) == 6 and [row for row in read if row["seq_tup_read"]] == []


def test_postgres_is_told_to_notice_a_dropped_link(books):
    assert books.database.value("SHOW tcp_keepalives_idle") == "5"


def test_a_runner_whose_renewals_have_stopped_claims_nothing(books):
    leases = Leases(books.database, "cut off", books.project.catalog.versions(), 0.5)
    books.submit()
    leases.renew([])
    time.sleep(0.6)
    assert leases.claim() is None
    leases.renew([])
    assert leases.claim() is not None

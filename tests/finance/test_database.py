import time

import pytest
from sqlalchemy.exc import DBAPIError

from tierline.errors import Unavailable
from tierline.store.database import Database
from tierline.store.leases import Leases


def test_a_direct_call_answers_and_fails_as_the_usual_one_does(books):
    left = {"task_id": books.submit(budget_usd="2"), "trail": []}
    direct = books.database.call_directly("allowance", **left)
    assert direct == dict(books.database.call_for_row("allowance", **left))
    assert direct["allowance"]["usd"] == "2"
    with pytest.raises(DBAPIError, match="does not exist"):
        books.database.call_directly("no_such_function")
    with pytest.raises(Unavailable, match="cannot reach Postgres"):
        Database("postgresql://127.0.0.1:1/none").call_directly("timezone")


def test_a_direct_call_outlives_its_connection(books):
    books.sql(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    assert books.database.call_directly("timezone") == {"timezone": "UTC"}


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

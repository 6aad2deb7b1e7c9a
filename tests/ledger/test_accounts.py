"""A cap's account is kept in parts, so that its calls do not wait for each other."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal

import psycopg
import pytest

from tests.support.books import ask
from tests.support.cluster import eventually

HOLD = "SELECT tierline.hold(t, %s, false) ->> 'status' FROM tierline.tasks t WHERE id = %s"


def capped(open_books, *caps):
    books = open_books(budgets=[{"per": "month", "alert_at": [1]} | cap for cap in caps])
    # Nothing is lent in the second after caps change.
    books.sql("UPDATE tierline.settings SET caps_changed_at = now() - interval '1 minute'")
    return books


@contextmanager
def in_another_part(books):
    """A connection in a transaction."""
    own_part = "SELECT tierline.own_part()"
    while True:
        with psycopg.connect(books.database_url) as connection:
            if connection.execute(own_part).fetchone()[0] != books.value(own_part):
                yield connection
                return


def test_one_tasks_uncommitted_hold_does_not_block_anothers(open_books):
    books = capped(open_books, {"tenant": "acme", "usd": 160})
    first, second = (books.submit(tenant="acme") for _ in range(2))
    assert books.value(HOLD, Decimal(1), first) == "held"
    books.sql("SET lock_timeout = '300ms'")
    with in_another_part(books) as uncommitted:
        uncommitted.execute(HOLD, (Decimal(1), first))
        assert books.value(HOLD, Decimal(1), second) == "held"
        # More than its part was lent, so this one must see them all.
        with pytest.raises(psycopg.errors.LockNotAvailable):
            books.value(HOLD, Decimal(50), second)


def test_one_task_can_use_a_whole_cap(open_books):
    books = capped(open_books, {"tenant": "acme", "usd": 16})
    task_id = books.submit(tenant="acme")
    statuses = [books.value(HOLD, Decimal("0.5"), task_id) for _ in range(33)]
    assert statuses == ["held"] * 32 + ["busy"]
    assert books.value(HOLD, Decimal(17), task_id) == "exceeded"


def test_racing_holds_of_any_size_fill_two_caps_and_pass_neither(open_books):
    books = capped(open_books, {"tenant": "acme", "usd": 50}, {"usd": 60})
    task_ids = [books.submit(tenant="acme") for _ in range(6)]

    def race(seed):
        chance, held_usd = random.Random(seed), 0
        with psycopg.connect(books.database_url, autocommit=True) as connection:
            for _ in range(150):
                usd = Decimal(chance.choice(["0.01", "0.01", "0.1", "0.25"]))
                [status] = connection.execute(HOLD, (usd, task_ids[seed % 6])).fetchone()
                held_usd += usd * (status == "held")
        return held_usd

    with ThreadPoolExecutor(12) as pool:
        held_usd = sum(pool.map(race, range(12)))
    assert Decimal("49.9") < held_usd <= 50
    accounts = books.sql("SELECT held_usd FROM tierline.budget_accounts")
    assert accounts == [{"held_usd": held_usd}] * 2


def test_a_lowered_cap_takes_back_what_was_lent(open_books):
    books = capped(open_books, {"tenant": "acme", "usd": 160})
    task_id = books.submit(tenant="acme")
    assert books.value(HOLD, Decimal(1), task_id) == "held"
    books.configure(budgets=[{"tenant": "acme", "per": "month", "usd": "1.5"}])
    assert books.value(HOLD, Decimal(1), task_id) == "busy"


def test_a_bill_above_its_hold_takes_back_what_other_parts_were_lent(open_books):
    books = capped(open_books, {"tenant": "acme", "usd": 160})
    books.run(ask("easy", reported_usd="159.5"), tenant="acme")
    hold = (Decimal(1), books.submit(tenant="acme"))
    assert books.value(HOLD, *hold) == "exceeded"
    with in_another_part(books) as other:
        assert other.execute(HOLD, hold).fetchone() == ("exceeded",)


def test_an_alert_comes_with_the_charge_that_reaches_it(open_books):
    # Each step costs $0.00014, so the 36th reaches half.
    books = capped(open_books, {"tenant": "acme", "usd": "0.01", "alert_at": [0.5]})
    task_ids = [books.run(ask("easy"), tenant="acme") for _ in range(38)]
    alerts = books.sql("SELECT task_id FROM tierline.events WHERE type = 'budget_alert'")
    assert alerts == [{"task_id": task_ids[35]}]


def test_racing_holds_and_charges_leak_nothing_alert_once_and_never_deadlock(open_books):
    shares = {"alert_at": [0.25, 0.5]}
    books = capped(
        open_books, {"tenant": "acme", "usd": "0.015"} | shares, {"usd": "0.02"} | shares
    )
    for _ in range(30):
        books.submit(*[ask("easy")] * 4, tenant="acme")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: books.run_queued(), range(8)))
    spent_usd = books.value("SELECT sum(capped_usd) FROM tierline.charges")
    assert Decimal("0.014") < spent_usd <= Decimal("0.015")
    accounts = books.sql("SELECT held_usd, spent_usd FROM tierline.budget_accounts")
    assert accounts == [{"held_usd": 0, "spent_usd": spent_usd}] * 2
    assert books.value("SELECT count(*) FROM tierline.events WHERE type = 'budget_alert'") == 4
    books.database.close()
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    # A connection reports its deadlocks as it ends.
    eventually(lambda: books.value(f"{others} AND backend_type = 'client backend'") == 1)
    assert not books.value(
        "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    )

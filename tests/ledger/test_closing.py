import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

from tests.ledger.test_hardware import scale, with_gpu
from tests.support.books import ask
from tests.support.cluster import eventually

NOW = datetime.now(UTC)
MONTH = NOW.date().replace(day=1)
LAST_MONTH = (MONTH - timedelta(days=1)).replace(day=1)
NEXT_MONTH = (MONTH + timedelta(days=31)).replace(day=1)


def close(books, month, *flags):
    return books.cli("close", f"{month:%Y-%m}", *flags)


def chargeback(books, month):
    return books.sql("SELECT * FROM finance.chargeback WHERE period = %s ORDER BY kind", month)


def test_a_closed_month_never_changes_and_late_news_points_back(books):
    task = books.run(ask("hard"))
    assert "give --early" in close(books, MONTH).stderr
    assert "is now closed, at $0.0028 in 1 charge" in close(books, MONTH, "--early").stdout
    frozen, snapshot = chargeback(books, MONTH), books.report("--of", "closed")
    assert snapshot["total"]["cost_per_resolved_usd"] == "0.0028"

    books.outcome(task, event="reopened", human_minutes=4)
    [warning] = books.report("--of", "chargeback", "--month", f"{MONTH:%Y-%m}")["warnings"]
    assert warning.startswith("These months are closed")
    assert "was already closed" in close(books, MONTH).stdout
    assert (chargeback(books, MONTH), books.report("--of", "closed")) == (frozen, snapshot)
    [late] = chargeback(books, NEXT_MONTH)
    assert (late["cost_usd"], late["late_cost_usd"], late["closed"]) == (2, 2, False)
    [charge] = books.sql("SELECT * FROM finance.charges WHERE period = %s", NEXT_MONTH)
    assert (charge["task_id"], charge["incurred_period"]) == (task, MONTH)
    assert books.report()["total"]["cost_per_resolved_usd"] is None
    with pytest.raises(psycopg.errors.RaiseException, match="append-only"):
        books.sql("UPDATE finance.closed_unit_costs SET cost_usd = 0")


def test_closing_posts_the_months_last_idle_time_in_that_month(open_books):
    books = with_gpu(open_books)
    last_day = datetime.combine(MONTH - timedelta(days=1), datetime.min.time(), UTC)
    scale(books, 1, last_day)
    assert f"{LAST_MONTH:%Y-%m} is still open" in close(books, MONTH, "--early").stderr
    assert "at $48.00" in close(books, LAST_MONTH).stdout
    scale(books, 3, last_day + timedelta(hours=23))
    books.cli("hardware", "post")
    assert [row["cost_usd"] for row in chargeback(books, LAST_MONTH)] == [48]
    assert [row["late_cost_usd"] for row in chargeback(books, MONTH)] == [4]
    assert "has not begun" in close(books, NEXT_MONTH, "--early").stderr


def test_a_close_waits_for_a_charge_that_is_being_posted(books):
    with psycopg.connect(books.database_url) as posting:
        posting.execute(
            "INSERT INTO tierline.charges (kind, basis, cost_usd, incurred_at) "
            "VALUES ('correction', 'reported', 5, now())"
        )
        closing = threading.Thread(target=lambda: books.database.call("close_period", period=MONTH))
        closing.start()
        eventually(lambda: books.sql("SELECT FROM pg_locks WHERE NOT granted"))
    closing.join()
    assert books.value("SELECT cost_usd FROM finance.closed_periods") == Decimal(5)

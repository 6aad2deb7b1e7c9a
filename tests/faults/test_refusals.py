"""What the store will not take, and the record of a budget that a retry changes."""

from decimal import Decimal

import pytest

from tests.support.books import Books, ask
from tierline.auth.change_log import list_changes
from tierline.auth.rights import Caller
from tierline.base.errors import Conflict, InvalidRequest
from tierline.tasks import signals
from tierline.tasks.control import RetryOptions, retry_task


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    with Books(shared_servers, tmp_path_factory.mktemp("books")) as books:
        yield books


def test_a_value_past_a_limit_of_postgres_is_no_outage(books):
    query = """
        INSERT INTO tierline.tier_health (tier)
        SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n
    """
    with pytest.raises(InvalidRequest, match=r"index row size.*shorten it"):
        books.database.rows(query)


@pytest.mark.parametrize(("limit", "most"), [("_MOST_UNTAKEN", 2), ("_MOST_UNTAKEN_BYTES", 25)])
def test_signals_that_nothing_waits_for_are_limited(books, monkeypatch, limit, most):
    def send(name, value):
        body = signals.SignalBody(value=value, id=value)
        return signals.send_signal(books.database, task_id, name, body).recorded

    monkeypatch.setattr(signals, limit, most)
    task_id = books.run(ask("draft"), {"approve": "draft"})
    assert send("stray", "a" * 10) and send("stray", "b" * 10)
    with pytest.raises(Conflict, match="no room for a signal"):
        send("stray", "c")
    assert not send("stray", "a" * 10)
    assert send("approve", "An edited draft.")
    books.run_queued()


def test_a_retry_that_changes_a_budget_is_logged_with_its_key(books):
    task_id = books.run(ask("hard", rejected_by=["frontier"]), budget_usd="1")
    for budget_usd in (None, Decimal(5)):
        options = RetryOptions(budget_usd=budget_usd)
        retry_task(books.database, books.project.catalog, task_id, options, Caller("ops", "admin"))
        books.run_queued()
    [change] = list_changes(books.database, "budgets", 10)
    assert (change["actor"], change["summary"]) == ("ops", f"task {task_id}: $5, in place of $1")

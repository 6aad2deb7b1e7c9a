"""Calls whose cost is not known: their reasons, what caps count of them, and their release."""

import json
from decimal import Decimal

import pytest

from tests.support.books import Books, api_tier, ask
from tests.support.model_server import PRICE
from tierline.steps.engine import EngineError, ModelAnswer

TENANTS = ("mute", "cut", "daily", "patient", "late", "billed")
RULES = [
    {"when": {"step": "patient"}, "route": ["frontier"], "out_of_money": "wait"},
    {"route": ["frontier"], "repairs": 0},
]


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    caps = [
        {"tenant": tenant, "per": "day" if tenant == "daily" else "month", "usd": "0.04"}
        for tenant in TENANTS
    ]
    tiers = {"frontier": api_tier("big", PRICE, retries=0)}
    folder = tmp_path_factory.mktemp("books")
    with Books(shared_servers, folder, RULES, budgets=caps, tiers=tiers) as books:
        yield books


def run_with(books, during_calls, **options):
    """One call, which holds about $0.0164, and is estimated at about $0.01 if nobody hears of it."""
    books.during_calls = during_calls
    try:
        return books.run(ask("long", (4000, 10)), **options)
    finally:
        books.during_calls = lambda: None


def time_out():
    raise EngineError("timeout", "HTTP 504", partial=ModelAnswer())


def error_of(books, task_id):
    return books.value("SELECT error FROM tierline.tasks WHERE id = %s", task_id)


def doubts_of(books, task_id):
    query = "SELECT basis, doubt FROM finance.charges WHERE task_id = %s ORDER BY charge_id"
    return [tuple(row.values()) for row in books.sql(query, task_id)]


def test_a_charge_in_doubt_says_why_and_an_exact_one_does_not(books):
    def lose():
        books.sql("SELECT tierline.abandon_attempt(id) FROM tierline.attempts WHERE state = 'open'")

    [(basis, doubt)] = doubts_of(books, run_with(books, time_out))
    assert basis == "estimated" and "timed out" in doubt
    [(basis, doubt), correction] = doubts_of(books, run_with(books, lose))
    assert basis == "estimated" and "runner was lost" in doubt
    assert correction == ("computed", None)


def test_a_server_that_gives_no_usage_cannot_pass_a_cap(books):
    # Each may be billed 4,000 tokens in and 999 out, which is $0.016, though it wrote few.
    steps = [ask(f"step{number}", (4000, 999), has_usage=False) for number in range(9)]
    for limit in ({"tenant": "mute"}, {"budget_usd": "0.04"}):
        task_id = books.run(*steps, **limit)
        assert error_of(books, task_id).startswith("BudgetExceeded")
        assert len(doubts_of(books, task_id)) == 2

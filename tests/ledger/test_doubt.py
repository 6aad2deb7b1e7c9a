"""Calls whose cost is not known: their reasons, what caps count of them, and their release."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from threading import Event

import pytest

from tests.support import fee_flows
from tests.support.books import Books, api_tier, ask
from tests.support.model_server import PRICE
from tierline.auth.change_log import list_changes
from tierline.ledger.bookkeeping import fold_changes
from tierline.ledger.invariants import check_invariants
from tierline.steps.attempts import Charge, MoneyHeld
from tierline.tasks.journal import PostgresJournal
from tierline.tasks.reading import read_task
from tierline.wire.model import EngineError, ModelAnswer

TENANTS = ("mute", "cut", "daily", "patient", "late", "billed", "fees")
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
    flows = ["tests.support.books", "tests.support.fee_flows"]
    with Books(shared_servers, folder, RULES, budgets=caps, tiers=tiers, workflows=flows) as books:
        books.sql("SET jit = off")
        yield books
        assert [each for each in check_invariants(books.database, 600) if not each.ok] == []


def run_with(books, during_calls, **options):
    """One call, which holds about $0.016, and is estimated at $0.01 if nobody hears of it."""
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


def test_a_tasks_cost_is_not_passed_on_as_exact(books):
    books.sql("""INSERT INTO tierline.webhooks VALUES ('desk', '["failed"]')""")
    task_id = run_with(books, time_out)
    sent = books.value("SELECT details FROM tierline.deliveries WHERE task_id = %s", task_id)
    for told in (sent, books.task(task_id), read_task(books.database, task_id)):
        assert (told["estimated_charges"], told["unpriced_charges"]) == (1, 0)


def test_a_server_that_gives_no_usage_cannot_pass_a_cap(books):
    # Each may be billed 4,000 tokens in and 999 out, which is $0.016, though it wrote few.
    steps = [ask(f"step{number}", (4000, 999), has_usage=False) for number in range(9)]
    for limit in ({"tenant": "mute"}, {"budget_usd": "0.04"}):
        task_id = books.run(*steps, **limit)
        assert error_of(books, task_id).startswith("BudgetExceeded")
        assert len(doubts_of(books, task_id)) == 2


def test_an_estimate_from_the_servers_own_counts_keeps_no_hold(books, monkeypatch):
    metered = Charge("model", "estimated", Decimal("0.001"), is_metered=True)
    monkeypatch.setattr("tierline.steps.pricing.charge_for", lambda *_, **__: metered)
    task_id = books.run(ask("long", (4000, 10)), budget_usd=1)
    assert read_task(books.database, task_id)["budget_remaining_usd"] == Decimal("0.999")


def figures(books, tenant):
    """Spent, estimated, doubtful and left, once the command and the relation agree on them."""
    caps = json.loads(books.cli("budget", "list", "--json").stdout)
    [listed] = [cap for cap in caps if cap["tenant"] == tenant]
    names = ("estimated_usd", "doubtful_usd", "remaining_usd")
    found = [Decimal(listed[name]) for name in ("spent_usd", *names)]
    for _ in ("before a fold", "after it"):
        [row] = books.sql("SELECT * FROM finance.budgets WHERE tenant = %s", tenant)
        row["remaining_usd"] = row["remaining_today_usd"] or row["remaining_usd"]
        assert found == [row[name] for name in ("actual_usd", *names)]
        fold_changes(books.database)
    assert found[0] == books.value(
        "SELECT sum(cost_usd) FROM finance.charges WHERE tenant = %s", tenant
    )
    return found


@pytest.mark.parametrize("tenant", ["cut", "daily"])
def test_what_is_left_is_one_figure_and_doubtful_money_can_be_released(books, tenant):
    task_ids = [run_with(books, time_out, tenant=tenant) for _ in range(2)]
    held_usd, estimate_usd = books.sql(
        "SELECT sum(capped_usd) AS held, sum(cost_usd) FROM tierline.charges WHERE tenant = %s",
        tenant,
    )[0].values()
    left_usd = Decimal("0.04") - held_usd
    assert figures(books, tenant) == [estimate_usd, estimate_usd, held_usd - estimate_usd, left_usd]
    error = error_of(books, books.run(ask("long", (4000, 10)), tenant=tenant))
    assert f"${left_usd.normalize():f} is left" in error and "tierline budget release" in error
    assert "timed out" in books.cli("budget", "release", "--tenant", tenant, "--dry-run").stdout
    assert figures(books, tenant)[3] == left_usd

    books.cli("budget", "release", "--tenant", tenant, "--note", "Seen on the bill.")
    assert figures(books, tenant) == [estimate_usd, estimate_usd, 0, Decimal("0.04") - estimate_usd]
    assert "Seen on the bill." in list_changes(books.database, "budgets", 1)[0]["summary"]
    assert "timed out" in read_task(books.database, task_ids[0])["doubts"][0]["doubt"]

    for _ in range(2):
        books.cli("budget", "release", "--tenant", tenant, "--unbilled")
        assert figures(books, tenant) == [0, 0, 0, Decimal("0.04")]
    assert read_task(books.database, task_ids[0])["doubts"] == []
    report = books.report("--of", "budgets", "--tenant", tenant)
    assert (report["warnings"], report["findings"]) == ([], [])
    assert error_of(books, books.run(ask("long", (4000, 10)), tenant=tenant)) is None


def test_a_release_wakes_a_task_and_takes_back_no_call_that_was_answered(books):
    step = ask("patient", (4000, 10), has_usage=False)
    task_id = books.run(step, step, step, tenant="patient")
    assert books.task(task_id)["state"] == "waiting"
    [spent_usd, *_] = figures(books, "patient")
    books.cli("budget", "release", "--task", task_id, "--unbilled")
    assert figures(books, "patient")[:3] == [spent_usd, spent_usd, 0]
    books.sql("SELECT tierline.unpark_due_tasks()")
    books.run_queued()
    assert books.task(task_id)["state"] == "completed"


def test_a_lost_call_that_is_released_and_then_heard_of_stands_at_its_true_cost(books):
    def lose_and_release():
        books.sql("SELECT tierline.abandon_attempt(id) FROM tierline.attempts WHERE state = 'open'")
        books.cli("budget", "release", "--tenant", "late", "--unbilled")

    run_with(books, lose_and_release, tenant="late")
    assert figures(books, "late") == [Decimal("0.00808"), 0, 0, Decimal("0.03192")]


def test_an_estimate_that_a_bill_has_corrected_is_not_credited_twice(books):
    task_id = run_with(books, time_out, tenant="billed")
    books.sql(
        """INSERT INTO tierline.charges (tenant, provider, model, kind, basis, cost_usd,
                                         incurred_at)
           SELECT tenant, provider, model, 'correction', 'reported', -cost_usd, incurred_at
           FROM tierline.charges WHERE task_id = %s""",
        task_id,
    )
    books.cli("budget", "release", "--tenant", "billed", "--unbilled")
    [row] = books.sql("SELECT * FROM finance.budgets WHERE tenant = 'billed'")
    assert (row["whole_cost_usd"], row["remaining_usd"]) == (0, Decimal("0.04"))


def test_a_report_gives_the_reasons_of_its_own_tenant(books):
    run_with(books, time_out, tenant="one")
    books.run({"tool": 1}, tenant="two")
    assert "timed out" in " ".join(books.report("--tenant", "one")["warnings"])
    assert "timed out" not in " ".join(books.report("--tenant", "two")["warnings"])


def pay(books, tool, *fees, **options):
    job = {"tool": tool, "fees": fees}
    task_id = books.submit(workflow="pay", script=job, **options)
    books.run_queued()
    return books.task(task_id)


@pytest.mark.parametrize(
    ("tool", "limit"), [("search", {"tenant": "fees"}), ("understated", {"budget_usd": "0.04"})]
)
def test_a_tools_reported_fees_stop_at_a_cap(books, tool, limit):
    task = pay(books, tool, *["0.015"] * 5, **limit)
    assert task["cost_usd"] == Decimal("0.03")
    assert "it could cost $0.015" in error_of(books, task["task_id"])
    assert "max_cost_usd" in error_of(books, task["task_id"])


def test_a_tool_that_times_out_is_estimated_at_its_highest_fee(books):
    assert pay(books, "search", "0.02", "slow", tenant="slow")["cost_usd"] == Decimal("0.04")


def test_a_free_tool_runs_with_no_money_left(books):
    assert pay(books, "ping", "0", "0", budget_usd=0)["state"] == "completed"


def test_calls_of_a_tool_wait_for_its_first_fee(books, monkeypatch):
    has_waited, open_attempt = Event(), PostgresJournal.hold

    def watched(*arguments):
        try:
            open_attempt(*arguments)
        except MoneyHeld:
            has_waited.set()
            raise

    monkeypatch.setattr(PostgresJournal, "hold", watched)
    monkeypatch.setattr(fee_flows, "during_calls", lambda: has_waited.wait(5))
    books.configure(budgets=[{"feature": "race", "per": "day", "usd": 1}])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: pay(books, "scan", "0.6", feature="race"), range(3)))
    query = "SELECT sum(cost_usd) FROM finance.charges WHERE feature = 'race'"
    assert books.value(query) == Decimal("0.6")

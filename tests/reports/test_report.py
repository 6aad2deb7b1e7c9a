import csv
import io
import math
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

from tests.support.books import Books, ask
from tierline.reports.figures import usd
from tierline.reports.intervals import student_t, unit_cost_factors
from tierline.reports.kinds import KINDS

FORMULA = "=HYPERLINK(1);+2"


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    """One resolved task on the last evening of March in Sao Paulo, and three of four in April."""
    config = {"timezone": "America/Sao_Paulo", "budgets": [{"per": "day", "usd": 2}]}
    with Books(shared_servers, tmp_path_factory.mktemp("books"), **config) as books:
        books.run(ask("hard", (4000, 250)), at="2026-04-01T02:00Z", value_usd=1, tenant=FORMULA)
        for day, resolved in ((1, True), (2, True), (6, True), (7, False)):
            books.run(ask("hard"), at=f"2026-04-0{day}T12:00Z", resolved=resolved)
        books.sql("INSERT INTO tierline.exchange_rates VALUES ('2026-03-01', 'BRL', 5)")
        books.sql("INSERT INTO tierline.exchange_rates VALUES ('2026-04-01', 'BRL', 6)")
        books.sql("INSERT INTO tierline.exchange_rates VALUES ('2026-04-01', 'EUR', 0.9)")
        yield books


@pytest.mark.parametrize(
    ("period", "tasks"),
    [
        ("quarter", {"2026-Q1": 1, "2026-Q2": 4}),
        ("month", {"2026-03": 1, "2026-04": 4}),
        ("week", {"2026-03-30": 3, "2026-04-06": 2}),
    ],
)
def test_periods_are_in_the_configured_zone_and_ratios_come_from_sums(books, period, tasks):
    report = books.report("--by", period)
    assert {row[period]: row["tasks"] for row in report["rows"]} == tasks
    assert report["total"]["cost_per_resolved_usd"] == "0.0053"


def test_a_local_currency_is_at_each_months_own_rate(books):
    total = books.report("--currency", "brl")["total"]
    assert (total["cost_brl"], total["cost_per_resolved_brl"]) == ("0.1172", "0.0293")
    assert "In BRL" in books.cli("report", "--currency", "BRL").stdout
    assert "no EUR rate for 2026-03;" in books.cli("report", "--currency", "EUR").stderr
    assert books.report("--currency", "EUR", "--month", "2026-04")["total"]["cost_eur"] == "0.01008"


@pytest.mark.parametrize("kind", KINDS)
def test_every_report_comes_as_a_table_json_and_csv(books, kind):
    rows = books.report("--of", kind)["rows"]
    assert bool(rows) == (kind not in ("utilisation", "closed"))
    in_csv = list(
        csv.DictReader(io.StringIO(books.cli("report", "--of", kind, "--format", "csv").stdout))
    )
    assert [list(row) for row in in_csv] == [list(row) for row in rows]
    assert [row.get("cost_usd") for row in in_csv] == [row.get("cost_usd") for row in rows]
    table = books.cli("report", "--of", kind)
    assert (table.exit_code, "$" in table.stdout) == (0, bool(rows))


def test_csv_holds_no_formula(books):
    written = books.cli("report", "--by", "tenant", "--format", "csv").stdout
    assert "\n'=HYPERLINK(1);'+2,1," in written


def test_a_half_rounds_up_as_in_a_spreadsheet():
    amounts = ("2.125", "-2.125", "0.001125", "0.09995", "1234.5")
    assert [*map(usd, amounts)] == ["$2.13", "-$2.13", "$0.00113", "$0.10", "$1,234.50"]


def test_chargeback_says_when_it_widens_the_dates(books):
    def warnings(*flags):
        return " ".join(books.report("--of", "chargeback", *flags)["warnings"])

    assert "whole months" in warnings("--since", "2026-04-02")
    assert "whole months" not in warnings("--month", "2026-04")


def test_the_tiers_under_a_cost_leave_out_evals_as_it_does(open_books):
    books = open_books()
    books.run(ask("hard"))
    task_id = books.submit(ask("hard"))
    books.sql("UPDATE tierline.tasks SET purpose = 'eval' WHERE id = %s", task_id)
    books.run_queued()
    report = books.report()
    assert (report["total"]["cost_usd"], report["total"]["eval_cost_usd"]) == ("0.0028", "0.0028")
    assert [(row["calls"], row["cost_usd"]) for row in report["tiers"]] == [(1, "0.0028")]


def test_margin_says_how_many_tasks_have_no_value(books):
    report = books.report("--of", "margin")
    assert (report["total"]["margin_usd"], report["total"]["margin_rate"]) == ("0.9788", 0.9788)
    assert "Tasks with no `value_usd`: 4" in report["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--by teir", "did you mean 'tier'?"),
        ("--by customer", "a report cannot go by 'customer'"),
        ("--of cost --by tier", "the cost report cannot go by 'tier'"),
        ("--of chargeback --by day", "use one of: feature, kind, month"),
        ("--of utilisation --tenant a", "has no tenant"),
        ("--of budgets --by tenant", "caps overlap"),
        ("--since 2026-02-01 --until 2026-01-01", "swap --since and --until"),
        ("--month 2026-02 --since 2026-02-03", "either --month"),
        ("--currency euro", "such as EUR"),
        ("--baseline frontire", "did you mean 'frontier'?"),
        ("--review --by tenant", "a review goes by one of"),
    ],
)
def test_a_wrong_request_says_what_to_change(books, flags, message):
    done = books.cli("report", *flags.split())
    assert (done.exit_code, message in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (4, 2.776), (1000, 1.962)])
def test_students_t_is_that_of_the_tables(freedom, t):
    assert student_t(freedom) == pytest.approx(t, abs=0.001)


def test_a_small_sample_gets_an_interval(books):
    assert "95% interval" in books.cli("report").stdout
    total = books.report()["total"]
    low, high = (Decimal(total[f"cost_per_resolved_{end}_usd"]) for end in ("low", "high"))
    assert low < Decimal(total["cost_per_resolved_usd"]) < high


@pytest.mark.parametrize(("tasks", "share"), [(8, 0.9), (20, 0.5), (60, 0.8)])
def test_the_interval_covers_the_true_cost_about_95_times_in_100(tasks, share):
    rng, covered, judged = random.Random(0), 0, 0
    # Unresolved tasks cost twice as much, as retries make them.
    truth = math.exp(0.5**2 / 2) * (2 - share) / share
    for _ in range(2000):
        outcomes = [rng.random() < share for _ in range(tasks)]
        costs = [rng.lognormvariate(0, 0.5) * (1 if ok else 2) for ok in outcomes]
        sums = {
            "tasks": tasks,
            "resolved": sum(outcomes),
            "cost_usd": sum(costs),
            "squared_cost": sum(cost**2 for cost in costs),
            "resolved_cost": sum(cost for cost, ok in zip(costs, outcomes, strict=True) if ok),
        }
        if factors := unit_cost_factors(sums):
            judged += 1
            covered += factors[0] <= truth / (sum(costs) / sum(outcomes)) <= factors[1]
    assert 0.92 <= covered / judged <= 0.99


def test_the_forecast_goes_on_at_the_recent_pace(open_books):
    books = open_books(budgets=[{"tenant": "acme", "per": "day", "usd": 2}])
    now = datetime.now(UTC)
    for days_ago, cost_usd in ((40, 1000), (3, 30), (0, 10)):
        books.sql(
            "INSERT INTO tierline.charges (tenant, kind, basis, cost_usd, capped_usd, incurred_at) "
            "VALUES ('acme', 'model', 'computed', %s, %s, %s)",
            *(cost_usd, cost_usd, now - timedelta(days=days_ago)),
        )
    [row] = books.sql("SELECT * FROM finance.budgets")
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    end = (midnight.replace(day=1) + timedelta(days=31)).replace(day=1)
    actual_usd = 40 if now.day > 3 else 10
    pace = 40 / (now - midnight + timedelta(days=3)).total_seconds()
    assert (row["budget_usd"], row["actual_usd"]) == (2 * (end - timedelta(days=1)).day, actual_usd)
    forecast_usd = actual_usd + pace * (end - now).total_seconds()
    assert float(row["forecast_usd"]) == pytest.approx(forecast_usd, rel=1e-3)


def test_a_cap_that_refuses_calls_is_reached_though_money_is_left(open_books):
    caps = [("acme", "month", "0.05"), ("acme", "day", 5), ("bolt", "month", "0.05")]
    books = open_books(budgets=[{"tenant": t, "per": per, "usd": cap} for t, per, cap in caps])
    for _ in range(2):
        books.run(ask("hard", (22_000, 100)), tenant="acme")
    report = books.report("--of", "budgets")
    assert [row["reached"] for row in report["rows"]] == [False, True, False]
    assert report["rows"][1]["remaining_usd"] == "0.0052"
    [finding] = report["findings"]
    assert finding.startswith("The cap on tenant acme was reached in 20")


def test_a_review_names_cost_that_fell_with_quality_or_rose_for_nothing(open_books):
    books = open_books()
    months = {1: (10, 40), 2: (2, 22), 3: (6, 22), 4: (6, 23), 5: (3, 40), 6: (3, 0)}
    for month, (tools, resolved) in months.items():
        for number in range(40):
            task = books.run(at=f"2026-0{month}-15T12:00Z", resolved=number < resolved)
            books.outcome(task, human_minutes=tools)
    report = books.report("--review")
    assert [row["verdict"] for row in report["rows"]] == [
        None,
        "cost fell with quality",
        "cost rose for nothing",
        "no clear change",
        "cost fell, quality rose",
        "quality fell",
    ]
    assert report["findings"][0] == (
        "2026-02: cost per resolved task fell 64%, but quality fell too, from 100.0% to 55.0%."
    )
    assert "rose 200% for nothing" in books.cli("report", "--review").stdout


def test_every_relation_and_column_has_a_comment(books):
    assert not books.sql(
        """
        SELECT relname, attname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
        WHERE relnamespace = 'finance'::regnamespace AND attnum > 0
          AND (col_description(c.oid, attnum) IS NULL OR obj_description(c.oid) IS NULL)
        """
    )


def test_the_finance_role_reads_every_relation_and_nothing_else(books):
    url = books.cli("finance-role", "Ana.Lyst").stdout.strip()
    views = books.sql("SELECT viewname FROM pg_views WHERE schemaname = 'finance'")
    with psycopg.connect(url, autocommit=True) as analyst:
        for name in (view["viewname"] for view in views):
            rows = analyst.execute(f"SELECT * FROM {name}").fetchall()
            assert len(rows) == books.value(f"SELECT count(*) FROM finance.{name}")
            assert "rejected_by" not in str(rows)
        analyst.execute("SET default_transaction_read_only = off")
        for refused in (
            "SELECT request FROM tierline.steps",
            "SELECT tierline.task_unfolded()",
            "DELETE FROM finance.exchange_rates",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                analyst.execute(refused)
    assert "give --new-password" in books.cli("finance-role", "Ana.Lyst").stderr
    assert "for something else" in books.cli("finance-role", "tierline", "--new-password").stderr
    psycopg.connect(books.cli("finance-role", "Ana.Lyst", "--new-password").stdout.strip()).close()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(url)

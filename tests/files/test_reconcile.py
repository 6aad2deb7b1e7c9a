"""`tierline reconcile`, on a real ledger."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from tests.support import manual
from tests.support.books import Books, ask
from tests.support.ledgers import charge
from tierline.base.errors import InvalidRequest
from tierline.files.bills import ModelNames, model_in, read_bill
from tierline.files.reconciliation import pick_side, reconcile
from tierline.tables.table import TableOptions

HEADER = "day,model,cost\n"
ZONE = ZoneInfo("UTC")


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    """Shared, so each test has days of its own. January 2020 is closed."""
    with Books(shared_servers, tmp_path_factory.mktemp("books")) as books:
        charge(books, "2020-01-10 12:00Z", 1, tenant="acme")
        books.run(ask("reply"))
        assert books.cli("close", "2020-01").exit_code == 0
        yield books


def run(books, text, *flags, side=("--provider", "api.openai.com")):
    (books.folder / "bill.csv").write_text(text)
    return books.cli("reconcile", "bill.csv", *side, *flags)


def lines(books, text, *flags, fields="day model bill_usd ledger_usd status", **options):
    done = run(books, text, "--json", *flags, **options)
    assert done.exit_code == 0, done.stderr
    return [tuple(row[n] for n in fields.split()) for row in json.loads(done.stdout)["rows"]]


def posted(books, day):
    query = "SELECT * FROM tierline.charges WHERE task_id IS NULL AND incurred_at::date = %s"
    return books.sql(f"{query} ORDER BY id", day)


def test_the_example_in_the_docs(books):
    charge(books, "2020-03-02 00:00Z", 3)
    charge(books, "2020-03-02 23:59:59.999Z", 1, basis="estimated")
    charge(books, "2020-03-03 00:00Z", 2)
    charge(books, "2020-03-04 00:00Z", 9)
    file, command, printed = manual.blocks("finance/month-end", under="Reconcile a provider's bill")
    (books.folder / "bill.csv").write_text(file)
    done = books.cli(*shlex.split(command)[1:])
    assert re.sub("\u2500+", "", done.output).split() == printed.split()
    assert posted(books, "2020-03-02") == []


def test_the_names_in_the_docs_match_and_others_do_not():
    table = manual.read("reference/files", "Providers' bills").split("| In the file")[1]
    pairs = re.findall(r"^\| `(.+)` \| `(.+)` \|$", table.replace("\\|", "|"), re.M)
    others = ["gpt-4.1-mini", "gpt-4o-2024-08-06", "gpt-4.1-2025-04-14"]
    names = ModelNames([*others, *(ours for _, ours in pairs)], {"Mine, input": "gpt-4.1-mini"})
    assert len(pairs) == 6
    assert [names.for_bill(model_in(theirs)) for theirs, _ in pairs] == [o for _, o in pairs]
    assert names.for_ledger("gpt-4.1-2025-04-14") == "gpt-4.1"
    assert names.for_bill("mine") == "gpt-4.1-mini"
    for stranger in ("gpt-4o-2024-05-13", "gpt-4.1-nano", "gpt-1.4", "gpt-4"):
        assert names.for_bill(stranger) == stranger
    with pytest.raises(InvalidRequest, match=r"could be gpt-4o-2024-08-06 or .*; give --model"):
        names.for_bill("GPT-4o")


@pytest.mark.parametrize(
    "text",
    [
        "start_time,end_time,amount_value,amount_currency,line_item\n"
        '1583107200,1583193600,1.250000000000000000000000000000000,usd,"m-1, input"\n'
        '1583107200,1583193600,0E-6176,usd,"m-1, cached input"\n'
        '1583107200,1583193600,0.25,usd,"m-1,\u00a0output"\n1583193600,1583280000,,,\n',
        "usage_date_utc,model,token_type,cost_usd,list_price_usd\n2020-03-02,m-1,output,1.50,2\n",
        "generation_id,created_at,cost_total,cost_cache,model_permaslug\n"
        "a,2020-03-02 00:00:00.000,1,-0.1,m-1\nb,2020-03-02 23:59:59.900,0.5,,m-1\n",
        "date,meterName,costInBillingCurrency,costInUsd,billingCurrency\n"
        "2020-03-02,m-1 cached Inp glbl Tokens,1.38,1.5,EUR\n",
        "ChargePeriodStart,ChargePeriodEnd,BilledCost,BillingCurrency,ChargeDescription\n"
        "2020-03-02T23:00:00Z,2020-03-03T00:00:00Z,1.5,USD,m-1\n",
        "Invoice\n\nDay;Model;Cost\n02-Mar-20;m-1;2,00 $\n2020-03-02;m-1;(0,50)\nTotal;;1,50\n",
    ],
    ids=["openai", "anthropic", "openrouter", "azure", "focus", "by hand"],
)
def test_each_providers_layout(tmp_path, text):
    (tmp_path / "bill.csv").write_text(text)
    bill = read_bill(tmp_path / "bill.csv", TableOptions(), ZONE)
    assert (bill.costs_usd, bill.problems) == ({(date(2020, 3, 2), "m-1"): Decimal("1.5")}, [])


def test_a_difference_is_spread_exactly_and_posted_once(books):
    for tenant in ("a", "b", "c"):
        charge(books, "2020-04-01 05:00Z", 1, tenant=tenant)
    bill = HEADER + "2020-04-01,gpt-4.1,4\n"
    assert run(books, bill, "--post").stdout.endswith("Posted $1.00.\n")
    rows = posted(books, "2020-04-01")
    thirds = [("a", "0.333333333333"), ("b", "0.333333333334"), ("c", "0.333333333333")]
    assert [(row["tenant"], str(row["cost_usd"])) for row in rows] == thirds
    expected = {
        **{"kind": "correction", "basis": "reported", "machine": None, "capped_usd": None},
        **{"provider": "api.openai.com", "model": "gpt-4.1", "tier": "frontier"},
        **{"period": date(2020, 4, 1), "incurred_at": datetime(2020, 4, 1, 12, tzinfo=UTC)},
        "policy_version": books.value("SELECT policy_version FROM tierline.tasks"),
    }
    assert {name: rows[0][name] for name in expected} == expected
    again = lines(books, bill, "--post", fields="ledger_usd posted_before_usd status")
    assert again == [("4", "1", "equal")]
    run(books, HEADER + "2020-04-01,gpt-4.1,2.5\n", "--post")
    assert [row["cost_usd"] for row in posted(books, "2020-04-01")[3:]] == [Decimal("-0.5")] * 3
    assert books.report("--of", "chargeback", "--month", "2020-04")["total"]["cost_usd"] == "2.5"


def test_several_at_once_post_once_and_a_closed_month_passes_it_on(books, tmp_path):
    (tmp_path / "bill.csv").write_text(HEADER + "2020-01-10,gpt-4.1,1.5\n")
    bill = read_bill(tmp_path / "bill.csv", TableOptions(), ZONE)
    side = pick_side(books.database, None, "frontier")
    names = ModelNames(side.tiers_by_model, {})
    waiting = "SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database "
    waiting += "WHERE NOT granted AND datname = current_database()"
    # Inserts wait on this lock, so that every posting has begun before any can end.
    books.sql("SELECT pg_advisory_lock('tierline.closed_periods'::regclass::bigint)")
    with ThreadPoolExecutor() as pool:
        arguments = (books.database, bill, side, names, ZONE)
        started = [pool.submit(reconcile, *arguments, post=True) for _ in range(3)]
        while books.value(waiting) < 3 and not any(each.done() for each in started):
            books.sql("SELECT pg_sleep(0.01)")
        books.sql("SELECT pg_advisory_unlock_all()")
    assert sorted(each.result()[0].status for each in started) == ["equal", "equal", "posted"]
    [row] = posted(books, "2020-01-10")
    assert (row["tenant"], row["cost_usd"], row["period"]) == ("acme", 0.5, date(2020, 2, 1))


def test_doubtful_differences_are_shown_and_held_back(books):
    charge(books, "2020-05-02 12:00Z", 2)
    bill = HEADER + "2020-04-30,gpt-4.1,1\n2020-05-03,other,3\n2199-01-01,gpt-4.1,5\n"
    assert lines(books, bill, "--post", "--ignore", "other")[:3] == [
        ("2020-04-30", "gpt-4.1", "1", None, "posted"),
        ("2020-05-02", "gpt-4.1", None, "2", "missing"),
        ("2020-05-03", "other", "3", None, "ignored"),
    ]
    assert [(r["tenant"], r["tier"]) for r in posted(books, "2020-04-30")] == [(None, "frontier")]
    assert posted(books, "2020-05-02") == posted(books, "2020-05-03") == []
    bill = HEADER + "2020-04-30,gpt-4.1,1\n2020-05-03,other,3\n"
    flags = ("--post", "--include", "missing", "--include", "unused")
    assert lines(books, bill, *flags, fields="status") == [("equal",), ("posted",), ("posted",)]
    # What was posted under the provider's name still counts once that is matched.
    assert lines(books, bill, "--post", "--model", "other=gpt-4.1") == [
        ("2020-04-30", "gpt-4.1", "1", "1", "equal"),
        ("2020-05-02", "gpt-4.1", None, "0", "equal"),
        ("2020-05-03", "gpt-4.1", "3", "3", "equal"),
    ]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("gpt-5.6-sol", "gpt-5.6-sol, cache writes"),
        ("gpt-5.6-sol", "gpt-5.6-sol, input_tokens"),
        ("gpt-5.6-sol", "gpt-5.6-sol, cached input, long context"),
        ("gpt-5.6-sol", "priority | gpt-5.6-sol, output"),
        ("gpt-4.1", "Batch API | gpt-4.1-2025-04-14, input"),
        ("gpt-audio", "flex | gpt-audio-2025-08-28 audio, input"),
        ("ft:gpt-4.1-2025-04-14:acme::A1b2", "ft-gpt-4.1-2025-04-14, output"),
        ("gpt-4.1", "gpt 4.1 Batch Outp Data Zone Tokens"),
        ("gpt-4.1", "gpt-4.1-ccchd-inp-regnl Tokens"),
        ("gpt-5-mini", "GPT 5 Mini cchd Inpt Glbl 1M Tokens"),
        ("gpt-5-mini", "5 mini pp outpt DZone 1M Tokens"),
        ("gpt-5.6-sol", "5.6 sol LongCo Cd Wr Std Gl 1M Tokens"),
        ("gpt-5.6-sol", "5.6-sol ShortCo Opt PP DZ"),
        ("gpt-5.6-sol", "GPT 5.6 Sol short context cache writes input Global"),
        ("grok-4.6", "4.6 Cached Glbl Tokens"),
        ("text-embedding-3-small", "text-embedding-3-small-glbl Tokens"),
        ("facebook/opt-125m", "facebook/opt-125m"),
        (None, "evals | gpt-4.1, input"),
        (None, "gpt-4.1, training"),
        (None, "5.6 sol pro Inp Gl 1M Tokens"),
        (None, "web search tool calls"),
    ],
)
def test_line_items_and_meters(ours, theirs):
    used = {"gpt-4.1", "gpt-5", "gpt-5-mini", "gpt-5.6-sol", ours or "gpt-5"}
    found = ModelNames(used, {}).for_bill(model_in(theirs))
    assert (found if found in used else None) == ours


def test_an_equal_bill_posts_nothing_whatever_its_line_items(books):
    charge(books, "2020-09-01 12:00Z", 2, model="gpt-5.6-sol")
    items = ("gpt-5.6-sol, input", "gpt-5.6-sol, cache writes", "flex | gpt-5.6-sol, output")
    bill = "day,model,line_item,cost\n2020-09-01,gpt-5.6-sol,,0.5\n"
    bill += "".join(f'2020-09-01,,"{item}",0.5\n' for item in items)
    assert lines(books, bill, "--post") == [("2020-09-01", "gpt-5.6-sol", "2", "2", "equal")]


def test_an_unexplained_line_stops_its_month_until_it_is_explained(books):
    for day in ("2020-10-30", "2020-10-31", "2020-11-01"):
        charge(books, f"{day} 12:00Z", 10)
    bill = HEADER + "2020-10-30,gpt-4.1,9\n2020-10-30,Lookups,1\n2020-10-31,gpt-4.1,11\n"
    bill += "2020-10-31,LRS Data Stored,4\n2020-11-01,gpt-4.1,12\n2020-11-01,free,0\n"

    def statuses(*flags):
        return " ".join(s for [s] in lines(books, bill, "--post", *flags, fields="status"))

    assert statuses() == "unused blocked unused blocked equal posted"
    said = run(books, bill, "--post").stdout
    assert "'LRS Data Stored', 'Lookups'" in said and "Nothing is posted for 2020-10" in said
    assert statuses("--model", "lookups=gpt-4.1") == "equal unused blocked equal equal"
    assert posted(books, "2020-10-30") == posted(books, "2020-10-31") == []
    explained = ("--model", "lookups=gpt-4.1", "--ignore", "*")
    assert statuses(*explained) == "equal ignored posted equal equal"
    assert [row["cost_usd"] for row in posted(books, "2020-10-31")] == [1]


@pytest.mark.parametrize(
    ("day", "columns", "cells", "status"),
    [
        (1, "day,cost", "{},9", "posted"),
        (2, "day,cost", "{},6", "partial"),
        (3, "day,cost", "{},0", "partial"),
        (4, "day,end,cost", "{0}T00:00Z,{0}T12:00Z,9", "partial"),
        (5, "created_at,cost", "{}T08:00:01Z,9", "partial"),
        (6, "day,quantity,quantity_unit,cost", "{},1980.0,tokens,9", "partial"),
        (7, "day,quantity,quantity_unit,cost", "{},2200.0,tokens,5", "posted"),
    ],
    ids=["discount", "one project", "prepaid", "hours", "requests", "fewer tokens", "all tokens"],
)
def test_a_bill_for_part_of_the_spend_credits_none_of_it(books, day, columns, cells, status):
    day = f"2020-12-{day:02}"
    charge(books, f"{day} 08:00Z", 9)
    charge(books, f"{day} 20:00Z", 1)
    bill = f"model,{columns}\ngpt-4.1,{cells.format(day)}\n"
    assert lines(books, bill, "--post", fields="status") == [(status,)]
    assert bool(posted(books, day)) == (status == "posted")
    if status == "partial":
        assert lines(books, bill, "--post", "--include", status, fields="status") == [("posted",)]


def test_a_credit_goes_first_to_those_whose_charges_were_guesses(books):
    charge(books, "2021-01-04 08:00Z", 4, tenant="sure")
    charge(books, "2021-01-04 09:00Z", 6, tenant="timed-out", basis="estimated")
    run(books, HEADER + "2021-01-04,gpt-4.1,4\n", "--post")
    assert [(r["tenant"], r["cost_usd"]) for r in posted(books, "2021-01-04")] == [
        ("timed-out", -6)
    ]


def test_calls_that_are_billed_on_the_next_day_do_not_count_twice(books):
    charge(books, "2021-05-04 23:00Z", 10)
    bill = HEADER + "2021-05-04,gpt-4.1,4\n2021-05-05,gpt-4.1,6\n"
    assert lines(books, bill, "--post", fields="status") == [("partial",)] * 2
    assert (
        lines(books, bill, "--post", "--include", "partial", fields="status") == [("posted",)] * 2
    )


def test_a_wildcard_ignores_no_line_that_names_a_model_of_the_ledger(books):
    charge(books, "2021-06-04 12:00Z", 10)
    bill = HEADER + '2021-06-04,gpt-4.1,8\n2021-06-04,"evals | gpt-4.1, input",2\n'
    run(books, bill, "--post", "--ignore", "*")
    assert posted(books, "2021-06-04") == []


def test_a_day_that_has_not_ended(books):
    # A zone in which it is about noon, so that the day cannot end during the test.
    zone = ZoneInfo(f"Etc/GMT{datetime.now(UTC).hour - 12:+d}")
    bill = HEADER + f"{datetime.now(zone):%Y-%m-%d},small,1\n2199-01-01,small,5\n"
    options = {"fields": "ledger_usd status", "side": ("--tier", "cheap", "--timezone", zone.key)}
    assert lines(books, bill, "--post", **options) == [("0.00014", "open-day"), (None, "open-day")]
    asked = lines(books, bill, "--post", "--include", "open-day", **options)
    assert asked == [("0.00014", "posted"), (None, "open-day")]


def test_the_providers_days_and_what_is_uncertain(books):
    task_id = books.submit()
    lost = charge(books, "2020-06-02 06:59Z", 5, task_id, basis="estimated")
    charge(books, "2020-06-02 06:59Z", -4, task_id, kind="correction", corrects_id=lost)
    charge(books, "2020-06-02 07:00Z", 2, basis="estimated")
    charge(books, "2020-06-02 08:00Z", None, basis="unpriced")
    charge(books, "2020-06-02 08:00Z", 7, kind="hardware", machine="gpu")
    bill = HEADER + "2020-06-01,gpt-4.1,1\n2020-06-03T01:00Z,gpt-4.1,3\n"
    fields = "day ledger_usd difference_usd estimated_usd unpriced_charges"
    assert lines(books, bill, "--timezone", "America/Los_Angeles", fields=fields) == [
        ("2020-06-01", "1", "0", "0", 0),
        ("2020-06-02", "2", "1", "2", 1),
    ]


def test_a_file_with_a_bad_row_never_posts(books):
    bill = "day,end,model,cost\n2020-07-01,,gpt-4.1,1\n2020-07-01,,gpt-4.1,lots\n"
    bill += "2020-07-01,2020-08-01,gpt-4.1,1\n2020-07-01,,gpt-4.1,\n2020-07-01,,gpt-4.1,1e50\n"
    done = run(books, bill, "--post")
    assert done.exit_code == 1 and "Bad rows: 4. Nothing is posted" in done.stdout
    for said in (":3: cost: 'lots'", ":4: the row runs past", ":5: 'cost' is empty", "too large"):
        assert said in done.stderr
    assert posted(books, "2020-07-01") == []


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("day,model,cost,currency\n2020-08-01,m,1,EUR\n", "--tier cheap", "the cost is in 'EUR'"),
        ("day,model,Cost (EUR)\n2020-08-01,m,1\n", "--column cost=Cost(EUR)", "is in 'EUR'"),
        ("day,model,costInBillingCurrency\n2020-08-01,m,1\n", "", "which currency"),
        ("day,cost\n2020-08-01,1\n", "--tier cheap", "--column model=HEADER"),
        (HEADER + "01/02/2020,m,1\n", "--tier cheap", "give --dates dmy or --dates mdy"),
        (None, "", "api.openai.com, small.invalid; say whose bill this is with --provider"),
        (None, "--provider api.openai.org", "did you mean 'api.openai.com'?"),
        (None, "--tier cheap --model m=smal", "did you mean 'small'?"),
        (None, "--timezone PST", "'PST' is not a time zone"),
    ],
)
def test_refusals(books, text, flags, said):
    done = run(books, text or HEADER + "2020-08-01,m,1\n", "--post", side=flags.split())
    assert done.exit_code == 1 and said in done.stderr


def test_the_only_provider_is_inferred_and_tiers_that_share_a_model_are_named(open_books):
    books, bill = open_books(), HEADER + "2020-03-02,gpt-4.1,6\n"
    assert "no charges by the token" in run(books, bill, side=()).stderr
    charge(books, "2020-03-02 12:00Z", 1)
    charge(books, "2020-03-02 12:00Z", 2, tier="judge")
    of_one_tier = run(books, bill, "--post", side=("--tier", "frontier"))
    assert "same models there: judge." in of_one_tier.stdout
    assert posted(books, "2020-03-02") == []
    assert run(books, bill, "--post", side=()).exit_code == 0
    by_tier = {row["tier"]: row["cost_usd"] for row in posted(books, "2020-03-02")}
    assert by_tier == {"frontier": 1, "judge": 2}

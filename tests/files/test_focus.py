"""The FOCUS export, against the chargeback and the FinOps Foundation's validator."""

import csv
import io
import json
from collections import Counter
from decimal import Decimal

import pytest

from tests.files.focus_validator import validate
from tests.ingest.spans import Trace, send
from tests.support.books import Books, api_tier
from tests.support.ledgers import HOSTILE, fill_with_every_kind
from tests.support.model_server import PRICE


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    with Books(shared_servers, tmp_path_factory.mktemp("books")) as books:
        fill_with_every_kind(books)
        yield books


def exported(books, *flags):
    done = books.cli("export", "--format", "focus", "-o", "-", *flags)
    assert done.exit_code == 0, done.stderr
    return list(csv.DictReader(io.StringIO(done.stdout))), done.stderr


def test_billed_cost_is_the_chargeback_and_unpriced_is_not_zero(books):
    rows, said = exported(books)
    billed = Counter()
    for row in rows:
        tags = json.loads(row["Tags"] or "{}")
        key = (row["x_Period"], tags.get("tenant"), tags.get("feature"), row["x_Kind"])
        billed[key] += Decimal(row["BilledCost"])
    chargeback = books.sql("SELECT * FROM finance.chargeback WHERE cost_usd IS NOT NULL")
    assert dict(billed) == {
        (f"{r['period']:%Y-%m}", r["tenant"], r["feature"], r["kind"]): r["cost_usd"]
        for r in chargeback
    }
    assert {key[3] for key in billed} == {
        "model",
        "hardware",
        "tool",
        "human",
        "idle",
        "correction",
    }
    assert HOSTILE in {key[2] for key in billed}
    assert not any(";=" in cell or cell.startswith("=") for row in rows for cell in row.values())
    assert len(rows) == books.value("SELECT count(*) FROM finance.charges") - 1
    assert "Unpriced charges left out: 1." in said


def test_only_what_changes_a_closed_month_is_classed_a_correction(books):
    rows, _ = exported(books)
    names = ("x_Kind", "ChargeCategory", "ChargeClass", "BilledCost", "PricingQuantity")
    assert [tuple(row[name] for name in names) for row in rows[:4]] == [
        ("model", "Usage", "", "2.5", "1100"),
        ("correction", "Usage", "", "-0.25", "-40"),
        ("correction", "Adjustment", "Correction", "0.1", ""),
        ("human", "Usage", "Correction", "3", "0.1"),
    ]
    [late], _ = exported(books, "--month", "2020-04")
    # Berlin's clocks went forward between the two.
    assert [late[f"{p}Period{end}"] for p in ("Charge", "Billing") for end in ("Start", "End")] == [
        *("2020-03-09T23:00:00Z", "2020-03-10T23:00:00Z"),
        *("2020-03-31T22:00:00Z", "2020-04-30T22:00:00Z"),
    ]
    hours = sum(Decimal(row["ConsumedQuantity"]) for row in rows if row["x_Machine"])
    billed_hours = books.value("SELECT sum(instance_hours) FROM finance.utilisation")
    assert hours == pytest.approx(billed_hours)


def test_what_was_priced_later_or_taken_back_counts_as_in_the_reports(open_books):
    books, trace = open_books(human_usd_per_hour=None), Trace()
    task_id = books.run()
    books.outcome(task_id, id="call", human_minutes=30)
    trace.chat(model="unlisted")
    send(books, trace.spans)
    assert "Unpriced charges left out: 2." in exported(books)[1]

    tiers = {name: api_tier("unlisted", PRICE) for name in ("cheap", "frontier")}
    books.configure(human_usd_per_hour=40, tiers=tiers)
    send(books, trace.spans)
    books.outcome(task_id, id="call", human_minutes=3, replace=True)
    rows, said = exported(books)
    used = Counter()
    for row in rows:
        used[row["ConsumedUnit"]] += Decimal(row["ConsumedQuantity"])
    assert used == {"Hours": Decimal("0.05"), "Tokens": 1100}
    assert books.report("--of", "chargeback")["total"]["unpriced_charges"] == 0
    assert said == f"Exported charges: {len(rows)}, for $2.00.\n"
    assert "Unpriced" not in books.cli("export", "-o", "-", "--of", "charges").stderr


@pytest.mark.timeout(900)
def test_the_validator_fails_it_only_by_its_own_faults(books, tmp_path):
    assert books.cli("export", "-o", tmp_path / "all.focus.csv").exit_code == 0
    results, rules = validate(tmp_path / "all.focus.csv", tmp_path)
    failed = {rule: count for rule, (result, count) in results.items() if result == "FAIL"}
    parents = {f"ConsumedQuantity-C-00{n}-C" for n in (0, 3, 4, 5)}
    parents |= {"SubAccountId-C-000-C", "SubAccountName-C-000-C"}
    rows, _ = exported(books)
    not_ascii = sum(not row["SubAccountId"].isascii() for row in rows)
    assert {rule: count for rule, count in failed.items() if rule not in parents} == {
        "InvoiceId-C-005-C": len(rows),
        "ConsumedQuantity-C-006-C": sum(row["ChargeCategory"] == "Adjustment" for row in rows),
        "SubAccountId-C-002-M": not_ascii,
        "SubAccountName-C-002-M": not_ascii,
    }
    counts = Counter(result for result, _ in results.values())
    assert counts == {"PASS": 159, "FAIL": 10, "SKIPPED": 409}

    def check(rule):
        return rules[rule]["ValidationCriteria"]

    # Of every row, one rule wants a null and the other forbids it.
    null, not_null = check("InvoiceId-C-004-C"), check("InvoiceId-C-005-C")
    assert null["Condition"] == not_null["Condition"] == {}
    assert null["Requirement"] | {"CheckFunction": "CheckNotValue"} == not_null["Requirement"]
    assert results["InvoiceId-C-000-O"] == ("PASS", 0)
    # Its condition is the opposite of its words.
    inverted = check("ConsumedQuantity-C-006-C")
    assert inverted["MustSatisfy"].endswith('when ChargeClass is not "Correction".')
    assert list(inverted["Condition"].values()) == ["CheckValue", "ChargeClass", "Correction"]
    # Only the validator's code asks for ASCII.
    assert "ascii" not in json.dumps(rules).lower()

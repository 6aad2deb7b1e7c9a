import json
import re

import pytest

from tests.support import manual

HEADER = "month,currency,per_usd\n"


@pytest.fixture(autouse=True)
def no_rates(database):
    yield
    database.rows("UPDATE tierline.settings SET closed_through = NULL")
    database.rows("DELETE FROM tierline.exchange_rates")


@pytest.fixture
def listed(tierline):
    def listed():
        rates = json.loads(tierline("rates", "list", "--json").stdout)
        return [tuple(rate.values()) for rate in rates]

    return listed


def test_the_example_in_the_docs_and_the_same_saved_another_way(tierline, listed):
    file, _, printed = manual.blocks("finance/month-end", under="Show another currency")
    assert tierline("rates", "import", file=file).output == printed
    other = "Period;CCY;Rate\nMar 2026;jpy;149,50\n31.03.2026;EUR;0,920\n"
    assert tierline("rates", "import", file=other).output == "0 added, 2 unchanged.\n"
    assert listed() == [("2026-03", "EUR", "0.92", False), ("2026-03", "JPY", "149.5", False)]
    assert re.search(r"2026-03 +JPY +149\.5", tierline("rates", "list").stdout)


def test_a_rate_is_replaced_unless_its_month_is_closed(tierline, database, listed):
    tierline("rates", "import", file=HEADER + "2026-02,EUR,0.9\n2026-03,EUR,0.92\n")
    database.rows("UPDATE tierline.settings SET closed_through = '2026-02-01'")
    before = listed()
    file = HEADER + "2026-02,EUR,0.8\n2026-03,EUR,0.93\n2026-02,GBP,0.7\n"
    dry = tierline("rates", "import", "--dry-run", file=file)
    assert listed() == before
    for result in (dry, tierline("rates", "import", file=file)):
        assert result.exit_code == 1
        assert "in.csv:2: 2026-02 is closed, with EUR at 0.9;" in result.stderr
        assert "2026-03: 1 USD = 0.93 EUR, in place of 0.92\n" in result.stdout
        assert "1 added, 1 replaced, 1 refused." in result.stdout
    assert listed() == [
        ("2026-02", "EUR", "0.9", True),
        ("2026-03", "EUR", "0.93", False),
        ("2026-02", "GBP", "0.7", True),
    ]


def test_bad_rows_are_named_and_lose_no_other(tierline, listed):
    says = {
        "2026-03,EUR,0.92": "lines 2, 3 give different rates for EUR in 2026-03",
        "Mar 2026,eur,0.93": "lines 2, 3 give different rates",
        "2026-03,Euro,1": "ISO code",
        "2026-03,CHF,0": "not above zero",
        "2026-03,USD,1.08": "one US dollar is 1 USD",
        "2026-03,SEK,": "'per_usd' is empty",
    }
    file = HEADER + "\n".join([*says, "2026-03,GBP,0.7", "2026-03,GBP,0.70"])
    *refused, added, repeated = json.loads(tierline("rates", "import", "--json", file=file).stdout)[
        "rows"
    ]
    for row, words in zip(refused, says.values(), strict=True):
        assert words in row["problem"]
    assert (added["status"], repeated["status"]) == ("added", "unchanged")
    assert listed() == [("2026-03", "GBP", "0.7", False)]


def test_rows_that_share_a_line_are_still_compared(tierline, listed):
    rows = [{"month": "2026-03", "currency": "EUR", "per_usd": rate} for rate in (0.92, 0.93)]
    done = tierline("rates", "import", file=json.dumps(rows), name="in.json")
    assert "give different rates for EUR" in done.stderr
    assert listed() == []

"""Postgres must read the config's `timezone` as Python does."""

from contextlib import closing
from datetime import date, datetime
from zoneinfo import ZoneInfo, available_timezones

import pytest

from tests.upgrade.dumps import dump_of, load
from tierline import ConfigError
from tierline.db.database import Database
from tierline.db.migrate import migrate
from tierline.ledger.bookkeeping import adopt_prices


def month_of(books, at):
    query = """INSERT INTO tierline.charges (kind, basis, cost_usd, incurred_at)
               VALUES ('correction', 'reported', 1, %s) RETURNING incurred_period"""
    return books.value(query, at)


def test_a_zone_named_like_an_abbreviation_keeps_its_summer_time(books):
    abbreviations = {row["abbrev"] for row in books.sql("SELECT abbrev FROM pg_timezone_abbrevs")}
    names = {name for name in available_timezones() if name.upper() in abbreviations}
    assert "CET" in names
    for name in [*names, "EST5EDT", "Etc/GMT+2", "Europe/Berlin"]:
        books.configure(timezone=name)
        for month in (2, 8):
            first = datetime(2026, month, 1, 0, 0, 10, tzinfo=ZoneInfo(name))
            last = datetime(2026, month, 1, tzinfo=ZoneInfo(name)) - first.resolution
            months = [month_of(books, first), month_of(books, last)]
            assert months == [date(2026, month, 1), date(2026, month - 1, 1)], name


def test_a_zone_that_postgres_reads_otherwise_is_refused(books, monkeypatch):
    # As on a host whose own zone, or whose tzdata, is not the database server's.
    monkeypatch.setattr("tierline.ledger.bookkeeping.ZoneInfo", lambda _: ZoneInfo("Asia/Tokyo"))
    with pytest.raises(ConfigError, match=r"Postgres .* 'Europe/Berlin'"):
        books.configure(timezone="Europe/Berlin")
    unknown = books.config.model_copy(update={"timezone": "Mars/Olympus"})
    with pytest.raises(ConfigError, match=r"Postgres .* 'Mars/Olympus'"):
        adopt_prices(books.database, unknown)
    assert books.value("SELECT tierline.timezone()") == "UTC"


def test_an_upgrade_mends_a_stored_zone(shared_servers):
    url = load(shared_servers, dump_of("0002") + "UPDATE tierline.settings SET timezone = 'CET';")
    with closing(Database(url)) as database:
        migrate(database)
        day = "SELECT ('2026-07-31 22:00:10Z'::timestamptz AT TIME ZONE tierline.timezone())::date"
        assert database.value(day) == date(2026, 8, 1)

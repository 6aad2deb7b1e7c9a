"""Keeps the books up to date, and closes months. Any number of processes may do it at once."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from tierline.base.durations import last_day_of
from tierline.base.errors import ConfigError, Conflict, InvalidRequest
from tierline.config.model import Config
from tierline.config.prices import Price
from tierline.db.database import Database, record
from tierline.db.queries import Row
from tierline.ledger.hardware import adopt_machines, local_today, post_hardware
from tierline.ledger.outcomes import price_unpriced_minutes

_CHANGES_PER_FOLD = 5000
_SILENT_TASKS_AT_ONCE = 200
_CLOSED = "SELECT * FROM finance.closed_periods WHERE period = :month"


def adopt_prices(database: Database, config: Config) -> None:
    """Tell SQL the time zone and the prices that the finance relations use."""
    _adopt_timezone(database, config.timezone)
    adopt_machines(database, config)
    rates = [
        {"from": rate.first_day, "usd_per_hour": rate.usd_per_hour}
        for rate in config.human_usd_per_hour or []
    ]
    database.rows("UPDATE tierline.settings SET human_rates = :rates", rates=record(rates))
    price_unpriced_minutes(database, config)
    database.rows(
        """
        WITH given AS (
            SELECT * FROM jsonb_populate_recordset(NULL::tierline.token_prices, :prices)),
        named AS (UPDATE tierline.settings SET baseline_tier = :baseline),
        dropped AS (
            DELETE FROM tierline.token_prices
            WHERE (tier, days) NOT IN (SELECT tier, days FROM given))
        INSERT INTO tierline.token_prices SELECT * FROM given ORDER BY tier, days
        ON CONFLICT (tier, days) DO UPDATE SET
            input_usd_per_mtok = excluded.input_usd_per_mtok,
            cached_input_usd_per_mtok = excluded.cached_input_usd_per_mtok,
            output_usd_per_mtok = excluded.output_usd_per_mtok
        """,
        prices=record(_token_prices(config)),
        baseline=config.baseline,
    )


def _adopt_timezone(database: Database, name: str) -> None:
    """Postgres has its own list of zones, and both it and Python say on which day a thing falls."""
    zone = database.call("unabbreviated", zone=name)
    moments = [datetime.now(UTC) + timedelta(days=days) for days in (0, 120, 240)]
    expected = [moment.astimezone(ZoneInfo(name)).replace(tzinfo=None) for moment in moments]
    if database.call("local_times", zone=zone, moments=moments) != expected:
        raise ConfigError(
            f"Postgres does not read the timezone '{name}' as this host does; "
            "write a city's name, such as Europe/Berlin, or update tzdata on both"
        )
    database.call("set_timezone", zone=zone)


def _token_prices(config: Config) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for name, tier in config.tiers.items():
        if tier.is_hardware:
            continue
        prices: list[Price] = tier.price or [tier.listing().price(datetime.now(UTC), 0, None)]
        edges: list[date | str | None] = ["", *(price.first_day for price in prices[1:]), ""]
        for price, first_day, until in zip(prices, edges, edges[1:], strict=False):
            rates = {kind: price.rate(kind) for kind in ("input", "cached_input", "output")}
            if rates["cached_input"] is None:
                rates["cached_input"] = rates["input"]
            columns = {f"{kind}_usd_per_mtok": usd for kind, usd in rates.items()}
            rows.append({"tier": name, "days": f"[{first_day},{until})", **columns})
    return rows


def fold_changes(database: Database) -> None:
    """Keeps the finance relations quick. They are exact with or without it."""
    while database.call("fold", most=_CHANGES_PER_FOLD) > _CHANGES_PER_FOLD / 2:
        pass


def resolve_silent_tasks(database: Database) -> None:
    while database.call("resolve_silent_tasks", most=_SILENT_TASKS_AT_ONCE):
        pass


def close_month(database: Database, month: date, *, early: bool) -> tuple[Row, bool]:
    """Its row of `finance.closed_periods`, and whether this call closed it."""
    today = local_today(database)
    if month > today:
        raise InvalidRequest(f"{month:%Y-%m} has not begun; close a month that has ended")
    if closed := database.row(_CLOSED, month=month):
        return closed, False
    if last_day_of(month) >= today and not early:
        raise InvalidRequest(
            f"{month:%Y-%m} has not ended, and a close cannot be undone; wait, "
            "or give --early to post the rest of it in the next month"
        )
    post_hardware(database, min(last_day_of(month), today))
    resolve_silent_tasks(database)
    # Charges wait while a month closes, so leave it little to add up.
    fold_changes(database)
    obstacle = database.call("close_period", period=month)
    if obstacle and obstacle < month:
        raise Conflict(f"{obstacle:%Y-%m} is still open, and months close in order; close it first")
    if not (closed := database.row(_CLOSED, month=month)):
        raise Conflict(f"{month:%Y-%m} has no charges, and a later month is closed; leave it")
    return closed, obstacle is None

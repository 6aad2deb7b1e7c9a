"""Monthly exchange rates, at which reports show a local currency."""

from dataclasses import asdict, dataclass
from datetime import date
from decimal import Decimal

from tierline.db.database import Database

# One statement, with the settings locked, so that a month cannot close between check and write.
_PUT = """
WITH settings AS MATERIALIZED (SELECT closed_through FROM tierline.settings FOR SHARE),
state AS (
    SELECT EXISTS (SELECT FROM settings WHERE closed_through >= :month) AS is_closed,
           (SELECT per_usd FROM tierline.exchange_rates
            WHERE month = :month AND currency = :currency) AS previous
), put AS (
    INSERT INTO tierline.exchange_rates AS rates (month, currency, per_usd)
    SELECT :month, :currency, trim_scale(:per_usd) WHERE NOT :dry_run
    ON CONFLICT (month, currency) DO UPDATE SET per_usd = excluded.per_usd
    WHERE rates.per_usd <> excluded.per_usd AND NOT (SELECT is_closed FROM state)
)
SELECT previous, is_closed FROM state
"""


@dataclass(frozen=True)
class Rate:
    month: date
    """Its first day."""
    currency: str
    per_usd: Decimal
    """Units of the currency for one US dollar."""

    def shown(self) -> dict[str, str]:
        per_usd = f"{self.per_usd.normalize():f}"
        return {"month": f"{self.month:%Y-%m}", "currency": self.currency, "per_usd": per_usd}


def put_rate(database: Database, rate: Rate, *, dry_run: bool) -> tuple[Decimal | None, bool]:
    """The rate that was there, and whether the month is closed, in which case that one stays."""
    [row] = database.rows(_PUT, **asdict(rate), dry_run=dry_run)
    return row["previous"], row["is_closed"]


def list_rates(database: Database) -> list[tuple[Rate, bool]]:
    """Each with whether its month is closed."""
    rows = database.rows(
        "SELECT month, currency, per_usd, "
        "EXISTS (SELECT FROM tierline.settings WHERE closed_through >= month) AS is_closed "
        "FROM tierline.exchange_rates ORDER BY currency, month"
    )
    return [(Rate(r["month"], r["currency"], r["per_usd"]), r["is_closed"]) for r in rows]

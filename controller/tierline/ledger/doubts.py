"""Why charges are estimated or unpriced, and releasing what caps keep for them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tierline.base.text import storable
from tierline.db.queries import Queries, Row

# A release locks its tasks and their caps, so each transaction is kept short.
_CALLS_AT_ONCE = 200
_NEWEST_DOUBTS = 2000
_DAY_STARTS = "CAST({} AS timestamp) AT TIME ZONE tierline.timezone()"
_CONDITIONS = {
    "since": "incurred_at >= " + _DAY_STARTS.format("CAST(:since AS date)"),
    "until": "incurred_at < " + _DAY_STARTS.format("CAST(:until AS date) + 1"),
}


def _charges_in(scope: Mapping[str, Any]) -> str:
    """A condition on columns, and on the days `since` and `until`. None leaves one open."""
    given = (name for name, value in scope.items() if value is not None)
    return " AND ".join(_CONDITIONS.get(name, f"{name} = :{name}") for name in given) or "true"


def commonest_doubts(database: Queries, **scope: Any) -> list[str]:
    """The reasons among the newest charges in doubt."""
    query = f"""
        SELECT doubt FROM tierline.doubts WHERE row_id IN (
            SELECT id FROM tierline.charges
            WHERE basis IN ('estimated', 'unpriced') AND {_charges_in(scope)}
            ORDER BY incurred_at DESC LIMIT {_NEWEST_DOUBTS}) ORDER BY doubt
    """
    counts = Counter(row["doubt"] for row in database.rows(query, **scope))
    return [doubt for doubt, _ in counts.most_common()]


@dataclass
class Release:
    calls: int = 0
    freed_usd: Decimal = Decimal(0)
    credited_usd: Decimal = Decimal(0)


def find_releasable(database: Queries, **scope: Any) -> list[Row]:
    """Oldest first."""
    query = f"SELECT * FROM tierline.releasable WHERE {_charges_in(scope)} ORDER BY charge_id"
    return database.rows(query, **scope)


def release(
    database: Queries, calls: Sequence[Row], *, is_unbilled: bool, note: str | None
) -> Release:
    done = Release()
    for start in range(0, len(calls), _CALLS_AT_ONCE):
        batch = calls[start : start + _CALLS_AT_ONCE]
        answer = database.call(
            "release_doubts",
            task_ids=[call["task_id"] for call in batch],
            charge_ids=[call["charge_id"] for call in batch],
            is_unbilled=is_unbilled,
            note=note and storable(note),
        )
        done.calls += answer["calls"]
        done.freed_usd += Decimal(answer["freed_usd"])
        done.credited_usd += Decimal(answer["credited_usd"])
    return done

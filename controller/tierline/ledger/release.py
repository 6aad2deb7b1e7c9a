"""Releases what caps keep for calls whose cost is not known."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tierline.base.text import storable
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.ledger.doubts import charges_in

# A release locks its tasks and their caps, so each transaction is kept short.
_CALLS_AT_ONCE = 200


@dataclass
class Release:
    calls: int = 0
    freed_usd: Decimal = Decimal(0)
    credited_usd: Decimal = Decimal(0)


def find_releasable(database: Database, **scope: Any) -> list[Row]:
    """Oldest first."""
    query = f"SELECT * FROM tierline.releasable WHERE {charges_in(scope)} ORDER BY charge_id"
    return database.rows(query, **scope)


def release(
    database: Database, calls: Sequence[Row], *, is_unbilled: bool, note: str | None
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

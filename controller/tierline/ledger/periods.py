"""Closing a month."""

from datetime import date

from tierline.base.durations import last_day_of
from tierline.base.errors import Conflict, InvalidRequest
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.ledger.bookkeeping import fold_changes, resolve_silent_tasks
from tierline.ledger.hardware import local_today, post_hardware


def close_month(database: Database, month: date, *, early: bool) -> tuple[Row, bool]:
    """Its row of `finance.closed_periods`, and whether this call closed it."""
    today = local_today(database)
    if month > today:
        raise InvalidRequest(f"{month:%Y-%m} has not begun; close a month that has ended")
    if closed := _closed_row(database, month):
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
    if not (closed := _closed_row(database, month)):
        raise Conflict(f"{month:%Y-%m} has no charges, and a later month is closed; leave it")
    return closed, obstacle is None


def _closed_row(database: Database, month: date) -> Row | None:
    query = "SELECT * FROM finance.closed_periods WHERE period = :month"
    return next(iter(database.rows(query, month=month)), None)

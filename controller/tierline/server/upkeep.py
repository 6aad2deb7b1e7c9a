"""The API's share of the work on the books, which is all of it for a team that has no runner."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tierline.base.gc_tuning import collect_seldom
from tierline.base.periodic import repeat
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.ledger.bookkeeping import fold_changes
from tierline.ledger.hardware import local_today, post_hardware
from tierline.retention.expiry import expire
from tierline.tasks.leases import count_live_runners

_FOLD_S = 2
_CHORES_S = 30
# Between batches, so that a backlog leaves the database to the tasks most of the time.
_EXPIRY_PAUSE_S = 0.25
# So that calls which were running at midnight have been settled, and their spans have come.
_DAY_AND_A_BIT_S = 86_400 + 900


@contextmanager
def keeping_books(database: Database, config: Config) -> Iterator[None]:
    # Booking makes many short-lived objects, and by default each few hundred start a collection.
    collect_seldom()
    # A thread that has its answer from Postgres holds locks until it gets its turn.
    sys.setswitchinterval(0.001)
    until = threading.Event()

    def do_chores() -> None:
        # The wait comes first, since runners may be starting too.
        if not until.wait(_CHORES_S):
            do_runners_chores(database, config, until)

    repeat(fold_changes, _FOLD_S, until, database)
    repeat(do_chores, 0, until)
    try:
        yield
    finally:
        until.set()


def do_runners_chores(database: Database, config: Config, until: threading.Event) -> None:
    if count_live_runners(database):
        return
    expire_content(database, until)
    # Only a runner counts model workers, whose hours a day's bill needs.
    if not any(tier.is_billed_by_worker for tier in config.tiers.values()):
        post_hardware_to_yesterday(database)


def expire_content(database: Database, until: threading.Event) -> None:
    expire(database, pause=lambda: until.wait(_EXPIRY_PAUSE_S))


def post_hardware_to_yesterday(database: Database) -> None:
    post_hardware(database, local_today(database, ago_s=_DAY_AND_A_BIT_S))

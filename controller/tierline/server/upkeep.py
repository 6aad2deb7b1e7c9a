"""The API's share of the work on the books, which is all of it for a team that has no runner."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tierline.base.gc_tuning import collect_seldom
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.ledger.bookkeeping import fold_changes
from tierline.ledger.hardware import local_today, post_hardware
from tierline.retention.expiry import expire
from tierline.tasks.leases import count_live_runners

log = logging.getLogger(__name__)

_FOLD_S = 2
_CHORES_S = 30
_EXPIRY_PAUSE_S = 0.25
# So that the spans of calls which were running at midnight have come.
_DAY_AND_A_BIT_S = 86_400 + 900


@contextmanager
def keeping_books(database: Database, config: Config) -> Iterator[None]:
    # Booking makes many short-lived objects, and by default each few hundred start a collection.
    collect_seldom()
    # A thread that has its answer from Postgres holds locks until it gets its turn.
    sys.setswitchinterval(0.001)
    until = threading.Event()
    threading.Thread(target=_keep_books, args=(database, config, until), daemon=True).start()
    try:
        yield
    finally:
        until.set()


def _keep_books(database: Database, config: Config, until: threading.Event) -> None:
    last_problem = None
    chores_due_s = time.monotonic() + _CHORES_S
    while not until.wait(_FOLD_S):
        try:
            fold_changes(database)
            if time.monotonic() >= chores_due_s:
                chores_due_s = time.monotonic() + _CHORES_S
                do_runners_chores(database, config, until)
            last_problem = None
        except Exception as error:
            if str(error) != last_problem:
                log.warning("keeping the books failed: %s", error)
            last_problem = str(error)


def do_runners_chores(database: Database, config: Config, until: threading.Event) -> None:
    if count_live_runners(database):
        return
    expire(database, pause=lambda: until.wait(_EXPIRY_PAUSE_S))
    # Only a runner counts model workers, whose hours a day's bill needs.
    if not any(tier.is_billed_by_worker for tier in config.tiers.values()):
        post_hardware(database, local_today(database, ago_s=_DAY_AND_A_BIT_S))

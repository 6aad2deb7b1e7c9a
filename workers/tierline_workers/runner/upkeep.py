"""A runner's share of the background work. Every runner does it, and none depends on another."""

import threading
import time
from collections.abc import Mapping

from tierline.base.periodic import repeat
from tierline.canary.canaries import watch_canary
from tierline.config.model import Config
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.learning.trainer import Trainer
from tierline.ledger.bookkeeping import fold_changes, resolve_silent_tasks
from tierline.ledger.hardware import note_workers
from tierline.metrics.counting import Labels, count_observations, keep_starts
from tierline.project.project import Project
from tierline.retention.erasure import revoke_warm_prompts
from tierline.server.upkeep import expire_content, post_hardware_to_yesterday
from tierline.wire.model import Engine

_FOLD_S = 2
_LEARN_S = 1
_REST_PER_SECOND_OF_LEARNING = 2
_COUNT_WORKERS_S = 1
_POST_HARDWARE_S = 300
_EXPIRE_S = 10
_REVOKE_WARM_PROMPTS_S = 1


def keep_books(database: Database, broker: Broker, config: Config, until: threading.Event) -> None:
    pools = [name for name, tier in config.tiers.items() if tier.is_billed_by_worker]

    def fold() -> None:
        resolve_silent_tasks(database)
        fold_changes(database)

    def count_workers() -> None:
        for tier in pools:
            note_workers(database, tier, broker.pool(tier))

    def post_past_days() -> None:
        # Workers may have been alive through a night in which no runner was.
        count_workers()
        post_hardware_to_yesterday(database)

    def check_canary() -> None:
        while watch_canary(database) and not until.is_set():
            pass

    repeat(check_canary, _FOLD_S, until)
    repeat(expire_content, _EXPIRE_S, until, database, until)
    repeat(fold, _FOLD_S, until)
    repeat(post_past_days, _POST_HARDWARE_S, until)
    if any(not tier.is_learned for tier in config.worker_tiers.values()):
        repeat(revoke_warm_prompts, _REVOKE_WARM_PROMPTS_S, until, database, broker.redis)
    if pools:
        repeat(count_workers, _COUNT_WORKERS_S, until)


def keep_learning(
    database: Database, project: Project, engines: Mapping[str, Engine], until: threading.Event
) -> None:
    trainer = Trainer(project, database, engines)

    def learn() -> None:
        started_s = time.monotonic()
        if database.value("SELECT EXISTS (SELECT FROM tierline.learners)"):
            trainer.run_pending()
        until.wait((time.monotonic() - started_s) * _REST_PER_SECOND_OF_LEARNING)

    repeat(learn, _LEARN_S, until)


def keep_counters(
    database: Database, broker: Broker, project: Project, until: threading.Event
) -> None:
    """So that nothing piles up, whether or not anyone reads `/metrics`."""
    labels = Labels(project)

    def count() -> None:
        while count_observations(database, labels) and not until.is_set():
            pass
        keep_starts(database, broker)

    repeat(count, _FOLD_S, until)

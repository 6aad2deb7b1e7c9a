"""Takes the drafts of ended tasks out of Redis, and keeps calls in flight from adding to them."""

import logging
from collections.abc import Callable
from datetime import timedelta

from tierline.broker import BROKER_ERRORS, Broker
from tierline.drafts import LIFETIME_S, bar_drafts
from tierline.errors import ConfigError, Unavailable
from tierline.store.database import Database
from tierline.store.erasure import Scope

log = logging.getLogger(__name__)


def erase_drafts(database: Database, scope: Scope, find_broker: Callable[[], Broker]) -> None:
    """The broker is needed only if a call is in flight, or has just ended."""
    if not (scope.task_id or scope.is_tenant):
        return
    rows = database.rows(
        f"""
        SELECT a.id, extract(epoch FROM a.deadline_at - now()) AS left_s
        FROM tierline.tasks t JOIN tierline.attempts a ON a.task_id = t.id
        WHERE {"t.id = :task_id" if scope.task_id else "t.tenant = :tenant"}
          AND t.finished_at IS NOT NULL AND a.tier IS NOT NULL AND NOT a.is_outside
          AND (a.state IN ('open', 'lost') AND a.deadline_at > now() - :lifetime
               OR a.finished_at > now() - :lifetime)
        """,
        lifetime=timedelta(seconds=LIFETIME_S),
        **vars(scope),
    )
    if not rows:
        return
    try:
        bar_drafts(find_broker().redis, {str(row["id"]): row["left_s"] for row in rows})
    except (*BROKER_ERRORS, ConfigError, Unavailable) as error:
        log.warning(
            "cannot erase drafts from Redis (%s); each goes within %s s of its call's end",
            error,
            LIFETIME_S,
        )

"""Carries erasure and expiry past Postgres: to drafts, and to model workers' warm prompts."""

import logging
from collections.abc import Callable
from datetime import timedelta

from redis import Redis

from tierline.base.errors import ConfigError, Unavailable
from tierline.db.broker import BROKER_ERRORS, Broker
from tierline.db.database import Database
from tierline.retention import warm_prompts
from tierline.retention.erasure import Scope
from tierline.tasks.drafts import LIFETIME_S, bar_drafts

log = logging.getLogger(__name__)

_NO_REDIS = (*BROKER_ERRORS, ConfigError, Unavailable)


def erase_copies(database: Database, scope: Scope, find_broker: Callable[[], Broker]) -> None:
    """After an erasure or a cancellation. The broker is needed only if there was a recent call."""
    if scope.task_id or scope.is_tenant:
        _erase_drafts(database, scope, find_broker)
        _erase_warm_prompts(database, scope, find_broker)


def revoke_warm_prompts(database: Database, redis: Redis) -> None:
    """Those of attempts whose content is gone, or that a restored database does not know."""
    if attempt_ids := warm_prompts.all_permitted(redis):
        kept = database.rows(
            "SELECT a.id::text FROM tierline.attempts a JOIN tierline.tasks t ON t.id = a.task_id "
            "WHERE a.id = ANY (CAST(:ids AS uuid[])) AND t.content_gone_at IS NULL",
            ids=attempt_ids,
        )
        warm_prompts.revoke(redis, set(attempt_ids) - {row["id"] for row in kept})


def compact_redis(find_broker: Callable[[], Broker]) -> None:
    """Redis's append-only file has every submission by Celery message since its last rewrite."""
    try:
        redis = find_broker().redis
        if redis.info("persistence").get("aof_enabled"):
            redis.bgrewriteaof()
    except _NO_REDIS as error:
        log.warning("cannot have Redis rewrite its append-only file: %s", error)


def _erase_warm_prompts(
    database: Database, scope: Scope, find_broker: Callable[[], Broker]
) -> None:
    if not database.value(
        f"SELECT EXISTS (SELECT FROM {_attempts_in(scope)} AND t.content_gone_at IS NOT NULL "
        "AND a.provider = 'llama.cpp' AND a.deadline_at > now() - :lifetime)",
        lifetime=timedelta(seconds=warm_prompts.LIFETIME_S),
        **vars(scope),
    ):
        return
    try:
        revoke_warm_prompts(database, find_broker().redis)
    except _NO_REDIS as error:
        log.warning("cannot tell model workers to forget (%s); any runner does so in 1 s", error)


def _attempts_in(scope: Scope) -> str:
    return f"""
        tierline.tasks t JOIN tierline.attempts a ON a.task_id = t.id
        WHERE {"t.id = :task_id" if scope.task_id else "t.tenant = :tenant"}
          AND t.finished_at IS NOT NULL AND a.tier IS NOT NULL AND NOT a.is_outside"""


def _erase_drafts(database: Database, scope: Scope, find_broker: Callable[[], Broker]) -> None:
    rows = database.rows(
        f"""
        SELECT a.id, extract(epoch FROM a.deadline_at - now()) AS left_s
        FROM {_attempts_in(scope)}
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
    except _NO_REDIS as error:
        log.warning(
            "cannot erase drafts from Redis (%s); each goes within %s s of its call's end",
            error,
            LIFETIME_S,
        )

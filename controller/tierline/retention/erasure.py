"""Erases the content of a task or a tenant: in Postgres, in drafts and in warm prompts."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from uuid import UUID

from redis import Redis

from tierline.base.errors import ConfigError, Conflict, InvalidRequest, NotFound, Unavailable
from tierline.db.broker import BROKER_ERRORS, Broker
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.retention import warm_prompts
from tierline.tasks.drafts import LIFETIME_S, bar_drafts
from tierline.tasks.reading import no_such_task

_TASKS_AT_ONCE = 100
_IMPORTED = "tierline.examples WHERE task_id IS NULL AND tenant = :tenant"
_IN_SCOPE = "tenant = :tenant AND (CAST(:key AS text) IS NULL OR key = :key)"
log = logging.getLogger(__name__)

_NO_REDIS = (*BROKER_ERRORS, ConfigError, Unavailable)


@dataclass(frozen=True)
class Scope:
    """One task, with the refused messages that have its key; or such messages; or a tenant."""

    tenant: str
    key: str | None = None
    task_id: UUID | None = None

    @property
    def is_tenant(self) -> bool:
        return self.key is None and self.task_id is None

    @property
    def has_messages(self) -> bool:
        return self.is_tenant or self.key is not None


@dataclass
class Erasure:
    tasks: int = 0
    cancelled: int = 0
    refused_messages: int = 0
    imported_examples: int = 0
    unfinished: list[UUID] = field(default_factory=list)
    """Left as they were."""


def task_scope(database: Database, task_id: UUID) -> Scope:
    if task := database.row("SELECT tenant, key FROM tierline.tasks WHERE id = :id", id=task_id):
        return Scope(**task, task_id=task_id)
    raise no_such_task(task_id)


def key_scope(database: Database, key: str, tenant: str | None) -> Scope:
    rows = database.rows(
        """
        SELECT tenant, (array_agg(id) FILTER (WHERE id IS NOT NULL))[1] AS id FROM (
            SELECT tenant, id FROM tierline.tasks WHERE key = :key
            UNION ALL SELECT tenant, NULL FROM tierline.refused_messages WHERE key = :key) found
        WHERE tenant = coalesce(:tenant, tenant) GROUP BY tenant
        """,
        key=key,
        tenant=tenant,
    )
    if not rows:
        whose = f" in tenant '{tenant}'" if tenant else ""
        raise NotFound(f"there is no task with key '{key}'{whose}; `tierline list` shows them")
    if len(rows) > 1:
        raise InvalidRequest(f"several tenants have the key '{key}'; add --tenant")
    return Scope(rows[0]["tenant"], key, rows[0]["id"])


def tenant_scope(database: Database, tenant: str) -> Scope:
    """A mistyped name is an error, so that nobody takes it for an erasure."""
    if "\x00" in tenant or not database.value(
        "SELECT EXISTS (SELECT FROM tierline.tasks WHERE tenant = :tenant) "
        "OR EXISTS (SELECT FROM tierline.refused_messages WHERE tenant = :tenant) "
        f"OR EXISTS (SELECT FROM {_IMPORTED})",
        tenant=tenant,
    ):
        raise NotFound(f"tenant {tenant!r:.80} has no task; `tierline list` shows the tenants")
    return Scope(tenant)


def measure(database: Database, scope: Scope) -> Row:
    """What is there to erase: ended tasks, unfinished ones, and refused messages."""
    [counts] = database.rows(
        f"""
        SELECT count(finished_at) AS tasks, count(*) - count(finished_at) AS unfinished,
               (SELECT count(*) FROM tierline.refused_messages
                WHERE :has_messages AND message <> '' AND {_IN_SCOPE}) AS refused_messages,
               (SELECT count(*) FROM {_IMPORTED} AND :is_tenant) AS imported_examples
        FROM tierline.tasks WHERE {_tasks_in(scope)}
        """,
        has_messages=scope.has_messages,
        is_tenant=scope.is_tenant,
        **vars(scope),
    )
    return counts


def erase(database: Database, scope: Scope, *, cancel: bool) -> Erasure:
    """Raises Conflict for one task that is unfinished. A tenant's are listed in the result."""
    # Newest first, which is the order in which a redo and its original are locked.
    rows = database.rows(
        f"SELECT id FROM tierline.tasks WHERE {_tasks_in(scope)} ORDER BY submitted_at DESC",
        **vars(scope),
    )
    erasure = Erasure()
    for start in range(0, len(rows), _TASKS_AT_ONCE):
        for done in database.rows(
            "SELECT id, tierline.erase_task(id, :cancel) AS fate "
            "FROM unnest(CAST(:ids AS uuid[])) id",
            ids=[row["id"] for row in rows[start : start + _TASKS_AT_ONCE]],
            cancel=cancel,
        ):
            if done["fate"] == "unfinished":
                erasure.unfinished.append(done["id"])
            else:
                erasure.tasks += 1
                erasure.cancelled += done["fate"] == "cancelled"
    if erasure.unfinished and scope.task_id:
        raise still_needs_journal(scope.task_id)
    if scope.has_messages:
        erasure.refused_messages = database.call(
            "erase_refused_messages", tenant=scope.tenant, key=scope.key
        )
    if scope.is_tenant:
        gone = database.rows(f"DELETE FROM {_IMPORTED} RETURNING id", tenant=scope.tenant)
        erasure.imported_examples = len(gone)
    return erasure


def still_needs_journal(task_id: UUID) -> Conflict:
    return Conflict(
        f"task {task_id} has not ended, and needs its content to go on; "
        "wait for its end, or erase it with --cancel (cancel=true)"
    )


def _tasks_in(scope: Scope) -> str:
    return f"erased_at IS NULL AND {'id = :task_id' if scope.task_id else _IN_SCOPE}"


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

"""The connection pool, and calls to the SQL functions that are Tierline's transactions."""

import json
import logging
import os
import pwd
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import DeadlockDetected, IdleInTransactionSessionTimeout
from psycopg.pq import ExecStatus
from psycopg.types.json import Json, Jsonb
from pydantic_core import PydanticSerializationError, to_json
from sqlalchemy import create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, InvalidatePoolError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from tierline.base.backoff import backoff_s
from tierline.base.errors import InvalidRequest, Unavailable
from tierline.base.text import storable
from tierline.db.connections import (
    OUTAGES,
    cause_of,
    connection_settings,
    guard_password,
    not_a_url,
    unreachable,
)
from tierline.db.group_commit import GroupCommit
from tierline.db.queries import Connection, Queries, Row, Session

log = logging.getLogger(__name__)
T = TypeVar("T")

# Past this Postgres ends the session, so that a frozen process does not keep its locks.
_MOST_IDLE = "20s"
# psycopg counts this class among operational errors, but no wait would mend one.
_PAST_A_LIMIT = "54"
# Or a machine that is cut off would keep its locks for hours. They are set once connected, since a
# pooler refuses them as startup options.
_SERVER_PATIENCE = (
    "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5; "
    "SET tcp_user_timeout = 15000"
)
# A group takes its members' locks in no fixed order. It breaks up long before Postgres would look
# for a deadlock, and so never makes another transaction the victim of one.
_GIVE_WAY = "set_config('lock_timeout', '50ms', true)"
_Call = tuple[str, Mapping[str, Any]]


class Database(Queries):
    def __init__(
        self, url: str, *, pool_size: int = 8, check_connections: bool = True, actor: str = ""
    ) -> None:
        """`actor` is who the log of changes names. By default it is this process's user."""
        guard_password(url)
        try:
            parsed = make_url(url)
        except (ArgumentError, ValueError):
            parsed = None
        if parsed is None or parsed.get_backend_name() not in ("postgresql", "postgres"):
            raise not_a_url()
        self.address = f"{parsed.host or 'localhost'}:{parsed.port or 5432}/{parsed.database or ''}"
        self.url = parsed.render_as_string(hide_password=False)
        # For its pool, which unlike psycopg's says at once why it cannot connect, and for Alembic.
        self.engine = create_engine(
            parsed.set(drivername="postgresql+psycopg"),
            # Each statement is a whole transaction, which saves the trips for BEGIN and COMMIT.
            isolation_level="AUTOCOMMIT",
            pool_size=pool_size,
            max_overflow=0,
            # The connection that was used last has its plans, and is warm in the CPU's cache.
            pool_use_lifo=True,
            pool_pre_ping=check_connections,
            hide_parameters=True,
            connect_args=connection_settings(parsed.query),
        )
        event.listen(self.engine, "connect", partial(_set_up, actor or _local_user()))
        event.listen(self.engine, "checkout", self._renew_all_after_a_loss)
        self._has_lost_one = False
        self._groups = GroupCommit(self._send_group)

    def rows(self, statement: str, /, **parameters: Any) -> list[Row]:
        """Raises Unavailable, or InvalidRequest for a value that is too large."""
        with self._borrow() as (connection, _):
            try:
                return Session(connection).rows(statement, **parameters)
            except DeadlockDetected:
                # It was rolled back whole, and the other party has gone ahead.
                return Session(connection).rows(statement, **parameters)

    def call_in_group(self, function: str, /, **arguments: Any) -> Any:
        """As `call`, at a fraction of the cost, for a function that every task calls.

        It may share its transaction. After any failure it is made again by `call`, which knows what
        failures mean, so it must be safe to repeat.
        """
        answers = self._groups.call((function, arguments))
        return answers[0] if answers else self.call(function, **arguments)

    def _send_group(self, calls: Sequence[_Call]) -> Sequence[Any]:
        """Straight to libpq, so Ctrl-C does not interrupt it."""
        columns = [_GIVE_WAY]
        values: list[Any] = []
        for function, arguments in calls:
            columns.append(_numbered_call(function, tuple(arguments), len(values) + 1))
            values += arguments.values()
        with self._borrow() as (connection, notes):
            if (adapter := notes.get("adapter")) is None:
                adapter = notes["adapter"] = Transformer(connection)
            with suppress(psycopg.Error):
                dumped = adapter.dump_sequence(values, [PyFormat.TEXT] * len(values))
                sql = f"SELECT {', '.join(columns)}".encode()
                result = connection.pgconn.exec_params(sql, dumped, adapter.types)
                if result.status == ExecStatus.TUPLES_OK:
                    adapter.set_pgresult(result)
                    return (adapter.load_row(0, tuple) or ())[1:]
            return ()

    @contextmanager
    def session(self) -> Iterator[Session]:
        """It keeps one of the pool's connections, so take no other inside it."""
        with self._borrow() as (connection, _):
            yield Session(connection)

    @contextmanager
    def snapshot(self) -> Iterator[Session]:
        with self.session() as session, session.snapshot() as reader:
            yield reader

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        """For the few jobs that take more than one statement. Raises Unavailable."""
        with self.session() as session:
            try:
                with session.transaction():
                    session.rows(f"SET LOCAL idle_in_transaction_session_timeout = '{_MOST_IDLE}'")
                    yield session
            except (*OUTAGES, IdleInTransactionSessionTimeout) as error:
                raise Unavailable(
                    f"lost Postgres at {self.address} ({cause_of(error)}); run the command again"
                ) from None

    @contextmanager
    def _borrow(self) -> Iterator[tuple[Connection, dict[Any, Any]]]:
        """One of the pool's connections, and what is noted on it."""
        try:
            pooled = self.engine.raw_connection()
            connection = cast(Connection, pooled.driver_connection)
            try:
                yield connection, pooled.info
            finally:
                if connection.closed:
                    self._has_lost_one = True
                    pooled.invalidate()
                else:
                    pooled.close()
        except (*OUTAGES, PoolTimeout) as error:
            if (getattr(error, "sqlstate", None) or "").startswith(_PAST_A_LIMIT):
                why = cause_of(error)
                raise InvalidRequest(f"Postgres cannot take a value ({why}); shorten it") from None
            raise unreachable(self.address, error) from None

    def _renew_all_after_a_loss(self, *_: object) -> None:
        """The others have most likely died with it, and would each fail a query."""
        if self._has_lost_one:
            self._has_lost_one = False
            raise InvalidatePoolError

    def close(self) -> None:
        self.engine.dispose()


def outlast_outage(operation: Callable[[], T], patience_s: float) -> T:
    """Repeat an idempotent operation while the database is away."""
    give_up_s = time.monotonic() + patience_s
    retry = 0
    while True:
        try:
            return operation()
        except Unavailable as error:
            wait_s = backoff_s(retry, 0.05, 2)
            if time.monotonic() + wait_s > give_up_s:
                raise
            log.warning("%s", error)
            time.sleep(wait_s)
            retry += 1


def payload(value: Any) -> Json:
    """A user's or a model's data, kept exactly: escaped, `json` takes NULs and lone surrogates."""
    return Json(value)


def record(fields: Mapping[str, Any] | list[Any] | None) -> Jsonb | None:
    """Tierline's own fields, which SQL reads."""
    return None if fields is None else Jsonb(fields, dumps=dump_record)


def _set_up(actor: str, connection: Connection, _: object) -> None:
    connection.execute(_SERVER_PATIENCE)
    connection.execute("SELECT set_config('tierline.actor', %s, false)", [storable(actor)])
    connection.commit()


def _local_user() -> str:
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    return f"{user}@{os.uname().nodename}"


def dump_record(fields: Any) -> bytes:
    # It is several times quicker than `json`, and refuses a lone surrogate.
    with suppress(PydanticSerializationError):
        if b"\\u0000" not in (quickly := to_json(fields, fallback=str)):
            return quickly
    dumped = json.dumps(fields, default=str, ensure_ascii=False)
    # Matching escaped backslashes too keeps the text `\\u0000` from being taken for a NUL.
    return storable(re.sub(r"(\\\\)|\\u0000", lambda match: match[1] or "\ufffd", dumped)).encode()


@lru_cache(maxsize=1024)
def _numbered_call(function: str, names: tuple[str, ...], first_number: int) -> str:
    listed = (f"p_{name} => ${number}" for number, name in enumerate(names, first_number))
    return f"tierline.{function}({', '.join(listed)})"

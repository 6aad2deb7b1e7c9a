"""Reads the database as of one moment, so that the sections of a report agree.

It uses psycopg alone: importing SQLAlchemy would take as long as the rest of `tierline report`.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.secrets import could_be_misread, note_password_in
from tierline.config import environment

_PARAMETER = re.compile(r"(?<![:\w]):(\w+)")
# Without these, a call over a link that has silently dropped would wait for a quarter of an hour.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}


class Reader(Protocol):
    """Takes SQL whose parameters are written `:name`."""

    def rows(self, statement: str, /, **parameters: Any) -> Sequence[Mapping[Any, Any]]: ...

    def value(self, statement: str, /, **parameters: Any) -> Any: ...


class _Snapshot:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._cursor = connection.cursor(row_factory=dict_row)

    def rows(self, statement: str, /, **parameters: Any) -> list[DictRow]:
        query = _PARAMETER.sub(r"%(\1)s", statement.replace("%", "%%"))
        # A prepared statement's generic plan would not know which days are asked for.
        return self._cursor.execute(query, parameters, prepare=False).fetchall()

    def value(self, statement: str, /, **parameters: Any) -> Any:
        rows = self.rows(statement, **parameters)
        return next(iter(rows[0].values())) if rows else None


@contextmanager
def snapshot(url: str) -> Iterator[Reader]:
    """Raises ConfigError or Unavailable."""
    url = environment.for_libpq(url)
    guard_password(url)
    try:
        parts = conninfo_to_dict(url if re.match("postgres(ql)?://", url) else "?")
    except psycopg.ProgrammingError:
        raise not_a_url() from None
    try:
        with (
            psycopg.connect(url, autocommit=True, **connection_settings(parts)) as connection,
            snapshot_on(connection) as reader,
        ):
            yield reader
    except (psycopg.OperationalError, psycopg.InterfaceError) as error:
        host, port = parts.get("host", "localhost"), parts.get("port", 5432)
        raise unreachable(f"{host}:{port}/{parts.get('dbname', '')}", error) from None


@contextmanager
def snapshot_on(connection: psycopg.Connection[Any]) -> Iterator[Reader]:
    with connection.transaction():
        # Compiling a report's query takes longer than running it.
        connection.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; "
            "SET LOCAL jit = off; SET LOCAL work_mem = '64MB'",
            prepare=False,
        )
        yield _Snapshot(connection)


def connection_settings(in_url: Container[str]) -> dict[str, Any]:
    defaults = {name: value for name, value in _PATIENCE.items() if name not in in_url}
    return defaults | {"client_encoding": "utf8"}


def guard_password(url: str) -> None:
    """Refuses a URL that would have part of its password shown, or looked up, as a host."""
    note_password_in(url)
    if could_be_misread(url, "/") or url.partition("://")[2].partition("/")[0].count("@") > 1:
        raise not_a_url()


def not_a_url() -> ConfigError:
    return ConfigError(
        f"{environment.DATABASE_URL} is not a Postgres URL; "
        "write it as postgresql://user:password@host:5432/database, "
        "with %40 for any @ in the password and %2F for any /"
    )


def unreachable(address: str, error: object) -> Unavailable:
    cause = str(error).partition("\n")[0].rpartition("failed: ")[2]
    return Unavailable(
        f"cannot reach Postgres at {address} ({cause}); "
        f"start it (`tierline up`), or check {environment.DATABASE_URL}"
    )

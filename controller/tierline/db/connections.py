"""What a connection to Postgres is opened with, and what its failures mean."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tierline.base.errors import ConfigError, Unavailable
from tierline.base.secrets import could_be_misread, note_password_in
from tierline.config import environment
from tierline.db.queries import Session

OUTAGES = (psycopg.OperationalError, psycopg.InterfaceError)
# Without these, a call over a link that has silently dropped would wait for a quarter of an hour.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}


@contextmanager
def connect(url: str) -> Iterator[Session]:
    """With no pool: importing SQLAlchemy would take as long as the rest of `tierline report`."""
    url = environment.for_libpq(url)
    guard_password(url)
    try:
        parts = conninfo_to_dict(url if re.match("postgres(ql)?://", url) else "?")
    except psycopg.ProgrammingError:
        raise not_a_url() from None
    try:
        with psycopg.connect(url, autocommit=True, **connection_settings(parts)) as connection:
            yield Session(connection)
    except OUTAGES as error:
        host, port = parts.get("host", "localhost"), parts.get("port", 5432)
        raise unreachable(f"{host}:{port}/{parts.get('dbname', '')}", error) from None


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


def cause_of(error: object) -> str:
    return str(error).partition("\n")[0].rpartition("failed: ")[2]


def unreachable(address: str, error: object) -> Unavailable:
    return Unavailable(
        f"cannot reach Postgres at {address} ({cause_of(error)}); "
        f"start it (`tierline up`), or check {environment.DATABASE_URL}"
    )

"""How SQL is run, on the pool or in a transaction. Parameters are written `:name`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from uuid import uuid4

import psycopg
from psycopg.rows import dict_row

Row = dict[str, Any]
Connection = psycopg.Connection[Any]

_PARAMETER = re.compile(r"(?<![:\w]):(\w+)")
_ROWS_PER_FETCH = 2000


class Queries(ABC):
    """The type to ask for where a `Database` and a `Session` would both do."""

    @abstractmethod
    def rows(self, statement: str, /, **parameters: Any) -> list[Row]: ...

    def row(self, statement: str, /, **parameters: Any) -> Row | None:
        """The first, if there is one."""
        return next(iter(self.rows(statement, **parameters)), None)

    def value(self, statement: str, /, **parameters: Any) -> Any:
        """The first column of the first row, or None."""
        row = self.row(statement, **parameters)
        return next(iter(row.values())) if row else None

    def call(self, function: str, /, **arguments: Any) -> Any:
        """The value of a function in the schema `tierline`."""
        return self.value(_call_sql(function, tuple(arguments)), **arguments)


class Session(Queries):
    """Queries on one connection. It raises psycopg's errors."""

    def __init__(self, connection: Connection, *, prepare: bool | None = None) -> None:
        self.connection = connection
        self._prepare = prepare

    def rows(self, statement: str, /, **parameters: Any) -> list[Row]:
        with self.connection.cursor(row_factory=dict_row) as cursor:
            cursor.execute(_for_psycopg(statement), parameters, prepare=self._prepare)
            return [] if cursor.rownumber is None else cursor.fetchall()

    def stream(self, statement: str, /, **parameters: Any) -> psycopg.ServerCursor[Row]:
        """Rows that are fetched as they are read, until the transaction ends."""
        cursor = self.connection.cursor(uuid4().hex, row_factory=dict_row)
        cursor.itersize = _ROWS_PER_FETCH
        return cursor.execute(_for_psycopg(statement), parameters)

    @contextmanager
    def transaction(self) -> Iterator["Session"]:
        with self.connection.transaction():
            self.rows("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            yield self

    @contextmanager
    def snapshot(self) -> Iterator["Session"]:
        """Reads as of one moment, so that the sections of a report agree."""
        # A prepared statement's generic plan would not know which days are asked for.
        reader = Session(self.connection, prepare=False)
        with self.connection.transaction():
            # Compiling a report's query takes longer than running it.
            reader.rows(
                "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; "
                "SET LOCAL jit = off; SET LOCAL work_mem = '64MB'"
            )
            yield reader


@lru_cache(maxsize=256)
def _for_psycopg(statement: str) -> str:
    return _PARAMETER.sub(r"%(\1)s", statement.replace("%", "%%"))


@lru_cache
def _call_sql(function: str, names: tuple[str, ...]) -> str:
    return f"SELECT * FROM tierline.{function}({', '.join(f'p_{n} => :{n}' for n in names)})"

"""The books as of one moment, so that every sheet of an export agrees with every other."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, MappingResult, RowMapping, text

from tierline.db.database import Database
from tierline.db.transactions import transaction

_ROWS_PER_FETCH = 2000
# Compiling a report's query takes longer than running it.
_SETTINGS = """
    SELECT set_config('timezone', tierline.timezone(), true), set_config('jit', 'off', true),
           set_config('work_mem', '64MB', true)
"""


class Books:
    """A `Reader` that can also stream."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def rows(self, statement: str, /, **parameters: Any) -> list[RowMapping]:
        return list(self._connection.execute(text(statement), parameters).mappings())

    def value(self, statement: str, /, **parameters: Any) -> Any:
        return self._connection.execute(text(statement), parameters).scalar()

    def stream(self, statement: str, /, **parameters: Any) -> MappingResult:
        streamed = text(statement).execution_options(yield_per=_ROWS_PER_FETCH)
        return self._connection.execute(streamed, parameters).mappings()


@contextmanager
def open_books(database: Database) -> Iterator[Books]:
    """Its times are in the books' zone. Raises Unavailable."""
    with transaction(database, "REPEATABLE READ") as connection:
        connection.execute(text(_SETTINGS))
        yield Books(connection)

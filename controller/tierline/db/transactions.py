"""For the few jobs that take more than one statement."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from psycopg.errors import IdleInTransactionSessionTimeout
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from tierline.base.errors import Unavailable
from tierline.db.database import Database

# Past this Postgres ends the session, so that a frozen process does not keep its locks.
_MOST_IDLE = "20s"


@contextmanager
def transaction(
    database: Database, isolation: Literal["READ COMMITTED", "REPEATABLE READ"] = "READ COMMITTED"
) -> Iterator[Connection]:
    """Raises Unavailable. REPEATABLE READ is for reading, at whatever pace the reader likes."""
    try:
        with database.engine.execution_options(isolation_level=isolation).begin() as connection:
            if isolation == "READ COMMITTED":
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{_MOST_IDLE}'"
                )
            yield connection
    except DBAPIError as error:
        was_idle = isinstance(error.orig, IdleInTransactionSessionTimeout)
        if not (was_idle or isinstance(error, OperationalError | InterfaceError)):
            raise
        cause = str(error.orig).partition("\n")[0]
        raise Unavailable(
            f"lost Postgres at {database.address} ({cause}); run the command again"
        ) from None

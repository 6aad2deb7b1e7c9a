"""The database, for commands that only read it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tierline.config import environment
from tierline.db.connections import connect
from tierline.db.queries import Queries
from tierline.db.revisions import require_current_schema


@contextmanager
def read_only_database() -> Iterator[Queries]:
    """As of one moment, once its schema is known to be this release's."""
    url = environment.setting(environment.DATABASE_URL)
    with connect(url) as session, session.snapshot() as database:
        require_current_schema(database)
        yield database

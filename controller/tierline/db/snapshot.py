"""For the modules that have yet to move to `queries` and `connections`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tierline.db.connections import connect, unreachable
from tierline.db.queries import Queries as Reader

__all__ = ["Reader", "snapshot", "unreachable"]


@contextmanager
def snapshot(url: str) -> Iterator[Reader]:
    with connect(url) as session, session.snapshot() as reader:
        yield reader

"""Who changed policies, budgets and keys. Triggers write it, naming the connection's actor."""

from contextlib import closing

from tierline.auth.rights import Caller
from tierline.db.database import Database
from tierline.db.queries import Row


def acting_as(database: Database, caller: Caller) -> closing[Database]:
    """The same database on connections of its own, so that the name sticks to no shared one."""
    return closing(Database(database.url, check_connections=False, actor=caller.name))


def list_changes(database: Database, subject: str | None, limit: int) -> list[Row]:
    """Newest first."""
    return database.rows(
        """
        SELECT at, subject, action, summary, details, actor, database_role FROM tierline.change_log
        WHERE subject = coalesce(:subject, subject) ORDER BY id DESC LIMIT :limit
        """,
        subject=subject,
        limit=limit,
    )

"""Where the database's schema stands, and whether this release can use it.

Its tables are at a revision. Its functions, views and triggers are at a version.
"""

from hashlib import sha256
from typing import NamedTuple

from tierline.base.errors import ConfigError
from tierline.db.queries import Queries
from tierline_migrations import sql_files


class SchemaVersion(NamedTuple):
    # A digest tells that two differ, but not which is the newer.
    number: int
    digest: str


def own_version() -> SchemaVersion:
    number = int(sql_files.read("schema/version.txt").split()[0])
    return SchemaVersion(number, sha256(sql_files.schema_script().encode()).hexdigest())


def known_revisions() -> list[str]:
    """From the file names, which spares every command the import of Alembic."""
    return [name[:4] for name in sql_files.names_in("versions") if name.endswith(".py")]


def current_revision(database: Queries) -> str | None:
    if database.value("SELECT to_regclass('tierline.alembic_version')") is None:
        return None
    revision: str | None = database.value("SELECT version_num FROM tierline.alembic_version")
    if revision is not None and revision not in known_revisions():
        raise _newer(revision, known_revisions()[-1])
    return revision


def is_current(database: Queries) -> bool:
    """Raises ConfigError if the schema is newer than this release's."""
    if (revision := current_revision(database)) != known_revisions()[-1]:
        return False
    [row] = database.rows("SELECT number, digest FROM tierline.schema_version")
    stored, own = SchemaVersion(**row), own_version()
    if stored.number > own.number:
        raise _newer(f"{revision}, version {stored.number}", f"{revision}, version {own.number}")
    return stored == own


def require_current_schema(database: Queries) -> None:
    if not is_current(database):
        raise ConfigError("the database's schema is missing or old; run `tierline migrate`")


def _newer(stored: str, own: str) -> ConfigError:
    return ConfigError(
        f"the database's schema ({stored}) is newer than this release's ({own}); "
        "upgrade Tierline, or restore a backup from before it"
    )

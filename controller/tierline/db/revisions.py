"""Which revision the database's schema is at, and whether this release can use it."""

from importlib.resources import files

from tierline.base.errors import ConfigError
from tierline.db.snapshot import Reader

_VERSIONS = files("tierline_migrations") / "versions"


def known_revisions() -> list[str]:
    """From the file names, which spares every command the import of Alembic."""
    return sorted(file.name[:4] for file in _VERSIONS.iterdir() if file.name.endswith(".py"))


def current_revision(database: Reader) -> str | None:
    if database.value("SELECT to_regclass('tierline.alembic_version')") is None:
        return None
    revision: str | None = database.value("SELECT version_num FROM tierline.alembic_version")
    if revision is not None and revision not in known_revisions():
        raise ConfigError(
            f"the database's schema ({revision}) is newer than this release's "
            f"({known_revisions()[-1]}); upgrade Tierline, or restore a backup from before it"
        )
    return revision


def require_current_schema(database: Reader) -> None:
    if current_revision(database) != known_revisions()[-1]:
        raise ConfigError("the database's schema is missing or old; run `tierline migrate`")

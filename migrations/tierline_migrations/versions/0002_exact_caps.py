"""A cap that is added under load counts every charge."""

from tierline_migrations.sql_files import run_sql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql(revision, "new_caps")

"""Keeps charges' doubt, tools' fees, configs and the schema's version; mends outcomes and zones."""

from tierline_migrations.sql_files import run_sql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_sql(revision, "tables", "schema_version")

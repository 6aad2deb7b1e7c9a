"""Keeps charges' doubt, tools' fees, configs and withdrawn policies; mends outcomes and zones."""

from importlib.resources import files

from tierline_migrations.sql_files import run_sql

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    scripts = files("tierline_migrations").joinpath("sql", revision).iterdir()
    run_sql(revision, *sorted(script.name.removesuffix(".sql") for script in scripts))

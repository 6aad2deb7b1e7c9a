"""Tasks, their journal, the ledger, spans and outcomes."""

from tierline_migrations.sql_files import run_sql

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_sql(
        revision,
        "tasks",
        "traces",
        "ledger",
        "reports",
        "retention",
        "learning",
        "canary",
        "evals",
        "ingest",
        "metrics",
        "auth",
    )

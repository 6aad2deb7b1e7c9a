"""Tasks, their journal, the ledger, spans, outcomes and the finance relations."""

from tierline_migrations.sql_files import run_sql

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_sql(
        revision,
        "tables",
        "spans",
        "outcomes",
        "tasks",
        "accounts",
        "ledger",
        "admission",
        "journal",
        "waits",
        "retention",
        "learning",
        "canary",
        "evals",
        "sums",
        "task_lines",
        "latency",
        "periods",
        "hardware",
        "outside",
        "metrics",
        "finance",
        "finance_comments",
        "keys",
        "plans",
    )

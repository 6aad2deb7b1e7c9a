"""Mends new caps, the count of crashes, labels, retries and savings; logs tasks' budgets."""

from tierline_migrations.sql_files import run_sql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql(
        revision,
        "new_caps",
        "crashes",
        "labels",
        "retries",
        "task_budgets",
        "savings",
        "finance_comments",
    )

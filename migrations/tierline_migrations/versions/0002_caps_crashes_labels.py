"""Mends new caps, the count of crashes, labels, retries and savings; logs tasks' budgets."""

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """No table changes. It has a correction."""

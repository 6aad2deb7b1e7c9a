"""The caps in force. They live in the database, so that every runner holds to the same ones."""

from collections.abc import Sequence

from psycopg.types.json import Jsonb

from tierline.config.model import Budget
from tierline.db.database import Database, record
from tierline.db.queries import Row


def note_configs_caps(database: Database, budgets: Sequence[Budget]) -> bool:
    """Whether they differ from what the deployed config last had."""
    query = """
        UPDATE tierline.settings SET config_caps = :caps
        WHERE config_caps IS DISTINCT FROM :caps RETURNING 1
    """
    return bool(database.rows(query, caps=_as_json(budgets)))


def publish_caps(database: Database, budgets: Sequence[Budget]) -> bool:
    """Whether they changed. If so, the next sweep wakes the tasks that wait for money."""
    query = """
        UPDATE tierline.settings
        SET caps = :caps, caps_version = caps_version + 1, caps_changed_at = clock_timestamp()
        WHERE caps <> :caps RETURNING 1
    """
    return bool(database.rows(query, caps=_as_json(budgets)))


def _as_json(budgets: Sequence[Budget]) -> Jsonb | None:
    return record([budget.model_dump() | {"description": str(budget)} for budget in budgets])


def list_caps(database: Database) -> list[Row]:
    """Each cap, with this period's figures."""
    return database.rows(
        """
        WITH caps AS MATERIALIZED (
            SELECT cap, place, (tierline.account_for(cap)).id AS account_id
            FROM tierline.settings, jsonb_array_elements(caps) WITH ORDINALITY listed (cap, place))
        SELECT cap ->> 'tenant' AS tenant, cap ->> 'feature' AS feature,
               cap ->> 'workflow' AS workflow, cap ->> 'per' AS per,
               (cap ->> 'overflow')::boolean AS overflow, (cap ->> 'usd')::numeric AS usd,
               trim_scale((account).spent_usd - coalesce(doubtful_usd, 0)) AS spent_usd,
               coalesce(estimated_usd, 0) AS estimated_usd,
               coalesce(doubtful_usd, 0) AS doubtful_usd,
               trim_scale((cap ->> 'usd')::numeric - (account).spent_usd) AS remaining_usd,
               trim_scale((account).held_usd) AS held_usd, (account).ends_at
        FROM (SELECT cap, place, tierline.read_account(account_id) AS account FROM caps) accounts
        LEFT JOIN tierline.cap_doubts ON description = cap ->> 'description'
        ORDER BY place
        """
    )

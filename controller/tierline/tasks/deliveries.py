"""The webhooks' outbox. A row is written with the news that it carries, and goes once delivered."""

from collections.abc import Mapping
from datetime import timedelta
from uuid import UUID

from tierline.base.text import storable
from tierline.config.model import Webhook
from tierline.db.database import Database, record
from tierline.db.queries import Row


def subscribe(database: Database, webhooks: Mapping[str, Webhook]) -> None:
    """SQL queues deliveries, also for the sweeper and the API, so it must know who listens."""
    database.rows(
        """
        WITH dropped AS (DELETE FROM tierline.webhooks WHERE NOT :events ? name)
        INSERT INTO tierline.webhooks (name, events) SELECT * FROM jsonb_each(:events) ORDER BY 1
        ON CONFLICT (name) DO UPDATE SET events = excluded.events
        """,
        events=record({name: webhook.events for name, webhook in webhooks.items()}),
    )


def claim_deliveries(database: Database, webhook: str, most: int, for_s: float) -> list[Row]:
    """If the sender dies, they fall due again after `for_s`."""
    return database.rows(
        """
        WITH due AS (
            SELECT id FROM tierline.deliveries WHERE webhook = :webhook AND next_try_at <= now()
            ORDER BY next_try_at LIMIT :most FOR UPDATE SKIP LOCKED),
        claimed AS (
            UPDATE tierline.deliveries d SET tries = tries + 1, next_try_at = now() + :lease
            FROM due WHERE d.id = due.id RETURNING d.*)
        SELECT claimed.*, t.workflow, t.workflow_version, t.data_class
        FROM claimed LEFT JOIN tierline.tasks t ON t.id = task_id
        """,
        webhook=webhook,
        most=most,
        lease=timedelta(seconds=for_s),
    )


def finish_delivery(database: Database, delivery_id: UUID) -> None:
    database.rows("DELETE FROM tierline.deliveries WHERE id = :id", id=delivery_id)


def postpone_delivery(database: Database, delivery_id: UUID, problem: str, by_s: float) -> None:
    database.rows(
        "UPDATE tierline.deliveries d SET problem = :problem, next_try_at = now() + :wait, "
        "content = tierline.withhold_expired(d) WHERE id = :id",
        id=delivery_id,
        problem=storable(problem),
        wait=timedelta(seconds=by_s),
    )


def failing_webhooks(database: Database) -> list[Row]:
    return database.rows(
        """
        SELECT webhook, count(*), (array_agg(problem ORDER BY next_try_at DESC))[1] AS problem
        FROM tierline.deliveries JOIN tierline.webhooks ON name = webhook
        WHERE problem IS NOT NULL GROUP BY webhook ORDER BY webhook
        """
    )

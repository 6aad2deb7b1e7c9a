"""Spans on their way to OTLP endpoints. A row is written with its span, and goes once sent."""

from collections.abc import Collection
from datetime import timedelta

from tierline.base.text import storable
from tierline.db.database import Database
from tierline.db.queries import Row

# Bounds the table through an outage of any length.
_GIVEN_UP_AFTER = timedelta(days=1)


def subscribe_exporters(database: Database, names: Collection[str]) -> None:
    """SQL queues the spans, so it must know who listens."""
    database.rows(
        """
        WITH dropped AS (DELETE FROM tierline.exporters WHERE name <> ALL (CAST(:names AS text[]))),
        unwanted AS (
            DELETE FROM tierline.span_outbox WHERE exporter <> ALL (CAST(:names AS text[])))
        INSERT INTO tierline.exporters (name) SELECT unnest(CAST(:names AS text[]))
        ON CONFLICT DO NOTHING
        """,
        names=sorted(names),
    )


def claim_spans(database: Database, exporter: str, most: int, for_s: float) -> list[Row]:
    """If the sender dies, they fall due again after `for_s`."""
    return database.rows(
        """
        WITH claimed AS (
            UPDATE tierline.span_outbox SET next_try_at = now() + :lease WHERE id = ANY (ARRAY(
                SELECT id FROM tierline.span_outbox
                WHERE exporter = :exporter AND next_try_at <= now()
                ORDER BY next_try_at LIMIT :most FOR UPDATE SKIP LOCKED))
            RETURNING *)
        SELECT claimed.id, span, claimed.content, t.workflow, t.workflow_version, t.data_class
        FROM claimed LEFT JOIN tierline.tasks t ON t.id = task_id ORDER BY claimed.id
        """,
        exporter=exporter,
        most=most,
        lease=timedelta(seconds=for_s),
    )


def finish_spans(database: Database, exporter: str, ids: list[int]) -> None:
    database.rows(
        """
        WITH mended AS (
            UPDATE tierline.exporters SET problem = NULL
            WHERE name = :exporter AND problem IS NOT NULL)
        DELETE FROM tierline.span_outbox WHERE id = ANY (:ids)
        """,
        exporter=exporter,
        ids=ids,
    )


def return_spans(database: Database, exporter: str, ids: list[int], problem: str) -> None:
    database.rows(
        """
        WITH noted AS (UPDATE tierline.exporters SET problem = :problem WHERE name = :exporter),
        given_up AS (
            DELETE FROM tierline.span_outbox
            WHERE exporter = :exporter AND queued_at < now() - :patience)
        UPDATE tierline.span_outbox SET next_try_at = queued_at
        WHERE id = ANY (:ids) AND queued_at >= now() - :patience
        """,
        exporter=exporter,
        ids=ids,
        problem=storable(problem),
        patience=_GIVEN_UP_AFTER,
    )


def failing_exporters(database: Database) -> list[Row]:
    return database.rows(
        """
        SELECT name, problem, (SELECT count(*) FROM tierline.span_outbox WHERE exporter = name)
        FROM tierline.exporters WHERE problem IS NOT NULL ORDER BY name
        """
    )

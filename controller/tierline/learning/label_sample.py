"""The random sample that people label for a floor.

A trial takes `sample` labels in the order in which they arrive, and hard steps are the slow ones to
label. So the server draws each step, a drawn step can be passed on but never dropped, and a label
is recorded only once every step that was drawn before it has one.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from tierline.base.errors import Conflict, InvalidRequest
from tierline.base.payloads import to_json_value
from tierline.config.model import Config
from tierline.db.database import Database, payload
from tierline.db.queries import Row
from tierline.learning.examples import examples_of
from tierline.learning.learners import Learner, Setup
from tierline.learning.trainer import FEWEST_STEPS
from tierline.ledger.outcomes import OutcomeRecord, record_outcome
from tierline.tasks.reading import TAKES_LABEL

NO_RIGHT_ANSWER = "(none fits)"
RECENT_STEPS = 2000
HELD_FOR = timedelta(minutes=10)
_DRAWS = """
    tierline.label_draws d JOIN tierline.examples e ON e.id = d.example_id
    JOIN tierline.steps s ON s.id = e.source_id
"""
_UNLABELLED = "population = :population AND label IS NULL"


@dataclass(frozen=True)
class Sample:
    """One floor's, as one person works on it."""

    database: Database
    config: Config
    setup: Setup
    labeller: str

    def in_hand(self) -> Row | None:
        """The step to label: its `id` and its `request`, and nothing that a model said of it."""
        rows = self._rows(
            f"""
            SELECT s.id, s.request FROM {_DRAWS}
            WHERE d.population = :population AND d.label IS NULL AND labeller = :labeller
              AND NOT is_passed_on ORDER BY d.id LIMIT 1
            """
        )
        return rows[0] if rows else None

    def backlog(self) -> Row:
        """How many labels are `held` back, and how many steps were `passed_on`."""
        return self._rows(
            """
            SELECT count(label) AS held,
                   count(*) FILTER (WHERE is_passed_on AND label IS NULL) AS passed_on
            FROM tierline.label_draws WHERE population = :population
            """
        )[0]

    def draw(self) -> bool:
        """Puts a step in hand. False if none is left."""
        self._release()
        others = "is_passed_on AND labeller <> :labeller OR touched_at < now() - :held_for"
        return bool(
            self.in_hand() or self._take(others) or self._draw_new() or self._take("is_passed_on")
        )

    def pass_on(self, step_id: UUID) -> None:
        self._change(step_id, "is_passed_on = true, touched_at = now()", "labeller = :labeller")

    def take_back(self) -> None:
        """Puts the steps that were passed on in hand. They come first, as the earlier drawn."""
        while self._take("is_passed_on"):
            pass

    def request_of(self, step_id: UUID) -> Row:
        """Raises Conflict for a step that was never drawn."""
        for row in self._rows(
            """
            SELECT s.request FROM tierline.examples e JOIN tierline.steps s ON s.id = source_id
            WHERE source_id = :step_id AND population = :population AND (
                EXISTS (SELECT FROM tierline.label_draws WHERE example_id = e.id)
                OR EXISTS (SELECT FROM tierline.outcome_records
                           WHERE task_id = e.task_id AND record_id = 'id:sample:' || s.id))
            """,
            step_id=step_id,
        ):
            return dict(row["request"])
        raise not_in_sample()

    def label(self, step_id: UUID, label: Any) -> bool:
        """False if it has one already, which stands. Raises Conflict or InvalidRequest."""
        self.request_of(step_id)
        try:
            label = to_json_value(label)
        except ValueError as error:
            # Now, or it would hold up every later label.
            raise InvalidRequest(f"the label is not valid JSON ({error}); mend it") from None
        changed = self._change(step_id, "label = :label", "true", label=payload(label))
        self._release()
        return bool(changed)

    def _change(self, step_id: UUID, change: str, condition: str, **values: Any) -> list[Row]:
        return self._rows(
            f"""
            UPDATE tierline.label_draws SET {change} WHERE {_UNLABELLED} AND {condition}
            AND example_id IN (SELECT id FROM tierline.examples WHERE source_id = :step_id)
            RETURNING id
            """,
            step_id=step_id,
            **values,
        )

    def _take(self, condition: str) -> list[Row]:
        return self._rows(
            f"""
            UPDATE tierline.label_draws
            SET labeller = :labeller, is_passed_on = false, touched_at = now()
            WHERE id = (SELECT id FROM tierline.label_draws
                        WHERE {_UNLABELLED} AND ({condition})
                        ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED)
            RETURNING id
            """
        )

    def _draw_new(self) -> list[Row]:
        """Blind to answers, outcomes and complaints. What the most trials can use goes first."""
        # Only steps that were put to both tiers, whatever the cheap one said, speak to a loss.
        asked_both = "AND is_sampled" if self.setup.floor and self.setup.floor.max_loss else ""
        return self._rows(
            f"""
            WITH running AS MATERIALIZED (
                SELECT starts_after FROM tierline.trials
                WHERE setup_id = :setup AND state = 'testing'),
            shuffled AS MATERIALIZED (
                SELECT id, source_id FROM (
                    SELECT id, source_id, label_source FROM tierline.examples
                    WHERE setup_id = :setup {asked_both} ORDER BY id DESC LIMIT :most) e
                WHERE coalesce(label_source, 'complaint') = 'complaint' AND NOT EXISTS (
                    SELECT FROM tierline.label_draws WHERE example_id = e.id)
                ORDER BY (SELECT count(*) FROM running WHERE starts_after < e.id) DESC,
                         random())
            INSERT INTO tierline.label_draws (population, example_id, labeller)
            SELECT :population, id, :labeller FROM shuffled
            WHERE (SELECT {TAKES_LABEL} FROM tierline.steps s WHERE s.id = source_id)
            LIMIT 1 ON CONFLICT DO NOTHING RETURNING id
            """,
            setup=self.setup.id,
            most=RECENT_STEPS,
        )

    def _release(self) -> None:
        """Two may do this at once: each goes in order, and a record counts once."""
        for draw in self._rows(
            f"""
            SELECT d.id, d.label, s.id AS step_id, s.task_id, s.path, {TAKES_LABEL} AS takes_label
            FROM {_DRAWS} WHERE d.population = :population ORDER BY d.id
            """
        ):
            # After a retry its label would go to the new step at that path, which was not drawn.
            if draw["takes_label"]:
                if draw["label"] is None:
                    return
                outcome = OutcomeRecord(
                    task_id=draw["task_id"],
                    id=f"sample:{draw['step_id']}",
                    step=draw["path"],
                    label=draw["label"],
                    source="sample",
                )
                record_outcome(self.database, self.config, outcome)
            self._rows("DELETE FROM tierline.label_draws WHERE id = :id", id=draw["id"])

    def _rows(self, query: str, **values: Any) -> list[Row]:
        own = {"population": self.setup.population, "labeller": self.labeller}
        return self.database.rows(query, held_for=HELD_FOR, **own, **values)


def not_in_sample() -> Conflict:
    return Conflict(
        "that step is not in this floor's sample, or its content is gone; label the one shown here"
    )


def floors_to_label(
    database: Database,
    tenant: str | None,
    setup_id: str | None = None,
    learner_ids: list[str] | None = None,
) -> list[tuple[Learner, Setup]]:
    """Those in use, in the order of `tierline policy status`.

    A tenant gets only floors that are its alone: its labels would tilt a shared floor's sample.
    """
    rows = database.rows(
        f"""
        SELECT l.*, definition FROM tierline.learners l CROSS JOIN LATERAL (
            SELECT setup_id, count(*) AS steps, max(id) AS newest
            FROM {examples_of("l.id", "setup_id IS NOT NULL")} recent GROUP BY 1) live
        JOIN tierline.setups s ON s.id = setup_id
        WHERE (CAST(:tenant AS text) IS NULL OR tenants = ARRAY[CAST(:tenant AS text)])
          AND s.id = coalesce(:setup, s.id) AND coalesce(l.id = ANY (CAST(:ids AS text[])), true)
          AND l.id = coalesce((SELECT learner_id FROM tierline.setups WHERE id = :setup), l.id)
        ORDER BY workflow, step, tenants, steps < :fewest, newest DESC
        """,
        tenant=tenant,
        setup=setup_id,
        ids=learner_ids,
        fewest=FEWEST_STEPS,
        most=RECENT_STEPS,
    )
    floors = [(Learner.model_validate(r), Setup.model_validate(r["definition"])) for r in rows]
    return [(learner, s) for learner, s in floors if s.floor and not s.floor.min_agreement]

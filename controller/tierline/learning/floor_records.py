"""What is stored of one floor: its trials, and the evidence in its examples."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tierline.db.queries import Row
from tierline.learning.examples import StoredSetup, evidence_from
from tierline.learning.scoring import UNKNOWN, Scored
from tierline_policies.floors.evidence import Evidence
from tierline_policies.routing.quality import Floor


class FloorRecords:
    def __init__(self, stored: StoredSetup, floor: Floor) -> None:
        self.stored = stored
        self.floor = floor

    @cached_property
    def strong_fingerprint(self) -> str | None:
        """A hosted model can change under its name, and only its answers tell."""
        newest = self.stored.examples(
            "population = :population AND strong_answer IS NOT NULL "
            "AND strong_fingerprint IS NOT NULL",
            most=1,
        )
        return newest[0]["strong_fingerprint"] if newest else None

    def evidence(self, rows: Sequence[Row], scored: Mapping[int, Scored]) -> Evidence:
        results = [scored.get(row["id"], UNKNOWN) for row in rows]
        answers, scores = [answer for answer, _ in results], [number for _, number in results]
        return evidence_from(self.stored.setup, rows, answers, scores, self.strong_fingerprint)

    def trials(self) -> list[Row]:
        return self.stored.database.rows(
            "SELECT t.*, v.number AS version, v.state AS version_state, "
            "opened_at < now() - (SELECT keep_content FROM tierline.settings) AS is_expiring "
            "FROM tierline.trials t "
            "LEFT JOIN tierline.learned_versions v ON v.id = version_id "
            "WHERE setup_id = :setup ORDER BY t.id",
            setup=self.stored.setup.id,
        )

    def update(self, trial: Row, **columns: Any) -> None:
        changes = [f"{name} = :{name}" for name in columns]
        if columns.get("state") == "certified":
            changes.append("certified_at = now()")
        self.stored.database.rows(
            f"UPDATE tierline.trials SET {', '.join(changes)} WHERE id = :id AND state = :was",
            id=trial["id"],
            was=trial["state"],
            **columns,
        )

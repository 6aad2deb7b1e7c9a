"""Embeds, in the background, the texts that came without a task."""

import base64
from collections.abc import Mapping, Sequence
from uuid import uuid4

from tierline.config.model import Config
from tierline.db.database import Database
from tierline.learning.examples import examples_of
from tierline.learning.learners import Learner
from tierline.wire.model import Engine, EngineError, ModelRequest
from tierline_policies.floors.trials import MOST_STEPS

# Small, since tasks' steps wait behind a batch on the same workers.
_TEXTS_AT_ONCE = 16
_TIMEOUT_S = 120
_MOST_REMEMBERED = 20_000
_EXAMPLES_AT_ONCE = 512
_LABELLED = examples_of(":learner", "label IS NOT NULL")
_ANSWERED = examples_of(":learner", "(strong_answer IS NOT NULL OR is_sampled)")
_NOT_EMBEDDED = f"""
    SELECT id, tenant, data_classes FROM (
        SELECT id, tenant, data_classes, embedder FROM {_LABELLED} labelled
        UNION
        SELECT id, tenant, data_classes, embedder FROM {_ANSWERED} answered) newest
    WHERE embedder IS DISTINCT FROM :embedder ORDER BY id
"""


class Embedding:
    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines
        self._remembered: dict[tuple[str, str], bytes] = {}

    def of_seeds(self, tier: str, embedder: str, texts: Sequence[str]) -> list[bytes]:
        """Raises EngineError."""
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.clear()
        missing = [
            text for text in dict.fromkeys(texts) if (embedder, text) not in self._remembered
        ]
        for text, embedding in zip(missing, self._embed(tier, embedder, missing), strict=True):
            self._remembered[embedder, text] = embedding
        return [self._remembered[embedder, text] for text in texts]

    def catch_up(self, database: Database, config: Config, learner: Learner, embedder: str) -> bool:
        """Some of the imported examples, and of those of an earlier model. True if all are done."""
        tier = learner.embedding_tier or ""
        waiting = database.rows(
            _NOT_EMBEDDED, learner=learner.id, embedder=embedder, most=MOST_STEPS
        )
        # The tier may have moved since a text came.
        ids = [
            r["id"] for r in waiting if not config.tier_bar(tier, r["tenant"], r["data_classes"])
        ]
        query = "SELECT id, text FROM tierline.examples WHERE id = ANY (:ids)"
        if ids and (rows := database.rows(query, ids=ids[:_EXAMPLES_AT_ONCE])):
            database.rows(
                "UPDATE tierline.examples e SET embedding = made.embedding, embedder = :embedder "
                "FROM unnest(CAST(:ids AS bigint[]), CAST(:embeddings AS bytea[])) "
                "made (id, embedding) WHERE e.id = made.id",
                ids=[row["id"] for row in rows],
                embeddings=self._embed(tier, embedder, [row["text"] for row in rows]),
                embedder=embedder,
            )
        return len(ids) <= _EXAMPLES_AT_ONCE

    def _embed(self, tier: str, embedder: str, texts: Sequence[str]) -> list[bytes]:
        embeddings: list[bytes] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[start : start + _TEXTS_AT_ONCE]
            messages = [{"role": "user", "content": text} for text in batch]
            request = ModelRequest(messages=messages, max_output_tokens=1)
            answer = self._engines[tier].call(
                request, attempt_id=str(uuid4()), timeout_s=_TIMEOUT_S
            )
            if answer.weights != embedder:
                message = f"tier {tier} has changed its model since its last step"
                raise EngineError("changed", message)
            embeddings += map(base64.b64decode, answer.embeddings)
        return embeddings

"""Trains and certifies each learner that has news. Any runner may, one at a time."""

import logging
from collections import Counter
from collections.abc import Mapping

from tierline.base.errors import ConfigError, Unavailable, one_line
from tierline.base.payloads import fingerprint
from tierline.base.text import storable
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.learning import training
from tierline.learning.certifying import Certifying, TrialCache
from tierline.learning.embedding import Embedding
from tierline.learning.examples import StoredSetup, examples_of, newest_id
from tierline.learning.learners import Learner
from tierline.project.project import Project
from tierline.wire.model import Engine, EngineError

log = logging.getLogger(__name__)

# A prompt that is never the same twice cannot be learned.
FEWEST_STEPS = 3
STEPS_LOOKED_AT = 2000
_STEPS_TO_BE_LIVE = 300
_MOST_SETUPS = 8
_MOST_CACHED_TRIALS = 16
_CLAIM = """
    UPDATE tierline.learners SET busy_until = now() + interval '2 minutes' WHERE id = (
        SELECT id FROM tierline.learners l
        WHERE busy_until < now() AND id <> ALL (:done) AND seen_change < (
            SELECT max(change) FROM tierline.examples WHERE learner_id = l.id)
        ORDER BY busy_until LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
    RETURNING *,
        (SELECT max(change) FROM tierline.examples WHERE learner_id = learners.id) AS change
"""
_RELEASE = """
    UPDATE tierline.learners SET problem = :problem,
        busy_until = now() + CASE WHEN :has_failed THEN interval '10 seconds' ELSE '-1 ms' END,
        seen_change = CASE WHEN :is_done AND seen_change = :seen THEN :change ELSE seen_change END
    WHERE id = :id AND busy_until = :claimed_until
"""


class Trainer:
    def __init__(self, project: Project, database: Database, engines: Mapping[str, Engine]) -> None:
        self._project = project
        self._database = database
        self._embedding = Embedding(engines)
        self._trials: TrialCache = {}

    def run_pending(self, most: int = 20) -> None:
        """Those that have waited longest come first."""
        done: list[str] = []
        while len(done) < most and (claimed := self._database.rows(_CLAIM, done=done)):
            row, problem, is_done = claimed[0], None, False
            done.append(row["id"])
            try:
                is_done = self._update(Learner.model_validate(row), row)
            except (EngineError, ConfigError, Unavailable) as error:
                problem = str(error)
            except Exception as error:
                log.exception("cannot train %s/%s", row["workflow"], row["step"])
                problem = one_line(error)
            self._database.rows(
                _RELEASE,
                id=row["id"],
                claimed_until=row["busy_until"],
                problem=problem and storable(problem),
                has_failed=problem is not None,
                is_done=is_done,
                seen=row["seen_change"],
                change=row["change"],
            )
        if len(self._trials) > _MOST_CACHED_TRIALS:
            self._trials.clear()

    def _update(self, learner: Learner, row: Row) -> bool:
        """False if there is more to do."""
        config = self._project.config
        if {learner.cheap_tier, learner.embedding_tier} - {None, *config.tiers}:
            return True
        recent = self._database.rows(
            "SELECT setup_id, change, embedder, cheap_fingerprint "
            f"FROM {examples_of(':id', 'setup_id IS NOT NULL')} recent ORDER BY id DESC",
            id=learner.id,
            most=STEPS_LOOKED_AT,
        )
        counts = Counter(step["setup_id"] for step in recent)
        setup_ids = [key for key, count in counts.items() if count >= FEWEST_STEPS][:_MOST_SETUPS]
        if not setup_ids:
            return True
        self._take_up_imports(learner, setup_ids)
        embedder = recent[0]["embedder"]
        if embedder and not self._embedding.catch_up(self._database, config, learner, embedder):
            return False
        live = {step["setup_id"] for step in recent[:_STEPS_TO_BE_LIVE]}
        # A rule with little traffic, as a canary's, is live while it has news of its own.
        query = "SELECT id, fit_change FROM tierline.setups WHERE id = ANY (:ids)"
        fitted = {s["id"]: s["fit_change"] for s in self._database.rows(query, ids=setup_ids)}
        live |= {s["setup_id"] for s in recent if s["change"] > fitted.get(s["setup_id"], 0)}
        is_done = True
        for setup_id in setup_ids:
            fingerprints = (s["cheap_fingerprint"] for s in recent if s["setup_id"] == setup_id)
            if cheap := next(filter(None, fingerprints), None):
                may_train = setup_id in live and not row["is_paused"]
                change = row["change"] if may_train else None
                is_done &= self._update_setup(learner, setup_id, embedder, cheap, change)
        self._database.call("prune_versions", learner_id=learner.id)
        return is_done

    def _take_up_imports(self, learner: Learner, setup_ids: list[str]) -> None:
        query = "SELECT 1 FROM tierline.examples WHERE learner_id = :id AND population IS NULL"
        if self._database.value(f"{query} LIMIT 1", id=learner.id):
            texts = [seed.text for seed in training.examples_for(self._project, learner)]
            for setup_id in setup_ids:
                self._database.call("take_up_imports", setup_id=setup_id, seed_texts=texts)

    def _update_setup(
        self, learner: Learner, setup_id: str, embedder: str | None, cheap: str, change: int | None
    ) -> bool:
        """`change` is the newest that there is to train on; None if it is not to train."""
        states = self._database.rows("SELECT * FROM tierline.setups WHERE id = :id", id=setup_id)
        if not states:
            return True
        stored = StoredSetup(self._database, learner, states[0])
        certifying = Certifying(stored, floor, cheap) if (floor := stored.setup.floor) else None
        if certifying and certifying.note_any_drift():
            return False
        split = certifying.split_unread() if certifying and change else None
        if change:
            self._train(stored, certifying, embedder or "", cheap, split, change)
        if certifying:
            certifying.weigh_and_serve(self._trials)
        # What was held back for a trial is trained on next.
        return split is None

    def _train(
        self,
        stored: StoredSetup,
        certifying: Certifying | None,
        embedder: str,
        cheap: str,
        split: int | None,
        change: int,
    ) -> None:
        learner, most = stored.learner, self._project.config.learning.max_examples
        seeds = training.seeds_for(self._project, learner, stored.setup)
        inputs = fingerprint([embedder, cheap, most, [(seed.text, seed.answer) for seed in seeds]])
        is_changed = inputs != stored.state["fit_inputs"]
        if not (split or is_changed or training.has_enough_news(stored)):
            return
        through = split or newest_id(self._database, learner.id)
        trained = version_id = None
        if learner.embedding_tier:
            texts = [seed.text for seed in seeds]
            embeddings = self._embedding.of_seeds(learner.embedding_tier, embedder, texts)
            materials = training.Materials(embedder, cheap, most, through, seeds, embeddings)
            trained = training.train(stored, materials)
            version_id = training.save(stored, trained) if trained else None
            if trained and version_id is None:
                return
        stored.rows(
            "UPDATE tierline.setups SET fit_change = :change, fit_size = :size, "
            "fit_inputs = :inputs WHERE id = :setup AND fit_inputs IS NOT DISTINCT FROM :was",
            was=stored.state["fit_inputs"],
            change=0 if split else change,
            size=trained.answers if trained else 0,
            inputs=inputs,
        )
        if certifying and (trained or not learner.embedding_tier):
            certifying.try_to_open(trained, version_id, through)

"""Chooses a learner's training set, and makes a frozen version from it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from tierline.db.database import record
from tierline.db.queries import Row
from tierline.learning.examples import Scored, StoredSetup, right_answer, said, vectors_of, would_do
from tierline.learning.learners import Learner, Setup, Version, shortened
from tierline.learning.scoring import cheap_answers, gated
from tierline.project.project import Project
from tierline_policies.learned import gate, head

_FEWEST_NEW = 5
_FEWEST_ANSWERS = 30
_ENOUGH_ANSWERS = 500
_SURE = 0.6
_MOST_BOAST = 0.1
# Under a floor a version serves only after its trial, so frequent ones would be of no use.
_GROWTH = 0.02
_GROWTH_UNDER_A_FLOOR = 0.08
_FEWEST_SINCE_DRIFT = 100
# A version goes when one of its examples expires, so it is made of those that will stay a while.
_USABLE = """
    id <= :through AND embedder = :embedder AND coalesce(
        coalesce((SELECT finished_at FROM tierline.tasks WHERE id = e.task_id), created_at)
            > now() - (SELECT keep_content * 2 / 3 FROM tierline.settings), true)
"""
_HAS_HELPED = """
    (SELECT CASE WHEN reworked THEN false WHEN outcome <> 'pending' THEN outcome = 'resolved' END
     FROM tierline.tasks WHERE id = e.task_id AND state = 'completed') AS has_helped
"""


@dataclass(frozen=True)
class Seed:
    """What a head knows before any task: a choice's name, or one of the config's examples."""

    text: str
    answer: str
    origin: head.Origin


@dataclass(frozen=True)
class Materials:
    embedder: str
    cheap_fingerprint: str
    most_examples: int
    through: int
    """The id of the last example to learn from."""
    seeds: Sequence[Seed]
    seed_embeddings: Sequence[bytes]


@dataclass(frozen=True)
class Trained:
    version: Version
    taught_by: dict[str, int]
    held_out: dict[int, Scored]
    """For each example, what a version trained without it says."""

    @property
    def answers(self) -> int:
        return sum(number for origin, number in self.taught_by.items() if origin != "seen")


def seeds_for(project: Project, learner: Learner, setup: Setup) -> list[Seed]:
    """Examples take at most half of the room, and each choice has its turn."""
    names = [Seed(c.words, answer, "name") for answer, c in setup.choices.items() if c.words]
    examples = [seed for seed in examples_for(project, learner) if seed.answer in setup.choices]
    turns: dict[str, count[int]] = defaultdict(count)
    examples.sort(key=lambda seed: next(turns[seed.answer]))
    return names + examples[: project.config.learning.max_examples // 2]


def examples_for(project: Project, learner: Learner) -> tuple[Seed, ...]:
    key = project.config.learning.examples_key(learner.workflow, learner.step)
    examples = project.examples(key) if key and learner.kind == "head" else ()
    return tuple(Seed(shortened(text), answer, "example") for text, answer in examples)


def has_enough_news(stored: StoredSetup) -> bool:
    """Whether the examples have changed enough since the last training to train again."""
    share = _GROWTH_UNDER_A_FLOOR if stored.setup.floor else _GROWTH
    wanted = max(_FEWEST_NEW, int(stored.state["fit_size"] * share))
    teaches = "label IS NOT NULL OR strong_answer IS NOT NULL OR :is_gate"
    news = stored.value(
        f"""
        SELECT count(*) FROM (SELECT FROM tierline.examples WHERE learner_id = :learner
                              AND change > :since AND ({teaches}) LIMIT :wanted) changed
        """,
        since=stored.state["fit_change"],
        wanted=wanted,
        is_gate=stored.learner.kind == "gate",
    )
    is_stale = stored.value(
        "SELECT max(trained_at) < now() - interval '1 hour' FROM tierline.learned_versions "
        "WHERE learner_id = :learner AND weights IS NOT NULL"
    )
    return bool(news >= wanted or (news and is_stale))


def train(stored: StoredSetup, materials: Materials) -> Trained | None:
    """None if the examples are too few."""
    if stored.learner.kind == "gate":
        return _train_gate(stored, materials)
    taught = _taught(stored, materials)
    is_first = not (stored.setup.floor or stored.state["fit_size"])
    whole = _fit_head(materials, taught, is_first=is_first)
    recent = [entry for entry in taught if entry[0]["id"] > stored.state["drifted_after"]]
    if not (whole and _FEWEST_SINCE_DRIFT <= len(recent) < len(taught)):
        return whole
    # After a drift, older examples may mislead, or may still help.
    fits = [whole, _fit_head(materials, recent) or whole]
    return max(fits, key=lambda fit: sum(fit.held_out[r["id"]][0] == a for r, a, _ in recent))


def save(stored: StoredSetup, trained: Trained) -> int | None:
    """The version's id; None if an erasure or a rollback came first."""
    version_id: int | None = stored.database.call(
        "add_learned_version",
        learner_id=stored.learner.id,
        prompt_fingerprint=stored.setup.prompt_fingerprint,
        embedder=trained.version.embedder,
        weights=trained.version.model.to_bytes(),
        example_ids=list(trained.held_out),
        taught_by=record(trained.taught_by),
    )
    return version_id


_Taught = tuple[Row, str | None, head.Origin]


def _taught(stored: StoredSetup, materials: Materials) -> list[_Taught]:
    """Labels first, then the strong tier's answers to this prompt, then steps with neither."""
    setup, room = stored.setup, materials.most_examples - len(materials.seeds)
    by_text: dict[str, _Taught] = {}
    sources: tuple[tuple[head.Origin, str], ...] = (
        ("label", "label IS NOT NULL"),
        ("teacher", "label IS NULL AND strong_answer IS NOT NULL AND prompt_fingerprint = :prompt"),
        ("seen", "label IS NULL AND strong_answer IS NULL AND prompt_fingerprint = :prompt"),
    )
    for origin, condition in sources:
        rows = stored.examples(
            f"{condition} AND {_USABLE}",
            most=max(room - len(by_text), 0),
            more=", embedding, md5(text) AS digest",
            through=materials.through,
            embedder=materials.embedder,
        )
        for row in reversed(rows):
            is_label = origin == "label"
            answer = right_answer(setup, row) if is_label else said(setup, row["strong_answer"])
            if origin == "seen" or answer in setup.choices:
                by_text.setdefault(row["digest"], (row, answer, origin))
    return list(by_text.values())


def _fit_head(
    materials: Materials, taught: Sequence[_Taught], *, is_first: bool = False
) -> Trained | None:
    """The first to serve with no floor must be about as often right as it claims.

    Later ones cannot be held to that, since the strong tier then answers only the hard cases.
    """
    seeds = materials.seeds
    answers = [seed.answer for seed in seeds] + [answer for _, answer, _ in taught]
    origins = [seed.origin for seed in seeds] + [origin for _, _, origin in taught]
    real = [i for i, origin in enumerate(origins) if origin not in ("name", "seen")]
    # A head that has seen one answer, or a handful, would be sure of everything.
    if len(real) < _FEWEST_ANSWERS or len({answers[index] for index in real}) < 2:
        return None
    rows = [{"embedding": embedding} for embedding in materials.seed_embeddings]
    model, guesses = head.fit(vectors_of(rows + [row for row, _, _ in taught]), answers, origins)
    sure = [index for index in real if guesses.scores[index] >= _SURE]
    boasts = [guesses.scores[index] - (guesses.answers[index] == answers[index]) for index in sure]
    if is_first and len(real) < _ENOUGH_ANSWERS and sure and np.mean(boasts) > _MOST_BOAST:
        return None
    held_out: dict[int, Scored] = {
        row["id"]: (guesses.answers[index], float(guesses.scores[index]))
        for index, (row, _, _) in enumerate(taught, start=len(seeds))
    }
    return Trained(Version(materials.embedder, model), Counter(map(str, origins)), held_out)


def _train_gate(stored: StoredSetup, materials: Materials) -> Trained | None:
    known: dict[int, tuple[Row, bool]] = {}
    for condition in ("label IS NOT NULL", "(strong_answer IS NOT NULL OR is_sampled)", "true"):
        for row in stored.examples(
            f"{condition} AND prompt_fingerprint = :prompt AND cheap_answer IS NOT NULL "
            "AND coalesce(cheap_fingerprint, :cheap) = :cheap "
            f"AND id > :drifted_after AND {_USABLE}",
            most=materials.most_examples,
            more=f", embedding, text, {_HAS_HELPED}",
            through=materials.through,
            embedder=materials.embedder,
            cheap=materials.cheap_fingerprint,
        )[::-1]:
            verdict = would_do(stored.setup, row)
            if verdict is not None and len(known) < materials.most_examples:
                known[row["id"]] = row, verdict
    rows, did_do = [row for row, _ in known.values()], [verdict for _, verdict in known.values()]
    if len(did_do) < gate.MIN_ROWS:
        return None
    prompts = [row["text"] for row in rows]
    model, before, after = gate.fit_gate(vectors_of(rows), prompts, cheap_answers(rows), did_do)
    taught_by = {"would do": int(np.sum(did_do)), "would not": did_do.count(False)}
    held_out = gated(stored.setup, rows, before, after)
    return Trained(Version(materials.embedder, model), taught_by, held_out)

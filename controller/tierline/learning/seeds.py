"""What a head knows before any task: its choices' names, and the config's examples."""

from dataclasses import dataclass

from tierline.learning.learners import Learner, Setup, shortened
from tierline.project.project import Project
from tierline_policies.learned.head import Origin


@dataclass(frozen=True)
class Seed:
    text: str
    answer: str
    origin: Origin


def seeds_for(project: Project, learner: Learner, setup: Setup) -> list[Seed]:
    """Examples take at most half of the room, and each choice has its turn."""
    names = [Seed(c.words, answer, "name") for answer, c in setup.choices.items() if c.words]
    turns: dict[str, int] = {}
    ranked: list[tuple[int, int, Seed]] = []
    for seed in examples_for(project, learner):
        if seed.answer in setup.choices:
            turns[seed.answer] = turns.get(seed.answer, 0) + 1
            ranked.append((turns[seed.answer], len(ranked), seed))
    room = project.config.learning.max_examples // 2
    return names + [seed for _, _, seed in sorted(ranked)[:room]]


def examples_for(project: Project, learner: Learner) -> tuple[Seed, ...]:
    key = project.config.learning.examples_key(learner.workflow, learner.step)
    examples = project.examples(key) if key and learner.kind == "head" else ()
    return tuple(Seed(shortened(text), answer, "example") for text, answer in examples)

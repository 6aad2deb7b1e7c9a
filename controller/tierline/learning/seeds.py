"""What a head knows before any task: its choices' names, and the config's examples."""

import logging
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from tierline.base.errors import InvalidRequest
from tierline.steps.tutor import Learner, Setup, shortened
from tierline.tables.sheet import Column, TableOptions, read_sheet
from tierline_policies.routing.answers import comparable

if TYPE_CHECKING:
    from tierline.project.project import Project
    from tierline_policies.learned.head import Origin

_COLUMNS = (Column("text", required=True), Column("label", "json", required=True))


@dataclass(frozen=True)
class Seed:
    text: str
    answer: str
    origin: "Origin"


def seeds_for(project: "Project", learner: Learner, setup: Setup) -> list[Seed]:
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


def examples_for(project: "Project", learner: Learner) -> tuple[Seed, ...]:
    key = project.config.learning.examples_key(learner.workflow, learner.step)
    return read_examples(project, key) if key and learner.kind == "head" else ()


def read_examples(project: "Project", key: str) -> tuple[Seed, ...]:
    """Raises ConfigError."""
    given = project.config.learning.examples[key]
    path = project.folder / given.file
    try:
        changed_ns = path.stat().st_mtime_ns if path.is_file() else 0
        return _read(path, changed_ns, given.text, given.label, given.encoding)
    except InvalidRequest as error:
        raise project.file.error(["learning", "examples", key], _with_keys(str(error))) from None


def _with_keys(message: str) -> str:
    """The config has keys where a command has flags."""
    message = re.sub(r"--column (text|label)=HEADER", r"`\1: HEADER`", message)
    return message.replace("--encoding", "`encoding: NAME`")


@lru_cache(maxsize=64)
def _read(
    path: Path, changed_ns: int, text: str, label: str, encoding: str | None
) -> tuple[Seed, ...]:
    options = TableOptions(encoding, headers={"text": text, "label": label})
    sheet = read_sheet(path, _COLUMNS, options)
    for note in (note for note in sheet.notes if "--encoding" in note):
        logging.getLogger(__name__).warning("%s: %s", path, _with_keys(note))
    if sheet.problems:
        raise InvalidRequest(f"{path}:{sheet.problems[0].line}: {sheet.problems[0].message}")
    return tuple(
        Seed(shortened(row.values["text"]), comparable(row.values["label"]), "example")
        for row in sheet.rows
    )

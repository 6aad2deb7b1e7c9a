"""Reads the labelled examples that the config names for a step."""

import logging
import re
from functools import lru_cache
from pathlib import Path

from tierline.base.errors import InvalidRequest
from tierline.config.model import ExampleFile
from tierline.tables.sheet import Column, read_sheet
from tierline.tables.table import TableOptions
from tierline_policies.routing.answers import comparable

_COLUMNS = (Column("text", required=True), Column("label", "json", required=True))

Example = tuple[str, str]
"""A text, and its label in comparable form."""


def read_examples(folder: Path, given: ExampleFile) -> tuple[Example, ...]:
    """Raises InvalidRequest."""
    path = folder / given.file
    changed_ns = path.stat().st_mtime_ns if path.is_file() else 0
    return _read(path, changed_ns, given.text, given.label, given.encoding)


def with_keys(message: str) -> str:
    """The config has keys where a command has flags."""
    message = re.sub(r"--column (text|label)=HEADER", r"`\1: HEADER`", message)
    return message.replace("--encoding", "`encoding: NAME`")


@lru_cache(maxsize=64)
def _read(
    path: Path, changed_ns: int, text: str, label: str, encoding: str | None
) -> tuple[Example, ...]:
    options = TableOptions(encoding, headers={"text": text, "label": label})
    sheet = read_sheet(path, _COLUMNS, options)
    for note in (note for note in sheet.notes if "--encoding" in note):
        logging.getLogger(__name__).warning("%s: %s", path, with_keys(note))
    if sheet.problems:
        raise InvalidRequest(f"{path}:{sheet.problems[0].line}: {sheet.problems[0].problem}")
    return tuple((row.values["text"], comparable(row.values["label"])) for row in sheet.rows)

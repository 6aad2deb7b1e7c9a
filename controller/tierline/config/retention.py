"""The config's `retention`: how long each part of a task is kept after the task ends."""

import re
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator, WithJsonSchema

from tierline.base.durations import to_seconds
from tierline.base.validation import Strict

# A unit is required: `content: 30`, read as seconds, would destroy a month of content.
_WRITTEN = r"^(task_end|forever|\d+(\.\d+)?\s*(ms|s|m|h|d))$"


def _checked(written: object) -> str:
    if not isinstance(written, str) or not re.fullmatch(_WRITTEN, written):
        raise ValueError(
            f"{written!r} is not a time to keep it for; write 30d, 12h, task_end or forever"
        )
    _to_timedelta(written)
    return written


def _to_timedelta(written: str) -> timedelta | None:
    if written == "forever":
        return None
    return timedelta(seconds=0 if written == "task_end" else to_seconds(written))


Keep = Annotated[
    str, BeforeValidator(_checked), WithJsonSchema({"type": "string", "pattern": _WRITTEN})
]


class Retention(Strict):
    """How long to keep each part after a task ends: a time with a unit, `task_end` or `forever`."""

    content: Keep = "forever"
    """Inputs, prompts, answers, signals, labels and the text of errors."""
    output: Keep | None = None
    """The task's own result. By default, as `content`."""
    spans: Keep = "forever"
    drafts: Literal["on_request"] | bool = "on_request"
    """Who gets unchecked text: readers that ask; if true, all that do not decline; or none."""

    def shows_drafts(self, asked: bool | None) -> bool:
        """To a reader, who may not have said."""
        return self.drafts is True if asked is None else asked and self.drafts is not False

    def lengths(self) -> dict[str, timedelta | None]:
        """By part. None is for ever, and zero is the task's end."""
        written = self.model_dump(exclude={"drafts"}) | {"output": self.output or self.content}
        return {part: _to_timedelta(keep) for part, keep in written.items()}

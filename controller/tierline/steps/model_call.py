"""What a workflow asks of a model step."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tierline.base.payloads import fingerprint
from tierline.steps.pricing import InputSize
from tierline.wire.model import ModelAnswer, ModelRequest, ToolCall
from tierline_policies.routing.answers import Choice, choices_in
from tierline_policies.routing.reasons import Reason


@dataclass(frozen=True)
class Verdict:
    reason: Reason | None = None
    """None for an answer that will do."""
    problem: str = ""
    """The reason in words, for people and for a repair."""
    check_passed: bool | None = None
    """None when the workflow's check did not run."""
    text: str | None = None
    """What to journal in place of the answer's text."""
    tool_calls: list[ToolCall] | None = None
    """And in place of its calls."""
    shortfall: str | None = None
    """Why there was no money for its judge."""


EMPTY = Verdict(Reason.EMPTY, "it was empty")


def off_schema(problem: str) -> Verdict:
    return Verdict(Reason.SCHEMA, f"it does not fit the schema ({problem})")


def unknown_tool(call: ToolCall) -> Verdict:
    return Verdict(Reason.SCHEMA, f"it called {call.name!r:.80}, which is not one of its tools")


def wrong_arguments(call: ToolCall, problem: str) -> Verdict:
    return Verdict(Reason.SCHEMA, f"it gave {call.name} wrong arguments ({problem})")


@dataclass(frozen=True)
class ModelCall:
    request: ModelRequest
    check: Callable[[ModelAnswer], Verdict]
    turn: int | None = None
    kind: str | None = None
    is_checked: bool = False
    redacted_as: str | None = None
    can_mend: Callable[[ModelAnswer], bool] = lambda answer: False
    """Whether the caller has its own way to mend a bad answer, which an error would deny it."""

    @cached_property
    def described(self) -> dict[str, Any]:
        # Without defaults, a field added in a later release leaves old fingerprints alone.
        return self.request.model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def size(self) -> InputSize:
        return InputSize.of(self.request)

    @cached_property
    def prompt_fingerprint(self) -> str:
        """Of the instructions, the schema and the tools, which stay the same from task to task."""
        instructions = [m for m in self.request.messages if m["role"] in ("system", "developer")]
        return fingerprint(self.described | {"messages": instructions})

    @cached_property
    def choices(self) -> dict[str, Choice]:
        """Empty unless the answer is one of a fixed set."""
        schema = None if self.request.tools else self.request.output_schema
        return _choices_in(json.dumps(schema))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.described)


@lru_cache(maxsize=256)
def _choices_in(schema: str) -> dict[str, Choice]:
    return choices_in(json.loads(schema))

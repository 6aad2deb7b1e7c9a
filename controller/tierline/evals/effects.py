"""What an eval's task has in place of its tools and waits, and how its answers are scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from tierline.base.errors import ToolError
from tierline.base.payloads import with_defaults_fixed
from tierline.base.validation import describe
from tierline.steps.effects import Effects
from tierline.steps.step import Place, Step, StepEnd, WorkflowFault
from tierline.steps.tool import Arguments, Tool
from tierline.tasks.leases import Lease
from tierline_policies.routing.answers import comparable, unwrapped

# SQL reads both of these when the task ends.
_VERDICT_STEP = "verdict"
_RIGHT = "right"
_MOST_SKIPPED_WAITS = 1000


@dataclass
class Case(Effects):
    """Made anew for each run of its task."""

    output: list[Any] = field(default_factory=list)
    """The expected output, or nothing, since None may be expected."""
    steps: dict[str, Any] = field(default_factory=dict)
    must_resolve: bool = False
    compare: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    signals: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._answers: dict[str, str] = {}
        self._skipped_waits = count(1)

    def tool_end(self, step: Step, tool: Tool[..., Any], arguments: Arguments) -> StepEnd | None:
        with_defaults = tool.signature.bind(*arguments.args, **arguments.kwargs)
        with_defaults.apply_defaults()
        given = self._result_of(tool.name, with_defaults.arguments)
        if given is None and tool.options.safe_in_evals:
            return None
        if given is None:
            raise WorkflowFault(
                f"an eval does not run tool '{tool.name}', and the case has no result for "
                f"{step.request!s:.100}; add one under `tools`, or declare the tool "
                "with `@tool(safe_in_evals=True)`"
            )
        if given.get("raises"):
            return StepEnd.failure(ToolError(f"{tool.name} raised {given['raises']}"))
        try:
            return StepEnd(result=tool.dump_result(given["returns"]))
        except TypeError as error:
            raise WorkflowFault(f"tool '{tool.name}', as the case gives it: {error}") from None

    def _result_of(self, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """The first entry that fits the call."""
        plain = to_jsonable_python(arguments, by_alias=True, fallback=str)
        for entry in self.tools:
            wanted = entry.get("with", {}).items()
            if entry["tool"] == tool and all(k in plain and plain[k] == v for k, v in wanted):
                return entry
        return None

    def wait_end(self, step: Step, read: Callable[[Any], Any], timeout_s: float | None) -> StepEnd:
        """Nobody is asked: the case answers, or the draft stands, or the time is up."""
        place = step.place
        if next(self._skipped_waits) > _MOST_SKIPPED_WAITS:
            raise WorkflowFault(
                f"an eval skips waits, and '{place.path}' comes round without end; "
                "give the case the signal or the tool's result that ends the loop"
            )
        if step.kind == "sleep":
            return StepEnd()
        if name := next((name for name in (place.path, place.name) if name in self.signals), None):
            if (value := self.signals[name]) is None:
                return StepEnd()
            try:
                return StepEnd(result={"value": with_defaults_fixed(value, read(value))})
            except ValidationError as error:
                raise WorkflowFault(
                    f"the case's signal '{name}' does not fit: {describe(error)}"
                ) from None
        if step.request["takes_draft"]:
            return StepEnd(result={"value": step.request["draft"]})
        if timeout_s is None:
            raise WorkflowFault(
                f"an eval does not wait for '{place.path}', and the case has no answer to it; "
                "add one under `signals`"
            )
        return StepEnd()

    def note_answer(self, place: Place, text: str) -> None:
        self._answers[place.path] = text

    def closing_values(self, output: Any, resolved: bool | None) -> dict[str, str]:
        """Scored now, since retention may drop the answers as the task ends."""
        plain = to_jsonable_python(output, by_alias=True, fallback=str)
        faults = [self._difference("the output", plain, wanted) for wanted in self.output]
        for step, wanted in self.steps.items():
            paths = [path for path in self._answers if path.rpartition("/")[2] == step]
            paths = [step] if step in self._answers else sorted(paths)
            if len(paths) == 1:
                faults.append(self._difference(f"step '{step}'", self._answers[paths[0]], wanted))
            elif paths:
                faults.append(f"several steps are named '{step}'; name one, such as {paths[0]}")
            else:
                faults.append(f"step '{step}' gave no answer")
        if self.must_resolve and not resolved:
            faults.append("the workflow did not resolve it")
        return {_VERDICT_STEP: "; ".join(filter(None, faults)) or _RIGHT}

    def _difference(self, what: str, given: Any, wanted: Any) -> str | None:
        if comparable(given, self.compare) == comparable(wanted, self.compare):
            return None
        given, wanted = unwrapped(given, self.compare), unwrapped(wanted, self.compare)
        return f"{what} is {given!r:.100}, not {wanted!r:.100}"


def effects_for(lease: Lease) -> Effects:
    """An eval's task that has lost its case gets an empty one, and so still has no effects."""
    return Case(**(lease.eval_case or {})) if lease.task.purpose == "eval" else Effects()

"""What an eval's task has in place of the outside world, and how its answers are judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from tierline.steps.journal import Place, Task, WorkflowFault
from tierline_policies.routing.answers import comparable, unwrapped

# SQL reads both of these when the task ends.
VERDICT_STEP = "verdict"
_RIGHT = "right"
_MOST_SKIPPED_WAITS = 1000


@dataclass
class Case:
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
        self._skipped_waits: list[str] = []

    def result_of(self, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """The first entry that fits the call."""
        plain = to_jsonable_python(arguments, by_alias=True, fallback=str)
        for entry in self.tools:
            wanted = entry.get("with", {}).items()
            if entry["tool"] == tool and all(k in plain and plain[k] == v for k, v in wanted):
                return entry
        return None

    def count_skipped_wait(self, path: str) -> None:
        self._skipped_waits.append(path)
        if len(self._skipped_waits) > _MOST_SKIPPED_WAITS:
            raise WorkflowFault(
                f"an eval skips waits, and '{path}' comes round without end; "
                "give the case the signal or the tool's result that ends the loop"
            )

    def note_answer(self, place: Place, text: str) -> None:
        self._answers[place.path] = text

    def verdict(self, output: Any, resolved: bool | None) -> str:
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
        return "; ".join(filter(None, faults)) or _RIGHT

    def _difference(self, what: str, given: Any, wanted: Any) -> str | None:
        if comparable(given, self.compare) == comparable(wanted, self.compare):
            return None
        given, wanted = unwrapped(given, self.compare), unwrapped(wanted, self.compare)
        return f"{what} is {given!r:.100}, not {wanted!r:.100}"


@dataclass(frozen=True)
class EvalTask(Task):
    case: Case = field(default_factory=Case)


def case_of(task: Task) -> Case | None:
    """An eval's task that has lost its case gets an empty one, and so still has no effects."""
    if isinstance(task, EvalTask):
        return task.case
    return Case() if task.purpose == "eval" else None

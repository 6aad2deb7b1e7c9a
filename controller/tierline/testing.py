"""Run a workflow in a unit test, with scripted answers and no services."""

import copy
import difflib
import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid4

from tierline.base.payloads import to_json_value
from tierline.engines.registry import ConfigFile
from tierline.steps.acceptance import Acceptance
from tierline.steps.attempts import Allowance, Attempt, Settlement
from tierline.steps.effects import Effects
from tierline.steps.execution import Execution
from tierline.steps.journal import PersonsWork, Recorded, Signal
from tierline.steps.step import Place, Step, StepEnd, Task, WorkflowFault
from tierline.steps.tool import Arguments, Tool, as_tool
from tierline.wire.model import Load, ModelAnswer, ModelRequest, ToolCall
from tierline.workflows.definition import Workflow
from tierline.workflows.execute import Completion, execute
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.reasons import Reason

__all__ = ["Result", "StepRecord", "calls", "in_order", "run_workflow"]


@dataclass(frozen=True)
class _InOrder:
    answers: tuple[Any, ...]


def in_order(first: Any, *others: Any) -> _InOrder:
    """Successive answers to one step name: for its turns, its repeats and its escalations."""
    return _InOrder((first, *others))


def calls(tool: Callable[..., Any] | str, /, **arguments: Any) -> ToolCall:
    """An agent's turn that calls a tool. A list of them is one turn with several calls."""
    return ToolCall(id="", name=_name_of(tool), arguments=json.dumps(to_json_value(arguments)))


def _name_of(tool: Callable[..., Any] | str) -> str:
    return tool if isinstance(tool, str) else as_tool(tool).name


@dataclass(frozen=True)
class StepRecord:
    path: str
    kind: str
    request: Any
    """A model step's messages, schema and tools, or a tool's arguments."""
    rejected: list[str]
    """Why each rejected answer was."""


@dataclass(frozen=True)
class Result:
    output: Any
    outcome: str
    steps: list[StepRecord]
    reworked: bool


def run_workflow(
    workflow: Workflow,
    task_input: Any,
    *,
    answers: Mapping[str, Any] | None = None,
    tools: Mapping[Any, Callable[..., Any]] | None = None,
    tenant: str = "default",
) -> Result:
    """Run `workflow` through the real step loop, then replay it as a crash would.

    `answers` maps a step's name or path to its answer, to `in_order(...)`, or to a function of
    the chat messages. For a wait or a person it is the value, None for a timeout, or a function
    of the draft. `tools` maps a tool, or its name, to its stub; other tools really run.
    Raises what the workflow raises, and AssertionError if a step has no answer or the replay
    goes another way.
    """
    if not isinstance(workflow, Workflow):
        raise TypeError(
            f"{workflow!r:.60} is not a workflow; put @workflow on it, or on its caller"
        )
    script = _Script(answers or {})
    stubs = _Stubs(tools or {}, script.steps)
    # One tier for each scripted answer, so that a rejected one escalates to the next.
    tiers = [f"answer-{number + 1}" for number in range(script.longest)]
    tier = {
        "engine": "openai",
        "base_url": "http://scripted.invalid",
        "images": True,
        "model": "scripted",
        "region": "test",
        "price": {"usd_per_hour": 0},
    }
    config = _Anywhere.model_validate({"workflows": "test", "tiers": dict.fromkeys(tiers, tier)})
    policy = Policy.model_validate({"name": "test", "repairs": 0, "rules": [{"route": tiers}]})
    stored_input = workflow.accept_input(to_json_value(task_input))
    task = Task(uuid4(), None, workflow.name, tenant, "test", None, stored_input)

    def run_once() -> Completion:
        execution = Execution(
            task,
            config,
            policy,
            dict.fromkeys(tiers, script),
            script,
            workflow.data_class,
            acceptance=Acceptance,
            effects=stubs,
            replay_patience_s=1,
        )
        try:
            return execute(workflow, execution)
        except WorkflowFault as fault:
            raise AssertionError(str(fault)) from None

    completion = run_once()
    script.is_replay = True
    run_once()
    resolved = completion.resolved
    outcome = "pending" if resolved is None else "resolved" if resolved else "unresolved"
    return Result(completion.output, outcome, list(script.steps.values()), script.reworked)


class _Stubs(Effects):
    def __init__(
        self, tools: Mapping[Any, Callable[..., Any]], steps: Mapping[object, StepRecord]
    ) -> None:
        self._stubs = {_name_of(tool): stub for tool, stub in tools.items()}
        self._typed_names = [name for name in tools if isinstance(name, str)]
        self._steps = steps
        for name, stub in self._stubs.items():
            if not callable(stub):
                raise TypeError(
                    f"the stub for '{name}' is not a function; write `lambda *_, **__: result`"
                )

    def function_of(self, tool: Tool[..., Any]) -> Callable[..., Any]:
        return self._stubs.get(tool.name, tool.function)

    def tool_end(self, step: Step, tool: Tool[..., Any], arguments: Arguments) -> None:
        """Refuses a misspelt stub. A like name may also be that of a tool on another path."""
        if tool.name in self._stubs:
            return
        for name in difflib.get_close_matches(tool.name, self._typed_names, cutoff=0.75):
            called = (each.path.rpartition("/")[2] for each in list(self._steps.values()))
            if name not in called and not _is_users_function(name):
                raise WorkflowFault(
                    f"the stub '{name}' names no known function, and tool '{tool.name}' would "
                    "really run; mend the name, or use its tool itself as the key"
                )


def _is_users_function(name: str) -> bool:
    spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return any(
        callable(space.get(name))
        and not (space.get("__file__") or sys.prefix).startswith((sys.prefix, sys.base_prefix))
        for space in spaces
    )


class _Anywhere(ConfigFile):
    """Residency is the real config's matter."""

    def region_bar(self, data_classes: Sequence[str], region: str | None) -> None:
        return None

    def allows_redaction(self, workflow: str, of: str, to: str) -> bool:
        return True


class _Script:
    """Both the journal and every tier's engine."""

    def __init__(self, answers: Mapping[str, Any]) -> None:
        self._answers = answers
        self._times_asked: Counter[str] = Counter()
        self._recorded: dict[tuple[str, int], Recorded] = {}
        self._step_of_attempt: dict[str, Step] = {}
        self.steps: dict[object, StepRecord] = {}
        self.is_replay = False
        self.reworked = False
        self.longest = max(
            (len(answer.answers) for answer in answers.values() if isinstance(answer, _InOrder)),
            default=1,
        )

    def recorded(self) -> Mapping[tuple[str, int], Recorded]:
        return copy.deepcopy(self._recorded)

    def hold(self, step: Step, attempt: Attempt) -> None:
        self.write_step(step, None)
        self._step_of_attempt[str(attempt.id)] = step

    def settle(self, attempt: Attempt, settlement: Settlement, end: StepEnd | None) -> None:
        step = self._step_of_attempt[str(attempt.id)]
        if settlement.state == "rejected":
            self.steps[step.id].rejected.append(settlement.problem or "")
        if end:
            self.write_step(step, end)

    def write_step(self, step: Step, end: StepEnd | None) -> None:
        place = step.place
        if self.is_replay:
            raise WorkflowFault(
                f"on replay the workflow ran step '{place.path}', which it first did not; "
                "it must take the same path when it gets the same results"
            )
        self.steps.setdefault(step.id, StepRecord(place.path, step.kind, step.request, []))
        if end:
            kept = Recorded(step.id, place.path, step.kind, step.fingerprint, copy.deepcopy(end))
            self._recorded[place.scope, place.position] = kept

    def pause(self, seconds: float) -> None:
        """Tests do not wait."""

    def conclude(
        self, attempt_id: UUID, rejection: Reason | None, problem: str, end: StepEnd | None
    ) -> None:
        raise AssertionError("the tests' policy has no judge")

    def allowance(self, place: Place) -> Allowance:
        return Allowance()

    def await_money(self, recheck_s: float) -> None:
        raise AssertionError("tests have no caps")

    def tracing(self, attempt: Attempt) -> AbstractContextManager[None]:
        return nullcontext()

    def mark_critical(self, attempt_ids: list[UUID]) -> None:
        """Tests keep no times."""

    def poll(self, step: Step, timeout_s: float | None) -> Signal | StepEnd | None:
        self.write_step(step, None)
        value = None if step.kind == "sleep" else self._next_answer(step)
        if callable(value):
            value = value(step.request.get("draft"))
        if value is not None:
            return Signal(0, to_json_value(value))
        if timeout_s is None:
            raise WorkflowFault(f"step '{step.place.path}' has no timeout; script a value for it")
        self.write_step(step, StepEnd())
        return StepEnd()

    def take_signal(self, step: Step, signal: Signal, work: PersonsWork | None) -> bool:
        self.reworked |= bool(work and work.is_rework)
        self.write_step(step, StepEnd(result={"value": signal.value}))
        return True

    def reject_signal(self, step: Step, signal: Signal, problem: str) -> None:
        raise WorkflowFault(f"the value scripted for '{step.place.path}' does not fit: {problem}")

    def give_up(self, fault: WorkflowFault) -> None:
        """Nothing can stop such a loop here."""

    def load(self) -> Load:
        return Load()

    def call(self, request: ModelRequest, *, attempt_id: str, timeout_s: float) -> ModelAnswer:
        answer = self._next_answer(self._step_of_attempt[attempt_id])
        if callable(answer):
            answer = answer(request.messages)
        listed = answer if isinstance(answer, list) else [answer]
        if listed and all(isinstance(item, ToolCall) for item in listed):
            numbered = [
                call.model_copy(update={"id": f"call_{len(request.messages)}_{index}"})
                for index, call in enumerate(listed)
            ]
            return ModelAnswer(tool_calls=numbered, finish_reason="tool_calls")
        value = to_json_value(answer)
        if request.output_schema and list(request.output_schema.get("properties", ())) == ["value"]:
            value = value if isinstance(value, dict) and "value" in value else {"value": value}
        return ModelAnswer(text=value if isinstance(value, str) else json.dumps(value))

    def _next_answer(self, step: Step) -> Any:
        key = step.place.path if step.place.path in self._answers else step.place.name
        if key not in self._answers:
            raise WorkflowFault(f"step '{key}' has no scripted answer; add it to `answers`")
        answer = self._answers[key]
        if not isinstance(answer, _InOrder):
            return answer
        index = self._times_asked[key]
        self._times_asked[key] += 1
        if index >= len(answer.answers) and not self.steps[step.id].rejected:
            raise WorkflowFault(f"step '{key}' was asked more than {index} times; add an answer")
        # A rejected last answer is given again by the remaining tiers, and so fails the step.
        return answer.answers[min(index, len(answer.answers) - 1)]

"""Steps that park a task, and steps that fix a value for every replay."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tierline.base.errors import one_line
from tierline.base.payloads import fingerprint, to_json_value, with_defaults_fixed
from tierline.base.validation import describe
from tierline.steps.execution import Execution
from tierline.steps.journal import PersonsWork, Signal
from tierline.steps.step import Parked, Place, Step, StepEnd, StepKind, WorkflowFault


@dataclass(frozen=True)
class Question:
    text: str | None
    draft: Any
    usual_minutes: Decimal | None
    sets_type: bool
    """The answer is of the draft's own type, so the draft as it stands is always one."""


def run_wait_step(
    execution: Execution,
    place: Place,
    output: TypeAdapter[Any],
    timeout_s: float | None,
    question: Question | None = None,
) -> Any:
    """A signal's value, or None once the time is up. Raises Parked until then."""
    kind: StepKind = "human" if question else "wait"
    # The timeout is no part of the fingerprint: the first one stands, as a time in the journal.
    asked = {"question": question.text, "draft": question.draft} if question else {}
    try:
        request = to_json_value(asked)
    except ValueError as error:
        raise WorkflowFault(
            f"JSON cannot hold the draft of '{place.path}' ({error}); "
            "give plain data or a pydantic model"
        ) from None
    recorded = execution.recall(place, kind, fingerprint(asked))

    def read(value: Any) -> Any:
        if question and question.sets_type and value == request["draft"]:
            return question.draft
        return output.validate_json(json.dumps(value))

    end = recorded.end
    if end is None:
        takes_draft = bool(question and question.sets_type)
        request |= {"schema": output.json_schema(), "takes_draft": takes_draft}
        minutes = question.usual_minutes if question else None
        step = Step(recorded.id, place, kind, recorded.fingerprint, request, usual_minutes=minutes)
        if end := execution.effects.wait_end(step, read, timeout_s):
            execution.journal.write_step(step, end)
        else:
            end = _next_signal(execution, step, read, timeout_s, question)
    return None if end.result is None else read(end.result["value"])


def _next_signal(
    execution: Execution,
    step: Step,
    read: Callable[[Any], Any],
    timeout_s: float | None,
    question: Question | None,
) -> StepEnd:
    journal = execution.journal
    while isinstance(news := journal.poll(step, timeout_s), Signal):
        try:
            value = read(news.value)
        except ValidationError as error:
            journal.reject_signal(step, news, describe(error))
        except Exception as error:
            journal.reject_signal(step, news, f"a validator raised {one_line(error)}")
        else:
            is_the_draft = question is not None and value is question.draft
            kept = news.value if is_the_draft else with_defaults_fixed(news.value, value)
            work = None
            if question:
                is_rework = _is_edit(step.request["draft"], value, read)
                source = execution.sources.of(step.request["draft"], step.place.scope)
                work = PersonsWork(is_rework, source)
            if journal.take_signal(step, replace(news, value=kept), work):
                return StepEnd(result={"value": kept})
    if news is None:
        raise Parked
    return news


def _is_edit(draft: Any, answer: Any, read: Callable[[Any], Any]) -> bool:
    if draft is None or isinstance(draft, bool) != isinstance(answer, bool):
        return False
    try:
        # Both, since a draft may hold types that JSON does not bring back.
        return bool(read(draft) != answer and to_json_value(answer) != draft)
    except Exception:
        # The answer is of another type, such as one of a few choices, so it edits nothing.
        return False


def run_sleep_step(execution: Execution, place: Place, seconds: float) -> None:
    recorded = execution.recall(place, "sleep", "")
    step = Step(recorded.id, place, "sleep", "", {"seconds": seconds})
    if recorded.end is None and (end := execution.effects.wait_end(step, str, seconds)):
        execution.journal.write_step(step, end)
    elif not (recorded.end or execution.journal.poll(step, seconds)):
        raise Parked


def run_value_step(execution: Execution, place: Place, value: str) -> str:
    """The value that the step had the first time."""
    recorded = execution.recall(place, "value", "")
    end = recorded.end
    if end is None:
        end = StepEnd(result=value)
        execution.journal.write_step(Step(recorded.id, place, "value", "", None), end)
    return str(end.result)

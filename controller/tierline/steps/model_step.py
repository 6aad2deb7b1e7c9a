"""A model step: from the journal, or else by facts, a decision and its route."""

from tierline.base.errors import TierUnavailable
from tierline.steps.execution import Execution
from tierline.steps.journal import Place, Recorded, Step, StepEnd
from tierline.steps.lesson import begin_lesson
from tierline.steps.model_call import ModelCall
from tierline.steps.model_facts import gather_facts
from tierline.steps.pricing import InputSize
from tierline.steps.route import Route
from tierline.wire.model import ModelAnswer
from tierline_policies.routing.decision import decide


def run_model_step(execution: Execution, place: Place, call: ModelCall) -> ModelAnswer:
    """The accepted answer. Raises StepError."""
    recorded = execution.recall(place, "model", call.fingerprint)
    end = recorded.end or _run(execution, place, call, recorded)
    answer = ModelAnswer.model_validate(end.unwrap(recorded.id))
    execution.sources.note(recorded.id, place.scope, answer.text)
    return answer


def _run(execution: Execution, place: Place, call: ModelCall, recorded: Recorded) -> StepEnd:
    classes = execution.data_classes
    size = InputSize.of(call.request)
    refusal = _redaction_refusal(execution, call.redacted_as, size)
    if call.redacted_as and classes and not refusal:
        classes = [call.redacted_as]
    facts = gather_facts(execution, place, call, size, classes)
    decision = decide(execution.policy, facts)
    lesson = None if refusal else begin_lesson(execution, recorded.id, facts, call, decision)
    if lesson:
        decision = lesson.decision
    step = Step(
        recorded.id,
        place,
        "model",
        recorded.fingerprint,
        call.described,
        prompt_fingerprint=call.prompt_fingerprint,
        facts=facts,
        decision=decision,
    )
    route = Route(execution, step, call, size, decision, recorded.answers, lesson)
    return route.fail(TierUnavailable, refusal) if refusal else route.follow()


def _redaction_refusal(execution: Execution, lower: str | None, size: InputSize) -> str | None:
    if lower and size.images:
        return "only text can be marked as redacted; send the image in a step of its own"
    workflow = execution.task.workflow
    for own in execution.data_classes:
        if lower and not execution.config.allows_redaction(workflow, own, lower):
            return (
                f"the config does not let '{workflow}' mark {own} data as {lower}; "
                f"add `{{of: {own}, to: {lower}}}` under `redactions`"
            )
    return None

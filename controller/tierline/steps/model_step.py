"""A model step: from the journal, or else by facts, a decision and its route."""

from collections.abc import Sequence
from uuid import UUID

from tierline.base.errors import TierUnavailable
from tierline.steps.acceptance import Acceptance, AcceptanceHook
from tierline.steps.attempts import PastAnswer
from tierline.steps.context import StepContext
from tierline.steps.execution import Execution
from tierline.steps.model_call import ModelCall
from tierline.steps.model_facts import gather_facts
from tierline.steps.route import LiveRoute
from tierline.steps.step import Place, Step, StepEnd
from tierline.steps.tier_call import ModelStep
from tierline.wire.model import ModelAnswer
from tierline_policies.routing.actions import Route
from tierline_policies.routing.decision import decide


def run_model_step(execution: Execution, place: Place, call: ModelCall) -> ModelAnswer:
    """The accepted answer. Raises StepError."""
    recorded = execution.recall(place, "model", call.fingerprint)
    end = recorded.end or answer_step(
        execution, execution.acceptance, recorded.id, place, call, recorded.answers
    )
    answer = ModelAnswer.model_validate(end.unwrap(recorded.id))
    execution.sources.note(recorded.id, place.scope, answer.text)
    execution.effects.note_answer(place, answer.text)
    return answer


def answer_step(
    context: StepContext,
    acceptance: AcceptanceHook,
    step_id: UUID,
    place: Place,
    call: ModelCall,
    past_answers: Sequence[PastAnswer] = (),
) -> StepEnd:
    """The whole step loop, which needs no journal."""
    classes, refusal = context.data_classes, _redaction_refusal(context, call)
    if call.redacted_as and classes and not refusal:
        classes = [call.redacted_as]
    facts = gather_facts(context, place, call, classes)
    decision = decide(context.policy, facts)
    rule = context.policy.rules[decision.rule - 1] if decision.rule else None
    record = Step(
        step_id,
        place,
        "model",
        call.fingerprint,
        call.described,
        prompt_fingerprint=call.prompt_fingerprint,
        facts=facts,
        decision=decision,
    )
    step = ModelStep(context, record, call, Route(rule, facts, decision))
    if refusal:
        return LiveRoute(Acceptance(step), ()).fail(TierUnavailable, refusal)
    return LiveRoute(acceptance(step), past_answers).follow()


def _redaction_refusal(context: StepContext, call: ModelCall) -> str | None:
    lower, workflow = call.redacted_as, context.task.workflow
    if lower and call.size.images:
        return "only text can be marked as redacted; send the image in a step of its own"
    for own in context.data_classes:
        if lower and not context.config.allows_redaction(workflow, own, lower):
            return (
                f"the config does not let '{workflow}' mark {own} data as {lower}; "
                f"add `{{of: {own}, to: {lower}}}` under `redactions`"
            )
    return None

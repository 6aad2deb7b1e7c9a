"""A model step: from the journal, or else by facts, a decision and its route."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

from tierline.base.errors import AnswerRejected, BudgetExceeded, StepError, TierUnavailable
from tierline.steps.acceptance import CUT_SHORT, Acceptance, AcceptanceHook, repair_request
from tierline.steps.attempts import PastAnswer, Refused, Role
from tierline.steps.context import StepContext
from tierline.steps.execution import Execution
from tierline.steps.model_call import ModelCall, Verdict
from tierline.steps.model_facts import gather_facts
from tierline.steps.step import Place, Step, StepEnd
from tierline.steps.tier_call import ModelStep, TierCall, content_of
from tierline.wire.model import EngineError, ModelAnswer
from tierline_policies.routing.actions import Ask, Miss, Route, Stop, next_action
from tierline_policies.routing.decision import decide
from tierline_policies.routing.reasons import OUT_OF_MONEY, REJECTED, UNAVAILABLE, Reason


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
        return _fail(step, TierUnavailable, refusal)
    return _LiveRoute(acceptance(step), past_answers).follow()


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


class _LiveRoute:
    """Takes a step along its route, until an answer is accepted or no action is left."""

    def __init__(self, acceptance: Acceptance, past_answers: Sequence[PastAnswer]) -> None:
        self._acceptance = acceptance
        self._step = acceptance.step
        # What was paid for before a crash or a wait is not bought again.
        self._past_answers = list(past_answers)
        self._last_answer = ModelAnswer()

    def follow(self) -> StepEnd:
        misses: list[Miss] = []
        while isinstance(action := next_action(self._step.route, misses), Ask):
            try:
                outcome = self._take(action)
            except EngineError as error:
                outcome = Miss(action.tier, Reason.DOWN, str(error))
            except Refused as refusal:
                outcome = Miss(action.tier, refusal.reason, str(refusal), refusal.shortfall)
            if isinstance(outcome, StepEnd):
                return outcome
            misses.append(outcome)
        if misses and misses[-1].reason in OUT_OF_MONEY:
            choice = self._step.route.decision.out_of_money
            self._step.context.wait_for_money(misses[-1].reason, choice)
        return self._give_up(action)

    def _give_up(self, stop: Stop) -> StepEnd:
        decision = self._step.route.decision
        if stop.shortfall and not decision.hardware:
            return _fail(self._step, BudgetExceeded, stop.shortfall)
        fates = {miss.tier: str(miss) for miss in stop.misses}
        for tier, why in decision.passed_over.items():
            fates.setdefault(tier, f"{tier} was passed over: {why}")
        asked = [miss.reason for miss in stop.misses if miss.reason in REJECTED | UNAVAILABLE]
        failure = AnswerRejected if asked and asked[-1] in REJECTED else TierUnavailable
        why = "; ".join(fates.values()) or f"{decision.reason}; end it with a rule without `when`"
        return _fail(self._step, BudgetExceeded if stop.shortfall else failure, why)

    def _take(self, ask: Ask) -> StepEnd | Miss:
        role: Role = "repair" if ask.repair else "answer"
        paid_for = [past for past in self._past_answers if past.tier == ask.tier]
        if not (paid_for or ask.repair) and (why := self._acceptance.why_skip(ask)):
            return Miss(ask.tier, Reason.SKIPPED, why)
        if past := next((past for past in paid_for if past.role == role), None):
            outcome = self._recall(ask, past)
        else:
            outcome = self._buy(ask, role)
        if isinstance(outcome, StepEnd):
            return outcome
        assert outcome.reason
        return Miss(ask.tier, outcome.reason, outcome.problem, outcome.shortfall)

    def _recall(self, ask: Ask, past: PastAnswer) -> StepEnd | Verdict:
        self._past_answers.remove(past)
        answer = self._last_answer = ModelAnswer.model_validate(past.answer)
        if past.problem is None:
            return self._conclude(ask, past.id, answer, self._step.call.check(answer))
        # Attempts from before reasons were stored have only their words.
        likely = CUT_SHORT.get(answer.finish_reason, Verdict(Reason.CHECK))
        return Verdict(past.rejection or likely.reason, past.problem)

    def _buy(self, ask: Ask, role: Role) -> StepEnd | Verdict:
        acceptance, call, tier = self._acceptance, self._step.call, ask.tier
        request, why = call.request, str(ask.after or self._step.route.decision.reason)
        if ask.repair and ask.after:
            problem = ask.after.problem
            request = repair_request(request, self._last_answer, problem)
            why = f"repair {ask.repair} of {ask.repair + ask.repairs_left}, since {problem}"
        asking = TierCall(self._step, ask, acceptance.request_for(tier, request), role)
        with asking.reply(why) as reply:
            checked = reply.verdict = acceptance.check(tier, reply)
            answer = self._last_answer = reply.answer
            if (doubt := acceptance.doubt(tier, answer)) and not checked.reason:
                reply.verdict = replace(doubt, check_passed=checked.check_passed)
            reply.awaits_ruling = acceptance.needs_ruling(tier)
            # A caller that mends answers itself still must not get one that the policy doubts.
            is_kept = not checked.reason or (ask.is_last and call.can_mend(answer))
            if is_kept and not (doubt or reply.awaits_ruling):
                reply.end = _end(answer, checked)
        outcome = reply.end or reply.verdict
        passed = False if checked.reason else checked.check_passed
        if reply.awaits_ruling and not reply.verdict.reason:
            outcome = self._conclude(ask, reply.attempt_id, answer, checked)
            # A judge that could not serve has said nothing of the answer.
            is_unjudged = isinstance(outcome, Verdict) and outcome.reason is Reason.UNJUDGED
            passed = None if is_unjudged else isinstance(outcome, StepEnd)
        acceptance.note(tier, answer, passed=passed, is_served=isinstance(outcome, StepEnd))
        return outcome

    def _conclude(
        self, ask: Ask, attempt_id: UUID, answer: ModelAnswer, checked: Verdict
    ) -> StepEnd | Verdict:
        ruling = checked if checked.reason else self._acceptance.rule_on(ask, answer)
        end = None if ruling.reason else _end(answer, checked)
        self._step.context.attempts.conclude(attempt_id, ruling.reason, ruling.problem, end)
        return end or ruling


def _end(answer: ModelAnswer, verdict: Verdict) -> StepEnd:
    kept = {
        "text": verdict.text or answer.text,
        "tool_calls": verdict.tool_calls or answer.tool_calls,
    }
    return StepEnd(result=content_of(answer.model_copy(update=kept)))


def _fail(step: ModelStep, failure: type[StepError], message: str) -> StepEnd:
    end = StepEnd.failure(failure(f"step '{step.record.place.path}': {message}"))
    step.context.attempts.write_step(step.record, end)
    return end

"""Follows a decision: tries each tier until an answer is accepted, then repairs, then fails."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from uuid import UUID

from tierline.base.errors import (
    AnswerRejected,
    BudgetExceeded,
    StepError,
    TierUnavailable,
    one_line,
)
from tierline.steps import follow_ups
from tierline.steps.execution import Execution
from tierline.steps.journal import (
    Interrupt,
    NotAdmitted,
    OutOfMoney,
    PastAnswer,
    Role,
    Step,
    StepEnd,
)
from tierline.steps.lesson import Lesson
from tierline.steps.model_call import ModelCall, Verdict
from tierline.steps.pricing import InputSize
from tierline.steps.tier_call import Answered, TierCall, content_of
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.quality import NEVER

_CUT_SHORT = {
    "length": Verdict("it was cut off at max_output_tokens"),
    "content_filter": Verdict("the provider's content filter stopped it", can_be_repaired=False),
    "refusal": Verdict("the model refused", can_be_repaired=False),
}


@dataclass(frozen=True)
class _Rejection:
    answer: ModelAnswer
    problem: str
    can_be_repaired: bool


class Route:
    def __init__(
        self,
        execution: Execution,
        step: Step,
        call: ModelCall,
        size: InputSize,
        decision: Decision,
        past_answers: Sequence[PastAnswer],
        lesson: Lesson | None,
    ) -> None:
        self._execution = execution
        self._step = step
        self._call = call
        self._size = size
        self._decision = decision
        self._lesson = lesson
        # What was paid for before a crash or a wait is not bought again.
        self._past_answers = list(past_answers)
        self._remaining = list(decision.route)
        self._tried: dict[str, str] = {}
        self._is_overflow = decision.is_overflow
        self._full_tiers: list[str] = []
        self._may_queue = False
        self._out_of_money: OutOfMoney | None = None

    def follow(self) -> StepEnd:
        decision = self._decision
        reason = decision.reason
        failure: type[StepError] = TierUnavailable
        while self._remaining:
            tier = self._remaining.pop(0)
            if tier in self._tried:
                continue
            try:
                outcome = self._skip_by_gate(tier) or self._serve(tier, reason)
                if isinstance(outcome, str):
                    self._tried[tier] = f"was not asked: {outcome}"
                    reason = f"{tier} {self._tried[tier]}"
                    continue
                if isinstance(outcome, StepEnd):
                    return outcome
                failure, self._tried[tier] = AnswerRejected, f"was rejected: {outcome.problem}"
            except (EngineError, NotAdmitted) as error:
                failure, self._tried[tier] = TierUnavailable, f"could not serve: {error}"
                if isinstance(error, NotAdmitted) and error.why != "failing":
                    self._is_overflow = True
                    self._full_tiers.append(tier)
                self._remaining[:0] = decision.fallback.get(tier, [])
            except OutOfMoney as error:
                self._go_on_without_money(tier, error)
                reason = f"{tier} was not asked: {error}"
                continue
            reason = f"{tier} {self._tried[tier]}"
        if self._out_of_money and not decision.hardware:
            return self.fail(BudgetExceeded, str(self._out_of_money))
        passed = {tier: f"was passed over: {why}" for tier, why in decision.passed_over.items()}
        fates = self._tried | {tier: why for tier, why in passed.items() if tier not in self._tried}
        causes = "; ".join(f"{tier} {what}" for tier, what in fates.items())
        return self.fail(
            BudgetExceeded if self._out_of_money else failure,
            causes or f"{decision.reason}; end it with a rule without `when`",
        )

    def _go_on_without_money(self, tier: str, error: OutOfMoney) -> None:
        decision = self._decision
        may_go_back = self._full_tiers and not self._may_queue and decision.out_of_money != "fail"
        if error.is_overflow_cap and may_go_back:
            # Only overflow is out of money, so the step queues where it was meant to run.
            self._remaining[:0] = [*self._full_tiers, *([tier] if tier in decision.route else [])]
            self._is_overflow = False
            self._reopen_full_tiers()
            return
        self._tried[tier] = f"was not asked: {error}"
        self._execution.wait_for_money(error, decision.out_of_money)
        if decision.out_of_money == "local" and self._out_of_money is None:
            self._remaining = list(decision.hardware)
            self._reopen_full_tiers()
        elif decision.out_of_money != "local" and not error.is_overflow_cap:
            self._remaining = []
        self._out_of_money = error

    def _reopen_full_tiers(self) -> None:
        self._tried = {t: why for t, why in self._tried.items() if t not in self._full_tiers}
        self._full_tiers = []
        self._may_queue = True

    def fail(self, failure: type[StepError], message: str) -> StepEnd:
        end = StepEnd.failure(failure(f"step '{self._step.place.path}': {message}"))
        self._execution.journal.end_step(self._step, end)
        return end

    def _skip_by_gate(self, tier: str) -> str | None:
        lesson = self._lesson_for(tier)
        if not (lesson and lesson.learner.kind == "gate" and lesson.learner.embedding_tier):
            return None
        if any(past.tier == tier for past in self._past_answers):
            return None
        asking = self._tier_call(lesson.learner.embedding_tier, lesson.embedding_request, "judge")
        # The strong tier can do without the gate, so a gate that is down is not waited for.
        asking.is_last = self._is_last(tier)
        asked = asking.ask(f"gate of {tier}")
        chance = lesson.chance_before(asked.answer)
        ruling = replace(asked, answer=asked.answer.model_copy(update={"confidence": chance}))
        asking.settle(ruling, Verdict(), "accepted", None)
        if self._is_last(tier) or not lesson.skips(chance):
            return None
        lesson.note_cheap_part(passed=None, is_served=False)
        return f"its gate gives it a chance of {chance:.2f}"

    def _serve(self, tier: str, reason: str) -> StepEnd | _Rejection:
        outcome = self._answer(tier, self._call.request, "answer", reason)
        # A certificate covers first answers only.
        is_certified = self._lesson_for(tier) and self._lesson and self._lesson.setup.floor
        repairs = self._decision.repairs if self._is_last(tier) and not is_certified else 0
        for number in range(1, repairs + 1):
            if isinstance(outcome, StepEnd) or not outcome.can_be_repaired:
                break
            request = follow_ups.repair_request(self._call.request, outcome.answer, outcome.problem)
            reason = f"repair {number} of {repairs}, since {outcome.problem}"
            try:
                outcome = self._answer(tier, request, "repair", reason)
            except (EngineError, NotAdmitted):
                # The rejection is the cause that the workflow needs to hear of.
                break
        return outcome

    def _answer(
        self, tier: str, request: ModelRequest, role: Role, reason: str
    ) -> StepEnd | _Rejection:
        if past := self._recall(tier, role):
            answer = ModelAnswer.model_validate(past.answer)
            if past.problem:
                return _Rejection(
                    answer, past.problem, answer.finish_reason in ("stop", "tool_calls", "length")
                )
            return self._have_judged(tier, past.id, answer, self._call.judge(answer))

        lesson = self._lesson_for(tier)
        asking, answered, verdict = self._ask(tier, request, role, reason)
        answer = answered.answer
        passed = False if verdict.problem else verdict.check_passed
        threshold = self._decision.min_confidence.get(tier)
        doubt = (lesson and lesson.lack_of_proof()) or _doubt(answer.confidence, threshold)
        if doubt and not verdict.problem:
            verdict = replace(verdict, problem=doubt, can_be_repaired=False)
        needs_judge = self._decision.is_judged(tier)
        outcome: StepEnd | _Rejection
        if needs_judge and not verdict.problem:
            # Settled first, so that the answer and its cost are safe while the judge thinks.
            asking.settle(answered, verdict, "judging", None)
            outcome = self._have_judged(tier, answered.attempt.id, answer, verdict)
            # A judge that could not serve has said nothing of the answer.
            passed = isinstance(outcome, StepEnd) or (False if outcome.can_be_repaired else None)
        else:
            # A caller that mends answers itself still must not get one that the policy doubts.
            is_its_to_mend = self._is_last(tier) and self._call.can_mend(answer)
            is_kept = not verdict.problem or (is_its_to_mend and not (needs_judge or doubt))
            end = _end(answer, verdict) if is_kept else None
            asking.settle(answered, verdict, "rejected" if verdict.problem else "accepted", end)
            outcome = end or _Rejection(answer, verdict.problem or "", verdict.can_be_repaired)
        self._learn(tier, answer, passed, is_served=isinstance(outcome, StepEnd))
        return outcome

    def _ask(
        self, tier: str, request: ModelRequest, role: Role, reason: str
    ) -> tuple[TierCall, Answered, Verdict]:
        lesson = self._lesson_for(tier)
        is_learned = self._execution.config.tiers[tier].is_learned
        if is_learned and not lesson:
            raise EngineError("unsupported", "a learned tier answers only from a rule's `route`")
        if lesson and is_learned:
            request = lesson.embedding_request
        elif self._needs_token_probabilities(tier):
            request = request.model_copy(update={"wants_confidence": True})
        asking = self._tier_call(tier, request, role)
        answered = asking.ask(reason)
        answer, abstention = answered.answer, None
        if lesson and is_learned:
            answer, abstention = lesson.guess(answer)
        if lesson:
            answer = lesson.scored(answer)
        answered = replace(answered, answer=answer)
        verdict = Verdict(abstention) if abstention else self._verdict(asking, answered)
        if is_learned:
            verdict = replace(verdict, can_be_repaired=False)
        return asking, answered, verdict

    def _needs_token_probabilities(self, tier: str) -> bool:
        if lesson := self._lesson_for(tier):
            # A gate uses them where they cost nothing; many hosted models refuse to give them.
            served = self._execution.config.tiers[tier]
            is_local = served.has_workers and not served.is_learned
            return is_local or lesson.learner.kind == "confidence"
        return tier in self._decision.min_confidence

    def _verdict(self, asking: TierCall, answered: Answered) -> Verdict:
        answer = answered.answer
        try:
            return _CUT_SHORT.get(answer.finish_reason) or self._call.judge(answer)
        except Interrupt:
            raise
        except BaseException as error:
            # Such as a check's sys.exit(). It ends the task, but the answer is paid for.
            asking.settle(
                answered, Verdict(f"its check raised {one_line(error)}"), "rejected", None
            )
            raise

    def _learn(
        self, tier: str, answer: ModelAnswer, passed: bool | None, *, is_served: bool
    ) -> None:
        if lesson := self._lesson_for(tier):
            lesson.note_cheap_part(passed=passed, is_served=is_served)
            if is_served and lesson.is_audited and lesson.setup.strong_tier:
                self._audit(lesson, lesson.setup.strong_tier)
        elif self._lesson and is_served and tier == self._lesson.setup.strong_tier:
            self._lesson.note_strong_answer(answer)

    def _audit(self, lesson: Lesson, tier: str) -> None:
        """The step has ended, and nothing here changes or fails it."""
        request = self._call.request
        asking = TierCall(
            self._execution, self._step, tier, request, self._size, is_last=False, is_audit=True
        )
        with suppress(EngineError, NotAdmitted, OutOfMoney):
            answered = asking.ask("audit")
            verdict = self._verdict(asking, answered)
            asking.settle(answered, verdict, "rejected" if verdict.problem else "accepted", None)
            if not verdict.problem:
                lesson.note_strong_answer(answered.answer)

    def _lesson_for(self, tier: str) -> Lesson | None:
        return self._lesson if self._lesson and self._lesson.learner.cheap_tier == tier else None

    def _have_judged(
        self, tier: str, attempt_id: UUID, answer: ModelAnswer, verdict: Verdict
    ) -> StepEnd | _Rejection:
        judge, problem, is_ruled = self._decision.judge, verdict.problem, True
        if judge and not problem:
            request = follow_ups.judge_request(self._call.request, answer, judge)
            asking = self._tier_call(judge.tier, request, "judge")
            try:
                ruling = asking.ask(f"judge of {tier}'s answer")
                asking.settle(ruling, Verdict(), "accepted", None)
                problem = follow_ups.read_ruling(ruling.answer, judge)
            except (EngineError, NotAdmitted, OutOfMoney) as error:
                if isinstance(error, OutOfMoney):
                    self._execution.wait_for_money(error, self._decision.out_of_money)
                    self._out_of_money = self._out_of_money or error
                # An answer that could not be judged is not trusted.
                problem, is_ruled = f"its judge, {judge.tier}, could not serve: {error}", False
        end = None if problem else _end(answer, verdict)
        self._execution.journal.conclude(self._step, attempt_id, problem, end)
        return end or _Rejection(answer, problem or "", can_be_repaired=is_ruled)

    def _tier_call(self, tier: str, request: ModelRequest, role: Role) -> TierCall:
        stand_ins = [] if role != "answer" else self._decision.fallback.get(tier, [])
        has_stand_in = any(name not in self._tried for name in stand_ins)
        return TierCall(
            self._execution,
            self._step,
            tier,
            request,
            self._size
            if request.messages == self._call.request.messages
            else InputSize.of(request),
            role=role,
            is_last=role != "answer" or (self._is_last(tier) and not has_stand_in),
            has_stand_in=has_stand_in,
            is_overflow=self._is_overflow,
            may_queue=role != "answer" or self._may_queue,
        )

    def _is_last(self, tier: str) -> bool:
        return all(other == tier or other in self._tried for other in self._remaining)

    def _recall(self, tier: str, role: Role) -> PastAnswer | None:
        for past in self._past_answers:
            if (past.tier, past.role) == (tier, role):
                self._past_answers.remove(past)
                return past
        return None


def _doubt(confidence: float | None, threshold: float | None) -> str | None:
    if not threshold:
        return None
    if threshold == NEVER:
        return "its rule has no `floor` or `min_confidence` to say which answers will do"
    if confidence is None:
        return "the tier gave no token probabilities, which min_confidence needs"
    if confidence >= threshold:
        return None
    # Rounded up, a near miss would read as a pass.
    shown = round(confidence, 2) if confidence < threshold - 0.01 else int(confidence * 1e4) / 1e4
    return f"its confidence, {shown:g}, is below {threshold:.4g}"


def _end(answer: ModelAnswer, verdict: Verdict) -> StepEnd:
    kept = {
        "text": verdict.text or answer.text,
        "tool_calls": verdict.tool_calls or answer.tool_calls,
    }
    return StepEnd(result=content_of(answer.model_copy(update=kept)))

"""Plugs learned tiers, gates and floors into the step loop's acceptance hook."""

import base64
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from tierline.learning.learners import Example, Learner, Setup, conditions_of, input_text, written
from tierline.learning.stored import LearnerStore
from tierline.steps.acceptance import Acceptance
from tierline.steps.attempts import Refused
from tierline.steps.model_call import Verdict
from tierline.steps.tier_call import ModelStep, Reply, TierCall, tier_fingerprint
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest
from tierline_policies.routing.actions import Ask
from tierline_policies.routing.answers import with_defaults
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.policy import Rule
from tierline_policies.routing.reasons import Reason

if TYPE_CHECKING:
    from tierline_policies.learned.gate import GateModel
    from tierline_policies.learned.head import Head

# Or else a gate would never see that the cheap tier can now do what it once failed at.
_SKIPS_TRIED_ANYWAY = 0.05


def acceptance_for(store: LearnerStore, step: ModelStep) -> Acceptance:
    rule, facts, decision = step.route
    config = step.context.config
    learner = rule and Learner.under(rule, config, facts.workflow, facts.step, facts.tenant)
    if rule and learner and learner.cheap_tier in decision.route:
        return LearningAcceptance(step, store, learner, _setup_of(step, rule, learner))
    return Acceptance(step)


class LearningAcceptance(Acceptance):
    def __init__(
        self, step: ModelStep, store: LearnerStore, learner: Learner, setup: Setup
    ) -> None:
        super().__init__(step)
        self._store, self._learner, self._setup = store, learner, setup
        self._cheap, self._tiers = learner.cheap_tier, step.context.config.tiers
        self._keeps_examples = step.context.task.purpose == "serve"
        self._standing = store.standing(learner, setup)
        # A step's id is random and outlives a crash, so a draw from it is made only once.
        self._draw = step.record.id.int % 2**32 / 2**32
        certificate, decision = self._standing.certificate, self._amended(step.route.decision)
        self.step = step.with_decision(decision)
        self._is_audited = (
            certificate is not None
            and setup.floor is not None
            and self._draw < decision.call_probability.get(setup.strong_tier or "", 0)
            and decision.route[0] == self._cheap
            and store.count_audit(setup, setup.floor.audit.max_per_day)
        )
        self._example = Example(
            source_id=step.record.id,
            task_id=step.context.task.id,
            data_classes=step.route.facts.data_classes,
            text=input_text(step.call.request.messages),
            is_sampled=self._is_audited or bool(setup.floor and not certificate),
            certificate_id=certificate.id if certificate else None,
        )

    def why_skip(self, ask: Ask) -> str | None:
        learner, setup = self._learner, self._setup
        if not (ask.tier == self._cheap and learner.kind == "gate" and learner.embedding_tier):
            return None
        # The strong tier can do without the gate, so a gate that is down is not waited for.
        own_ask = Ask(
            learner.embedding_tier, is_last=ask.is_last, is_overflow=ask.is_overflow, may_queue=True
        )
        asking, chance = TierCall(self.step, own_ask, self._embedding_request(), "judge"), None
        with asking.reply(f"gate of {ask.tier}") as reply:
            if gate := cast("GateModel | None", self._take_embedding(reply.answer)):
                chance = float(gate.before(self._vectors(), [self._example.text])[0])
            reply.answer = reply.answer.model_copy(update={"confidence": chance})
        is_tried_anyway = (
            self._example.is_sampled if setup.floor else self._draw < _SKIPS_TRIED_ANYWAY
        )
        can_skip = setup.strong_tier is not None and not (is_tried_anyway or ask.is_last)
        if not can_skip or chance is None or chance >= setup.skip_below:
            return None
        self._keep_cheap_part(passed=None, is_served=False)
        return f"its gate gives it a chance of {chance:.2f}"

    def request_for(self, tier: str, request: ModelRequest) -> ModelRequest:
        if tier != self._cheap:
            return super().request_for(tier, request)
        if self._learner.kind == "head":
            return self._embedding_request()
        # A gate uses token probabilities where they cost nothing; many hosted models refuse them.
        wanted = self._tiers[tier].has_workers or self._learner.kind == "confidence"
        return request.model_copy(update={"wants_confidence": wanted})

    def check(self, tier: str, reply: Reply) -> Verdict:
        abstention = None
        if tier == self._cheap:
            if self._learner.kind == "head":
                reply.answer, abstention = self._guess(reply.answer)
            reply.answer = self._scored(reply.answer)
        return Verdict(Reason.UNSURE, abstention) if abstention else super().check(tier, reply)

    def doubt(self, tier: str, answer: ModelAnswer) -> Verdict | None:
        if tier == self._cheap and (why := self._lack_of_proof()):
            return Verdict(Reason.UNPROVEN, why)
        return super().doubt(tier, answer)

    def note(self, tier: str, answer: ModelAnswer, *, passed: bool | None, is_served: bool) -> None:
        strong = self._setup.strong_tier
        if tier == self._cheap:
            self._keep_cheap_part(passed=passed, is_served=is_served)
            if is_served and self._is_audited and strong:
                self._audit(strong)
        elif is_served and tier == strong:
            self._keep_strong_answer(tier, answer)

    def _audit(self, tier: str) -> None:
        """The step has ended, and nothing here changes or fails it."""
        ask, request = Ask(tier, is_last=False), self.step.call.request
        with suppress(EngineError, Refused):
            with TierCall(self.step, ask, request, "answer", is_audit=True).reply("audit") as reply:
                reply.verdict = self.check(tier, reply)
            if not reply.verdict.reason:
                self._keep_strong_answer(tier, reply.answer)

    def _embedding_request(self) -> ModelRequest:
        message = {"role": "user", "content": self._example.text}
        return ModelRequest(messages=[message], max_output_tokens=1)

    def _guess(self, embedded: ModelAnswer) -> tuple[ModelAnswer, str | None]:
        """The learned tier's answer, or why it abstains."""
        head = cast("Head | None", self._take_embedding(embedded))
        blank, choices = embedded.model_copy(update={"confidence": 0}), self._setup.choices
        if head is None:
            return blank, "it has not yet learned this step with this prompt"
        guesses = head.guess(self._vectors(), choices)
        if not guesses.scores[0] or not self._example.text.strip():
            return blank, "it abstained, since the input is unlike what it has seen"
        guessed = {"text": choices[guesses.answers[0]].text, "confidence": float(guesses.scores[0])}
        return embedded.model_copy(update=guessed), None

    def _scored(self, answer: ModelAnswer) -> ModelAnswer:
        """The cheap tier's answer, with the score that a threshold applies to."""
        tier = self._tiers[self._cheap]
        example = self._example = replace(
            self._example,
            cheap_answer=written(answer),
            cheap_confidence=answer.confidence,
            cheap_fingerprint=tier_fingerprint(tier.identity(answer.weights)),
            is_cut_off=answer.finish_reason == "length",
        )
        if self._learner.kind != "gate":
            return answer
        chance = None
        if gate := cast("GateModel | None", self._model()):
            from tierline_policies.learned.gate_features import CheapAnswer

            cheap = CheapAnswer(example.cheap_answer or "", answer.confidence, example.is_cut_off)
            chance = float(gate.after(self._vectors(), [example.text], [cheap])[0])
            before = float(gate.before(self._vectors(), [example.text])[0])
            if self._setup.floor and before < self._setup.skip_below:
                # It was asked only for an audit. The certificate is for the gate that skips it.
                chance = 0
        return answer.model_copy(update={"confidence": chance})

    def _lack_of_proof(self) -> str | None:
        """Why the cheap answer cannot be served, whatever its score."""
        certificate, example = self._standing.certificate, self._example
        if not self._setup.floor:
            needs_gate = self._learner.kind == "gate" and self.step.route.decision.min_confidence
            return "its gate has not yet learned" if needs_gate and not self._model() else None
        if certificate is None:
            return "its floor is not yet certified; see `tierline policy status`"
        is_gate_changed = self._learner.kind == "gate" and self._model() is None
        if is_gate_changed or certificate.cheap_fingerprint != example.cheap_fingerprint:
            self._example = replace(example, is_sampled=True, certificate_id=None)
            return "its model is not the one that was certified"
        return None

    def _keep_cheap_part(self, *, passed: bool | None, is_served: bool) -> None:
        """Before the strong tier is asked, so that a crash or a wait there loses no hard case."""
        if self._keeps_examples:
            example = replace(self._example, cheap_passed=passed, is_served=is_served)
            self._store.keep(self._learner, self._setup, example)

    def _keep_strong_answer(self, tier: str, answer: ModelAnswer) -> None:
        if self._keeps_examples:
            text, identity = written(answer), self._tiers[tier].identity(answer.weights)
            if self._setup.choices:
                text = with_defaults(text, self.step.call.request.output_schema or {})
            self._store.keep_strong_answer(self.step.record.id, text, tier_fingerprint(identity))

    def _amended(self, decision: Decision) -> Decision:
        """As it is stored: with the threshold in force, and the chance of an audit."""
        floor, certificate = self._setup.floor, self._standing.certificate
        cheap, strong = self._cheap, self._setup.strong_tier
        if floor is None:
            is_untrained_gate = self._learner.kind == "gate" and self._standing.version is None
            if is_untrained_gate and (self.step.call.is_checked or decision.is_judged(cheap)):
                return decision.model_copy(update={"min_confidence": {}})
            return decision
        changes: dict[str, Any] = {}
        chance = 1.0
        if certificate:
            changes["min_confidence"] = {cheap: certificate.threshold}
            changes["certificate"] = certificate.id
            has_audits_left = self._standing.audits_today < floor.audit.max_per_day
            chance = floor.audit.share * (has_audits_left and self._keeps_examples)
        if strong and decision.route[0] != strong:
            # An audit must not be what breaks a latency budget.
            chance *= not (certificate and strong in decision.passed_over)
            changes["call_probability"] = decision.call_probability | {strong: chance}
        return decision.model_copy(update=changes)

    def _take_embedding(self, embedded: ModelAnswer) -> "Head | GateModel | None":
        embedding = base64.b64decode(embedded.embeddings[0])
        self._example = replace(self._example, embedding=embedding, embedder=embedded.weights)
        return self._model()

    def _model(self) -> "Head | GateModel | None":
        version = self._standing.version
        return version.model if version and version.embedder == self._example.embedder else None

    def _vectors(self) -> Any:
        import numpy as np

        return np.frombuffer(self._example.embedding or b"", "<f2").astype(np.float32)[None]


def _setup_of(step: ModelStep, rule: Rule, learner: Learner) -> Setup:
    call, route, last = step.call, step.route.decision.route, rule.route[-1]
    return Setup.model_construct(
        population=learner.population(rule, step.context.config, route, call.prompt_fingerprint),
        prompt_fingerprint=call.prompt_fingerprint,
        strong_tier=last if last != learner.cheap_tier and last in route else None,
        when=conditions_of(rule),
        choices=call.choices if learner.kind == "head" else {},
        is_free_text=call.request.output_schema is None,
        floor=rule.floor,
        skip_below=rule.gate.skip_below if rule.gate else 0,
        compare=rule.compare,
    )

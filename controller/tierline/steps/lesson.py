"""One step's dealings with a learned tier, a gate or a floor."""

import base64
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID

from tierline.steps.execution import Execution
from tierline.steps.model_call import ModelCall
from tierline.steps.tier_call import tier_fingerprint
from tierline.steps.tutor import Example, Learner, Setup, conditions_of, input_text, written
from tierline.wire.model import ModelAnswer, ModelRequest
from tierline_policies.routing.answers import with_defaults
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts
from tierline_policies.routing.policy import Rule

if TYPE_CHECKING:
    from tierline_policies.learned.gate import GateModel
    from tierline_policies.learned.head import Head

# Or else a gate would never see that the cheap tier can now do what it once failed at.
_SKIPS_TRIED_ANYWAY = 0.05


def begin_lesson(
    execution: Execution, step_id: UUID, facts: Facts, call: ModelCall, decision: Decision
) -> "Lesson | None":
    if decision.rule is None:
        return None
    task, rule = execution.task, execution.policy.rules[decision.rule - 1]
    learner = Learner.under(rule, execution.config, task.workflow, facts.step, task.tenant)
    if learner is None or learner.cheap_tier not in decision.route:
        return None
    return Lesson(execution, step_id, facts, call, rule, learner, decision)


class Lesson:
    def __init__(
        self,
        execution: Execution,
        step_id: UUID,
        facts: Facts,
        call: ModelCall,
        rule: Rule,
        learner: Learner,
        decision: Decision,
    ) -> None:
        self.learner = learner
        self.setup = _setup(execution, call, rule, learner, decision)
        self._tiers = execution.config.tiers
        self._schema = call.request.output_schema or {}
        self._tutor = execution.tutor
        self._is_checked = call.is_checked
        self._teaches = execution.task.purpose == "serve"
        self._standing = self._tutor.standing(learner, self.setup)
        # A step's id is random and outlives a crash, so a draw from it is made only once.
        self._draw = step_id.int % 2**32 / 2**32
        certificate = self._standing.certificate
        self.decision = self._amended(decision)
        self.is_audited = (
            certificate is not None
            and rule.floor is not None
            and self._draw < self.decision.call_probability.get(self.setup.strong_tier or "", 0)
            and decision.route[0] == learner.cheap_tier
            and self._tutor.count_audit(self.setup, rule.floor.audit.max_per_day)
        )
        self._example = Example(
            source_id=step_id,
            task_id=execution.task.id,
            data_classes=facts.data_classes,
            text=input_text(call.request.messages),
            embedding=None,
            embedder=None,
            is_sampled=self.is_audited or bool(rule.floor and not certificate),
            certificate_id=certificate.id if certificate else None,
        )

    @property
    def embedding_request(self) -> ModelRequest:
        message = {"role": "user", "content": self._example.text}
        return ModelRequest(messages=[message], max_output_tokens=1)

    def guess(self, embedded: ModelAnswer) -> tuple[ModelAnswer, str | None]:
        """The learned tier's answer, or why it abstains."""
        head = cast("Head | None", self._take_embedding(embedded))
        blank, choices = embedded.model_copy(update={"confidence": 0}), self.setup.choices
        if head is None:
            return blank, "it has not yet learned this step with this prompt"
        guesses = head.guess(self._vectors(), choices)
        if not guesses.scores[0] or not self._example.text.strip():
            return blank, "it abstained, since the input is unlike what it has seen"
        guessed = {"text": choices[guesses.answers[0]].text, "confidence": float(guesses.scores[0])}
        return embedded.model_copy(update=guessed), None

    def chance_before(self, embedded: ModelAnswer) -> float | None:
        """By the gate, from the prompt alone; None until it has learned."""
        gate = cast("GateModel | None", self._take_embedding(embedded))
        return float(gate.before(self._vectors(), [self._example.text])[0]) if gate else None

    def skips(self, chance: float | None) -> bool:
        is_tried_anyway = (
            self._example.is_sampled if self.setup.floor else self._draw < _SKIPS_TRIED_ANYWAY
        )
        can_skip = self.setup.strong_tier is not None and not is_tried_anyway
        return can_skip and chance is not None and chance < self.setup.skip_below

    def scored(self, answer: ModelAnswer) -> ModelAnswer:
        """The cheap tier's answer, with the score that a threshold applies to."""
        tier = self._tiers[self.learner.cheap_tier]
        example = self._example = replace(
            self._example,
            cheap_answer=written(answer),
            cheap_confidence=answer.confidence,
            cheap_fingerprint=tier_fingerprint(tier.identity(answer.weights)),
            is_cut_off=answer.finish_reason == "length",
        )
        if self.learner.kind != "gate":
            return answer
        chance = None
        if gate := cast("GateModel | None", self._model()):
            from tierline_policies.learned.gate import Draft

            draft = Draft(example.cheap_answer or "", answer.confidence, example.is_cut_off)
            chance = float(gate.after(self._vectors(), [example.text], [draft])[0])
            before = float(gate.before(self._vectors(), [example.text])[0])
            if self.setup.floor and before < self.setup.skip_below:
                # It was asked only for an audit. The certificate is for the gate that skips it.
                chance = 0
        return answer.model_copy(update={"confidence": chance})

    def lack_of_proof(self) -> str | None:
        """Why the cheap answer cannot be served, whatever its score."""
        certificate, example = self._standing.certificate, self._example
        if not self.setup.floor:
            needs_gate = self.learner.kind == "gate" and self.decision.min_confidence
            return "its gate has not yet learned" if needs_gate and not self._model() else None
        if certificate is None:
            return "its floor is not yet certified; see `tierline policy status`"
        is_gate_changed = self.learner.kind == "gate" and self._model() is None
        if is_gate_changed or certificate.cheap_fingerprint != example.cheap_fingerprint:
            self._example = replace(example, is_sampled=True, certificate_id=None)
            return "its model is not the one that was certified"
        return None

    def note_cheap_part(self, *, passed: bool | None, is_served: bool) -> None:
        """Before the strong tier is asked, so that a crash or a wait there loses no hard case."""
        if self._teaches:
            example = replace(self._example, cheap_passed=passed, is_served=is_served)
            self._tutor.keep(self.learner, self.setup, example)

    def note_strong_answer(self, answer: ModelAnswer) -> None:
        if self._teaches and self.setup.strong_tier:
            identity = self._tiers[self.setup.strong_tier].identity(answer.weights)
            text = written(answer)
            if self.setup.choices:
                text = with_defaults(text, self._schema)
            self._tutor.keep_strong_answer(
                self._example.source_id, text, tier_fingerprint(identity)
            )

    def _amended(self, decision: Decision) -> Decision:
        """As it is stored: with the threshold in force, and the chance of an audit."""
        floor, certificate = self.setup.floor, self._standing.certificate
        cheap, strong = self.learner.cheap_tier, self.setup.strong_tier
        if floor is None:
            is_untrained_gate = self.learner.kind == "gate" and self._standing.version is None
            if is_untrained_gate and (self._is_checked or decision.is_judged(cheap)):
                return decision.model_copy(update={"min_confidence": {}})
            return decision
        changes: dict[str, Any] = {}
        chance = 1.0
        if certificate:
            changes = {
                "min_confidence": {cheap: certificate.threshold},
                "certificate": certificate.id,
            }
            has_audits_left = self._standing.audits_today < floor.audit.max_per_day
            chance = floor.audit.share * (has_audits_left and self._teaches)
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


def _setup(
    execution: Execution, call: ModelCall, rule: Rule, learner: Learner, decision: Decision
) -> Setup:
    last = rule.route[-1]
    strong = last if last != learner.cheap_tier and last in decision.route else None
    prompt = call.prompt_fingerprint
    return Setup.model_construct(
        population=learner.population(rule, execution.config, decision.route, prompt),
        prompt_fingerprint=prompt,
        strong_tier=strong,
        when=conditions_of(rule),
        choices=call.choices if learner.kind == "head" else {},
        is_free_text=call.request.output_schema is None,
        floor=rule.floor,
        skip_below=rule.gate.skip_below if rule.gate else 0,
        compare=rule.compare,
    )

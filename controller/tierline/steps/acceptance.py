"""The acceptance hook: which of a step's answers will do."""

from collections.abc import Callable

from tierline.steps.follow_ups import ask_judge
from tierline.steps.model_call import Verdict
from tierline.steps.tier_call import ModelStep, Reply
from tierline.wire.model import EngineError, ModelAnswer, ModelRequest
from tierline_policies.routing.actions import Ask
from tierline_policies.routing.quality import NEVER
from tierline_policies.routing.reasons import Reason

CUT_SHORT = {
    "length": Verdict(Reason.CUT_OFF, "it was cut off at max_output_tokens"),
    "content_filter": Verdict(Reason.REFUSAL, "the provider's content filter stopped it"),
    "refusal": Verdict(Reason.REFUSAL, "the model refused"),
}


class Acceptance:
    """One step's: its caller's check, its thresholds and its judge. A feature extends it.

    By itself it heeds no `floor` or `gate`, for which learning has a subclass. The methods are
    in the order in which a route calls them for each answer.
    """

    def __init__(self, step: ModelStep) -> None:
        self.step = step
        """A subclass may amend its decision, which is stored with the first attempt."""

    def why_skip(self, ask: Ask) -> str | None:
        """Why the tier is not worth asking. Raises EngineError or Refused."""
        return None

    def request_for(self, tier: str, request: ModelRequest) -> ModelRequest:
        if self.step.route.facts.tiers[tier].is_learned:
            raise EngineError("unsupported", "a learned tier answers only from a rule's `route`")
        if tier in self.step.route.decision.min_confidence:
            return request.model_copy(update={"wants_confidence": True})
        return request

    def check(self, tier: str, reply: Reply) -> Verdict:
        """Whether the answer is at fault. It may first rewrite the answer, or its score."""
        return CUT_SHORT.get(reply.answer.finish_reason) or self.step.call.check(reply.answer)

    def doubt(self, tier: str, answer: ModelAnswer) -> Verdict | None:
        """Why the policy would not serve it, even with no fault."""
        return below(answer.confidence, self.step.route.decision.min_confidence.get(tier))

    def needs_ruling(self, tier: str) -> bool:
        return self.step.route.decision.is_judged(tier)

    def rule_on(self, ask: Ask, answer: ModelAnswer) -> Verdict:
        """A check that takes a call of its own, and so comes once the answer is settled."""
        return ask_judge(self.step, ask, answer)

    def note(self, tier: str, answer: ModelAnswer, *, passed: bool | None, is_served: bool) -> None:
        """`passed` is what the check and the ruling said, if either did."""


AcceptanceHook = Callable[[ModelStep], Acceptance]


def below(confidence: float | None, threshold: float | None) -> Verdict | None:
    if not threshold or (confidence is not None and confidence >= threshold):
        return None
    if threshold == NEVER:
        why = "its rule has no `floor` or `min_confidence` to say which answers will do"
    elif confidence is None:
        why = "the tier gave no token probabilities, which min_confidence needs"
    else:
        # Rounded up, a near miss would read as a pass.
        is_near = confidence >= threshold - 0.01
        shown = int(confidence * 1e4) / 1e4 if is_near else round(confidence, 2)
        why = f"its confidence, {shown:g}, is below {threshold:.4g}"
    return Verdict(Reason.UNSURE, why)

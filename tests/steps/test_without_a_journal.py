"""The step loop on `Attempts` alone, with no workflow and no journal."""

from contextlib import nullcontext
from uuid import uuid4

import pytest

from tests.support.books import CHEAP_PRICE, api_tier
from tierline.engines.registry import ConfigFile
from tierline.steps.acceptance import Acceptance
from tierline.steps.attempts import PastAnswer, Refused
from tierline.steps.context import StepContext
from tierline.steps.model_call import ModelCall, Verdict
from tierline.steps.model_step import answer_step
from tierline.steps.step import Place, Task
from tierline.wire.model import Load, ModelAnswer, ModelRequest
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.reasons import Reason


class Stub:
    """The attempts and the one tier's engine."""

    def __init__(self, refusal=None):
        self.refusal, self.settled = refusal, []

    def hold(self, step, attempt):
        if self.refusal:
            raise self.refusal

    def tracing(self, attempt):
        return nullcontext()

    def settle(self, attempt, settlement, end):
        self.settled.append((attempt.role, settlement.state, settlement.rejection))

    def write_step(self, step, end):
        pass

    def load(self):
        return Load()

    def call(self, request, **options):
        return ModelAnswer(text="Hello", confidence=1)


def answer(stub, check=lambda answer: Verdict(), past=(), **rule):
    config = {"workflows": "none", "tiers": {"only": api_tier("small", CHEAP_PRICE, region="us")}}
    context = StepContext(
        Task(uuid4(), None, "chat", "default", "chat", None, None),
        ConfigFile.model_validate(config),
        Policy.model_validate({"name": "p", "rules": [{"route": "only", **rule}]}),
        {"only": stub},
        stub,
    )
    request = ModelRequest(messages=[{"role": "user", "content": "Hi"}], max_output_tokens=9)
    place = Place("", 1, "reply", "reply")
    return answer_step(context, Acceptance, uuid4(), place, ModelCall(request, check), past)


def test_a_step_is_answered_and_settled():
    assert answer(stub := Stub()).result == {"text": "Hello"}
    assert stub.settled == [("answer", "accepted", None)]


def test_a_step_that_cannot_be_parked_fails_for_want_of_money():
    end = answer(Stub(Refused(Reason.CAP, "none is left")), out_of_money="wait")
    assert end.error == {"type": "BudgetExceeded", "message": "step 'reply': none is left"}


def test_an_attempt_is_settled_though_its_block_raises():
    stub = Stub()
    with pytest.raises(ZeroDivisionError):
        answer(stub, check=lambda answer: 1 / 0)
    assert stub.settled == [("answer", "rejected", Reason.CHECK)]


@pytest.mark.parametrize(("stored", "repairs"), [(Reason.UNSURE, 0), (Reason.CHECK, 1), (None, 1)])
def test_a_crash_does_not_make_an_unsure_answer_repairable(stored, repairs):
    past = PastAnswer(uuid4(), stored, "only", "answer", {"text": "Hm"}, "it would not do")
    answer(stub := Stub(), past=[past], min_confidence=0.5)
    assert stub.settled == [("repair", "accepted", None)] * repairs

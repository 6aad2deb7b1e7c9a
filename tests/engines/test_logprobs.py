"""Confidence from a server's logprobs."""

import math

import pytest

from tests.engines.calls import CITY, TOOLS, ask, delta, engine_for, stream
from tests.support.model_server import Answer, refusal
from tierline.wire.model import EngineError


def token(text, probability, kind="content"):
    logprobs = {"content": [{"token": text, "logprob": math.log(probability)}]}
    return delta(logprobs=logprobs, **{kind: text})


def test_a_labels_confidence_leaves_out_reasoning_and_syntax(server):
    server.respond = lambda request: stream(
        token("Hmm", 0.01, "reasoning"),
        delta(content='{"val'),
        token('ue": "', 0.01),
        token("Par", 0.8),
        token("is", 0.5),
        token('"}', 1),
        delta("stop"),
    )
    answer = ask(engine_for(server), output_schema=CITY, wants_confidence=True)
    assert answer.confidence == pytest.approx(0.4)
    assert server.requests[0]["logprobs"] is True


@pytest.mark.parametrize("logprobs", [None, {"content": None}, {"content": [{"token": 1}]}, "x"])
def test_an_answer_without_usable_logprobs_has_no_confidence(server, logprobs):
    server.respond = lambda request: stream(delta("stop", logprobs, content="Hi"))
    answer = ask(engine_for(server), wants_confidence=True)
    assert (answer.text, answer.confidence) == ("Hi", None)


@pytest.mark.parametrize(
    "refused",
    [
        refusal(400, "Unsupported parameter: 'logprobs'"),
        refusal(403, "You are not allowed to request logprobs from this model"),
        refusal(404, "No endpoints found that can handle the requested parameters."),
    ],
)
def test_a_server_that_refuses_logprobs_still_answers_and_is_not_asked_again(server, refused):
    server.respond = lambda request: refused if "logprobs" in request else "Hi"
    engine = engine_for(server)
    answers = [ask(engine, wants_confidence=True) for _ in range(2)]
    assert [(a.text, a.confidence, a.timing.hops) for a in answers] == [
        ("Hi", None, 2),
        ("Hi", None, 1),
    ]
    assert ["logprobs" in request for request in server.requests] == [True, False, False]


def test_another_refusal_is_not_sent_again(server):
    server.respond = lambda request: refusal(400, "bad temperature")
    with pytest.raises(EngineError):
        ask(engine_for(server), wants_confidence=True)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("dialect", "refusals"), [("llama.cpp", 0), ("generic", 1)])
def test_logprobs_refused_with_tools_are_still_asked_for_without(server, dialect, refusals):
    refused = refusal(400, "logprobs is not supported with tools + stream")
    server.respond = lambda request: (
        refused if {"logprobs", "tools"} <= set(request) else Answer("Hi", logprob=-1)
    )
    engine = engine_for(server, dialect=dialect)
    assert ask(engine, tools=TOOLS, wants_confidence=True).confidence is None
    assert ask(engine, wants_confidence=True).confidence == pytest.approx(math.exp(-1))
    assert len(server.requests) == 2 + refusals

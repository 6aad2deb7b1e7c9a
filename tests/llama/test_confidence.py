"""The probability of an answer's least likely word."""

from contextlib import closing
from typing import Literal

import numpy as np
import pytest

from tierline.wire.confidence import ConfidenceMeter
from tierline.wire.model import ModelRequest
from tierline.workflows.output import output_type
from tierline_workers.llama.params import SamplingParams
from tierline_workers.llama.question import Question
from tierline_workers.llama.sampler import Sampler


@pytest.mark.parametrize(
    ("expects_json", "tokens", "confidence"),
    [
        (False, {"The": 0.9, " Se": 0.6, "ine": 0.5, " flows": 0.4}, 0.3),
        (False, {"塞": 0.6, "纳": 0.5, "河": 0.9}, 0.5),
        (True, {'{"': 0.1, "label": 0.1, '": "': 0.1, "card": 0.5, "_lost": 0.5, '"}': 1}, 0.25),
        (True, {'{"a":[': 0.1, "1": 0.9, ",": 0.1, "2": 0.6, '],"b":': 0.1, " true": 0.7}, 0.6),
        (True, {'{"a":{"b\\"c":"': 0.1, "x": 0.5, '\\"': 0.8, '"},': 1, '"d"': 0.1}, 0.4),
        (True, {"```": 0.1, "json": 0.1, '\n{"a":': 0.1, "7": 0.7, "}\n```": 0.1}, 0.7),
        (True, {"bill": 0.5, "ing": 0.9}, 0.45),
        (True, {"{": 0.1, "}": 0.1}, None),
    ],
)
def test_only_the_words_of_values_count(expects_json, tokens, confidence):
    meter = ConfidenceMeter(expects_json=expects_json)
    for piece in tokens:
        meter.add(piece, {piece: tokens[piece]}.copy)
    assert meter.confidence == pytest.approx(confidence)


def test_ending_a_label_is_a_choice_however_the_end_is_spelt():
    meter = ConfidenceMeter(expects_json=True)
    meter.add('{"a":"refund', {'{"a":"refund': 1}.copy)
    meter.add('"', {'"': 0.4, '"}': 0.3, "_status": 0.3}.copy)
    assert meter.confidence == pytest.approx(0.7)


@pytest.mark.parametrize("others_logit", [-30, 5])
def test_odds_are_among_the_tokens_that_the_grammar_allows(vocabulary, others_logit):
    pieces = {vocabulary.piece(token): token for token in range(300)}
    a, b = pieces[b"a"], pieces[b"b"]
    logits = np.full(vocabulary.size, others_logit, dtype=np.float32)
    logits[[a, b]] = np.log([3, 1])
    with closing(Sampler(vocabulary, SamplingParams(), 'root ::= "a" | "b"')) as sampler:
        assert sampler.odds(logits, a)[a] == pytest.approx(0.75)


def test_the_model_is_surer_of_what_it_can_know(model):
    def answer(question, labels, wants_confidence=True):
        request = ModelRequest(
            messages=[{"role": "user", "content": question}],
            max_output_tokens=30,
            output_schema=output_type(Literal[labels]).schema,
            wants_confidence=wants_confidence,
        )
        return model.generate(Question(request, timeout_s=120))

    cities = ("Paris", "Rome", "Oslo", "Lima")
    known = answer("What is the capital of France?", cities)
    assert 0 < answer("Which city am I thinking of?", cities).confidence < known.confidence <= 1
    assert answer("Say anything.", ("zqx_unlikely",)).confidence > 0.3
    unasked = answer("What is the capital of France?", cities, wants_confidence=False)
    assert (unasked.text, unasked.confidence) == (known.text, None)

"""Forced tokens save the model work, and leave its answers as they were."""

import json
from contextlib import closing
from typing import Literal

import numpy as np
import pytest

from tierline.wire.model import ModelRequest
from tierline.workflows.output import output_type
from tierline_workers.llama.gbnf import literal
from tierline_workers.llama.grammar import Grammar
from tierline_workers.llama.question import Question

LABELS = output_type(Literal["Paris_in_the_spring", "Rome_by_night"]).schema


def ask(text, max_output_tokens=30, **fields):
    messages = [{"role": "user", "content": text}]
    return ModelRequest(messages=messages, max_output_tokens=max_output_tokens, **fields)


@pytest.fixture
def batches(model, monkeypatch):
    """The tokens of each call to the model."""
    batches, read = [], model._context.read

    def record(tokens, **options):
        batches.append(list(tokens))
        read(tokens, **options)

    monkeypatch.setattr(model._context, "read", record)
    return batches


@pytest.mark.parametrize(
    ("options", "written", "forced"),
    [
        (['{"value": "card"}', '{"value": "fee"}'], [], ['{"', "value", '":', ' "']),
        # Forcing `trans` or the space would split a word that the model knows whole.
        (["a transfer", "a transaction"], [], ["a"]),
        (["Call: find", "Call: send"], [], ["Call", ":"]),
        (['{"a": "b"}', '{"a": ""}'], [], ['{"', "a", '":']),
        (["card_arrival", "card_fee", "cash"], ["card"], ["_"]),
        (["card", "card_fee"], ["card"], []),
        # The model left the tokenizer's way: it finishes the word itself, if it has more to say.
        (["transfer 1", "transfer 2"], ["tran"], []),
        (["transfer"], ["t"], ["rans", "fer"]),
        (["a é", "a è"], [], ["a"]),
    ],
)
def test_forced_text_stops_where_the_model_could_join_it_to_more(
    vocabulary, options, written, forced
):
    with closing(Grammar.parse(vocabulary, f"root ::= {' | '.join(map(literal, options))}")) as g:
        for piece in written:
            for token in vocabulary.encode(piece):
                g.accept(token)
        assert [vocabulary.piece(token).decode() for token in g.take_forced(99)] == forced


@pytest.mark.parametrize("text", ["日本語 🙂 café", "a<|im_end|>b", "x" * 20 + " 12345\n\n  y"])
def test_a_wholly_forced_text_is_split_as_the_tokenizer_splits_it(vocabulary, text):
    with closing(Grammar.parse(vocabulary, f"root ::= {literal(text)}")) as grammar:
        assert grammar.take_forced(99) == vocabulary.encode(text, is_plain=True)
        assert list(grammar.allowed()) == vocabulary.end_tokens


@pytest.mark.parametrize("rule", ['"card_fee" | "cash"', '[^"]* "\\""', "[0-9]{1,3}", "[日é]+"])
def test_the_tree_finds_what_a_pass_over_the_vocabulary_finds(vocabulary, rule):
    with closing(Grammar.parse(vocabulary, f"root ::= {rule}")) as grammar:
        for _ in range(3):
            allowed = grammar.allowed()
            assert np.array_equal(allowed, grammar.allowed_among(vocabulary.writable_tokens))
            grammar.accept(next(int(token) for token in allowed if not vocabulary.is_end(token)))


def pieces_of(model, request):
    pieces = []
    model.generate(Question(request, timeout_s=60, on_text=pieces.append))
    return pieces


@pytest.mark.parametrize("params", [{}, {"temperature": 1, "seed": 3, "presence_penalty": 1}])
def test_the_model_splits_forced_text_as_it_would_unaided(model, vocabulary, monkeypatch, params):
    properties = {"zzcity": {"enum": ["Paris", "Rome"]}, "isbig": {"type": "boolean"}}
    schema = {"properties": properties, "required": list(properties)}
    request = ask("Name a city.", 40, output_schema=schema, params=params)
    guessed, remembered = (pieces_of(model, request) for _ in range(2))
    monkeypatch.setattr(model, "_skips_forced", False)
    unaided = pieces_of(model, request)

    text = "".join(unaided)
    assert "".join(guessed) == "".join(remembered) == text
    last_choice = next(i for i in range(len(unaided)) if "".join(unaided[:i]).count(":") == 2)
    assert guessed[:last_choice] == remembered[:last_choice] == unaided[:last_choice]
    tokenizers = [vocabulary.piece(token).decode() for token in vocabulary.encode(text)]
    if not params:
        assert unaided[:last_choice] != tokenizers[:last_choice], "choose a case where they differ"


def test_a_wrong_guess_is_forgotten_and_the_right_one_kept_for_its_tenant(model, batches):
    def calls(tenant):
        batches.clear()
        answer = model.generate(
            Question(request.model_copy(update={"tenant": tenant}), timeout_s=60)
        )
        read = b"".join(map(model._vocabulary.piece, model._context.tokens)).decode()
        assert answer.text.startswith(read.rpartition("assistant\n")[2])
        return len(batches)

    schema = {"properties": {"zzcity": {"enum": ["Paris", "Rome"]}}, "required": ["zzcity"]}
    request = ask("Name a city.", output_schema=schema)
    first, second, stranger = calls("a"), calls("a"), calls("b")
    assert first == stranger > second == 1


def test_a_label_takes_one_call_and_is_streamed_and_counted_as_if_written(
    model, batches, monkeypatch
):
    request = ask("Which of them is in France?", output_schema=LABELS, wants_confidence=True)
    pieces = []
    model.generate(Question(request, timeout_s=60))
    batches.clear()
    quick = model.generate(Question(request, timeout_s=60, on_text=pieces.append))
    assert len(batches) == 1
    assert "".join(pieces) == quick.text
    assert quick.usage.output_tokens == len(pieces)

    monkeypatch.setattr(model, "_skips_forced", False)
    slow = model.generate(Question(request, timeout_s=60))
    assert len(batches) == 1 + slow.usage.output_tokens
    assert (quick.text, quick.finish_reason) == (slow.text, "stop")
    assert quick.usage.input_tokens == slow.usage.input_tokens
    assert quick.confidence == pytest.approx(slow.confidence, abs=0.1)


def test_the_output_cap_holds_inside_forced_text(model):
    tokens = pieces_of(model, ask("Which is in France?", output_schema=LABELS))
    for cap in (2, 4, 5, 7, len(tokens)):
        cut = model.generate(
            Question(ask("Which is in France?", cap, output_schema=LABELS), timeout_s=60)
        )
        assert cut.text == "".join(tokens[:cap])
        assert cut.usage.output_tokens == cap
        assert cut.finish_reason == ("stop" if cap == len(tokens) else "length")


def test_a_schema_that_never_ends_stops_at_the_cap(model):
    schema = {"properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    answer = model.generate(Question(ask("Hi", 9, output_schema=schema), timeout_s=60))
    assert (answer.finish_reason, answer.usage.output_tokens) == ("length", 9)


def test_forced_text_may_be_longer_than_a_batch(model):
    key = "7" * 260
    properties = {name: {"enum": ["yes", "no"]} for name in ("a", key)}
    schema = {"properties": properties, "required": list(properties)}
    request = ask("Hi", 300, output_schema=schema)
    assert list(json.loads(model.generate(Question(request, timeout_s=120)).text)) == ["a", key]


def test_a_reply_stopped_inside_forced_text_leaves_the_cache_sound(model):
    def stop_at_sixth(piece):
        pieces.append(piece)
        if len(pieces) == 6:
            raise InterruptedError

    def scores(tenant):
        warm = context.reuse(prompt, tenant=tenant)
        context.read(prompt[warm:])
        return warm, context.logits().copy()

    pieces, context = [], model._context
    with pytest.raises(InterruptedError):
        model.generate(
            Question(ask("Pick.", output_schema=LABELS), timeout_s=60, on_text=stop_at_sixth)
        )
    prompt = [*context.tokens, 260]
    (warm, reused), (cold, fresh) = scores(None), scores("a stranger")
    assert (warm, cold) == (len(prompt) - 1, 0)
    assert np.abs(reused - fresh).max() < 1

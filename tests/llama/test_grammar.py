"""The grammar as llama.cpp runs it, driven by made-up logits instead of the model's."""

import datetime
import enum
import json
import uuid
from contextlib import closing
from decimal import Decimal
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field, TypeAdapter, ValidationError, create_model

from tierline.wire.model import EngineError, ModelRequest, ToolSpec
from tierline_workers.llama.params import SamplingParams
from tierline_workers.llama.prompt import build_prompt
from tierline_workers.llama.sampler import Sampler


class Size(enum.Enum):
    small = "S"
    odd = 'é "quoted" \\ \n'


class Tree(BaseModel):
    name: str = "leaf"
    children: list["Tree"] = []


def sampler_for(vocabulary, schema, tools=()):
    request = ModelRequest(
        messages=[{"role": "user", "content": "Hi"}],
        max_output_tokens=1,
        output_schema=schema,
        tools=tools,
    )
    return closing(Sampler(vocabulary, SamplingParams(), build_prompt(request).grammar))


def accepts(vocabulary, text, schema, tools=()):
    with sampler_for(vocabulary, schema, tools) as sampler:
        for token in vocabulary.encode(text):
            logits = np.zeros(vocabulary.size, dtype=np.float32)
            logits[token] = 1
            if sampler.pick(logits) != token:
                return False
            sampler.accept(token)
        return sampler.satisfied()


def wrapped(kind):
    return create_model("Wrapper", value=(kind, ...)).model_json_schema()


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (Literal["card", "card_fee"], ["card", "card_fee", "card_", "fee", 1]),
        (Size, ["S", Size.odd.value, "small"]),
        (int | None, [None, -3, 0, 1.5, "1"]),
        (Annotated[int, Field(ge=-12, lt=305)], [-13, -12, -1, 0, 9, 10, 99, 300, 304, 305, 1000]),
        (Annotated[int, Field(gt=0)], [-1, 0, 1, 2**63]),
        (Annotated[float, Field(ge=0, le=1)], [-0.1, 0, 0.0, 0.05, 0.999, 1, 1.0, 1.01, 10]),
        (Annotated[float, Field(gt=-2.5, lt=0.03)], [-2.5, -2.49, -1, 0.029, 0.03, 0.1]),
        (Annotated[str, Field(min_length=2, max_length=3)], ["a", "é\n", "日本語", "abcd"]),
        (Annotated[str, Field(max_length=50_000)], ["long"]),
        (Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")], ["AB-12", "AB-", "ab-1", "AB-1 "]),
        (Annotated[str, Field(pattern=r'x[^a-z]"')], ['a x1" b', 'xa"', "x1"]),
        (Annotated[list[bool], Field(min_length=1, max_length=2)], [[], [True], [True] * 3]),
        (tuple[int, str], [[1, "a"], [1], ["a", 1]]),
        (dict[str, int], [{}, {"a": 1, "b": 2}, {"a": "b"}]),
        (Any, [None, {"a": [1.5, "b", {}]}]),
        (Tree, [{}, {"children": [{"name": "a"}, {"name": "b", "children": []}]}, {"name": 1}]),
        (datetime.date, ["2028-02-29", "2027-02-29", "2026-04-31", "2026-12-31", "soon"]),
        (datetime.datetime, ["2026-01-02T03:04:05Z", "2026-01-02T25:04:05Z"]),
        (uuid.UUID, [str(uuid.UUID(int=7)), "7"]),
        (Decimal, ["12.50", 12.5, None]),
    ],
)
def test_the_grammar_agrees_with_pydantic(vocabulary, kind, values):
    for value in values:
        try:
            TypeAdapter(kind).validate_json(json.dumps(value), strict=True)
            valid = True
        except ValidationError:
            valid = False
        text = json.dumps({"value": value}, ensure_ascii=False)
        assert accepts(vocabulary, text, wrapped(kind)) == valid, text


def test_random_scores_still_spell_a_valid_answer(vocabulary):
    class Order(BaseModel):
        size: Size
        count: int = Field(ge=1, le=40)
        share: float | None = Field(default=None, gt=0, lt=1)
        note: str = Field(min_length=1, max_length=6)

    for seed in range(3):
        random, reply = np.random.default_rng(seed), b""
        with sampler_for(vocabulary, Order.model_json_schema()) as sampler:
            while not sampler.satisfied():
                token = sampler.pick(random.random(vocabulary.size, np.float32))
                sampler.accept(token)
                reply += vocabulary.piece(token)
        Order.model_validate_json(reply)


def test_a_control_token_is_not_text(vocabulary):
    assert not accepts(vocabulary, '{"value": "<|im_start|>"}', wrapped(str))


def test_a_reply_with_tools_is_one_valid_call_or_an_answer(vocabulary):
    tools = [
        ToolSpec(name="resize", description="", parameters=wrapped(Size)),
        ToolSpec(name="now", description="", parameters={}),
    ]
    for text, schema, valid in [
        ('Call: resize {"value": "S"}', None, True),
        ("Call: now {}", None, True),
        ('Call: resize {"value": "XL"}', None, False),
        ("Call: delete {}", None, False),
        ("Answer: Done.\nBye.", None, True),
        ("Done.", None, False),
        ("Answer: Done.", wrapped(int), False),
        ('Answer: {"value": 3}', wrapped(int), True),
    ]:
        assert accepts(vocabulary, text, schema, tools) == valid, text


@pytest.mark.parametrize("regex", [r"^(?!x)\w+$", r"^(a*)*$", r"^\p{L}+$"])
def test_a_pattern_beyond_a_grammar_still_gives_a_string(vocabulary, regex):
    schema = {"properties": {"value": {"type": "string", "pattern": regex}}}
    assert accepts(vocabulary, '{"value": "a"}', schema)
    assert not accepts(vocabulary, '{"value": 1}', schema)


@pytest.mark.parametrize(
    ("value", "code"),
    [
        ({"not": {"type": "string"}}, "unsupported"),
        ({"allOf": [{"type": "integer"}, {"minimum": 1}]}, "unsupported"),
        ({"$ref": "other.json"}, "unsupported"),
        ({"$ref": "#/properties/value"}, "unsupported"),
        ({"type": "string", "minLength": 5000}, "unsupported"),
        ({"$ref": "#/$defs/Gone"}, "bad_request"),
        ({"type": "text"}, "bad_request"),
        ({"enum": []}, "bad_request"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "bad_request"),
        ({"type": "integer", "minimum": "two"}, "bad_request"),
        ({"type": "string", "minLength": -1}, "bad_request"),
        ({"type": "array", "maxItems": 2.5}, "bad_request"),
        (7, "bad_request"),
    ],
)
def test_an_unconvertible_schema_is_refused(vocabulary, value, code, capfd):
    with pytest.raises(EngineError) as caught:
        sampler_for(vocabulary, {"type": "object", "properties": {"value": value}})
    assert caught.value.code == code
    assert capfd.readouterr() == ("", "")

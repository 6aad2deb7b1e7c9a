from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from tierline.steps.acceptance import below
from tierline.workflows.output import output_type


class Intent(Enum):
    refund = "refund"


class Refund(BaseModel):
    value: int


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (Intent, '{"value": "refund"}', Intent.refund),
        (Intent, '"refund"', Intent.refund),
        (Intent, " refund\n", Intent.refund),
        (Intent, '```json\n{"value": "refund"}\n```', Intent.refund),
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (Decimal, '{"value": "0.10"}', Decimal("0.10")),
        (Refund, '{"value": 3}', Refund(value=3)),
        (Refund | None, '{"value": null}', None),
        (str, ' {"value": 1}', ' {"value": 1}'),
    ],
)
def test_an_answer_is_read_as_its_type(annotation, text, value):
    wanted = output_type(annotation)
    assert wanted.verdict_on(text, None).reason is None
    assert wanted.parse(text) == value


@pytest.mark.parametrize(
    "text", ["", "maybe refund", '{"value": "other"}', '{"value": "refund"', "[" * 5000]
)
def test_an_answer_that_does_not_fit_is_rejected(text):
    assert output_type(Intent).verdict_on(text, None).problem


def test_a_check_that_raises_rejects_the_answer():
    verdict = output_type(str).verdict_on("Hi", lambda text: text[9])
    assert verdict.problem == "its check raised IndexError: string index out of range"


def test_a_schema_does_not_depend_on_what_was_asked_before():
    output_type(Literal["a", "b"])
    assert output_type(Literal["b", "a"]).schema["properties"]["value"]["enum"] == ["b", "a"]


def test_a_near_miss_of_a_threshold_does_not_read_as_a_pass():
    assert below(0.99999, 1).problem == "its confidence, 0.9999, is below 1"

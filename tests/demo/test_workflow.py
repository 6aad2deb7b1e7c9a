import csv
from pathlib import Path

import pytest

from tierline.demo.project import support as desk
from tierline.demo.project import triage
from tierline.demo.stream import made_up_tickets
from tierline.testing import in_order, run_workflow

TEXT = "Where is order 4417? I live at 1600 Elm Street."
TICKET = {"text": TEXT, "expected_topic": "order status", "expected_order": "4417"}
GOOD = {
    "classify": {"customer_wants": "order status"},
    "extract": "4417",
    "reply": "Order 4417 is shipped.",
}


def run(ticket=TICKET, **answers):
    return run_workflow(desk.support, ticket, answers=GOOD | answers)


def rejections(result):
    return {step.path: len(step.rejected) for step in result.steps if step.rejected}


def test_right_answers_resolve_a_ticket():
    result = run()
    assert [s.path for s in result.steps] == ["classify", "extract", "look_up", "reply", "check"]
    assert result.outcome == "resolved"


@pytest.mark.parametrize(
    "answers",
    [
        {"classify": {"customer_wants": "copy of invoice"}},
        {"extract": "1600", "reply": "Order 1600 is unknown."},
    ],
)
def test_a_wrong_answer_that_passes_its_step_is_unresolved(answers):
    result = run(**answers)
    assert (rejections(result), result.outcome) == ({}, "unresolved")


@pytest.mark.parametrize(
    ("step", "bad"),
    [
        ("extract", "1203"),
        ("extract", "441"),
        ("extract", "none"),
        ("reply", "Order 4417 is delivered."),
        ("reply", "Order 1203 is shipped."),
        ("reply", "Order 4417 is shipped, and we will refund it."),
        ("reply", "Order 4417 is shipped. Cancelled!"),
    ],
)
def test_a_bad_answer_escalates(step, bad):
    result = run(**{step: in_order(bad, GOOD[step])})
    assert (rejections(result), result.outcome) == ({step: 1}, "resolved")


def test_a_step_that_every_tier_fails_ends_unresolved():
    result = run(reply="Hello.")
    assert (result.output, result.outcome) == (None, "unresolved")


def test_a_ticket_with_no_order_is_asked_for_one():
    ticket = {"text": "Where is my parcel?", "expected_topic": "order status"}
    result = run(ticket)
    assert [step.path for step in result.steps] == ["classify", "check"]
    assert "your order number" in result.output.reply
    assert result.outcome == "resolved"


def test_text_alone_stays_pending_and_is_asked_the_same():
    bare, labelled = run({"text": TEXT}), run()
    assert bare.outcome == "pending"
    assert bare.steps == labelled.steps[:-1]


def test_every_sample_can_be_resolved_and_none_is_in_a_prompt():
    with Path(desk.__file__).with_name("tickets.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    examples = str([desk.CLASSIFY_EXAMPLES, desk.EXTRACT_EXAMPLES, desk.REPLY_EXAMPLES])
    assert len({row["text"] for row in rows}) == 30
    for row in rows:
        order = row["expected_order"]
        status = next((name for name, orders in desk.ORDERS.items() if order in orders), None)
        result = run(
            row | {"expected_order": order or None},
            classify={"customer_wants": row["expected_topic"]},
            extract=order,
            reply=f"Order {order} is {status}.",
        )
        assert result.outcome == "resolved", row
        assert (order or row["text"]) not in examples


def test_the_stream_has_no_ticket_twice_and_none_that_was_given_away():
    tickets = made_up_tickets(1000)
    assert len(tickets) == 1000
    assert list(made_up_tickets(150).items()) == list(tickets.items())[:150]
    with Path(desk.__file__).with_name("examples.csv").open(newline="") as file:
        examples = list(csv.DictReader(file))
    given = [row["text"] for row in examples] + triage.SYSTEM.split('"')[1::6]
    assert not [text for text in tickets if any(example in text for example in given)]
    topics = set(tickets.values())
    assert topics == {row["label"] for row in examples}
    for topic in topics:
        result = run_workflow(triage.triage, {"text": "Hi"}, answers={"sort": {"topic": topic}})
        assert result.output.topic == topic

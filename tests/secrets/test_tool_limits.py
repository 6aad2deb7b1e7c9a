"""A model can call only its step's tools, with valid arguments. `run_workflow` replays each too."""

from functools import partial

import openai
import pytest

from tierline import AnswerRejected, workflow
from tierline.testing import calls, in_order, run_workflow
from tierline.wire.model import ToolCall

AMOUNT = {"type": "object", "properties": {"usd": {"type": "integer"}}, "required": ["usd"]}
OFFERED = [{"type": "function", "function": {"name": n, "parameters": AMOUNT}} for n in "ab"]
FINAL = {"type": "function", "function": {"name": "final_result", "parameters": AMOUNT}}


def run_body(body, answer):
    return run_workflow(workflow(lambda run, _: body(run)), {}, answers={"step": answer})


@pytest.fixture
def refund():
    def refund(usd: int, tenant: str = "nobody") -> str:
        refund.made.append((usd, tenant))
        return "refunded"

    refund.made = []
    return refund


@pytest.mark.parametrize(
    "turn",
    [
        [calls("refund", usd="all")],
        [calls("refund", field_0=5)],
        [ToolCall(id="", name="refund", arguments='{"usd": 5')],
        [ToolCall(id="", name="refund", arguments="[5]")],
        [calls("refund", usd=5), calls("delete_all")],
    ],
)
def test_an_agent_makes_no_call_of_a_turn_that_has_a_wrong_one(refund, turn):
    with pytest.raises(AnswerRejected):
        run_body(lambda run: run.agent("step", "Go", tools=[refund]), turn)
    assert not refund.made


def test_a_tool_of_an_earlier_step_is_not_offered_to_a_later_one(refund):
    def body(run):
        run.agent("step", "Go", tools=[refund])
        run.agent("step", "Again", tools=[])

    with pytest.raises(AnswerRejected, match="not one of its tools"):
        run_body(body, in_order("Done.", calls("refund", usd=5)))
    assert not refund.made


def test_a_model_cannot_see_or_change_what_a_partial_fixed(refund):
    turns = in_order(calls("refund", usd=5, tenant="globex"), calls("refund", usd=5), "Done.")
    tools = [partial(refund, tenant="acme")]
    result = run_body(lambda run: run.agent("step", "Go", tools=tools), turns)
    assert refund.made == [(5, "acme")]
    assert list(result.steps[0].request["tools"][0]["parameters"]["properties"]) == ["usd"]


@pytest.mark.parametrize(
    ("options", "turn"),
    [
        ({}, calls("a", usd=5)),
        ({"tools": OFFERED}, calls("delete_all")),
        ({"tools": OFFERED}, calls("a", usd="all")),
        ({"tools": OFFERED}, calls("final_result", usd=5)),
        ({"tools": [*OFFERED, FINAL]}, [calls("final_result"), calls("a", usd="all")]),
        ({"tools": OFFERED, "tool_choice": "none"}, calls("a", usd=5)),
        ({"tools": OFFERED, "tool_choice": OFFERED[1]}, calls("a", usd=5)),
    ],
)
def test_a_teams_own_agent_is_never_handed_a_wrong_call(options, turn):
    def body(run):
        messages = [{"role": "user", "content": "Go"}]
        with pytest.raises(openai.APIStatusError, match="AnswerRejected"):
            run.openai_client("step").chat.completions.create(
                model="any", messages=messages, **options
            )

    run_body(body, turn)

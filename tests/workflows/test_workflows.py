"""The step loop, through the same harness that users test their workflows with."""

import random
import re
import threading
import time
from contextlib import suppress
from datetime import date
from decimal import Decimal
from uuid import UUID, uuid4

import numpy as np
import pytest
from pydantic import BaseModel, Field, SecretStr

from tests.support.flows import Order, Ticket, answer, assist, find_order, private
from tierline import (
    AgentStopped,
    AnswerRejected,
    BranchesFailed,
    ConfigError,
    InvalidRequest,
    ToolError,
    tool,
    tool_context,
    workflow,
)
from tierline.base.payloads import fingerprint
from tierline.testing import calls, in_order, run_workflow

TICKET = {"text": "Hi"}


def run(body, **script):
    return run_workflow(workflow(lambda run, _: body(run)), {}, **script)


def test_scripted_answers_escalate_like_real_ones():
    result = run_workflow(answer, TICKET, answers={"reply": in_order("rude", "Kind.")})
    assert (result.output, result.outcome) == ("Kind.", "resolved")
    assert result.steps[0].rejected == ["it failed its check"]
    with pytest.raises(AnswerRejected):
        run_workflow(answer, TICKET, answers={"reply": "rude"})


def test_input_is_validated_and_a_missing_answer_is_named():
    with pytest.raises(InvalidRequest, match="'text' is missing"):
        run_workflow(answer, {})
    with pytest.raises(AssertionError, match="step 'reply' has no scripted answer"):
        run_workflow(answer, TICKET)


def test_a_tools_error_goes_back_to_the_agents_model():
    turns = in_order(calls(find_order, order_id="missing"), "Sorry.")
    result = run_workflow(assist, TICKET, answers={"assist": turns})
    told = result.steps[-1].request["messages"][-1]["content"]
    assert told == "Error: find_order raised KeyError: 'missing'"


@pytest.mark.parametrize(
    "wrong", [calls("delete_all"), calls(find_order), calls(find_order, order_id="1", admin=True)]
)
def test_a_call_of_an_unlisted_tool_or_with_wrong_arguments_is_rejected_and_not_made(wrong):
    result = run_workflow(assist, TICKET, answers={"assist": in_order(wrong, "Done.")})
    [step] = result.steps
    assert len(step.rejected) == 1


def test_an_agent_is_bounded_in_turns():
    looked_up = []

    def look_up(order_id):
        looked_up.append(order_id)
        return Order(id=order_id, status="lost")

    def next_order(messages):
        return calls(find_order, order_id=str(len(messages)))

    with pytest.raises(AgentStopped, match="3 turns"):
        run_workflow(assist, TICKET, answers={"assist": next_order}, tools={"find_order": look_up})
    assert looked_up == ["1", "3"]


def test_a_stub_given_by_the_tool_itself_keeps_the_real_one_from_running():
    lost = Order(id="1", status="lost")
    result = run(lambda run: run.call(find_order, "1"), tools={find_order: lambda order_id: lost})
    assert result.output == lost


def test_a_tool_does_not_run_for_want_of_a_misspelt_stub():
    paid = []

    def pay_out():
        paid.append(1)

    def pay_outs():
        pass

    with pytest.raises(AssertionError, match=r"stub 'pay_ot' .* 'pay_out'"):
        run(lambda run: run.call(pay_out), tools={"pay_ot": print})
    assert not paid
    # Each of these is the name of another tool, on a path that is not taken.
    run(lambda run: run.call(pay_out), tools={pay_outs: print})
    run(lambda run: run.call(find_orders), tools={"find_order": print})
    assert paid == [1]


def find_orders():
    pass


@pytest.mark.parametrize(
    ("said", "outcome"),
    [
        *((said, "unresolved") for said in ("unresolved", " Unresolved", "no", "False", "0")),
        *((said, "unresolved") for said in (False, None, 0, np.False_)),
        *((said, "resolved") for said in ("resolved", "yes", True, 1, np.True_)),
    ],
)
def test_resolve_records_what_was_meant(said, outcome):
    assert run(lambda run: run.resolve(said)).outcome == outcome


@pytest.mark.parametrize(
    "said", ["pending", "reopened", "failed", "12.50", 12.5, [False], {"resolved": False}, print]
)
def test_resolve_refuses_what_is_no_yes_or_no(said):
    with pytest.raises(TypeError, match="pass True or False"):
        run(lambda run: run.resolve(said))


def test_a_refused_resolve_records_nothing():
    def body(run):
        with suppress(ValueError):
            run.resolve(value_usd="a lot")

    assert run(body).outcome == "pending"


async def is_kind(text):
    return False


@pytest.mark.parametrize(
    "check",
    [
        lambda text: (False, "it is rude"),
        lambda text: [True, False],
        lambda text: (word in text for word in ["please"]),
        lambda text: text.isdigit,
        lambda text: ValueError("it is rude"),
        lambda text: is_kind(text),
    ],
)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_check_passes_nothing_by_giving_what_is_always_true(check):
    with pytest.raises(AnswerRejected):
        run(lambda run: run.ask("a", "Hi", check=check), answers={"a": "Go away"})


@pytest.mark.parametrize(
    "check", [str.strip, str.split, re.compile("a").search, lambda _: (True, "")]
)
def test_a_check_may_give_what_it_found(check):
    assert run(lambda run: run.ask("a", "Hi", check=check), answers={"a": "Go away"}).output


def test_return_exceptions_is_not_switched_on_by_a_word_for_off():
    with pytest.raises(BranchesFailed):
        run(lambda run: run.map("m", lambda run, n: 1 / n, [0], return_exceptions="false"))


@pytest.mark.parametrize(
    ("slip", "fix"),
    [
        (lambda run: run.ask("a", "Hi", output={"type": "object"}), "use a Literal"),
        (lambda run: run.agent("a", "Hi", tools=find_order), r"tools=\[find_order\]"),
        (lambda run: run.call(find_order, "1", "2"), "tool 'find_order': too many"),
        (lambda run: workflow("refund"), "write name='refund'"),
        (lambda run: tool("0.01"), "@tool takes its options by name"),
        (lambda run: run.ask("a", "Hi", check=is_kind), "plain `def`"),
        (lambda run: run.agent("a", "Hi", tools=[], check=False), "plain `def`"),
        (lambda run: run_workflow(answer, TICKET, tools={"pay": "done"}), "not a function"),
        (lambda run: run_workflow(print, {}), "put @workflow on it"),
    ],
)
def test_a_common_slip_is_told_its_fix(slip, fix):
    with pytest.raises((TypeError, ConfigError), match=fix):
        run(slip)


def test_a_huge_exception_is_cut_short():
    with pytest.raises(ToolError) as raised:
        run(lambda run: run.call(lambda: {}["x" * 100_000]))
    assert len(str(raised.value)) < 5000


def test_a_tools_result_has_its_type_on_the_first_run_and_on_replay():
    seen = []

    @tool
    def deadline() -> tuple[date, Order]:
        return date(2026, 1, 2), Order(id="1", status="new")

    run(lambda run: seen.append(run.call(deadline)))
    assert seen == [(date(2026, 1, 2), Order(id="1", status="new"))] * 2


def test_a_result_that_replay_could_not_read_is_the_tools_error():
    def count() -> int:
        return "many"

    with pytest.raises(ToolError, match="does not fit its return type"):
        run(lambda run: run.call(count))
    with pytest.raises(ToolError, match="JSON cannot hold its result"):
        run(lambda run: run.call(lambda: float("nan")))


def test_equal_calls_in_a_task_get_different_idempotency_keys():
    def key() -> str:
        return tool_context().idempotency_key

    first, second = run(lambda run: [run.call(key), run.call(key)]).output
    assert first != second


def test_a_workflow_that_is_not_deterministic_is_caught():
    with pytest.raises(AssertionError, match="has other input than at first"):
        run(lambda run: run.ask("a", str(random.random())), answers={"a": "Hi"})


@pytest.mark.parametrize(
    ("first", "again", "message"),
    [("a", "b", "ran 'b' where it first ran 'a'"), ("ab", "a", "ended without step 'b'")],
)
def test_another_path_on_replay_is_an_error_even_if_it_is_caught(first, again, message):
    paths = iter([first, again])

    def body(run):
        for name in next(paths):
            with suppress(BaseException):
                run.ask(name, "Hi")

    with pytest.raises(AssertionError, match=message):
        run(body, answers={"a": "A", "b": "B"})


def test_run_cannot_be_used_from_a_thread_or_inside_a_tool():
    def from_thread(run):
        def ask():
            with suppress(BaseException):
                run.ask("a", "Hi")

        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()

    with pytest.raises(AssertionError, match="another thread"):
        run(from_thread)
    with pytest.raises(AssertionError, match="inside a tool or a check"):
        run(lambda run: run.call(lambda: run.ask("a", "Hi")))


def test_a_sets_order_does_not_change_a_fingerprint():
    class Tags(BaseModel):
        tags: set[int]

    assert list({0, 8}) != list({8, 0})
    assert fingerprint([Tags(tags={0, 8})]) == fingerprint([Tags(tags={8, 0})])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 1}, "did you mean 'budget_usd'"),
        ({"latency_budget": {"total": "soon"}}, "write it as 250ms"),
        ({"latency_budget": {"target": "most%"}}, "is not a share"),
        ({"budget_usd": Decimal(-1)}, "budget_usd: .* not -1$"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        workflow(**options)(lambda run, job: None)


class Stamped(BaseModel):
    id: UUID = Field(default_factory=uuid4)


def test_default_factories_give_the_same_values_on_replay():
    @workflow
    def stamp(run, job: Stamped):
        made = run.ask("make", str(job.id), output=list[Stamped])
        return run.ask("use", str(made[0].id))

    assert run_workflow(stamp, {}, answers={"make": [{}], "use": "Done."}).output == "Done."


def test_what_the_journal_would_spoil_is_refused():
    with pytest.raises(AssertionError, match="make it a list"):
        run(lambda run: run.call(sum, (n for n in [1, 2])))
    with pytest.raises(ToolError, match="asterisks"):
        run(lambda run: run.call(lambda: {"token": SecretStr("abc")}))


def test_a_builtin_can_be_a_tool():
    assert run(lambda run: run.call(time.time)).output > 0


def test_a_workflow_cannot_shed_its_data_class_by_being_called():
    with pytest.raises(AssertionError, match='add data_class="pii"'):
        run(lambda run: private(run, Ticket(text="Hi")), answers={"reply": "Hello."})

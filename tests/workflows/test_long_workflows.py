"""Branches, waits and tools, through the harness that users test with."""

import asyncio
from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from tests.support.flows import assist, find_order
from tierline import AgentStopped, BranchesFailed, ToolError, image, tool, workflow
from tierline.testing import calls, in_order, run_workflow


def run(body, **script):
    return run_workflow(workflow(lambda run, _: body(run)), {}, **script)


def test_maps_nest_and_one_name_can_be_used_again():
    def row(run, letters):
        return run.map("cells", lambda run, letter: run.ask("read", letter), letters)

    result = run(
        lambda run: [run.map("rows", row, ["ab", "c"]) for _ in range(2)],
        answers={
            "read": lambda messages: messages[-1]["content"].upper(),
            "rows[1]/cells[0]/read": "!",
        },
    )
    assert result.output == [[["A", "B"], ["!"]]] * 2


def test_a_failed_map_keeps_every_items_result_or_error():
    with pytest.raises(BranchesFailed) as caught:
        run(lambda run: run.map("divide", lambda run, n: 6 // n, [1, 0, 3]))
    assert caught.value.results == [6, None, 2]
    assert list(caught.value.errors) == [1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda run: run.map("m", lambda _, item: run.ask("a", item), ["x"]), "that it is given"),
        (lambda run: run.map("m", lambda run, item: run.resolve(), ["x"]), "one outcome"),
    ],
)
def test_a_branch_that_breaks_a_rule_is_told_what_to_change(body, message):
    with pytest.raises(AssertionError, match=message):
        run(body, answers={"a": "A"})


def test_other_items_on_replay_are_an_error():
    batches = iter([["a"], ["a", "b"]])
    with pytest.raises(AssertionError, match="step 'm' has other input"):
        run(lambda run: run.map("m", lambda run, item: item, next(batches)))
    with pytest.raises(TypeError, match=r"sorted\(items\)"):
        run(lambda run: run.map("m", lambda run, item: item, {"a"}))


def test_waits_and_people_can_be_scripted():
    def body(run):
        run.sleep("3d")
        return [
            run.wait("reply", timeout="2d"),
            run.wait("reply", timeout="2d"),
            run.human("ok", [1]),
        ]

    approved = run(body, answers={"reply": in_order("Hi", None), "ok": lambda draft: draft})
    assert (approved.output, approved.reworked) == (["Hi", None, [1]], False)
    assert run(body, answers={"reply": None, "ok": [2]}).reworked
    with pytest.raises(AssertionError, match="does not fit"):
        run(body, answers={"reply": None, "ok": ["two"]})


def test_an_async_tool_is_cancelled_at_its_timeout():
    @tool(timeout="50ms")
    async def hang() -> None:
        await asyncio.Event().wait()

    with pytest.raises(ToolError, match=r"hang timed out after 0\.05 s"):
        run(lambda run: run.call(hang))


def test_an_agent_that_repeats_itself_is_stopped_and_one_that_gets_news_is_not():
    def agent(run):
        return run.agent("assist", "Go.", tools=[status], max_turns=20)

    def status() -> str:
        return next(statuses)

    statuses = iter(["busy"] * 20)
    with pytest.raises(AgentStopped, match="same call of status 3 times and got the same result"):
        run(agent, answers={"assist": calls(status)})

    statuses = iter("1234")
    assert run(agent, answers={"assist": in_order(*[calls(status)] * 4, "Done.")}).output == "Done."


def test_one_failed_call_among_several_goes_back_to_the_model():
    both = [calls(find_order, order_id="missing"), calls(find_order, order_id="A1")]
    result = run_workflow(assist, {"text": "Hi"}, answers={"assist": in_order(both, "Done.")})
    failed, found = result.steps[-1].request["messages"][-2:]
    assert failed["content"].startswith("Error: ")
    assert "shipped" in found["content"]


def test_an_image_comes_from_a_path_and_never_from_a_string_that_names_a_file(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8\xff\xe0")
    assert image(Path(tmp_path, "a.jpg"))["image_url"]["url"].startswith("data:image/jpeg")
    with pytest.raises(ValueError, match="Path"):
        image(str(tmp_path / "a.jpg"))
    with pytest.raises(ValueError, match="not PNG"):
        image(b"%PDF")


class Note(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    risk_level: str = Field(default="low", serialization_alias="riskLevel")


def test_default_factories_in_signals_and_tool_arguments_replay():
    def save(note: Note) -> str:
        return str(note.id)

    def body(run):
        signalled = run.wait("note", output=Note)
        return run.agent("file", str(signalled.id), tools=[save])

    turns = in_order(calls(save, note={}), "Done.")
    assert run(body, answers={"note": {}, "file": turns}).output == "Done."


@pytest.mark.parametrize("draft", [Note(), {"a": Note()}, (Note(),), [[Note()]], {1: "a"}])
def test_an_approved_draft_comes_back_as_it_was(draft):
    result = run(lambda run: run.human("ok", draft), answers={"ok": lambda shown: shown})
    assert (result.output, result.reworked) == (draft, False)


@pytest.mark.parametrize(
    ("draft", "answer", "is_rework"),
    [
        ({"amount": 10.0}, {"amount": 10}, False),
        (Decimal("10.50"), 10.5, False),
        (True, False, True),
    ],
)
def test_only_a_changed_value_is_rework(draft, answer, is_rework):
    assert run(lambda run: run.human("ok", draft), answers={"ok": answer}).reworked == is_rework


def test_async_tools_share_one_loop():
    async def loop_id() -> int:
        loops.append(asyncio.get_running_loop())
        return 0

    loops = []
    run(lambda run: [run.call(loop_id), run.call(loop_id)])
    assert loops[0] is loops[1]


def test_methods_and_partials_are_tools():
    class Shop:
        stock = 4

        @tool(cost_usd=1)
        def left(self, sold: int) -> int:
            return self.stock - sold

    def body(run):
        return [run.call(Shop().left, 1), run.call(partial(Shop().left, sold=3))]

    assert run(body).output == [3, 1]


def test_a_client_made_before_a_map_makes_its_branches_steps():
    def body(run):
        chat = run.openai_client("chat").chat.completions

        def one(run, text):
            return chat.create(model="m", messages=[{"role": "user", "content": text}]).id

        return run.map("items", one, ["a"])

    assert run(body, answers={"chat": "Hi"}).steps[-1].path == "items[0]/chat"

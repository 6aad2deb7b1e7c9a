"""The openai SDK and pydantic-ai on a workflow's client. `run_workflow` replays each test too."""

import asyncio
import itertools
import threading
from functools import partial

import openai
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, NativeOutput, RunContext
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tierline import ToolError, as_step, tool, workflow
from tierline.testing import calls, in_order, run_workflow

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]


class Place(BaseModel):
    city: str


def run_body(body, answer="Hi."):
    @workflow
    def flow(run, job: dict):
        return body(run)

    return run_workflow(flow, {}, answers={"chat": answer})


def create(run, **options):
    return run.openai_client("chat").chat.completions.create(**HELLO | options)


def first_choice(answer="Hi.", **options):
    result = run_body(lambda run: create(run, **options).choices[0], answer)
    return result.output, result.steps[0]


def agent_of(run, **options):
    provider = OpenAIProvider(openai_client=run.async_openai_client("chat"))
    return Agent(OpenAIChatModel("any", provider=provider), **options)


def echo(messages):
    return f"Said: {messages[-1]['content']}"


def test_a_request_is_a_step_and_its_reply_is_the_same_on_replay():
    replies = []
    result = run_body(lambda run: replies.append(create(run, temperature=0, user="ana")))
    first, replayed = replies
    assert first == replayed
    assert (first.choices[0].message.content, first.choices[0].finish_reason) == ("Hi.", "stop")
    [step] = result.steps
    assert (step.path, step.kind, step.request["params"]) == ("chat", "model", {"temperature": 0})


@pytest.mark.parametrize(
    ("options", "cap"), [({}, 70), ({"max_tokens": 5}, 5), ({"max_completion_tokens": 900}, 900)]
)
def test_every_request_has_an_output_cap(options, cap):
    def body(run):
        run.openai_client("chat", max_output_tokens=70).chat.completions.create(**HELLO, **options)

    assert run_body(body).steps[0].request["max_output_tokens"] == cap


def test_the_same_request_twice_is_two_steps():
    def body(run):
        return [create(run).choices[0].message.content for _ in range(2)]

    assert run_body(body, in_order("One.", "Two.")).output == ["One.", "Two."]


def test_text_is_streamed_to_both_clients():
    async def read(client):
        stream = await client.chat.completions.create(**HELLO, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    def body(run):
        text = "".join(chunk.choices[0].delta.content or "" for chunk in create(run, stream=True))
        return [text, asyncio.run(read(run.async_openai_client("chat")))]

    assert run_body(body).output == ["Hi.", "Hi."]


def test_tool_calls_are_streamed():
    def body(run):
        with run.openai_client("chat").chat.completions.stream(**HELLO, tools=TOOLS) as stream:
            made = stream.get_final_completion().choices[0].message.tool_calls
        return [[call.function.name, call.function.arguments] for call in made]

    result = run_body(body, [calls("weather", city="Oslo"), calls("time", city="Rio")])
    assert result.output == [["weather", '{"city": "Oslo"}'], ["time", '{"city": "Rio"}']]


def test_the_sdks_own_message_can_be_sent_back_with_a_tools_result():
    def body(run):
        message = create(run, tools=TOOLS).choices[0].message
        reply = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
        messages = [*HELLO["messages"], message, reply]
        return create(run, tools=TOOLS, messages=messages).choices[0].message.content

    assert run_body(body, in_order(calls("weather", city="Oslo"), echo)).output == "Said: Rain"


@pytest.mark.parametrize(
    ("choice", "offered", "is_required"),
    [
        ("auto", ["weather", "time"], False),
        ("none", [], False),
        ("required", ["weather", "time"], True),
        ({"type": "function", "function": {"name": "time"}}, ["time"], True),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}},
            ["weather"],
            False,
        ),
    ],
)
def test_tool_choice_narrows_the_tools(choice, offered, is_required):
    _, step = first_choice("No call.", tools=TOOLS, tool_choice=choice)
    assert [spec["name"] for spec in step.request.get("tools", [])] == offered
    assert bool(step.rejected) == is_required


def test_parse_gives_a_model_and_a_misfit_escalates():
    def body(run):
        reply = run.openai_client("chat").chat.completions.parse(**HELLO, response_format=Place)
        return reply.choices[0].message.parsed

    result = run_body(body, in_order("Oslo", {"town": "Oslo"}, {"city": "Oslo"}))
    assert result.output == Place(city="Oslo")
    assert len(result.steps[0].rejected) == 2


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (calls("guess", city="Oslo"), "not one of its tools"),
        (calls("weather", city=7), "wrong arguments"),
        (" ", "empty"),
    ],
)
def test_a_bad_turn_escalates(bad, why):
    choice, step = first_choice(in_order(bad, calls("weather", city="Oslo")), tools=TOOLS)
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Oslo"}'
    assert why in step.rejected[0]


def test_the_last_tiers_bad_answer_is_handed_back_as_it_is():
    choice, step = first_choice(in_order("[1]", "Sorry."), response_format={"type": "json_object"})
    assert (choice.message.content, len(step.rejected)) == ("Sorry.", 2)


def test_concurrent_requests_overlap_and_replay_in_any_order():
    all_three = threading.Barrier(3)
    orders = iter(["abc", "cba"])

    def answer(messages):
        all_three.wait(20)
        return echo(messages)

    async def ask(client, text):
        messages = [{"role": "user", "content": text}]
        reply = await client.chat.completions.create(model="any", messages=messages)
        assert reply.choices[0].message.content == f"Said: {text}"

    async def ask_all(client):
        await asyncio.gather(*(ask(client, text) for text in next(orders)))

    result = run_body(lambda run: asyncio.run(ask_all(run.async_openai_client("chat"))), answer)
    assert len(result.steps) == 3


@pytest.mark.parametrize(
    "use",
    [
        lambda client: client.responses.create(model="any", input="Hello"),
        lambda client: client.embeddings.create(model="any", input="Hello"),
        lambda client: client.models.list(),
    ],
)
def test_other_endpoints_are_not_served(use):
    with pytest.raises(openai.NotFoundError, match="chat completions only"):
        run_body(lambda run: use(run.openai_client("chat")))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"n": 2}, "leave `n` out"),
        ({"logprobs": True}, "does not serve `logprobs`"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "function tools only"),
        ({"max_tokens": -1}, "output cap"),
        ({"max_tokens": 0}, "output cap"),
        ({"messages": []}, "list of chat messages"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among `tools`"),
    ],
)
def test_what_cannot_be_served_is_refused(options, advice):
    with pytest.raises(openai.BadRequestError, match=advice):
        run_body(lambda run: create(run, **options))


def test_a_pydantic_ai_agent_runs_plain_streamed_and_with_a_schema():
    async def stream(agent):
        async with agent.run_stream("streamed") as reply:
            return await reply.get_output()

    def body(run):
        return [
            agent_of(run).run_sync("plain").output,
            asyncio.run(stream(agent_of(run))),
            agent_of(run, output_type=NativeOutput(Place)).run_sync("Where?").output,
        ]

    result = run_body(body, in_order(echo, echo, {"city": "Oslo"}))
    assert result.output == ["Said: plain", "Said: streamed", Place(city="Oslo")]


@pytest.mark.parametrize(
    ("output_type", "written"),
    [(NativeOutput(Place), dict), (Place, partial(calls, "final_result"))],
    ids=["as text", "as a call"],
)
def test_an_agent_mends_the_last_tiers_bad_answer_in_its_own_way(output_type, written):
    def answer(messages):
        return written(city=7 if len(messages) == 1 else "Oslo")

    def body(run):
        return agent_of(run, output_type=output_type).run_sync("Go").output

    result = run_body(body, answer)
    assert result.output == Place(city="Oslo")
    assert [len(step.rejected) for step in result.steps] == [1, 0]


@pytest.fixture(params=["sync", "async"])
def ticket_tool(request):
    """A tool that gives a new number each time that it runs, and the list of its runs."""
    numbers, runs = itertools.count(1), []

    def open_ticket(title: str) -> int:
        runs.append(title)
        return next(numbers)

    async def open_ticket_async(title: str) -> int:
        await asyncio.sleep(0)
        return open_ticket(title)

    return (open_ticket if request.param == "sync" else open_ticket_async), runs


def run_agent(function, answer):
    return run_body(lambda run: agent_of(run, tools=[function]).run_sync("Go").output, answer)


def test_an_agents_own_tool_runs_again_on_replay():
    runs = []

    async def weather(city: str) -> str:
        runs.append(city)
        return "Rain"

    assert run_agent(weather, in_order(calls(weather, city="Oslo"), echo)).output == "Said: Rain"
    assert runs == ["Oslo", "Oslo"]


def test_a_tool_that_changes_on_replay_is_an_error_and_no_second_payment(ticket_tool):
    function, _ = ticket_tool
    paid_for = []

    def answer(messages):
        paid_for.append(messages[-1]["content"])
        return calls(function, title="Leak") if len(messages) == 1 else "Done."

    with pytest.raises(AssertionError, match="put `@as_step` on its tools"):
        run_agent(function, answer)
    assert paid_for == ["Go", "1"]


def test_as_step_makes_that_tool_run_once(ticket_tool):
    function, runs = ticket_tool
    turn = [calls(function, title="Leak"), calls(function, title="Dent")]
    result = run_agent(as_step(function), in_order(turn, "Done."))
    assert sorted(runs) == ["Dent", "Leak"]
    assert [step.kind for step in result.steps] == ["model", "tool", "tool", "model"]


def test_as_step_keeps_a_tools_options_and_its_schema():
    tries = []

    @as_step
    @tool(retries=1)
    def weather(city: str) -> str:
        """Say what the weather is."""
        tries.append(city)
        if len(tries) == 1:
            raise ConnectionError
        return "Rain"

    result = run_agent(weather, in_order(calls(weather, city="Oslo"), echo))
    assert (result.output, tries) == ("Said: Rain", ["Oslo", "Oslo"])
    [spec] = result.steps[0].request["tools"]
    assert spec["description"] == "Say what the weather is."
    assert spec["parameters"]["required"] == ["city"]


def test_as_step_turns_an_exception_into_a_tool_error_but_is_plain_outside_a_task():
    @as_step
    def weather(city: str) -> str:
        raise ModelRetry("no such city")

    with pytest.raises(ToolError, match="weather raised ModelRetry: no such city"):
        run_agent(weather, calls(weather, city="Mu"))
    with pytest.raises(ModelRetry):
        weather("Mu")


def test_as_step_refuses_a_frameworks_context():
    @as_step
    def weather(context: RunContext[None], city: str) -> str:
        return "Rain"

    with pytest.raises(AssertionError, match="not something that JSON can hold"):
        run_agent(weather, calls(weather, city="Oslo"))


def test_the_client_takes_nothing_from_the_sdks_variables(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "planted")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: planted")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://planted.invalid/v2")
    result = run_body(create)
    assert result.output.choices[0].message.content == "Hi."
    assert "planted" not in repr(result)

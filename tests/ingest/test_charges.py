"""Which spans are charged, at what price, and where their time went."""

import random
from decimal import Decimal

import pytest

from tests.ingest.spans import Trace, as_request, calls_of, send, task_of, usage
from tests.support.books import api_tier
from tests.support.model_server import PRICE
from tierline.ingest.booking import Bookings
from tierline.ingest.delivery import Delivery
from tierline.ingest.otlp_json import read_request

# 1,000 tokens in and 100 out on the frontier tier.
CALL_USD = Decimal("0.0028")
FAILED = {"code": "STATUS_CODE_ERROR"}


def booked(books, trace):
    send(books, trace.spans)
    return calls_of(books, trace.id)


def sizes(calls):
    return [(call["input_tokens"], call["output_tokens"]) for call in calls]


@pytest.mark.parametrize(
    "said",
    [
        {"gen_ai.request.model": "big"} | usage((1000, 100, 400)),
        {
            "llm.request.type": "chat",
            "gen_ai.response.model": "big-2026-01-15",
            "gen_ai.usage.prompt_tokens": 1000,
            "gen_ai.usage.completion_tokens": "100",
            "gen_ai.usage.cache_read_input_tokens": 400.0,
        },
        {
            "openinference.span.kind": "LLM",
            "llm.model_name": "openai/big",
            "llm.token_count.prompt": 1000,
            "llm.token_count.completion": 100,
            "llm.token_count.prompt_details.cache_read": 400,
        },
        # The cache is not in this input count, as the total shows.
        {"gen_ai.request.model": "big", "llm.usage.total_tokens": 1100} | usage((600, 100, 400)),
    ],
)
def test_each_convention_is_priced_as_the_tier(books, said):
    trace = Trace()
    trace.span(attributes=said)
    [call] = booked(books, trace)
    assert (call["tier"], call["cost_usd"], call["capped_usd"]) == (
        "frontier",
        Decimal("0.0022"),
        None,
    )
    task = task_of(books, trace.id)
    assert (task["state"], task["outcome"], task["workflow"]) == ("completed", "pending", "desk")


@pytest.mark.parametrize(
    ("model", "said", "basis", "usd"),
    [
        ("gpt-4o-mini", usage((1000, 100, 400)), "computed", "0.00018"),
        ("gpt-4o-mini", {"server.address": "api.openai.com"}, "computed", "0.00021"),
        (
            "gpt-4o-mini",
            {"server.address": "10.0.0.7", "gen_ai.system": "openai"},
            "unpriced",
            None,
        ),
        ("gpt-4o-mini", {"gen_ai.openai.api_base": "http://vllm:8000/v1"}, "unpriced", None),
        ("mistral-small-latest", {"gen_ai.provider.name": "ollama"}, "unpriced", None),
        # The price on the call's day; it rose two weeks later.
        ("mistral/mistral-small-latest", {}, "computed", "0.00013"),
        ("our-own", {}, "unpriced", None),
        ("big", {"gen_ai.usage.cost": 0.5}, "reported", "0.5"),
        ("big", {"gen_ai.usage.cost": float("nan")}, "estimated", "0.0028"),
        ("big", {"gen_ai.usage.input_tokens": -5}, "unpriced", None),
        ("big", {"gen_ai.usage.output_tokens": 2**63 - 1}, "unpriced", None),
        ("llama-3.3-70b-versatile", {}, "estimated", "0.001"),
        ("llama-3.3-70b-versatile", {"server.address": "api.groq.com"}, "computed", "0.000669"),
    ],
)
def test_where_a_price_comes_from(books, model, said, basis, usd):
    trace = Trace()
    trace.chat(model=model, said=said)
    [call] = booked(books, trace)
    assert (call["basis"], call["cost_usd"]) == (basis, usd and Decimal(usd))
    if basis == "estimated" and model != "big":
        assert (call["kind"], call["machine"], call["busy_ms"]) == ("hardware", "gpu", 1000)
        assert (call["busy_until"] - call["incurred_at"]).total_seconds() == 1


def test_an_embedding_has_no_output(books):
    trace = Trace()
    said = {
        "openinference.span.kind": "EMBEDDING",
        "embedding.model_name": "text-embedding-3-small",
    }
    trace.span(attributes=said | {"llm.token_count.total": 5000})
    assert [call["cost_usd"] for call in booked(books, trace)] == [Decimal("0.0001")]


def test_parents_that_repeat_usage_are_free(books):
    trace = Trace()
    agent = trace.agent(ms=(0, 3000), tokens=(2000, 200))
    outer = trace.chat(agent, (0, 1500), scope="framework")
    trace.chat(trace.span(outer), (10, 900), tokens=(1000, 100, 400))
    trace.chat(agent, (2000, 3000))
    assert [call["cost_usd"] for call in booked(books, trace)] == [Decimal("0.0022"), CALL_USD]


def test_a_call_inside_a_tool_is_another_call(books):
    trace = Trace()
    trace.chat(trace.tool(trace.chat(ms=(0, 3000)), (1000, 3000)), (1500, 2500))
    assert sizes(booked(books, trace)) == [(1000, 100)] * 2
    task = task_of(books, trace.id)
    assert (task["inference_ms"], task["tool_ms"], task["controller_ms"]) == (2000, 1000, 0)


def test_an_agent_is_charged_when_its_calls_have_no_usage(books):
    trace = Trace()
    agent = trace.agent(ms=(0, 2000), tokens=(1000, 100))
    trace.chat(agent, (0, 1000), tokens=None)
    trace.chat(agent, (1000, 2000), tokens=None)
    assert [call["cost_usd"] for call in booked(books, trace)] == [CALL_USD]


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ({}, {"scope": "other", "ms": (5, 995)}, 1),
        ({}, {"ms": (5, 995)}, 2),
        ({}, {"scope": "other", "ms": (1000, 2000)}, 2),
        ({}, {"scope": "other", "model": "small"}, 2),
        ({"said": {"gen_ai.response.id": "a"}}, {"said": {"gen_ai.response.id": "a"}}, 1),
        (
            {"said": {"gen_ai.response.id": "a"}, "tokens": None},
            {"said": {"gen_ai.response.id": "a"}, "scope": "other", "ms": (400, 900)},
            1,
        ),
        (
            {"said": {"gen_ai.response.id": "a"}},
            {"said": {"gen_ai.response.id": "b"}, "scope": "other"},
            2,
        ),
    ],
)
def test_siblings_are_one_call_or_two(books, first, second, count):
    trace = Trace()
    root = trace.span(ms=(0, 2000))
    trace.chat(root, **first)
    trace.chat(root, **second)
    assert sizes(booked(books, trace)) == [(1000, 100)] * count


def test_a_trace_that_postgres_cannot_store_is_rejected_alone(books):
    rng = random.Random(0)
    # Too long together for an index, however it is compressed.
    names = {
        f"tierline.{name}": "".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(256))
        for name in ("tenant", "feature", "workflow")
    }
    before, bad, after = Trace(), Trace(**names), Trace()
    delivery = Delivery()
    read_request(as_request([trace.chat() for trace in (before, bad, after)]), delivery)
    assert Bookings(books.database, books.config).book(delivery) == 2
    assert (delivery.rejected, "cannot store its trace" in delivery.problem) == (1, True)
    assert [len(calls_of(books, trace.id)) for trace in (before, after)] == [1, 1]


def test_a_refused_call_is_free_and_one_with_no_usage_is_unpriced(books):
    trace = Trace()
    root = trace.span(ms=(0, 2000))
    trace.chat(root, (0, 50), tokens=None, said={"error.type": "429"}, status=FAILED)
    trace.chat(root, (1000, 2000), tokens=None)
    assert [call["basis"] for call in booked(books, trace)] == ["unpriced"]
    states = books.sql(
        "SELECT state FROM finance.call_latency WHERE task_id = %s ORDER BY started_at",
        task_of(books, trace.id)["task_id"],
    )
    assert [row["state"] for row in states] == ["failed", "accepted"]


def test_parallel_calls_and_a_servers_wrong_clock_add_up(books):
    trace = Trace()
    root = trace.span(ms=(0, 4000))
    slow = trace.chat(root, (0, 2000), said={"gen_ai.response.time_to_first_chunk": 0.5})
    trace.chat(slow, (-90_000, -88_300), kind=2, resource={"service.name": "vllm"})
    trace.chat(root, (100, 1500), tokens=(10, 1))
    trace.tool(root, (2500, 3500))
    assert sizes(booked(books, trace)) == [(1000, 100), (10, 1)]
    task = task_of(books, trace.id)
    parts = ("total", "inference", "network", "tool", "controller", "slowest_first_token")
    assert [task[f"{part}_ms"] for part in parts] == [4000, 1700, 300, 1000, 1000, 500]
    assert (task["hops"], task["network_estimated"]) == (1, False)


def test_traces_with_one_key_are_one_task_that_waits_between_them(books):
    for start_ms in (0, 60_000):
        trace = Trace(**{"tierline.task.key": "chat-7", "tierline.tenant": "acme"})
        trace.chat(ms=(start_ms, start_ms + 1000))
        send(books, trace.spans)
    task = task_of(books, "chat-7")
    assert (task["tenant"], task["cost_usd"], task["network_estimated"]) == (
        "acme",
        2 * CALL_USD,
        True,
    )
    assert (task["inference_ms"], task["waiting_ms"], task["controller_ms"]) == (2000, 59_000, 0)


def test_cycles_and_long_chains_of_parents(books):
    trace = Trace()
    first = last = trace.agent(tokens=(1000, 100))
    for _ in range(1500):
        last = trace.span(last)
    first["parentSpanId"] = last["spanId"]
    trace.chat(last)
    assert sizes(booked(books, trace)) == [(1000, 100)]


def test_an_embedding_does_not_account_for_its_agents_usage(books):
    trace = Trace()
    agent = trace.agent(tokens=(5000, 500), said={"gen_ai.request.model": "big"})
    trace.chat(agent, tokens=(20, 0), model="small", said={"gen_ai.operation.name": "embeddings"})
    send(books, trace.spans)
    assert task_of(books, trace.id)["cost_usd"] == Decimal("0.014002")


@pytest.mark.parametrize(
    ("second", "count"),
    [
        ({"scope": "other", "said": {"gen_ai.response.id": "run-7"}}, 1),
        ({"scope": "other", "ms": (700, 2050)}, 1),
        ({"scope": "other", "tokens": None}, 1),
        ({"scope": "other", "tokens": None, "ms": (1500, 4000)}, 2),
        ({"ms": (60_000, 61_000), "said": {"gen_ai.response.id": "chatcmpl-1"}}, 2),
    ],
)
def test_time_settles_what_response_ids_do_not(books, second, count):
    trace = Trace()
    root = trace.span(ms=(0, 70_000))
    trace.chat(root, (1000, 2000), said={"gen_ai.response.id": "chatcmpl-1"})
    trace.chat(root, **{"ms": (1000, 2000)} | second)
    send(books, trace.spans)
    assert len(calls_of(books, trace.id)) == count


def test_a_health_check_is_no_task_and_a_request_that_calls_a_model_is(books):
    trace = Trace()
    request = trace.span(attributes={"http.request.method": "GET"})
    send(books, trace.spans)
    assert not books.sql("SELECT FROM finance.tasks WHERE key = %s", trace.id)
    send(books, [trace.chat(request)])
    assert task_of(books, trace.id)["cost_usd"] == Decimal("0.0028")


def test_a_priced_call_outlives_its_tier_and_a_span_with_no_task_keeps_no_text(new_books):
    trace, stray = Trace(), Trace()
    call = trace.chat()
    send(new_books, trace.spans)
    tiers = {name: api_tier("another", PRICE) for name in ("cheap", "frontier")}
    new_books.configure(tiers=tiers, traces={"prompts": True})
    stray.span(attributes={"http.method": "POST", "input.value": "Private"})
    send(new_books, [trace.span(call), *stray.spans])
    assert task_of(new_books, trace.id)["cost_usd"] == Decimal("0.0028")
    assert "Private" not in str(new_books.sql("SELECT * FROM tierline.spans"))

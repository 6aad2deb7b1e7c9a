"""Each tracing library's way to write usage, with the bill that the provider would send."""

import json
from decimal import Decimal

import pytest

from tests.ingest.spans import Trace, calls_of, send, task_of, usage
from tests.support.books import api_tier
from tests.support.model_server import PRICE

# 2026-11-07, by when the catalogue has service tiers.
NOVEMBER_MS = 250 * 86_400_000
FAILED = {"code": "STATUS_CODE_ERROR"}


def chat(provider, model, **more):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
    } | more


def named(prefix, **figures):
    return {prefix + name.replace("__", "."): value for name, value in figures.items()}


def gen_ai(**figures):
    return named("gen_ai.usage.", **figures)


def langsmith(model, figures, **more):
    counts = {name: figures[name] for name in ("input_tokens", "output_tokens")}
    metadata = {"langsmith.metadata.usage_metadata": json.dumps(figures)}
    said = {"langsmith.span.kind": "llm", "gen_ai.operation.name": "chat"}
    return said | {"gen_ai.request.model": model} | gen_ai(**counts) | metadata | more


def langfuse(model, figures, **more):
    said = {"type": "generation", "model__name": model, "usage_details": json.dumps(figures)}
    return named("langfuse.observation.", **said, **more)


def vercel(provider, model, metadata=None, **figures):
    said = {"operationId": "ai.streamText.doStream", "model__provider": provider}
    more = {"response__providerMetadata": json.dumps(metadata)} if metadata else {}
    return named("ai.", **said, model__id=model, **more) | named("ai.usage.", **figures)


def book(books, scope, said, **more):
    trace = Trace()
    trace.span(ms=(NOVEMBER_MS, NOVEMBER_MS + 900), attributes=said, scope=scope, **more)
    send(books, trace.spans)
    [call] = calls_of(books, trace.id)
    return call


# Dollars for a million tokens:
GPT = chat("openai", "gpt-4.1")  # 2 in, 0.5 cached, 8 out; priority 3.5, 0.875, 14
SONNET = "claude-sonnet-4-5"  # 3 in, 0.3 read, 3.75 written, 6 written for an hour, 15 out
CLAUDE = chat("anthropic", SONNET)
BEDROCK = chat("aws.bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0")  # a tenth more
GEMINI = chat("gcp.gen_ai", "gemini-2.5-flash")  # 0.3 in, 0.03 cached, 1 audio in, 2.5 out
PLAIN = gen_ai(input_tokens=5000, output_tokens=100)
CACHE_APART = PLAIN | gen_ai(cache_read__input_tokens=2000, cache_creation__input_tokens=1000)
ANTHROPICS = {
    "input_tokens": 5000,
    "output_tokens": 100,
    "cache_read_input_tokens": 2000,
    "cache_creation_input_tokens": 1000,
    "service_tier": "standard",
    "inference_geo": "not_available",
}
FOR_AN_HOUR = {
    "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 1000}
}
OPENINFERENCE = {"openinference.span.kind": "LLM", "llm.provider": "openai"}

EXACT = {
    "OpenLLMetry shows Gemini's thinking only in the total": (
        "opentelemetry.instrumentation.google_generativeai",
        GEMINI | PLAIN | gen_ai(total_tokens=7100, cache_read__input_tokens=2000),
        "0.00621",
    ),
    "OpenLLMetry leaves Bedrock's cache out of the input and the total": (
        "opentelemetry.instrumentation.bedrock",
        BEDROCK | CACHE_APART | gen_ai(total_tokens=5100),
        "0.022935",
    ),
    "botocore does so with no total": (
        "opentelemetry.instrumentation.botocore.bedrock-runtime",
        BEDROCK | CACHE_APART,
        "0.022935",
    ),
    "OpenLLMetry for JavaScript leaves Anthropic's out": (
        "@traceloop/instrumentation-anthropic",
        CLAUDE | CACHE_APART | gen_ai(total_tokens=5100),
        "0.02085",
    ),
    "OpenLLMetry for Python includes it": (
        "opentelemetry.instrumentation.anthropic",
        CLAUDE | CACHE_APART | gen_ai(total_tokens=5100),
        "0.01185",
    ),
    "Vercel 6 splits the input under its own names": (
        "ai",
        vercel(
            "anthropic.messages",
            SONNET,
            inputTokens=8000,
            outputTokens=100,
            totalTokens=8100,
            inputTokenDetails__noCacheTokens=5000,
            inputTokenDetails__cacheReadTokens=2000,
            inputTokenDetails__cacheWriteTokens=1000,
            outputTokenDetails__textTokens=100,
        ),
        "0.02085",
    ),
    "Vercel 5 has Anthropic's writes only in the provider's metadata": (
        "ai",
        vercel(
            "anthropic.messages",
            SONNET,
            {"anthropic": {"usage": ANTHROPICS | FOR_AN_HOUR}},
            inputTokens=5000,
            outputTokens=100,
            totalTokens=5100,
            cachedInputTokens=2000,
        ),
        "0.0231",
    ),
    "Vercel passes on Gemini's own usage, with audio": (
        "ai",
        vercel(
            "google.generative-ai",
            "gemini-2.5-flash",
            {
                "google": {
                    "usageMetadata": {
                        "promptTokenCount": 5000,
                        "candidatesTokenCount": 100,
                        "thoughtsTokenCount": 300,
                        "totalTokenCount": 5400,
                        "promptTokensDetails": [
                            {"modality": "TEXT", "tokenCount": 1000},
                            {"modality": "AUDIO", "tokenCount": 4000},
                        ],
                    }
                }
            },
            promptTokens=5000,
            completionTokens=100,
        ),
        "0.0053",
    ),
    "LangSmith has the cache as JSON": (
        "langsmith",
        langsmith(
            "gpt-4.1",
            {
                "input_tokens": 5000,
                "output_tokens": 100,
                "input_token_details": {"cache_read": 4000},
            },
        ),
        "0.0048",
    ),
    "LangSmith has it as a Python dict": (
        "langsmith",
        GPT | PLAIN | gen_ai(input_token_details="{'cache_read': 4000, 'audio': None}"),
        "0.0048",
    ),
    "LangSmith names the service tier only in a count": (
        "langsmith",
        langsmith(
            "gpt-4.1",
            {
                "input_tokens": 5000,
                "output_tokens": 100,
                "input_token_details": {"priority_cache_read": 4000, "priority": 1000},
            },
        ),
        "0.0084",
    ),
    "LangSmith gives writes only by their lifetime": (
        "langsmith",
        langsmith(
            SONNET,
            {
                "input_tokens": 8000,
                "output_tokens": 100,
                "input_token_details": {"cache_read": 2000, "cache_creation": 0}
                | FOR_AN_HOUR["cache_creation"],
            },
        ),
        "0.0231",
    ),
    "Langfuse takes the parts out of the input and the output": (
        "langfuse-sdk",
        langfuse(
            "gpt-4.1",
            {"input": 1000, "input_cache_read": 4000, "output": 40, "output_reasoning": 60},
        ),
        "0.0048",
    ),
    "Langfuse passes on OpenAI's usage": (
        "langfuse-sdk",
        langfuse(
            "gpt-4.1",
            {
                "prompt_tokens": 5000,
                "completion_tokens": 100,
                "total_tokens": 5100,
                "prompt_tokens_details": {"cached_tokens": 4000, "audio_tokens": 0},
            },
        ),
        "0.0048",
    ),
    "Langfuse has a cost": (
        "langfuse-sdk",
        langfuse("ours", {"input": 5, "output": 1}, cost_details='{"input": 0.25, "ocr": 0.5}'),
        "0.75",
    ),
    "Logfire keeps the reply's usage, with searches and a region": (
        "logfire.anthropic",
        CLAUDE
        | gen_ai(
            input_tokens=8000,
            output_tokens=100,
            raw=json.dumps(
                ANTHROPICS
                | {"server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 1}}
                | {"inference_geo": "us"}
            ),
        ),
        "0.042935",
    ),
    "Sentry": (
        "sentry",
        CLAUDE
        | gen_ai(
            input_tokens=8000,
            input_tokens__cached=2000,
            input_tokens__cache_write=1000,
            output_tokens=100,
            output_tokens__reasoning=30,
            total_tokens=8100,
        ),
        "0.02085",
    ),
    "OpenInference has audio": (
        "openinference.instrumentation.openai",
        OPENINFERENCE
        | {"llm.model_name": "gpt-audio"}  # 2.5 and 10 for text, 32 and 64 for audio
        | named(
            "llm.token_count.",
            prompt=500,
            completion=300,
            prompt_details__audio=400,
            completion_details__audio=200,
        ),
        "0.02685",
    ),
    "OpenInference has the service tier among the settings": (
        "openinference.instrumentation.openai",
        OPENINFERENCE
        | {"llm.model_name": "gpt-4.1", "llm.invocation_parameters": '{"service_tier": "priority"}'}
        | named("llm.token_count.", prompt=5000, completion=100),
        "0.0189",
    ),
    "a reply's service tier wins over the request's": (
        "lib",
        GPT
        | PLAIN
        | {"openai.request.service_tier": "priority", "openai.response.service_tier": "default"},
        "0.0108",
    ),
    "a batch": ("lib", CLAUDE | PLAIN | {"gen_ai.response.service_tier": "batch"}, "0.00825"),
    "half a cost is not the cost": ("lib", GPT | PLAIN | gen_ai(input_cost=0.01), "0.0108"),
    "a library's own reckoning does not replace a tier's price": (
        "pydantic-ai",
        chat("openai", "big") | PLAIN | {"operation.cost": 0.5},
        "0.0108",
    ),
}


@pytest.mark.parametrize("case", EXACT)
def test_usage_is_read_as_it_is_billed(books, case):
    scope, said, usd = EXACT[case]
    call = book(books, scope, said)
    assert (call["cost_usd"], call["doubt"]) == (Decimal(usd), None)
    assert call["basis"] in ("computed", "reported")


@pytest.mark.parametrize(
    ("scope", "said", "usd", "doubt"),
    [
        ("@opentelemetry/instrumentation-openai", GPT | PLAIN, "0.0108", "not report cached"),
        ("opentelemetry.instrumentation.openai_v2", GPT | PLAIN, "0.0108", "not report cached"),
        (
            "opentelemetry.instrumentation.google_genai",
            chat("gcp.gemini", "gemini-2.5-flash") | PLAIN,
            "0.00175",
            "not report thinking",
        ),
        ("any", GPT | gen_ai(input_tokens=0, output_tokens=100), "0.0008", "counts is 0"),
        (
            "ai",
            vercel("openai.chat", "gpt-4.1", promptTokens=5000, completionTokens=100),
            "0.0108",
            "not report cached",
        ),
        ("litellm", GPT | PLAIN | gen_ai(cost=0.0), "0.0108", "cost of 0"),
        ("litellm", chat("x", "ours") | PLAIN | gen_ai(cost=0.0), None, "no price"),
        ("lib", GPT | PLAIN | gen_ai(total_tokens=4000), "0.0108", "do not add up"),
        ("lib", GPT | PLAIN | gen_ai(total_tokens=5200), "0.0116", "do not add up"),
        ("lib", GPT | usage((5000, 100, 6000)), "0.0138", "do not add up"),
        ("lib", GPT | PLAIN | gen_ai(citation_tokens=70), "0.0108", "field, citation_tokens"),
        ("lib", GPT | PLAIN | gen_ai(cost=0.02, search_fee=0.01), "0.02", "fee, search_fee"),
        ("lib", GPT | PLAIN | gen_ai(cost__amount=9, cost__currency="EUR"), "0.0108", "currency"),
        ("lib", GPT | PLAIN | gen_ai(raw='{"prompt_tokens": 50'), "0.0108", "unreadable"),
        ("lib", GPT | PLAIN | {"openai.response.service_tier": "scale"}, "0.0108", "for scale"),
        (
            "lib",
            chat("azure.ai.openai", "gpt-4.1")
            | PLAIN
            | {"openai.response.service_tier": "priority"},
            "0.0189",
            "for priority",
        ),
        ("lib", GPT | PLAIN | {"server.address": "eu.api.openai.com"}, "0.01188", "regional"),
        ("pydantic-ai", GPT | PLAIN | {"operation.cost": 0.0208}, "0.0208", "own reckoning"),
        ("lib", chat("openai", "big") | PLAIN | gen_ai(audio__input_tokens=9), "0.0108", "audio"),
    ],
)
def test_doubt_is_never_shown_as_exact(books, scope, said, usd, doubt):
    call = book(books, scope, said)
    assert call["cost_usd"] == (usd and Decimal(usd))
    assert call["basis"] == ("estimated" if usd else "unpriced")
    assert doubt in call["doubt"]


@pytest.mark.parametrize(
    ("metadata", "cached", "usd"),
    [
        ({"anthropic": {"cacheCreationInputTokens": 1000}}, {"cachedInputTokens": 2000}, "0.02085"),
        (
            {"anthropic": {"cacheCreationInputTokens": 1000, "cacheReadInputTokens": 2000}},
            {},
            "0.02085",
        ),
        ({"gateway": {"cost": "0.05"}}, {}, "0.05"),
    ],
)
def test_vercels_metadata_completes_its_counts(books, metadata, cached, usd):
    counts = {"inputTokens": 5000, "outputTokens": 100} | cached
    call = book(books, "ai", vercel("anthropic.messages", "claude-sonnet-4-5", metadata, **counts))
    assert (call["cost_usd"], call["doubt"]) == (Decimal(usd), None)


def test_a_second_library_makes_up_for_one_that_drops_the_cache(books):
    trace = Trace()
    outer = trace.chat(tokens=(1000, 100, 400), scope="framework")
    trace.chat(outer, scope="@opentelemetry/instrumentation-openai")
    send(books, trace.spans)
    [call] = calls_of(books, trace.id)
    assert (call["basis"], call["cost_usd"]) == ("computed", Decimal("0.0022"))


def test_only_langsmiths_llm_spans_are_calls(books):
    trace = Trace()
    passed_on = {"langsmith.span.kind": "chain", "gen_ai.operation.name": "chain"} | PLAIN
    chain = trace.span(attributes=passed_on)
    trace.span(chain, (0, 1), {"langsmith.span.kind": "prompt", "gen_ai.operation.name": "chat"})
    trace.span(chain, (1, 900), langsmith("big", {"input_tokens": 5000, "output_tokens": 100}))
    trace.span(chain, (900, 901), passed_on)
    send(books, trace.spans)
    assert [call["cost_usd"] for call in calls_of(books, trace.id)] == [Decimal("0.0108")]


@pytest.mark.parametrize(
    ("seconds", "said", "message", "is_charged"),
    [
        (60, {"error.type": "APITimeoutError"}, "", True),
        (1, {}, "Request timed out.", True),
        (1, {"error.type": "CancelledError"}, "", True),
        (1, {"error.type": "504"}, "", True),
        (1, {"error.type": "APIError", "gen_ai.response.time_to_first_chunk": 0.2}, "", True),
        (40, {}, "", True),
        (40, {}, "Error code: 429", False),
        (10, {"error.type": "ConnectTimeout"}, "", False),
        (1, {}, "", False),
        (1, {"error.type": "500"}, "", False),
        (120, {"error.type": "500"}, "", True),
        (120, {"error.type": "overloaded_error"}, "", True),
        (40, {"error.type": "APIError"}, "Stopped at completion_tokens=400", True),
        (3, {"error.type": "LengthFinishReasonError"}, "", True),
        (3, {"error.type": "AI_NoObjectGeneratedError"}, "", True),
        (3, {"error.type": "pydantic_core.ValidationError"}, "", True),
        (1, {"error.type": "ValidationException"}, "", False),
    ],
)
def test_a_failed_call_is_unpriced_if_a_model_may_have_worked(
    books, seconds, said, message, is_charged
):
    trace = Trace()
    trace.chat(ms=(0, seconds * 1000), tokens=None, said=said, status=FAILED | {"message": message})
    send(books, trace.spans)
    calls = calls_of(books, trace.id)
    assert [call["basis"] for call in calls] == ["unpriced"] * is_charged
    assert all("may have worked" in call["doubt"] for call in calls)


def tool(trace, parent=None, **said):
    return trace.span(parent, attributes={"openinference.span.kind": "TOOL"} | said)


def test_a_tools_fee_is_charged_once(books):
    trace = Trace()
    agent = trace.agent(said={"llm.cost.total": 0.0328})
    tool(trace, agent, **{"llm.cost.total": 0.03})
    trace.chat(agent)
    send(books, trace.spans)
    calls = sorted((call["kind"], call["basis"]) for call in calls_of(books, trace.id))
    assert calls == [("model", "computed"), ("tool", "reported")]
    assert task_of(books, trace.id)["cost_usd"] == Decimal("0.0328")


def test_a_tool_that_adds_up_its_own_calls_has_no_fee(books):
    trace = Trace()
    trace.chat(tool(trace, **{"llm.cost.total": 0.04}), said={"llm.cost.total": 0.04})
    send(books, trace.spans)
    assert task_of(books, trace.id)["cost_usd"] == Decimal("0.04")


def test_sending_again_prices_a_call_whose_rate_was_missing(new_books):
    trace = Trace()
    trace.chat(said={"openai.response.service_tier": "flex"})
    send(new_books, trace.spans)
    flex = PRICE | {"service_tier_multipliers": {"flex": 0.5}}
    new_books.configure(tiers={name: api_tier("big", flex) for name in ("cheap", "frontier")})
    send(new_books, trace.spans)
    [call] = calls_of(new_books, trace.id)
    assert (call["basis"], call["cost_usd"]) == ("computed", Decimal("0.0014"))


def test_sending_again_corrects_what_schema_0002_read(books):
    trace = Trace()
    span = trace.chat()
    send(books, trace.spans)
    [row] = books.sql("SELECT outline FROM tierline.outside_traces WHERE trace_id = %s", trace.id)
    nodes, resources = json.loads(row["outline"])
    assert nodes[0][-1].pop() == {}
    books.sql(
        "UPDATE tierline.outside_traces SET outline = %s WHERE trace_id = %s RETURNING 1",
        json.dumps([nodes, resources]),
        trace.id,
    )
    span["attributes"]["ai.usage.cachedInputTokens"] = 400
    send(books, trace.spans)
    assert task_of(books, trace.id)["cost_usd"] == Decimal("0.0022")

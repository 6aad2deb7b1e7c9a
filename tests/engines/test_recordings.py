"""Real servers' recorded replies, replayed on loopback. Each charge is worked out by hand."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.engines.calls import ask, stream
from tests.support.model_server import Raw
from tierline.config.tier import Credentials
from tierline.engines.openai.tier import OpenAITier
from tierline.steps import pricing
from tierline.wire.model import EngineError

AT = datetime(2026, 9, 1, tzinfo=UTC)
SIZE = pricing.InputSize(likely_tokens=10, most_text_tokens=100)
OPENAI = {"dialect": "openai", "price": None, "price_provider": "openai"}
OLLAMA = {"dialect": "ollama", "context_tokens": 4096}
WEATHER = [
    ("get_current_weather", {"location": city}) for city in ("Seattle, WA", "San Francisco, CA")
]


@dataclass
class Expected:
    tier: dict
    micro_usd: str | None
    """None when nothing is charged. With no list price: 2 in, 0.5 cached and 8 out a token."""
    basis: str = "computed"
    ending: str = ""
    calls: list = field(default_factory=list)
    error: tuple | None = None


EXPECTED = {
    # 8 x 4 + 4,012 written x 5 + 4 x 20, at the prices of September 2026
    "openai_cache_write.json": Expected(OPENAI, "20172", ending="OK"),
    # 13 x 1.1 + 238 x 4.4; the 192 of reasoning are among the 238
    "openai_reasoning.json": Expected(OPENAI, "1061.5", ending="center in the country."),
    # 75 x 0.15 + 51 x 0.6
    "openai_tool_calls.json": Expected(OPENAI, "41.85", calls=WEATHER),
    "openai_stream_parallel_tools.sse": Expected(OPENAI, "41.85", calls=WEATHER),
    # 12 x 30 + 5 x 60
    "openai_stream_usage.sse": Expected(OPENAI, "660", ending='"This is a test."'),
    # 10 x 30 + 4 (for 15 bytes) x 60
    "openai_stream_no_usage.sse": Expected(OPENAI, "540", "estimated", "This is a test."),
    "openai_404.json": Expected({"dialect": "openai"}, None, error=("not_found", False)),
    # 10 x 0.5 + 30 (for 120 bytes) x 1.5
    "azure_stream_empty_first_chunk.sse": Expected(
        {"dialect": "azure", "price": None}
        | {"price_provider": "azure", "price_model": "gpt-35-turbo"},
        "50",
        "estimated",
        "reach new traces!",
    ),
    # 35 x 1.25 + (109 - 35) x 10; the thinking shows only in the total
    "gemini_tool_call_no_id_hidden_thinking.json": Expected(
        {"price": None, "price_provider": "google"}, "783.75", calls=[("get_current_time", {})]
    ),
    "deepseek_400_context.json": Expected({}, None, error=("context_overflow", False)),
    "openrouter_429.json": Expected({"dialect": "openrouter"}, None, error=("rate_limited", True)),
    "openrouter_stream_error_in_200.sse": Expected(
        {"dialect": "openrouter"}, "0", "reported", error=("server_error", True)
    ),
    "openrouter_stream_reasoning_cost.sse": Expected(
        {"dialect": "openrouter"}, "669", "reported", "2 + 2 = 4"
    ),
    # 136 x 2 + 15 x 8
    "ollama_json_schema.json": Expected(OLLAMA, "392", ending='"country": "France" }'),
    # 17 x 2 + 289 x 8
    "ollama_stream.sse": Expected(OLLAMA, "2346", ending="1  \n2  \n3"),
    # 150 x 2 + 64 cached x 0.5 + 54 x 8
    "crusoe_cached_reasoning.json": Expected(
        {"dialect": "vllm"}, "764", ending="enjoy the city! \u2600\ufe0f"
    ),
    # 501 x 2 + 29 x 8
    "tgi_tool_call.json": Expected(
        {"dialect": "tgi"},
        "1234",
        calls=[("get_current_weather", {"location": "Brooklyn, NY", "format": "fahrenheit"})],
    ),
    # 39 x 2 + 3 x 8
    "tgi_stream_chunks_usage.json": Expected({"dialect": "tgi"}, "102", ending="OK!"),
}


@pytest.fixture
def wire(public_data):
    return public_data / "wire"


def test_every_recording_has_an_expectation(wire):
    assert {path.name for path in wire.iterdir()} - {"cases.json"} == set(EXPECTED)


def replay(server, wire, name, cut=lambda body: body):
    case = next(c for c in json.loads((wire / "cases.json").read_text()) if c["file"] == name)
    body = cut((wire / name).read_bytes())
    reply = Raw(case["status"], body, content_type=case["content_type"] or "application/json")
    # TGI's stream was saved as a list of parsed chunks.
    server.respond = lambda request: stream(*json.loads(body)) if body[:1] == b"[" else reply
    tier = OpenAITier(**server.tier(model=case["request_model"] or "tgi", **EXPECTED[name].tier))
    try:
        answer, failure = ask(tier.connect(Credentials()), max_output_tokens=300), None
    except EngineError as error:
        answer, failure = error.partial, (error.code, error.retryable)
    return answer, failure, answer and pricing.charge_for(tier, SIZE, answer, 300, at=AT)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recording_gives_its_answer_or_error_and_its_charge(server, wire, name):
    expected = EXPECTED[name]
    answer, failure, charge = replay(server, wire, name)
    assert failure == expected.error
    if expected.micro_usd is None:
        assert charge is None
    else:
        assert charge.basis == expected.basis
        assert charge.cost_usd * 10**6 == Decimal(expected.micro_usd)
    if not failure:
        assert answer.text.endswith(expected.ending) if expected.ending else answer.text == ""
        assert [(c.name, json.loads(c.arguments)) for c in answer.tool_calls] == expected.calls
        assert len({c.id for c in answer.tool_calls if len(c.id) > 1}) == len(expected.calls)
        assert answer.finish_reason == ("tool_calls" if expected.calls else "stop")


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".sse")])
def test_a_recorded_stream_cut_before_its_end_is_no_answer_and_is_estimated(server, wire, name):
    def cut(body):
        return body[: body.rindex(b"data:", 0, body.index(b'"finish_reason":"'))]

    _, failure, charge = replay(server, wire, name, cut)
    assert (failure, charge.basis) == (("cut_stream", True), "estimated")
    assert charge.usage.output_tokens > 0

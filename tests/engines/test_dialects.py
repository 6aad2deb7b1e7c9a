"""What each kind of server is sent, and how its own ways of failing are read."""

import json
from decimal import Decimal
from typing import get_args

import pytest
from pydantic import ValidationError

from tests.engines.calls import CITY, TOOLS, ask, delta, engine_for, stream
from tests.support.model_server import PRICE, Answer, Raw
from tierline.engines.openai.tier import OpenAITier
from tierline.wire.dialects import DialectName
from tierline.wire.model import EngineError

STANDARD = {
    "type": "json_schema",
    "json_schema": {"name": "answer", "schema": CITY, "strict": True},
}
FORMS = {
    "tgi": {"type": "json", "value": CITY},
    "mlc": {"type": "json_object", "schema": json.dumps(CITY)},
}


def sent(server, dialect, tier=None, **request):
    ask(engine_for(server, dialect=dialect, context_tokens=4096, **tier or {}), **request)
    return server.requests[-1]


def failure(server, reply, text="Hi", **tier):
    server.respond = lambda request: reply
    with pytest.raises(EngineError) as caught:
        ask(engine_for(server, **tier), text)
    return caught.value


@pytest.mark.parametrize(
    ("host", "dialect"),
    [
        ("api.openai.com", "openai"),
        ("eu.api.openai.com", "openai"),
        ("acme.openai.azure.com", "azure"),
        ("openrouter.ai", "openrouter"),
        ("notopenrouter.ai", "generic"),
        ("gpu.westeurope.cloudapp.azure.com", "generic"),
    ],
)
def test_the_dialect_is_guessed_from_the_host(host, dialect):
    tier = OpenAITier(engine="openai", model="m", base_url=f"https://{host}/v1", price=PRICE)
    assert tier.dialect_name == dialect


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"dialect": "ollama"}, "add `context_tokens`"),
        ({"metrics_url": "http://127.0.0.1/metrics"}, "needs a `dialect` with metrics"),
        ({"api_version": "2024-10-21"}, "for Azure only"),
        ({"params": {"n_predict": -1}}, "sets `n_predict` itself"),
    ],
)
def test_keys_that_do_not_fit_the_dialect_are_refused(server, keys, fix):
    with pytest.raises(ValidationError, match=fix):
        OpenAITier(**server.tier(**keys))


@pytest.mark.parametrize("dialect", get_args(DialectName))
def test_the_cap_and_the_schema_go_in_the_servers_own_form(server, dialect):
    body = sent(server, dialect, output_schema=CITY, params={"max_tokens": 9999, "n": 4})
    cap_field = "max_completion_tokens" if dialect in ("openai", "azure") else "max_tokens"
    caps = {key: body[key] for key in ("max_tokens", "max_completion_tokens", "n") if key in body}
    assert caps == {cap_field: 30}
    assert body["response_format"] == FORMS.get(dialect, STANDARD)


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "tgi", "ollama", "llama.cpp", "mlc"])
def test_a_schema_does_not_rule_out_tool_calls(server, dialect):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Hi"}]
    body = sent(server, dialect, messages=messages, output_schema=CITY, tools=TOOLS)
    system, _ = body["messages"]
    assert "response_format" not in body
    assert system["content"].startswith("Help.") and json.dumps(CITY) in system["content"]


def test_openai_takes_a_schema_with_a_forced_call(server):
    body = sent(server, "openai", output_schema=CITY, tools=TOOLS, must_call_tool=True)
    assert (body["response_format"], body["tool_choice"]) == (STANDARD, "required")


@pytest.mark.parametrize(
    ("dialect", "offered"), [("llama.cpp", ["sky"]), ("ollama", ["sky"]), ("vllm", ["map", "sky"])]
)
def test_a_named_tool_is_the_only_one_where_naming_is_ignored(server, dialect, offered):
    named = {"type": "function", "function": {"name": "sky"}}
    body = sent(server, dialect, tools=TOOLS, params={"tool_choice": named})
    assert [tool["function"]["name"] for tool in body["tools"]] == offered
    assert body["tool_choice"] == (named if dialect == "vllm" else "required")


def test_openrouter_keeps_the_schema_and_the_whole_prompt(server):
    body = sent(server, "openrouter", {"params": {"provider": {"zdr": True}}}, output_schema=CITY)
    assert body["provider"] == {"require_parameters": True, "zdr": True}
    assert body["plugins"] == [{"id": "context-compression", "enabled": False}]


def test_openrouters_cost_includes_what_the_users_own_key_paid(server):
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.001, "is_byok": True}
    usage["cost_details"] = {"upstream_inference_cost": 0.02}
    server.respond = lambda request: stream(delta("stop", content="Hi"), {"usage": usage})
    assert ask(engine_for(server, dialect="openrouter")).usage.reported_usd == Decimal("0.021")


def test_azure_gets_its_key_header_and_api_version(server):
    ask(engine_for(server, key="k1", dialect="azure", api_version="2024-10-21"))
    headers = server.headers[0]
    assert headers["path"] == "/v1/chat/completions?api-version=2024-10-21"
    assert headers["api-key"] == "k1"


@pytest.mark.parametrize(
    ("error", "code", "retryable"),
    [
        ({"code": 400, "message": "longer than the model's context length"}, "context_overflow", 0),
        ({"http_status_code": 422, "message": "Model is overloaded"}, "rate_limited", 1),
        ({"code": 429, "message": "Provider returned error"}, "rate_limited", 1),
        ({"code": 402, "message": "Insufficient credits"}, "no_credit", 0),
    ],
)
def test_a_refusal_inside_a_200_is_typed_and_free_until_tokens_came(server, error, code, retryable):
    for reply in (stream({"error": error}), Raw(200, {"error": error})):
        early = failure(server, reply)
        assert (early.code, early.retryable, early.partial) == (code, retryable, None)
    late = failure(server, stream(delta(content="Half"), {"error": error}))
    assert (late.code, late.partial.text) == (code, "Half")


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ({"error": {"message": "CUDA error", "http_status_code": 422}}, "server_error"),
        ({"object": "error", "message": "engine dead", "code": 400}, "server_error"),
        (delta("abort"), "server_error"),
        (delta(content=""), "cut_stream"),
    ],
)
def test_a_failure_in_mid_stream_is_no_answer(server, ending, code):
    error = failure(server, stream(delta(content="Half"), ending))
    assert (error.code, error.retryable, error.partial.text) == (code, True, "Half")


def test_tgis_422_for_a_long_prompt_is_an_overflow(server):
    body = {"error": "Input validation error: `inputs` must have less than 1024 tokens."}
    assert failure(server, Raw(422, body), dialect="tgi").code == "context_overflow"


@pytest.mark.parametrize("read_tokens", [512, 40])
def test_a_prompt_that_ollama_cut_is_no_answer(server, read_tokens):
    reply = Answer("Sure", input_tokens=read_tokens)
    error = failure(server, reply, "word " * 300, dialect="ollama", context_tokens=512)
    assert (error.code, error.retryable) == ("context_overflow", False)
    assert error.partial.usage.input_tokens == read_tokens


def test_vllms_own_times_and_the_service_tier_are_read(server):
    metrics = {"queue_time_ms": 0.01, "time_to_first_token_ms": 0.02, "generation_time_ms": 0.03}
    last = {"metrics": metrics, "service_tier": "flex"}
    server.respond = lambda request: stream(delta("stop", content="Hi"), last)
    answer = ask(engine_for(server, dialect="vllm"))
    assert (answer.timing.queue_ms, answer.timing.inference_ms) == pytest.approx((0.01, 0.05))
    assert answer.service_tier == "flex"

"""The openai engine against a server that misbehaves."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.engines.calls import delta, engine_for, stream
from tests.support.cluster import free_port
from tests.support.model_server import Answer, Raw, refusal
from tierline.base.errors import ConfigError
from tierline.base.secrets import hide
from tierline.config.tier import Credentials
from tierline.engines.registry import read_tier
from tierline.project.project import Project
from tierline.wire.chat_request import strict_schema
from tierline.wire.model import EngineError, ModelRequest
from tierline.workflows.output import output_type

REQUEST = ModelRequest(messages=[{"role": "user", "content": "Hi"}], max_output_tokens=30)


def call(engine, request=REQUEST, timeout_s=20):
    return engine.call(request, attempt_id="a", timeout_s=timeout_s)


def failure(server, reply, **options):
    server.respond = lambda request: reply
    with pytest.raises(EngineError) as caught:
        call(engine_for(server, key="sk-secret"), **options)
    return caught.value


def test_a_request_is_streamed_capped_and_carries_no_other_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-server")
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "sk-for-another-server")
    headers = "Authorization: Bearer sk-for-another-server\nX-Gateway: sk-for-another-server"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", headers)
    answer = call(engine_for(server, params={"temperature": 0}))
    assert answer.text == "A fine answer."
    assert server.requests == [
        {
            "model": "scripted",
            "messages": REQUEST.messages,
            "max_tokens": 30,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]
    assert "sk-for-another-server" not in str(server.headers)


def test_a_tier_sends_the_headers_that_it_names(server, tmp_path, monkeypatch):
    tier = server.tier(headers={"OpenAI-Project": "desk"}, headers_env={"authorization": "LOGIN"})
    (tmp_path / "tierline.yaml").write_text(json.dumps({"tiers": {"paid": tier}}))
    with pytest.raises(ConfigError, match="LOGIN is not set"):
        Project(tmp_path).secrets.check()
    monkeypatch.setenv("LOGIN", "Basic ZGVzazpvcGVuLXNlc2FtZQ")
    project = Project(tmp_path)
    call(
        project.config.tiers["paid"].connect(
            Credentials("sk-own", project.secrets.credentials("paid").headers)
        )
    )
    sent = {name.lower(): value for name, value in server.headers[0].items()}
    assert (sent["openai-project"], sent["authorization"]) == (
        "desk",
        "Basic ZGVzazpvcGVuLXNlc2FtZQ",
    )
    assert "sk-own" not in str(server.headers)
    assert hide("refused ZGVzazpvcGVuLXNlc2FtZQ") == "refused [secret]"


@pytest.mark.parametrize(
    ("headers", "why"),
    [
        ({"X-Api-Key": "abc"}, "under `headers_env`"),
        ({"Host": "elsewhere"}, "sets `Host` itself"),
        ({"X-Team": "a\r\nX-Other: b"}, "no header may hold"),
        ({"X Team": "a"}, "only letters"),
    ],
)
def test_a_secret_or_broken_header_is_refused(server, headers, why):
    with pytest.raises(ValueError, match=why):
        read_tier(server.tier(headers=headers))


def piece(arguments, call_id=None, name=None):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": 0, "id": call_id, "function": function}])


@pytest.mark.parametrize(
    "pieces",
    [
        [piece('{"x":', "c1", "f"), piece("1}"), piece("", "c2", "f"), piece('{"x":2}')],
        [piece('{"x":', "c1", "f"), piece('{"x":2}', "c2", "f"), piece("1}", "c1")],
        [piece('{"x":1}', None, "f"), piece('{"x":', None, "f"), piece("2}", None, "f")],
    ],
)
def test_calls_that_share_an_index_stay_apart(server, pieces):
    server.respond = lambda request: stream(*pieces, delta("tool_calls"))
    calls = call(engine_for(server)).tool_calls
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("f", {"x": 1}), ("f", {"x": 2})]


def test_calls_share_one_connection(server):
    engine = engine_for(server)
    for _ in range(5):
        call(engine)
    assert server.connections == 1


def test_tool_calls_are_put_together_from_their_pieces(server):
    server.respond = lambda request: Answer(calls=[("a", {"x": "one"}), ("b", {"y": 2})])
    calls = call(engine_for(server)).tool_calls
    assert [(c.id, c.name, json.loads(c.arguments)) for c in calls] == [
        ("call_0", "a", {"x": "one"}),
        ("call_1", "b", {"y": 2}),
    ]


@pytest.mark.parametrize(
    ("reply", "code", "retryable"),
    [
        (refusal(429, code="rate_limit_exceeded"), "rate_limited", True),
        (refusal(429, code="insufficient_quota"), "no_credit", False),
        (refusal(402), "no_credit", False),
        (refusal(500), "server_error", True),
        (refusal(500, x_should_retry="false"), "server_error", False),
        (Raw(502, b"<html>Bad gateway</html>", content_type="text/html"), "server_error", True),
        (refusal(401, "wrong key sk-secret"), "unauthorised", False),
        (refusal(400, "This model's maximum context length is 8"), "context_overflow", False),
        (refusal(307, location="/v1/elsewhere"), "not_found", False),
    ],
)
def test_a_refusal_is_typed_free_and_not_retried_behind_our_back(server, reply, code, retryable):
    error = failure(server, reply)
    assert (error.code, error.retryable, error.partial) == (code, retryable, None)
    assert len(server.requests) == 1
    assert "sk-secret" not in str(error)


@pytest.mark.parametrize("status", [504, 524])
def test_a_gateways_timeout_is_not_taken_to_be_free(server, status):
    error = failure(server, refusal(status))
    assert (error.code, error.retryable, error.partial.usage) == ("timeout", True, None)


def test_the_servers_own_wait_is_passed_on(server):
    assert failure(server, refusal(429, retry_after=7)).retry_after_s == 7
    assert failure(server, refusal(429, retry_after=7, retry_after_ms=250)).retry_after_s == 0.25


def test_a_stream_that_closes_cleanly_without_finishing_is_no_answer(server):
    error = failure(server, Answer("Half an answer", is_cut=True))
    assert (error.code, error.partial.text, error.partial.usage) == (
        "cut_stream",
        "Half an answer",
        None,
    )


@pytest.mark.parametrize("answer", [Answer("drip " * 999, drip_s=0.1), Answer("late", work_s=3)])
def test_the_timeout_is_for_the_whole_call(server, answer):
    error = failure(server, answer, timeout_s=0.5)
    assert error.code == "timeout"
    assert error.partial is not None


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (Raw(200, b"[1, 2]"), "bad_reply"),
        (Raw(200, b"<html>Welcome</html>", content_type="text/html"), "bad_reply"),
        (Raw(200, {"error": {"message": "upstream"}}), "server_error"),
    ],
)
def test_a_page_that_is_no_completion_is_no_answer_and_is_free(server, reply, code):
    error = failure(server, reply)
    assert (error.code, error.partial) == (code, None)


def test_a_server_that_is_down_costs_nothing(server):
    with pytest.raises(EngineError) as caught:
        call(engine_for(server, base_url=f"http://127.0.0.1:{free_port()}/v1"))
    assert (caught.value.code, caught.value.partial) == ("down", None)


def test_missing_usage_is_not_zero_usage(server):
    server.respond = lambda request: Answer("Hi", has_usage=False)
    assert call(engine_for(server)).usage is None
    server.respond = lambda request: Answer("Hi", input_tokens=0, output_tokens=0)
    assert call(engine_for(server)).usage.input_tokens == 0


def test_a_silent_servers_network_time_is_marked_as_an_estimate(server):
    server.respond = lambda request: Answer("Hi", reports_work=False)
    assert call(engine_for(server)).timing.network_estimated


def test_a_gateway_that_refuses_max_tokens_gets_the_newer_name(server):
    unsupported = refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
    server.respond = lambda request: unsupported if "max_tokens" in request else "Hi"
    engine = engine_for(server)
    with pytest.raises(EngineError) as caught:
        call(engine)
    assert caught.value.retryable
    assert call(engine).text == "Hi"
    assert server.requests[-1]["max_completion_tokens"] == 30


class Line(BaseModel):
    default: Literal["a", "b"] = "a"


class Invoice(BaseModel):
    lines: list[Line]
    note: str | None = None


def test_a_strict_schema_requires_every_field_at_every_depth(server):
    request = REQUEST.model_copy(update={"output_schema": output_type(Invoice).schema})
    call(engine_for(server), request)
    sent = server.requests[0]["response_format"]["json_schema"]
    line = sent["schema"]["$defs"]["Line"]
    assert sent["strict"]
    assert (sent["schema"]["required"], line["required"]) == (["lines", "note"], ["default"])
    assert line["additionalProperties"] is False
    assert "default" not in line["properties"]["default"]


@pytest.mark.parametrize("annotation", [dict[str, int], tuple[int, str], list])
def test_a_schema_that_strict_mode_would_refuse_is_not_sent_as_strict(annotation):
    assert strict_schema(output_type(annotation).schema) is None


def test_an_unknown_ending_is_no_answer(server):
    error = failure(server, Answer("Half an ans", finish_reason="insufficient_system_resource"))
    assert (error.code, error.partial.text) == ("server_error", "Half an ans")

"""The OTLP route of a real API, in a project with no workflows and no runner."""

import asyncio
import gzip
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import openai
import psycopg
import pytest
import yaml
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from tests.ingest.spans import Trace, as_protobuf, as_request, task_of
from tests.support import manual
from tests.support.cluster import KEY, Cluster, eventually
from tests.support.model_server import Answer, ModelServer, refusal
from tierline.api.otlp import MAX_TRACES_BYTES
from tierline.db.database import Database
from tierline.db.migrate import migrate

PROTOBUF, JSON = "application/x-protobuf", "application/json"


def examples(language):
    section = "Send traces from an agent that runs elsewhere"
    return manual.blocks("product/existing-agents", language, section)


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def api(shared_servers, tmp_path_factory, server):
    config = yaml.safe_load(examples("yaml")[0])
    config["tiers"] |= {"scripted": server.tier(), "big": server.tier(model="big")}
    api = Cluster(shared_servers, tmp_path_factory.mktemp("api"), config)
    database = Database(api.database_url)
    migrate(database)
    database.close()
    try:
        api.start_api()
        api.wait_until_healthy()
        yield api
    finally:
        api.__exit__()


def post(api, body, content_type=JSON, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return api.http.post(
        "/v1/traces", content=body, headers={"Content-Type": content_type} | headers
    )


def provider_for(api, key):
    provider = TracerProvider(resource=Resource({"service.name": "desk", "tierline.task.key": key}))
    exporter = OTLPSpanExporter(f"{api.url}/v1/traces", headers={"Authorization": f"Bearer {KEY}"})
    # Each span by itself, children first.
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


@pytest.fixture
def instrument_openai():
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor

    yield lambda provider: OpenAIInstrumentor().instrument(tracer_provider=provider)
    if OpenAIInstrumentor().is_instrumented_by_opentelemetry:
        OpenAIInstrumentor().uninstrument()


@pytest.mark.parametrize("is_doubled", [False, True])
def test_a_pydantic_ai_agent_is_charged_the_servers_tally(
    api, server, instrument_openai, is_doubled
):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    answers = [
        Answer(calls=[("look_up", {"number": 7})], input_tokens=900, output_tokens=20),
        Answer("It has shipped.", input_tokens=1200, cached_tokens=800, output_tokens=35),
    ]
    server.reset(lambda request: answers.pop(0))
    provider = provider_for(api, key := f"pydantic-{is_doubled}")
    if is_doubled:
        instrument_openai(provider)

    def look_up(number: int) -> str:
        return "shipped"

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(server.base_url, api_key="none"))
    traced = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    agent = Agent(model, tools=[look_up], capabilities=[traced])
    assert asyncio.run(agent.run("Where is order 7?")).output == "It has shipped."
    task = task_of(api, key)
    assert task["cost_usd"] == server.tally_usd == Decimal("0.00344")
    shown = api.http.get(f"/v1/tasks/{task['task_id']}").json()
    assert [step["kind"] for step in shown["steps"]] == ["model", "tool", "model"]
    assert "order 7" not in str(api.sql("TABLE tierline.spans"))


def test_an_instrumented_openai_client_is_charged_the_servers_tally(api, server, instrument_openai):
    answers = [refusal(429), Answer("One.", input_tokens=500, cached_tokens=100), Answer("Two.")]
    server.reset(lambda request: answers.pop(0))
    instrument_openai(provider_for(api, "openai"))
    asked = {"model": "scripted", "messages": [{"role": "user", "content": "Count."}]}
    with openai.OpenAI(base_url=server.base_url, api_key="none", max_retries=0) as client:
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**asked)
        client.chat.completions.create(**asked)
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        list(client.chat.completions.create(**asked, **streamed))
    task = task_of(api, "openai")
    assert task["cost_usd"] == server.tally_usd > 0
    assert (task["hops"], len(api.charges(task["task_id"]))) == (3, 2)
    eventually(lambda: not api.sql("TABLE tierline.changes"))


def test_answers_are_in_the_requests_type(api):
    for body, content_type, answer in (
        (b"", PROTOBUF, b""),
        (b"{}", JSON, b"{}"),
        (b"", JSON, b"{}"),
    ):
        response = post(api, body, f"{content_type}; charset=utf-8")
        assert (response.status_code, response.content) == (200, answer)
        assert response.headers["content-type"] == content_type
    trace = Trace()
    spans = [trace.chat(), trace.chat(spanId="00" * 8), trace.chat(startTimeUnixNano=2**64 - 1)]
    response = post(
        api,
        gzip.compress(as_protobuf(spans).SerializeToString()),
        PROTOBUF,
        content_encoding="gzip",
    )
    assert (
        ExportTraceServiceResponse.FromString(response.content).partial_success.rejected_spans == 2
    )
    partial = post(api, json.dumps(as_request(spans))).json()["partialSuccess"]
    assert partial["rejectedSpans"] == "2" and "span id" in partial["errorMessage"]
    assert task_of(api, trace.id)["cost_usd"] == Decimal("0.0028")


def test_errors_are_statuses(api):
    bomb = gzip.compress(bytes(MAX_TRACES_BYTES + 1), 1)
    for status, body, headers in (
        (400, b"\xff\xff", {}),
        (400, b"plain", {"content_encoding": "gzip"}),
        (401, b"", {"Authorization": "Bearer wrong"}),
        (413, bomb, {"content_encoding": "gzip"}),
        (415, b"", {"content_encoding": "br"}),
    ):
        in_protobuf, in_json = (post(api, body, kind, **headers) for kind in (PROTOBUF, JSON))
        assert (in_protobuf.status_code, in_json.status_code) == (status, status)
        assert Status.FromString(in_protobuf.content).message and in_json.json()["message"]
    assert post(api, b"{}", "text/plain").status_code == 415
    for body in (b"[]", b'{"resourceSpans": 3}', b'{"resourceSpans": [7]}', b"[" * 9999):
        assert post(api, body).status_code == 400


def test_odd_values_spoil_nothing(api):
    trace = Trace(**{"service.name": "a\0b"})
    odd = {"tierline.feature": "x\0\ud800", "tierline.n\0": float("nan"), "tierline.deep": "DEEP"}
    trace.chat(said=odd | {"gen_ai.response.id": {"arrayValue": 5}}, name="\0\udc00", kind=99)
    trace.chat(ms=(5000, 0), said={"server.address": "http://[", "server.port": 1e300})
    trace.chat(said={"gen_ai.usage.input_tokens": 10**400, "gen_ai.usage.cost": "1e-999999"})
    deep = '{"arrayValue": {"values": [' * 2000 + "]}}" * 2000
    body = json.dumps(as_request(trace.spans)).replace('{"stringValue": "DEEP"}', deep)
    assert post(api, body).json() == {}
    assert task_of(api, trace.id)["cost_usd"] == Decimal("0.0056")

    trace = Trace()
    request = as_protobuf([trace.chat(name="CUT", said={"tierline.inf": float("inf")})])
    value = request.resource_spans[0].scope_spans[0].spans[0].attributes.add(key="deep").value
    for _ in range(200):
        value = value.array_value.values.add()
    body = request.SerializeToString().replace(b"CUT", b"\xed\xa0\x80")
    assert post(api, body, PROTOBUF).content == b""
    assert task_of(api, trace.id)["cost_usd"] == Decimal("0.0028")


def test_503_while_the_database_is_away(api, shared_servers):
    trace = Trace()
    body = json.dumps(as_request([trace.chat()]))
    name = api.database_url.rpartition("/")[2]
    with psycopg.connect(shared_servers.database_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        try:
            admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s",
                [name],
            )
            response = post(api, body)
        finally:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    assert (response.status_code, response.headers["retry-after"]) == (503, "2")
    assert post(api, body).status_code == 200
    assert task_of(api, trace.id)["cost_usd"] == Decimal("0.0028")


def test_the_manuals_examples(api, server):
    server.reset()
    api.write("agent.py", examples("python")[0])
    api.write("traces.jsonl", json.dumps(as_request([Trace().chat()])))
    env = api.env | {
        "PATH": f"{Path(sys.executable).parent}:{api.env['PATH']}",
        "OPENAI_BASE_URL": server.base_url,
        "OPENAI_API_KEY": "none",
    }
    script = "\n".join(examples("sh"))
    done = subprocess.run(["bash", "-euc", script], cwd=api.folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    task = task_of(api, "ticket-4711")
    assert (task["tenant"], task["outcome"]) == ("acme", "resolved")
    assert task["cost_usd"] == server.tally_usd

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import openai
import psutil
import pytest

from tests.engines.calls import TOOLS, ask
from tierline.config.tier import Credentials
from tierline.engines.openai.tier import OpenAITier
from tierline_workers.standin import MAX_WAITING

KEY = "test-key"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
# An answer that cannot end before its cap keeps the model busy until the client leaves.
ENDLESS = {
    "messages": FRANCE,
    "stream": True,
    "max_tokens": 8000,
    "response_format": {
        "type": "json_schema",
        "json_schema": {
            "name": "endless",
            "schema": {"properties": {"next": {"$ref": "#"}}, "required": ["next"]},
        },
    },
}


def launch(model, port):
    return subprocess.Popen(
        [sys.executable, "-m", "tierline_workers.standin", f"--model={model}", f"--port={port}"],
        env=os.environ | {"TIERLINE_STANDIN_KEY": KEY},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(model_path):
    port = free_port()
    process = launch(model_path, port)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)
    try:
        while True:
            assert process.poll() is None, process.stdout.read()
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                time.sleep(0.1)
        yield process, client
    finally:
        process.kill()
        output, _ = process.communicate()
    assert output == ""


@pytest.fixture(scope="module")
def client(model_path):
    with serving(model_path) as (_, client):
        yield client


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "any", "messages": FRANCE} | fields)


def test_it_lists_its_model_to_the_holder_of_the_key(client, model_path):
    assert [model.id for model in client.models.list()] == [str(model_path)]
    stranger = client.with_options(api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.AuthenticationError):
        chat(stranger)


def test_streamed_and_whole_answers_agree(client):
    # One sentence: after it the model is near a tie, which a cached prompt's rounding can tip.
    whole = chat(client, max_tokens=7)
    *chunks, last = chat(
        client, max_completion_tokens=7, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in text and text == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1
    for metrics in (whole.metrics, last.metrics):
        assert set(metrics) == {"queue_time_ms", "time_to_first_token_ms", "generation_time_ms"}
        assert min(metrics.values()) > 0


def test_a_cut_stream_without_usage_ends_with_its_reason(client):
    *_, last = chat(client, max_tokens=2, stream=True)
    assert (last.choices[0].finish_reason, last.usage) == ("length", None)
    assert last.metrics["generation_time_ms"] > 0


def test_it_keeps_to_a_schema(client):
    schema = {"properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    answer = chat(client, response_format=shape)
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}


def test_it_calls_a_tool(client, tool_chat):
    parameters = {"properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
    function = {"name": "find_order", "description": "Look up an order.", "parameters": parameters}
    fields = {
        "messages": tool_chat,
        "max_tokens": 40,
        "tools": [{"type": "function", "function": function}],
    }
    with client.chat.completions.stream(model="any", **fields) as stream:
        streamed = stream.get_final_completion()
    for answer in (streamed, chat(client, **fields)):
        (call,) = answer.choices[0].message.tool_calls
        assert (answer.choices[0].finish_reason, call.function.name) == ("tool_calls", "find_order")
        assert json.loads(call.function.arguments) == {"order_id": "A17"}


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"max_tokens": 9000}, "context_length_exceeded"),
        ({"max_tokens": 9000, "stream": True}, "context_length_exceeded"),
        ({"messages": []}, "bad_request"),
        ({"messages": "Hi"}, None),
        ({"n": 2}, None),
    ],
)
def test_errors_have_the_openai_shape(client, fields, code):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, **fields)
    assert (caught.value.code, caught.value.type) == (code, "invalid_request_error")


def test_a_full_line_turns_one_away_and_serves_the_rest(client):
    with ThreadPoolExecutor(MAX_WAITING + 1) as pool:
        with chat(client, **ENDLESS):
            calls = [pool.submit(chat, client, max_tokens=1) for _ in range(MAX_WAITING + 1)]
            turned_away = next(as_completed(calls))
            assert isinstance(turned_away.exception(), openai.RateLimitError)
        calls.remove(turned_away)
        assert [call.result().usage.completion_tokens for call in calls] == [1] * MAX_WAITING


def test_it_listens_on_loopback_and_stops_mid_answer(model_path):
    with serving(model_path) as (process, client), chat(client, **ENDLESS):
        sockets = psutil.Process(process.pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        process.terminate()
        assert process.wait(timeout=30) == 0


def test_a_failed_start_is_one_line(client, model_path):
    attempts = {
        "is in use": launch(model_path, client.base_url.port),
        "gone.gguf": launch("gone.gguf", free_port()),
    }
    for cause, process in attempts.items():
        (line,) = process.communicate()[0].splitlines()
        assert cause in line and process.returncode == 1


def test_the_engine_gets_a_forced_call_though_logprobs_are_refused(client):
    tier = OpenAITier(
        engine="openai", model="m", base_url=str(client.base_url), price={"usd_per_hour": 1}
    )
    engine = tier.connect(Credentials(KEY))
    answer = ask(engine, tools=TOOLS, must_call_tool=True, wants_confidence=True)
    assert (answer.finish_reason, answer.confidence) == ("tool_calls", None)

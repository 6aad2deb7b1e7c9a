"""What holds for every connection to a model server, whichever request opened it."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.engines.calls import ask, delta, engine_for, stream
from tests.support.model_server import PRICE
from tierline.config.tier import Credentials
from tierline.engines.openai.exchange import Endpoint
from tierline.engines.registry import read_tier
from tierline.wire.model import EngineError, ModelRequest

REQUEST = ModelRequest(messages=[{"role": "user", "content": "Hi"}], max_output_tokens=30)
_BODY = json.dumps({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}).encode()
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % len(_BODY)
TIMED = b"openai-processing-ms: 0\r\n"
STILL_WORKING = b"HTTP/1.1 102 Processing\r\n\r\n"


@contextmanager
def one_connection(*replies):
    """Each reply is a list of writes. Gives an engine, and whether every write was taken."""
    was_heard_out = threading.Event()

    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            for writes in replies:
                received = b""
                while not received.endswith(b"\r\n\r\n" if received[:3] == b"GET" else b"}}"):
                    received += connection.recv(65536) or b"}}"
                for piece in writes:
                    connection.sendall(piece)
                    time.sleep(0.02)
            was_heard_out.set()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        tier = {"engine": "openai", "model": "scripted", "base_url": url, "price": PRICE}
        yield engine_for(SimpleNamespace(tier=lambda: tier)), was_heard_out
        thread.join(30)


@pytest.mark.parametrize(
    "drips", [[STILL_WORKING] * 150, [ANSWER, *[b"X-Wait: 1\r\n"] * 150]], ids=["102", "headers"]
)
def test_the_timeout_covers_the_wait_for_headers_on_a_kept_connection(drips):
    with one_connection([ANSWER + TIMED + b"\r\n" + _BODY], drips) as (engine, was_heard_out):
        assert engine.call(REQUEST, attempt_id="a", timeout_s=20).text == "Hi"
        with pytest.raises(EngineError) as caught:
            engine.call(REQUEST, attempt_id="b", timeout_s=0.2)
    assert caught.value.code == "timeout"
    assert not was_heard_out.is_set()


def test_a_probe_that_drips_does_not_hold_up_the_answer(monkeypatch):
    monkeypatch.setattr("tierline.engines.openai.exchange._PROBE_TIMEOUT_S", 0.2)
    replies = [ANSWER + b"\r\n" + _BODY], [STILL_WORKING] * 150
    with one_connection(*replies) as (engine, was_heard_out):
        assert engine.call(REQUEST, attempt_id="a", timeout_s=20).text == "Hi"
    assert not was_heard_out.is_set()


def test_one_slow_probe_does_not_stand_for_the_round_trip(server):
    with patch.object(Endpoint, "_probe_ms", side_effect=[144, 2, 9]):
        endpoint = Endpoint(read_tier(server.tier()), Credentials())
        assert [endpoint.round_trip_ms() for _ in range(5)] == [144, 2, 2, 2, 2]


@pytest.mark.parametrize(("name", "connections"), [("llama.cpp", 3), ("nginx", 1)])
def test_no_connection_is_reused_with_a_server_that_hangs_up(server, name, connections):
    reply = stream(delta("stop", content="Hi"))
    reply.body += b"data: [DONE]\n\n"
    reply.headers = {"openai-processing-ms": 0}
    server.respond = lambda request: reply
    with patch.object(BaseHTTPRequestHandler, "version_string", return_value=name):
        engine = engine_for(server)
        assert [ask(engine).text for _ in range(3)] == ["Hi"] * 3
    assert server.connections == connections


def test_a_connection_that_the_sdk_opens_notices_a_dropped_link(server):
    endpoint = Endpoint(read_tier(server.tier()), Credentials())
    response = endpoint.list_models(5)
    connection = response.extensions["network_stream"].get_extra_info("socket")
    assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)

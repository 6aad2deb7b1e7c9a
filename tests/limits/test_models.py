"""What a model server may send, to a runner whose memory is capped."""

import itertools
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.model_server import PRICE, Raw
from tierline.config.tier import Credentials
from tierline.engines.openai.tier import OpenAITier
from tierline.wire.model import EngineError, ModelRequest

pytestmark = pytest.mark.timeout(90)

USAGE = '{"prompt_tokens": 10, "completion_tokens": 5}'
DEEP = "[" * 5000 + "]" * 5000


def chunk(delta, reason=None, more=""):
    choices = json.dumps([{"delta": delta, "finish_reason": reason}])
    return f'data: {{"choices": {choices}{more}}}\n\n'.encode()


def stream(delta, usage=USAGE, more=""):
    body = chunk(delta, "stop", f', "usage": {usage}{more}')
    return Raw(200, body, content_type="text/event-stream")


def call(arguments, name="weigh", index=0, id="c1"):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


def run(cluster, model, workflow, *replies):
    left = list(replies)
    model.reset(lambda request: left.pop(0) if len(left) > 1 else left[0])
    task = cluster.run(workflow, "Go.")
    assert cluster.http.get(f"/v1/tasks/{task['id']}/events").status_code == 200
    assert cluster.http.get(f"/tasks/{task['id']}").status_code == 200
    assert "open" not in [a["state"] for step in task["steps"] for a in step["attempts"]]
    return task


def test_odd_text_and_labels_are_stored_safely(cluster, model):
    labels = r', "model": "m\u0000\ud800", "service_tier": "\udfff' + "x" * 9000 + '"'
    task = run(cluster, model, "reply", stream({"content": "a\x00b\ud800"}, more=labels))
    assert task["output"] == "a\x00b\ufffd"
    asked = call(json.dumps({"kilograms": 1, "notes": "a\x00"}), id="c\ud800\x00")
    task = run(cluster, model, "assist", stream(asked), stream({"content": "Done."}))
    assert (task["output"], task["steps"][1]["result"]) == ("Done.", "a\x00")


@pytest.mark.parametrize(
    ("usage", "basis"),
    [
        ('"prompt_tokens": 1e30, "completion_tokens": 5', "estimated"),
        (f'"prompt_tokens": {2**63}, "completion_tokens": 5', "estimated"),
        ('"prompt_tokens": NaN, "completion_tokens": 5', "estimated"),
        ('"prompt_tokens": 10, "completion_tokens": -5', "estimated"),
        ('"prompt_tokens": 10, "completion_tokens": 5, "cost": 1e9999', "estimated"),
        ('"prompt_tokens": 10, "completion_tokens": 5, "cost": NaN', "estimated"),
        ('"prompt_tokens": 10, "completion_tokens": 5, "cost": 1e-99999', "reported"),
    ],
)
def test_odd_usage_and_times_cost_the_exact_charge_and_not_the_answer(cluster, model, usage, basis):
    times = ', "metrics": {"queue_time_ms": NaN, "generation_time_ms": -1e999}'
    task = run(cluster, model, "reply", stream({"content": "Fine."}, f"{{{usage}}}", times))
    assert task["output"] == "Fine."
    [charge] = cluster.charges(task["id"])
    assert charge["basis"] == basis and 0 <= charge["cost_usd"] < 0.001


@pytest.mark.parametrize(
    ("workflow", "delta", "cause"),
    [
        ("score", {"content": '{"score": NaN}'}, "NaN is not a finite number"),
        ("score", {"content": '{"score": 1e999}'}, "1e999 is not a finite number"),
        ("score", {"content": f'{{"score": {"9" * 5000}}}'}, "over 400 digits"),
        ("score", {"content": f'{{"score": 1, "notes": {DEEP}}}'}, "over 100 levels"),
        ("score", {"content": r'{"score": 1, "notes": "\ud800"}'}, "does not fit the schema"),
        ("score", {"content": "```" + " " * 50_000 + "{"}, "does not fit the schema"),
        ("assist", call('{"kilograms": Infinity}'), "Infinity is not a finite number"),
        ("assist", call('{"kilograms": "NaN"}'), "a number is not finite"),
        ("score", {"content": '{"score": "-inf"}'}, "a number is not finite"),
        ("assist", call(f'{{"kilograms": 1, "notes": {DEEP}}}'), "over 100 levels"),
        ("assist", call("{}", name="w\x00\ud800" * 9000), "not one of its tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_answer_is_rejected_with_its_cause(cluster, model, workflow, delta, cause):
    task = run(cluster, model, workflow, stream(delta))
    assert task["error"].startswith("AnswerRejected") and cause in task["error"]
    assert cluster.charges(task["id"])[0]["basis"] == "computed"


@pytest.mark.parametrize(
    "reply",
    [
        Raw(400, rb'{"error": {"message": "no\u0000\ud800"}}', {"Retry-After": "9" * 400}),
        Raw(500, b'{"error":' * 900 + b"1" + b"}" * 900),
        Raw(200, f'{{"error": {DEEP}}}'.encode()),
        Raw(200, b'{"choices": [], "usage": {"cost": 1e99999999999999999999}}'),
        stream({"content": "a" * 5_000_000}),
    ],
)
def test_an_odd_reply_fails_its_step_in_one_short_line(cluster, model, reply):
    task = run(cluster, model, "reply", reply)
    assert task["error"].startswith("TierUnavailable") and len(task["error"]) < 600
    cluster.assert_books_balance()


@contextmanager
def endless_server(status, content_type, pieces):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("openai-processing-ms", "1")
            self.end_headers()
            with suppress(OSError):
                for piece in pieces:
                    self.wfile.write(piece)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"


def again(piece):
    """Far more than any limit, but with an end, so that a broken limit cannot fill the memory."""
    return itertools.repeat(piece, 2**27 // len(piece))


@pytest.mark.parametrize(
    ("status", "content_type", "pieces", "cause"),
    [
        (200, "text/event-stream", again(chunk({"content": "a" * 9000})), "characters"),
        (200, "text/event-stream", again(chunk({"reasoning": "a" * 9000})), "characters"),
        (200, "text/event-stream", again(chunk(call("a" * 9000))), "characters"),
        (200, "text/event-stream", (chunk(call("", index=n)) for n in range(9000)), "tool calls"),
        (200, "text/event-stream", again(b"a" * 9000), "a line of over 16 MiB"),
        (200, "application/json", again(b" " * 9000), "a reply of over 16 MiB"),
        (500, "text/plain", again(b"a" * 9000), "HTTP 500"),
    ],
)
def test_an_endless_reply_is_cut_off(status, content_type, pieces, cause):
    request = ModelRequest(messages=[{"role": "user", "content": "Go."}], max_output_tokens=5)
    with endless_server(status, content_type, pieces) as url:
        tier = OpenAITier(engine="openai", model="endless", base_url=url, price=PRICE)
        with pytest.raises(EngineError, match=cause) as caught:
            tier.connect(Credentials()).call(request, attempt_id="a", timeout_s=60)
    assert (caught.value.partial is not None) == (status == 200), "work is charged"
    assert status == 200 or next(pieces, None), "the refusal was read to its end"

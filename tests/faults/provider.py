"""The scripted model server, with a bill for each call and a queue of ways to misbehave."""

import json
import socket
import time
from collections import Counter, deque
from decimal import Decimal

from tests.support import model_server
from tests.support.model_server import Answer, ModelServer, last_text, refusal

MISDEEDS = (
    "answer 429",
    "answer 500",
    "hang",
    "drip",
    "drip past the timeout",
    "cut a stream",
    "break a connection",
)


class Provider(ModelServer):
    def __init__(self, timeout_s):
        super().__init__()
        self._http.RequestHandlerClass = _Handler
        self.timeout_s = timeout_s
        self.calls = []
        self.due = deque()
        self.done = Counter()
        self._asked = set()

    def misdeed_for(self, key, step):
        """Only a step's first request suffers, so that its retries are enough."""
        with self._lock:
            is_first = (key, step) not in self._asked
            self._asked.add((key, step))
            if is_first and self.due:
                self.done[self.due[0]] += 1
                return self.due.popleft()
        return None


class _Handler(model_server._Handler):
    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        request = json.loads(body)
        asked = json.loads(last_text(request))
        self._misdeed = self.owner.misdeed_for(asked["key"], asked["step"])
        if self._misdeed in ("answer 429", "answer 500"):
            return self._send_raw(refusal(int(self._misdeed[-3:]), retry_after_ms="100"))
        span_id = self.headers["traceparent"].split("-")[2]
        text = f"{request['model']} {span_id} has answered."
        if "response_format" in request:
            text = '{"value": "yes"}'
        input_tokens, output_tokens = len(json.dumps(request["messages"])) // 4, len(text) // 4
        usd = Decimal(2 * input_tokens + 8 * output_tokens) / 10**6
        self.owner.calls.append(asked | {"span_id": span_id, "usd": usd, "at_s": time.time()})
        timeout_s = self.owner.timeout_s
        answer = Answer(
            text,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            work_s=timeout_s + 1 if self._misdeed == "hang" else asked["work_s"],
            drip_s={"drip": 0.1, "drip past the timeout": timeout_s * 0.6}.get(self._misdeed, 0),
            is_cut=self._misdeed == "cut a stream",
        )
        self._stream(request, answer)

    def _chunk(self, content):
        super()._chunk(content)
        if self._misdeed == "break a connection":
            self.connection.shutdown(socket.SHUT_RDWR)
            raise ConnectionError

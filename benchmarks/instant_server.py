"""A model server on loopback that takes almost no time or CPU, in a process of its own.

Each answer is streamed in ten chunks of text, each a write of its own. The model `slow-2` waits two
seconds first. `GET /counts` gives, and resets, the calls made and the most that were in flight.
"""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2

CHUNKS = 10
TEXT = "".join(f"word{number} " for number in range(CHUNKS))
USAGE = {"prompt_tokens": 60, "completion_tokens": CHUNKS, "total_tokens": 60 + CHUNKS}
_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nopenai-processing-ms: 0\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n"
)
_counts = {"calls": 0, "in_flight": 0, "most_in_flight": 0}


def _framed(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _chunk(choices, **more):
    fixed = {
        "id": "chatcmpl-1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "instant",
    }
    return _framed(json.dumps(fixed | {"choices": choices} | more))


_WRITES = [
    _HEAD,
    *(_chunk([{"index": 0, "delta": {"content": f"{word} "}}]) for word in TEXT.split()),
    _chunk([{"index": 0, "delta": {}, "finish_reason": "stop"}])
    + _chunk([], usage=USAGE)
    + _framed("[DONE]")
    + b"0\r\n\r\n",
]


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._received = transport, b""

    def data_received(self, data):
        self._received += data
        head, has_head, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not has_head or (length and len(body) < int(length[1])):
            return
        self._received = b""
        if head.startswith(b"GET"):
            return self._send_counts()
        _counts["in_flight"] += 1
        _counts["most_in_flight"] = max(_counts["most_in_flight"], _counts["in_flight"])
        if slow := re.search(rb'"slow-([\d.]+)"', body):
            asyncio.get_running_loop().call_later(float(slow[1]), self._answer)
        else:
            self._answer()

    def _answer(self):
        _counts["in_flight"] -= 1
        _counts["calls"] += 1
        for piece in _WRITES:
            self._transport.write(piece)

    def _send_counts(self):
        body = json.dumps(_counts).encode()
        _counts.update(calls=0, most_in_flight=0)
        self._transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )


@contextmanager
def instant_server():
    """Gives its base URL."""
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"


def take_counts(base_url):
    return httpx2.get(f"{base_url}/counts", trust_env=False).json()


async def _serve_until_stdin_closes():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve_until_stdin_closes())

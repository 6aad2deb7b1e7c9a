"""One chat request and its reply over HTTP, with when each part came."""

import json
import math
import threading
import time
from contextlib import closing, suppress
from importlib.metadata import version
from typing import Any

import httpx2

from tierline.base.limits import MAX_BODY_BYTES, load_json
from tierline.config.environment import may_use_proxy
from tierline.config.tier import Credentials
from tierline.engines.connections import reading_for_at_most, watch_connections
from tierline.engines.openai.keys import OpenAIKeys
from tierline.traces.context import current_headers
from tierline.wire.chat_stream import Completion
from tierline.wire.dialects import DIALECTS
from tierline.wire.model import EngineError
from tierline.wire.sse import ReplyTooLarge, sse_data

_CONNECT_TIMEOUT_S = 5
_PROBE_TIMEOUT_S = 3
_PROBE_AGAIN_AFTER_S = 300
# A busy moment only ever adds time, so the least of a few is nearest the truth.
_PROBES = 3
_MOST_REFUSAL_BYTES = 2**20
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class Endpoint:
    """A tier's address, headers and connections.

    The openai SDK is not used: it adds headers from OPENAI_* variables whatever the host, takes
    three times the CPU, and drops the connection after each stream.
    """

    def __init__(self, tier: OpenAIKeys, credentials: Credentials) -> None:
        api_key = credentials.api_key
        self.http = httpx2.Client(
            # A redirect could carry a prompt out of its region.
            follow_redirects=False,
            trust_env=may_use_proxy(tier.base_url),
            event_hooks={"request": [watch_connections]},
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=256, keepalive_expiry=4
            ),
        )
        dialect = DIALECTS[tier.dialect_name]
        ours = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"OpenAI/Python {version('openai')}",
            "Authorization": f"Bearer {api_key or 'none'}",
            **({dialect.key_header: api_key} if api_key and dialect.key_header else {}),
        }
        named = {**tier.headers, **credentials.headers}
        replaced = set(map(str.lower, named))
        self.headers = {name: v for name, v in ours.items() if name.lower() not in replaced} | named
        base = httpx2.URL(tier.base_url)
        if tier.api_version:
            base = base.copy_merge_params({"api-version": tier.api_version})
        path = base.raw_path.partition(b"?")[0].decode().rstrip("/")
        self.chat_url = base.copy_with(path=f"{path}/chat/completions")
        self._models_url = base.copy_with(path=f"{path}/models")
        if dialect.hangs_up_after_stream:
            self.stop_reusing_connections()
        self._probing = threading.Lock()
        self._probe_at_s, self._probes_left = -math.inf, 0
        self._round_trips_ms: list[float] = []

    def list_models(self, timeout_s: float) -> httpx2.Response:
        """A request that makes the server do no work. Raises httpx2.HTTPError."""
        headers = {name: value for name, value in self.headers.items() if name != "Connection"}
        with reading_for_at_most(timeout_s):
            return self.http.get(self._models_url, headers=headers, timeout=timeout_s)

    def round_trip_ms(self) -> float | None:
        """For a server that does not say how long it worked. An answer waits, so it probes once."""
        with self._probing:
            if (now_s := time.monotonic()) > self._probe_at_s:
                self._probe_at_s, self._probes_left = now_s + _PROBE_AGAIN_AFTER_S, _PROBES
            if self._probes_left:
                self._probes_left -= 1
                try:
                    self._round_trips_ms = [*self._round_trips_ms, self._probe_ms()][-_PROBES:]
                except (httpx2.HTTPError, OSError):
                    self._probes_left = 0
            return min(self._round_trips_ms, default=None)

    def _probe_ms(self) -> float:
        """Any status is a round trip."""
        started_s = time.perf_counter()
        self.list_models(_PROBE_TIMEOUT_S)
        return (time.perf_counter() - started_s) * 1000

    def check(self) -> None:
        try:
            status = self.list_models(_CONNECT_TIMEOUT_S).status_code
        except (httpx2.HTTPError, OSError) as error:
            raise EngineError("down", str(error)) from None
        # Any other status is no fault: not every server lists its models.
        if status == 401:
            raise EngineError("unauthorised", "HTTP 401")

    def stop_reusing_connections(self) -> None:
        self.headers = self.headers | {"Connection": "close"}


class Exchange:
    def __init__(self, timeout_s: float, completion: Completion) -> None:
        self._timeout_s = timeout_s
        self.completion = completion
        self.started_s = time.perf_counter()
        self.is_stream = False
        self.has_ended = False
        self.headers_ms = 0.0
        self.waited_ms = 0.0
        self.processing_ms: float | None = None
        self.bytes_sent: int | None = None
        self.refusal: httpx2.Response | None = None
        self.refusal_body: Any = None

    def run(self, endpoint: Endpoint, body: dict[str, Any]) -> None:
        """Raises httpx2.HTTPError, or ValueError for a reply that is not a chat completion."""
        # A lone surrogate comes out as its JSON escape.
        content = _encode(body).encode(errors="backslashreplace")
        timeout = httpx2.Timeout(self._timeout_s, connect=_CONNECT_TIMEOUT_S)
        request = httpx2.Request(
            "POST",
            endpoint.chat_url,
            headers=endpoint.headers | current_headers(),
            content=content,
            cookies=endpoint.http.cookies or None,
            extensions={"timeout": timeout.as_dict()},
        )
        try:
            with (
                reading_for_at_most(self._timeout_s),
                closing(endpoint.http.send(request, stream=True)) as response,
            ):
                self.headers_ms = self._elapsed_ms()
                self.bytes_sent = len(content)
                if _will_hang_up(response):
                    endpoint.stop_reusing_connections()
                (self._read_answer if response.is_success else self._read_refusal)(response)
        except ReplyTooLarge as error:
            self.completion.give_up(str(error))
        finally:
            self.waited_ms = self._elapsed_ms()

    def _read_answer(self, response: httpx2.Response) -> None:
        content_type = response.headers.get("content-type", "")
        self.is_stream = "event-stream" in content_type
        with suppress(ValueError, OverflowError):
            self.processing_ms = abs(int(float(response.headers.get("openai-processing-ms", ""))))
        if "json" in content_type:
            if len(content := _read_past(response, MAX_BODY_BYTES)) > MAX_BODY_BYTES:
                raise ReplyTooLarge(f"it sent a reply of over {MAX_BODY_BYTES >> 20} MiB")
            return self.completion.add(content)
        for data in sse_data(response.iter_bytes()):
            if data and data != b"[DONE]":
                self.completion.add(data)
            elif data and _will_hang_up(response):
                # Left unread, the body's end keeps the connection out of the pool.
                break

    def _read_refusal(self, response: httpx2.Response) -> None:
        self.refusal = response
        # The status says that no model worked, whatever becomes of the body.
        with suppress(httpx2.HTTPError, ValueError):
            content = _read_past(response, _MOST_REFUSAL_BYTES)[:_MOST_REFUSAL_BYTES]
            self.refusal_body = content.decode(errors="replace").strip()
            body = load_json(self.refusal_body)
            self.refusal_body = body.get("error", body) if isinstance(body, dict) else body

    def _elapsed_ms(self) -> float:
        return (time.perf_counter() - self.started_s) * 1000


def _will_hang_up(response: httpx2.Response) -> bool:
    """llama.cpp's server does, under whichever dialect, unless it has been asked to."""
    is_llama = response.headers.get("server") == "llama.cpp"
    return is_llama and response.request.headers.get("connection") != "close"


def _read_past(response: httpx2.Response, most_bytes: int) -> bytes:
    """All of the body, or enough to show that it is longer."""
    content = bytearray()
    for piece in response.iter_bytes():
        content += piece
        if len(content) > most_bytes:
            break
    return bytes(content)

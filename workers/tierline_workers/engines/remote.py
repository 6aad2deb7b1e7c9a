"""The `openai` engine: any server that speaks OpenAI's chat protocol, through the openai SDK."""

import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx2
import openai

from tierline.config.environment import may_use_proxy
from tierline.config.tier import Tier
from tierline.steps.engine import EngineError, Load, ModelAnswer, ModelRequest, Timing
from tierline.traces.context import current_headers
from tierline_workers.engines.chat_request import chat_body, with_logprobs
from tierline_workers.engines.chat_stream import Completion, OnText, sse_data
from tierline_workers.engines.dialects import DIALECTS
from tierline_workers.engines.http_errors import classify, classify_in_reply, message_in
from tierline_workers.engines.server_load import LoadWatch
from tierline_workers.engines.truncation import check_prompt_was_read
from tierline_workers.models.confidence import ConfidenceMeter

if TYPE_CHECKING:
    from tierline_workers.drafts import DraftWriter

_CONNECT_TIMEOUT_S = 5
_NOT_A_COMPLETION = "the reply is not a chat completion; check `base_url`"
_PROBE_TIMEOUT_S = 3
_PROBE_LIFETIME_S = 300
# The second is OpenRouter's, when no provider of the model gives logprobs.
_ABOUT_LOGPROBS = re.compile("logprob|handle the requested parameters", re.IGNORECASE)
_NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.ProxyError,
    httpx2.LocalProtocolError,
)


def make_client(tier: Tier, api_key: str | None) -> openai.OpenAI:
    key_header = DIALECTS[tier.dialect_name].key_header
    return openai.OpenAI(
        default_headers={key_header: api_key} if key_header and api_key else None,
        default_query={"api-version": tier.api_version} if tier.api_version else None,
        base_url=tier.base_url,
        # Left unset, the SDK would send OPENAI_API_KEY to a server that it is not meant for.
        api_key=api_key or "none",
        # A hidden retry could be billed with no attempt to show for it.
        max_retries=0,
        http_client=openai.DefaultHttpxClient(
            # A redirect could carry a prompt out of its region.
            follow_redirects=False,
            trust_env=may_use_proxy(tier.base_url),
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=256, keepalive_expiry=4
            ),
        ),
    )


class RemoteEngine:
    def __init__(
        self, tier: Tier, api_key: str | None, drafts: "DraftWriter | None" = None
    ) -> None:
        self._tier = tier
        self._drafts = drafts
        self._api_key = api_key
        self._client = make_client(tier, api_key)
        self._dialect = DIALECTS[tier.dialect_name]
        self._load_watch = LoadWatch(tier, self._dialect, api_key)
        # By whether the request offers tools; a server's refusal turns one off.
        self._gives_logprobs = {False: True, True: self._dialect.gives_logprobs_with_tools}
        self._probe_lock = threading.Lock()
        self._probed_at_s: float | None = None
        self._round_trip_ms: float | None = None

    def load(self) -> Load:
        return self._load_watch.read()

    def call(self, request: ModelRequest, *, attempt_id: str, timeout_s: float) -> ModelAnswer:
        body = chat_body(self._tier, self._dialect, request)
        on_text = partial(self._drafts.write, attempt_id) if self._drafts else None
        try:
            if request.wants_confidence and self._gives_logprobs[bool(request.tools)]:
                answer = self._send_for_confidence(request, body, timeout_s, on_text)
            else:
                answer = self._send(body, timeout_s, Completion(on_text=on_text))
        finally:
            if self._drafts:
                self._drafts.finish(attempt_id)
        if self._dialect.cuts_long_prompts:
            check_prompt_was_read(self._tier, request, answer)
        return answer

    def _send_for_confidence(
        self, request: ModelRequest, body: dict[str, Any], timeout_s: float, on_text: OnText | None
    ) -> ModelAnswer:
        meter = ConfidenceMeter(expects_json=request.output_schema is not None)
        try:
            return self._send(with_logprobs(body), timeout_s, Completion(meter, on_text))
        except EngineError as error:
            if error.partial or error.retryable or not _ABOUT_LOGPROBS.search(str(error)):
                raise
            refused_ms = error.timing.network_ms
        # No model worked, so the one call is still to be made.
        left_s = max(timeout_s - refused_ms / 1000, 0.001)
        answer = self._send(body, left_s, Completion(on_text=on_text))
        self._gives_logprobs[bool(request.tools)] = False
        both = {"network_ms": answer.timing.network_ms + refused_ms, "hops": 2}
        return answer.model_copy(update={"timing": answer.timing.model_copy(update=both)})

    def _send(self, body: dict[str, Any], timeout_s: float, completion: Completion) -> ModelAnswer:
        exchange = _Exchange(timeout_s, completion)
        failure: tuple[str, str] | None = None
        try:
            exchange.run(self._client, body)
            exchange.has_ended = True
        except openai.APIStatusError as error:
            raise self._refusal(error, exchange, body) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIConnectionError) else error
            why = message_in(str(cause), self._api_key)
            if isinstance(cause, _NEVER_SENT):
                raise EngineError(
                    "down",
                    f"cannot connect to {self._tier.provider} ({why}); check `base_url`",
                    retryable=True,
                    timing=Timing(network_ms=exchange.waited_ms),
                ) from None
            failure = (
                "connection_lost",
                f"the connection broke ({why})",
            )
        except ValueError:
            failure = ("bad_reply", _NOT_A_COMPLETION)
            exchange.has_ended = True

        answer = completion.answer(self._timing(exchange))
        if completion.error and (
            refusal := classify_in_reply(completion.error, answer.timing, self._api_key)
        ):
            refusal.partial = answer if completion.has_begun else None
            raise refusal
        if not (exchange.is_stream or completion.has_begun) and exchange.has_ended:
            # A whole reply with no answer in it: no model worked, so nothing is billed.
            if completion.error:
                message = message_in(completion.error, self._api_key)
                raise EngineError("server_error", message, retryable=True, timing=answer.timing)
            raise EngineError("bad_reply", _NOT_A_COMPLETION, timing=answer.timing)
        if completion.error:
            failure = ("server_error", message_in(completion.error, self._api_key))
        elif completion.finish_reason:
            # The answer is whole, even if the connection broke before its usage came.
            return answer
        elif exchange.waited_ms >= timeout_s * 1000:
            failure = ("timeout", f"no whole answer in {timeout_s:g} s; raise the tier's `timeout`")
        code, message = failure or ("cut_stream", "the stream ended before the answer did")
        raise EngineError(code, message, retryable=True, partial=answer)

    def _refusal(
        self, error: openai.APIStatusError, exchange: "_Exchange", body: dict[str, Any]
    ) -> EngineError:
        timing = Timing(
            network_ms=exchange.waited_ms,
            hops=1,
            network_estimated=True,
            bytes_sent=_size_of(error.request),
        )
        headers = error.response.headers
        refusal = classify(error.status_code, error.body, headers, timing, self._api_key)
        wants_new_name = "max_tokens" in body and "max_completion_tokens" in str(error.body)
        if refusal.code == "bad_request" and wants_new_name:
            # A gateway in front of OpenAI.
            self._dialect = replace(self._dialect, cap_field="max_completion_tokens")
            refusal.retryable = True
        return refusal

    def _timing(self, exchange: "_Exchange") -> Timing:
        completion, waited_ms = exchange.completion, exchange.waited_ms
        queue_ms = min(completion.server_queue_ms, waited_ms)
        is_estimate = False
        if completion.server_work_ms is not None:
            network_ms = waited_ms - queue_ms - completion.server_work_ms
        elif (processing_ms := exchange.processing_ms) is not None:
            # On a stream, that header may cover the time up to the headers, or all of the work.
            is_until_headers = processing_ms <= exchange.headers_ms
            network_ms = (exchange.headers_ms if is_until_headers else waited_ms) - processing_ms
        else:
            is_estimate = True
            network_ms = min(self._probe_round_trip_ms() or waited_ms, exchange.headers_ms)
        network_ms = min(max(network_ms, 0), waited_ms - queue_ms)
        first_token_at_s = completion.first_token_at_s
        return Timing(
            queue_ms=queue_ms,
            network_ms=network_ms,
            inference_ms=waited_ms - queue_ms - network_ms,
            hops=1,
            network_estimated=is_estimate,
            first_token_ms=first_token_at_s and (first_token_at_s - exchange.started_s) * 1000,
            bytes_sent=exchange.bytes_sent,
        )

    def _probe_round_trip_ms(self) -> float | None:
        """Times a request that makes the server do no work. Any status is a round trip."""
        with self._probe_lock:
            started_s = time.perf_counter()
            if self._probed_at_s is None or started_s - self._probed_at_s > _PROBE_LIFETIME_S:
                self._probed_at_s = started_s
                with suppress(openai.APIConnectionError):
                    with suppress(openai.APIStatusError):
                        options = openai.RequestOptions(timeout=_PROBE_TIMEOUT_S)
                        self._client.get("/models", cast_to=bytes, options=options)
                    self._round_trip_ms = (time.perf_counter() - started_s) * 1000
            return self._round_trip_ms


class _Exchange:
    """One request and its reply, with when each part came."""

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

    def run(self, client: openai.OpenAI, body: dict[str, Any]) -> None:
        try:
            # Raw lines, read to the end: the SDK's own Stream drops its connection after each call.
            with client.chat.completions.with_streaming_response.create(
                model=body["model"],
                messages=[],
                stream=True,
                # Here the SDK passes the body on without walking it.
                extra_body=body,
                extra_headers=current_headers(),
                timeout=httpx2.Timeout(self._timeout_s, connect=_CONNECT_TIMEOUT_S),
            ) as response:
                self.headers_ms = self._elapsed_ms()
                self.bytes_sent = _size_of(response.http_request)
                self.is_stream = "event-stream" in response.headers.get("content-type", "")
                with suppress(ValueError):
                    self.processing_ms = abs(
                        int(float(response.headers.get("openai-processing-ms", "")))
                    )
                with _cut_after(response.http_response, self._timeout_s - self.headers_ms / 1000):
                    if "json" in response.headers.get("content-type", ""):
                        self.completion.add(response.read())
                        return
                    for data in sse_data(response.iter_bytes()):
                        if data and data != b"[DONE]":
                            self.completion.add(data)
        finally:
            self.waited_ms = self._elapsed_ms()

    def _elapsed_ms(self) -> float:
        return (time.perf_counter() - self.started_s) * 1000


def _size_of(request: httpx2.Request) -> int:
    return int(request.headers.get("content-length", 0))


@contextmanager
def _cut_after(response: httpx2.Response, seconds: float) -> Iterator[None]:
    """The SDK's timeout is for each read, so a dripping stream would never reach it."""
    connection = response.extensions["network_stream"].get_extra_info("socket")

    def cut() -> None:
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    timer = threading.Timer(max(seconds, 0), cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()

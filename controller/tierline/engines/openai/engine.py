"""Makes one call, and says how long its parts took or why it failed."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import httpx2

from tierline.config.tier import Credentials
from tierline.engines.echoes import passing_on_without_key, without_key
from tierline.engines.http_errors import classify, classify_in_reply, message_in
from tierline.engines.openai.exchange import Endpoint, Exchange
from tierline.engines.openai.keys import OpenAIKeys
from tierline.engines.openai.server_load import LoadWatch
from tierline.wire.chat_request import chat_body, with_logprobs
from tierline.wire.chat_stream import Completion, OnText
from tierline.wire.confidence import ConfidenceMeter
from tierline.wire.dialects import DIALECTS
from tierline.wire.model import Drafts, EngineError, Load, ModelAnswer, ModelRequest, Timing

_NOT_A_COMPLETION = "the reply is not a chat completion; check `base_url`"
# The second is OpenRouter's, when no provider of the model gives logprobs.
_ABOUT_LOGPROBS = re.compile("logprob|handle the requested parameters", re.IGNORECASE)
_NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.ProxyError,
    httpx2.LocalProtocolError,
)


class OpenAIEngine:
    def __init__(self, tier: OpenAIKeys, credentials: Credentials, drafts: Drafts | None) -> None:
        self._tier = tier
        self._drafts = drafts
        self._api_key = credentials.api_key
        self._endpoint = Endpoint(tier, credentials)
        self._dialect = DIALECTS[tier.dialect_name]
        self._load_watch = LoadWatch(tier, credentials)
        # By whether the request offers tools; a server's refusal turns one off.
        self._gives_logprobs = {False: True, True: self._dialect.gives_logprobs_with_tools}

    def load(self) -> Load:
        return self._load_watch.read()

    def call(self, request: ModelRequest, *, attempt_id: str, timeout_s: float) -> ModelAnswer:
        body = chat_body(request, self._dialect, self._tier.model, self._tier.params)
        on_text = None
        if self._drafts:
            on_text = passing_on_without_key(partial(self._drafts.write, attempt_id), self._api_key)
        try:
            if request.wants_confidence and self._gives_logprobs[bool(request.tools)]:
                answer = self._send_for_confidence(request, body, timeout_s, on_text)
            else:
                answer = self._send(body, timeout_s, Completion(on_text=on_text))
        finally:
            if self._drafts:
                self._drafts.finish(attempt_id)
        if self._dialect.cuts_long_prompts:
            _check_prompt_was_read(self._tier, request, answer)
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
        exchange = Exchange(timeout_s, completion)
        failure: tuple[str, str] | None = None
        try:
            exchange.run(self._endpoint, body)
            exchange.has_ended = True
        except (httpx2.HTTPError, OSError) as error:
            why = message_in(str(error), self._api_key)
            if isinstance(error, _NEVER_SENT):
                raise EngineError(
                    "down",
                    f"cannot connect to {self._tier.provider} ({why}); check `base_url`",
                    retryable=True,
                    timing=Timing(network_ms=exchange.waited_ms),
                ) from None
            failure = ("connection_lost", f"the connection broke ({why})")
        except ValueError:
            failure = ("bad_reply", _NOT_A_COMPLETION)
            exchange.has_ended = True

        if exchange.refusal is not None:
            raise self._refusal(exchange.refusal, exchange, body)
        answer = without_key(completion.answer(self._timing(exchange)), self._api_key)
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
        self, response: httpx2.Response, exchange: Exchange, body: dict[str, Any]
    ) -> EngineError:
        timing = Timing(
            network_ms=exchange.waited_ms,
            hops=1,
            network_estimated=True,
            bytes_sent=exchange.bytes_sent,
        )
        said = exchange.refusal_body
        refusal = classify(response.status_code, said, response.headers, timing, self._api_key)
        wants_new_name = "max_tokens" in body and "max_completion_tokens" in str(said)
        if refusal.code == "bad_request" and wants_new_name:
            # A gateway in front of OpenAI.
            self._dialect = replace(self._dialect, cap_field="max_completion_tokens")
            refusal.retryable = True
        return refusal

    def _timing(self, exchange: Exchange) -> Timing:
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
            network_ms = min(self._endpoint.round_trip_ms() or waited_ms, exchange.headers_ms)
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


def _check_prompt_was_read(tier: OpenAIKeys, request: ModelRequest, answer: ModelAnswer) -> None:
    """Some servers cut a prompt to fit, and answer without saying so."""
    usage = answer.usage
    if usage is None or tier.context_tokens is None:
        return
    has_filled_context = usage.input_tokens + usage.output_tokens > tier.context_tokens
    # Whole messages are dropped too, which leaves room. A word is at least one token.
    has_lost_words = usage.input_tokens < sum(map(_count_words, request.messages))
    if has_filled_context or has_lost_words:
        raise EngineError(
            "context_overflow",
            f"the server cut the prompt to fit its context, and read {usage.input_tokens} tokens; "
            "shorten the prompt, or raise the server's context length and `context_tokens`",
            partial=answer,
        )


def _count_words(message: dict[str, Any]) -> int:
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    return sum(len(str(part.get("text") or "").split()) for part in parts if isinstance(part, dict))

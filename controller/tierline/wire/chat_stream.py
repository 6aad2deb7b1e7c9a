"""Reads a chat completion, streamed or whole. Servers' replies are not validated by the SDK."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from uuid import uuid4

from tierline.base.limits import shape_problem
from tierline.wire.confidence import ConfidenceMeter
from tierline.wire.model import ModelAnswer, Timing, ToolCall, Usage
from tierline.wire.sse import ReplyTooLarge
from tierline.wire.usage import read_body

OnText = Callable[[str], None]

# About a million tokens.
MAX_ANSWER_CHARACTERS = 4_000_000
MAX_TOOL_CALLS = 1000
# Past this a figure is a server's mistake.
_MOST_MS = 10**10
_LONGEST_LABEL = 256
# A shorter chunk cannot be deep or large enough to do harm.
_UNCHECKED_BYTES = 1000

_decode = json.JSONDecoder(parse_float=Decimal).decode
_FINISH_REASONS = {
    "eos_token": "stop",
    "stop_sequence": "stop",
    "function_call": "tool_calls",
    "eos": "stop",
    "end_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_length": "length",
    "safety": "content_filter",
}
# Any other ending, such as `error` or `abort`, may have left half an answer.
_KNOWN_ENDINGS = (None, "stop", "tool_calls", "length", "content_filter")


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Completion:
    """Gathers chunks into an answer."""

    def __init__(self, meter: ConfidenceMeter | None = None, on_text: OnText | None = None) -> None:
        self._meter = meter
        self._on_text = on_text
        self.error: Any = None
        self.finish_reason: str | None = None
        self.first_token_at_s: float | None = None
        self.server_queue_ms = 0.0
        self.server_work_ms: float | None = None
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._calls: list[_Call] = []
        self._open_calls: dict[Any, _Call] = {}
        self._characters = 0
        self._usage: Usage | None = None
        self._usage_body: dict[str, Any] = {}
        self._model: str | None = None
        self._service_tier: str | None = None
        self._reasoning_bytes = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.first_token_at_s or self.finish_reason or self._usage)

    def add(self, data: bytes) -> None:
        """Raises ValueError for what is not a chunk, and ReplyTooLarge."""
        written = data.decode(errors="replace")
        if len(data) > _UNCHECKED_BYTES and (problem := shape_problem(written)):
            raise ValueError(problem)
        try:
            chunk = _decode(written)
            self.error = chunk.get("error") or self.error
            if chunk.get("object") == "error":
                self.error = chunk
            self._service_tier = _label(chunk.get("service_tier")) or self._service_tier
            self._model = _label(chunk.get("model")) or self._model
            self._add_server_times(chunk)
            choices = (chunk.get("choices") or [])[:1]
            # Moonshot puts the usage in the last choice, and Groq under a key of its own.
            for holder in (chunk.get("x_groq"), *choices, chunk):
                if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
                    self._add_usage(usage)
            for choice in choices:
                self.error = choice.get("error") or self.error
                text = self._add_delta(choice.get("delta") or choice.get("message") or {})
                # Tokens that come with no text are reasoning, or a call.
                if self._meter and text:
                    _measure(self._meter, text, choice.get("logprobs"))
                if reason := choice.get("finish_reason"):
                    reason = _label(reason.lower())
                    self.finish_reason = _FINISH_REASONS.get(reason, reason)
        except (AttributeError, TypeError, KeyError, RecursionError, ArithmeticError) as error:
            raise ValueError(str(error)) from None
        if self.finish_reason not in _KNOWN_ENDINGS and not self.error:
            self.error = f"it ended the answer with '{self.finish_reason}'"

    def answer(self, timing: Timing) -> ModelAnswer:
        calls: list[ToolCall] = []
        for call in self._calls:
            # Some servers give no id, or the same one to every call.
            is_usable = len(call.id) > 1 and all(call.id != other.id for other in calls)
            call_id = call.id if is_usable else f"call_{uuid4().hex[:24]}"
            arguments = _whole("".join(call.arguments))
            calls.append(ToolCall(id=call_id, name=call.name, arguments=arguments))
        reason = "refusal" if self._refusal else self.finish_reason or "length"
        return ModelAnswer(
            text=_whole("".join(self._refusal or self._text)),
            tool_calls=calls,
            # TGI, and vLLM for a named tool, end a call with `stop`.
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            usage=self._usage,
            timing=timing,
            weights=self._model,
            confidence=self._meter.confidence if self._meter and not calls else None,
            service_tier=self._service_tier,
            reasoning_bytes=self._reasoning_bytes,
            is_cut=self.finish_reason is None,
        )

    def give_up(self, why: str) -> None:
        """A model has worked, so the call is charged as a cut one."""
        self.error, self.finish_reason = f"{why}; check the server and its cap on output", None
        self.first_token_at_s = self.first_token_at_s or time.perf_counter()

    def _keep(self, text: str, pieces: list[str]) -> None:
        self._characters += len("" + text)
        if self._characters + self._reasoning_bytes > MAX_ANSWER_CHARACTERS:
            raise ReplyTooLarge(f"its answer ran past {MAX_ANSWER_CHARACTERS:,} characters")
        if text:
            pieces.append(text)

    def _add_delta(self, delta: dict[str, Any]) -> str:
        """Returns the text that it adds."""
        content = delta.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text") or "" for part in content)
        self._keep(content, self._text)
        if content and self._on_text:
            self._on_text(content)
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        self._reasoning_bytes += len(str(reasoning).encode(errors="replace"))
        if refusal := delta.get("refusal"):
            self._keep(refusal, self._refusal)
        for piece in delta.get("tool_calls") or []:
            self._add_call(piece)
        if self.first_token_at_s is None and any(v for k, v in delta.items() if k != "role"):
            self.first_token_at_s = time.perf_counter()
        return str(content)

    def _add_usage(self, body: dict[str, Any]) -> None:
        """A later chunk may give only what has changed, which outdates an earlier total."""
        earlier = self._usage_body
        if body.get("completion_tokens"):
            earlier.pop("total_tokens", None)
        self._usage_body = body | earlier | {name: value for name, value in body.items() if value}
        self._usage = read_body(self._usage_body, self._model or "") or self._usage

    def _add_call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        index, name = piece.get("index"), function.get("name")
        arguments = function.get("arguments") or ""
        arguments = arguments if type(arguments) is str else json.dumps(arguments, default=float)
        call = self._open_calls.get((index, piece.get("id"))) or self._open_calls.get(index)
        if index is None:
            # Without an index, a name opens a call and anything else continues the last.
            call = None if name or not self._calls else self._calls[-1]
        elif call and name and call.name and _is_another(call, piece.get("id"), name, arguments):
            call = None
        if call is None:
            if len(self._calls) == MAX_TOOL_CALLS:
                raise ReplyTooLarge(f"its answer has over {MAX_TOOL_CALLS:,} tool calls")
            call = self._open_calls[index] = _Call()
            if piece.get("id"):
                self._open_calls[index, piece["id"]] = call
            self._calls.append(call)
        # An id is kept whole, since some servers put a signature in it.
        if (call_id := _whole(str(piece.get("id") or call.id))) != call.id:
            self._keep(call_id, [])
        call.id, call.name = call_id, _label(function.get("name")) or call.name
        self._keep(arguments, call.arguments)

    def _add_server_times(self, chunk: dict[str, Any]) -> None:
        if metrics := chunk.get("metrics"):
            self.server_queue_ms = _milliseconds(metrics.get("queue_time_ms")) or 0
            parts = [metrics.get("time_to_first_token_ms"), metrics.get("generation_time_ms")]
        elif timings := chunk.get("timings"):
            parts = [timings.get("prompt_ms"), timings.get("predicted_ms")]
        else:
            return
        given_ms = [_milliseconds(part) for part in parts if part is not None]
        if given_ms and None not in given_ms:
            self.server_work_ms = sum(filter(None, given_ms))


def _is_another(call: _Call, call_id: Any, name: Any, arguments: str) -> bool:
    """Translating proxies give every call index 0. Some servers repeat a name in every piece."""
    if (call_id and call.id and call_id != call.id) or _label(name) != call.name:
        return True
    if arguments.startswith("{") and call.arguments and call.arguments[-1].endswith("}"):
        with suppress(ValueError):
            _decode("".join(call.arguments))
            return True
    return False


def _milliseconds(given: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(given) < _MOST_MS:
            return float(given)
    return None


def _label(given: Any) -> str:
    return _whole(str(given or "")[:_LONGEST_LABEL])


def _measure(meter: ConfidenceMeter, text: str, logprobs: Any) -> None:
    steps: list[tuple[str, dict[str, float]]] = []
    # Odd logprobs cost the confidence, never the answer.
    with suppress(TypeError, KeyError, AttributeError, ValueError, OverflowError):
        steps = [("" + entry["token"], _odds(entry)) for entry in logprobs["content"]]
    written = "".join(piece for piece, _ in steps)
    # A server that holds text back sends it with the last token's logprobs only.
    if text.endswith(written):
        meter.add_unmeasured(text.removesuffix(written))
    for piece, odds in steps:
        meter.add(piece, odds.copy)


def _odds(entry: dict[str, Any]) -> dict[str, float]:
    tokens = [*(entry.get("top_logprobs") or []), entry]
    if any(math.isnan(float(each["logprob"])) for each in tokens):
        raise ValueError("a logprob is not a number")
    return {"" + each["token"]: math.exp(min(0.0, float(each["logprob"]))) for each in tokens}


def _whole(text: str) -> str:
    """Joins a character whose two UTF-16 halves came in two chunks; a lone half is replaced."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )

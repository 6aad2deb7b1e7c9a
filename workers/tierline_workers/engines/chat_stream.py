"""Reads a chat completion, streamed or whole. Servers' replies are not validated by the SDK."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from uuid import uuid4

from tierline.limits import MAX_BODY_BYTES, shape_problem
from tierline.steps.engine import ModelAnswer, Timing, ToolCall, Usage
from tierline_workers.models.confidence import ConfidenceMeter

OnText = Callable[[str], None]

# About a million tokens.
MAX_ANSWER_CHARACTERS = 4_000_000
MAX_TOOL_CALLS = 1000
# Past these a figure is a server's mistake, and the call is estimated instead.
_MOST_TOKENS = 10**9
_MOST_USD = 10**6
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


class ReplyTooLarge(Exception):
    """Reading stops, since the server may never."""


def sse_data(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each `data:` line. Split as bytes: a text splitter would also break at U+2028 in JSON."""
    pending = bytearray()
    for piece in pieces:
        first, *lines = piece.split(b"\n")
        pending += first
        if len(pending) > MAX_BODY_BYTES:
            raise ReplyTooLarge(f"it sent a line of over {MAX_BODY_BYTES >> 20} MiB")
        if lines:
            lines, pending = [bytes(pending), *lines[:-1]], bytearray(lines[-1])
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()
    if pending.startswith(b"data:"):
        yield bytes(pending[5:]).strip()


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
        self._calls: dict[Any, _Call] = {}
        self._characters = 0
        self._usage: Usage | None = None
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
            self._usage = _read_usage(chunk.get("usage")) or self._usage
            self._add_server_times(chunk)
            for choice in (chunk.get("choices") or [])[:1]:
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
        for call in self._calls.values():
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

    def _add_call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        index = piece.get("index")
        if index is None:
            # Without an index, a name opens a call and anything else continues the last.
            index = len(self._calls) - (0 if function.get("name") else 1)
        if index not in self._calls and len(self._calls) == MAX_TOOL_CALLS:
            raise ReplyTooLarge(f"its answer has over {MAX_TOOL_CALLS:,} tool calls")
        call = self._calls.setdefault(index, _Call())
        # An id is kept whole, since some servers put a signature in it.
        if (call_id := _whole(str(piece.get("id") or call.id))) != call.id:
            self._keep(call_id, [])
        call.id, call.name = call_id, _label(function.get("name")) or call.name
        arguments = function.get("arguments") or ""
        is_text = isinstance(arguments, str)
        self._keep(arguments if is_text else json.dumps(arguments, default=float), call.arguments)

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


def _read_usage(usage: Any) -> Usage | None:
    """Odd usage costs the exact charge, never the answer."""
    with suppress(TypeError, AttributeError, ValueError, ArithmeticError):
        return _usage_in(usage)
    return None


def _tokens(given: Any) -> int:
    if not 0 <= (given := given or 0) < _MOST_TOKENS or given != int(given):
        raise ValueError("not a count of tokens")
    return int(given)


def _usage_in(usage: Any) -> Usage | None:
    if not usage or usage.get("prompt_tokens") is None:
        return None
    if usage.get("completion_tokens") is None and usage.get("total_tokens") is None:
        return None
    input_tokens = _tokens(usage["prompt_tokens"])
    output_tokens = _tokens(usage.get("completion_tokens"))
    # Gemini bills thinking as output, but shows it only in the total.
    hidden_tokens = max(_tokens(usage.get("total_tokens")) - input_tokens - output_tokens, 0)
    of_input = usage.get("prompt_tokens_details") or {}
    of_output = usage.get("completion_tokens_details") or usage
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens + hidden_tokens,
        cached_input_tokens=_tokens(of_input.get("cached_tokens")),
        cache_write_tokens=_tokens(of_input.get("cache_write_tokens")),
        reasoning_tokens=_tokens(of_output.get("reasoning_tokens")) or hidden_tokens,
        reported_usd=_reported_usd(usage),
    )


def _reported_usd(usage: dict[str, Any]) -> Decimal | None:
    parts: list[Any] = [usage.get("cost")]
    if usage.get("is_byok"):
        # With the user's own key at the provider, `cost` is only OpenRouter's fee.
        parts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    amounts = [Decimal(p) for p in parts if type(p) in (int, Decimal) and 0 <= p < _MOST_USD]
    return sum(amounts, Decimal(0)) if len(amounts) == len(parts) else None

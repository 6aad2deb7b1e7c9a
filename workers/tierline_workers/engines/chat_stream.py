"""Reads a chat completion, streamed or whole. Servers' replies are not validated by the SDK."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import uuid4

from tierline.steps.engine import ModelAnswer, Timing, ToolCall, Usage
from tierline_workers.models.confidence import ConfidenceMeter

OnText = Callable[[str], None]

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


def sse_data(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each `data:` line. Split as bytes: a text splitter would also break at U+2028 in JSON."""
    pending = b""
    for piece in pieces:
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()
    if pending.startswith(b"data:"):
        yield pending[5:].strip()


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
        self._calls: dict[Any, dict[str, str]] = {}
        self._usage: Usage | None = None
        self._model: str | None = None
        self._service_tier: str | None = None
        self._reasoning_bytes = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.first_token_at_s or self.finish_reason or self._usage)

    def add(self, data: bytes) -> None:
        """Raises ValueError for what is not a chunk."""
        try:
            chunk = _decode(data.decode(errors="replace"))
            self.error = chunk.get("error") or self.error
            if chunk.get("object") == "error":
                self.error = chunk
            self._service_tier = str(chunk.get("service_tier") or "") or self._service_tier
            self._model = str(chunk.get("model") or "") or self._model
            self._usage = _read_usage(chunk.get("usage")) or self._usage
            self._add_server_times(chunk)
            for choice in (chunk.get("choices") or [])[:1]:
                self.error = choice.get("error") or self.error
                self._add_delta(choice.get("delta") or choice.get("message") or {})
                # Tokens that come with no text are reasoning, or a call.
                if self._meter and (text := self._text[-1]):
                    _measure(self._meter, text, choice.get("logprobs"))
                if reason := choice.get("finish_reason"):
                    self.finish_reason = _FINISH_REASONS.get(reason.lower(), reason.lower())
        except (AttributeError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if self.finish_reason not in _KNOWN_ENDINGS and not self.error:
            self.error = f"it ended the answer with '{self.finish_reason}'"

    def answer(self, timing: Timing) -> ModelAnswer:
        calls: list[ToolCall] = []
        for call in self._calls.values():
            # Some servers give no id, or the same one to every call.
            is_usable = len(call["id"]) > 1 and all(call["id"] != other.id for other in calls)
            call_id = call["id"] if is_usable else f"call_{uuid4().hex[:24]}"
            calls.append(
                ToolCall(id=call_id, name=call["name"], arguments=_whole(call["arguments"]))
            )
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

    def _add_delta(self, delta: dict[str, Any]) -> None:
        content = delta.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text") or "" for part in content)
        self._text.append("" + content)
        if content and self._on_text:
            self._on_text(content)
        reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        self._reasoning_bytes += len(str(reasoning).encode(errors="replace"))
        if refusal := delta.get("refusal"):
            self._refusal.append("" + refusal)
        for piece in delta.get("tool_calls") or []:
            self._add_call(piece)
        if self.first_token_at_s is None and any(v for k, v in delta.items() if k != "role"):
            self.first_token_at_s = time.perf_counter()

    def _add_call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        index = piece.get("index")
        if index is None:
            # Without an index, a name opens a call and anything else continues the last.
            index = len(self._calls) - (0 if function.get("name") else 1)
        call = self._calls.setdefault(index, {"id": "", "name": "", "arguments": ""})
        call["id"] = str(piece.get("id") or call["id"])
        call["name"] = str(function.get("name") or call["name"])
        arguments = function.get("arguments") or ""
        is_text = isinstance(arguments, str)
        call["arguments"] += arguments if is_text else json.dumps(arguments, default=float)

    def _add_server_times(self, chunk: dict[str, Any]) -> None:
        if metrics := chunk.get("metrics"):
            self.server_queue_ms = float(metrics.get("queue_time_ms") or 0)
            parts = [metrics.get("time_to_first_token_ms"), metrics.get("generation_time_ms")]
        elif timings := chunk.get("timings"):
            parts = [timings.get("prompt_ms"), timings.get("predicted_ms")]
        else:
            return
        if any(part is not None for part in parts):
            self.server_work_ms = sum(float(part or 0) for part in parts)


def _measure(meter: ConfidenceMeter, text: str, logprobs: Any) -> None:
    steps: list[tuple[str, dict[str, float]]] = []
    # Odd logprobs cost the confidence, never the answer.
    with suppress(TypeError, KeyError, AttributeError, ValueError):
        steps = [("" + entry["token"], _odds(entry)) for entry in logprobs["content"]]
    written = "".join(piece for piece, _ in steps)
    # A server that holds text back sends it with the last token's logprobs only.
    if text.endswith(written):
        meter.add_unmeasured(text.removesuffix(written))
    for piece, odds in steps:
        meter.add(piece, odds.copy)


def _odds(entry: dict[str, Any]) -> dict[str, float]:
    tokens = [*(entry.get("top_logprobs") or []), entry]
    return {"" + each["token"]: math.exp(min(0.0, float(each["logprob"]))) for each in tokens}


def _whole(text: str) -> str:
    """Joins a character whose two UTF-16 halves came in two chunks; a lone half is replaced."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def _read_usage(usage: Any) -> Usage | None:
    if not usage or usage.get("prompt_tokens") is None:
        return None
    if usage.get("completion_tokens") is None and usage.get("total_tokens") is None:
        return None
    input_tokens = usage["prompt_tokens"]
    output_tokens = usage.get("completion_tokens") or 0
    # Gemini bills thinking as output, but shows it only in the total.
    hidden_tokens = max((usage.get("total_tokens") or 0) - input_tokens - output_tokens, 0)
    of_input = usage.get("prompt_tokens_details") or {}
    of_output = usage.get("completion_tokens_details") or usage
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens + hidden_tokens,
        cached_input_tokens=of_input.get("cached_tokens") or 0,
        cache_write_tokens=of_input.get("cache_write_tokens") or 0,
        reasoning_tokens=of_output.get("reasoning_tokens") or hidden_tokens,
        reported_usd=_reported_usd(usage),
    )


def _reported_usd(usage: dict[str, Any]) -> Decimal | None:
    parts = [usage.get("cost")]
    if usage.get("is_byok"):
        # With the user's own key at the provider, `cost` is only OpenRouter's fee.
        parts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    amounts = [Decimal(part) for part in parts if isinstance(part, int | Decimal) and part >= 0]
    return sum(amounts, Decimal(0)) if len(amounts) == len(parts) else None

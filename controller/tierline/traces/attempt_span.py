"""An attempt's span under the GenAI conventions, and the spans that are made inside it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan

from tierline.base.errors import one_line
from tierline.base.secrets import hide_within
from tierline.steps.attempts import Attempt, Settlement
from tierline.steps.step import Step, StepEnd
from tierline.traces.attributes import AttributeSorter
from tierline.traces.tool_spans import gathering_under
from tierline.traces.tracer import columns_of, tracer
from tierline.wire.model import Message

log = logging.getLogger(__name__)

_USAGE = frozenset(
    {"gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"}
)


class AttemptSpan:
    def __init__(self, parent: Context, step: Step, attempt: Attempt) -> None:
        self._step, self._attempt = step, attempt
        self._inner: list[ReadableSpan] = []
        is_model = step.kind == "model"
        operation = "chat" if is_model else "execute_tool"
        self.name = f"{operation} {attempt.model if is_model else step.place.name}"
        kind = trace.SpanKind.CLIENT if is_model or attempt.is_remote else trace.SpanKind.INTERNAL
        self._span = tracer.start_span(self.name, context=parent, kind=kind)
        self.span_id = trace.format_span_id(self._span.get_span_context().span_id)
        request = attempt.request
        # Kept beside the span, which has no exporter: the SDK's checks took 2% of a step.
        self._attributes = _given(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": attempt.provider,
                "gen_ai.request.model": attempt.model,
                "gen_ai.request.max_tokens": request and request.max_output_tokens,
                "gen_ai.tool.name": None if is_model else step.place.name,
                "server.address": attempt.provider if attempt.is_remote else None,
                "cloud.region": attempt.region,
                "tierline.step": step.place.path,
                "tierline.tier": attempt.tier,
            }
        )

    @contextmanager
    def as_current(self) -> Iterator[None]:
        with trace.use_span(self._span, record_exception=False, set_status_on_exception=False):
            if self._step.kind == "model":
                yield
            else:
                with gathering_under(self._span) as self._inner:
                    yield

    def end(
        self, settlement: Settlement, end: StepEnd | None, sorter: AttributeSorter
    ) -> dict[str, Any]:
        """Columns of `tierline.spans`, with those of the spans under it as `inner`."""
        usage = settlement.charge.usage if settlement.charge else None
        timing, answer = settlement.timing, settlement.answer
        self._attributes |= _given(
            {
                "gen_ai.usage.input_tokens": usage and usage.input_tokens,
                "gen_ai.usage.output_tokens": usage and usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage and usage.cached_input_tokens,
                "gen_ai.usage.cache_creation.input_tokens": usage and usage.cache_write_tokens,
                "gen_ai.usage.reasoning.output_tokens": usage and usage.reasoning_tokens,
                "gen_ai.response.model": (settlement.tier_identity or {}).get("weights"),
                "gen_ai.response.finish_reasons": answer and [answer.get("finish_reason", "stop")],
                "gen_ai.response.time_to_first_chunk": timing.first_token_ms
                and timing.first_token_ms / 1000,
                "http.request.body.size": timing.bytes_sent,
                "error.type": settlement.error_code,
                "tierline.attempt.state": settlement.state,
                **{
                    f"tierline.{part}_ms": round(getattr(timing, f"{part}_ms"), 3) or None
                    for part in ("queue", "network", "inference", "tool")
                },
            }
        )
        failed = settlement.state == "failed"
        self._span.set_status(trace.StatusCode.ERROR if failed else trace.StatusCode.OK)
        self._span.end()
        columns = columns_of(self._span)
        return columns | {
            "attributes": columns["attributes"] | self._attributes,
            "content": hide_within(self._content(answer, end)) if sorter.keeps_content else None,
            "inner": [*settlement.inner_spans, *self._users_spans(sorter)],
        }

    @property
    def has_called_a_model(self) -> bool:
        """Whether a tool's own code did, as far as its instrumentation tells."""
        return any(not _USAGE.isdisjoint(span.attributes or ()) for span in self._inner)

    def _users_spans(self, sorter: AttributeSorter) -> list[dict[str, Any]]:
        """The SDK takes any value, and one that cannot be stored must not fail the tool."""
        stored = {}
        for span in self._inner:
            try:
                columns = hide_within(columns_of(span))
                columns["attributes"], columns["content"] = sorter.sort(columns["attributes"])
                json.dumps(columns)
                stored[columns["span_id"]] = columns
            except Exception as error:
                log.warning("a span in '%s' was not stored: %s", self.name, one_line(error))
        stored.pop(self.span_id, None)
        return list(stored.values())

    def _content(self, answer: Any, end: StepEnd | None) -> dict[str, str]:
        if request := self._attempt.request:
            asked = [{"role": each["role"], "parts": _parts(each)} for each in request.messages]
            said = {"gen_ai.input.messages": asked}
            if answer:
                said["gen_ai.output.messages"] = [_output_message(answer)]
            return {name: json.dumps(value, ensure_ascii=False) for name, value in said.items()}
        content = {"gen_ai.tool.call.arguments": json.dumps(self._step.request)}
        if end and not end.error:
            content["gen_ai.tool.call.result"] = json.dumps(end.result)
        return content


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _output_message(answer: dict[str, Any]) -> dict[str, Any]:
    calls = [{"id": call["id"], "function": call} for call in answer.get("tool_calls", [])]
    parts = _parts({"role": "assistant", "content": answer.get("text"), "tool_calls": calls})
    reason = answer.get("finish_reason", "stop").replace("tool_calls", "tool_call")
    return {"role": "assistant", "parts": parts, "finish_reason": reason}


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    if message["role"] == "tool":
        return [
            {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": content}
        ]
    pieces = [{"text": content}] if isinstance(content, str) and content else content or []
    parts = [
        # An image's data would dwarf the rest.
        {"type": "text", "content": piece["text"]}
        if "text" in piece
        else {"type": piece.get("type")}
        for piece in pieces
        if isinstance(piece, dict)
    ]
    for call in message.get("tool_calls") or []:
        function = call.get("function", {})
        named = {name: function.get(name) for name in ("name", "arguments")}
        parts.append({"type": "tool_call", "id": call.get("id"), **named})
    return parts

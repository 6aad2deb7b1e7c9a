"""Tierline's own tracer. It has no exporter: its spans are stored with what they cost."""

from datetime import UTC, datetime
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tierline.traces.context import context_from

_ids = RandomIdGenerator()
# Our own provider, so that a user's sampler or exporter cannot drop a span that bears cost.
_provider = TracerProvider(
    sampler=ALWAYS_ON, shutdown_on_exit=False, span_limits=SpanLimits(max_span_attributes=128)
)
# OTEL_SDK_DISABLED is meant for a user's telemetry, and these spans are part of the books.
_provider._disabled = False
tracer = _provider.get_tracer("tierline")


def new_root(traceparent: str | None = None, tracestate: str | None = None) -> dict[str, Any]:
    """The ids of a task's span, as columns of `tierline.tasks`."""
    parent = trace.get_current_span(context_from(traceparent, tracestate)).get_span_context()
    return {
        "trace_id": trace.format_trace_id(parent.trace_id or _ids.generate_trace_id()),
        "span_id": trace.format_span_id(_ids.generate_span_id()),
        "parent_span_id": trace.format_span_id(parent.span_id) if parent.is_valid else None,
        "trace_state": parent.trace_state.to_header() or None,
    }


def columns_of(ended: trace.Span | ReadableSpan) -> dict[str, Any]:
    """A finished span, as columns of `tierline.spans`."""
    span = cast(ReadableSpan, ended)
    assert span.context and span.start_time is not None and span.end_time is not None
    return {
        "span_id": trace.format_span_id(span.context.span_id),
        "parent_span_id": span.parent and trace.format_span_id(span.parent.span_id),
        "name": str(span.name),
        "kind": span.kind.name,
        "status": span.status.status_code.name,
        "started_at": datetime.fromtimestamp(span.start_time / 1e9, UTC).isoformat(),
        "ended_at": datetime.fromtimestamp(span.end_time / 1e9, UTC).isoformat(),
        "attributes": dict(span.attributes or {}),
    }

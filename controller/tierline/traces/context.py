"""W3C trace context, as it comes with a submission and goes on with each call."""

from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# Not the global propagator, which would also send a user's baggage to model servers.
_W3C = TraceContextTextMapPropagator()


def current_headers() -> dict[str, str]:
    """`traceparent` and `tracestate` for the span in progress; none outside a span."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


def context_from(traceparent: str | None, tracestate: str | None = None) -> Context:
    """A malformed header starts a new trace, as the specification says."""
    given = {"traceparent": traceparent, "tracestate": tracestate}
    return _W3C.extract({name: text for name, text in given.items() if text}, Context())

"""Spans of our own making, and ways to send them."""

import itertools
import json

from tierline.ingest.booking import Bookings
from tierline.ingest.delivery import Delivery
from tierline.ingest.otlp_json import read_request
from tierline.traces.otlp_request import _pairs

# 2026-03-02 10:00 UTC
START_NS = 1_772_445_600 * 10**9
_numbers = itertools.count(1)


class Trace:
    def __init__(self, trace_id=None, **resource):
        self.id = trace_id or f"{next(_numbers):032x}"
        self.resource = {"service.name": "desk"} | resource
        self.spans = []

    def span(self, parent=None, ms=(0, 1000), attributes=None, scope="lib", resource=None, **more):
        """`parent` is a span, or a span's id."""
        span = {
            "traceId": self.id,
            "spanId": f"{next(_numbers):016x}",
            "parentSpanId": parent["spanId"] if isinstance(parent, dict) else parent or "",
            "name": "span",
            "startTimeUnixNano": str(START_NS + round(ms[0] * 10**6)),
            "endTimeUnixNano": str(START_NS + round(ms[1] * 10**6)),
            "attributes": attributes or {},
            "scope": scope,
            "resource": resource or self.resource,
        } | more
        self.spans.append(span)
        return span

    def chat(self, parent=None, ms=(0, 1000), tokens=(1000, 100), model="big", said=None, **more):
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
        return self.span(parent, ms, attributes | usage(tokens) | (said or {}), **more)

    def agent(self, parent=None, ms=(0, 1000), tokens=None, said=None, **more):
        attributes = {"gen_ai.operation.name": "invoke_agent"}
        return self.span(parent, ms, attributes | usage(tokens) | (said or {}), **more)

    def tool(self, parent=None, ms=(0, 1000), **more):
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "look_up"}
        return self.span(parent, ms, attributes, **more)


def usage(tokens):
    names = ("input_tokens", "output_tokens", "cache_read.input_tokens")
    return {f"gen_ai.usage.{name}": n for name, n in zip(names, tokens or (), strict=False)}


def _json_pairs(attributes):
    def value(given):
        if isinstance(given, dict):
            return given
        kinds = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
        return {kinds[type(given)]: str(given) if type(given) is int else given}

    return [{"key": name, "value": value(given)} for name, given in attributes.items()]


def as_request(spans):
    def own_fields(span):
        fields = {name: value for name, value in span.items() if name not in ("scope", "resource")}
        return fields | {"attributes": _json_pairs(span["attributes"])}

    return {
        "resourceSpans": [
            {
                "resource": {"attributes": _json_pairs(span["resource"])},
                "scopeSpans": [{"scope": {"name": span["scope"]}, "spans": [own_fields(span)]}],
            }
            for span in spans
        ]
    }


def as_protobuf(spans):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    request = ExportTraceServiceRequest()
    for span in spans:
        of_resource = request.resource_spans.add(resource={"attributes": _pairs(span["resource"])})
        of_resource.scope_spans.add(scope={"name": span["scope"]}).spans.add(
            trace_id=bytes.fromhex(span["traceId"]),
            span_id=bytes.fromhex(span["spanId"]),
            parent_span_id=bytes.fromhex(span["parentSpanId"]),
            name=span["name"],
            start_time_unix_nano=int(span["startTimeUnixNano"]),
            end_time_unix_nano=int(span["endTimeUnixNano"]),
            attributes=_pairs(span["attributes"]),
        )
    return request


def send(books, spans):
    delivery = Delivery()
    read_request(json.loads(json.dumps(as_request(spans))), delivery)
    assert not delivery.rejected, delivery.problem
    return Bookings(books.database, books.config).book(delivery)


def task_of(books, key):
    [task] = books.sql(
        "SELECT * FROM finance.tasks JOIN finance.task_latency USING (task_id) WHERE key = %s", key
    )
    return task


def calls_of(books, key):
    return books.sql(
        "SELECT * FROM tierline.standing_charges(jsonb_build_array(%s::text)) "
        "ORDER BY incurred_at, span_id",
        str(task_of(books, key)["task_id"]),
    )

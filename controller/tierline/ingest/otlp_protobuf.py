"""Reads OTLP's binary encoding."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from tierline.base.errors import InvalidRequest
from tierline.ingest.delivery import DEEPEST_VALUE, Delivery

_NESTED = {"array_value": "ArrayValue", "kvlist_value": "KeyValueList"}


def read_protobuf(body: bytes, into: Delivery) -> None:
    try:
        # An export request has the same fields.
        request = _message_type("trace.v1.TracesData").FromString(body)
    except DecodeError:
        raise InvalidRequest(
            "it is not an ExportTraceServiceRequest in protobuf; check the content type"
        ) from None
    for of_resource in request.resource_spans:
        resource = _pairs(of_resource.resource.attributes, 0)
        for of_scope in of_resource.scope_spans:
            scope = of_scope.scope.name.decode(errors="replace")
            for span in of_scope.spans:
                into.add(
                    (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()),
                    span.name.decode(errors="replace"),
                    span.kind,
                    span.status.code,
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    _attributes(span.attributes),
                    resource,
                    scope,
                    span.status.message.decode(errors="replace"),
                )


def _attributes(encoded: Iterable[bytes]) -> dict[str, Any]:
    return dict([_known_pair(pair) if len(pair) < 100 else _pair(pair) for pair in encoded])


def _pair(encoded: bytes) -> tuple[str, Any]:
    try:
        pair = _message_type("common.v1.KeyValue").FromString(encoded)
    except DecodeError:
        return "", None
    return pair.key.decode("utf-8", "replace"), _value(pair.value, 0)


# Most attributes are the same from span to span.
_known_pair = lru_cache(maxsize=16_384)(_pair)


def _pairs(pairs: Iterable[Any], depth: int) -> dict[str, Any]:
    return {pair.key.decode("utf-8", "replace"): _value(pair.value, depth) for pair in pairs}


def _value(value: Any, depth: int) -> Any:
    which = value.WhichOneof("value")
    if which == "string_value":
        return value.string_value.decode("utf-8", "replace")
    if which not in _NESTED:
        return which and getattr(value, which)
    if depth >= DEEPEST_VALUE:
        return None
    try:
        inner = _message_type(f"common.v1.{_NESTED[which]}").FromString(getattr(value, which))
    except DecodeError:
        return None
    if which == "array_value":
        return [_value(item, depth + 1) for item in inner.values]
    return _pairs(inner.values, depth + 1)


@cache
def _message_type(name: str) -> Any:
    found = _lenient_pool().FindMessageTypeByName(f"opentelemetry.proto.{name}")
    return message_factory.GetMessageClass(found)


@cache
def _lenient_pool() -> Any:
    """OTLP's messages, with text, spans' attributes and nested values left as bytes.

    The stock ones refuse a whole request for one string cut in mid-character, or one deep value,
    where we promise U+FFFD and null. Bytes also let a repeated attribute be read from a cache.
    """
    pool = descriptor_pool.DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for outer in file.message_type:
            for field in (f for message in (outer, *outer.nested_type) for f in message.field):
                is_attribute = outer.name == "Span" and field.name == "attributes"
                if field.type == field.TYPE_STRING or field.name in _NESTED or is_attribute:
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.Add(file)
    return pool

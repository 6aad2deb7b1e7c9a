"""Refuses an OTLP export that would take far more memory than its bytes suggest.

protobuf has no limit on the number of fields, and builds them all before any can be counted: 60 KB
of gzip can be 30 million empty spans, and gigabytes. So they are counted on the wire first.
"""

from functools import cache
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from tierline.ingest.delivery import TooLarge

MAX_SPANS = 100_000
MAX_FIELDS = 3_000_000
# A field takes two bytes at least, so a smaller body does no harm and is spared the walk.
_HARMLESS_BYTES = 2 * 2**20
_FIXED_BYTES = {1: 8, 5: 4}
_FIX = "send smaller batches"


def require_few_spans(count: int) -> None:
    if count > MAX_SPANS:
        raise TooLarge(f"it has over {MAX_SPANS:,} spans; {_FIX}")


def require_few_fields(body: bytes, *, is_protobuf: bool) -> None:
    if len(body) <= _HARMLESS_BYTES:
        return
    if (_count_protobuf(body) if is_protobuf else sum(map(body.count, b"[{,"))) > MAX_FIELDS:
        raise TooLarge(f"it has over {MAX_FIELDS:,} fields; {_FIX}")


def _count_protobuf(body: bytes) -> int:
    """Stops once past the limit. What is damaged is skipped, and left for the reader to name."""
    count = spans = 0
    waiting: list[tuple[Any, int, int]] = [(TracesData.DESCRIPTOR, 0, len(body))]
    while waiting and count <= MAX_FIELDS:
        message, at, end = waiting.pop()
        inner = _inner_messages(message)
        while at < end and count <= MAX_FIELDS:
            count += 1
            tag, at = _varint(body, at, end)
            if tag & 7 == 0:
                at = _varint(body, at, end)[1]
            elif tag & 7 == 2:
                size, at = _varint(body, at, end)
                if inner.get(tag >> 3) is Span.DESCRIPTOR:
                    require_few_spans(spans := spans + 1)
                if size and tag >> 3 in inner:
                    # The rest of this message waits, so the list grows only with depth.
                    stop = min(at + size, end)
                    waiting += [(message, stop, end), (inner[tag >> 3], at, stop)]
                    break
                at += size
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)
    return count


def _varint(body: bytes, at: int, end: int) -> tuple[int, int]:
    if at < end and body[at] < 128:
        return body[at], at + 1
    value = 0
    for shift, byte in enumerate(body[at : min(at + 10, end)]):
        value |= (byte & 127) << 7 * shift
        if byte < 128:
            return value, at + shift + 1
    return 0, end


@cache
def _inner_messages(message: Any) -> dict[int, Any]:
    return {field.number: field.message_type for field in message.fields if field.message_type}

"""Reads the files that collectors and trace stores save."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tierline.base.errors import InvalidRequest
from tierline.ingest.delivery import Delivery, gunzip
from tierline.ingest.otlp_json import RESOURCE_KEYS, json_documents, read_request
from tierline.ingest.otlp_protobuf import read_protobuf

_MOST_UNPACKED_BYTES = 2**30
# A collector writes these to the same file.
_OTHER_SIGNALS = ("resourceMetrics", "resourceLogs")


def read_file(path: Path) -> Delivery:
    """`-` is standard input."""
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}; check the path") from None
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gunzip(content, _MOST_UNPACKED_BYTES)
        delivery = _read(content)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    if not (delivery.spans or delivery.rejected):
        raise InvalidRequest(f"{path}: it has no spans; export traces as OTLP")
    return delivery


def _read(content: bytes) -> Delivery:
    start = content[:4096].decode(json.detect_encoding(content), "replace").lstrip("\ufeff \t\r\n")
    looks_like_json = start[:1] in ("{", "[")
    # Protobuf starts with a line feed, and its next byte may happen to be a bracket.
    if content.startswith(b"\n") or not looks_like_json:
        delivery = Delivery()
        try:
            for message in _messages(content):
                read_protobuf(message, delivery)
            if delivery.spans or not looks_like_json:
                return delivery
        except InvalidRequest:
            if not looks_like_json:
                raise InvalidRequest(
                    "it is neither JSON nor whole OTLP protobuf; export traces as OTLP"
                ) from None
    delivery = Delivery()
    for document in json_documents(content):
        for request in document if isinstance(document, list) else [document]:
            read_request(_unwrapped(request), delivery)
    return delivery


def _messages(content: bytes) -> Iterator[bytes]:
    """A collector's file exporter puts each message's length before it."""
    if content.startswith(b"\n"):
        yield content
        return
    start = 0
    while start < len(content):
        end = start + 4 + int.from_bytes(content[start : start + 4])
        if end > len(content):
            raise InvalidRequest("it is cut short")
        yield content[start + 4 : end]
        start = end


def _unwrapped(request: Any) -> Any:
    if isinstance(request, dict):
        # The query APIs of Tempo and Jaeger.
        request = request.get("trace") or request.get("result") or request
    if isinstance(request, dict) and (
        not request or any(key in request for key in (*RESOURCE_KEYS, *_OTHER_SIGNALS))
    ):
        return request
    raise InvalidRequest("it has no `resourceSpans` or `batches`; export traces as OTLP")

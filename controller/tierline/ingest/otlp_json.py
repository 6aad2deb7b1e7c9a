"""Reads OTLP's JSON encoding, also as tools that do not keep to it write it."""

import base64
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tierline.base.errors import InvalidRequest
from tierline.base.text import storable
from tierline.ingest.delivery import DEEPEST_VALUE, KINDS, STATUSES, Delivery

RESOURCE_KEYS = ("resourceSpans", "resource_spans", "batches")
# OTLP has dropped the last, but the traces that people export from Tempo still have it.
_SCOPE_KEYS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_DEEPEST_JSON = 100
_BRACKET_OR_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[][{}]', re.S)
_SPACE = re.compile(r"[\s\ufeff]*")
_HEX = re.compile("[0-9a-fA-F]+")
# Python refuses to convert thousands of digits.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 99 else None)


def json_documents(content: bytes) -> Iterator[Any]:
    """One, or several in a row as in JSON Lines."""
    text = content.decode(json.detect_encoding(content), "replace")
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            try:
                document, end = _DECODER.raw_decode(text, start)
            except RecursionError:
                text = text[:start] + _without_depths(text[start:])
                document, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidRequest(
                f"it is not JSON ({error.msg.removesuffix(' at')}, at line {error.lineno}, "
                f"column {error.colno}); export it again"
            ) from None
        yield document


def _without_depths(text: str) -> str:
    kept, since, depth = [], 0, 0
    for token in _BRACKET_OR_STRING.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == _DEEPEST_JSON:
                kept += [text[since : token.start()], "null"]
                since = len(text)
        elif token[0] in ("]", "}"):
            if depth == _DEEPEST_JSON:
                since = token.end()
            depth -= 1
    return "".join(kept) + text[since:]


def read_request(request: Any, into: Delivery) -> None:
    for of_resource in _list(request, *RESOURCE_KEYS):
        scopes = _list(of_resource, *_SCOPE_KEYS)
        resource = _pairs(_object(of_resource.get("resource")).get("attributes"), 0)
        for of_scope in scopes:
            spans = _list(of_scope, "spans")
            scope = _object(_first(of_scope, "scope", "instrumentationLibrary")).get("name")
            for span in spans:
                _read_span(_object(span), resource, _text(scope), into)


def _read_span(span: dict[str, Any], resource: dict[str, Any], scope: str, into: Delivery) -> None:
    trace_id = _first(span, "traceId", "trace_id")
    # A span id of 16 digits could be either, but a trace id in decimal is too long for hex.
    is_decimal = isinstance(trace_id, str) and len(trace_id) > 32 and trace_id.isdecimal()
    into.add(
        (
            _hex_id(trace_id, 32, is_decimal),
            _hex_id(_first(span, "spanId", "span_id"), 16, is_decimal),
            _hex_id(_first(span, "parentSpanId", "parent_span_id"), 16, is_decimal),
        ),
        _text(span.get("name")),
        _enum(span.get("kind"), KINDS),
        _enum(_object(span.get("status")).get("code"), STATUSES),
        _integer(_first(span, "startTimeUnixNano", "start_time_unix_nano")) or 0,
        _integer(_first(span, "endTimeUnixNano", "end_time_unix_nano")) or 0,
        _pairs(span.get("attributes"), 0),
        resource,
        scope,
        _text(_object(span.get("status")).get("message")),
    )


def _hex_id(given: Any, digits: int, is_decimal: bool) -> str:
    """Empty if it is no id."""
    try:
        if type(given) is int or (is_decimal and isinstance(given, str)):
            return f"{int(given):0{digits}x}" if int(given) > 0 else ""
        if _HEX.fullmatch(given):
            # Tempo and Jaeger leave out leading zeros, and old trace ids had half the length.
            return str(given).lower().zfill(digits) if len(given) >= digits // 2 else ""
        return base64.b64decode(given + "=" * (-len(given) % 4), b"-_", validate=True).hex()
    except (TypeError, ValueError):
        return ""


def _enum(given: Any, names: tuple[str, ...]) -> int:
    name = given.upper().rpartition("_")[2] if isinstance(given, str) else None
    return names.index(name) if name in names else _integer(given) or 0


def _integer(given: Any) -> int | None:
    if type(given) is int:
        return given
    try:
        number = Decimal(given.strip() if isinstance(given, str) else given)
        return int(number) if number.adjusted() < 99 and number == int(number) else None
    except (TypeError, ValueError, ArithmeticError):
        return None


def _pairs(pairs: Any, depth: int) -> dict[str, Any]:
    listed = map(_object, pairs) if isinstance(pairs, list) else ()
    return {_text(pair.get("key")): _value(pair.get("value"), depth) for pair in listed}


def _value(value: Any, depth: int) -> Any:
    for which, given in _object(value).items():
        if given is None or depth > DEEPEST_VALUE:
            continue
        match which:
            case "stringValue" | "string_value" | "bytesValue" | "bytes_value":
                return _text(given)
            case "intValue" | "int_value":
                return _integer(given)
            case "boolValue" | "bool_value":
                return given in (True, "true")
            case "doubleValue" | "double_value":
                try:
                    return float(given)
                except (TypeError, ValueError):
                    return None
            case "arrayValue" | "array_value":
                items = _object(given).get("values")
                return [_value(v, depth + 1) for v in items] if isinstance(items, list) else []
            case "kvlistValue" | "kvlist_value":
                return _pairs(_object(given).get("values"), depth + 1)
    return None


def _text(given: Any) -> str:
    if isinstance(given, str):
        return given if given.isascii() else storable(given)
    return str(given) if isinstance(given, int | float) else ""


def _object(given: Any) -> dict[str, Any]:
    return given if isinstance(given, dict) else {}


def _first(given: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := given.get(key)) is not None:
            return value
    return None


def _list(given: Any, *keys: str) -> list[Any]:
    listed = _first(given, *keys) if isinstance(given, dict) else False
    if not isinstance(listed, list | None):
        raise InvalidRequest(f"it is not OTLP; it needs an object whose `{keys[0]}` is a list")
    return listed or []

"""Books the traces in files that collectors and trace stores save, and says what they came to."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from tierline.base.errors import InvalidRequest
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.ingest.booking import Bookings
from tierline.ingest.delivery import Delivery, gunzip
from tierline.ingest.otlp_json import RESOURCE_KEYS, json_documents, read_request
from tierline.ingest.otlp_protobuf import read_protobuf
from tierline.ingest.prices import NO_PRICE, NO_USAGE
from tierline.ledger.bookkeeping import fold_changes

_MOST_UNPACKED_BYTES = 2**30
# A collector writes these to the same file.
_OTHER_SIGNALS = ("resourceMetrics", "resourceLogs")
_SHORT = {NO_PRICE: "no price", NO_USAGE: "no usage"}
_TASKS = """
    SELECT DISTINCT task_id FROM tierline.outside_traces
    WHERE trace_id = ANY (:ids) AND task_id IS NOT NULL
"""
_CALLS = f"""
    SELECT model, basis, doubt, input_tokens IS NOT NULL AS has_usage,
           count(*) FILTER (WHERE kind <> 'tool') AS calls, count(*) AS charges,
           coalesce(sum(input_tokens), 0) AS input_tokens,
           coalesce(sum(cached_input_tokens), 0) AS cached_input_tokens,
           coalesce(sum(output_tokens), 0) AS output_tokens, coalesce(sum(cost_usd), 0) AS cost_usd
    FROM tierline.standing_charges((SELECT jsonb_agg(task_id) FROM ({_TASKS}) tasks))
    WHERE trace_id = ANY (:ids) GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
"""


def import_traces(
    database: Database, config: Config, files: Sequence[Path], defaults: Mapping[str, str]
) -> dict[str, Any]:
    """A bad file is named in `problems`, and stops no other."""
    bookings = Bookings(database, config)
    counts = {"spans": 0, "new_spans": 0, "rejected_spans": 0}
    trace_ids: set[str] = set()
    problems = []
    for path in files:
        try:
            delivery = _read_file(path)
        except InvalidRequest as error:
            problems.append(str(error))
            continue
        counts["spans"] += len(delivery.spans)
        counts["new_spans"] += bookings.book(delivery, defaults)
        counts["rejected_spans"] += delivery.rejected
        trace_ids.update(span.trace_id for span in delivery.spans)
        if delivery.rejected:
            problems.append(f"{path}: {delivery.problem} ({delivery.rejected:,} rejected in all)")
    fold_changes(database)
    return counts | _totals(database, list(trace_ids)) | {"problems": problems}


def _read_file(path: Path) -> Delivery:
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


def _totals(database: Database, trace_ids: list[str]) -> dict[str, Any]:
    lines = database.rows(_CALLS, ids=trace_ids)
    counts = ("calls", "input_tokens", "cached_input_tokens", "output_tokens")
    usd = sum((line["cost_usd"] for line in lines), Decimal(0))
    return {
        "tasks": database.value(f"SELECT count(*) FROM ({_TASKS}) tasks", ids=trace_ids),
        **{name: int(sum(line[name] for line in lines)) for name in counts},
        "cost_usd": Decimal(f"{usd.normalize():f}"),
        "unpriced": [
            {
                "model": line["model"],
                "calls": line["charges"],
                "why": _SHORT.get(line["doubt"], line["doubt"])
                or ("no price" if line["has_usage"] else "no usage"),
            }
            for line in lines
            if line["basis"] == "unpriced"
        ],
        "estimated": [
            {
                "model": line["model"],
                "calls": line["charges"],
                "cost_usd": Decimal(f"{line['cost_usd'].normalize():f}"),
                "why": line["doubt"],
            }
            for line in lines
            if line["basis"] == "estimated"
        ],
    }

"""Spans as they were sent, whatever the encoding."""

import gzip
import io
import time
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tierline.base.errors import InvalidRequest

KINDS = ("INTERNAL", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")
STATUSES = ("UNSET", "OK", "ERROR")
DEEPEST_VALUE = 16

_YEAR_NS = 366 * 86_400 * 10**9
_YEAR_2000_NS = 946_684_800 * 10**9


class TooLarge(InvalidRequest):
    pass


class Span(NamedTuple):
    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    kind: str
    status: str
    start_us: int
    end_us: int
    attributes: dict[str, Any]
    resource: dict[str, Any]
    scope: str
    status_message: str = ""
    """It may quote a prompt, so it is read and never stored."""


@dataclass
class Delivery:
    spans: list[Span] = field(default_factory=list)
    rejected: int = 0
    problem: str = ""
    """Why the first rejected span was."""
    _latest_ns: int = field(default_factory=lambda: time.time_ns() + _YEAR_NS)

    def add(
        self,
        ids: tuple[str, str, str],
        name: str,
        kind: int,
        status: int,
        start_ns: int,
        end_ns: int,
        attributes: dict[str, Any],
        resource: dict[str, Any],
        scope: str,
        status_message: str,
    ) -> None:
        """`ids` are the trace's, the span's and its parent's, in hex."""
        trace_id, span_id, parent_id = ids
        if len(trace_id) != 32 or not trace_id.strip("0"):
            return self.reject(name, "its trace id is not 16 bytes, or is all zeros")
        if len(span_id) != 16 or not span_id.strip("0"):
            return self.reject(name, "its span id is not 8 bytes, or is all zeros")
        if not (_YEAR_2000_NS <= start_ns < self._latest_ns and end_ns - start_ns < _YEAR_NS):
            return self.reject(name, "its times are not nanoseconds since 1970, or are far off")
        has_parent = len(parent_id) == 16 and parent_id.strip("0") and parent_id != span_id
        self.spans.append(
            Span(
                trace_id,
                span_id,
                parent_id if has_parent else None,
                name[:256],
                KINDS[kind if 0 <= kind < len(KINDS) else 0],
                STATUSES[status if 0 <= status < len(STATUSES) else 0],
                start_ns // 1000,
                # A clock that was set back can end a span before its start.
                max(start_ns, end_ns) // 1000,
                attributes,
                resource,
                scope,
                status_message[:1000],
            )
        )

    def reject(self, name: object, why: str) -> None:
        self.rejected += 1
        self.problem = self.problem or f"span {name!a:.80} was rejected: {why}"


def gunzip(packed: bytes, most_bytes: int) -> bytes:
    """Stops at the limit, so that a small body cannot fill the memory."""
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequest(f"it is not whole gzip ({error}); compress it again") from None
    if len(content) > most_bytes:
        raise TooLarge(f"it unpacks to over {most_bytes >> 20} MiB; split it")
    return content

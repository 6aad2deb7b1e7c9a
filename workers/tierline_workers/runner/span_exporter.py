"""Sends stored spans to one OTLP endpoint, on a thread that no task waits for."""

import gzip
import logging
import os
import random
import time
from typing import Any

import httpx2

from tierline.base.backoff import backoff_s, retry_after_s
from tierline.base.errors import one_line
from tierline.config.environment import may_use_proxy
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.project.project import Project
from tierline.traces import outbox as span_outbox

log = logging.getLogger(__name__)

_MOST_SPANS = 512
_TIMEOUT_S = 10
_CLAIM_S = 40
_LONGEST_BACKOFF_S = 60
_BAD_DATA = 400
_TOO_LARGE = 413


class SpanExporter:
    def __init__(self, project: Project, database: Database, name: str) -> None:
        self._project = project
        self._database = database
        self._name = name
        self._exporter = project.config.traces.export[name]
        own = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}
        self._http = httpx2.Client(
            headers=project.secrets.exporter_headers(name) | own,
            timeout=_TIMEOUT_S,
            trust_env=may_use_proxy(self._exporter.url),
        )
        self._most_spans = _MOST_SPANS
        self._failures = 0
        self._next_try_s = 0.0

    def send_due(self) -> None:
        while time.monotonic() >= self._next_try_s:
            rows = span_outbox.claim_spans(self._database, self._name, self._most_spans, _CLAIM_S)
            if not rows:
                return
            self._send(rows)

    def _send(self, rows: list[Row]) -> None:
        # Here, so that a runner with no exporter never loads protobuf.
        from tierline.traces.otlp_request import export_request

        service_name = os.environ.get("OTEL_SERVICE_NAME") or "tierline"
        body = gzip.compress(export_request(map(self._span_of, rows), service_name), 1)
        ids = [row["id"] for row in rows]
        try:
            # The reply's body is not read: it could be endless.
            with self._http.stream("POST", self._exporter.url, content=body) as reply:
                status, retry_after = reply.status_code, reply.headers.get("retry-after", "")
        except httpx2.HTTPError as error:
            return self._back_off(ids, one_line(error), "")
        if status == _TOO_LARGE and len(rows) > 1:
            self._most_spans = len(rows) // 2
            return span_outbox.return_spans(self._database, self._name, ids, "it answered 413")
        if status in (_BAD_DATA, _TOO_LARGE):
            log.warning("exporter '%s' refused %d spans with %d", self._name, len(rows), status)
        elif not reply.is_success:
            # Also a wrong key or path: once it is mended, nothing has been lost.
            return self._back_off(ids, f"it answered {status}", retry_after)
        self._failures, self._most_spans = 0, min(self._most_spans + 8, _MOST_SPANS)
        return span_outbox.finish_spans(self._database, self._name, ids)

    def _back_off(self, ids: list[int], problem: str, retry_after: str) -> None:
        if not self._failures:
            log.warning("exporter '%s' will be tried again: %s", self._name, problem)
        wait_s = backoff_s(self._failures, random.uniform(0.5, 1), _LONGEST_BACKOFF_S)
        asked_s = min(retry_after_s(retry_after), _LONGEST_BACKOFF_S)
        self._next_try_s = time.monotonic() + max(wait_s, asked_s)
        self._failures += 1
        span_outbox.return_spans(self._database, self._name, ids, problem)

    def _span_of(self, row: Row) -> dict[str, Any]:
        """A task's own text is sent only to a region that its data may go to."""
        span: dict[str, Any] = row["span"]
        if row["content"] and not self._project.region_bar_on(row, self._exporter.region):
            span["attributes"] |= row["content"]
        return span

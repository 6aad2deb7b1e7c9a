"""`POST /v1/traces`, by the OTLP/HTTP specification."""

import logging

import anyio
from fastapi import FastAPI, Request
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.datastructures import Headers
from starlette.responses import Response

from tierline.api.export_size import require_few_fields, require_few_spans
from tierline.api.rights import TraceSender
from tierline.base.errors import InvalidRequest, Unavailable
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.ingest.booking import Bookings
from tierline.ingest.delivery import Delivery, TooLarge, gunzip
from tierline.ingest.otlp_json import json_documents, read_request
from tierline.ingest.otlp_protobuf import read_protobuf

log = logging.getLogger(__name__)

TRACES_PATH = "/v1/traces"
MAX_TRACES_BYTES = 64 * 2**20
_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
# Enough to keep Postgres busy while Python works, and a bound on memory.
_BOOKED_AT_ONCE = 4
_MOST_WAITING = 64
_RETRY_AFTER_S = 2
_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    429: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


def receive_traces(app: FastAPI, config: Config, database: Database) -> None:
    # A pool of its own, so that a flood of spans leaves connections for the other routes.
    bookings = Bookings(Database(database.url, pool_size=_BOOKED_AT_ONCE), config)
    limiter = anyio.CapacityLimiter(_BOOKED_AT_ONCE)

    def take(
        body: bytes, media_type: str, is_packed: bool, tenant: str | None
    ) -> ExportTraceServiceResponse:
        body = gunzip(body, MAX_TRACES_BYTES) if is_packed else body
        require_few_fields(body, is_protobuf=media_type == _PROTOBUF)
        delivery = Delivery()
        if media_type == _PROTOBUF:
            read_protobuf(body, delivery)
        else:
            for document in json_documents(body):
                read_request(document, delivery)
        require_few_spans(len(delivery.spans) + delivery.rejected)
        bookings.book(delivery, tenant=tenant)
        response = ExportTraceServiceResponse()
        if delivery.rejected:
            response.partial_success.rejected_spans = delivery.rejected
            response.partial_success.error_message = delivery.problem
        return response

    @app.post(TRACES_PATH)
    async def export_traces(request: Request, caller: TraceSender) -> Response:
        """Takes an OTLP export, in protobuf or JSON, and answers once it is committed."""
        headers = request.headers
        media_type = _media_type(headers)
        encoding = headers.get("content-encoding", "").strip().lower() or "identity"
        if media_type not in (_PROTOBUF, _JSON):
            return refusal(headers, 415, f"the type is not OTLP's; send {_PROTOBUF} or {_JSON}")
        if encoding not in ("identity", "gzip"):
            return refusal(headers, 415, "the encoding is unknown; send gzip, or none")
        try:
            body = await request.body()
            if limiter.statistics().tasks_waiting >= _MOST_WAITING:
                return refusal(headers, 503, "too many exports are waiting; try again")
            response = await anyio.to_thread.run_sync(
                take, body, media_type, encoding == "gzip", caller.tenant, limiter=limiter
            )
        except InvalidRequest as error:
            status = 413 if isinstance(error, TooLarge) else 400
            return refusal(headers, status, f"cannot read the body: {error}")
        except Unavailable as error:
            log.warning("%s", error)
            return refusal(headers, 503, str(error))
        return _answer(headers, 200, response)


def refusal(headers: Headers, status: int, why: str) -> Response:
    code = _CODES.get(status, code_pb2.INVALID_ARGUMENT)
    response = _answer(headers, status, status_pb2.Status(code=code, message=why))
    if status == 503:
        response.headers["Retry-After"] = str(_RETRY_AFTER_S)
    return response


def _answer(headers: Headers, status: int, message: Message) -> Response:
    if _media_type(headers) == _PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=_PROTOBUF)
    return Response(MessageToJson(message, indent=None), status, media_type=_JSON)


def _media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()

"""JSON answers, and errors as `{"error": "cause; fix"}`."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from tierline.api import otlp
from tierline.api.statuses import STATUS_OF
from tierline.errors import TierlineError
from tierline.limits import Overloaded
from tierline.validation import describe_details
from tierline.wire import to_json


def reply(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def refuse(scope: Scope, status: int, why: str) -> Response:
    if scope["path"] == otlp.TRACES_PATH:
        response = otlp.refusal(Headers(scope=scope), status, why)
    else:
        response = reply({"error": why}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def refusal_for(scope: Scope, error: TierlineError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        response = refuse(scope, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    response = refuse(scope, STATUS_OF.get(type(error), 500), str(error))
    if isinstance(error, Overloaded):
        response.headers["Retry-After"] = str(error.retry_after_s)
    return response


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(TierlineError)
    def ours(request: Request, error: TierlineError) -> Response:
        return refusal_for(request.scope, error)

    @app.exception_handler(Exception)
    def unexpected(request: Request, error: Exception) -> Response:
        return reply({"error": "Tierline failed on this request; see the API's log"}, 500)

    @app.exception_handler(HTTPException)
    def http(request: Request, error: HTTPException) -> Response:
        return refusal_for(request.scope, error)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            message = f"the body is not JSON ({first['ctx']['error']}, at byte {first['loc'][1]})"
        elif first["type"] == "missing" and len(first["loc"]) == 1:
            message = "the body is empty; send a JSON object"
        else:
            # The first part of each place is "body" or "query".
            details = [detail | {"loc": detail["loc"][1:]} for detail in error.errors()]
            body = request.scope["route"].body_field
            message = describe_details(details, body and body.field_info.annotation)
        return reply({"error": message}, 422)

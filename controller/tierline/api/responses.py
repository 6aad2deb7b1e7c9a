"""JSON answers, and errors as `{"error": "cause; fix"}`."""

from typing import Any, get_args

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from tierline.api import otlp
from tierline.base.errors import STATUS_OF, Overloaded, TierlineError
from tierline.base.json_output import to_json
from tierline.base.validation import describe_details


def reply(content: Any, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def refusal_for(scope: Scope, error: TierlineError | HTTPException) -> Response:
    if isinstance(error, TierlineError):
        wait = {"Retry-After": str(error.retry_after_s)} if isinstance(error, Overloaded) else None
        error = HTTPException(STATUS_OF.get(type(error), 500), str(error), wait)
    if scope["path"] == otlp.TRACES_PATH:
        response = otlp.refusal(Headers(scope=scope), error.status_code, error.detail)
    else:
        response = reply({"error": error.detail}, error.status_code)
    response.headers.update(error.headers or {})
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
        if error.status_code in (404, 405):
            asked = f"{request.method} {request.scope['path']!a:.80}"
            error.detail = f"there is no route {asked}; /openapi.json lists them"
        return refusal_for(request.scope, error)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        body = request.scope["route"].body_field
        body_type = body and body.field_info.annotation
        if first["type"] == "json_invalid":
            message = f"the body is not JSON ({first['ctx']['error']}, at byte {first['loc'][1]})"
        elif first["type"] == "missing" and len(first["loc"]) == 1:
            message = "the body is empty; send a JSON object"
        elif first["type"] == "model_attributes_type" and len(first["loc"]) == 1:
            # An optional body's model comes first in its union.
            keys = ", ".join((get_args(body_type) or [body_type])[0].model_fields)
            message = f"the body is not a JSON object; send one, with keys among: {keys}"
        else:
            # The first part of each place is "body" or "query".
            details = [detail | {"loc": detail["loc"][1:]} for detail in error.errors()]
            message = describe_details(details, body_type)
        return reply({"error": message}, 422)

"""Adds to openapi.json what FastAPI cannot see: our errors, and the answers that we write."""

from typing import Any, get_args

from fastapi import FastAPI

from tierline.api.guard import METRICS_PATH
from tierline.api.otlp import TRACES_PATH
from tierline.api.rights import OPEN_PATHS
from tierline.tasks.reading import State

Schema = dict[str, Any]

_JSON = "application/json"
_TEXT, _FLAG, _COUNT = ({"type": kind} for kind in ("string", "boolean", "integer"))
_ID = {"type": "string", "format": "uuid"}
_TIME = {"type": "string", "format": "date-time"}
_USD = {"type": "string", "pattern": r"^-?\d+(\.\d+)?$"}
_STATE = {"enum": list(get_args(State))}
_REFUSALS = {
    400: "The body cannot be read.",
    401: "The key is missing, wrong or revoked.",
    403: "The key's role or tenant does not allow it.",
    404: "There is no such thing.",
    408: "The body took too long to arrive.",
    409: "It does not fit what is already stored.",
    413: "The body is past a limit.",
    415: "The body's type or encoding is not taken.",
    422: "The request is wrong; sending it again will not help.",
    429: "Past a limit that waiting lifts. Nothing was done.",
    503: "Postgres is away; try again.",
}


def _object(**fields: Schema) -> Schema:
    """Answers may gain fields, so others are allowed."""
    return {"type": "object", "properties": fields, "required": list(fields)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


_SUMMARY: dict[str, Schema] = {
    "id": _ID,
    "key": _or_null(_TEXT),
    **dict.fromkeys(("tenant", "feature", "workflow"), _TEXT),
    "state": _STATE,
    "outcome": {"enum": ["pending", "resolved", "unresolved"]},
    "error": _or_null(_TEXT),
    "cost_usd": _or_null(_USD),
    "submitted_at": _TIME,
    "finished_at": _or_null(_TIME),
}
_RECEIPT = _object(id=_TEXT, state=_STATE)
_SIGNALLED = _object(task_id=_ID, state=_STATE, recorded=_FLAG)
_ERASURE = _object(tasks=_COUNT, cancelled=_COUNT, refused_messages=_COUNT, unfinished=_list(_ID))
_HEALTH = _object(ready=_FLAG, problems=_list(_TEXT))
# By the route's function, then by status.
_ANSWERS: dict[str, dict[int, Schema]] = {
    "health": {200: _HEALTH, 503: _HEALTH},
    "get_workflow": {200: _object(name=_TEXT, version=_COUNT, input_schema={"type": "object"})},
    "submit_task": {200: _RECEIPT, 202: _RECEIPT},
    "list_tasks": {200: _object(tasks=_list(_object(**_SUMMARY)))},
    "get_task": {200: _object(**_SUMMARY, input={}, output={})},
    "cancel_task": {200: _RECEIPT},
    "retry_task": {202: _RECEIPT},
    "erase_task": {200: _ERASURE},
    "erase_tenant": {200: _ERASURE},
    "send_signal": {200: _SIGNALLED, 202: _SIGNALLED},
    "list_questions": {200: _object(questions=_list(_object(id=_ID, task_id=_ID)))},
    "answer_question": {200: _SIGNALLED, 202: _SIGNALLED},
    "approve_draft": {200: _SIGNALLED, 202: _SIGNALLED},
    "add_outcome": {200: _object(task_id=_ID, status=_TEXT, recorded=_FLAG)},
    "list_refused_messages": {
        200: _object(
            messages=_list(
                _object(refused_at=_TIME, key=_or_null(_TEXT), reason=_TEXT, message=_TEXT)
            )
        )
    },
}
_OTLP = {
    _JSON: {"schema": {"type": "object"}},
    "application/x-protobuf": {"schema": {"type": "string", "format": "binary"}},
}


def describe_answers(app: FastAPI) -> None:
    generate = app.openapi

    def completed() -> Schema:
        if app.openapi_schema is None:
            _complete(generate())
        return generate()

    app.openapi = completed  # type: ignore[method-assign]


def _complete(spec: Schema) -> None:
    schemas = spec["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    schemas["Error"] = _object(error=_TEXT | {"description": "The cause; the fix."})
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            responses = operation["responses"]
            if path in OPEN_PATHS:
                operation["security"] = []
            else:
                responses |= _refusals(path, method)
            name = operation["summary"].lower().replace(" ", "_")
            for status, schema in _ANSWERS.get(name, {}).items():
                said = "Not ready." if status == 503 else "A repeat, which changed nothing."
                response = responses.setdefault(str(status), {"description": said})
                response["content"] = {_JSON: {"schema": schema}}
    spec["paths"][TRACES_PATH]["post"]["requestBody"] = {"required": True, "content": _OTLP}
    for path, method, content in (
        (TRACES_PATH, "post", _OTLP),
        (METRICS_PATH, "get", {"text/plain": {}}),
        ("/v1/tasks/{task_id}/events", "get", {"text/event-stream": {}}),
    ):
        spec["paths"][path][method]["responses"]["200"]["content"] = content


def _refusals(path: str, method: str) -> Schema:
    statuses = {401, 403, 429, 503}
    if path == TRACES_PATH:
        statuses |= {400, 408, 413, 415}
    elif path != METRICS_PATH:
        statuses |= {422} | ({404} if "{" in path or path == "/v1/outcomes" else set())
        statuses |= {"post": {408, 409, 413, 415}, "delete": {409}}.get(method, set())
    ours = {_JSON: {"schema": {"$ref": "#/components/schemas/Error"}}}
    refusals: Schema = {
        str(status): {
            "description": _REFUSALS[status],
            "content": _OTLP if path == TRACES_PATH else ours,
        }
        for status in sorted(statuses)
    }
    refusals["429"]["headers"] = {"Retry-After": {"required": True, "schema": _COUNT}}
    return refusals

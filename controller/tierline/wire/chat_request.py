"""The body of a chat completion request."""

import json
from typing import Any

from tierline.wire.dialects import Dialect
from tierline.wire.model import RESERVED_PARAMS, Message, ModelRequest

# What OpenAI's strict mode takes. A schema with any other keyword is sent as not strict.
_STRICT_KEYWORDS = frozenset(
    "type title description enum const properties required additionalProperties items anyOf "  # noqa: SIM905
    "$defs $ref pattern minimum maximum exclusiveMinimum exclusiveMaximum multipleOf "
    "minItems maxItems format".split()
)
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uuid")
_ALTERNATIVE_TOKENS = 5


def chat_body(
    request: ModelRequest, dialect: Dialect, model: str, tier_params: dict[str, Any]
) -> dict[str, Any]:
    body: dict[str, Any] = {
        **dialect.params,
        **{key: value for key, value in request.params.items() if key not in RESERVED_PARAMS},
        **tier_params,
        "model": model,
        "messages": request.messages,
        dialect.cap_field: request.max_output_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    _add_tools(body, dialect, request)
    if schema := request.output_schema:
        if request.tools and not dialect.takes_schema_with_tools:
            body["messages"] = _with_schema_in_words(request.messages, schema)
        else:
            body["response_format"] = _response_format(dialect, schema)
        if dialect.may_route_past_schema:
            body["provider"] = {"require_parameters": True} | (body.get("provider") or {})
    return body


def with_logprobs(body: dict[str, Any]) -> dict[str, Any]:
    return body | {"logprobs": True, "top_logprobs": _ALTERNATIVE_TOKENS}


def _add_tools(body: dict[str, Any], dialect: Dialect, request: ModelRequest) -> None:
    tools = request.tools
    if not tools:
        # OpenAI refuses these in a request with no tools.
        body.pop("parallel_tool_calls", None)
        body.pop("tool_choice", None)
        return
    choice = body.get("tool_choice")
    if not isinstance(choice, dict):
        if request.must_call_tool:
            body["tool_choice"] = "required"
    elif not dialect.takes_named_tool:
        name = (choice.get("function") or {}).get("name")
        tools = [tool for tool in tools if tool.name == name] or tools
        body["tool_choice"] = "required"
    body["tools"] = [{"type": "function", "function": vars(tool)} for tool in tools]


def _with_schema_in_words(messages: list[Message], schema: dict[str, Any]) -> list[Message]:
    written = json.dumps(schema, ensure_ascii=False)
    words = f"Give your final answer as JSON that fits this schema: {written}"
    first = messages[0] if messages else {}
    # Many chat templates take one system turn only.
    if first.get("role") == "system" and isinstance(first.get("content"), str):
        return [first | {"content": f"{first['content']}\n\n{words}"}, *messages[1:]]
    return [{"role": "system", "content": words}, *messages]


def _response_format(dialect: Dialect, schema: dict[str, Any]) -> dict[str, Any]:
    if dialect.schema_form == "tgi":
        return {"type": "json", "value": schema}
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    if dialect.schema_form == "mlc":
        return {"type": "json_object", "schema": json.dumps(schema)}
    strict = strict_schema(schema)
    return {
        "type": "json_schema",
        "json_schema": {"name": "answer", "schema": strict or schema, "strict": strict is not None},
    }


def strict_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema with every field required and no others allowed, if it can be put so."""
    try:
        return _tighten(schema)
    except ValueError:
        return None


def _tighten(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("not a schema object")
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    tight = {key: value for key, value in schema.items() if key != "default"}
    if not {"type", "anyOf"} & set(tight) or not set(tight) <= _STRICT_KEYWORDS:
        raise ValueError("a keyword that strict mode refuses")
    if tight.get("format", "date") not in _STRICT_FORMATS:
        raise ValueError("a format that strict mode refuses")
    for key in ("properties", "$defs"):
        if key in tight:
            tight[key] = {name: _tighten(part) for name, part in tight[key].items()}
    if "anyOf" in tight:
        tight["anyOf"] = [_tighten(part) for part in tight["anyOf"]]
    if "items" in tight:
        tight["items"] = _tighten(tight["items"])
    if tight.get("type") == "object":
        if "properties" not in tight or tight.get("additionalProperties"):
            raise ValueError("an object with free keys")
        tight |= {"required": list(tight["properties"]), "additionalProperties": False}
    return tight

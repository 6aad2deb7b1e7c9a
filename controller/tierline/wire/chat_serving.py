"""OpenAI's chat protocol from the server's side: reads a request, and writes a reply."""

from typing import Any

from tierline.wire.model import ModelAnswer, ModelRequest, ToolSpec
from tierline.wire.sse import sse_event

# These only shape the answer. What else a request holds could change its price or its meaning.
_PASSED_ON = (
    "temperature",
    "top_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "reasoning_effort",
    "verbosity",
    "parallel_tool_calls",
)
_NOT_SERVED = ("audio", "functions", "web_search_options", "logprobs", "logit_bias")
END_OF_STREAM = "data: [DONE]\n\n"


def read_request(body: dict[str, Any], default_max_output_tokens: int) -> ModelRequest:
    """Raises ValueError for what Tierline cannot serve."""
    for name in _NOT_SERVED:
        if body.get(name):
            raise ValueError(f"Tierline does not serve `{name}`; leave it out")
    if body.get("n") not in (None, 1):
        raise ValueError("a step has one answer; leave `n` out, and make several requests")
    tools = []
    for tool in body.get("tools") or []:
        if tool.get("type") != "function":
            raise ValueError(f"Tierline serves function tools only, not {tool.get('type')!r}")
        function = tool["function"]
        tools.append(
            ToolSpec(
                name=function["name"],
                description=function.get("description") or "",
                parameters=function.get("parameters") or {"type": "object", "properties": {}},
            )
        )
    # Not every server obeys `tool_choice`, but none calls a tool that it was not given.
    choice = body.get("tool_choice") or "auto"
    if choice == "none":
        tools = []
    elif isinstance(choice, dict):
        names = [
            t["function"]["name"] for t in choice.get("allowed_tools", {}).get("tools", [choice])
        ]
        tools = [tool for tool in tools if tool.name in names]
        if unknown := [name for name in names if name not in {tool.name for tool in tools}]:
            raise ValueError(f"`tool_choice` names {unknown[0]!r}, which is not among `tools`")
        choice = choice.get("allowed_tools", {}).get("mode", "required")
    wanted = body.get("response_format") or {}
    schemas = {
        "json_object": {"type": "object"},
        "json_schema": wanted.get("json_schema", {}).get("schema"),
    }
    caps = (body.get("max_completion_tokens"), body.get("max_tokens"), default_max_output_tokens)
    cap = next(given for given in caps if given is not None)
    if not isinstance(cap, int) or cap < 1:
        raise ValueError(f"the output cap is {cap!r}; give a whole number, 1 or more")
    return ModelRequest(
        messages=body["messages"],
        max_output_tokens=cap,
        output_schema=schemas.get(wanted.get("type", "")),
        tools=tools,
        must_call_tool=bool(tools) and choice == "required",
        params={name: body[name] for name in _PASSED_ON if body.get(name) is not None},
    )


def write_completion(answer: ModelAnswer, header: dict[str, Any]) -> dict[str, Any]:
    choice = {"index": 0, "message": _message(answer), "finish_reason": _finish_reason(answer)}
    return header | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}


def write_chunk(
    header: dict[str, Any], delta: dict[str, Any] | None, finish_reason: str | None = None
) -> str:
    choices = (
        [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    )
    return sse_event(header | {"object": "chat.completion.chunk", "choices": choices})


def write_stream(
    answer: ModelAnswer, header: dict[str, Any], *, with_usage: bool, is_text_sent: bool = False
) -> str:
    """The whole answer in one chunk, or what is left of it, and the stream's end."""
    delta = _message(answer)
    for index, call in enumerate(delta.get("tool_calls", [])):
        call["index"] = index
    if is_text_sent:
        del delta["role"], delta["content"]
    chunks = [write_chunk(header, delta), write_chunk(header, {}, _finish_reason(answer))]
    if with_usage:
        chunks.append(write_chunk(header | {"usage": _usage(answer)}, None))
    return "".join(chunks) + END_OF_STREAM


def _message(answer: ModelAnswer) -> dict[str, Any]:
    if answer.finish_reason == "refusal":
        return {"role": "assistant", "content": None, "refusal": answer.text}
    return answer.as_message()


def _finish_reason(answer: ModelAnswer) -> str:
    if answer.finish_reason in ("length", "content_filter"):
        return answer.finish_reason
    return "tool_calls" if answer.tool_calls else "stop"


def _usage(answer: ModelAnswer) -> dict[str, Any] | None:
    if (usage := answer.usage) is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }

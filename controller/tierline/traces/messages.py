"""Prompts and answers in the form of the GenAI conventions, for spans that are to hold them."""

import json
from typing import Any

from tierline.wire.model import Message


def input_messages(messages: list[Message]) -> str:
    return _dump([{"role": message["role"], "parts": _parts(message)} for message in messages])


def output_messages(answer: dict[str, Any]) -> str:
    calls = [{"id": call["id"], "function": call} for call in answer.get("tool_calls", [])]
    parts = _parts({"role": "assistant", "content": answer.get("text"), "tool_calls": calls})
    reason = answer.get("finish_reason", "stop").replace("tool_calls", "tool_call")
    return _dump([{"role": "assistant", "parts": parts, "finish_reason": reason}])


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    if message["role"] == "tool":
        return [
            {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": content}
        ]
    pieces = [{"text": content}] if isinstance(content, str) and content else content or []
    parts = [
        # An image's data would dwarf the rest.
        {"type": "text", "content": piece["text"]}
        if "text" in piece
        else {"type": piece.get("type")}
        for piece in pieces
        if isinstance(piece, dict)
    ]
    for call in message.get("tool_calls") or []:
        function = call.get("function", {})
        named = {name: function.get(name) for name in ("name", "arguments")}
        parts.append({"type": "tool_call", "id": call.get("id"), **named})
    return parts


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

"""How text and users' data are written on a page."""

import json
import re
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup, escape

NO_NAME = "(none)"


def as_text(value: Any) -> str:
    """A user's or a model's data: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)


def prose(text: str) -> Markup:
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def sentence(message: str) -> str:
    """An error's message, which is written to follow 'Error: '."""
    return message[:1].upper() + message[1:] + ("" if message.endswith((".", "?")) else ".")


def clipped(value: Any, most_characters: int = 20_000) -> str:
    text = as_text(value)
    if len(text) <= most_characters:
        return text
    return f"{text[:most_characters]}\u2026 ({len(text) - most_characters:,} more characters)"


def gist(value: Any) -> str | None:
    """On one line, for a cell."""
    text = None if value is None else " ".join(as_text(value)[:1000].split())
    return f"{text[:90]}\u2026" if text and len(text) > 90 else text


def messages_in(request: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """The role and the text of each message that a model step sent."""
    return [
        (message["role"], clipped(_text_of(message.get("content"))))
        for message in (request or {}).get("messages", [])
    ]


def _text_of(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    return "\n".join(part.get("text", "(an image or a file, not shown)") for part in parts)

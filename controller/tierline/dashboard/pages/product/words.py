"""What several product pages say in the same way."""

from collections.abc import Mapping
from typing import Any

from tierline.dashboard.blocks import Tone
from tierline.dashboard.cells import as_text

TONES: dict[str, Tone] = {
    **dict.fromkeys(("completed", "resolved", "ok", "certified"), "good"),
    **dict.fromkeys(("running", "judging", "edited", "testing"), "info"),
    **dict.fromkeys(("waiting", "rejected", "timed out", "unresolved"), "warning"),
    **dict.fromkeys(("failed", "lost"), "bad"),
}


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

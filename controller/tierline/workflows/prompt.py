"""Turns what a workflow passes as a prompt into chat messages."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tierline.base.payloads import to_json_value
from tierline.wire.model import Message

Prompt = str | Sequence[str | Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_TYPES = {
    rb"\x89PNG": "png",
    rb"\xff\xd8\xff": "jpeg",
    rb"GIF8": "gif",
    rb"RIFF.{4}WEBP": "webp",
}


def image(source: bytes | Path | str) -> dict[str, Any]:
    """A part of a prompt: an image's bytes, its Path, or a URL for the model's server to fetch."""
    if isinstance(source, str):
        # A string may come from a task's input, which must not be able to name a local file.
        if not source.startswith(("https://", "http://", "data:image/")):
            raise ValueError(f"{source!r:.60} is not an image's URL; give a file as Path(...)")
        return {"type": "image_url", "image_url": {"url": source}}
    content = source.read_bytes() if isinstance(source, Path) else source
    for start, kind in _IMAGE_TYPES.items():
        if re.match(start, content, re.DOTALL):
            return image(f"data:image/{kind};base64,{base64.b64encode(content).decode()}")
    raise ValueError("the image is not PNG, JPEG, GIF or WebP; convert it to one of those")


def to_messages(prompt: Prompt, system: str | None) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    if isinstance(prompt, str):
        return [*messages, {"role": "user", "content": prompt}]
    items: list[Any] = list(prompt) if isinstance(prompt, Sequence) else []
    if items and all(map(_is_part, items)):
        items = [{"role": "user", "content": items}]
    if not items or not all(isinstance(m, Mapping) and m.get("role") in ROLES for m in items):
        raise TypeError(
            "a prompt is a string, a list of strings and images, or a list of chat messages, not "
            f'{prompt!r:.80}; write a message as {{"role": "user", "content": "..."}}'
        )
    return [*messages, *to_json_value([_with_typed_parts(message) for message in items])]


def _is_part(item: object) -> bool:
    return isinstance(item, str) or (
        isinstance(item, Mapping) and "type" in item and "role" not in item
    )


def _with_typed_parts(message: Mapping[str, Any]) -> Message:
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return dict(message)
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {**message, "content": parts}
